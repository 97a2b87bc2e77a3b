"""The side that always runs: the layer's graph in plain torch, in the model's dtype, with a loop over the experts."""

from __future__ import annotations

from moec.benchmark.peers.base import Arguments, Bound
from moec.ir.graph import Decode, Graph
from moec.ir.interpret import interpret
from moec.runtime.check import graph_inputs


def bind(graph: Graph, call: Arguments) -> Bound:
    inputs, dtype = graph_inputs(graph, call), call["x"].dtype
    result, choice = next(iter(graph.results)), graph.choice
    notes = ["plain torch, with a loop over the experts that are hit"]
    if any(isinstance(op, Decode) for op in graph.ops):
        notes.append("decodes its packed weights in every call")
    return Bound(
        lambda: interpret(graph, inputs, dtype=dtype)[result],
        (lambda: interpret(Graph({"ids": choice}), inputs, dtype=dtype)["ids"]) if choice else None,
        tuple(notes),
    )
