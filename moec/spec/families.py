"""From a model's config to the fields of a spec.

The same keys mean different things in different families, so `model_type` picks the reader. A size must be in
the config. Any other key that is absent takes the default of transformers' config class.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from moec.errors import SpecError
from moec.spec import checks, layout
from moec.spec.config import Config
from moec.spec.layout import Kind
from moec.spec.quantization import Quantization

type Fields = dict[str, Any]


def _sizes(config: Config, width: str, *experts: str, top_k: str = "num_experts_per_tok") -> Fields:
    return dict(
        hidden=config.integer("hidden_size"),
        intermediate=config.integer(width),
        experts=config.integer(config.spelling(*experts)),
        top_k=config.integer(top_k),
    )


def _glu(config: Config, key: str = "hidden_act", default: str = "silu") -> Fields:
    return dict(activation=f"{config.activation('g', key, default)} * u")


def _clamped(config: Config, default: float) -> tuple[str, str]:
    """`g` capped at the limit, and `u` held within it on both sides."""
    limit = config.number("swiglu_limit", default)
    if limit <= 0:
        raise SpecError(f"swiglu_limit must be positive, not {limit}")
    return f"clamp(g, max={limit})", f"clamp(u, {-limit}, {limit})"


def _oai_glu(config: Config) -> Fields:
    """gpt-oss's activation, which is not the one that `hidden_act` names."""
    g, u = _clamped(config, 7.0)
    return dict(activation=f"{g} * sigmoid({config.number('swiglu_alpha', 1.702)} * {g}) * ({u} + 1)")


def _groups(config: Config, count: Any, kept: Any, best: int = 2) -> Fields:
    count, kept = config.integer("n_group", count), config.integer("topk_group", kept)
    return dict(groups=None if kept == count else (count, kept, best))


def _mixtral(config: Config) -> Fields:
    return _sizes(config, "intermediate_size", "num_local_experts", "num_experts") | _glu(config)


def _olmoe(config: Config) -> Fields:
    return _mixtral(config) | dict(normalize=config.flag("norm_topk_prob", False))


def _jamba(config: Config) -> Fields:
    return _mixtral(config) | dict(normalize=False)


def _granite(config: Config) -> Fields:
    # A softmax over the chosen logits is the full softmax, normalised.
    return _mixtral(config) | dict(select="logits")


def _minimax_m2(config: Config) -> Fields:
    config.expect(scoring_func="sigmoid", use_routing_bias=True, shared_intermediate_size=0)
    return _mixtral(config) | dict(score="sigmoid", selection_bias=True)


def _minimax_m3(config: Config) -> Fields:
    config.expect(scoring_func="sigmoid", use_routing_bias=True, n_shared_experts=1)
    return dict(
        _sizes(config, "intermediate_size", "num_local_experts", "num_experts") | _oai_glu(config),
        score="sigmoid",
        selection_bias=True,
        scale=config.number("routed_scaling_factor", 2.0),
        shared=config.integer("shared_intermediate_size"),
    )


def _gpt_oss(config: Config) -> Fields:
    sizes = _sizes(config, "intermediate_size", "num_local_experts", "num_experts")
    return dict(sizes | _oai_glu(config), select="logits", router_bias=True, expert_bias=True)


def _llama4(config: Config) -> Fields:
    fields = _mixtral(config)
    return dict(
        fields, score="sigmoid", select="logits", normalize=False, weight_on="input", shared=fields["intermediate"]
    )


def _qwen(config: Config, normalize: bool | None, shared: bool) -> Fields:
    """`normalize` is the default of `norm_topk_prob`, or None in a family that always normalises."""
    fields = _sizes(config, "moe_intermediate_size", "num_experts", "num_local_experts") | _glu(config)
    if normalize is None:
        config.expect(norm_topk_prob=True)
    else:
        fields["normalize"] = config.flag("norm_topk_prob", normalize)
    if shared:
        width = config.integer("shared_expert_intermediate_size", low=0)
        fields |= dict(shared=width, shared_gate=width > 0)
    return fields


def _deepseek(config: Config, scale: float, shared: int = 1) -> Fields:
    config.expect(mlp_bias=False)
    sizes = _sizes(config, "moe_intermediate_size", "n_routed_experts", "num_local_experts", "num_experts")
    return dict(
        sizes | _glu(config),
        scale=config.number("routed_scaling_factor", scale),
        shared=sizes["intermediate"] * config.integer("n_shared_experts", shared, low=0),
    )


def _deepseek_v2(config: Config) -> Fields:
    # transformers ignores norm_topk_prob here, and the model's own code does not.
    config.expect(scoring_func="softmax", norm_topk_prob=False)
    fields = _deepseek(config, scale=1.0, shared=2) | dict(normalize=False)
    if config.choice("topk_method", ("greedy", "group_limited_greedy"), "greedy") == "greedy":
        return fields
    return fields | _groups(config, None, None, best=1)


def _biased_sigmoid(config: Config, groups: tuple[int, int]) -> Fields:
    """DeepSeek-V3's router."""
    config.expect(scoring_func="sigmoid", topk_method="noaux_tc")
    normalize = config.flag("norm_topk_prob", True)
    return dict(_groups(config, *groups), score="sigmoid", selection_bias=True, normalize=normalize)


def _deepseek_v3(config: Config, scale: float = 2.5, groups: tuple[int, int] = (8, 4)) -> Fields:
    return _deepseek(config, scale) | _biased_sigmoid(config, groups)


def _deepseek_v4(config: Config) -> Fields:
    config.expect(topk_method="noaux_tc", norm_topk_prob=True, n_shared_experts=1)
    g, u = _clamped(config, 10.0)
    return dict(
        _deepseek(config, scale=1.5),
        score=config.choice("scoring_func", ("sqrtsoftplus", "sigmoid"), "sqrtsoftplus"),
        selection_bias=True,
        activation=f"{config.activation(g)} * {u}",
    )


def _mistral4(config: Config) -> Fields:
    config.expect(scoring_func="softmax")
    return dict(_deepseek(config, scale=1.0) | _groups(config, 1, 1), normalize=config.flag("norm_topk_prob", True))


def _nemotron_h(config: Config) -> Fields:
    config.expect(mlp_bias=False, n_shared_experts=1)
    return dict(
        _sizes(config, "moe_intermediate_size", "n_routed_experts", "num_local_experts"),
        **_biased_sigmoid(config, (1, 1)),
        scale=config.number("routed_scaling_factor", 1.0),
        activation=config.activation("u", "mlp_hidden_act", "relu2"),
        shared=config.integer("moe_shared_expert_intermediate_size", low=0),
        latent=config.integer("moe_latent_size") if config.has("moe_latent_size") else 0,
    )


def _kimi_k3(config: Config) -> Fields:
    config.expect(moe_router_activation_func="sigmoid", topk_method="noaux_tc", hidden_act="situ")
    sizes = _sizes(config, "moe_intermediate_size", "num_experts", top_k="num_experts_per_token")
    count, kept = config.integer("num_expert_group", 1), config.integer("topk_group", 1)
    caps = [config.number(key) for key in ("activation_situ_beta", "activation_situ_linear_beta")]
    if min(caps) <= 0:
        raise SpecError(f"activation_situ_beta and activation_situ_linear_beta must be positive, not {caps}")
    return dict(
        sizes,
        score="sigmoid",
        selection_bias=True,
        groups=None if kept == count else (count, kept),
        normalize=config.flag("moe_renormalize", True),
        scale=config.number("routed_scaling_factor", 1.0),
        activation="{0} * tanh(g / {0}) * sigmoid(g) * ({1} * tanh(u / {1}))".format(*caps),
        shared=sizes["intermediate"] * config.integer("num_shared_experts", low=0),
        latent=config.integer("routed_expert_hidden_size"),
        latent_norm=config.flag("latent_moe_use_norm", False),
        latent_epsilon=config.number("rms_norm_eps"),
    )


def _gemma4(config: Config) -> Fields:
    sizes = _sizes(config, "moe_intermediate_size", "num_experts", top_k="top_k_experts")
    return dict(sizes | _glu(config, "hidden_activation", "gelu_pytorch_tanh"), expert_scale=True, router_input=True)


def _ernie(config: Config) -> Fields:
    config.expect(use_bias=False)
    top_k = config.spelling("moe_k", "num_experts_per_tok")
    sizes = _sizes(config, "moe_intermediate_size", "moe_num_experts", "num_experts", top_k=top_k)
    return dict(
        sizes | _glu(config),
        selection_bias=True,
        epsilon=config.number("moe_norm_min", 1e-12),
        epsilon_mode="floor",
        shared=sizes["intermediate"] * config.integer("moe_num_shared_experts", 2, low=0),
    )


def _longcat(config: Config) -> Fields:
    config.expect(zero_expert_type="identity", router_bias=False, norm_topk_prob=False)
    sizes = _sizes(config, "expert_ffn_hidden_size", "n_routed_experts", "num_local_experts", top_k="moe_topk")
    return dict(
        sizes | _glu(config),
        selection_bias=True,
        normalize=False,
        scale=config.number("routed_scaling_factor", 6.0),
        identity_experts=config.integer("zero_expert_num", low=0),
    )


def _lfm2(config: Config) -> Fields:
    return dict(
        _sizes(config, "moe_intermediate_size", "num_experts"),
        score="sigmoid",
        selection_bias=config.flag("use_expert_bias", True),
        normalize=config.flag("norm_topk_prob", True),
        epsilon=1e-6,
        scale=config.number("routed_scaling_factor", 1.0),
    )


def _mimo(config: Config) -> Fields:
    config.expect(n_shared_experts=0)
    scale = config.number("routed_scaling_factor") if config.has("routed_scaling_factor") else 1.0
    sizes = _sizes(config, "moe_intermediate_size", "n_routed_experts", "num_local_experts")
    return dict(sizes | _glu(config) | _biased_sigmoid(config, (1, 1)), scale=scale)


def _step(config: Config) -> Fields:
    config.expect(scoring_func="sigmoid", moe_router_activation="sigmoid", use_moe_router_bias=True)
    config.expect(norm_expert_weight=True, n_shared_experts=1, mlp_bias=False)
    top_k = config.spelling("num_experts_per_tok", "moe_top_k")
    return dict(
        _sizes(config, "moe_intermediate_size", "n_routed_experts", "moe_num_experts", "num_experts", top_k=top_k),
        score="sigmoid",
        selection_bias=True,
        scale=config.number("moe_router_scaling_factor", 1.0),
        shared=config.integer(config.spelling("share_expert_dim", "share_expert_dims")),
    )


def _step_limits(config: Config, layer: int) -> Fields:
    """A few layers clamp, and they cap `g` after its SiLU."""

    def activation(key: str) -> str:
        limit = checks.number(f"an entry of {key}", layout.entries(config, key)[layer] or 0) if config.has(key) else 0
        return f"clamp(silu(g), max={limit}) * clamp(u, {-limit}, {limit})" if limit else "silu(g) * u"

    routed, shared = activation("swiglu_limits"), activation("swiglu_limits_shared")
    return dict(activation=routed, shared_activation=None if shared == routed else shared)


class Family(NamedTuple):
    fields: Callable[[Config], Fields]
    layers: Callable[[Config], list[Kind]] = layout.every
    by_layer: Callable[[Config, int], Fields] | None = None  # the fields that differ from layer to layer


FAMILIES = {
    "deepseek_v2": Family(_deepseek_v2, partial(layout.dense_first, default=0)),
    "deepseek_v3": Family(_deepseek_v3, partial(layout.dense_first, default=3)),
    "deepseek_v32": Family(_deepseek_v3, layout.deepseek_v32),
    "deepseek_v4": Family(_deepseek_v4, layout.deepseek_v4),
    "ernie4_5_moe": Family(_ernie, layout.ernie),
    "gemma4_text": Family(_gemma4, layout.gemma4),
    "glm4_moe": Family(partial(_deepseek_v3, scale=1.0, groups=(1, 1)), partial(layout.dense_first, default=1)),
    "glm_moe_dsa": Family(partial(_deepseek_v3, groups=(1, 1)), layout.deepseek_v32),
    "gpt_oss": Family(_gpt_oss),
    "granitemoe": Family(_granite),
    "jamba": Family(_jamba, layout.jamba),
    "kimi_k2": Family(_deepseek_v3, partial(layout.dense_first, default=3)),
    "kimi_k3_text": Family(_kimi_k3, partial(layout.dense_first, default=0)),
    "lfm2_moe": Family(_lfm2, partial(layout.dense_first, default=2, key="num_dense_layers")),
    "llama4_text": Family(_llama4, layout.llama4),
    "longcat_flash": Family(_longcat, layout.longcat),
    "mimo_v2_flash": Family(_mimo, partial(layout.marked, dense=1)),
    "minimax": Family(_mixtral),
    "minimax_m2": Family(_minimax_m2),
    "minimax_m3_vl_text": Family(_minimax_m3, layout.marked),
    "mistral4": Family(_mistral4, partial(layout.dense_first, default=0)),
    "mixtral": Family(_mixtral),
    "nemotron_h": Family(_nemotron_h, layout.nemotron_h),
    "olmoe": Family(_olmoe),
    "qwen2_moe": Family(partial(_qwen, normalize=False, shared=True), layout.qwen),
    "qwen3_5_moe_text": Family(partial(_qwen, normalize=None, shared=True)),
    "qwen3_moe": Family(partial(_qwen, normalize=False, shared=False), layout.qwen),
    "qwen3_next": Family(partial(_qwen, normalize=True, shared=True), layout.qwen),
    "qwen3_vl_moe_text": Family(partial(_qwen, normalize=None, shared=False), layout.qwen),
    "step3p5": Family(_step, layout.step, _step_limits),
}
# Models that keep their language model under `text_config`, and its type. In any other, that names its own.
WRAPPERS = {
    "gemma4": "gemma4_text",
    "kimi_k25": "deepseek_v3",
    "kimi_k3": "kimi_k3_text",  # it says kimi_linear, whose class in transformers is another layer
    "llama4": "llama4_text",
    "minimax_m3_vl": "minimax_m3_vl_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "step3p7": "step3p5",
}


def read(source: Any, layer: int | None, any_format: bool = False) -> Fields:
    """The fields of one layer of a transformers config, or of a parsed config.json.

    With `any_format`, a quantisation that moec cannot read is left out, rather than refused.
    """
    values = source.to_dict() if hasattr(source, "to_dict") else source
    model_type, config = language_model(values)
    family = FAMILIES[model_type]
    kinds = family.layers(config)
    sparse = [index for index, kind in enumerate(kinds) if kind is not Kind.DENSE]
    if not sparse:
        raise SpecError(f"this {model_type} model is dense: it has no MoE layer")
    if layer is None:
        # The first and last layers are the ones that quantisation often spares.
        ordinary = [index for index in sparse if kinds[index] is Kind.ROUTED] or sparse
        layer = ordinary[len(ordinary) // 2]
    kind = kinds[checks.integer("layer", layer, 0, len(kinds) - 1)]
    if kind is Kind.DENSE:
        raise SpecError(f"layer {layer} is dense; the MoE layers are {checks.show(sparse)}")
    fields = family.fields(config) | (family.by_layer(config, layer) if family.by_layer else {})
    try:
        gated = bool(re.search(r"\bg\b", fields.get("activation", "g")))
        fields |= Quantization(values).fields(layer, bool(fields.get("shared")), gated)
    except SpecError:
        if not any_format:
            raise
    if kind is Kind.HASH:
        fields |= dict(select="hash", selection_bias=False, vocabulary=config.integer("vocab_size", 129280))
    return fields


def language_model(values: Any) -> tuple[str, Config]:
    """The family and the keys of a model's language model, which may be the model itself."""
    if not isinstance(values, Mapping):
        raise SpecError(f"a config must be a JSON object or a transformers config, not {checks.show(values)}")
    outer, text = checks.string("model_type", values.get("model_type") or ""), values.get("text_config")
    model_type = WRAPPERS.get(outer, outer)
    if outer not in FAMILIES and isinstance(text, Mapping):
        # Of the wrappers that are listed, transformers lets only Kimi's text_config name its own type.
        if outer not in WRAPPERS or outer == "kimi_k25":
            model_type = checks.string("model_type", text.get("model_type") or model_type)
        values = text
    elif outer in WRAPPERS and "moe_intermediate_size" not in values:  # some configs are flattened
        raise SpecError(f"this {outer} config lacks text_config")
    if model_type not in FAMILIES:
        raise _unknown(outer, model_type, values)
    return model_type, Config(values)


def _unknown(outer: str, model_type: str, values: Mapping[str, Any]) -> SpecError:
    name = checks.show(model_type) + (f", within {checks.show(outer)}," if outer not in ("", model_type) else "")
    counts = [key for key, it in values.items() if re.search("experts?$", str(key)) and isinstance(it, int) and it > 1]
    write = "describe its layer in a .toml spec or with LayerSpec(...)"
    if not model_type:
        return SpecError(f"the config has no model_type, so its keys have no certain meaning: add it, or {write}")
    if not counts:
        return SpecError(f"model_type {name} is dense: its config counts no experts")
    return SpecError(
        f"model_type {name} has experts ({counts[0]} = {values[counts[0]]}), but moec does not know its family: "
        f"{write}. If transformers can load the model, moec.patch may serve its experts"
    )
