"""FlashInfer's MonoMoE: all of a decode step but the router's product, in one kernel."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import linear

from moec.benchmark.peers.base import PLAIN_SELECT, ROUTED, Arguments, Bound, Setting, Side, Unsupported
from moec.spec import LayerSpec

_SIZES, _MOST_SLOTS, _MOST_TOKENS = (2048, 512, 256), 8, 8


def keeps(_: LayerSpec) -> tuple[str, ...]:
    return ROUTED


def adapt(setting: Setting) -> Side:
    setting.require_gpu(torch.bfloat16)
    spec = setting.spec
    if (spec.weights, spec.activations) != ("fp8", "fp8"):
        raise Unsupported("has only FP8 products, in blocks of 128")
    if (spec.hidden, spec.intermediate, spec.experts) != _SIZES or spec.top_k > _MOST_SLOTS:
        raise Unsupported(f"is built for {'×'.join(map(str, _SIZES))} alone, with top_k up to {_MOST_SLOTS}")
    setting.require("normalize", select=PLAIN_SELECT)
    from flashinfer.fused_moe.monomoe import alloc_scratchpad, interleave_for_tma_wgmma_up, mono_moe

    options = dict(renormalize=spec.normalize, scratchpad=alloc_scratchpad(setting.device), interleave_up=False)

    def bind(call: Arguments) -> Bound:
        x, router = call["x"], call["router"]
        if len(x) > _MOST_TOKENS:
            raise Unsupported(f"takes at most {_MOST_TOKENS} tokens")
        first = setting.once(interleave_for_tma_wgmma_up, call["gate_up"])
        weights = first, call["gate_up_scale"], call["down"], call["down_scale"]

        def route() -> Tensor:
            # It does not return its choices. Rounded logits tie, and then the lower id wins.
            return linear(x, router).sort(descending=True, stable=True).indices[:, : spec.top_k]

        return Bound(lambda: mono_moe(x, linear(x, router), *weights, spec.top_k, **options), route)

    return bind
