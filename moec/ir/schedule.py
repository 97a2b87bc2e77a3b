"""Schedules: the choices that change a program's speed and rounding, and nothing else."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

FAMILIES = ("decode", "stream", "tile")
STAGES = ("logits", "select", "count", "scan", "scatter", "up", "down", "combine")


@dataclass(frozen=True)
class Tiling:
    """How one stage is cut into blocks. Sizes are powers of two, and shrink to fit a short axis."""

    rows: int = 1
    cols: int = 1
    depth: int = 1
    warps: int = 4
    stages: int = 1  # loads in flight along the depth loop
    unroll: int = 1  # depth steps in one trip of the loop
    swap: bool = False  # put the columns on the matrix unit's 64-row side
    resident: int = 0  # persistent blocks on each SM; 0 gives each tile its own block
    flatten: bool = False  # load a persistent block's next tile during this tile's epilogue
    group: int = 1  # row tiles that walk the columns together, to share them in L2
    slices: int = 1  # column slices that the epilogue runs in
    box_store: bool = False  # store through TMA


@dataclass(frozen=True)
class Schedule:
    """A whole layer's choices, for one bucket of token counts."""

    family: str
    tilings: Mapping[str, Tiling]  # by stage
    chunk: int = 64  # tokens that the counting sort takes in one block
    fuse_logits: bool = False  # compute logits in the launch that selects from them
    dependent: bool = False  # let each launch start while the one before it drains

    def with_tiling(self, stage: str, **changes: Any) -> Schedule:
        return replace(self, tilings={**self.tilings, stage: replace(self.tilings[stage], **changes)})


def power_of_two(n: int) -> int:
    """The least power of two that is at least n."""
    return 1 << max(0, n - 1).bit_length()
