"""The work in one bucket of a layer, as a cost model counts it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from moec.ir.dtype import DType
from moec.ir.problem import GROUPED_KINDS, ROUTING_KINDS, Kind, Problem, Product, Routing
from moec.ir.schedule import Schedule
from moec.ir.target import Target
from moec.scheduling.gpu_constants import FITTED, Constants


@dataclass(frozen=True)
class Work:
    """A graph's problems, as fusion leaves them with its rows sorted and without."""

    dtype: DType
    routing: Routing
    sorted: tuple[Problem, ...]
    unsorted: tuple[Problem, ...] | None  # None: its rows have to be sorted

    def problems(self, sorts: bool) -> tuple[Problem, ...]:
        return self.sorted if sorts or self.unsorted is None else self.unsorted

    def __str__(self) -> str:
        """Its routing and large products. Layers that agree in these share tuning records."""
        parts = [f"{self.dtype}-e{self.routing.experts}-k{self.routing.top_k}-c{self.routing.choices}"]
        for problem in sorted(self.sorted, key=lambda problem: problem.key):
            if problem.products and problem.kind not in (Kind.router, Kind.narrow):
                others = [f"{one.cols}x{one.depth}-{one.weights}" for one in problem.products[1:]]
                parts.append("+".join([problem.key, *sorted(others)]))
        return " ".join(parts)


@dataclass(frozen=True)
class Counts:
    """What the audit found in a launch's binary. Each takes the place of a figure that the model would work out."""

    blocks_per_sm: int
    instructions_per_weight: float | None


@dataclass(frozen=True)
class Job:
    """One problem at one token count."""

    problem: Problem
    target: Target
    tokens: int
    even: bool = False  # slots are dealt to the experts in turn, and not drawn at random
    counts: Counts | None = None
    constants: Constants = FITTED

    @property
    def routing(self) -> Routing:
        return self.problem.routing

    @property
    def main(self) -> Product:
        return self.problem.products[0]

    @property
    def slots(self) -> int:
        return self.tokens * self.routing.top_k

    @property
    def rows(self) -> int:
        """Of the result."""
        return self.slots if self.problem.per_row else self.tokens

    @property
    def load(self) -> float:
        """The rows that each of the main product's matrices multiplies, on average."""
        return self.slots / self.routing.choices if self.main.grouped else self.tokens

    @property
    def experts_hit(self) -> float:
        if self.even:
            return self.routing.experts * min(1, self.slots / self.routing.choices)
        return self.routing.experts_hit(self.tokens)

    @cached_property
    def shares(self) -> tuple[float, float]:
        """The grouped products and the dense ones, each in units of the main product's size."""
        sizes = [
            (one.grouped, one.cols * one.depth / (self.main.cols * self.main.depth)) for one in self.problem.products
        ]
        return sum(size for grouped, size in sizes if grouped), sum(size for grouped, size in sizes if not grouped)

    def row_tiles(self, height: int) -> float:
        """How many tiles of the main product's width and depth the launch has, on average."""
        grouped, dense = self.shares
        if self.even:
            routed = self.experts_hit * math.ceil(self.slots / self.routing.choices / height)
        else:
            routed = _routed_tiles(self.routing, self.tokens, height)
        return grouped * routed + dense * math.ceil(self.tokens / height)


@lru_cache(256)
def _routed_tiles(routing: Routing, tokens: int, height: int) -> float:
    """Each expert's load is taken as a Poisson count."""
    load = tokens * routing.top_k / routing.choices
    if load > 20 * height:
        return routing.experts * (load / height + 0.5)
    spread = math.sqrt(2 * load)
    later = sum(math.erfc((n * height + 0.5 - load) / spread) / 2 for n in range(1, int(2 * load / height) + 3))
    return routing.experts_hit(tokens) + routing.experts * later


@dataclass(frozen=True)
class Structure:
    """The part of a schedule that several problems share."""

    family: str
    height: int  # of a row tile
    chunk: int
    fuse_logits: bool

    @staticmethod
    def of(schedule: Schedule) -> Structure:
        return Structure(schedule.family, schedule.height * schedule.sorts, schedule.chunk, schedule.fuse_logits)

    @property
    def sorts(self) -> bool:
        return self.family != "decode"

    def seen_by(self, kind: Kind) -> Structure:
        """Without what a kind of problem does not depend on, so that its ranking is worked out once."""
        if kind in GROUPED_KINDS:
            return replace(self, chunk=16, fuse_logits=False)
        plain = replace(self, height=0, family="tile" if self.sorts else "decode")
        return plain if kind in ROUTING_KINDS else replace(plain, chunk=16, fuse_logits=False)
