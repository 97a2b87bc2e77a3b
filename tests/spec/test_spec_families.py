"""Specs read from model configs: published ones, and those that transformers writes."""

import json
from functools import partial

import pytest
import torch
import transformers

import moec
from moec.errors import SpecError
from moec.spec import PRESETS, LayerSpec, families, presets
from tests.support import ROOT
from tests.support import families as blocks

PUBLISHED = ROOT.parent / "shared" / "configs"


def published(name):
    if not (PUBLISHED / f"{name}.json").exists():
        pytest.skip("the published configs are not beside this checkout")
    return PUBLISHED / f"{name}.json"


def outcome(read, source, layer=None):
    """The spec, or None if it is refused."""
    try:
        return read(source, layer)
    except SpecError:
        return None


# hidden, intermediate, experts, top_k, shared, scale
DIMENSIONS = {
    "mixtral-8x7b": (4096, 14336, 8, 2, 0, 1),
    "deepseek-v2": (5120, 1536, 160, 6, 3072, 16),
    "deepseek-v3": (7168, 2048, 256, 8, 2048, 2.5),
    "deepseek-v4-pro": (7168, 3072, 384, 6, 3072, 2.5),
    "deepseek-v4-flash": (4096, 2048, 256, 6, 2048, 1.5),
    "llama-4-maverick": (5120, 8192, 128, 1, 8192, 1),
    "qwen1.5-moe": (2048, 1408, 60, 4, 5632, 1),
    "qwen3-30b-a3b": (2048, 768, 128, 8, 0, 1),
    "qwen3-235b-a22b": (4096, 1536, 128, 8, 0, 1),
    "qwen3.5-397b-a17b": (4096, 1024, 512, 10, 1024, 1),
    "gpt-oss-20b": (2880, 2880, 32, 4, 0, 1),
    "gpt-oss-120b": (2880, 2880, 128, 4, 0, 1),
    "kimi-k2": (7168, 2048, 384, 8, 2048, 2.827),
    "kimi-k2.6": (7168, 2048, 384, 8, 2048, 2.827),
    "kimi-k3": (7168, 3072, 896, 16, 6144, 1.0),
    "nemotron-3-super": (4096, 2688, 512, 22, 5376, 5.0),
    "glm-4.5": (5120, 1536, 160, 8, 1536, 2.5),
    "glm-5.2": (6144, 2048, 256, 8, 2048, 2.5),
    "minimax-m3": (6144, 3072, 128, 4, 3072, 2),
    "olmoe": (2048, 1024, 64, 8, 0, 1),
    "granite-3.1-1b": (1024, 512, 32, 8, 0, 1),
}


@pytest.mark.parametrize("name", PRESETS)
def test_preset_dimensions(name):
    spec = LayerSpec.load(name)
    assert (spec.hidden, spec.intermediate, spec.experts, spec.top_k, spec.shared, spec.scale) == DIMENSIONS[name]


@pytest.mark.parametrize(
    ("file", "preset"),
    [
        ("Mixtral-8x7B-v0.1", "mixtral-8x7b"),
        ("DeepSeek-V2", "deepseek-v2"),
        ("DeepSeek-V3", "deepseek-v3"),
        ("DeepSeek-V3.2", "deepseek-v3"),
        ("DeepSeek-V4-Pro", "deepseek-v4-pro"),
        ("DeepSeek-V4-Flash", "deepseek-v4-flash"),
        ("Llama-4-Maverick-17B-128E-Instruct", "llama-4-maverick"),
        ("Qwen1.5-MoE-A2.7B", "qwen1.5-moe"),
        ("Qwen3-30B-A3B", "qwen3-30b-a3b"),
        ("Qwen3-235B-A22B", "qwen3-235b-a22b"),
        ("Qwen3.5-397B-A17B", "qwen3.5-397b-a17b"),
        ("gpt-oss-20b", "gpt-oss-20b"),
        ("gpt-oss-120b", "gpt-oss-120b"),
        ("Kimi-K2-Instruct", "kimi-k2"),
        ("Kimi-K2.6", "kimi-k2.6"),
        ("GLM-5.2", "glm-5.2"),
        ("MiniMax-M3", "minimax-m3"),
        ("OLMoE-1B-7B-0924", "olmoe"),
    ],
)
def test_a_preset_is_its_published_config_at_every_layer(file, preset):
    path = published(file)
    assert LayerSpec.load(path) == LayerSpec.load(preset)
    for layer in range(100):
        assert outcome(LayerSpec.load, path, layer) == outcome(LayerSpec.load, preset, layer), layer


def test_a_quantised_config_is_its_preset_in_another_format():
    assert LayerSpec.load(published("Qwen3-30B-A3B-FP8")) == LayerSpec.load("qwen3-30b").quantized("fp8", "fp8")
    assert LayerSpec.load(published("Kimi-K2.6-NVFP4")) == LayerSpec.load("kimi-k2.6").replace(weights="nvfp4")


def test_the_latent_presets_are_their_published_configs():
    load = partial(LayerSpec.load, weights="model")
    for file, preset in (("Kimi-K3", "kimi-k3"), ("folders/Nemotron-3-Super-120B-A12B-FP8/config", "nemotron-3-super")):
        for layer in (None, *range(94)):
            assert outcome(load, published(file), layer) == outcome(load, preset, layer)
    assert LayerSpec.load(published("Kimi-K3")) == LayerSpec.load("kimi-k3")


def test_published_configs_without_a_preset():
    nemotron = LayerSpec.load(published("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"), layer=1)
    assert (nemotron.activation, nemotron.shared, nemotron.groups) == ("square(relu(u))", 3712, None)
    gemma = LayerSpec.load(published("gemma-4-26B-A4B"))
    assert gemma == LayerSpec(2816, 704, 128, 8, activation="gelu_tanh(g) * u", expert_scale=True, router_input=True)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("Qwen3-8B", "'qwen3' is dense"),
        ("switch-c-2048", "'switch_transformers'"),
        ("LongCat-Flash-Lite", "no model_type"),
    ],
)
def test_published_configs_that_are_refused(file, message):
    with pytest.raises(SpecError, match=message):
        LayerSpec.load(published(file))


def test_misleading_keys_are_not_taken_at_their_word():
    gpt_oss = LayerSpec.from_config(presets.CONFIGS["gpt-oss-20b"] | {"hidden_act": "silu"})
    assert "sigmoid(1.702 * " in gpt_oss.activation
    kimi = {"model_type": "kimi_k25", "text_config": presets.CONFIGS["kimi-k2"] | {"top_k": 50}}
    assert LayerSpec.from_config(kimi).top_k == 8


def test_a_known_language_model_is_found_in_any_wrapper():
    config = {"model_type": "mistral3", "text_config": presets.CONFIGS["mixtral-8x7b"]}
    assert LayerSpec.from_config(config) == LayerSpec.load("mixtral-8x7b")


def test_layer_kinds():
    hashed, ordinary = (LayerSpec.load("deepseek-v4-pro", layer) for layer in (2, 3))
    assert ordinary == LayerSpec.load("deepseek-v4-pro")
    assert hashed == ordinary.replace(select="hash", selection_bias=False) != ordinary


@pytest.mark.parametrize(
    ("preset", "layer", "message"),
    [
        ("deepseek-v3", 2, r"layer 2 is dense; the MoE layers are \[3, 4, "),
        ("llama-4-maverick", 4, r"layer 4 is dense; the MoE layers are \[1, 3, "),
        ("deepseek-v3", 61, "layer must be from 0 to 60"),
        ("deepseek-v3", -1, "layer must be from 0 to 60"),
        ("olmoe", True, "layer must be an integer"),
    ],
)
def test_dense_and_absent_layers_are_refused(preset, layer, message):
    with pytest.raises(SpecError, match=message):
        LayerSpec.load(preset, layer)


@pytest.mark.parametrize(
    ("name", "changes", "sparse"),
    [
        ("qwen3_moe", dict(decoder_sparse_step=2, mlp_only_layers=[1]), [3]),
        ("llama4", dict(moe_layers=[0, 2]), [0, 2]),
        ("deepseek_v32", dict(mlp_layer_types=["sparse", "dense", "dense", "sparse"]), [0, 3]),
        ("minimax_m3_vl", dict(mlp_layer_types=None, moe_layer_freq=[0, 1, 1, 0]), [1, 2]),
        ("nemotron_h", dict(layers_block_type=None, hybrid_override_pattern="ME*E"), [1, 3]),
        ("ernie4_5_moe", dict(moe_layer_end_index=2), [1, 2]),
        ("jamba", dict(expert_layer_period=3, expert_layer_offset=0), [0, 3]),
        ("lfm2_moe", dict(num_dense_layers=1), [1, 2, 3]),
    ],
)
def test_which_layers_are_sparse(name, changes, sparse):
    config = blocks.build(name).config.to_dict() | changes
    assert [layer for layer in range(6) if outcome(LayerSpec.from_config, config, layer)] == sparse


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mixtral", dict(model_type="mystery_moe"), "'mystery_moe' has experts .* does not know its family"),
        ("mixtral", dict(model_type=None), "no model_type.*add it"),
        ("mixtral", dict(model_type=["mixtral"]), "model_type must be a string"),
        ("mixtral", dict(model_type="llama4"), "lacks text_config"),
        ("mixtral", dict(hidden_act="situ"), "unknown hidden_act 'situ'"),
        ("mixtral", dict(hidden_size="64"), "hidden_size must be an integer"),
        ("mixtral", dict(num_experts=4), "num_local_experts and num_experts mean the same"),
        ("mixtral", dict(num_hidden_layers=10**12), "num_hidden_layers must be from"),
        ("olmoe", dict(norm_topk_prob="false"), "norm_topk_prob must be true or false"),
        ("deepseek_v2", dict(norm_topk_prob=True), "norm_topk_prob = True"),
        ("deepseek_v2", dict(topk_method="noaux_tc"), "unknown topk_method"),
        ("deepseek_v3", dict(scoring_func="softmax"), "scoring_func = 'softmax'"),
        ("deepseek_v3", dict(moe_layer_freq=2), "moe_layer_freq = 2"),
        ("deepseek_v3", dict(first_k_dense_replace=4), "model is dense"),
        ("deepseek_v4", dict(swiglu_limit=0), "swiglu_limit must be positive"),
        ("deepseek_v4", dict(mlp_layer_types=["moe"]), "1 entries for 4 layers"),
        ("gpt_oss", dict(swiglu_alpha="1 + g"), "swiglu_alpha must be a number"),
        ("nemotron_h", dict(mlp_bias=True), "mlp_bias = True"),
        ("gemma4", dict(enable_moe_block=False), "model is dense"),
        ("longcat_flash", dict(zero_expert_type="zero"), "zero_expert_type = 'zero'"),
    ],
)
def test_unknown_semantics_are_refused(name, changes, message):
    with pytest.raises(SpecError, match=message):
        LayerSpec.from_config(blocks.build(name).config.to_dict() | changes)


@pytest.mark.parametrize("typed", [str.upper, lambda key: key[:-1], lambda key: key + "s"])
def test_a_misspelt_key_is_named(typed):
    def misspelt(key):
        return {typed(name) if name == key else name: value for name, value in presets.CONFIGS["qwen3-30b-a3b"].items()}

    with pytest.warns(
        UserWarning, match=f"lacks norm_topk_prob, so it takes its default; is '{typed('norm_topk_prob')}'"
    ):
        LayerSpec.from_config(misspelt("norm_topk_prob"))
    with pytest.raises(SpecError, match=f"lacks hidden_size; is '{typed('hidden_size')}' a misspelling"):
        LayerSpec.from_config(misspelt("hidden_size"))


@pytest.mark.parametrize("model_type", sorted(set(families.FAMILIES) - {"kimi_k2", "kimi_k3_text"}))
def test_an_absent_key_takes_transformers_default_or_is_refused(model_type):
    # These two have no usable default for some sizes.
    needed = {
        "deepseek_v2": dict(num_experts_per_tok=2),
        "gemma4_text": dict(enable_moe_block=True, num_experts=8, top_k_experts=2, moe_intermediate_size=8),
    }
    config = transformers.AutoConfig.for_model(model_type, **needed.get(model_type, {})).to_dict()
    assert LayerSpec.from_config(config)
    for layer in (None, 0, 1, 2, 3):
        expected = outcome(LayerSpec.from_config, config, layer)
        for key in config:
            try:
                spec = LayerSpec.from_config({k: v for k, v in config.items() if k != key}, layer)
            except SpecError as error:
                assert expected is None or " is dense;" not in str(error), key
            else:
                assert spec == expected, key


@pytest.mark.parametrize("wrapper", sorted(set(families.WRAPPERS) - {"gemma4", "kimi_k3"}))
def test_a_multimodal_config_gives_its_language_model(wrapper):
    config = transformers.AutoConfig.for_model(wrapper)
    assert LayerSpec.from_config(config) == LayerSpec.from_config(config.text_config)


@pytest.mark.parametrize("name", blocks.FAMILIES)
def test_the_toy_blocks_run_and_their_saved_configs_load(name):
    case = blocks.build(name)
    saved = json.loads(case.config.to_json_string())
    assert LayerSpec.from_config(saved, 0 if case.spec.select == "hash" else None) == case.spec
    assert case.weights["router"].shape == (case.spec.choices, case.spec.hidden)
    y = case.run(torch.ones(5, case.spec.hidden), torch.arange(5))
    assert y.shape == (5, case.spec.hidden) and y.isfinite().all() and y.any()


def test_a_hash_table_has_a_row_for_each_token_of_the_model(tmp_path):
    config = blocks.build("deepseek_v4_hash").config.to_dict() | dict(vocab_size=151936)
    LayerSpec.from_config(config, 0).save(tmp_path / "layer.toml")
    spec = LayerSpec.load(tmp_path / "layer.toml")
    layer = moec.MoE(spec)
    assert len(layer.hash_table) == 151936
    stored = moec.MoE(spec, vocabulary=9).state_dict()
    layer.load_state_dict(stored)
    assert torch.equal(layer.hash_table, stored["hash_table"])
