"""The meaning of a graph, in plain torch. It rounds nothing, and is the reference for every back end."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moec.ir import graph as g
from moec.ir.expr import Call, Const, Expr, Var, walk

_SCALAR: dict[str, Callable[..., Tensor]] = {
    **{
        op: getattr(torch, op)
        for op in ("add", "sub", "mul", "div", "neg", "abs", "exp", "log", "log1p", "sqrt", "tanh", "erf", "sigmoid")
    },
    **{op: getattr(torch, op) for op in ("lt", "le", "eq", "ne", "where")},
    **{op: getattr(torch, f"bitwise_{op}") for op in ("and", "or", "xor", "not")},
    "floordiv": torch.floor_divide,
    "mod": torch.remainder,
    "min": torch.minimum,
    "max": torch.maximum,
}


@dataclass(frozen=True)
class _Order:
    ids: Tensor
    slots: Tensor  # for each row, token * k + slot
    counts: list[int]  # rows of each expert


def interpret(
    graph: g.Graph, inputs: Mapping[str, Tensor], *, ids: Tensor | None = None, dtype: torch.dtype = torch.float64
) -> dict[str, Tensor]:
    """Evaluate the graph in `dtype`. `ids`, if given, stands in for the result of `top_k`."""
    values: dict[g.Op, Any] = {}
    last_use = {operand: op for op in graph.ops for operand in op.operands}
    for op in graph.ops:
        if isinstance(op, g.Input):
            values[op] = inputs[op.name]
        elif isinstance(op, g.TopK) and ids is not None:
            values[op] = ids.long()
        else:
            values[op] = _apply(op, [values[operand] for operand in op.operands], dtype)
        for operand in set(op.operands) - set(graph.results.values()):
            if last_use[operand] is op:
                del values[operand]
    return {name: _widen(values[op], dtype) for name, op in graph.results.items()}


def _widen(value: Tensor, dtype: torch.dtype) -> Tensor:
    return value.to(dtype) if value.is_floating_point() else value.long()


def _apply(op: g.Op, args: list[Any], dtype: torch.dtype) -> Any:
    if isinstance(op, g.GroupedGemm):
        return _grouped_gemm(args[0].to(dtype), *args[1:])
    args = [_widen(arg, dtype) if isinstance(arg, Tensor) else arg for arg in args]
    match op:
        case g.Linear():
            return args[0] @ args[1].T
        case g.Map():
            aligned = [_align(arg, operand.dims, op.dims) for arg, operand in zip(args, op.operands, strict=True)]
            result = scalar(op.body, dict(zip(op.arguments, aligned, strict=True)), dtype)
            result = result.to(args[0].device).expand(torch.broadcast_shapes(*(arg.shape for arg in aligned)))
            return result.long() if op.element == "index" else result.to(dtype)
        case g.Reduce():
            return args[0].sum(-1) if op.kind == "sum" else args[0].amax(-1)
        case g.TopK():
            return top_k(args[0], op.k, op.groups)
        case g.Take():
            return _take(op, *args)
        case g.Sort():
            flat = args[0].flatten()
            used = ((flat >= 0) & (flat < op.experts)).nonzero().flatten()
            counts = torch.bincount(flat[used], minlength=op.experts).tolist()
            return _Order(args[0], used[flat[used].argsort(stable=True)], counts)
        case g.Permute():
            values, order = args
            per_slot = op.operands[0].dims == op.operands[1].operands[0].dims
            return values.flatten()[order.slots] if per_slot else values[order.slots // order.ids.shape[1]]
        case g.Spread():
            return args[0][args[1].ids.flatten()[args[1].slots]]
        case g.Combine():
            rows, order, *gates = args
            rows = rows * gates[0].flatten()[order.slots, None] if gates else rows
            tokens, k = order.ids.shape
            return rows.new_zeros(tokens, rows.shape[1]).index_add(0, order.slots // k, rows)
    raise NotImplementedError(type(op))


def scalar(expr: Expr, arguments: Mapping[Var, Tensor], dtype: torch.dtype) -> Tensor:
    """A scalar expression, applied to whole tensors."""
    values: dict[Expr, Tensor] = dict(arguments.items())
    device = next(iter(arguments.values())).device
    for node in walk(expr):
        wide = dtype if node.dtype.floating else torch.bool if node.dtype.name == "bool" else torch.int64
        if isinstance(node, Const):
            values[node] = torch.full((), node.value, dtype=wide, device=device)
        elif isinstance(node, Call):
            args = [values[arg] for arg in node.args]
            values[node] = args[0].to(wide) if node.op == "cast" else _SCALAR[node.op](*args)
    return values[expr]


def _align(value: Tensor, dims: tuple[g.Dim, ...], target: tuple[g.Dim, ...]) -> Tensor:
    value = value.permute([dims.index(dim) for dim in target if dim in dims])
    return value[tuple(slice(None) if dim in dims else None for dim in target)]


def top_k(keys: Tensor, k: int, groups: tuple[int, int, int] | None) -> Tensor:
    # A stable descending sort puts NaN first, and keeps equal keys in the order of their ids.
    ranked = keys.argsort(dim=-1, descending=True, stable=True)
    if groups is not None:
        count, kept, best = groups
        merit = keys.unflatten(-1, (count, -1)).topk(best).values.sum(-1)
        place = merit.argsort(dim=-1, descending=True, stable=True).argsort(dim=-1)
        dropped = place.gather(-1, ranked // (keys.shape[-1] // count)) >= kept
        ranked = ranked.gather(-1, dropped.int().argsort(dim=-1, stable=True))
    return ranked[:, :k]


def _take(op: g.Take, values: Tensor, ids: Tensor) -> Tensor:
    dims = op.operands[0].dims
    size = values.shape[[dim.name for dim in dims].index(op.dim)]
    ids = _align(ids, op.operands[1].dims, op.dims)
    index = [
        ids.clamp(0, size - 1) if dim.name == op.dim else _align(torch.arange(n, device=ids.device), (dim,), op.dims)
        for dim, n in zip(dims, values.shape, strict=True)
    ]
    return torch.where((ids >= 0) & (ids < size), values[tuple(index)], 0 if values.is_floating_point() else -1)


def _grouped_gemm(rows: Tensor, weight: Tensor, order: _Order) -> Tensor:
    # One expert is widened at a time, and only if it has rows: a whole layer in float64 may not fit in memory.
    parts = [part @ weight[e].to(rows.dtype).T for e, part in enumerate(rows.split(order.counts)) if len(part)]
    return torch.cat(parts) if parts else rows.new_zeros(0, weight.shape[1])
