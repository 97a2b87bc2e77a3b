"""Move a row's scale from after a product to before it, which is the same function.

Its derivative is far cheaper: the scale's gradient needs the product's narrow input, and never its wide output.

    %out = grouped_gemm(%act, %down, %order)          %row_gates = permute(%gates, %order)
    %y = combine(%out, %order, %gates)          =>    %weighted = map(%act, %row_gates) { %act * %row_gates }
                                                      %out = grouped_gemm(%weighted, %down, %order)
                                                      %y = combine(%out, %order)
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from moec.ir import graph as g
from moec.ir.expr import Expr, is_call, substitute
from moec.ir.graph import Element, Graph, Op, elementwise

_MOST_DEPTH = 8  # ops that a scale sinks through


def sink_scales(graph: Graph) -> dict[Op, Op]:
    """For each op, one with the same value. Ops that come before every scale stay the same objects."""
    new: dict[Op, Op] = {}
    for op in graph.ops:
        operands = tuple(new[operand] for operand in op.operands)
        current = op if operands == op.operands else replace(op, operands=operands)
        if isinstance(current, g.Combine) and len(operands) == 3:
            rows, order, gates = operands
            current = g.Combine((_scaled(rows, g.Permute((gates, order), name="row_gates")), order))
        elif isinstance(current, g.Map) and (factor := _factor(current)):
            current = _scaled(operands[0], factor)
        new[op] = current
    return new


def _factor(op: g.Map) -> Op | None:
    """If the map only multiplies a rounded product by one number for each token, that number."""
    (first, *others), (value, *arguments) = op.operands, op.arguments
    rounded_product = _is_identity(first) and type(first.operands[0]) is g.Linear
    if not (rounded_product and is_call(op.body, "mul") and op.body.args[0] is value and op.element == "f32"):
        return None
    factor = op.body.args[1]
    if value in factor.free or not others or any(other.dims != first.dims[:1] for other in others):
        return None
    return elementwise(lambda *values: substitute(factor, dict(zip(arguments, values, strict=True))), *others)


def _is_identity(op: Op) -> bool:
    return isinstance(op, g.Map) and op.body is op.arguments[0] and len(op.operands) == 1


def _scaled(value: Op, scale: Op) -> Op:
    # A low-rank term reads the same rows as the product beside it, and the two scale them once.
    @cache
    def weighted(rows: Op) -> Op:
        return elementwise(Expr.__mul__, rows, scale, element=Element.model, name="weighted")

    def product(op: Op, depth: int) -> Op:
        rows = op.operands[0]
        if depth < _MOST_DEPTH and _is_identity(rows) and type(rows.operands[0]) is type(op):
            return replace(
                op, operands=(replace(rows, operands=(product(rows.operands[0], depth + 1),)), *op.operands[1:])
            )
        return replace(op, operands=(weighted(rows), *op.operands[1:]))

    def scaled(op: Op, depth: int) -> Op:
        if type(op) in (g.Linear, g.GroupedGemm):
            return product(op, depth)
        if depth < _MOST_DEPTH and _is_identity(op):
            return scaled(op.operands[0], depth + 1)
        if depth < _MOST_DEPTH and _is_sum(op):
            return replace(op, operands=tuple(scaled(operand, depth + 1) for operand in op.operands))
        return elementwise(Expr.__mul__, op, scale)

    return scaled(value, 0)


def _is_sum(op: Op) -> bool:
    adds = isinstance(op, g.Map) and is_call(op.body, "add") and op.body.args == tuple(op.arguments)
    return adds and all(operand.dims == op.dims for operand in op.operands)
