"""SonicMoE's whole layer, in its inference mode."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import linear

from moec.benchmark.peers.base import PLAIN_SELECT, Bound, Call, Setting, Side, interleaved


def adapt(setting: Setting) -> Side:
    setting.require(select=PLAIN_SELECT)
    setting.require_gpu(torch.bfloat16, torch.float16)
    from sonicmoe.functional import TC_Softmax_Topk_Router_Function, moe_TC_softmax_topk_layer

    spec = setting.spec

    def bind(call: Call) -> Bound:
        x, router = call["x"], call["router"]
        first, second = setting.pack(interleaved, call["gate_up"]).permute(1, 2, 0), call["down"].permute(1, 2, 0)

        def run() -> Tensor:
            stream = torch.cuda.current_stream().cuda_stream
            weights = (router, first, None, second, None)
            return moe_TC_softmax_topk_layer(x, *weights, spec.top_k, stream, is_inference_mode_enabled=True)[0]

        def route() -> Tensor:
            return TC_Softmax_Topk_Router_Function.apply(linear(x, router), spec.experts, spec.top_k, True, False)[1]

        return Bound(run, route)

    return bind
