"""Move a norm's scale from before a product to after it, so that the product need not wait for whole rows.

    %r = map(reduce(%act * %act)) { rsqrt(...) }
    %normed = map(%act, %r, %w) { %act * %r * %w }     =>    %weighted = map(%act, %w) { %act * %w }
    %out = grouped_gemm(%normed, %down, %order)              %out = map(grouped_gemm(%weighted, ...), %r) { ... * %r }

A product is linear in each row, so this is the same function, rounded as often. It is done only where the normalised
value then has no reader left, and no further pass over memory takes its place.
"""

from __future__ import annotations

import math
from dataclasses import replace

from moec.ir import graph as g
from moec.ir.dtype import F16, DType
from moec.ir.expr import Expr, const, is_call, substitute
from moec.ir.graph import Element, Graph, Op, elementwise


def fold_norms(graph: Graph, model: DType) -> Graph:
    linear = _read_only_by_products(graph)
    new: dict[Op, Op] = {}
    pending: dict[Op, tuple[Op, Op]] = {}  # a value as its rows before scaling, and each row's scale
    for op in graph.ops:
        operands = tuple(new[operand] for operand in op.operands)
        new[op] = op if operands == op.operands else replace(op, operands=operands)
        if scaled := [operand for operand in op.operands if operand in pending]:
            rows, scale = pending[scaled[0]]
            unscaled = replace(op, operands=tuple(rows if one is scaled[0] else new[one] for one in op.operands))
            if isinstance(op, g.Linear | g.GroupedGemm):
                new[op] = elementwise(Expr.__mul__, unscaled, scale, name=op.name)
            else:
                pending[op] = unscaled, g.Permute((scale, operands[1])) if isinstance(op, g.Permute) else scale
        elif op in linear and (parts := _split(new[op])) and _pays(parts[0], linear[op], model):
            pending[op] = parts
    return Graph({name: new[op] for name, op in graph.results.items()})


def _read_only_by_products(graph: Graph) -> dict[Op, bool]:
    """Values whose rows reach nothing but products, linearly; each with whether they are weighted on the way."""
    found: dict[Op, bool] = {}
    results = set(graph.results.values())
    for op in reversed(graph.ops):
        if len(op.dims) == 2 and op.type.per_token and op not in results:
            others = [user for user in graph.users[op] if not isinstance(user, g.Linear | g.GroupedGemm)]
            if all(user in found and _passes_scale(user, op) for user in others):
                found[op] = any(found[user] or _computes(user) for user in others)
    return found


def _passes_scale(user: Op, rows: Op) -> bool:
    if not isinstance(user, g.Map):
        return isinstance(user, g.Permute)
    mine = [argument for argument, operand in zip(user.arguments, user.operands, strict=True) if operand is rows]
    reading = [factor for factor in _factors(user.body) if not factor.free.isdisjoint(mine)]
    alone = not any(operand.type.per_token and operand is not rows for operand in user.operands)
    return alone and len(reading) == 1 and reading[0] is mine[0]


def _split(op: Op) -> tuple[Op, Op] | None:
    """A map as its rows and their scales, if it multiplies each row by a number that comes from a sum over it."""
    if not isinstance(op, g.Map) or op.element == "index":
        return None
    operands = dict(zip(op.arguments, op.operands, strict=True))
    per_row = {argument for argument, operand in operands.items() if operand.dims == op.dims[:1]}
    scalars = {argument for argument, operand in operands.items() if not operand.dims}
    scales = [one for one in _factors(op.body) if one.free & per_row and one.free <= per_row | scalars]
    rest = [one for one in _factors(op.body) if one not in scales]
    if not scales or any(one.free & per_row for one in rest):
        return None

    def mapped(factors: list[Expr], element: Element, name: str) -> Op:
        body = math.prod(factors, start=const(1.0))
        read = [argument for argument in operands if argument in body.free] or op.arguments
        values = [operands[argument] for argument in read]
        return elementwise(
            lambda *a: substitute(body, dict(zip(read, a, strict=True))), *values, element=element, name=name
        )

    rows, scale = mapped(rest, op.element, op.name), mapped(scales, Element.f32, "row_scale")
    norm = any(isinstance(one, g.Reduce) and one.over == op.dims[1] for one in Graph({"scale": scale}).ops)
    return (rows, scale) if norm and rows.dims == op.dims else None


def _pays(rows: Op, weighted: bool, model: DType) -> bool:
    source = rows.operands[0]
    if not (weighted or _computes(rows)) and source.type.element == "model":
        return True  # the product reads the very rows that the norm did
    # New rows come free from an epilogue. Before they are normalised, they might leave fp16's range.
    while isinstance(source, g.Map):
        source = max(source.operands, key=lambda one: len(one.dims))
    return model != F16 and isinstance(source, g.Linear | g.GroupedGemm)


def _computes(op: Op) -> bool:
    return isinstance(op, g.Map) and op.body is not op.arguments[0]


def _factors(body: Expr) -> list[Expr]:
    """A product's factors. A divisor counts as its reciprocal."""
    found: list[Expr] = []
    stack = [body]
    while stack and len(found) < 16:
        node = stack.pop()
        if is_call(node, "mul"):
            stack += reversed(node.args)
        elif is_call(node, "div") and node.args[0].free:
            stack += (1.0 / node.args[1], node.args[0])
        else:
            found.append(node)
    return [body] if stack else found
