"""A kernel's parameters, and what each stands for."""

from __future__ import annotations

from moec.backends.cuda.launch import IntParam, Param, PointerParam, TensorMapParam
from moec.ir.expr import unique
from moec.ir.kernel import TOKENS, Access, Buffer
from moec.ir.tile import Box, Pointer, TileKernel, Window, exprs

Operand = Buffer | tuple[Buffer, Window] | None  # None is the token count


class Params(dict[Operand, Param]):
    """In the order of their first use: a pointer for each buffer, and a tensor map for each window onto one."""

    def of(self, access: Access | Pointer) -> Param:
        buffer = access.buffer
        key: Operand = (buffer, access.window) if isinstance(access, Box) else buffer
        if key not in self:
            taken = {param.name for param in self.values()}
            if isinstance(access, Box):
                self[key] = TensorMapParam(unique(f"{buffer.name}_map", taken), buffer.dtype, access.window.box)
            else:
                self[key] = PointerParam(unique(f"{buffer.name}_ptr", taken), buffer.dtype, buffer.aligned)
        return self[key]

    def close(self, kernel: TileKernel) -> tuple[Param, ...]:
        """All of them. The token count comes last, if the kernel reads it."""
        if any(TOKENS in expr.free for expr in exprs(kernel.body)):
            self[None] = IntParam(TOKENS.name)
        return tuple(self.values())
