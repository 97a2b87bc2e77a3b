"""Tracing a whole layer."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moec.errors import InputError
from moec.ir.graph import Graph
from moec.ir.text import to_text
from moec.ir.verify import verify
from moec.tracing.build import Builder
from moec.tracing.nodes import Node, Notes, Refusal
from moec.tracing.rules import RULES, dimension
from moec.tracing.tracer import Tracer, Unsupported

# Sizes for the leading dimensions. The code is traced with both, and may not tell them apart.
_FEW, _MANY = (3, 5, 7, 11, 13, 17), (4099, 19, 23, 29, 31, 37)
_MOST_DOUBTFUL = 8

Function = Callable[[dict[str, Tensor]], Any]


class Argument(NamedTuple):
    """A tensor that a layer takes. With `per_token`, the leading dimensions come before `shape`."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    per_token: bool = False


@dataclass(frozen=True)
class Traced:
    graph: Graph
    keywords: dict[str, str]  # the graph's keyword for each argument that it reads, the layer's input first
    shapes: tuple[tuple[int, ...], ...]  # of each result, after its leading dimensions
    packed_in: type | None  # tuple or list; None for a lone tensor
    steering: tuple[str, ...]  # the arguments that have an entry for each choice, and no gradient


def trace(function: Function, arguments: Sequence[Argument], leading: int | Sequence[int], home: str) -> Traced:
    """The graph of a function of named tensors, of which the first is the layer's input. `home` names the function.

    `leading` is the number of the input's leading dimensions. If it gives their sizes instead, then any other argument
    marked `per_token` may be a weight that begins with those sizes by chance, as [E, H] does when there are E tokens.
    """
    sizes = () if isinstance(leading, int) else tuple(leading)
    rank = max(1, leading if isinstance(leading, int) else len(leading))
    if rank > len(_FEW):
        raise InputError(f"the layer's input has {rank} leading dimensions, and the limit is {len(_FEW)}")
    doubtful = [] if isinstance(leading, int) else [one.name for one in arguments[1:] if one.per_token][:_MOST_DOUBTFUL]
    failures: list[tuple[int, Exception]] = []
    for weights in (names for n in range(len(doubtful) + 1) for names in itertools.combinations(doubtful, n)):
        tried = [
            Argument(one.name, one.dtype, (*sizes, *one.shape)) if one.name in weights else one for one in arguments
        ]
        few, many = (Tracer(Notes(counts[:rank]), RULES, arguments[0].dtype, home) for counts in (_FEW, _MANY))
        try:
            found, again = (apart(_trace, tracer, function, tried) for tracer in (few, many))
        except Exception as error:
            failures.append((few.steps + many.steps, error))
            continue
        if to_text(found.graph) != to_text(again.graph):
            raise Unsupported(f"{home}: what it computes depends on the number of tokens, and a layer's graph cannot")
        return found
    raise max(failures, key=lambda failure: failure[0])[1]


def place_of(function: Any) -> str:
    """Where a function or a module's `forward` is defined, or else its name."""
    code = getattr(getattr(function, "forward", function), "__code__", None)
    name = getattr(function, "__name__", type(function).__name__)
    return f"{code.co_filename}, line {code.co_firstlineno}" if code else name


def apart[T](function: Callable[..., T], *arguments: Any) -> T:
    """Call in a new thread, which has none of the caller's modes: autocast, `no_grad`, or another tracer's."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def _trace(tracer: Tracer, function: Function, arguments: Sequence[Argument]) -> Traced:
    tensors: Mapping[str, Tensor] = {
        one.name: tracer.argument(one.name, one.shape, one.dtype, one.per_token) for one in arguments
    }
    lead = tracer.notes.node(tracer.value(tensors[arguments[0].name]).expr)
    returned = tracer.run(lambda: function(dict(tensors)))
    outputs = list(returned) if isinstance(returned, tuple | list) else [returned]
    if not outputs or not all(isinstance(output, Tensor) for output in outputs):
        kinds = ", ".join(type(output).__name__ for output in outputs) or "nothing"
        raise Unsupported(f"{tracer.home}: a layer returns a tensor or a tuple of tensors, and this returns {kinds}")
    try:
        nodes, shapes = zip(*(_result(tracer, output) for output in outputs), strict=True)
    except Refusal as refusal:
        raise Unsupported(f"{tracer.notes.site or tracer.home}: the result {refusal}") from None
    results = [(node, output.dtype == tracer.model) for node, output in zip(nodes, outputs, strict=True)]
    builder = Builder(tracer.notes, lead, results, tracer.model)
    graph = builder.graph()
    verify(graph, tracer.home)
    packed_in = list if isinstance(returned, list) else tuple if isinstance(returned, tuple) else None
    return Traced(graph, builder.keywords, shapes, packed_in, tuple(builder.steering()))


def _result(tracer: Tracer, tensor: Tensor) -> tuple[Node, tuple[int, ...]]:
    """A result's node, and its shape after the leading dimensions."""
    notes, value = tracer.notes, tracer.value(tensor)
    rank = len(notes.leading)
    if value.axes[:rank] != tuple((dim,) for dim in notes.leading) or notes.token not in notes.dims(value.expr):
        raise Refusal("must have the leading dimensions of the layer's input, with a row for each token")
    wide = [dimension(tracer, value, at) for at in range(rank, tensor.dim()) if tensor.shape[at] > 1]
    if len(wide) > 1 or tensor.dtype == torch.bool:
        raise Refusal("must be floats or ids, with at most one dimension after the tokens'")
    return notes.node(value.expr), tuple(tensor.shape[rank:])
