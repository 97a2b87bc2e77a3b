"""Reading one of vLLM's `RoutedExperts` as a spec. `SpecError` says why a layer has to stay with vLLM."""

from __future__ import annotations

from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, RoutingMethodType, get_routing_method_type
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from moec.errors import SpecError
from moec.integrations.vllm import calls
from moec.integrations.vllm.weights import Loaded
from moec.ir.formats import FORMATS
from moec.spec import LayerSpec

# By the value of vLLM's `MoEActivation`, spelt as moec's presets spell them, so that bundles match.
_ACTIVATIONS = {
    "silu": "silu(g) * u",
    "gelu": "gelu(g) * u",
    "gelu_tanh": "gelu_tanh(g) * u",
    "swigluoai": calls.INTERLEAVED,
    "silu_no_mul": "silu(u)",
    "gelu_no_mul": "gelu(u)",
    "gelu_tanh_no_mul": "gelu_tanh(u)",
    "relu2_no_mul": "square(relu(u))",
}


def check_features(layer: Any) -> None:
    """Refuse what needs vLLM's own kernels, whatever the weights."""
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    steps = ("_get_quant_method", "forward_modular", "forward_monolithic")
    special = any(getattr(type(layer), step) is not getattr(RoutedExperts, step) for step in steps)
    obstacles = {
        f"--moe-backend names {moe.moe_backend}": moe.moe_backend != "auto",
        "they take LoRA adapters": moe.is_lora_enabled,
        "the load balancer moves their experts": parallel.enable_eplb,
        "they use all-to-all kernels": parallel.use_all2all_kernels,
        "some of their experts are substituted": moe.require_partial_expert_execution,
        "the model runs its experts in a way of its own": special or type(moe) is not FusedMoEConfig,
        "they were trained for quantised activations": moe.qat_activation_key is not None,
    }
    if reason := next((reason for reason, holds in obstacles.items() if holds), None):
        raise SpecError(reason)


def experts(layer: Any, loaded: Loaded) -> LayerSpec:
    """The layer behind the default router. It has this rank's width, and every rank's experts."""
    moe = layer.moe_config
    spec = LayerSpec(
        moe.hidden_dim,
        moe.intermediate_size_per_partition + -moe.intermediate_size_per_partition % loaded.width_multiple,
        moe.num_experts,
        moe.experts_per_token,
        activation=_activation(moe),
        expert_bias=moe.has_bias,
        weight_on="input" if layer.apply_router_weight_on_input else "output",
    )
    if spec.activation == calls.INTERLEAVED and loaded.format in FORMATS and FORMATS[loaded.format].block[0] != 1:
        raise SpecError("their blocks of scales hold both gate and up rows")
    return spec.quantized(loaded.format, loaded.activations)


def with_router(layer: Any, spec: LayerSpec) -> LayerSpec | None:
    """The layer from its logits on, or None where vLLM has to choose the experts."""
    moe, bias = layer.moe_config, layer.e_score_correction_bias
    rule = layer.scoring_func, spec.top_k, layer.renormalize, layer.num_expert_group, bias is not None
    # A model may bring a router of its own, which these fields then do not describe.
    described = moe.routing_method == get_routing_method_type(*rule) != RoutingMethodType.Unspecified
    if (
        not described
        or layer.scoring_func not in ("softmax", "sigmoid")
        or layer.custom_routing_function is not None
        or moe.require_decomposed_backend
        or moe.has_hash_routing
        or (bias is not None and bias.numel() != spec.experts)  # the router has experts that compute nothing
        or (bias is None and layer.routed_scaling_factor != 1)  # only some of vLLM's routers then apply it
        or get_current_vllm_config().aux_output_config.enable_return_routed_experts
    ):
        return None
    groups = (layer.num_expert_group, layer.topk_group) if layer.use_grouped_topk else None
    whole = calls.routed(spec, layer.scoring_func, bias is not None, groups, bool(layer.renormalize))
    return whole.replace(scale=layer.routed_scaling_factor)


def _activation(moe: Any) -> str:
    name, limit = moe.activation.value, moe.swiglu_limit
    alpha, beta = moe.swiglu_alpha, moe.swiglu_beta
    if name == "swigluoai" and (limit or 7, alpha or 1.702, 1 if beta is None else beta) == (7, 1.702, 1):
        return calls.INTERLEAVED
    if limit is None and name in _ACTIVATIONS and name != "swigluoai":
        return _ACTIVATIONS[name]
    if name == "swiglustep":
        return f"min(silu(g), {limit or 7.0}) * clamp(u, {-(limit or 7.0)}, {limit or 7.0})"
    if name == "situ" and limit is None:
        g_cap, u_cap = moe.activation_situ_beta, moe.activation_situ_linear_beta
        return f"{g_cap} * tanh(g / {g_cap}) * sigmoid(g) * " + (f"({u_cap} * tanh(u / {u_cap}))" if u_cap else "u")
    if limit is not None and name in ("silu", "swigluoai_uninterleave"):
        g, u = f"clamp(g, max={float(limit)})", f"clamp(u, {-float(limit)}, {float(limit)})"
        if name == "silu":
            return f"silu({g}) * {u}"
        # Spelt otherwise than `INTERLEAVED`, since its rows are not.
        return f"({u} + {beta or 0.0}) * {g} * sigmoid({1.0 if alpha is None else alpha} * {g})"
    raise SpecError(f"moec's plugin has no activation {name}" + f" with a limit of {limit}" * (limit is not None))
