"""aten's operators that are neither elementwise nor views: products, reductions, choices and parts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moec.ir.dtype import F32, I32
from moec.ir.expr import Var, cast, const, substitute, where
from moec.tracing import groups
from moec.tracing.nodes import Axis, Dimension, Node, Refusal, Value, converted, keep_apart, size_of
from moec.tracing.tracer import Rule, Tracer, scalar_type

Dims = int | Sequence[int] | None


def dimension(tracer: Tracer, value: Value, at: int) -> Dimension:
    """The one dimension of fixed size that an axis runs along."""
    axis, dims = value.axes[at], tracer.notes.dims(value.expr)
    if any(dim.fixed for dim in axis):
        raise Refusal("runs across tokens or rows, and a layer computes each token alone")
    found = [dim for dim in dims if dim.size == 1] if size_of(axis) == 1 and not tracer.varies(value, axis) else axis
    if len(found) != 1 or found[0].root not in dims:
        raise Refusal("needs one whole dimension, and this axis is flattened from several, or repeats its elements")
    return found[0]


def along(tracer: Tracer, value: Value, at: int, dim: Dimension) -> Node:
    """The node of a value for each token or row, with this as the dimension of its one other axis."""
    notes = tracer.notes
    if dim.size == 1:
        node = notes.node(value.expr)
        return notes.add("widened", [node], [*(one for one in node.dims if one.fixed), dim], F32)
    dimension(tracer, value, at)
    return notes.node(tracer.aligned(value, at, (dim,)).expr)


def _with_axis(value: Value, at: int, axis: Axis | None) -> tuple[Axis, ...]:
    axes = list(value.axes)
    axes[at % len(axes) : at % len(axes) + 1] = [] if axis is None else [axis]
    return tuple(axes)


def _others(node: Node, dim: Dimension) -> list[Dimension]:
    return [one for one in node.dims if one.root is not dim.root]


def _convert(tracer: Tracer, result: Tensor, x: Tensor, **_: Any) -> Value:
    narrows = result.is_floating_point() and result.itemsize < 4 and result.dtype not in (tracer.model, x.dtype)
    if narrows or result.dtype in (torch.int8, torch.uint8, torch.int16):
        raise Refusal(f"rounds to {result.dtype}; the graph has only the dtype of its input, float32 and ids")
    return tracer.pointwise(lambda element: element, result, x)


def _product(tracer: Tracer, result: Tensor, a: Tensor, b: Tensor) -> Value:
    """`mm` and `bmm`, of a value for each token and a weight, in either order."""
    notes, left, right = tracer.notes, tracer.value(a), tracer.value(b)
    if notes.per_token(left.expr) == notes.per_token(right.expr):
        raise Refusal(
            "must multiply a value for each token by a weight. For an expert's weight use moec.ops.grouped_gemm, "
            "and for x @ (a @ b) write x @ a @ b"
        )
    (rows, at), (weight, depth) = ((left, -1), (right, -2)) if notes.per_token(left.expr) else ((right, -2), (left, -1))
    if notes.token not in notes.dims(rows.expr):
        raise Refusal("multiplies sorted rows; use moec.ops.grouped_gemm, or multiply before moec.ops.permute")
    inner, matrix = dimension(tracer, weight, depth), notes.node(weight.expr)
    if len(_others(matrix, inner)) > 1 or (a.dim() == 3 and a.shape[0] > 1 and tracer.varies(weight, weight.axes[0])):
        raise Refusal("multiplies by a stack of weights; use moec.ops.grouped_gemm for the experts")
    if not _others(matrix, inner):
        with tracer:  # a vector
            return tracer.value((a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2))
    operand = along(tracer, rows, at, inner)
    precise = a.dtype == torch.float32 != tracer.model
    node = notes.add("linear", [operand, matrix], [notes.token, *_others(matrix, inner)], F32, precise)
    return Value(node.var, (*rows.axes[:-2], left.axes[-2], right.axes[-1]))


def _reduce(
    kind: str, tracer: Tracer, result: Tensor, x: Tensor, dim: Dims = None, keepdim: bool = False, **_: Any
) -> Value:
    value = tracer.value(x)
    value = Value(cast(value.expr, F32), value.axes)
    for at in sorted(_positions(x, dim), reverse=True):
        expr = value.expr
        if x.shape[at] > 1:
            over, node = dimension(tracer, value, at), tracer.notes.node(expr)
            expr = tracer.notes.add("reduce", [node], _others(node, over), F32, (kind, over)).var
        value = Value(expr, _with_axis(value, at, () if keepdim else None))
    return (
        value
        if result.is_floating_point()
        else replace(value, expr=converted(cast(value.expr, I32), scalar_type(result.dtype)))
    )


def _positions(x: Tensor, dim: Dims) -> list[int]:
    return [dim % x.dim()] if isinstance(dim, int) else [at % x.dim() for at in dim or range(x.dim())]


def _top_k(
    tracer: Tracer, result: Any, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    notes, value = tracer.notes, tracer.value(x)
    if x.shape[dim] == 1 and all(one.size > 1 for one in notes.dims(value.expr)):  # there is nothing to choose from
        return [Value(expr, value.axes) for expr in (value.expr, const(0))]
    choice, slot = dimension(tracer, value, dim), Dimension(k, "slot")
    if notes.token not in notes.dims(value.expr) or not x.is_floating_point():
        raise Refusal("chooses among floats, for each token")
    scores, rule = groups.unmasked(tracer, value.expr) if largest else (value.expr, None)
    # Softmax keeps the order of its logits, so a choice among its scores need not wait for them, unless it sums some.
    keys = tracer.softmaxes.get(scores, scores) if rule is None or rule[2] == 1 else scores
    keep_apart((choice, slot))
    outer = [one for one in notes.dims(scores) if one is not choice.root and not one.fixed and one.size > 1]
    ids = notes.add("top_k", [notes.node(keys if largest else -keys)], [notes.token, *outer, slot], I32, (choice, rule))
    best = notes.add("take", [notes.node(scores), ids], ids.dims, F32, choice)
    return [Value(node.var, _with_axis(value, dim, (slot,))) for node in (best, ids)]


def _gather(tracer: Tracer, result: Tensor, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Value:
    values, ids = tracer.value(x), tracer.value(index)
    for at in set(range(x.dim())) - {dim % x.dim()}:
        if tracer.varies(values, values.axes[at]) and values.axes[at] != ids.axes[at]:
            raise Refusal("needs values and ids with the same tokens, and one further dimension each")
    return Value(_take(tracer, values, dim, ids).var, ids.axes)


def _index(tracer: Tracer, result: Tensor, x: Tensor, indices: Sequence[Tensor | None]) -> Value:
    if len(indices) != 1 or indices[0] is None or tracer.notes.per_token(tracer.value(x).expr):
        raise Refusal("can only look ids up in a weight's first dimension; use gather, or moec.ops.permute for tokens")
    values, ids = tracer.value(x), tracer.value(indices[0])
    if (chosen := tracer.notes.node(ids.expr)).kind == "sort":  # each row's expert
        return spread(tracer, values, chosen)
    if chosen.kind != "top_k":
        ids = replace(ids, expr=where(ids.expr < 0, ids.expr + len(x), ids.expr))  # torch counts these from the end
    return Value(_take(tracer, values, 0, ids).var, (*ids.axes, *values.axes[1:]))


def per_expert(tracer: Tracer, value: Value, order: Node) -> Value:
    if tracer.notes.per_token(value.expr):
        raise Refusal("takes a weight, with an entry for each expert")
    dimension(tracer, value, 0)
    return tracer.aligned(value, 0, (order.detail,))


def spread(tracer: Tracer, values: Value, order: Node) -> Value:
    value = per_expert(tracer, values, order)
    node = tracer.notes.node(value.expr)
    if node.var.dtype != F32 or size_of(values.axes[0]) != order.detail.size:
        raise Refusal("takes floats, with an entry for each expert")
    rows = tracer.notes.add("spread", [node, order], [*order.dims, *_others(node, order.detail)], F32)
    return Value(rows.var, (order.dims, *value.axes[1:]))


def _take(tracer: Tracer, values: Value, at: int, ids: Value) -> Node:
    notes, over = tracer.notes, dimension(tracer, values, at)
    source, chosen = notes.node(values.expr), notes.node(ids.expr)
    if notes.token not in notes.dims(ids.expr):
        raise Refusal("needs ids for each token")
    rest = [dim for dim in _others(source, over) if not dim.fixed]
    keep_apart((over, *(dim for dim in chosen.dims if not dim.fixed)))
    return notes.add("take", [source, chosen], [*chosen.dims, *rest], source.var.dtype, over)


def _slice(
    tracer: Tracer, result: Tensor, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    value, part = tracer.value(x), range(x.shape[dim])[start:end:step]
    if len(part) == x.shape[dim]:
        return value
    if not part:
        raise Refusal("gives an empty tensor")
    whole, notes = dimension(tracer, value, dim), tracer.notes
    into = tracer.parts.setdefault((whole.root, len(part)), Dimension(len(part), whole.name))
    is_half = part.step == 1 and 2 * len(part) == whole.size and part.start in (0, len(part))
    node = notes.node(value.expr)
    if is_half and (half := _half(tracer, node, whole, part.start // len(part), into)):
        node = half
    else:
        node = tracer.sliced(node, whole, part.start, part.step, into)
    return replace(value, expr=node.var, axes=_with_axis(value, dim, (into,)))


def _half(tracer: Tracer, node: Node, whole: Dimension, which: int, into: Dimension) -> Node | None:
    """Half of a product is the product with half of its weight, as for `gate_up`. None if the node is no such thing."""
    notes, key = tracer.notes, (node, whole.root, which)
    if all(dim.root is not whole.root for dim in node.dims):
        return node
    if key not in tracer.parts:
        dims, made = [into if dim.root is whole.root else dim for dim in node.dims], None
        if node.kind == "input" and not notes.per_token(node.var):
            made = notes.add("half", [node], dims, node.var.dtype, (whole, which, into))
        elif node.kind in ("linear", "grouped_gemm", "spread", "map"):
            operands: list[Any] = [_half(tracer, operand, whole, which, into) for operand in node.operands]
            if all(operands) and node.kind == "map":
                halves: dict[Var, Any] = {old.var: new.var for old, new in zip(node.operands, operands, strict=True)}
                made = notes.node(substitute(node.detail, halves))
            elif all(operands):
                made = notes.add(node.kind, operands, dims, F32, node.detail)
        tracer.parts[key] = made
    return tracer.parts[key]


def _split(tracer: Tracer, results: Sequence[Tensor], x: Tensor, sizes: Any, dim: int = 0) -> list[Value]:
    ends = [sum(one.shape[dim] for one in results[:n]) for n in range(len(results) + 1)]
    return [_slice(tracer, one, x, dim, *ends[n : n + 2]) for n, one in enumerate(results)]


def _select(tracer: Tracer, result: Tensor, x: Tensor, dim: int, index: int) -> Value:
    value = _slice(tracer, result, x, dim, index % x.shape[dim], index % x.shape[dim] + 1)
    return replace(value, axes=_with_axis(value, dim, None))


def _softmax(tracer: Tracer, result: Tensor, x: Tensor, dim: int, half_to_float: Any = False) -> Tensor:
    if x.shape[dim] > 1:  # so that the logits are one value, which all of their readers share
        tracer.notes.node(tracer.value(x).expr)
    with tracer:
        powers = (x - x.amax(dim, True)).exp()
        scores = powers / powers.sum(dim, True)
    tracer.softmaxes[tracer.value(scores).expr] = tracer.value(x).expr
    return scores


def _composed(function: Callable[..., Any]) -> Rule:
    """The rule for an operator that others spell."""

    def rule(tracer: Tracer, result: Any, *args: Any, dtype: object = None, **kwargs: Any) -> Any:
        with tracer:
            return function(*args, **kwargs)

    return rule


def _mean(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return x.sum(_positions(x, dim), keepdim) / math.prod(x.shape[at] for at in _positions(x, dim))


def _variance(x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Tensor:
    count = math.prod(x.shape[at] for at in _positions(x, dim)) - (1 if correction is None else correction)
    return (x - _mean(x, dim, True)).square().sum(_positions(x, dim), keepdim) / count


def _norm(x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False) -> Tensor:
    over = _positions(x, dim)
    if ord == math.inf:
        return x.abs().amax(over, keepdim)
    if ord <= 0:
        raise Refusal("takes only orders above 0")
    return (x.square() if ord == 2 else x.abs() ** ord).sum(over, keepdim) ** (1 / ord)


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    centred = x - _mean(x, range(-len(shape), 0), True)
    y = _rms_norm(centred, shape, weight, eps)[0]
    return y if bias is None else y + bias, None, None


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Any:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    y = x * (_mean(x.square(), range(-len(shape), 0), True) + eps).rsqrt()
    return y if weight is None else y * weight, None


def _log_sum_exp(x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    over = _positions(x, dim)
    peak = x.amax(over, True)
    total = (x - peak).exp().sum(over, True).log() + peak
    return total if keepdim else total.squeeze(over)


def _extreme(largest: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """`max` and `min`. Unlike `amax`, they give a tie's whole gradient to the first, and an index."""
    if dim is None:
        return x.amax() if largest else x.amin()
    return [part if keepdim else part.squeeze(dim) for part in x.topk(1, dim, largest)]


def _best(largest: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if dim is None:
        raise Refusal("needs a dimension")
    return _extreme(largest, x, dim, keepdim)[1]


def _gated(x: Tensor, dim: int = -1) -> Tensor:
    value, gate = x.chunk(2, dim)
    return value * gate.sigmoid()


RULES: dict[str, Rule] = {
    "_to_copy": _convert,
    "clone": _convert,
    "detach": lambda tracer, result, x: tracer.detached(tracer.value(x)),
    "zero": lambda tracer, result, x: replace(tracer.value(x), expr=const(0.0)),
    "mm": _product,
    "bmm": _product,
    "addmm": _composed(lambda bias, a, b, beta=1, alpha=1: alpha * (a @ b) + beta * bias),
    "mv": _composed(lambda matrix, vector: (matrix * vector).sum(-1)),
    "sum": partial(_reduce, "sum"),
    "amax": partial(_reduce, "max"),
    "amin": _composed(lambda x, dim=(), keepdim=False: -(-x).amax(dim, keepdim)),
    "any": _composed(lambda x, dim=None, keepdim=False: x.bool().float().amax(_positions(x, dim), keepdim) > 0),
    "all": _composed(lambda x, dim=None, keepdim=False: x.bool().float().amin(_positions(x, dim), keepdim) > 0),
    "mean": _composed(_mean),
    "var": _composed(_variance),
    "std": _composed(lambda *args, **kwargs: _variance(*args, **kwargs).sqrt()),
    "linalg_vector_norm": _composed(_norm),
    "native_layer_norm": _composed(_layer_norm),
    "_fused_rms_norm": _composed(_rms_norm),
    "_softmax": _softmax,
    "_log_softmax": _composed(lambda x, dim, half_to_float: x - _log_sum_exp(x, dim, True)),
    "logsumexp": _composed(_log_sum_exp),
    "log_sigmoid_forward": _composed(lambda x: (-torch.nn.functional.softplus(-x), None)),
    "glu": _composed(_gated),
    "topk": _top_k,
    "max": _composed(partial(_extreme, True)),
    "min": _composed(partial(_extreme, False)),
    "argmax": _composed(partial(_best, True)),
    "argmin": _composed(partial(_best, False)),
    "gather": _gather,
    "scatter": groups.scatter,
    "view": groups.view,
    "_unsafe_view": groups.view,
    "index": _index,
    "embedding": lambda tracer, result, table, ids, *_: _index(tracer, result, table, [ids]),
    "slice": _slice,
    "select": _select,
    "split": _split,
    "split_with_sizes": _split,
    "unbind": _composed(lambda x, dim=0: [x.select(dim, n) for n in range(x.shape[dim])]),
}
