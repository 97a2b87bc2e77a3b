"""A GPU program as data: all that it takes to launch it for any token count, and nothing of a compiler."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from moec.backends.base import Runner
from moec.backends.buffers import Buffers
from moec.backends.cuda.launch import Argument, Binary, Launch, Region, Source, TensorMap
from moec.backends.cuda.launcher import Launcher
from moec.ir.expr import Expr, evaluate
from moec.ir.kernel import TOKENS, Buffer
from moec.ir.tile import Window

if TYPE_CHECKING:
    import torch

SEED = 0  # moves every simulation to other orders and timings

Operand = Buffer | tuple[Buffer, Window] | None  # what a parameter stands for; None is the token count


@dataclass(frozen=True)
class Step:
    """A `Launch` whose token count is still open."""

    source: Source
    grid: Expr
    operands: tuple[Operand, ...]


@dataclass(frozen=True)
class GpuProgram:
    buffers: Buffers
    steps: tuple[Step, ...]
    binaries: tuple[Binary, ...] = ()  # one for each step; a simulation needs none

    def launches(self, tokens: int) -> tuple[list[Launch], int]:
        places, scratch_bytes = self.buffers.place(tokens)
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
            Launch(step.source, evaluate(step.grid, {TOKENS: tokens}), tuple(map(argument, step.operands)))
            for step in self.steps
        ]
        return launches, scratch_bytes

    def runner(self, tokens: int, device: torch.device, simulate: bool) -> tuple[Runner, int]:
        launches, scratch_bytes = self.launches(tokens)
        return _simulated(launches) if simulate else _launched(launches, self.binaries, device), scratch_bytes


def _launched(launches: list[Launch], binaries: Sequence[Binary], device: torch.device) -> Runner:
    import torch

    # The public `current_stream` builds an object, which costs as much as a launch.
    index, current_stream = device.index, torch._C._cuda_getCurrentRawStream
    launcher = Launcher(launches, binaries, index)
    return lambda tensors: launcher(list(map(torch.Tensor.data_ptr, tensors)), current_stream(index))


def _simulated(launches: list[Launch]) -> Runner:
    from moec.backends.cuda.simulate import simulate

    calls = 0

    def run(tensors: Sequence[torch.Tensor]) -> None:
        nonlocal calls
        calls += 1  # each call runs its blocks in another order
        simulate(launches, tensors, seed=SEED + calls)

    return run
