"""Published models, each as the keys of its config that bear on the MoE layer. Their family gives the meaning."""

from __future__ import annotations

import re
from typing import Any

from moec.spec import checks


def _model(model_type: str, layers: int, hidden: int, top_k: int, **keys: Any) -> dict[str, Any]:
    return dict(model_type=model_type, num_hidden_layers=layers, hidden_size=hidden, num_experts_per_tok=top_k, **keys)


def _plain(model_type: str, layers: int, hidden: int, width: int, experts: int, top_k: int, **keys: Any) -> Any:
    return _model(model_type, layers, hidden, top_k, intermediate_size=width, num_local_experts=experts, **keys)


def _qwen(model_type: str, layers: int, hidden: int, width: int, experts: int, top_k: int, **keys: Any) -> Any:
    return _model(model_type, layers, hidden, top_k, moe_intermediate_size=width, num_experts=experts, **keys)


def _deepseek(
    model_type: str, layers: int, hidden: int, width: int, experts: int, top_k: int, scale: float, **keys: Any
) -> Any:
    keys |= dict(moe_intermediate_size=width, n_routed_experts=experts, routed_scaling_factor=scale)
    return _model(model_type, layers, hidden, top_k, **keys)


_ONE_GROUP = dict(n_group=1, topk_group=1)
_V2_ROUTER = dict(topk_method="group_limited_greedy", n_group=8, topk_group=3)
_KIMI = dict(first_k_dense_replace=1, **_ONE_GROUP)

_FP8 = dict(quantization_config=dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128]))
_MXFP4 = dict(quantization_config=dict(quant_method="mxfp4"))
_GROUPS = dict(group_0=dict(targets=["Linear"], weights=dict(type="int", num_bits=4, strategy="group", group_size=32)))
_INT4 = dict(
    quantization_config=dict(quant_method="compressed-tensors", config_groups=_GROUPS, ignore=["re:.*shared_experts"])
)
_V4 = dict(num_hash_layers=3, swiglu_limit=10.0, expert_dtype="fp4", **_FP8)

# The numbers are: layers, hidden size, expert width, experts, top-k and, where there is one, the gates' scale.
CONFIGS: dict[str, dict[str, Any]] = {
    "mixtral-8x7b": _plain("mixtral", 32, 4096, 14336, 8, 2),
    "deepseek-v2": _deepseek(
        "deepseek_v2", 60, 5120, 1536, 160, 6, 16.0, n_shared_experts=2, first_k_dense_replace=1, **_V2_ROUTER
    ),
    "deepseek-v3": _deepseek("deepseek_v3", 61, 7168, 2048, 256, 8, 2.5, n_group=8, topk_group=4, **_FP8),
    "deepseek-v4-pro": _deepseek("deepseek_v4", 61, 7168, 3072, 384, 6, 2.5, **_V4),
    "deepseek-v4-flash": _deepseek("deepseek_v4", 43, 4096, 2048, 256, 6, 1.5, **_V4),
    "llama-4-maverick": _plain("llama4_text", 48, 5120, 8192, 128, 1, interleave_moe_layer_step=2),
    "qwen1.5-moe": _qwen("qwen2_moe", 24, 2048, 1408, 60, 4, shared_expert_intermediate_size=5632),
    "qwen3-30b-a3b": _qwen("qwen3_moe", 48, 2048, 768, 128, 8, norm_topk_prob=True),
    "qwen3-235b-a22b": _qwen("qwen3_moe", 94, 4096, 1536, 128, 8, norm_topk_prob=True),
    "qwen3.5-397b-a17b": _qwen("qwen3_5_moe_text", 60, 4096, 1024, 512, 10, shared_expert_intermediate_size=1024),
    "gpt-oss-20b": _plain("gpt_oss", 24, 2880, 2880, 32, 4, **_MXFP4),
    "gpt-oss-120b": _plain("gpt_oss", 36, 2880, 2880, 128, 4, **_MXFP4),
    "kimi-k2": _deepseek("kimi_k2", 61, 7168, 2048, 384, 8, 2.827, **_KIMI, **_FP8),
    "kimi-k2.6": _deepseek("kimi_k2", 61, 7168, 2048, 384, 8, 2.827, **_KIMI, **_INT4),
    "kimi-k3": dict(
        model_type="kimi_k3_text",
        num_hidden_layers=93,
        first_k_dense_replace=1,
        hidden_size=7168,
        routed_expert_hidden_size=3584,
        moe_intermediate_size=3072,
        num_experts=896,
        num_experts_per_token=16,
        num_shared_experts=2,
        latent_moe_use_norm=True,
        rms_norm_eps=1e-5,
        activation_situ_beta=4.0,
        activation_situ_linear_beta=25.0,
        **_MXFP4,
    ),
    "nemotron-3-super": _deepseek(
        "nemotron_h",
        *(88, 4096, 2688, 512, 22, 5.0),
        moe_latent_size=1024,
        moe_shared_expert_intermediate_size=5376,
        hybrid_override_pattern="*E".join("ME" * n + "M" for n in (3, 3, 3, 4, 4, 4, 4, 3)) + "*E" + "ME" * 4,
    ),
    "glm-4.5": _deepseek("glm4_moe", 92, 5120, 1536, 160, 8, 2.5, first_k_dense_replace=3),
    "glm-5.2": _deepseek("glm_moe_dsa", 78, 6144, 2048, 256, 8, 2.5, first_k_dense_replace=3),
    "minimax-m3": _plain(
        "minimax_m3_vl_text", 60, 6144, 3072, 128, 4, shared_intermediate_size=3072, moe_layer_freq=[0] * 3 + [1] * 57
    ),
    "olmoe": _model("olmoe", 16, 2048, 8, intermediate_size=1024, num_experts=64),
    "granite-3.1-1b": _plain("granitemoe", 24, 1024, 512, 32, 8),
}
PRESETS = tuple(CONFIGS)

# Only names that leave no doubt about the size: "gpt-oss" and "deepseek-v4" are not among them.
_ALIASES = {
    "mixtral": "mixtral-8x7b",
    "dsv2": "deepseek-v2",
    "dsv3": "deepseek-v3",
    "deepseek-r1": "deepseek-v3",
    "maverick": "llama-4-maverick",
    "llama-4-maverick-17b-128e": "llama-4-maverick",
    "qwen1.5-moe-a2.7b": "qwen1.5-moe",
    "qwen3-30b": "qwen3-30b-a3b",
    "qwen3-235b": "qwen3-235b-a22b",
    "qwen3.5-397b": "qwen3.5-397b-a17b",
    "olmoe-1b-7b": "olmoe",
    "granite": "granite-3.1-1b",
    "granite-3.1-1b-a400m": "granite-3.1-1b",
}


def _key(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


_BY_KEY = {_key(name): CONFIGS[_ALIASES.get(name, name)] for name in (*CONFIGS, *_ALIASES)}


def find(name: str) -> dict[str, Any] | None:
    """A preset's config, whatever the name's case, hyphens, underscores and spaces."""
    return _BY_KEY.get(_key(name))


def suggest(name: str) -> str:
    longer = [preset for preset in PRESETS if _key(preset).startswith(_key(name))]
    return f"did you mean {' or '.join(map(repr, longer))}?" if 0 < len(longer) < 5 else checks.suggest(name, PRESETS)
