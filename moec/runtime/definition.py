"""What `moec.compile` was asked for, and the programs that follow from it. Nothing here needs torch."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache

from moec.backends.base import Executable, executable_type
from moec.errors import InputError
from moec.ir.dtype import DType
from moec.ir.graph import Graph
from moec.ir.kernel import Program
from moec.ir.tile import TileKernel
from moec.ir.schedule import Schedule
from moec.ir.target import Target
from moec.passes.build import build
from moec.passes.pipeline import Observer, run_passes
from moec.runtime.layout import Layout, views
from moec.scheduling.choose import choose
from moec.scheduling.shape import Shape
from moec.spec import LayerSpec


@dataclass(frozen=True)
class Plan:
    """The kernels for one entry point, set of layouts and bucket."""

    program: Program[TileKernel]
    executable: Executable
    keywords: tuple[str, ...]  # whose tensors the program takes, in order
    schedule: Schedule
    origin: str  # of the schedule


@dataclass(frozen=True, eq=False)
class Definition:
    layer: LayerSpec | Graph
    target: str = "auto"
    backend: str = "auto"
    simulate: bool = False
    schedule: Schedule | None = None  # None: the best known for each bucket

    def encode(self) -> str:
        """All of it as text. The torch op takes this, so a traced program means the same in any process."""
        if isinstance(self.layer, Graph):
            from moec.ir.text import to_text

            layer: object = to_text(self.layer)
        else:
            defaults = LayerSpec.__dataclass_fields__
            layer = {key: value for key, value in self.layer.to_dict().items() if value != defaults[key].default}
        schedule = self.schedule and self.schedule.to_dict()
        return json.dumps([layer, self.target, self.backend, self.simulate, schedule], separators=(",", ":"))

    def graph(self, entry: str = "forward", given: Collection[str] = ()) -> Graph:
        if isinstance(self.layer, LayerSpec):
            return _built(self.layer, entry, frozenset(given) & {"ids", "residual"})
        if entry != "forward":
            raise InputError(f"`{entry}` needs an op compiled from a LayerSpec; a graph has just its own results")
        return self.layer

    def shape(self, dtype: DType) -> Shape:
        # Every entry point is scheduled as the whole layer is, so that `route` rounds its logits the same way.
        return Shape.of(self.graph(), dtype)

    def plan(
        self,
        entry: str,
        layouts: Mapping[str, Layout],
        target: Target,
        max_tokens: int,
        tf32: bool = False,
        observe: Observer | None = None,
    ) -> Plan:
        graph = self.graph(entry, layouts)
        dtype = layouts["x" if "x" in layouts else "router_input"].dtype
        schedule, origin = (self.schedule, "given") if self.schedule else choose(self.shape(dtype), target, max_tokens)
        inputs, keywords = views(graph, layouts, max_tokens)
        program = run_passes(graph, inputs, dtype, max_tokens, schedule, target, observe)
        return Plan(
            program, executable_type(self.backend, target)(program, target, tf32), tuple(keywords), schedule, origin
        )


_built = lru_cache(256)(build)


@lru_cache(1024)
def decode(text: str) -> Definition:
    layer, target, backend, simulate, schedule = json.loads(text)
    schedule = schedule and Schedule.from_dict(schedule)
    if isinstance(layer, str):
        from moec.ir.parse import parse_graph

        return Definition(parse_graph(layer), target, backend, simulate, schedule)
    return Definition(LayerSpec(**layer), target, backend, simulate, schedule)
