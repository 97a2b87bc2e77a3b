"""A kernel's CUDA C and its parameters. Only a miss in the cache imports TVM."""

from __future__ import annotations

import functools
from pathlib import Path

from moec.backends.base import compiler_release
from moec.backends.cache import cached
from moec.backends.cpu.build import digest
from moec.backends.cuda.launch import WARP_THREADS, IntParam, Param, PointerParam, Source, TensorMapParam
from moec.backends.cuda.program import Operand
from moec.backends.cuda.tvm.shared import plan_shared
from moec.backends.cuda.tvm.specialise_warps import registers_at_launch, resident_blocks
from moec.ir import warps
from moec.ir.expr import unique
from moec.ir.kernel import TOKENS
from moec.ir.target import Target
from moec.ir.tile import Box, TileKernel, exprs


def source_of(kernel: TileKernel, target: Target) -> tuple[Source, list[Operand]]:
    """The kernel's source, and what to pass for each of its parameters."""
    params: dict[Operand, Param] = {}
    for access in kernel.accesses():
        buffer, taken = access.buffer, {param.name for param in params.values()}
        if isinstance(access, Box):
            box = TensorMapParam(unique(f"{buffer.name}_map", taken), buffer.dtype, access.window.box)
            params.setdefault((buffer, access.window), box)
        else:
            params.setdefault(buffer, PointerParam(unique(f"{buffer.name}_ptr", taken), buffer.dtype, buffer.aligned))
    if any(TOKENS in expr.free for expr in exprs(kernel.body)):
        params[None] = IntParam(TOKENS.name)
    name, plan = f"moec_{kernel.name}", plan_shared(kernel, target.shared_bytes)
    listed = tuple(params.values())

    def make() -> bytes:
        from moec.backends.cuda.tvm.emit import emit

        return emit(kernel, name, params, plan).encode()

    text = cached(
        "tvm-cuda", digest((_toolchain(), name, kernel.body, listed, plan, resident_blocks(kernel)), {}), make
    )
    shares = any(isinstance(item, warps.Role) and item.registers for item in kernel.body)
    registers = registers_at_launch(kernel) if shares else None
    count = plan.threads // WARP_THREADS
    source = Source(name, text.decode(), listed, count, plan.slots, kernel.dependent, registers, "tvm", plan.size)
    return source, list(params)


@functools.cache
def _toolchain() -> str:
    """Everything but the kernel that decides its text."""
    here = Path(__file__).parent
    files = [*sorted(here.glob("*.py")), *sorted((here.parents[1] / "tirx").glob("*.py")), Path(warps.__file__)]
    return digest((compiler_release("tvm"), *(path.read_text("utf-8") for path in files)), {})
