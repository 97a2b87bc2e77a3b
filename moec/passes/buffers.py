"""Lay a call's scratch buffers out in one allocation."""

from __future__ import annotations

from dataclasses import dataclass

from moec.ir.kernel import Buffer, Program
from moec.ir.tile import TileKernel

_ALIGNMENT = 256


@dataclass(frozen=True)
class Placement:
    slot: int  # which of the call's tensors: the inputs, then the outputs, then the scratch
    offset: int  # in bytes
    size: int


def scratch_buffers(program: Program[TileKernel]) -> list[Buffer]:
    written = {buffer for kernel in program.kernels for buffer in kernel.writes() if buffer.kind == "scratch"}
    return sorted(written, key=lambda buffer: buffer.name)


def plan_buffers(
    program: Program[TileKernel], scratch: list[Buffer], tokens: int
) -> tuple[dict[Buffer, Placement], int]:
    """Where each buffer lies in a call with this many tokens, and the bytes of scratch that the call needs."""
    given = (*program.inputs, *program.outputs)
    places = {buffer: Placement(n, 0, buffer.extent(tokens) * buffer.dtype.size) for n, buffer in enumerate(given)}
    end = 0
    for buffer in scratch:
        places[buffer] = Placement(len(given), end, buffer.extent(tokens) * buffer.dtype.size)
        end += -(-places[buffer].size // _ALIGNMENT) * _ALIGNMENT
    return places, end
