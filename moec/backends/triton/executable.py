"""A tile program as Triton kernels, and the launches of one call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from moec.backends.base import KernelReport, Runner
from moec.backends.cuda import Launcher
from moec.backends.launch import Argument, Launch, Region, TensorMap
from moec.backends.triton.build import Binary, build_all
from moec.backends.triton.emit import Operand, emit
from moec.errors import TargetError
from moec.ir.expr import evaluate
from moec.ir.kernel import TOKENS, Buffer, Program
from moec.ir.target import Target
from moec.ir.tile import TileKernel
from moec.passes.buffers import plan_buffers, scratch_buffers

if TYPE_CHECKING:
    import torch


class Executable:
    def __init__(self, program: Program[TileKernel], target: Target, tf32: bool) -> None:
        self.program, self.target, self.tf32 = program, target, tf32
        self.scratch = scratch_buffers(program)
        emitted = [emit(kernel, tf32) for kernel in program.kernels]
        self.sources = [source for source, _ in emitted]
        self.operands = [operands for _, operands in emitted]

    def build(self) -> None:
        self.binaries()

    def binaries(self, audit: bool = False) -> list[Binary]:
        binaries = build_all(self.sources, audit)
        for number, binary in enumerate(binaries):
            if binary.shared > self.target.shared_bytes:
                # What an epilogue needs beside the pipeline's buffers depends on layouts that a schedule never saw.
                source = self.sources[number]
                if source.stages == 1:
                    has = f"{self.target.name} has {self.target.shared_bytes}"
                    raise TargetError(f"{binary.name} needs {binary.shared} bytes of shared memory, and {has}")
                kernel = self.program.kernels[number]
                shallower = replace(kernel, tiling=replace(kernel.tiling, stages=source.stages - 1))
                self.sources[number] = emit(shallower, self.tf32)[0]
                return self.binaries(audit)
        return binaries

    def launches(self, tokens: int) -> tuple[list[Launch], int]:
        places, scratch_bytes = plan_buffers(self.program, self.scratch, tokens)
        regions = {buffer: Region(place.slot, place.offset, place.size) for buffer, place in places.items()}

        def argument(operand: Operand) -> Argument:
            if operand is None:
                return tokens
            if isinstance(operand, Buffer):
                return regions[operand]
            buffer, window = operand
            shape = tuple(evaluate(size, {TOKENS: tokens}) for size in window.shape)
            return TensorMap(regions[buffer], window.start, shape, window.strides)

        launches = [
            Launch(source, evaluate(kernel.grid, {TOKENS: tokens}), tuple(map(argument, operands)))
            for kernel, source, operands in zip(self.program.kernels, self.sources, self.operands, strict=True)
        ]
        return launches, scratch_bytes

    def runner(self, tokens: int, device: torch.device, simulate: bool) -> tuple[Runner, int]:
        launches, scratch_bytes = self.launches(tokens)
        return _simulated(launches) if simulate else _launched(launches, self.binaries(), device), scratch_bytes

    def report(self, tokens: int) -> list[KernelReport]:
        reports = []
        for launch, binary in zip(self.launches(tokens)[0], self.binaries(audit=True), strict=True):
            audit = binary.audit
            facts = {
                "warps": launch.source.warps,
                **asdict(audit),
                "spills": audit.spills,
                "pipelined": audit.pipelined,
            }
            files = {".py": launch.source.text.encode(), ".cubin": binary.cubin}
            reports.append(KernelReport(binary.name, launch.blocks, facts, files))
        return reports


def _launched(launches: list[Launch], binaries: list[Binary], device: torch.device) -> Runner:
    import torch

    # The public `current_stream` builds an object, which costs as much as a launch.
    index, current_stream = device.index, torch._C._cuda_getCurrentRawStream
    launcher = Launcher(launches, binaries, index)
    return lambda tensors: launcher(list(map(torch.Tensor.data_ptr, tensors)), current_stream(index))


def _simulated(launches: list[Launch]) -> Runner:
    from moec.backends.triton.simulate import simulate

    calls = 0

    def run(tensors: Sequence[torch.Tensor]) -> None:
        nonlocal calls
        calls += 1  # each call runs its blocks in another order
        simulate(launches, tensors, seed=calls)

    return run
