"""Which of a graph's values reach memory, and in which stage. The others are computed where they are read."""

from __future__ import annotations

from moec.ir import graph as g
from moec.ir.graph import Graph, Op

_PRODUCTS = {g.Linear, g.GroupedGemm}


def place(graph: Graph, sorts: bool) -> dict[Op, str]:
    """The stage of each stored value. Without `sorts`, a block owns its output columns and combines in place."""
    stages: dict[Op, str] = {}
    work: dict[Op, set[type[Op]]] = {}  # what reading a value would compute afresh
    history: dict[Op, set[type[Op]]] = {}  # what came before that

    def store(op: Op) -> None:
        if op in stages:
            return
        if isinstance(op, g.Router):
            stages[op] = "logits"
        elif work[op] & _PRODUCTS:
            stages[op] = "down" if history[op] & _PRODUCTS or g.Combine in work[op] else "up"
        else:
            stages[op] = "combine" if g.Sort in work[op] | history[op] else "select"
        history[op] |= work[op]
        work[op] = set()

    for op in graph.ops:
        for position, operand in enumerate(op.operands):
            if isinstance(op, g.Combine) and position == 0:
                needed = sorts
            elif isinstance(op, g.Map):
                # A dense product beside the combine runs with the grouped ones, on the matrix units.
                combines = any(g.Combine in work[other] for other in op.operands)
                needed = sorts and combines and bool(work[operand] & _PRODUCTS)
            elif isinstance(op, g.Reduce | g.TopK) or (isinstance(op, g.Take) and position == 0):
                needed = bool(work[operand] & {*_PRODUCTS, g.Combine})
            else:
                needed = bool(work[operand] & {*_PRODUCTS, g.Combine, g.Reduce, g.Take})
            if needed:
                store(_product_of(operand, work) if isinstance(op, g.Map) else operand)
        work[op] = {type(op)}.union(*(work[operand] for operand in op.operands))
        history[op] = set().union(*(history[operand] for operand in op.operands))
        if isinstance(op, g.Router | g.TopK) or op in graph.results.values():
            store(op)
    return stages


def _product_of(op: Op, work: dict[Op, set[type[Op]]]) -> Op:
    """Where a product's result is rounded to the model's dtype, which halves what is stored; else `op` itself."""
    sources = [operand for operand in op.operands if work[operand] & _PRODUCTS]
    if op.type.element != "model" and len(sources) == 1 and sources[0].type.element == "model":
        work[op] -= _PRODUCTS
        return sources[0]
    return op
