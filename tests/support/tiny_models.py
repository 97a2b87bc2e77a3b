"""Whole transformers models at toy size, with random weights. They share their sizes, and so their kernels."""

import importlib
import inspect
from collections import Counter
from functools import cache
from pathlib import Path

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, CONFIG_MAPPING_NAMES, model_type_to_module_name

HIDDEN, WIDTH, EXPERTS, TOP_K, VOCAB, LAYERS = 64, 32, 8, 2, 96, 4

# A config gets those of these keys that it has.
_SIZES = {
    HIDDEN: "hidden_size moe_hidden_size ple_embed_dim",
    WIDTH: """intermediate_size moe_intermediate_size expert_ffn_hidden_size ffn_hidden_size dense_intermediate_size
        shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size share_expert_dim
        shared_experts_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size q_lora_rank
        kv_lora_rank o_lora_rank hc_lowrank linear_head_dim linear_key_head_dim linear_value_head_dim""",
    EXPERTS: """num_experts num_local_experts n_routed_experts moe_num_experts hidden_size_per_layer_input
        mamba_d_state mamba_chunk_size ssm_state_size chunk_size index_topk""",
    TOP_K: """num_experts_per_tok num_experts_per_token top_k_experts moe_k moe_topk moe_top_k n_group
        num_expert_group index_n_heads linear_num_heads linear_num_key_heads linear_num_value_heads o_groups""",
    VOCAB: "vocab_size vocab_size_per_layer_input unpadded_vocab_size ngram_vocab_size_base",
    LAYERS: """num_hidden_layers num_attention_heads num_key_value_heads swa_num_attention_heads swa_num_key_value_heads
        num_sliding_attention_heads mamba_n_heads mamba_num_heads zero_expert_num""",
    1: "topk_group first_k_dense_replace num_dense_layers",
    None: "pad_token_id",
}
# What else a model type needs, to be valid at these sizes and to have experts.
_SPARSE = ["dense", "sparse"] * (LAYERS // 2)
_KEYS = {
    "deepseek_ocr2_text": dict(mlp_layer_types=_SPARSE),
    "dots1": dict(n_shared_experts=1),
    "dots3_note_text": dict(layer_types=["full_attention"] * LAYERS),
    "dots3_note_vision_encoder": dict(mlp_layer_types=_SPARSE, adapter_in_dim=HIDDEN, adapter_out_dim=HIDDEN),
    "ernie4_5_vl_moe_text": dict(
        moe_intermediate_size=[WIDTH, WIDTH], rope_parameters=dict(rope_type="default", mrope_section=[3, 3, 2])
    ),
    "gemma4_text": dict(enable_moe_block=True),
    "glm4v_moe_text": dict(head_dim=128),
    "glm5_next_text": dict(index_topk=16),
    "hunyuan_v1_moe": dict(head_dim=16),
    "kolibri1_1": dict(index_num_heads=1),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"] * (LAYERS // 2)),
    "llama4_text": dict(num_experts_per_tok=1, intermediate_size_mlp=WIDTH, head_dim=16),
    "longcat_flash": dict(num_layers=LAYERS // 2),
    "mimo_v2_flash": dict(num_key_value_heads=2),
    "nemotron_h": dict(n_groups=2),
    "qwen3_omni_moe_talker_text": dict(shared_expert_intermediate_size=WIDTH),
    "qwen4_exp_text": dict(
        indexer_n_heads=2, indexer_kv_heads=1, indexer_head_dim=256, indexer_budget=8, indexer_compress_ratio=2
    ),
    "step3p5": dict(
        pad_token_id=0,
        sliding_window=8,
        swiglu_limits=[0.0, 0.0, 0.0, 7.0],
        swiglu_limits_shared=[0.0, 0.0, 3.0, 3.0],
        mlp_layer_types=["dense"] + ["sparse"] * 3,
    ),
    "zaya": dict(num_experts_per_tok=1),
}


@cache
def interface_types() -> tuple[str, ...]:
    """Every model type whose experts are on transformers' interface."""
    files = (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    packages = {file.parent.name for file in files if "@use_experts_implementation" in file.read_text()}
    types = [name for name in CONFIG_MAPPING_NAMES if model_type_to_module_name(name) in packages]
    found = sorted(name for name in types if any("experts" in key for key in _fields(name)))
    assert {model_type_to_module_name(name) for name in found} == packages
    return tuple(found)


def _fields(model_type):
    return inspect.signature(CONFIG_MAPPING[model_type]).parameters


def config(model_type, **keys):
    sizes = {key: size for size, names in _SIZES.items() for key in names.split() if key in _fields(model_type)}
    return CONFIG_MAPPING[model_type](**sizes | _KEYS.get(model_type, {}) | keys)


def model_class(config):
    modeling = importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    classes = {name: it for name, it in vars(modeling).items() if getattr(it, "config_class", None) is type(config)}
    for ending in ("ForCausalLM", "TextModel", "Model"):
        for name, found in classes.items():
            if name.endswith(ending) and "PreTrained" not in name:
                return found
    raise LookupError(f"no model class for {config.model_type}")


def build(model_type, **keys):
    """In fp32 and eval mode, with transformers' eager experts. Pre-activations often pass the usual clamps."""
    torch.manual_seed(0)
    small = config(model_type, **keys)
    model = model_class(small)._from_config(small, experts_implementation="eager", dtype=torch.float32).eval()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), EXPERTS).argsort()[:, :TOP_K])
        elif name.endswith(("e_score_correction_bias", "expert_bias", "_proj_bias", "router.bias")):
            tensor.data.normal_(0, 0.1)
        elif name.endswith(("gate.weight", "router.weight", "router.classifier.weight", "router.proj.weight")):
            tensor.data.normal_(0, HIDDEN**-0.5)
        elif "expert" in name and tensor.dim() > 1:
            tensor.data.normal_(0, 0.002 if "down" in name else 6 * HIDDEN**-0.5)
    return model


def tokens(batch=2, length=7):
    return torch.randint(3, VOCAB, (batch, length), generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def run(model, ids=None):
    """The logits, or the last hidden state of a model with no head."""
    ids = tokens() if ids is None else ids
    noise = torch.randn(16, 3 * 14 * 14, generator=torch.Generator().manual_seed(2)).to(model.dtype)
    if model.config.model_type == "dots3_note_vision_encoder":
        return model(pixel_values=noise, grid_thw=torch.tensor([[1, 4, 4]]))[0]
    if model.config.model_type == "qwen3_omni_moe_talker_text":  # it has no embedding for text
        return model(inputs_embeds=noise[None, :, :HIDDEN], use_cache=False)[0]
    return model(input_ids=ids.to(model.device), use_cache=False)[0]


def distance(out, expected):
    return float((out.double() - expected.double()).norm() / expected.double().norm())


class Entries(TorchDispatchMode):
    """Counts the calls of moec's op, by entry point."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "moec" and isinstance(args[1], str):
            self.counts[args[1].split()[0]] += 1
        return func(*args, **kwargs or {})


def run_counting(model):
    with Entries() as entries:
        return run(model), dict(entries.counts)
