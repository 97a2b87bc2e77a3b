"""The auxiliary losses. Each takes a `mask` that is true for real tokens, and ignores whatever the padding holds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moec.errors import InputError, check_number
from moec.nn.auxiliary import refuse_export
from moec.nn.load import count_load, count_rows, real_tokens


@dataclass(frozen=True)
class Losses:
    """The weight of each loss that a `moec.MoE` computes in a training pass, for `moec.aux_loss`."""

    switch: float = 0.0
    sequence: float = 0.0
    z: float = 0.0
    global_batch: bool = False  # the Switch loss takes the load of every rank and micro-batch of this step so far
    group: dist.ProcessGroup | None = None  # those ranks; None is the default process group, if there is one

    def __post_init__(self) -> None:
        for name in ("switch", "sequence", "z"):
            check_number(name, getattr(self, name))
        if self.global_batch and not self.switch:
            raise InputError("global_batch is a form of the Switch loss, whose weight, `switch`, is 0")


def switch_loss(scores: Tensor, ids: Tensor, mask: Tensor | None = None, counts: Tensor | None = None) -> Tensor:
    """E · Σ f·P over the experts, where f is an expert's share of the slots and P its mean share of the scores.

    It is 1 at an even load. For the global batch, pass that batch's `counts`, from which f is then taken.
    """
    shares, real = _shares(scores, ids, mask)
    experts = scores.shape[-1]
    if counts is not None and counts.shape != (experts,):
        raise InputError(f"`counts` has shape {list(counts.shape)}, and there are {experts} experts")
    counts = count_load(ids, experts, mask) if counts is None else counts
    return _imbalance(counts, shares.reshape(-1, experts).sum(0), real.sum())


def sequence_loss(scores: Tensor, ids: Tensor, mask: Tensor | None = None) -> Tensor:
    """DeepSeek-V3's: the Switch loss of each sequence alone, as a mean over those with any real token.

    `scores` is [..., sequence length, experts].
    """
    if scores.dim() < 2:
        raise InputError(f"`scores` must be [..., sequence length, experts], not {list(scores.shape)}")
    shares, real = _shares(scores, ids, mask)
    counts = count_rows(ids.flatten(-2), real.expand_as(ids).flatten(-2), scores.shape[-1])
    lengths = real.sum((-2, -1))
    return _imbalance(counts, shares.sum(-2), lengths).sum() / (lengths > 0).sum().clamp(min=1)


def z_loss(logits: Tensor, mask: Tensor | None = None) -> Tensor:
    """The mean square of each token's log-sum-exp of logits."""
    real = real_tokens(mask, logits)
    squares = _widened(logits).where(real, 0).logsumexp(-1, keepdim=True).square()
    return squares.where(real, 0).sum() / real.sum().clamp(min=1)


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _shares(scores: Tensor, ids: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Scores that sum to 1 for a real token and to 0 for padding, and which tokens are real."""
    if ids.shape[:-1] != scores.shape[:-1] or ids.is_floating_point():
        found = f"{ids.dtype} {list(ids.shape)}"
        raise InputError(f"`ids` must be integers with a row for each of `scores` {list(scores.shape)}, not {found}")
    real = real_tokens(mask, scores)
    scores = _widened(scores).where(real, 0)
    return scores / scores.sum(-1, keepdim=True).clamp(min=1e-20), real


def _imbalance(counts: Tensor, shares: Tensor, tokens: Tensor) -> Tensor:
    slots = counts.sum(-1).clamp(min=1)
    return shares.shape[-1] * (counts * shares).sum(-1) / slots / tokens.clamp(min=1)


class _Attach(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(out: Tensor, loss: Tensor) -> Tensor:
        return out.detach()  # `out` itself would come back as a view that may not be changed in place

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        """The gradient is a constant."""

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_ones((), dtype=torch.float32)


def attach_loss(out: Tensor, loss: Tensor) -> Tensor:
    """`out`, with `loss` added to whatever is differentiated through it.

    The gradient of `loss` is exactly 1, so it comes already scaled. Unlike a loss that is kept aside, it has that
    gradient under reentrant checkpointing and across pipeline stages too.
    """
    refuse_export()
    return _Attach.apply(out, loss.float())
