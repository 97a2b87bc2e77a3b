"""How a layer's balancing losses get their gradient, which is whatever factor the training loss has.

`moec.aux_loss` sums the losses of the passes since its last call. Where a pass has an autograd graph, that sum is an
ordinary function of its loss. A reentrant checkpoint's first pass has none, and compiled code cannot set a tensor
aside, so every pass also hangs its loss on its output. When the output's gradient comes back, a loss that has had no
gradient yet gets the one that last reached the sum. That works because autograd runs the latest node first, and a sum
is later than the passes that it holds.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moec import torch_private
from moec.errors import InputError
from moec.nn.load import is_counted

_NOT_ADDED = (
    "this moec.MoE has `losses`, and they are not part of the loss that is being differentiated. After the forward "
    "pass, add the line `loss = loss + moec.aux_loss(model)`, before any division or scaling. In a pipeline, whose "
    "stages never see the loss, call moec.scale_losses(model, factor) before the forward pass instead"
)
_ALONE = (
    "under reentrant checkpointing or torch.compile, moec.aux_loss has a gradient only beside the layers' outputs; "
    "add it to the training loss, and differentiate the sum"
)


@dataclass(eq=False)
class _Pass:
    """A forward pass that has an autograd graph. That graph owns this, so a pass that is dropped takes no memory."""

    loss: Tensor
    paid: bool = False  # its loss has had its gradient, from the sum


class Account:
    """One layer's losses that `moec.aux_loss` has yet to take, and the gradient that last reached it."""

    def __init__(self) -> None:
        number = next(_numbers)
        _accounts[number] = self
        with torch.inference_mode(False):
            # Compiled code finds the account by `key`. It keeps a call of `note_loss` only since that writes `notes`.
            self.key, self.notes = torch.tensor(number, device="cpu"), torch.tensor(0, device="cpu")
        self.passes: weakref.WeakKeyDictionary[_Pass, None] = weakref.WeakKeyDictionary()
        self.detached: Tensor | None = None  # the sum of the losses of passes with no graph
        self.gradient: Tensor | None = None  # during one backward pass
        self.used = False  # whether a pass has taken that gradient

    def __reduce__(self) -> tuple[Any, ...]:
        return Account, ()  # a copy of a layer starts with its own

    def attach(self, out: Tensor, loss: Tensor, scale: float | Tensor | None) -> Tensor:
        """`out`, whose backward pass sees to the gradient of `loss`. `scale` is that gradient, if no sum gives one."""
        refuse_export()
        own = None
        if torch.compiler.is_compiling():
            torch.ops.moec.note_loss(self.notes, self.key, loss.detach(), torch.is_grad_enabled())
        elif not torch.is_grad_enabled():
            self.note(loss, False)
        elif not torch_private.in_backward():
            self.passes[own := _Pass(loss)] = None
        fixed = None if scale is None else torch.ones_like(loss) * scale
        return _Attach.apply(out, loss, self.key, fixed, own)

    def note(self, loss: Tensor, grad_enabled: bool) -> None:
        if is_counted(grad_enabled):
            self.detached = loss.clone() if self.detached is None else self.detached + loss


_numbers = itertools.count()
_accounts: weakref.WeakValueDictionary[int, Account] = weakref.WeakValueDictionary()


def refuse_export() -> None:
    """`torch.export` keeps only the forward pass of an autograd function, here a `detach`."""
    if torch_private.in_export():
        raise InputError("an exported program cannot hold balancing losses; call .eval() first, or set losses to None")


def _note_loss(notes: Tensor, key: Tensor, loss: Tensor, grad_enabled: bool) -> None:
    _accounts[int(key)].note(loss, grad_enabled)


def _loss_gradient(arrived: Tensor, key: Tensor, fixed: Tensor | None) -> Tensor:
    """`arrived`, the output's gradient, keeps a compiler from moving this into the forward pass."""
    account = _accounts.get(int(key))
    if account and account.gradient is not None:
        account.used = True
        return account.gradient.to(arrived.device, torch.float32, copy=True)
    if account:
        account.detached = None  # no sum is coming for these
    if fixed is None:
        raise InputError(_NOT_ADDED)
    return fixed.clone()


# Ops, so that compiled code too does these at each run.
_library = torch.library.Library("moec", "FRAGMENT")
_library.define("note_loss(Tensor(a!) notes, Tensor key, Tensor loss, bool grad_enabled) -> ()")
_library.define("loss_gradient(Tensor arrived, Tensor key, Tensor? fixed) -> Tensor")
_library.impl("note_loss", _note_loss, "CompositeExplicitAutograd")
_library.impl("loss_gradient", _loss_gradient, "CompositeExplicitAutograd")
torch.library.register_fake("moec::note_loss", lambda *_: None, lib=_library)
torch.library.register_fake("moec::loss_gradient", lambda one, *_: one.new_empty((), dtype=torch.float32), lib=_library)


class _Attach(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(out: Tensor, loss: Tensor, key: Tensor, fixed: Tensor | None, own: _Pass | None) -> Tensor:
        return out.detach()  # `out` itself would come back as a view that may not be changed in place

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, _, ctx.key, ctx.fixed, ctx.own = inputs

    @staticmethod
    def backward(ctx: Any, arrived: Tensor) -> tuple[Tensor | None, ...]:
        owed = ctx.needs_input_grad[1] and not (ctx.own is not None and ctx.own.paid)
        if ctx.own is not None and (account := _accounts.get(int(ctx.key))):
            account.passes.pop(ctx.own, None)  # its graph is about to be freed
        gradient = torch.ops.moec.loss_gradient(arrived.detach(), ctx.key, ctx.fixed) if owed else None
        return arrived, gradient, None, None, None


def collect(accounts: Sequence[Account], device: torch.device) -> Tensor:
    """The sum of these accounts' losses, which leave them."""
    if torch.compiler.is_compiling():  # as a decorator, this would import the compiler for everyone
        return torch.compiler.disable(_collect)(accounts, device)
    return _collect(accounts, device)


def _collect(accounts: Sequence[Account], device: torch.device) -> Tensor:
    passes = [one for account in accounts for one in account.passes]
    detached = [account.detached for account in accounts if account.detached is not None]
    for account in accounts:
        account.passes.clear()
        account.detached = None
    total = torch.zeros((), dtype=torch.float32, device=device)
    for loss in (*(one.loss for one in passes), *detached):
        total = total + loss.to(device)
    if not torch.is_grad_enabled():
        return total
    alone = bool(detached) and not total.requires_grad
    total = total if total.requires_grad else total.requires_grad_().clone()

    def settle() -> None:
        for account in accounts:
            account.gradient = None
        for one in passes:
            one.paid = False
        if alone and not any(account.used for account in accounts):
            raise InputError(_ALONE)

    def arrive(gradient: Tensor) -> None:
        for account in accounts:
            account.gradient, account.used = gradient.detach(), False
        for one in passes:
            one.paid = True
        torch_private.after_backward(settle)

    total.register_hook(arrive)
    return total
