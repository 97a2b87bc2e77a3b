"""A tile program as GPU kernels, each from Triton or from TVM, and the launches of one call."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from moec.backends.base import KernelReport, Runner
from moec.backends.buffers import Buffers
from moec.backends.cuda.audit import audit_all
from moec.backends.cuda.build import build_all
from moec.backends.cuda.launch import Binary, Launch
from moec.backends.cuda.program import GpuProgram, Step
from moec.backends.cuda.triton.emit import emit
from moec.backends.cuda.tvm.source import source_of
from moec.backends.cuda.weight_loop import launch_counts
from moec.errors import TargetError
from moec.ir.kernel import Program
from moec.ir.target import Target
from moec.ir.tile import TileKernel

if TYPE_CHECKING:
    import torch


class Executable:
    def __init__(self, program: Program[TileKernel], target: Target, tf32: bool) -> None:
        self.program, self.target, self.tf32 = program, target, tf32
        self.buffers = Buffers.of(program)
        emitted = [
            source_of(one, target) if one.tiling.backend == "tvm" else emit(one, target, tf32)
            for one in program.kernels
        ]
        self.sources = [source for source, _ in emitted]
        self.operands = [operands for _, operands in emitted]

    def build(self) -> None:
        self.binaries()

    def binaries(self) -> list[Binary]:
        binaries = build_all(self.sources)
        for number, binary in enumerate(binaries):
            if binary.shared > self.target.shared_bytes:
                # What an epilogue needs beside the pipeline's buffers depends on layouts that a schedule never saw.
                source = self.sources[number]
                if source.stages == 1:
                    has = f"{self.target.name} has {self.target.shared_bytes}"
                    raise TargetError(f"{binary.name} needs {binary.shared} bytes of shared memory, and {has}")
                kernel = self.program.kernels[number]
                shallower = replace(kernel, tiling=replace(kernel.tiling, stages=source.stages - 1))
                self.sources[number] = emit(shallower, self.target, self.tf32)[0]
                return self.binaries()
        return binaries

    def built(self) -> GpuProgram:
        return self._described(tuple(self.binaries()))

    def _described(self, binaries: tuple[Binary, ...] = ()) -> GpuProgram:
        parts = zip(self.sources, self.program.kernels, self.operands, strict=True)
        steps = tuple(Step(source, kernel.grid, tuple(operands)) for source, kernel, operands in parts)
        return GpuProgram(self.buffers, steps, binaries)

    def launches(self, tokens: int) -> tuple[list[Launch], int]:
        return self._described().launches(tokens)

    def runner(self, tokens: int, device: torch.device, simulate: bool) -> tuple[Runner, int]:
        return (self._described() if simulate else self.built()).runner(tokens, device, simulate)

    def scratch_bytes(self, tokens: int) -> int:
        return self.launches(tokens)[1]

    def report(self, tokens: int) -> list[KernelReport]:
        reports = []
        binaries = self.binaries()
        parts = zip(self.launches(tokens)[0], self.operands, binaries, audit_all(binaries), strict=True)
        for launch, operands, binary, audit in parts:
            facts = {
                "backend": binary.backend,
                "warps": launch.source.warps,
                **asdict(audit),
                **launch_counts(launch, operands, binary, self.target),
                "spills": audit.spills,
                "pipelined": audit.pipelined,
                "warnings": binary.log.splitlines(),
            }
            files = {".cu" if binary.backend == "tvm" else ".py": launch.source.text.encode(), ".cubin": binary.cubin}
            reports.append(KernelReport(binary.name, launch.blocks, facts, files))
        return reports
