"""The five ops that route tokens through experts, for layers that are written in torch.

`moec.compile` turns such a layer into kernels. Run as they stand, they are its reference: slow, and differentiable.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from moec.errors import InputError
from moec.tracing.routing import TracedOrder
from moec.tracing.tracer import active

__all__ = ["Order", "combine", "grouped_gemm", "permute", "sort", "spread"]


@dataclass(frozen=True)
class Order:
    """What `sort` gives: a row for each used slot, grouped by expert, and then in the order of the slots."""

    ids: Tensor
    experts: int
    slots: Tensor  # for each row, token · k + slot
    counts: list[int]  # the rows of each expert
    traced: TracedOrder | None = None  # while `moec.compile` traces, when `slots` and `counts` hold nothing


def sort(ids: Tensor, experts: int) -> Order:
    """Order the slots of ids [..., k] by expert. An id outside [0, experts) marks an unused slot, which gets no row."""
    _require(
        isinstance(ids, Tensor) and ids.dtype in (torch.int32, torch.int64) and ids.dim() > 0,
        "sort",
        "ids [..., k]",
        ids,
    )
    _require(isinstance(experts, int) and experts > 0, "sort", "a number of experts", experts)
    if tracer := active():
        with tracer.at("sort"):
            return Order(ids, experts, ids, [], TracedOrder.of(tracer, ids, experts))
    flat = ids.flatten()
    used = ((flat >= 0) & (flat < experts)).nonzero().flatten()
    return Order(ids, experts, used[flat[used].argsort(stable=True)], flat[used].bincount(minlength=experts).tolist())


def permute(values: Tensor, order: Order, *, slots: bool = False) -> Tensor:
    """Give each row its token's values: [..., a] to [rows, a], or [...] to [rows].

    With `slots`, give it its slot's value instead, such as its gate: [..., k] to [rows, 1].
    """
    leading = _leading(order, "permute")
    trailing = values.dim() - len(leading)
    fits = values.shape == order.ids.shape if slots else trailing in (0, 1) and values.shape[: len(leading)] == leading
    _require(fits, "permute", f"values for each {'slot' if slots else 'token'} of ids {list(order.ids.shape)}", values)
    if order.traced:
        with order.traced.tracer.at("permute"):
            return order.traced.permute_slots(values) if slots else order.traced.permute(values, trailing)
    if slots:
        return values.flatten()[order.slots, None]
    return values.reshape(leading.numel(), *values.shape[len(leading) :])[order.slots // order.ids.shape[-1]]


def spread(values: Tensor, order: Order) -> Tensor:
    """Give each row its expert's values, such as a bias: [E, a] to [rows, a], or [E] to [rows]."""
    _leading(order, "spread")
    _require(values.dim() in (1, 2) and len(values) == order.experts, "spread", f"[{order.experts}, a]", values)
    if order.traced:
        with order.traced.tracer.at("spread"):
            return order.traced.spread(values)
    return values[order.ids.flatten()[order.slots]]


def grouped_gemm(rows: Tensor, weight: Tensor, order: Order) -> Tensor:
    """Multiply each row by its expert's matrix: [rows, in] and [E, out, in] to [rows, out]."""
    _check_rows(rows, order, "grouped_gemm")
    fits = weight.dim() == 3 and (len(weight), weight.shape[2]) == (order.experts, rows.shape[1])
    _require(fits, "grouped_gemm", f"a weight [{order.experts}, out, {rows.shape[1]}]", weight)
    if order.traced:
        with order.traced.tracer.at("grouped_gemm"):
            return order.traced.grouped_gemm(rows, weight)
    return torch.cat([part @ matrix.T for part, matrix in zip(rows.split(order.counts), weight.unbind(), strict=True)])


def combine(rows: Tensor, order: Order, gates: Tensor | None = None) -> Tensor:
    """Sum each token's rows, each times its slot's gate: [rows, a] and [..., k] to [..., a]."""
    _check_rows(rows, order, "combine")
    _require(gates is None or gates.shape == order.ids.shape, "combine", f"gates {list(order.ids.shape)}", gates)
    if order.traced:
        with order.traced.tracer.at("combine"):
            return order.traced.combine(rows, gates)
    wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
    weighted = wide if gates is None else wide * gates.flatten()[order.slots, None]
    by_slot = weighted.new_zeros(order.ids.numel(), rows.shape[1]).index_copy(0, order.slots, weighted)
    return by_slot.view(*order.ids.shape, rows.shape[1]).sum(-2).to(rows.dtype)


def _leading(order: Order, op: str) -> torch.Size:
    _require(isinstance(order, Order), op, "the order that moec.ops.sort gives", order)
    return order.ids.shape[:-1]


def _check_rows(rows: Tensor, order: Order, op: str) -> None:
    _leading(order, op)
    count = order.ids.numel() if order.traced else len(order.slots)
    _require(rows.dim() == 2 and len(rows) == count, op, "rows [rows, a], as moec.ops.permute gives them", rows)


def _require(condition: bool, op: str, what: str, given: object) -> None:
    if not condition:
        found = f"{given.dtype} {list(given.shape)}" if isinstance(given, Tensor) else f"{given!r:.40}"
        raise InputError(f"moec.ops.{op} needs {what}, and got {found}")
