"""PEFT's LoRA on the routed experts, as factors that the op multiplies by, so that no expert's delta is ever built."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moec.integrations.transformers.weights import Weights
from moec.runtime.compiled import CompiledLayer

# The op's name for each parameter that it can adapt.
KEYWORDS = {"gate_up_proj": "gate_up", "up_proj": "up", "down_proj": "down"}


def can_factor(adapter: Any) -> bool:
    return adapter.parameter_name in KEYWORDS and adapter.num_experts > 1 and hasattr(adapter, "get_delta_factors")


def active_names(adapter: Any) -> list[str]:
    """The adapters that this wrapper adds in a call."""
    idle = adapter.merged or adapter.disable_adapters
    return [] if idle else [name for name in adapter.active_adapters if name in adapter.lora_A]


def factors(adapter: Any, names: Sequence[str], weights: Weights) -> tuple[Tensor, Tensor]:
    """A [E, rank, in] and B [E, out, rank], in the op's layout, with B scaled. Several adapters' ranks add up."""
    pairs = []
    for name in names:
        left, right, scaling = adapter.get_delta_factors(name)
        a, b = (left.mT, right.mT) if weights.transposed else (right, left)
        if weights.interleaved and adapter.parameter_name == "gate_up_proj":
            b = b.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)
        pairs.append((a, b * scaling))
    a, b = pairs[0] if len(pairs) == 1 else (torch.cat([a for a, _ in pairs], 1), torch.cat([b for _, b in pairs], 2))
    return a.contiguous(), b.contiguous()


@torch.compiler.disable
def adapted(
    op: CompiledLayer, tensors: dict[str, Tensor], adapters: Sequence[Any], weights: Weights
) -> tuple[CompiledLayer, dict[str, Tensor]]:
    """The op and the tensors of a call, with these adapters' factors."""
    experts, ranks = len(tensors["down"]), {"first": 0, "down": 0}
    added: dict[str, Tensor] = {}
    for adapter in adapters:
        if names := active_names(adapter):
            keyword = KEYWORDS[adapter.parameter_name]
            a, b = factors(adapter, names, weights)
            if keyword + "_lora_a" in added:  # PEFT has wrapped one parameter twice
                a, b = (
                    torch.cat([added[keyword + "_lora_a"], a[:experts]], 1),
                    torch.cat([added[keyword + "_lora_b"], b[:experts]], 2),
                )
            # `gate_up` may have rows for identity experts too.
            added |= {keyword + "_lora_a": a[:experts], keyword + "_lora_b": b[:experts]}
            ranks["down" if keyword == "down" else "first"] = a.shape[1]
    return op.with_lora(ranks["first"], ranks["down"]), tensors | added
