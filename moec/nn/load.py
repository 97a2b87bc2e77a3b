"""Counting each expert's load on the device, and the statistics of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from moec import torch_private
from moec.errors import InputError


@dataclass(frozen=True)
class Load:
    """A layer's routing over some training passes. Every figure is a tensor on the layer's device."""

    counts: Tensor  # [experts]: the tokens routed to each, dropped or not
    dropped: Tensor  # slots over an expert's capacity; under expert choice, tokens that no expert took
    loss: Tensor  # the layer's weighted balancing losses, as a mean over passes

    @property
    def max_violation(self) -> Tensor:
        """How far the busiest expert is above the mean load, as a share of the mean."""
        total = self.counts.sum()
        return (self.counts.max() * len(self.counts) - total) / total.clamp(min=1)

    @property
    def idle(self) -> Tensor:
        """How many experts got no token."""
        return (self.counts == 0).sum()


def real_tokens(mask: Tensor | None, values: Tensor) -> Tensor:
    """`mask` as booleans, to broadcast against `values`, which have a row for each token."""
    if mask is None:
        return values.new_ones((*values.shape[:-1], 1), dtype=torch.bool)
    if not isinstance(mask, Tensor) or mask.shape != values.shape[:-1]:
        given = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise InputError(f"`mask` must have the tokens' shape, {list(values.shape[:-1])}, not {given}")
    return mask.bool()[..., None]


def count_rows(ids: Tensor, used: Tensor, experts: int) -> Tensor:
    """[..., n] ids to [..., experts] counts. Unlike `bincount`, this never makes the host wait."""
    used = used & (ids >= 0) & (ids < experts)
    counts = ids.new_zeros((*ids.shape[:-1], experts), dtype=torch.int64)
    return counts.scatter_add(-1, ids.long().clamp(0, experts - 1), used.long())


def count_load(ids: Tensor, experts: int, mask: Tensor | None = None) -> Tensor:
    """How many of the ids [..., k] name each expert. `mask` is true for real tokens and false for padding."""
    return count_rows(ids.flatten(), real_tokens(mask, ids).expand_as(ids).flatten(), experts)


def routing_agreement(first: Tensor, second: Tensor, mask: Tensor | None = None) -> Tensor:
    """The share of chosen experts that two routings' ids [..., k] have in common, token by token, in any order."""
    if first.shape != second.shape:
        raise InputError(f"the routings have different shapes, {list(first.shape)} and {list(second.shape)}")
    real = real_tokens(mask, first)
    mine, theirs = real & (first >= 0), real & (second >= 0)
    shared = (mine & (first[..., None] == second[..., None, :]).any(-1)).sum()
    slots = torch.maximum(mine.sum(), theirs.sum())
    return torch.where(slots > 0, shared / slots, 1.0)


def training_pass() -> bool:
    """Whether a backward pass may follow. Compiled code cannot tell a checkpoint from `no_grad` until it runs."""
    return torch.is_grad_enabled() or torch.compiler.is_compiling() or torch_private.in_autograd_function()


def is_counted(grad_enabled: bool) -> bool:
    """Whether what runs now is a training pass, and not a checkpoint's repetition of one."""
    return not torch_private.in_backward() and (grad_enabled or torch_private.in_autograd_function())


def _add_once(totals: Tensor, values: Tensor, start: int, grad_enabled: bool) -> None:
    if is_counted(grad_enabled):
        totals[start : start + len(values)] += values


def _add_batch(
    _: object, dims: tuple[int | None, ...], totals: Tensor, values: Tensor, *rest: object
) -> tuple[None, None]:
    torch.ops.moec.add_once(totals, values.sum(dims[1]), *rest)
    return None, None


# An op, so that compiled code too asks at each run whether it is being recomputed.
_library = torch.library.Library("moec", "FRAGMENT")
_library.define("add_once(Tensor(a!) totals, Tensor values, int start, bool grad_enabled) -> ()")
_library.impl("add_once", _add_once, "CompositeExplicitAutograd")
torch.library.register_fake("moec::add_once", lambda *_: None, lib=_library)
torch.library.register_vmap("moec::add_once", _add_batch, lib=_library)


class Tally:
    """One layer's running totals. `bias` names the layer's selection bias, if it has one.

    They are not a buffer: DistributedDataParallel would overwrite each rank's with the first rank's.
    """

    def __init__(self, experts: int, device: torch.device, bias: str | None = None) -> None:
        self.experts, self.bias = experts, bias
        self.replicated = False  # whether every rank is known to hold this very layer
        # The counts, the dropped slots, the losses and their number. One tensor makes one collective.
        with torch.inference_mode(False):
            self.totals = torch.zeros(experts + 3, dtype=torch.float64, device=device)

    def move(self, device: torch.device) -> None:
        if self.totals.device != device:
            old = self.totals
            self.totals = torch.zeros(len(old), dtype=old.dtype, device=device) if old.is_meta else old.to(device)

    def add_routing(self, ids: Tensor, mask: Tensor | None = None, dropped: Tensor | None = None) -> None:
        self._add(count_load(ids, self.experts, mask), 0)
        if dropped is not None:
            self._add(dropped.sum()[None], self.experts)

    def add_loss(self, loss: Tensor) -> None:
        self._add(torch.stack([loss.detach(), torch.ones_like(loss)]), self.experts + 1)

    def _add(self, values: Tensor, start: int) -> None:
        self.move(values.device)  # sharding and offloading move weights without telling their module
        torch.ops.moec.add_once(self.totals, values, start, torch.is_grad_enabled())


def read(tallies: Sequence[Tally], group: dist.ProcessGroup | None = None) -> list[Load]:
    """Summed over `group`, or over the default process group if there is one. All of its ranks must call this."""
    totals = torch.cat([tally.totals.to(tallies[0].totals.device) for tally in tallies])
    if dist.is_available() and dist.is_initialized():
        dist.all_reduce(totals, group=group)
    parts = totals.split([tally.experts + 3 for tally in tallies])
    parts = tuple(part.to(tally.totals.device) for part, tally in zip(parts, tallies, strict=True))
    return [Load(part[:-3].long(), part[-3].long(), (part[-2] / part[-1].clamp(min=1)).float()) for part in parts]
