"""A GPU program as data: all that it takes to launch it for any token count, and nothing of a compiler."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from moec.backends.base import Runner
from moec.backends.buffers import Buffers
from moec.backends.cuda.build import vetted
from moec.backends.cuda.launch import Argument, Binary, Launch, Region, Source, TensorMap
from moec.backends.cuda.launcher import Launcher
from moec.backends.cuda.params import Operand
from moec.errors import TargetError
from moec.ir.expr import Expr, evaluate
from moec.ir.kernel import TOKENS, Buffer

if TYPE_CHECKING:
    import torch

_MARGIN_ALIGNMENT = 256  # as the buffers after it have
SEED = 0  # moves every simulation to other orders and timings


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
        regions, scratch_bytes = self._regions(tokens)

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

    def _regions(self, tokens: int) -> tuple[dict[Buffer, Region], int]:
        """A ragged window starts before its buffer, so the scratch begins with a margin that holds every such start."""
        places, scratch_bytes = self.buffers.place(tokens)
        windows = [operand for step in self.steps for operand in step.operands if isinstance(operand, tuple)]
        starts = [places[one].offset + view.start * one.dtype.size for one, view in windows if one.kind == "scratch"]
        margin = -(min([0, *starts]) // _MARGIN_ALIGNMENT) * _MARGIN_ALIGNMENT
        if early := [buffer.name for buffer, window in windows if buffer.kind == "input" and window.start < 0]:
            raise TargetError(f"a kernel's view of `{early[0]}` starts before it; export the bundle again")
        regions = {
            buffer: Region(place.slot, place.offset + (margin if buffer.kind == "scratch" else 0), place.size)
            for buffer, place in places.items()
        }
        return regions, margin + scratch_bytes

    def runner(
        self, tokens: int, device: torch.device, simulate: bool, part: slice = slice(None)
    ) -> tuple[Runner, int]:
        """`part` picks some of the launches, whose buffers stay where the whole program has them."""
        launches, scratch_bytes = self.launches(tokens)
        if simulate:
            return _simulated(launches[part]), scratch_bytes
        binaries = [vetted(step.source, binary) for step, binary in zip(self.steps, self.binaries, strict=True)]
        return _launched(launches[part], binaries[part], device), scratch_bytes


def _launched(launches: list[Launch], binaries: Sequence[Binary], device: torch.device) -> Runner:
    import torch

    from moec.torch_private import stream_finder

    index, current_stream = device.index, stream_finder()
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
