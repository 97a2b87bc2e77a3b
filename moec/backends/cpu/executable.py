"""A tile program as machine code for this CPU, and the launches of one call."""

from __future__ import annotations

import platform
import re
from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING

from moec.backends.base import KernelReport, Runner
from moec.backends.buffers import Buffers
from moec.backends.cpu.build import Unit, build_all, listings
from moec.backends.cpu.instruction_sets import chosen_isa
from moec.backends.cpu.program import CpuProgram, Function
from moec.ir.expr import evaluate
from moec.ir.kernel import TOKENS, Program
from moec.ir.target import Target
from moec.ir.tile import TileKernel

if TYPE_CHECKING:
    import torch


class Executable:
    def __init__(self, program: Program[TileKernel], target: Target, tf32: bool) -> None:
        self.program, self.target, self.isa = program, target, replace(chosen_isa(), invariant=program.invariant)
        self.buffers = Buffers.of(program)
        self.units = [Unit.of(kernel, self.isa) for kernel in program.kernels]

    def build(self) -> None:
        build_all(self.units)

    def built(self) -> CpuProgram:
        functions = tuple(
            Function(unit.name, binary, unit.kernel.grid, unit.buffers)
            for unit, binary in zip(self.units, build_all(self.units), strict=True)
        )
        return CpuProgram(self.buffers, functions, platform.machine(), self.isa.name)

    def runner(self, tokens: int, device: torch.device, simulate: bool) -> tuple[Runner, int]:
        return self.built().runner(tokens, device, simulate)

    def scratch_bytes(self, tokens: int) -> int:
        return self.buffers.place(tokens)[1]

    def report(self, tokens: int) -> list[KernelReport]:
        reports = []
        for unit, binary in zip(self.units, build_all(self.units), strict=True):
            source, assembly = listings(unit)
            mnemonics = Counter(re.findall(r"^\t([a-z]\w*)", assembly, re.MULTILINE))
            facts = {
                "form": self.isa.name,
                "vector_bits": 32 * self.isa.width,
                "instructions": mnemonics.total(),
                "multiply_adds": sum(count for name, count in mnemonics.items() if re.match("vfmadd|fmla", name)),
                "bf16_dots": mnemonics["vdpbf16ps"],
            }
            files = {".py": source.encode(), ".s": assembly.encode(), ".o": binary}
            reports.append(KernelReport(unit.name, evaluate(unit.kernel.grid, {TOKENS: tokens}), facts, files))
        return reports
