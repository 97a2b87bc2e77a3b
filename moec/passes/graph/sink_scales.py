"""Move a row's scale from after a product to before it, which is the same function.

Its derivative is far cheaper: the scale's gradient needs the product's narrow input, and never its wide output.
"""

from __future__ import annotations

from dataclasses import replace

from moec.ir import graph as g
from moec.ir.expr import Expr, is_call, substitute
from moec.ir.graph import Element, Graph, Op, elementwise


def sink_scales(graph: Graph) -> Graph:
    """Ops that come before every scale stay the same objects."""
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
    return Graph({name: new[op] for name, op in graph.results.items()})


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
    if _is_identity(value):
        return _scaled(value.operands[0], scale)
    adds = isinstance(value, g.Map) and is_call(value.body, "add") and value.body.args == tuple(value.arguments)
    if adds and all(operand.dims == value.dims for operand in value.operands):
        return replace(value, operands=tuple(_scaled(operand, scale) for operand in value.operands))
    if type(value) in (g.Linear, g.GroupedGemm):
        rows = elementwise(Expr.__mul__, value.operands[0], scale, element=Element.model, name="weighted")
        return replace(value, operands=(rows, *value.operands[1:]))
    return elementwise(Expr.__mul__, value, scale)
