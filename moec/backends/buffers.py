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


@dataclass(frozen=True)
class Buffers:
    """All the memory of a program."""

    given: tuple[Buffer, ...]  # the inputs, then the outputs
    scratch: tuple[Buffer, ...]

    @staticmethod
    def of(program: Program[TileKernel]) -> Buffers:
        written = {buffer for kernel in program.kernels for buffer in kernel.writes() if buffer.kind == "scratch"}
        return Buffers((*program.inputs, *program.outputs), tuple(sorted(written, key=lambda buffer: buffer.name)))

    def place(self, tokens: int) -> tuple[dict[Buffer, Placement], int]:
        """Where each buffer lies in a call with this many tokens, and the bytes of scratch that the call needs."""
        places = {one: Placement(n, 0, one.extent(tokens) * one.dtype.size) for n, one in enumerate(self.given)}
        end = 0
        for buffer in self.scratch:
            places[buffer] = Placement(len(self.given), end, buffer.extent(tokens) * buffer.dtype.size)
            end += -(-places[buffer].size // _ALIGNMENT) * _ALIGNMENT
        return places, end
