"""Weight formats read from `quantization_config`, and the specs of tensor-parallel shards."""

import json

import pytest

from moec.errors import SpecError
from moec.spec import PRESETS, LayerSpec, presets
from tests.support import ROOT

PLAIN = ("model", "model", "model")
FP8 = dict(quant_method="fp8", weight_block_size=[128, 128])
INT4 = dict(type="int", num_bits=4, strategy="group", group_size=32, symmetric=True)
CHANNEL = dict(type="float", num_bits=8, strategy="channel")
DYNAMIC = dict(type="float", num_bits=8, strategy="token", dynamic=True)
NVFP4 = dict(type="float", num_bits=4, strategy="tensor_group", group_size=16)
GPTQ = dict(quant_method="gptq", bits=4, group_size=128, sym=True, desc_act=False, damp_percent=0.01)
AWQ = dict(quant_method="awq", bits=4, group_size=64, zero_point=True, version="gemm")
MODELOPT = dict(quant_method="modelopt", quant_algo="NVFP4")
BLOCK = "model.layers.5.mlp"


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
        "kimi-k3": ("mxfp4", "model", "model"),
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
        (compressed(INT4 | dict(group_size=48), targets=["re:.*self_attn.*"]), PLAIN),
        (FP8 | dict(fmt="float8_e4m3fn"), ("fp8",) * 3),
        (FP8 | dict(moe_quant_algo="NVFP4", expert_dtype="fp4"), ("nvfp4", "fp8", "fp8")),
        (FP8 | dict(expert_dtype="fp4"), ("mxfp4", "fp8", "fp8")),
        (FP8 | dict(weight_block_size=None, activation_scheme="static"), ("fp8_tensor", "fp8_tensor", "fp8")),
        (
            compressed(CHANNEL | dict(strategy="tensor"), CHANNEL | dict(strategy="tensor")),
            ("fp8_tensor",) * 2 + ("fp8",),
        ),
        (compressed(INT4 | dict(symmetric=False, group_size=64)), ("int4_64_zp", "int4_64_zp", "model")),
        (compressed(NVFP4, NVFP4 | dict(dynamic="local")), ("nvfp4", "nvfp4", "model")),
        # Each library has its own rule for what an entry of a list covers.
        (compressed(INT4, ignore=[f"{BLOCK}.experts.0", BLOCK, "shared_experts", "*"]), ("int4", "int4", "model")),
        (compressed(INT4, ignore=["Linear"]), PLAIN),
        (MODELOPT | dict(ignore=["model.layers.50*", f"{BLOCK}.gate", "experts"]), ("nvfp4", "nvfp4", "model")),
        (MODELOPT | dict(ignore=["*.shared_experts*"]), ("nvfp4", "model", "model")),
        (MODELOPT | dict(exclude_modules=[f"{BLOCK}.experts"]), ("model", "nvfp4", "model")),
        (GPTQ | dict(dynamic={"-:.*shared": {}, r"+:.*layers\.5\.": dict(sym=False)}), ("int4_128_zp", *PLAIN[1:])),
        (GPTQ | dict(modules_in_block_to_quantize=[["self_attn.q_proj"]]), PLAIN),
        (GPTQ | dict(desc_act=True, static_groups=True), ("int4_128", "int4_128", "model")),
        (AWQ | dict(modules_to_not_convert=["shared", "mlp.gate"]), ("int4_64_zp", *PLAIN[1:])),
    ],
)
def test_a_config_gives_the_formats(quantization, expected):
    assert formats(read(quantization)) == expected


def test_a_name_for_the_router_does_not_spare_a_projection_that_is_called_otherwise():
    config = presets.CONFIGS["mixtral-8x7b"] | {"quantization_config": AWQ | dict(modules_to_not_convert=["gate"])}
    assert LayerSpec.from_config(config).weights == "int4_64_zp"


def folder(path, quantization=None, **files):
    config = presets.CONFIGS["glm-4.5"] | ({"quantization_config": quantization} if quantization else {})
    for name, values in (files | {"config": config}).items():
        (path / f"{name}.json").write_text(json.dumps(values))
    return path


@pytest.mark.parametrize(
    ("files", "weights"),
    [
        (dict(hf_quant_config={"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}), "nvfp4"),
        (dict(hf_quant_config={"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}), "model"),
        (dict(quantize_config=dict(bits=4, group_size=32)), "int4"),
        (dict(quant_config=dict(w_bit=4, q_group_size=128, zero_point=True, version="GEMM")), "int4_128_zp"),
    ],
)
def test_a_format_may_be_named_only_beside_the_config(tmp_path, files, weights):
    for source in (folder(tmp_path, **files), tmp_path / "config.json"):
        assert formats(LayerSpec.load(source)) == (weights, weights, "model")


def test_whatever_else_speaks_of_quantisation_is_refused(tmp_path):
    for key in ("quantization", "quant_config", "quantize"):
        with pytest.raises(SpecError, match=f"key {key} describes"):
            LayerSpec.from_config(presets.CONFIGS["glm-4.5"] | {key: dict(bits=4)})
    with pytest.raises(SpecError, match=r"quantization_config says fp8 and quantize_config\.json says int4"):
        LayerSpec.load(folder(tmp_path, FP8, quantize_config=dict(bits=4, group_size=32)))
    with pytest.raises(SpecError, match=r"file quanto_qmap\.json"):
        LayerSpec.load(folder(tmp_path, quanto_qmap={}))
    assert LayerSpec.load(tmp_path, weights="model") == LayerSpec.load("glm-4.5")


FOLDERS = {
    "DeepSeek-V4-Flash-NVFP4": ("nvfp4", "fp8", "fp8"),
    "GLM-5.2-NVFP4": ("nvfp4", "model", "model"),
    "MiMo-V2-Flash": ("fp8", "model", "fp8"),
    "MiniMax-M2.5": ("fp8", "model", "fp8"),
    "Mistral-Small-4-119B": PLAIN,
    "Nemotron-3-Nano-30B-A3B-NVFP4": ("nvfp4", "nvfp4", "model"),
    "Nemotron-3-Super-120B-A12B-FP8": ("fp8_tensor", "fp8_tensor", "fp8"),
    "Qwen3-235B-A22B-NVFP4": ("nvfp4", "model", "model"),
    "Qwen3-30B-A3B-GPTQ-Int4": ("int4_128", "model", "model"),
    "Qwen3.5-18B-REAP-A3B": PLAIN,
    "Qwen3.6-35B-A3B-NVFP4": ("nvfp4", "nvfp4", "model"),
    "Step-3.7-Flash": PLAIN,
}


@pytest.mark.parametrize("name", FOLDERS)
def test_a_published_folder_loads_with_its_true_format(name):
    if not (path := ROOT.parent / "shared" / "configs" / "folders" / name).exists():
        pytest.skip("the published configs are not beside this checkout")
    assert formats(LayerSpec.load(path)) == FOLDERS[name]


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
        (dict(quant_method="bitsandbytes"), "'bitsandbytes', which moec lacks"),
        (dict(bits=4, group_size=64), "no quant_method"),
        (GPTQ | dict(bits=8), r"INT8 \(gptq\)"),
        (GPTQ | dict(desc_act=True), "reordered groups"),
        (GPTQ | dict(checkpoint_format="marlin"), "layout marlin"),
        (GPTQ | dict(rotation="hadamard"), "gptq with rotation"),
        (GPTQ | dict(group_size=-1), "one scale a channel"),
        (AWQ | dict(version="gemv"), "layout gemv"),
        (MODELOPT | dict(quant_algo="NVFP4_AWQ"), "NVFP4_AWQ"),
        (FP8 | dict(store_dtype="mxfp4"), "fp8 with store_dtype"),
        (FP8 | dict(moe_quant_algo="W4A8"), "W4A8"),
        (compressed(INT4 | dict(group_size=16)), "INT4 in groups of 16"),
        (compressed(INT4, ignore=[r"re:.*experts\.7\."]), "a mix of int4 and model"),
        (compressed(INT4 | dict(actorder="group")), "actorder"),
        (compressed(INT4, DYNAMIC), "INT4 with FP8 activations"),
        (compressed(INT4, transform_config={"config_groups": {}}), "transform_config"),
        (compressed(CHANNEL | dict(type="int")), "INT8"),
        (compressed(INT4, ignore=["re:.*down_proj"]), "a mix of int4 and model"),
        (compressed(INT4, ignore=["re:("]), "invalid pattern"),
        (FP8 | dict(fmt="e5m2"), "FP8 e5m2"),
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
    with pytest.raises(SpecError, match="unknown weights 'nf4'"):
        LayerSpec.load("olmoe", weights="nf4")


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
