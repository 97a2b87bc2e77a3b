"""vLLM's Triton or Marlin experts, and around them the router and shared expert as its models run them."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from moec.benchmark.peers import marlin
from moec.benchmark.peers.base import (
    GPT_OSS,
    PLAIN_SELECT,
    ROUTED,
    SHARED,
    SWIGLU,
    Arguments,
    Bound,
    Setting,
    Side,
    Unsupported,
    interleaved,
)
from moec.spec import LayerSpec

_ACTIVATIONS = {SWIGLU: "silu", GPT_OSS: "swigluoai"}
# The hidden sizes and expert counts that have a router product of their own, for up to 16 tokens.
_SPECIAL_ROUTERS, _SPECIAL_TOKENS = ((7168, 256), (7168, 384), (6144, 256)), 16
_BLOCK = 128


def quieten() -> None:
    """Before vLLM is imported. It logs to standard output, where JSON may be going."""
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_USE_DEEP_GEMM_E8M0", "0")  # or activations' scales are rounded to powers of two


def keeps(spec: LayerSpec) -> tuple[str, ...]:
    def products(name: str, width: int) -> bool:
        return (name, spec.activations) == ("fp8", "fp8") and not (spec.hidden % _BLOCK or width % _BLOCK)

    # Interleaving `g` with `u` would break up FP8's blocks.
    fp8 = products(spec.weights, spec.intermediate) and spec.activation != GPT_OSS
    return ROUTED * (fp8 or spec.weights in marlin.FORMATS) + SHARED * products(spec.shared_weights, spec.shared)


def adapt_experts(setting: Setting) -> Side:
    setting.require("expert_bias", scope="experts", activation=tuple(_ACTIVATIONS))
    notes = _load(setting)

    def bind(call: Arguments) -> Bound:
        experts, gates, ids = _experts(setting, call), call["gates"], call["ids"].int()
        return Bound(lambda: experts(gates, ids), notes=notes)

    return bind


def adapt_layer(setting: Setting) -> Side:
    spec = setting.spec
    free = ["normalize", "router_bias", "expert_bias", "shared", "shared_gate"]
    activations = (SWIGLU,) if spec.shared else tuple(_ACTIVATIONS)
    if spec.score == "sigmoid":
        setting.require(*free, "score", "groups", "scale", activation=activations, selection_bias=(True,))
        if spec.group_rule and spec.group_rule[2] != 2:
            raise Unsupported("ranks a group by its two best experts only")
    else:
        setting.require(*free, activation=activations, select=PLAIN_SELECT)
    notes = _load(setting)
    from vllm import _custom_ops as ops
    from vllm import envs

    if (spec.hidden, spec.experts) in _SPECIAL_ROUTERS and not hasattr(ops, "dsv3_router_gemm"):
        notes += ("cuBLAS for its router, in place of its CuTe kernel",)

    stream = torch.cuda.Stream(setting.device)

    def bind(call: Arguments) -> Bound:
        route, experts = _router(setting, call), _experts(setting, call)

        def routed() -> Tensor:
            return experts(*route())

        def overlapped() -> Tensor:
            main = torch.cuda.current_stream()
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                shared = _shared(call)
            y = routed()
            main.wait_stream(stream)
            return y + shared

        few = len(call["x"]) <= envs.VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD
        run = routed if not spec.shared else overlapped if few else lambda: routed() + _shared(call)
        return Bound(run, lambda: route()[1], notes)

    return bind


def _load(setting: Setting) -> tuple[str, ...]:
    """Import vLLM, and say where its tiles come from."""
    setting.require_gpu(torch.bfloat16, torch.float16)
    quieten()
    from vllm import envs
    from vllm.model_executor.layers.fused_moe.fused_moe import get_config_file_name, get_moe_configs

    spec, folder = setting.spec, envs.VLLM_TUNED_CONFIG_FOLDER
    if spec.weights in marlin.FORMATS:
        return marlin.notes(spec)
    fp8 = "down" in keeps(spec)
    sizes, block = (spec.experts, spec.intermediate, "fp8_w8a8" if fp8 else None), [_BLOCK, _BLOCK] * fp8
    if folder and os.path.exists(os.path.join(folder, get_config_file_name(*sizes, block))):
        tiles = f"tiles from the table in {os.path.basename(folder)}"
    elif get_moe_configs(*sizes, *block):
        tiles = "tiles from its tuned table"
    else:
        tiles = "default tiles: it has no table for this"
    return (tiles, *["its Triton experts, and not its DeepGEMM or FlashInfer ones"] * fp8)


def _experts(setting: Setting, call: Arguments) -> Callable[[Tensor, Tensor], Tensor]:
    """Takes gates and ids."""
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.config import biased_moe_quant_config, fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    spec = setting.spec
    activation = MoEActivation(_ACTIVATIONS[spec.activation])
    if spec.weights in marlin.FORMATS:
        return marlin.experts(setting, call, activation)

    def first(key: str) -> Tensor:
        return setting.pack(interleaved, call[key]) if spec.activation == GPT_OSS else call[key]

    biases = dict(w1_bias=first("gate_up_bias"), w2_bias=call["down_bias"]) if spec.expert_bias else {}
    if "down_scale" in call:
        config = fp8_w8a8_moe_quant_config(
            call["gate_up_scale"], call["down_scale"], block_shape=[_BLOCK] * 2, **biases
        )
    else:
        config = biased_moe_quant_config(**biases) if biases else None
    return partial(fused_experts, call["x"], first("gate_up"), call["down"], activation=activation, quant_config=config)


def _router(setting: Setting, call: Arguments) -> Callable[[], tuple[Tensor, Tensor]]:
    """Gives gates and ids."""
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

    spec, x, weight = setting.spec, call["x"], call["router"]
    logits = partial(linear, x, weight, call.get("router_bias"))
    special = (spec.hidden, spec.experts) in _SPECIAL_ROUTERS and x.dtype == torch.bfloat16 and not spec.router_bias
    if special and len(x) <= _SPECIAL_TOKENS and hasattr(ops, "dsv3_router_gemm"):
        logits = partial(ops.dsv3_router_gemm, x, weight, torch.float32)
    if spec.score == "softmax":
        return lambda: fused_topk(x, logits(), spec.top_k, spec.normalize)[:2]
    rule = (*(spec.groups or (1, 1))[:2], spec.top_k, spec.normalize, spec.scale, call["selection_bias"])
    return lambda: ops.grouped_topk(logits(), *rule, scoring_func=1)  # 1 is sigmoid


def _shared(call: Arguments) -> Tensor:
    x, down = call["x"], call["shared_down"]
    activated = x.new_empty(len(x), down.shape[1])
    torch.ops._C.silu_and_mul(activated, _product(x, call, "shared_gate_up"))
    y = _product(activated, call, "shared_down")
    return torch.sigmoid(linear(x, call["shared_gate"])) * y if "shared_gate" in call else y


def _product(rows: Tensor, call: Arguments, key: str) -> Tensor:
    if (scale := call.get(f"{key}_scale")) is None:
        return linear(rows, call[key])
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    codes, scales = per_token_group_quant_fp8(rows, _BLOCK, column_major_scales=True, use_ue8m0=False)
    return ops.cutlass_scaled_mm(codes, call[key].T, scales, scale.T, rows.dtype)
