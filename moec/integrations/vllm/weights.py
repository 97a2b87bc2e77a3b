"""The tensors that each of vLLM's methods loads, as moec's. Loading and sharding stay vLLM's own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.utils import replace_parameter

from moec.checkpoints import spellings
from moec.errors import InputError, SpecError
from moec.integrations.vllm.calls import fp8_in_blocks
from moec.ir.formats import FORMATS, SCALE, SECOND_SCALE, ZERO_POINT

CODES, BIAS = "", "_bias"
_STEMS = {"gate_up": "w13", "down": "w2"}


@dataclass(frozen=True)
class Loaded:
    """`names` gives, for each ending of a keyword such as `gate_up_scale`, the ending of vLLM's `w13_weight_scale`."""

    format: str
    names: Mapping[str, str]
    # By the same endings: what makes one expert's tensor into the op's, where no view can.
    rearranged: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    activations: str = "model"
    width_multiple: int = 1  # a rank's share of the width is padded to this, with zeros

    def finish(self, layer: Any) -> None:
        """Once, when the checkpoint has been read."""
        for stem in _STEMS.values():
            for end, rearrange in self.rearranged.items():
                name = f"{stem}_{self.names[end]}"
                replace_parameter(layer, name, torch.stack([rearrange(one) for one in getattr(layer, name).data]))
            # GPTQ's method has biases in any model, for a checkpoint that brings some.
            bias = getattr(layer, stem + BIAS, None)
            if bias is not None and not layer.moe_config.has_bias and bias.any():
                raise InputError(f"{layer.layer_name} has biases that its model does not declare; unset MOEC_VLLM")

    def tensors(self, layer: Any) -> dict[str, Tensor]:
        """Views, taken afresh at each call, since vLLM may move or reload its parameters."""
        names = {**self.names, BIAS: "bias"} if layer.moe_config.has_bias else self.names
        found = {}
        for ours, theirs in _STEMS.items():
            for end, name in names.items():
                tensor = getattr(layer, f"{theirs}_{name}").data
                if tensor.dtype == torch.int32:  # eight 4-bit codes in a little-endian word are four bytes of two
                    tensor = tensor.view(torch.uint8)
                elif end != BIAS and tensor.dim() < 3:  # one scale for each matrix
                    tensor = tensor.view(len(tensor), -1, 1)
                found[ours + end] = tensor
        return found


_PLAIN = {CODES: "weight", SCALE: "weight_scale"}
_PACKED = {CODES: "weight_packed", SCALE: "weight_scale"}


def _fp8(block: list[int] | None, block_scale: str = "weight_scale") -> Loaded:
    if block is None:
        return Loaded("fp8_tensor", _PLAIN, activations="fp8")
    return Loaded(fp8_in_blocks(block), _PLAIN | {SCALE: block_scale}, activations="fp8")


def _compressed_fp8(method: Any) -> Loaded:
    if method.weight_quant.strategy == "channel":
        return Loaded("fp8_channel", _PLAIN, activations="fp8")
    return _fp8(method.weight_block_size)


def _integers(bits: int, group: int, zero_points: bool) -> str:
    name = f"int{bits}" + f"_{group}" * (group != 32) + "_zp" * zero_points
    if name not in FORMATS:
        raise SpecError(f"moec has no INT{bits} " + (f"in groups of {group}" if group > 0 else "by channel"))
    return name


def _compressed_integers(method: Any) -> Loaded:
    name = _integers(method.num_bits, method.group_size, not method.symmetric)
    if method.symmetric:
        return Loaded(name, _PACKED)
    return Loaded(name, _PACKED | {ZERO_POINT: "weight_zero_point"}, {ZERO_POINT: spellings.compressed_zeros})


def _gptq(method: Any) -> Loaded:
    """vLLM reads only symmetric checkpoints whose groups are in order."""
    name = _integers(method.quant_config.weight_bits, method.quant_config.group_size, False)
    return Loaded(name, {CODES: "qweight", SCALE: "scales"}, {CODES: spellings.gptq_codes, SCALE: torch.t})


def _awq(method: Any) -> Loaded:
    if not method.quant_config.zero_point:
        raise SpecError("moec reads AWQ only with zero points")
    return Loaded(
        _integers(method.quant_config.weight_bits, method.quant_config.group_size, True),
        {CODES: "qweight", SCALE: "scales", ZERO_POINT: "qzeros"},
        {CODES: spellings.awq_codes, SCALE: torch.t, ZERO_POINT: spellings.awq_zeros},
    )


def _modelopt_nvfp4(method: Any) -> Loaded:
    if method.quant_config.group_size != 16 or method.csf_scales:
        raise SpecError("moec reads NVFP4 only with a plain scale for each 16 weights")
    return Loaded("nvfp4", _PLAIN | {SECOND_SCALE: "weight_scale_2"})


# By the exact name of the method's class: a subclass may load something else.
METHODS: dict[str, Callable[[Any], Loaded]] = {
    "UnquantizedFusedMoEMethod": lambda _: Loaded("model", {CODES: "weight"}),
    # vLLM halves the blocks, or quarters them, where a rank's width cuts through one.
    "Fp8MoEMethod": lambda method: _fp8(method.moe_block_shape, "weight_scale_inv"),
    "ModelOptFp8MoEMethod": lambda _: _fp8(None),
    "CompressedTensorsW8A8Fp8MoEMethod": _compressed_fp8,
    "GptOssMxfp4MoEMethod": lambda _: Loaded("mxfp4", _PLAIN, width_multiple=32),
    "Mxfp4MoEMethod": lambda _: Loaded("mxfp4", _PLAIN),
    "PackedMxfp4MoEMethod": lambda _: Loaded("mxfp4", _PACKED),
    "ModelOptNvFp4FusedMoE": _modelopt_nvfp4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": lambda _: Loaded(
        "nvfp4", _PACKED | {SECOND_SCALE: "weight_global_scale"}, {SECOND_SCALE: torch.reciprocal}
    ),
    "CompressedTensorsWNA16MoEMethod": _compressed_integers,
    "AutoGPTQMoEMethod": _gptq,
    "AutoAWQMoEMethod": _awq,
}


def loaded_by(method: Any) -> Loaded:
    name = type(method).__name__
    if name not in METHODS:
        raise SpecError(f"moec does not read the weights of {name}")
    return METHODS[name](method)
