"""A transfer as two autograd nodes, its start and its end, so that other work runs between them in both passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moec.parallel.exchange import Wait

Start = Callable[[Sequence[Tensor]], Wait]


@dataclass
class _Transfer:
    forward: Start
    backward: Start
    wanted: Sequence[bool]
    wait: Wait | None = None

    def finish(self) -> list[Tensor]:
        wait, self.wait = self.wait, None  # the buffers must not live as long as the autograd graph
        assert wait is not None
        return wait()


def start(forward: Start, backward: Start, values: Sequence[Tensor], wanted: Sequence[bool]) -> Wait:
    """Every rank takes part in the backward transfer of the `wanted` gradients, even if it needs none itself."""
    if not any(wanted):
        return forward([value.detach() for value in values])
    transfer = _Transfer(forward, backward, wanted)
    ticket = _Leave.apply(transfer, values[0].new_empty(0, requires_grad=True), *values)
    return lambda: list(_Arrive.apply(transfer, ticket))


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfer: _Transfer, anchor: Tensor, *values: Tensor) -> Tensor:
        ctx.transfer, transfer.wait = transfer, transfer.forward(values)
        return torch.empty_like(anchor)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = iter(ctx.transfer.finish())
        return None, None, *(next(gradients) if wanted else None for wanted in ctx.transfer.wanted)


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfer: _Transfer, ticket: Tensor) -> tuple[Tensor, ...]:
        # A checkpoint repeats its forward pass up to the last saved tensor, when the first is needed. Saving one
        # here keeps a rank whose experts save nothing in step with the others.
        ctx.transfer = transfer
        ctx.save_for_backward(ticket)
        values = transfer.finish()
        wanted = (*transfer.wanted, False)
        ctx.mark_non_differentiable(*(value for value, needed in zip(values, wanted, strict=False) if not needed))
        ctx.set_materialize_grads(False)
        ctx.types = [(value.shape, value.dtype) for value in values]
        return tuple(values)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, Tensor]:
        (ticket,), transfer = ctx.saved_tensors, ctx.transfer
        sent = [
            ticket.new_zeros(shape, dtype=dtype) if gradient is None else gradient
            for gradient, (shape, dtype), wanted in zip(gradients, ctx.types, transfer.wanted, strict=False)
            if wanted
        ]
        transfer.wait = transfer.backward(sent)
        return None, torch.empty_like(ticket)
