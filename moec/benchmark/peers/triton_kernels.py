"""The `routing` and `matmul_ogs` of Triton's own kernel library, in the version that vLLM 0.26 bundles."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import linear

from moec.benchmark.peers.base import (
    GPT_OSS,
    GPT_OSS_ALPHA,
    GPT_OSS_LIMIT,
    PLAIN_SELECT,
    SWIGLU,
    Bound,
    Call,
    Setting,
    Side,
    interleaved,
)


def adapt(setting: Setting) -> Side:
    setting.require("normalize", "router_bias", "expert_bias", select=PLAIN_SELECT, activation=(SWIGLU, GPT_OSS))
    setting.require_gpu(torch.bfloat16, torch.float16)
    from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, matmul_ogs
    from triton_kernels.routing import routing
    from triton_kernels.swiglu import swiglu_fn
    from triton_kernels.topk import topk

    spec = setting.spec
    plain = spec.activation == SWIGLU
    constants = (1.0, None) if plain else (GPT_OSS_ALPHA, GPT_OSS_LIMIT)
    activation = FusedActivation(FnSpecs("swiglu", swiglu_fn, ("alpha", "limit")), constants, 2)

    def bind(call: Call) -> Bound:
        x, gate_up, down = call["x"], setting.pack(interleaved, call["gate_up"]).mT, call["down"].mT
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
            activated = matmul_ogs(x, gate_up, first_bias, data, gather_indx=gather, fused_activation=activation)
            return matmul_ogs(activated, down, second_bias, data, scatter_indx=scatter, gammas=data.gate_scal)

        return Bound(run, lambda: topk(logits() if spec.normalize else logits().softmax(-1), spec.top_k)[1])

    return bind
