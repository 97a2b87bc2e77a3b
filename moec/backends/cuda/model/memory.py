"""The simulator's global memory: every access is checked for bounds, for races and for order between launches."""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from moec.errors import SimulationError

Extent = tuple[int, int]  # a first address, and the one past the last
EVERYWHERE: Extent = (0, 1 << 64)


class UnwatchedReadError(Exception):
    """A buffer was written after reads of it that nobody recorded. The launch has to run again, watching it."""


class Buffer:
    """The region behind one parameter, as unsigned integers of the element's width."""

    def __init__(self, name: str, address: int, size: int, width: int, storage: Extent) -> None:
        self.name, self.address, self.width = name, address, width
        self.storage = storage  # the allocation that holds it
        self.extent = (address, address + size)
        memory: Any = (ctypes.c_char * size).from_address(address) if size else bytearray()
        self.bits = np.frombuffer(memory, f"u{width}", size // width)


@dataclass
class _Shadow:
    """When each cell of some overlapping buffers was last written, and first read; 0 for never."""

    start: int
    end: int
    cell: int  # bytes
    watched: bool = False
    was_read: bool = False

    @cached_property
    def written(self) -> np.ndarray:
        return np.zeros((self.end - self.start) // self.cell, np.int32)

    @cached_property
    def read(self) -> np.ndarray:
        return np.zeros(self.written.shape, np.int32)

    def cells(self, buffer: Buffer, index: np.ndarray) -> np.ndarray:
        """Shaped [elements, cells in one]."""
        count = buffer.width // self.cell
        return index.reshape(-1, 1) * count + ((buffer.address - self.start) // self.cell + np.arange(count))


@dataclass
class Memory:
    """Memory during one launch. Blocks run one after another, so a clock tells whose an earlier access was.

    The clock is even, and moves on at each new block and each barrier. A TMA store is stamped one later.
    """

    buffers: list[Buffer]
    watched: set[str]  # names of the buffers known to be written; grows
    dependent: bool
    in_flight: list[Extent]  # what earlier launches may still be writing when a dependent one starts

    stored: set[Buffer] = field(default_factory=set)
    any_waited: bool = False
    released_early: bool = False  # a block let the next launch start before it had waited itself
    _waited: bool = False
    _now: int = 0
    _block_start: int = 0
    _block_at: dict[int, int] = field(default_factory=dict)
    _undo: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._shadows: dict[Buffer, _Shadow] = {}
        shadow = _Shadow(0, 0, 1)
        for buffer in sorted(self.buffers, key=lambda buffer: buffer.extent):
            start, end = buffer.extent
            if start >= shadow.end:
                shadow = _Shadow(start, end, buffer.width)
            shadow.end = max(shadow.end, end)
            shadow.cell = math.gcd(shadow.cell, buffer.width, start - shadow.start)
            shadow.watched |= buffer.name in self.watched
            self._shadows[buffer] = shadow

    def start_block(self, block: int) -> None:
        self._now = self._block_start = self._now + 2
        self._block_at[self._now] = block
        self._waited = not self.dependent

    def barrier(self) -> None:
        self._now += 2

    def wait(self) -> None:
        self._waited = self.any_waited = True

    def release(self) -> None:
        self.released_early |= not self._waited

    def still_in_flight(self) -> list[Extent]:
        """What may still be written when a dependent launch starts after this one."""
        return [buffer.extent for buffer in self.stored] + (self.in_flight if self.released_early else [])

    def roll_back(self) -> None:
        for bits, index, old in reversed(self._undo):
            bits[index] = old

    def load(self, buffer: Buffer, index: np.ndarray, tma: bool = False) -> np.ndarray:
        """The elements at `index`, which is not empty."""
        _check_bounds("reads", buffer, index)
        self.note_read(buffer)
        shadow = self._shadows[buffer]
        if shadow.watched:
            cells = shadow.cells(buffer, index)
            written = shadow.written[cells]
            if written.any():
                self._check_other_blocks("reads", buffer, index, written, "writes")
                _refuse(written == self._now, "reads back", buffer, index, " with no barrier after its own store")
                crosses = written > 0 if tma else written % 2 == 1
                _refuse(crosses, "reads back", buffer, index, ", but a barrier does not order TMA's accesses")
            shadow.read[cells[shadow.read[cells] == 0]] = self._now
        return buffer.bits[index]

    def note_read(self, buffer: Buffer) -> bool:
        """Account for a read of somewhere in `buffer`. Returns whether it matters where."""
        start, end = buffer.extent
        if not self._waited and any(start < last and first < end for first, last in self.in_flight):
            raise SimulationError(f"reads {buffer.name} before gdc_wait, while an earlier launch may be writing it")
        shadow = self._shadows[buffer]
        shadow.was_read = True
        return shadow.watched

    def store(self, buffer: Buffer, index: np.ndarray, values: np.ndarray, tma: bool = False) -> None:
        """Write the elements at `index`, which is not empty."""
        _check_bounds("writes", buffer, index)
        if not self._waited:
            raise SimulationError(f"writes {buffer.name} before gdc_wait")
        shadow = self._shadows[buffer]
        self.watched.add(buffer.name)
        if shadow.was_read and not shadow.watched:
            raise UnwatchedReadError
        shadow.watched = True
        self.stored.add(buffer)

        cells = shadow.cells(buffer, index)
        old, written = buffer.bits[index], shadow.written[cells]
        if written.any():
            self._check_other_blocks("writes", buffer, index, written, "writes too")
            clash = (written >= self._now) & (old != values).reshape(-1, 1)
            _refuse(clash, "overwrites", buffer, index, " with no barrier after its own store")
        if shadow.was_read:
            self._check_other_blocks("writes", buffer, index, shadow.read[cells], "reads")
        self._undo.append((buffer.bits, index, old))
        buffer.bits[index] = values
        shadow.written[cells] = self._now + tma
        _refuse(buffer.bits[index] != values, "writes", buffer, index, " twice in one store, with different values")

    def _check_other_blocks(self, verb: str, buffer: Buffer, index: np.ndarray, times: np.ndarray, theirs: str) -> None:
        foreign = (times > 0) & (times < self._block_start)
        if foreign.any():
            other = self._block_at[max(start for start in self._block_at if start <= times[foreign][0])]
            _refuse(foreign, verb, buffer, index, f", which block {other} {theirs} in the same launch")


def _check_bounds(verb: str, buffer: Buffer, index: np.ndarray) -> None:
    count = len(buffer.bits)
    if index.view(np.uint64).max() >= count:  # a negative index is huge when unsigned
        _refuse((index < 0) | (index >= count), verb, buffer, index, f", outside its {count} elements")


def _refuse(faulty: np.ndarray, verb: str, buffer: Buffer, index: np.ndarray, why: str) -> None:
    """Raise for the first element that `faulty` marks. It has one flag for each element, or for each of its cells."""
    if faulty.any():
        element = index.flat[faulty.reshape(index.size, -1).any(axis=1).argmax()]
        raise SimulationError(f"{verb} {buffer.name}[{element}]{why}")
