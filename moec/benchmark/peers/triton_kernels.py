"""The `routing` and `matmul_ogs` of Triton's own kernel library, in the version that vLLM 0.26 to 0.36 bundle."""

from __future__ import annotations

from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from moec.benchmark.peers.base import (
    GPT_OSS,
    GPT_OSS_ALPHA,
    GPT_OSS_LIMIT,
    PLAIN_SELECT,
    ROUTED,
    SWIGLU,
    Arguments,
    Bound,
    Setting,
    Side,
    interleaved,
)
from moec.benchmark.peers.vllm import quieten
from moec.spec import LayerSpec


def keeps(spec: LayerSpec) -> tuple[str, ...]:
    return ROUTED if spec.weights == "mxfp4" else ()


def adapt(setting: Setting) -> Side:
    setting.require("normalize", "router_bias", "expert_bias", select=PLAIN_SELECT, activation=(SWIGLU, GPT_OSS))
    setting.require_gpu(torch.bfloat16, torch.float16)
    if not find_spec("triton_kernels"):
        quieten()
        from vllm.utils.import_utils import import_triton_kernels

        import_triton_kernels()  # gives vLLM's copy that name
    from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, matmul_ogs
    from triton_kernels.matmul_ogs_details import opt_flags
    from triton_kernels.routing import routing
    from triton_kernels.swiglu import swiglu_fn
    from triton_kernels.topk import topk

    spec = setting.spec
    plain = spec.activation == SWIGLU
    constants = (1.0, None) if plain else (GPT_OSS_ALPHA, GPT_OSS_LIMIT)
    activation = FusedActivation(FnSpecs("swiglu", swiglu_fn, ("alpha", "limit")), constants, 2)
    packed = bool(keeps(spec))
    notes = ("swizzled weights and no split-K, as vLLM runs it on Hopper",) * packed

    def operand(call: Arguments, key: str) -> tuple[Any, Any]:
        """The weight, and its precision settings."""
        if packed:
            return setting.once(_swizzled, call[key], call[f"{key}_scale"], key == "gate_up")
        return (setting.pack(interleaved, call[key]) if key == "gate_up" else call[key]).mT, None

    def bind(call: Arguments) -> Bound:
        x, (gate_up, gate_up_precision), (down, down_precision) = call["x"], *map(partial(operand, call), ROUTED)
        first = partial(matmul_ogs, precision_config=gate_up_precision, fused_activation=activation)
        second = partial(matmul_ogs, precision_config=down_precision)
        first_bias = torch.zeros(spec.experts, 2 * spec.intermediate, device=x.device)
        second_bias = call["down_bias"].float() if spec.expert_bias else None
        if spec.expert_bias:
            first_bias += interleaved(call["gate_up_bias"])
        if plain:
            first_bias[:, 1::2] -= 1  # its activation multiplies by u + 1

        def logits() -> Tensor:
            return linear(x, call["router"], call.get("router_bias"))

        def run() -> Tensor:
            data, gather, scatter = routing(logits(), spec.top_k, sm_first=not spec.normalize)
            opt_flags.reset_opt_flags_constraints()  # they are the process's, and outlast a layer
            opt_flags.update_opt_flags_constraints({"split_k": 1} if packed else {})
            activated = first(x, gate_up, first_bias, data, gather_indx=gather)
            return second(activated, down, second_bias, data, scatter_indx=scatter, gammas=data.gate_scal)

        return Bound(run, lambda: topk(logits() if spec.normalize else logits().softmax(-1), spec.top_k)[1], notes)

    return bind


def _swizzled(codes: Tensor, scales: Tensor, stacked: bool) -> tuple[Any, Any]:
    from triton_kernels.matmul_ogs import PrecisionConfig
    from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
    from triton_kernels.tensor_details.layout import HopperMXScaleLayout, HopperMXValueLayout

    if stacked:
        codes, scales = interleaved(codes), interleaved(scales)
    scales = pad(scales, (0, -scales.shape[-1] % 4))  # its kernel reads four groups' scales at a time, with no mask
    weight = convert_layout(wrap_torch_tensor(codes.mT, dtype=FP4), HopperMXValueLayout, mx_axis=1)
    scale = convert_layout(wrap_torch_tensor(scales.mT), HopperMXScaleLayout, mx_axis=1, num_warps=8)
    return weight, PrecisionConfig(weight_scale=scale)
