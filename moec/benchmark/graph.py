"""Timing a layer that is a graph. No peer runs one, so it is set beside plain torch and its floor."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from torch import Tensor

from moec.benchmark.measure import Benchmark, Calls
from moec.benchmark.peers.base import Arguments, Bound, Setting, Side
from moec.benchmark.result import Work
from moec.ir import graph as g
from moec.runtime import layout
from moec.runtime.check import learns, own_ids
from moec.tuning.workload import Workload


class GraphBenchmark(Benchmark):
    """Takes no peers. The graph's first result is the one that is checked and differentiated."""

    def _own(self, scope: str, _: Setting) -> Side:
        def bind(call: Arguments) -> Bound:
            route = (lambda: own_ids(self.op, call)) if self._graph("layer").choice else None
            return Bound(lambda: self.op._run("forward", dict(call))[0], route)

        return bind

    def _lacking(self, peer: object) -> set[str]:
        return set()

    def _calls(self, tokens: int, routing: str) -> Calls:
        calls = Workload(self.op, tokens, self.setting.dtype, self.setting.device, routing, weights=self._weights).calls
        for call in calls:
            for key, tensor in call.items():
                tensor.requires_grad_(self.setting.training and learns(self._graph("layer"), key, tensor))
        return {"layer": calls}

    def _work(self, calls: Calls, phase: str) -> dict[str, Work]:
        graph, first = self._graph("layer"), calls["layer"][0]
        routings = [self.op._run("forward_with_ids", call)[-1] for call in calls["layer"]] if graph.sort else []
        return {"layer": count_work(graph, first, routings, phase == "backward")}


def count_work(graph: g.Graph, call: Arguments, routings: Sequence[Tensor], backward: bool) -> Work:
    """As `floors.count_work` does for a spec: the mean over calls like this one, each given by its ids."""
    experts, x = graph.sort.experts if graph.sort else 1, call["x"]
    routed = [ids[(ids >= 0) & (ids < experts)] for ids in routings]
    hit = statistics.fmean(len(ids.unique()) for ids in routed) if routed else 0.0
    rows = {g.TOKEN: len(x), g.ROW: statistics.fmean(map(len, routed)) if routed else 0.0}

    def size(op: g.Op) -> float:
        return math.prod(dim.size or rows[dim] for dim in op.dims)

    products = [op for op in graph.ops if type(op) in (g.Linear, g.GroupedGemm)]
    grouped = g.Graph({graph.names[op]: op.operands[1] for op in products if isinstance(op, g.GroupedGemm)}).inputs
    read = {
        key: one.nbytes * (hit / experts if layout.supplied(graph, key)[0].name in grouped else 1)
        for key, one in call.items()
    }
    moved = sum(read.values()) + sum(size(op) for op in graph.results.values()) * x.itemsize
    flops = [2 * size(op) * (op.operands[0].dims[1].size or 1) for op in products]
    if backward:  # each product has two gradients, unless its weight is packed, and each gradient is written once
        flops = [
            one * (1 if isinstance(op.operands[1], g.Decode) else 2) for one, op in zip(flops, products, strict=True)
        ]
        moved += sum(read[key] for key, one in call.items() if one.requires_grad)
    # What a product or the combine takes from an earlier product is written once and read once.
    taken = {op.operands[0] for op in graph.ops if op in products or isinstance(op, g.Combine)}
    between = sum(size(op) for op in taken if not set(products).isdisjoint(g.Graph({"value": op}).ops))
    return Work(sum(flops), moved, 2 * between * x.itemsize, hit)
