"""Routing within each token's best groups of experts, as DeepSeek spells it. The graph's top-k does it all in one op.

    merit = keys.view(-1, groups, size).topk(2).values.sum(-1)        a "grouped" node; or the groups' maxima
    kept = torch.zeros_like(merit).scatter(-1, merit.topk(n).indices, 1)                    a "kept" node
    kept = kept[..., None].expand(-1, groups, size).reshape(-1, groups * size)              another, for each choice
    ids = keys.masked_fill(~kept.bool(), -inf).topk(k).indices

Neither kind of node is an op, so `build` refuses a layer whose result still depends on one.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from moec.ir.dtype import F32, I32
from moec.ir.expr import ONE, ZERO, Expr, const, is_call, substitute
from moec.tracing.nodes import Dimension, Node, Refusal, Value, converted, is_number
from moec.tracing.tracer import Tracer, scalar_type
from moec.tracing.views import VIEWS

Rule = tuple[int, int, int]  # of `TopK`: the groups, those kept, and the keys that rank one


class _Kept(NamedTuple):
    keys: Node
    choice: Dimension
    rule: Rule


def view(tracer: Tracer, result: Tensor, x: Tensor, *_: object) -> Value:
    value = tracer.value(x)
    if tracer.notes.token in tracer.notes.dims(value.expr) and x.dim() > 1 and result.dim() > 1:
        value = _into_groups(tracer, value, *result.shape[-2:]) or _out_of_groups(tracer, value, result) or value
    return replace(value, axes=VIEWS["view"](result.shape, value.axes))


def _into_groups(tracer: Tracer, value: Value, count: int, size: int) -> Value | None:
    notes, last = tracer.notes, value.axes[-1]
    if len(last) != 1 or last[0].fixed or last[0].size != count * size or 1 in (count, size):
        return None
    group, member = Dimension(count, "group"), Dimension(size, "member")
    node = notes.add("grouped", [notes.node(value.expr)], [notes.token, group, member], F32, last[0])
    return replace(value, expr=node.var, axes=(*value.axes[:-1], (group,), (member,)))


def _out_of_groups(tracer: Tracer, value: Value, result: Tensor) -> Value | None:
    marks, *others = tracer.notes.leaves(value.expr)
    if others or marks.kind != "kept" or value.axes[-2] != marks.dims[1:] or tracer.varies(value, value.axes[-1]):
        return None
    choice = marks.detail.choice
    if not result.shape[-1] == choice.size == math.prod(dim.size for axis in value.axes[-2:] for dim in axis):
        return None
    node = tracer.notes.add("kept", [], [tracer.notes.token, choice], I32, marks.detail)
    return replace(value, expr=substitute(value.expr, {marks.var: node.var}), axes=(*value.axes[:-2], (choice,)))


def scatter(tracer: Tracer, result: Tensor, x: Tensor, dim: int, index: Tensor, mark: Any, **options: Any) -> Value:
    blank, ids, dtype = tracer.value(x), tracer.value(index), scalar_type(result.dtype)
    marks = is_number(blank.expr, 0) and not isinstance(mark, Tensor) and mark == 1 and not options
    if marks and dim % x.dim() == x.dim() - 1 and x.shape[:-1] == index.shape[:-1]:
        if x.shape[-1] == 1:  # a lone group is always kept
            return Value(converted(const(1), dtype), blank.axes)
        best = tracer.notes.node(ids.expr)
        if best.kind == "top_k" and ids.axes[-1] == best.dims[1:] and (kept := _kept(best)):
            group = best.detail[0]
            if x.shape[-1] == group.size:
                node = tracer.notes.add("kept", [], [tracer.notes.token, group], I32, kept)
                return Value(converted(node.var, dtype), (*ids.axes[:-1], (group,)))
    raise Refusal("can only mark each token's best groups of experts with ones, in a tensor of zeros")


def _kept(best: Node) -> _Kept | None:
    """What a top-k of groups means, if it ranks them by the sum of their highest keys."""
    merit, count = best.operands[0], None
    kind, over = merit.detail if merit.kind == "reduce" else ("sum", merit.dims[-1])
    values = merit.operands[0] if merit.kind == "reduce" else merit
    if values.kind == "grouped" and merit is not values and over is values.dims[2]:
        count = 1 if kind == "max" else over.size
    elif values.kind == "take" and over is values.dims[-1] and (merit is not values or over.size == 1):
        values, ids = values.operands
        if values.kind == "grouped" and ids.operands == (values,) and ids.detail == (values.dims[2], None):
            count = 1 if kind == "max" else over.size
    if not count or best.detail != (values.dims[1], None):
        return None
    return _Kept(values.operands[0], values.detail, (values.dims[1].size, best.dims[1].size, count))


def unmasked(tracer: Tracer, keys: Expr) -> tuple[Expr, Rule | None]:
    """What a top-k of these keys ranks, and within which groups."""
    marks = [node for node in tracer.notes.leaves(keys) if node.kind == "kept"]
    if len(marks) != 1 or marks[0].dims[1] is not marks[0].detail.choice:
        return keys, None
    kept = marks[0].detail
    inside, outside = (substitute(keys, {marks[0].var: mark}) for mark in (ONE, ZERO))
    own = kept.keys.detail if kept.keys.kind == "map" else kept.keys.var
    if inside not in (own, kept.keys.var):
        raise Refusal("must choose the experts by the same keys that ranked their groups")
    positive = own in tracer.softmaxes or is_call(own, "sigmoid")
    if not (is_number(outside, -math.inf) or (positive and is_number(outside, 0))):
        raise Refusal("may choose an expert of a group that lost, since its key is not -inf, nor 0 among scores")
    return own, kept.rule
