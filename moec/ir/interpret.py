"""The meaning of a graph, in plain torch. It rounds nothing, and is the reference for every back end."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from moec.ir import exchange
from moec.ir import graph as g
from moec.ir.dtype import F32, I32, U8
from moec.ir.expr import Call, Const, Expr, Var, walk
from moec.ir.formats import FORMATS, USUAL_ZERO, Format, activation_code, activation_scale

_SCALAR: dict[str, Callable[..., Tensor]] = {
    **{
        op: getattr(torch, op)
        for op in ("add", "sub", "mul", "div", "neg", "abs", "exp", "log", "log1p", "sqrt", "tanh", "erf", "sigmoid")
    },
    **{op: getattr(torch, op) for op in ("lt", "le", "eq", "ne", "where")},
    **{op: getattr(torch, f"bitwise_{op}") for op in ("and", "or", "xor", "not")},
    "lshift": torch.bitwise_left_shift,
    "rshift": torch.bitwise_right_shift,
    "quotient": torch.div,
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


@dataclass(frozen=True)
class _Packed:
    """A weight that is decoded only as it is used."""

    format: str
    stored: Sequence[Tensor]  # the codes, and the format's parts

    def whole(self) -> Tensor:
        return dequantize(self.format, *self.stored)

    def unbind(self) -> list[_Packed]:
        return [_Packed(self.format, each) for each in zip(*self.stored, strict=True)]


def interpret(
    graph: g.Graph,
    inputs: Mapping[str, Tensor],
    *,
    ids: Tensor | None = None,
    dtype: torch.dtype = torch.float64,
    rounded: Mapping[g.Op, torch.dtype] | None = None,
) -> dict[str, Tensor]:
    """Evaluate the graph in `dtype`. `ids`, if given, stands in for the result of the graph's `choice`.

    The values in `rounded` are rounded to the given dtypes, in a way that autograd does not see.
    """
    values: dict[g.Op, Any] = {}
    # An input of rows has room for every slot, so the sort goes first to say how many are in use.
    ops = list(dict.fromkeys((*(g.Graph({"order": graph.sort}).ops if graph.sort else ()), *graph.ops)))
    last_use = {operand: op for op in ops for operand in op.operands if operand is not graph.sort}
    for op in ops:
        if isinstance(op, g.Input):
            value = inputs[op.name] if op.dims else inputs[op.name].reshape(())
            values[op] = (
                value.flatten(0, 1)[: len(values[graph.sort].slots)] if graph.sort and g.ROW in op.dims else value
            )
        elif isinstance(op, g.Expand) and graph.lead:
            ends = values[op.operands[0]].clamp(min=0).cumsum(0)
            values[op] = torch.bucketize(
                torch.arange(len(inputs[graph.lead.name]), device=ends.device), ends, right=True
            )[:, None]
        elif op is graph.choice and ids is not None:
            values[op] = ids.long()
        else:
            values[op] = _apply(op, [values[operand] for operand in op.operands], dtype)
        if rounded and op in rounded:
            values[op] = values[op] + (values[op].to(rounded[op]).to(dtype) - values[op]).detach()
        for operand in set(op.operands) - set(graph.results.values()):
            if last_use.get(operand) is op:
                del values[operand]
    return {name: _widen(values[op], dtype) for name, op in graph.results.items()}


def _widen(value: Tensor | _Packed, dtype: torch.dtype) -> Tensor:
    value = value.whole() if isinstance(value, _Packed) else value
    return value.to(dtype) if value.is_floating_point() else value.long()


def _apply(op: g.Op, args: list[Any], dtype: torch.dtype) -> Any:
    if isinstance(op, g.GroupedGemm):
        transposed = op.operands[0].dims[1] != op.operands[1].dims[2]
        return _grouped_gemm(args[0].to(dtype), args[1].unbind(), transposed, args[2])
    if isinstance(op, g.Decode):
        return _Packed(op.format.name, [arg.detach() for arg in args])
    args = [arg if isinstance(arg, _Order) else _widen(arg, dtype) for arg in args]
    match op:
        case g.Quantize():
            return args[0] + (_quantized(args[0].detach(), op.group) - args[0].detach())
        case g.Linear():
            return args[0] @ (args[1].T if op.operands[0].dims[1] == op.operands[1].dims[1] else args[1])
        case g.Map():
            aligned = [_align(arg, operand.dims, op.dims) for arg, operand in zip(args, op.operands, strict=True)]
            result = scalar(op.body, dict(zip(op.arguments, aligned, strict=True)), dtype)
            result = result.to(args[0].device).expand(torch.broadcast_shapes(*(arg.shape for arg in aligned)))
            return result.long() if op.element == "index" else result.to(dtype)
        case g.Reduce():
            position = op.operands[0].dims.index(op.over)
            return args[0].sum(position) if op.kind == "sum" else args[0].amax(position)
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
        case g.Slice():
            places = op.start + op.step * torch.arange(op.size, device=args[0].device)
            return args[0].index_select(op.operands[0].dims.index(op.over), places)
        case g.Pad():
            at = op.operands[0].dims.index(op.over)
            places = op.start + op.step * torch.arange(args[0].shape[at], device=args[0].device)
            zeros = args[0].new_zeros((*args[0].shape[:at], op.size, *args[0].shape[at + 1 :]))
            return zeros.index_copy(at, places, args[0])
        case g.Broadcast():
            return args[0][:, None].expand(-1, op.size)
        case g.Put():
            hits = args[1][..., None] == torch.arange(op.size, device=args[1].device)
            return torch.where(hits, args[0][..., None], 0).sum(1)
        case g.Unpermute():
            values, order = args
            return values.new_zeros(order.ids.numel()).index_copy(0, order.slots, values).view(order.ids.shape)
        case g.Outer():
            return _outer(*args)
        case g.GroupedOuter():
            groups = zip(*(factor.split(args[0].counts) for factor in args[1:]), strict=True)
            return torch.stack([_outer(*group) for group in groups])
        case exchange.Assign():
            return torch.where((args[0] >= 0) & (args[0] < op.experts), args[0] // -(-op.experts // op.ranks), -1)
        case exchange.Dispatch():
            ranks, tokens = _visitors(args[1])
            values = args[0][tokens]
            return values if values.is_floating_point() else values.where(args[1][tokens] == ranks[:, None], -1)
        case exchange.Return():
            return args[0].new_zeros(len(args[1]), args[0].shape[1]).index_add(0, _visitors(args[1])[1], args[0])
    raise NotImplementedError(type(op))


def _quantized(rows: Tensor, group: int) -> Tensor:
    width, value, peak = rows.shape[1], Var("value", F32), Var("peak", F32)
    groups = torch.nn.functional.pad(rows.float(), (0, -width % group)).unflatten(1, (-1, group))
    known = {value: groups, peak: groups.abs().amax(-1, keepdim=True)}
    codes, scales = (scalar(expr, known, None) for expr in (activation_code(value, peak), activation_scale(peak)))
    return (codes.to(rows.dtype) * scales).flatten(1)[:, :width]


def _visitors(owners: Tensor) -> tuple[Tensor, ...]:
    """The rank and the token of each copy, by rank."""
    ranks = owners[owners >= 0].unique()
    places, tokens = (owners == ranks[:, None, None]).any(-1).nonzero(as_tuple=True)
    return ranks[places], tokens


def _outer(a: Tensor, b: Tensor | None = None) -> Tensor:
    return a.sum(0) if b is None else a.T @ b


def dequantize(name: str, weight: Tensor, *parts: Tensor) -> Tensor:
    """Packed matrices [..., out, in] in fp32, from their codes, their scales, and any further part of the format."""
    form = FORMATS[name]
    rows, columns = weight.shape[-2], weight.shape[-1] * form.per_byte
    table = torch.tensor(code_values(form), dtype=torch.float32, device=weight.device)
    code = Var("code", F32)
    values = {code: table[weight.view(torch.uint8).int()]}
    for part, stored in zip(form.parts, parts, strict=True):
        (height, width), dtype = part.block_of(rows, columns), U8 if part.dtype == U8 else F32
        stored = stored.to(dtype.to_torch()).repeat_interleave(height, -2)[..., :rows, :]
        stored = stored.repeat_interleave(width // form.per_byte, -1)[..., : weight.shape[-1]]
        values[Var(part.suffix[1:], dtype)] = stored[..., None]
    looked_up = replace(form, value=lambda code, _, *zero: code + (USUAL_ZERO - zero[0]) if zero else code)
    return scalar(looked_up.decode(code, *values), values, None).flatten(-2)


@functools.cache
def code_values(form: Format) -> list[list[float]]:
    """For each byte, the values of the codes in it, at the usual zero point.

    A format's expression may pass through subnormals, which a thread may have been told to flush to zero.
    """
    byte, position = Var("byte", form.dtype), Var("position", I32)
    every = torch.arange(256, device="cpu").byte().view(form.dtype.to_torch())[:, None]
    given = {byte: every, position: torch.arange(form.per_byte, device="cpu").int()}
    flushing = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(False)
    try:
        return scalar(form.value(byte, position), given, None).expand(-1, form.per_byte).tolist()
    finally:
        torch.set_flush_denormal(flushing)


def scalar(expr: Expr, arguments: Mapping[Var, Tensor], dtype: torch.dtype | None) -> Tensor:
    """A scalar expression, applied to whole tensors. Without a `dtype`, each value has exactly its own."""
    values: dict[Expr, Tensor] = dict(arguments.items())
    device = next(iter(arguments.values())).device
    for node in walk(expr):
        wide = dtype if node.dtype.floating else torch.bool if node.dtype.name == "bool" else torch.int64
        wide = wide if wide and dtype else node.dtype.to_torch()
        if isinstance(node, Const):
            values[node] = torch.full((), node.value, dtype=wide, device=device)
        elif isinstance(node, Call) and node.op == "bitcast":
            values[node] = values[node.args[0]].to(node.args[0].dtype.to_torch()).view(node.dtype.to_torch()).to(wide)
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
    taken = torch.where((ids >= 0) & (ids < size), values[tuple(index)], 0 if values.is_floating_point() else -1)
    return taken if op.past is None else taken.where(ids < size, op.past)


def _grouped_gemm(rows: Tensor, weights: Iterable[Tensor | _Packed], transposed: bool, order: _Order) -> Tensor:
    # One expert is widened at a time, and only if it has rows: a whole layer in float64 may not fit in memory.
    pairs = list(zip(weights, rows.split(order.counts), strict=True))
    wide = ((_widen(one, rows.dtype), part) for one, part in [pair for pair in pairs if len(pair[1])] or pairs[:1])
    return torch.cat([part @ (one if transposed else one.T) for one, part in wide])
