"""What an adapter is given and what it returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from moec.spec import LayerSpec

SWIGLU = "silu(g) * u"
GPT_OSS_ALPHA, GPT_OSS_LIMIT = 1.702, 7.0
GPT_OSS = LayerSpec.load("gpt-oss-20b").activation

NEEDS_GPU = "needs a GPU"
ROUTED, SHARED = ("gate_up", "down"), ("shared_gate_up", "shared_down")

_EXPERT_FIELDS = ("latent", "activation", "expert_bias", "weight_on", "identity_experts")
_FORMAT_FIELDS = ("weights", "shared_weights", "activations")  # see `Peer.keeps`


class Unsupported(Exception):
    """The peer cannot run this layer, dtype or device."""


@dataclass(frozen=True)
class Bound:
    """A side with one call's tensors in place, in its own layouts. Only `run` is timed."""

    run: Callable[[], Tensor]
    route: Callable[[], Tensor] | None = None  # the ids [T, k] that `run` chooses, where it chooses any
    notes: tuple[str, ...] = ()  # what a reader must know to judge the time


Arguments = Mapping[str, Tensor]
Side = Callable[[Arguments], Bound]


@dataclass(frozen=True)
class Setting:
    spec: LayerSpec
    dtype: torch.dtype
    device: torch.device
    thorough: bool = False
    training: bool = False
    _made: WeakTensorKeyDictionary = field(default_factory=WeakTensorKeyDictionary, repr=False)

    def once[T](self, how: Callable[..., T], weight: Tensor, *others: Any) -> T:
        """`how(weight, *others)`, made once for all calls and peers. The weight must settle the others."""
        made = self._made.setdefault(weight, {})
        if how not in made:
            made[how] = how(weight.detach(), *others)
        return made[how]

    def pack(self, how: Callable[[Tensor], Tensor], weight: Tensor) -> Tensor:
        """A weight in another layout, which learns if the weight does."""
        return self.once(how, weight).requires_grad_(weight.requires_grad)

    def require_gpu(self, *dtypes: torch.dtype) -> None:
        if self.device.type != "cuda":
            raise Unsupported(NEEDS_GPU)
        if dtypes and self.dtype not in dtypes:
            raise Unsupported(f"has no {self.dtype} kernels")

    def require(self, *free: str, scope: str = "layer", **allowed: tuple[object, ...]) -> None:
        """Every field of the spec that bears on `scope` has its default, unless it is `free` or `allowed` others."""
        for it in dataclasses.fields(self.spec):
            ignored = it.default is dataclasses.MISSING or it.name in (*free, "epsilon", *_FORMAT_FIELDS)
            value = getattr(self.spec, it.name)
            relevant = scope == "layer" or it.name in _EXPERT_FIELDS
            if relevant and not ignored and value not in allowed.get(it.name, (it.default,)):
                raise Unsupported(f"its adapter has no {it.name}={value!r}")


def interleaved(gate_up: Tensor) -> Tensor:
    """[E, 2I, ...] with each `g` row followed by its `u` row."""
    return gate_up.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2).contiguous()


# Softmax keeps the order of its logits, so to a peer these are one rule.
PLAIN_SELECT = ("scores", "logits")
