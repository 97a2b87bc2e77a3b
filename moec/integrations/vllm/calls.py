"""What the plugin asks of the op. Nothing here imports vLLM, so that another environment can build the same kernels."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from moec.errors import InputError, SpecError
from moec.ir.conventions import STACKED
from moec.ir.formats import FORMATS
from moec.runtime import kinds
from moec.runtime.compiled import CompiledLayer
from moec.spec import LayerSpec

# gpt-oss's activation. Where a layer has it, vLLM keeps each `g` row beside its `u` row.
INTERLEAVED = "clamp(g, max=7.0) * sigmoid(1.702 * clamp(g, max=7.0)) * (clamp(u, -7.0, 7.0) + 1)"
_EXPERT_FIELDS = ("activation", "expert_bias", "weight_on", "weights")


def experts_of(spec: LayerSpec) -> LayerSpec:
    """The routed experts alone, behind the default router."""
    fields = {name: getattr(spec, name) for name in _EXPERT_FIELDS}
    plain = LayerSpec(spec.latent or spec.hidden, spec.intermediate, spec.experts, spec.top_k, **fields)
    return plain.quantized(spec.weights, spec.activations if "fp8" in spec.weights else "model")


def routed(spec: LayerSpec, score: str, biased: bool, groups: tuple[int, ...] | None, normalize: bool) -> LayerSpec:
    """These experts, with a rule that vLLM's routers have."""
    groups = (*groups[:2], 2 if biased else 1) if groups and groups[0] > groups[1] else None
    return experts_of(spec).replace(score=score, selection_bias=biased, groups=groups, normalize=normalize)


def served(spec: LayerSpec) -> LayerSpec:
    """A model's layer as the plugin sees it. vLLM keeps the logits, the scale, and all but the routed experts."""
    if spec.score not in ("softmax", "sigmoid") or spec.select == "hash":
        return experts_of(spec)
    return routed(spec, spec.score, spec.selection_bias, spec.groups, spec.normalize)


def sharded(spec: LayerSpec, ranks: int) -> LayerSpec:
    """One rank's layer under tensor parallelism, which divides the experts' width, as vLLM does it."""
    if spec.intermediate % ranks or spec.shared % ranks:
        widths = " and ".join(map(str, filter(None, (spec.intermediate, spec.shared))))
        raise InputError(f"{ranks} ranks do not divide the experts' width, {widths}")
    width, weights = spec.intermediate // ranks, spec.weights
    if weights == "mxfp4" and spec.activation == INTERLEAVED:
        width += -width % 32
    elif weights in FORMATS and (block := FORMATS[weights].block[0] or 1) > 1 and width % block:
        # Scales are repeated for smaller blocks, which the rank's edge does not cut.
        weights = fp8_in_blocks([math.gcd(block, width, spec.latent or spec.hidden)] * 2)
    return spec.replace(intermediate=width, shared=spec.shared // ranks, weights=weights)


def fp8_in_blocks(block: Sequence[int]) -> str:
    for one in FORMATS.values():
        if one.per_byte == 1 and one.block == tuple(block):
            return one.name
    raise SpecError(f"moec has no FP8 in blocks of {block[0]}×{block[1]}")


def keywords(spec: LayerSpec, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The op's keywords, as views of weights that are keyed as if their `g` rows came first."""
    found = {}
    for key, tensor in tensors.items():
        if key not in STACKED:
            found[key] = tensor
        elif not spec.gated:
            found[STACKED[key][1]] = tensor
        elif spec.activation == INTERLEAVED:
            found[STACKED[key][0]], found[STACKED[key][1]] = tensor[:, 0::2], tensor[:, 1::2]
        else:
            found[key] = tensor
    return found


def routing(spec: LayerSpec, x: Tensor, logits: torch.dtype | None) -> dict[str, Tensor]:
    """`x` with unwritten logits of this dtype, or for None with ids and gates as vLLM's routers give them."""
    if logits:
        return {"x": x, "router_logits": x.new_empty(len(x), spec.experts, dtype=logits)}
    ids = x.new_empty(len(x), spec.top_k, dtype=torch.int32)
    return {"x": x, "ids": ids, "gates": torch.empty_like(ids, dtype=torch.float32)}


def examples(op: CompiledLayer, dtype: torch.dtype, held: int | None = None) -> list[kinds.Example]:
    """The plugin's calls, on the meta device: from logits in either dtype that models give, and from ids and gates.

    `held` is a rank's count of experts under expert parallelism.
    """
    spec = op.definition.layer
    assert isinstance(spec, LayerSpec)
    usual = kinds.examples(op, {}, dtype)[0].tensors
    x, bias = usual.pop("x"), {key: usual.pop(key) for key in usual.keys() & {"selection_bias"}}
    del usual["router"]
    weights = {key: tensor.new_empty(held or spec.experts, *tensor.shape[1:]) for key, tensor in usual.items()}
    # vLLM keeps 16-bit scales in the model's dtype.
    weights |= {key: one.to(dtype) for key, one in weights.items() if one.dtype == torch.bfloat16}
    weights = keywords(spec, weights)
    if held:
        weights["expert_map"] = x.new_empty(spec.experts, dtype=torch.int32)
    calls = [("forward", routing(spec, x, kind) | bias) for kind in dict.fromkeys((dtype, torch.float32))]
    calls.append(("experts", routing(spec, x, None)))
    return [kinds.Example(op, entry, given | weights) for entry, given in calls]
