"""The simulator's model of the Tensor Memory Accelerator."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from moec.backends.cuda.launch import TensorMap, TensorMapParam
from moec.backends.cuda.model.memory import Buffer, Memory
from moec.errors import SimulationError

ALIGNMENT = 16


class Descriptor:
    """A tensor map that keeps TMA's rules. A box over 256 long is allowed, as Triton splits it into several copies."""

    def __init__(self, param: TensorMapParam, view: TensorMap, buffer: Buffer) -> None:
        self.box, self.view, self.buffer = param.box, view, buffer
        width = buffer.width
        rank = len(self.box)
        self._require(1 <= rank <= 5 and len(view.shape) == len(view.strides) == rank, "one rank, from 1 to 5")
        self._require((buffer.address + view.start * width) % ALIGNMENT == 0, "a 16-byte aligned base")
        self._require(all(0 < extent < 2**31 for extent in view.shape), "extents from 1 to 2**31 - 1")
        self._require(view.strides[-1] == 1, "a last stride of 1")
        self._require(
            all(0 <= stride * width < 2**40 and stride * width % ALIGNMENT == 0 for stride in view.strides[:-1]),
            "strides that are multiples of 16 bytes, from 0 to below 2**40",
        )
        self._require(all(side.bit_count() == 1 for side in self.box), "a box whose sides are powers of two")
        self._require(self.box[-1] * width >= ALIGNMENT, "a box at least 16 bytes wide")
        first, end = buffer.storage
        self.loadable = first <= buffer.address + view.start * width < end  # a load faults if its base is not mapped
        self._offsets = np.tensordot(np.array(view.strides), np.indices(self.box), axes=1)

    def load(self, memory: Memory, corner: Sequence[int]) -> np.ndarray:
        self._require(self.loadable, "a load's base to lie within its storage", corner)
        tile = np.zeros(self.box, self.buffer.bits.dtype)
        inside, origin = self._clip(corner)
        part = tile[inside]
        if not part.size:
            return tile
        offsets = self._offsets[inside]
        first, last = origin + int(offsets.flat[0]), origin + int(offsets.flat[-1])
        if memory.note_read(self.buffer) or first < 0 or last >= len(self.buffer.bits):
            part[...] = memory.load(self.buffer, offsets + origin, tma=True)
        else:  # most loads are of weights, and a strided copy is many times faster than a gather
            width = self.buffer.width
            strides = [stride * width for stride in self.view.strides]
            part[...] = np.ndarray(part.shape, tile.dtype, self.buffer.bits, first * width, strides)
        return tile

    def store(self, memory: Memory, corner: Sequence[int], tile: np.ndarray) -> None:
        self._require(min(corner) >= 0, "a store's coordinates to be 0 or more", corner)
        # A store writes whole 16-byte chunks, even past the end of a row.
        row = self.view.shape[-1]
        whole = corner[-1] + self.box[-1] <= row or row * self.buffer.width % ALIGNMENT == 0
        self._require(whole, "rows that are a multiple of 16 bytes long to clip a store", corner)
        inside, origin = self._clip(corner)
        if tile[inside].size:
            memory.store(self.buffer, self._offsets[inside] + origin, tile[inside], tma=True)

    def _clip(self, corner: Sequence[int]) -> tuple[tuple[slice, ...], int]:
        """The part of the box at `corner` that lies within the shape, and the corner's index in the buffer."""
        self._require(corner[-1] * self.buffer.width % ALIGNMENT == 0, "a 16-byte aligned last coordinate", corner)
        inside = tuple(
            slice(max(0, -at), max(0, extent - at)) for at, extent in zip(corner, self.view.shape, strict=True)
        )
        return inside, self.view.start + sum(at * stride for at, stride in zip(corner, self.view.strides, strict=True))

    def _require(self, holds: bool, rule: str, corner: Sequence[int] = ()) -> None:
        if not holds:
            view = self.view
            found = f"start {view.start}, shape {view.shape}, strides {view.strides}, box {self.box}"
            raise SimulationError(f"{self.buffer.name}{corner or ''}: TMA needs {rule} ({found})")
