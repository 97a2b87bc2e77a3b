"""The work in one bucket of a layer, as a cost model counts it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from moec.ir.schedule import Schedule
from moec.ir.target import Target
from moec.scheduling.shape import Shape


@dataclass(frozen=True)
class Job:
    shape: Shape
    target: Target
    tokens: int

    @property
    def slots(self) -> int:
        return self.tokens * self.shape.top_k

    @property
    def load(self) -> float:
        """Rows an expert, on average."""
        return self.slots / self.shape.choices

    def accumulators(self, stage: str) -> int:
        """Products that one tile of the stage keeps side by side."""
        return self.shape.halves if stage == "up" and not self.shape.backward else 1

    def sides(self, stage: str) -> tuple[int, int]:
        """The columns and the depth of one expert's product."""
        shape = self.shape
        if stage == "up":
            return shape.inner, shape.hidden
        return shape.hidden, shape.inner * (shape.halves if shape.backward else 1)

    @lru_cache(256)  # noqa: B019
    def row_tiles(self, height: int) -> float:
        """How many tiles the routed rows fill, on average, if each expert's load is a Poisson count."""
        if self.load > 20 * height:
            return self.shape.experts * (self.load / height + 0.5)
        spread = math.sqrt(2 * self.load)
        later = sum(
            math.erfc((n * height + 0.5 - self.load) / spread) / 2 for n in range(1, int(2 * self.load / height) + 3)
        )
        return self.shape.experts_hit(self.tokens) + self.shape.experts * later


@dataclass(frozen=True)
class Structure:
    """The part of a schedule that several stages share."""

    family: str
    height: int  # of a row tile
    chunk: int
    fuse_logits: bool

    @staticmethod
    def of(schedule: Schedule) -> Structure:
        height = 0 if schedule.family == "decode" else schedule.tilings["up"].rows
        return Structure(schedule.family, height, schedule.chunk, schedule.fuse_logits)

    def seen_by(self, stage: str) -> Structure:
        """Without what the stage does not depend on, so that its ranking is worked out once."""
        if stage in ("up", "down", "combine", "outer", "steer", "sum"):
            return replace(self, chunk=16, fuse_logits=False)
        return replace(self, height=0, family="decode" if self.family == "decode" else "tile")

    def stages(self, job: Job) -> tuple[str, ...]:
        if self.family == "decode":
            return "logits", "up", "down"
        scan = ("scan",) if self.fuse_logits and job.tokens > self.chunk else ()
        return "logits", "select", "count", *scan, "scatter", "up", "down", "combine", *["outer"] * job.shape.backward
