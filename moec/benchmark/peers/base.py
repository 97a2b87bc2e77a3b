"""What an adapter is given and what it returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from moec.spec import LayerSpec

SWIGLU = "silu(g) * u"
GPT_OSS_ALPHA, GPT_OSS_LIMIT = 1.702, 7.0
GPT_OSS = LayerSpec.load("gpt-oss-20b").activation

_EXPERT_FIELDS = ("activation", "expert_bias", "weight_on", "identity_experts")


class Unsupported(Exception):
    """The peer cannot run this layer, dtype or device."""


@dataclass(frozen=True)
class Bound:
    """A side with one call's tensors in place, in its own layouts. Only `run` is timed."""

    run: Callable[[], Tensor]
    route: Callable[[], Tensor] | None = None  # the ids [T, k] that `run` chooses, where it chooses any
    notes: tuple[str, ...] = ()  # what a reader must know to judge the time


Call = Mapping[str, Tensor]
Side = Callable[[Call], Bound]


@dataclass(frozen=True)
class Setting:
    spec: LayerSpec
    dtype: torch.dtype
    device: torch.device
    thorough: bool = False
    training: bool = False
    _packed: dict[tuple[object, Tensor], Tensor] = field(default_factory=dict, repr=False)

    def pack(self, how: Callable[[Tensor], Tensor], weight: Tensor) -> Tensor:
        """A weight in another layout, made once for all calls and peers."""
        if (how, weight) not in self._packed:
            self._packed[how, weight] = how(weight.detach()).requires_grad_(weight.requires_grad)
        return self._packed[how, weight]

    def require_gpu(self, *dtypes: torch.dtype) -> None:
        if self.device.type != "cuda":
            raise Unsupported("needs a GPU")
        if dtypes and self.dtype not in dtypes:
            raise Unsupported(f"has no {self.dtype} kernels")

    def require(self, *free: str, scope: str = "layer", **allowed: tuple[object, ...]) -> None:
        """Every field of the spec that bears on `scope` has its default, unless it is `free` or `allowed` others."""
        for it in dataclasses.fields(self.spec):
            ignored = it.default is dataclasses.MISSING or it.name in (*free, "epsilon")
            value = getattr(self.spec, it.name)
            relevant = scope == "layer" or it.name in _EXPERT_FIELDS
            if relevant and not ignored and value not in allowed.get(it.name, (it.default,)):
                raise Unsupported(f"its adapter has no {it.name}={value!r}")


def interleaved(gate_up: Tensor) -> Tensor:
    """[E, 2I, ...] with each `g` row followed by its `u` row."""
    return gate_up.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2).contiguous()


# Softmax keeps the order of its logits, so to a peer these are one rule.
PLAIN_SELECT = ("scores", "logits")
