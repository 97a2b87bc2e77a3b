"""SonicMoE's whole layer."""

from __future__ import annotations

import os

import torch
from torch import Tensor
from torch.nn.functional import linear

from moec.benchmark.peers.base import PLAIN_SELECT, Arguments, Bound, Setting, Side, interleaved

# Its own search compiles some 30 kernels, at seconds each. These are (M, N, ping-pong), from within that search.
_TILINGS = ((128, 256, False), (128, 192, True), (128, 128, True))


def adapt(setting: Setting) -> Side:
    setting.require(select=PLAIN_SELECT)
    setting.require_gpu(torch.bfloat16, torch.float16)
    from sonicmoe.functional import TC_Softmax_Topk_Router_Function, moe_TC_softmax_topk_layer

    spec, inference = setting.spec, not setting.training
    notes = () if setting.thorough else (f"its search is cut to {len(_TILINGS)} tilings a product",)
    if not setting.thorough:
        _shorten_search()

    def bind(call: Arguments) -> Bound:
        x, router = call["x"], call["router"]
        first, second = setting.pack(interleaved, call["gate_up"]).permute(1, 2, 0), call["down"].permute(1, 2, 0)

        def run() -> Tensor:
            stream = torch.cuda.current_stream().cuda_stream
            weights = (router, first, None, second, None)
            return moe_TC_softmax_topk_layer(x, *weights, spec.top_k, stream, is_inference_mode_enabled=inference)[0]

        def route() -> Tensor:
            return TC_Softmax_Topk_Router_Function.apply(linear(x, router), spec.experts, spec.top_k, True, False)[1]

        return Bound(run, route, notes)

    return bind


def _shorten_search() -> None:
    from quack.gemm_config import GemmConfig
    from quack.gemm_interface import gemm_dgated_tuned, gemm_gated_tuned, gemm_tuned

    os.environ.setdefault("QUACK_COMPILE_WORKERS", "1")  # starting its workers takes longer than so few compiles
    wanted = [GemmConfig(*tiling, is_dynamic_persistent=False) for tiling in _TILINGS]
    for product in (gemm_gated_tuned, gemm_dgated_tuned, gemm_tuned):
        product.configs = [it for it in product.configs if it.kwargs["config"] in wanted]
