"""A CPU program as data: all that it takes to run it for any token count, and nothing of a compiler."""

from __future__ import annotations

import platform
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from moec.backends.base import Runner
from moec.backends.buffers import Buffers
from moec.backends.cpu.instruction_sets import INSTRUCTION_SETS, missing_flags
from moec.errors import TargetError
from moec.ir.expr import Expr, evaluate
from moec.ir.kernel import TOKENS, Buffer

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Function:
    name: str
    binary: bytes = field(repr=False)  # an ELF object
    grid: Expr
    buffers: tuple[Buffer, ...]


@dataclass(frozen=True)
class CpuProgram:
    buffers: Buffers
    functions: tuple[Function, ...]
    machine: str  # as `uname -m` names it
    form: str

    def check_host(self) -> None:
        if self.machine != platform.machine():
            raise TargetError(f"these kernels are for {self.machine}, and this machine is {platform.machine()}")
        if lacking := missing_flags(INSTRUCTION_SETS[self.form]):
            raise TargetError(f"this CPU cannot run the instruction set {self.form}: it lacks {', '.join(lacking)}")

    def runner(self, tokens: int, device: torch.device, simulate: bool) -> tuple[Runner, int]:
        """There is nothing to simulate: the real kernels run on CPU tensors."""
        from moec.backends.cpu.openmp import Launch, address_of, launcher

        self.check_host()
        places, scratch_bytes = self.buffers.place(tokens)
        launches = [
            Launch(
                address_of(function.binary, function.name),
                evaluate(function.grid, {TOKENS: tokens}),
                tuple((places[buffer].slot, places[buffer].offset) for buffer in function.buffers),
            )
            for function in self.functions
        ]
        return launcher(launches, tokens), scratch_bytes
