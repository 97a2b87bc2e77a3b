"""A tile program as machine code for this CPU, and the launches of one call."""

from __future__ import annotations

import re
from collections import Counter
from typing import TYPE_CHECKING

from moec.backends.base import KernelReport, Runner
from moec.backends.tvm.build import Unit, build_all, listings
from moec.backends.tvm.forms import chosen_form, missing_flags
from moec.backends.tvm.products import find_products
from moec.errors import TargetError
from moec.ir.expr import evaluate
from moec.ir.kernel import TOKENS, Program
from moec.ir.target import Target
from moec.ir.tile import TileKernel
from moec.passes.buffers import plan_buffers, scratch_buffers
from moec.passes.sequence import sequence

if TYPE_CHECKING:
    import torch


class Executable:
    def __init__(self, program: Program[TileKernel], target: Target, tf32: bool) -> None:
        self.program, self.target, self.form = program, target, chosen_form()
        self.scratch = scratch_buffers(program)
        self.units = [Unit.of(kernel, self.form) for kernel in sequence(find_products(program)).kernels]

    def build(self) -> None:
        build_all(self.units)

    def runner(self, tokens: int, device: torch.device, simulate: bool) -> tuple[Runner, int]:
        """There is nothing to simulate: the real kernels run on CPU tensors."""
        from moec.backends.tvm.openmp import Launch, address_of, launcher

        if lacking := missing_flags(self.form):
            raise TargetError(f"this CPU cannot run the form {self.form.name}: it lacks {', '.join(lacking)}")
        places, scratch_bytes = plan_buffers(self.program, self.scratch, tokens)
        launches = [
            Launch(
                address_of(binary, unit.name),
                evaluate(unit.kernel.grid, {TOKENS: tokens}),
                tuple((places[buffer].slot, places[buffer].offset) for buffer in unit.buffers),
            )
            for unit, binary in zip(self.units, build_all(self.units), strict=True)
        ]
        return launcher(launches, tokens), scratch_bytes

    def report(self, tokens: int) -> list[KernelReport]:
        reports = []
        for unit, binary in zip(self.units, build_all(self.units), strict=True):
            source, assembly = listings(unit)
            mnemonics = Counter(re.findall(r"^\t([a-z]\w*)", assembly, re.MULTILINE))
            facts = {
                "form": self.form.name,
                "vector_bits": 32 * self.form.width,
                "instructions": mnemonics.total(),
                "multiply_adds": sum(count for name, count in mnemonics.items() if re.match("vfmadd|fmla", name)),
                "bf16_dots": mnemonics["vdpbf16ps"],
            }
            files = {".py": source.encode(), ".s": assembly.encode(), ".o": binary}
            reports.append(KernelReport(unit.name, evaluate(unit.kernel.grid, {TOKENS: tokens}), facts, files))
        return reports
