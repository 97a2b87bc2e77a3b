"""transformers' own MoE block for each model family, at toy size, beside the spec and weights that moec needs.

case = build("deepseek_v3")
y = op(x, **case.weights, **case.inputs(x, token_ids))    # should match case.run(x, token_ids)
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import torch
import transformers
from torch import Tensor, nn

from moec.integrations.transformers.weights import Weights
from moec.spec import LayerSpec

HIDDEN, WIDTH, SHARED, VOCAB, LAYERS = 64, 48, 80, 50, 4

_PLAIN = dict(intermediate_size=WIDTH, num_local_experts=8, num_experts_per_tok=2)
_QWEN = dict(moe_intermediate_size=WIDTH, num_experts=12, num_experts_per_tok=3)
_QWEN_SHARED = dict(_QWEN, shared_expert_intermediate_size=SHARED)
_DEEPSEEK = dict(moe_intermediate_size=WIDTH, n_routed_experts=16, num_experts_per_tok=4, routed_scaling_factor=2.5)
_GROUPED = dict(_DEEPSEEK, n_group=4, topk_group=2)
_V4 = dict(_DEEPSEEK, num_hash_layers=1)

# Name: the block's class, and the config's keys. A name is a model_type, unless _MODEL_TYPES gives another.
_BLOCKS = {
    "mixtral": ("MixtralSparseMoeBlock", _PLAIN),
    "deepseek_v2": ("DeepseekV2Moe", dict(_GROUPED, topk_method="group_limited_greedy", routed_scaling_factor=16.0)),
    "deepseek_v3": ("DeepseekV3MoE", _GROUPED),
    "deepseek_v32": ("DeepseekV32MoE", dict(_GROUPED, norm_topk_prob=False)),
    "deepseek_v4": ("DeepseekV4SparseMoeBlock", _V4),
    "deepseek_v4_hash": ("DeepseekV4SparseMoeBlock", _V4),
    "kimi_k2": ("DeepseekV3MoE", dict(_DEEPSEEK, n_group=1, topk_group=1, routed_scaling_factor=2.827)),
    "glm4_moe": ("Glm4MoeMoE", _DEEPSEEK),
    "glm_moe_dsa": ("GlmMoeDsaMoE", _DEEPSEEK),
    "llama4": ("Llama4TextMoe", dict(_PLAIN, num_experts_per_tok=1)),
    "qwen2_moe": ("Qwen2MoeSparseMoeBlock", _QWEN_SHARED),
    "qwen3_moe": ("Qwen3MoeSparseMoeBlock", dict(_QWEN, norm_topk_prob=True)),
    "qwen3_next": ("Qwen3NextSparseMoeBlock", _QWEN_SHARED),
    "qwen3_5_moe": ("Qwen3_5MoeSparseMoeBlock", _QWEN_SHARED),
    "qwen3_vl_moe": ("Qwen3VLMoeTextSparseMoeBlock", _QWEN),
    "gpt_oss": ("GptOssMLP", dict(_PLAIN, num_experts_per_tok=4)),
    "minimax": ("MiniMaxSparseMoeBlock", _PLAIN),
    "minimax_m2": ("MiniMaxM2SparseMoeBlock", _PLAIN),
    "minimax_m3_vl": ("MiniMaxM3VLSparseMoeBlock", dict(_PLAIN, shared_intermediate_size=SHARED)),
    "olmoe": ("OlmoeSparseMoeBlock", dict(intermediate_size=WIDTH, num_experts=16, num_experts_per_tok=4)),
    "granitemoe": ("GraniteMoeMoE", dict(_PLAIN, num_experts_per_tok=4)),
    "nemotron_h": ("NemotronHMoE", dict(_GROUPED, moe_shared_expert_intermediate_size=SHARED)),
    "nemotron_h_latent": (
        "NemotronHMoE",
        dict(_GROUPED, moe_shared_expert_intermediate_size=SHARED, moe_latent_size=32),
    ),
    "gemma4": (None, dict(enable_moe_block=True, moe_intermediate_size=WIDTH, num_experts=12, top_k_experts=3)),
    # The floor is high enough to hold for some tokens.
    "ernie4_5_moe": (
        "Ernie4_5_MoeSparseMoeBlock",
        dict(moe_intermediate_size=WIDTH, moe_num_experts=12, moe_k=3, moe_norm_min=0.6),
    ),
    "longcat_flash": (
        "LongcatFlashMoE",
        dict(expert_ffn_hidden_size=WIDTH, n_routed_experts=8, zero_expert_num=4, moe_topk=3),
    ),
    "mistral4": ("Mistral4MoE", _GROUPED),
    "jamba": ("JambaSparseMoeBlock", dict(intermediate_size=WIDTH, num_experts=8, num_experts_per_tok=2)),
    "lfm2_moe": ("Lfm2MoeSparseMoeBlock", dict(_QWEN, routed_scaling_factor=1.5)),
}
_MODEL_TYPES = {
    "deepseek_v4_hash": "deepseek_v4",
    "kimi_k2": "deepseek_v3",
    "nemotron_h_latent": "nemotron_h",
    **{name: f"{name}_text" for name in ("llama4", "qwen3_5_moe", "qwen3_vl_moe", "minimax_m3_vl", "gemma4")},
}
FAMILIES = tuple(_BLOCKS)


@dataclass(frozen=True)
class Case:
    spec: LayerSpec
    weights: dict[str, Tensor]  # keywords for moec's op: views of the block's own tensors
    run: Callable[[Tensor, Tensor | None], Tensor]  # the block, on x [..., H] and token ids [...] below VOCAB
    inputs: Callable[[Tensor, Tensor | None], dict[str, Tensor]]  # the op's keywords that follow the tokens
    config: transformers.PreTrainedConfig


class _Gemma4Block(nn.Module):
    """Gemma 4 keeps its router and experts in the decoder layer. This joins them as that layer does."""

    def __init__(self, modeling, config):
        super().__init__()
        self.router = modeling.Gemma4TextRouter(config)
        self.experts = modeling.Gemma4TextExperts(config)

    def router_input(self, x):
        return self.router.norm(x) * self.router.scale * x.shape[-1] ** -0.5

    def forward(self, x):
        _, gates, ids = self.router(x[0])
        return self.experts(x[0], ids, gates)


def build(name: str) -> Case:
    """A family's block in fp32, with weights scaled for an input of unit variance."""
    block_class, keys = _BLOCKS[name]
    config = transformers.AutoConfig.for_model(
        _MODEL_TYPES.get(name, name), hidden_size=HIDDEN, num_hidden_layers=LAYERS, **keys
    )
    config.vocab_size = VOCAB
    config._experts_implementation = "eager"
    modeling = importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    layer = {"deepseek_v4_hash": 0, "deepseek_v4": 1}.get(name)
    if block_class is None:
        block = _Gemma4Block(modeling, config)
    else:
        block = getattr(modeling, block_class)(config, *([] if layer is None else [layer]))
    block.eval().requires_grad_(False)

    spec = LayerSpec.from_config(config, layer)
    weights = _weights(block)
    generator = torch.Generator().manual_seed(FAMILIES.index(name))
    for keyword, tensor in weights.items():
        tensor.copy_(_random(keyword, tensor.shape, spec, generator))
    if spec.router_input:
        block.router.scale.uniform_(0.5, 1.5, generator=generator).mul_(HIDDEN**0.5)

    def run(x, token_ids=None):
        batch = x.reshape(1, -1, HIDDEN)
        y = block(batch, token_ids.reshape(1, -1)) if spec.select == "hash" else block(batch)
        return (y[0] if isinstance(y, tuple) else y).reshape(x.shape)

    def inputs(x, token_ids=None):
        if spec.router_input:
            return {"router_input": block.router_input(x)}
        return {"token_ids": token_ids} if spec.select == "hash" else {}

    return Case(spec, weights, run, inputs, config)


def _weights(block):
    # Gemma 4's router scale is part of the router's input.
    with mock.patch.dict(getattr(block, "router", block)._parameters) as own:
        own.pop("scale", None)
        weights = Weights.of(block, block.experts).read(block)
    return {
        key: tensor.detach().flatten() if key == "selection_bias" else tensor.detach()
        for key, tensor in weights.items()
    }


def _random(keyword, shape, spec, generator):
    if keyword == "hash_table":
        return torch.rand(VOCAB, spec.choices, generator=generator).argsort()[:, : spec.top_k]
    noise = torch.randn(shape, generator=generator)
    if keyword == "expert_scale":
        return 1 + 0.3 * noise
    if keyword == "selection_bias":
        return noise * (0.05 if spec.score == "softmax" else 0.2)
    if keyword.endswith("bias"):
        return noise
    # Pre-activations with a deviation of 6 often pass the clamps at 7 and 10.
    gain = 1.5 if keyword in ("router", "shared_gate") else 0.1 if keyword.endswith("down") else 6.0
    gain = 1.0 if keyword.startswith("latent") else gain
    return noise * gain / shape[-1] ** 0.5
