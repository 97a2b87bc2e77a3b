"""The graphs behind an entry point: as it is, as training runs it, and its derivative."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from moec.errors import InputError
from moec.ir import graph as g
from moec.ir.dtype import DType
from moec.ir.expr import unique
from moec.ir.graph import Graph
from moec.passes.graph.autodiff import Derivative, differentiate, rebuilt
from moec.passes.kernel.lower import Storage
from moec.runtime.layout import keywords, stack_axis, supplied


@dataclass(frozen=True)
class Entry:
    """Written `name`, `name:phase`, or `name:backward:keyword=dtype,...`. The phases:

    - `save` also gives what the derivative needs;
    - `keep` also gives the routing alone, from which `redo` gives the rest;
    - `backward` gives the gradients of the `wanted` keywords.
    """

    name: str
    phase: str = ""
    wanted: tuple[tuple[str, DType], ...] = ()

    def __str__(self) -> str:
        return ":".join(filter(None, (self.name, self.phase, ",".join(f"{k}={dtype}" for k, dtype in self.wanted))))

    @staticmethod
    @lru_cache(1024)
    def parse(text: str) -> Entry:
        name, phase, wanted = (*text.split(":"), "", "")[:3]
        pairs = [item.split("=") for item in wanted.split(",") if item]
        return Entry(name, phase, tuple((keyword, DType(dtype)) for keyword, dtype in pairs))


@lru_cache(256)
def with_ids(graph: Graph) -> Graph:
    """A graph that also gives the ids that it sorts, as its last result."""
    if graph.sort is None:
        raise InputError("this graph has no `sort`, and so no routing")
    ids = graph.sort.operands[0]
    if isinstance(ids, g.Input) or ids in graph.results.values():
        ids = g.elementwise(lambda e: e, ids, element=g.Element.index)
    return Graph({**graph.results, unique("sorted_ids", {*graph.results, *graph.inputs}): ids})


@lru_cache(256)
def derivative(graph: Graph) -> Derivative:
    """With respect to every input. A gradient that nobody wants is simply no result of the backward graph."""
    return differentiate(graph)


@lru_cache(1024)
def phase_graph(graph: Graph, entry: Entry) -> Graph:
    if not entry.phase:
        return graph
    found = derivative(graph)
    routing = {name: op for name, op in found.saved.items() if op.type.element == "index"}
    if entry.phase in ("save", "keep"):
        return Graph({**graph.results, **(found.saved if entry.phase == "save" else routing)})
    if entry.phase == "redo":
        given = {op.operands[0]: g.Input((), op.type, name=name) for name, op in routing.items()}
        return _led(rebuilt({name: op for name, op in found.saved.items() if name not in routing}, given.get), graph)
    names = [op.name for keyword, _ in entry.wanted for op in supplied(graph, keyword)]
    return _led({f"d_{name}": found.gradients[name] for name in names}, graph)


def _led(results: dict[str, g.Op], whole: Graph) -> Graph:
    """A call's token count and dtype come from its lead. Results that need none get the layer's, and ignore it."""
    if Graph(results).lead or not results:
        return Graph(results)
    assert whole.lead is not None
    (name, first), unread = next(iter(results.items())), g.Outer((g.Reduce((whole.lead,), "sum"),))
    return Graph(results | {name: g.elementwise(lambda value, _: value, first, unread, element=first.type.element)})


@lru_cache(1024)
def in_fixed_order(phase: Graph, graph: Graph) -> Graph:
    """A backward graph with its results in an order that owes nothing to their names, as its kernels then do."""
    names = [f"d_{op.name}" for keyword in reversed(keywords(graph)) for op in supplied(graph, keyword)]
    return Graph({name: phase.results[name] for name in names if name in phase.results})


def full_backward(graph: Graph, dtype: DType) -> str:
    """The entry that gives every gradient of a whole layer that needs a kernel."""
    gradients = derivative(graph).gradients
    names = {keyword: gradients.get(supplied(graph, keyword)[0].name) for keyword in keywords(graph)}
    wanted = [keyword for keyword, gradient in names.items() if gradient and not isinstance(gradient, g.Input)]
    return str(Entry("forward", "backward", tuple((keyword, dtype) for keyword in sorted(wanted))))


def gradient_storage(graph: Graph, entry: Entry) -> dict[str, Storage]:
    """Each gradient has its keyword's dtype, and halves that came stacked leave stacked."""
    found: dict[str, Storage] = {}
    for keyword, dtype in entry.wanted:
        ops = supplied(graph, keyword)
        at = stack_axis(graph, keyword)
        found |= {f"d_{op.name}": Storage(f"d_{keyword}", dtype, at, half) for half, op in enumerate(ops)}
    return found
