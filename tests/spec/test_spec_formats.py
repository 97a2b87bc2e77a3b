"""Weight formats read from `quantization_config`, and the specs of tensor-parallel shards."""

import pytest

from moec.errors import SpecError
from moec.spec import PRESETS, LayerSpec, presets

PLAIN = ("model", "model", "model")
FP8 = dict(quant_method="fp8", weight_block_size=[128, 128])
INT4 = dict(type="int", num_bits=4, strategy="group", group_size=32, symmetric=True)
CHANNEL = dict(type="float", num_bits=8, strategy="channel")
DYNAMIC = dict(type="float", num_bits=8, strategy="token", dynamic=True)


def formats(spec):
    return spec.weights, spec.shared_weights, spec.activations


def compressed(weights, inputs=None, targets=("Linear",), **keys):
    group = dict(targets=targets, weights=weights, input_activations=inputs)
    return dict(quant_method="compressed-tensors", config_groups={"group_0": group}, **keys)


def read(quantization, layer=5, **options):
    return LayerSpec.from_config(presets.CONFIGS["glm-4.5"] | {"quantization_config": quantization}, layer, **options)


def test_presets_carry_their_published_formats():
    assert {name: found for name in PRESETS if (found := formats(LayerSpec.load(name))) != PLAIN} == {
        "deepseek-v3": ("fp8", "fp8", "fp8"),
        "deepseek-v4-pro": ("mxfp4", "fp8", "fp8"),
        "deepseek-v4-flash": ("mxfp4", "fp8", "fp8"),
        "gpt-oss-20b": ("mxfp4", "model", "model"),
        "gpt-oss-120b": ("mxfp4", "model", "model"),
        "kimi-k2": ("fp8", "fp8", "fp8"),
        "kimi-k2.6": ("int4", "model", "model"),
    }


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        (None, PLAIN),
        (FP8 | dict(weight_block_size=[64, 64]), ("fp8_64", "fp8_64", "fp8")),
        (FP8 | dict(modules_to_not_convert=["gate", "model.layers.5.mlp.gate", "model.layers.50"]), ("fp8",) * 3),
        (FP8 | dict(modules_to_not_convert=["model.layers.5"]), PLAIN),
        (FP8 | dict(ignored_layers=["model.layers.*.mlp.shared_experts"]), ("fp8", "model", "fp8")),
        (FP8 | dict(modules_to_not_convert=["mlp.experts"]), ("model", "fp8", "fp8")),
        (compressed(CHANNEL, DYNAMIC), ("fp8_channel", "fp8_channel", "fp8")),
        (compressed(CHANNEL | dict(strategy="block", block_structure=[128, 128])), ("fp8", "fp8", "model")),
        (compressed(INT4, ignore=["re:.*shared_experts.*", r"re:.*mlp\.(gate|up)_proj.*"]), ("int4", *PLAIN[1:])),
        (compressed(INT4 | dict(type="float"), targets=[r"re:.*\.experts\..*"]), ("mxfp4", *PLAIN[1:])),
        (compressed(INT4 | dict(group_size=128), targets=["re:.*self_attn.*"]), PLAIN),
    ],
)
def test_a_config_gives_the_formats(quantization, expected):
    assert formats(read(quantization)) == expected


def test_a_spared_first_layer_is_not_the_ordinary_one():
    config = FP8 | dict(modules_to_not_convert=["model.layers.3."])
    assert [read(config, layer).weights for layer in (3, 30, None)] == ["model", "fp8", "fp8"]


def test_the_formats_may_be_beside_or_inside_text_config():
    text = presets.CONFIGS["qwen3.5-397b-a17b"]
    for outer, inner in (({"quantization_config": FP8}, {}), ({}, {"quantization_config": FP8})):
        config = {"model_type": "qwen3_5_moe", "text_config": text | inner} | outer
        assert formats(LayerSpec.from_config(config)) == ("fp8",) * 3


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        (dict(quant_method="awq", bits=4), "'awq', which moec lacks"),
        (dict(quant_method="gptq"), "'gptq', which moec lacks"),
        (dict(quant_method="modelopt", quant_algo="NVFP4"), "NVFP4"),
        (compressed(INT4 | dict(type="float", group_size=16, strategy="tensor_group")), "NVFP4"),
        (compressed(INT4 | dict(symmetric=False)), "asymmetric INT4"),
        (compressed(INT4 | dict(group_size=128)), "INT4 in groups of 128"),
        (compressed(INT4 | dict(actorder="group")), "actorder"),
        (compressed(INT4, DYNAMIC), "INT4 with dynamic FP8 activations"),
        (compressed(INT4, transform_config={"config_groups": {}}), "transform_config"),
        (compressed(CHANNEL | dict(type="int")), "INT8 with one scale a channel"),
        (compressed(INT4, ignore=["re:.*down_proj"]), "a mix of int4 and model"),
        (compressed(INT4, ignore=["re:("]), "invalid pattern"),
        (FP8 | dict(fmt="e5m2"), "FP8 e5m2"),
        (FP8 | dict(activation_scheme="static"), "static activation scales"),
        (FP8 | dict(weight_block_size=None), "one scale a tensor"),
        (FP8 | dict(weight_block_size=[1, 32]), r"blocks of \[1, 32\]"),
        (dict(quant_method="moec", version=2), "upgrade moec"),
        ("fp8", "must be a JSON object"),
    ],
)
def test_other_formats_are_refused_by_name_unless_overridden(quantization, message):
    with pytest.raises(SpecError, match=message):
        read(quantization)
    assert read(quantization, weights="model") == LayerSpec.load("glm-4.5")
    assert formats(read(quantization, weights="int4")) == ("int4", "int4", "model")


def test_an_override_keeps_what_it_can_of_the_published_formats():
    assert LayerSpec.load("kimi-k2.6", weights="int4") == LayerSpec.load("kimi-k2.6")
    assert formats(LayerSpec.load("deepseek-v4-pro", weights="fp8")) == ("fp8",) * 3
    assert formats(LayerSpec.load("deepseek-v4-pro", weights="model")) == PLAIN
    with pytest.raises(SpecError, match="unknown weights 'nvfp4'"):
        LayerSpec.load("olmoe", weights="nvfp4")


@pytest.mark.parametrize(
    ("preset", "weights", "count", "expected"),
    [
        ("deepseek-v3", None, 8, (256, "fp8", 256, "fp8")),
        ("deepseek-v3", None, 32, (64, "fp8_64", 64, "fp8_64")),
        ("qwen3-30b", "fp8", 8, (96, "fp8_32", 0, "model")),
        ("qwen1.5-moe", "fp8", 8, (192, "fp8_64", 704, "fp8_64")),
        ("qwen1.5-moe", "fp8_channel", 8, (176, "fp8_channel", 704, "fp8_channel")),
        ("gpt-oss-120b", None, 4, (736, "mxfp4", 0, "model")),
        ("gpt-oss-120b", "model", 4, (720, "model", 0, "model")),
    ],
)
def test_a_shard_starts_at_the_edge_of_a_block(preset, weights, count, expected):
    spec = LayerSpec.load(preset, weights=weights).shard(count)
    assert (spec.intermediate, spec.weights, spec.shared, spec.shared_weights) == expected


def test_impossible_shards_are_refused():
    spec = LayerSpec(64, 32, 4, 2)
    with pytest.raises(SpecError, match="shards must be from 1 to 32"):
        spec.shard(0)
    with pytest.raises(SpecError, match="identity_experts"):
        spec.replace(identity_experts=2).shard(2)
