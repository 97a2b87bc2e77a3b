"""transformers' own MoE blocks, router included. A spec runs as the model family that has its rules."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moec import torch_private
from moec.benchmark.peers.base import GPT_OSS, PLAIN_SELECT, Arguments, Bound, Setting, Side, Unsupported, interleaved

_MOST_COPIED_BYTES = 2**32


def adapt(setting: Setting, implementation: str, wrap: Callable[[Any], Any] = lambda block: block) -> Side:
    from transformers import AutoConfig

    spec = setting.spec
    model_type, class_name, keys = _family(setting)
    config = AutoConfig.for_model(model_type, hidden_size=spec.hidden, num_experts_per_tok=spec.top_k, **keys)
    config._experts_implementation = implementation
    modeling = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    paired = model_type == "gpt_oss"  # its block returns the gates too

    def bind(call: Arguments) -> Bound:
        x = call["x"]
        copied = len(x) * spec.top_k * (call["gate_up"][0].nbytes + call["down"][0].nbytes)
        if implementation == "batched_mm" and copied > _MOST_COPIED_BYTES:
            raise Unsupported("would copy over 4 GiB of weights, an expert for each slot")
        with torch.device("meta"):
            block = getattr(modeling, class_name)(config).eval()
        state = _gpt_oss_state(setting, call) if paired else _state(call)
        block.load_state_dict(state, assign=True)
        for name, parameter in block.named_parameters():
            parameter.requires_grad_(state[name].requires_grad)  # weights that were packed are frozen
        forward, batch = wrap(block), x[None]
        router = wrap(block.router if paired else block.gate)
        return Bound(lambda: forward(batch)[0][0] if paired else forward(batch)[0], lambda: router(x)[2])

    return bind


def adapt_compiled(setting: Setting) -> Side:
    def compiled(module: Any) -> Any:
        return torch.compile(module, dynamic=False, options={"emulate_precision_casts": True})

    side = adapt(setting, "grouped_mm", compiled)
    torch_private.allow_recompiles(256)  # one for each token count
    return lambda call: replace(side(call), notes=("grouped_mm under torch.compile",))


def _family(setting: Setting) -> tuple[str, str, dict[str, Any]]:
    """The model type, its block's class, and its config's keys."""
    spec = setting.spec
    if spec.activation == GPT_OSS:
        setting.require("activation", select=PLAIN_SELECT, router_bias=(True,), expert_bias=(True,))
        return "gpt_oss", "GptOssMLP", dict(intermediate_size=spec.intermediate, num_local_experts=spec.experts)
    keys: dict[str, Any] = dict(moe_intermediate_size=spec.intermediate, norm_topk_prob=spec.normalize)
    if spec.score == "sigmoid":
        count, kept, best = spec.group_rule or (1, 1, 2)
        setting.require("score", "groups", "normalize", "scale", "shared", selection_bias=(True,))
        if best != 2 or not spec.shared or spec.shared % spec.intermediate:
            raise Unsupported("its adapter runs sigmoid scores only with DeepSeek-V3's groups and shared experts")
        keys |= dict(n_group=count, topk_group=kept, routed_scaling_factor=spec.scale, n_routed_experts=spec.experts)
        return "deepseek_v3", "DeepseekV3MoE", keys | dict(n_shared_experts=spec.shared // spec.intermediate)
    keys["num_experts"] = spec.experts
    if spec.shared_gate:
        setting.require("normalize", "shared", "shared_gate", select=PLAIN_SELECT)
        return "qwen2_moe", "Qwen2MoeSparseMoeBlock", keys | dict(shared_expert_intermediate_size=spec.shared)
    setting.require("normalize", select=PLAIN_SELECT)
    return "qwen3_moe", "Qwen3MoeSparseMoeBlock", keys


def _state(call: Arguments) -> dict[str, Tensor]:
    shared = "shared_expert" if "shared_gate" in call else "shared_experts"
    names = {
        "router": "gate.weight",
        "selection_bias": "gate.e_score_correction_bias",
        "gate_up": "experts.gate_up_proj",
        "down": "experts.down_proj",
        "shared_down": f"{shared}.down_proj.weight",
        "shared_gate": "shared_expert_gate.weight",
    }
    state = {name: call[key] for key, name in names.items() if key in call}
    if "shared_gate_up" in call:
        state[f"{shared}.gate_proj.weight"], state[f"{shared}.up_proj.weight"] = call["shared_gate_up"].chunk(2)
    return state


def _gpt_oss_state(setting: Setting, call: Arguments) -> dict[str, Tensor]:
    return {
        "router.weight": call["router"],
        "router.bias": call["router_bias"],
        "experts.gate_up_proj": setting.pack(_transposed, setting.pack(interleaved, call["gate_up"])),
        "experts.gate_up_proj_bias": setting.pack(interleaved, call["gate_up_bias"]),
        "experts.down_proj": setting.pack(_transposed, call["down"]),
        "experts.down_proj_bias": call["down_bias"],
    }


def _transposed(weight: Tensor) -> Tensor:
    return weight.mT.contiguous()
