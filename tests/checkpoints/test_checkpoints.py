"""One layer, read from checkpoints that moec did not write."""

import json
import subprocess
import sys
from functools import partial

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file

import moec
from moec.checkpoints.layer import read_layer
from moec.checkpoints.packing import pack_all
from moec.errors import CheckpointError, InputError, SpecError
from moec.frontend.from_spec import build
from moec.integrations.transformers.weights import Weights
from moec.ir.conventions import STACKED
from moec.ir.interpret import interpret
from moec.runtime.check import graph_inputs
from moec.spec.families import FAMILIES
from tests.support import checkpoints
from tests.support import tiny_models as tiny
from tests.support.checkpoints import LAYOUTS, assert_same_bits, decoded
from tests.support.machines import assert_close

EXPERT = "model.layers.1.mlp.experts.3.down_proj"


def written(folder, layout, **options):
    made = checkpoints.layer(layout, **options)
    checkpoints.write(folder, made.config, made.tensors)
    return made


def reference(spec, values, x):
    graph = build(spec.quantized("model"), "forward")
    return interpret(graph, graph_inputs(graph, values | {"x": x}))["y"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_code_decodes_as_its_makers_decode_it(tmp_path, layout):
    made = written(tmp_path, layout, every=True)
    layer = moec.MoE.from_pretrained(tmp_path, layer=1)
    assert layer.packed == (layout != "bf16") and layer.gate_up.element_size() == (1 if layer.packed else 2)
    assert layer.spec == moec.LayerSpec.load(tmp_path, 1) and not layer.training
    assert_same_bits(decoded(layer.spec, layer.state_dict()), made.values)
    plain = moec.MoE.from_pretrained(tmp_path, layer=1, packed=False, dtype=torch.float32)
    assert plain.gate_up.requires_grad
    assert_same_bits(plain.state_dict(), made.values)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_loaded_layer_computes_what_its_weights_say(tmp_path, simulated, layout):
    made = written(tmp_path, layout)
    layer = moec.MoE.from_pretrained(tmp_path, 1, activations="model", target=simulated.target, simulate=True)
    x = torch.randn(3, 128).bfloat16()
    with torch.no_grad():
        assert_close(layer(x), reference(layer.spec, made.values, x))


@pytest.mark.parametrize("model_type", sorted(set(FAMILIES) - {"kimi_k2", "kimi_k3_text"}))
def test_every_familys_naming(tmp_path, model_type):
    """transformers saves a model under its published names."""
    model = tiny.build(model_type, **{"llama4_text": dict(intermediate_size=64)}.get(model_type, {}))
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    pools = {name: it for name, it in model.named_modules() if name.endswith(".experts")}
    for name in (min(pools), max(pools)):
        block, index = model.get_submodule(name.removesuffix(".experts")), int(name.split("layers.")[1][0])
        if model_type == "gemma4_text":
            expected = dict(router=block.router.proj.weight, expert_scale=block.router.per_expert_scale)
            expected |= Weights.of(block.experts, block.experts).read(block.experts)
        else:
            expected = Weights.of(block, block.experts).read(block)
        for both, (first, second, at) in STACKED.items():
            if first in expected:
                expected[both] = torch.cat([expected.pop(first), expected.pop(second)], at)
        found = moec.MoE.from_pretrained(tmp_path, index).state_dict()
        assert_same_bits(found, {key: tensor.reshape(found[key].shape) for key, tensor in expected.items()})


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("count", [2, 3, 4])
def test_shards_sum_to_the_whole(tmp_path, layout, count):
    """Shares of 128, 96 and 64 channels. The last shard is partly zeros, or all zeros."""
    made, x = written(tmp_path, layout, width=256 if count == 2 else 224 if count == 3 else 160), torch.randn(5, 128)
    whole = moec.LayerSpec.load(tmp_path, 1)
    shards = [moec.MoE.from_pretrained(tmp_path, 1, shard=(index, count)) for index in range(count)]
    assert all(shard.spec == whole.shard(count) for shard in shards)
    total = sum(reference(shard.spec, decoded(shard.spec, shard.state_dict()), x) for shard in shards)
    assert tiny.distance(total, reference(whole, made.values, x)) < 1e-12


@pytest.mark.parametrize(
    ("layout", "weights", "shard"),
    [
        ("bf16", "fp8", (0, 1)),
        ("bf16", "int4", (1, 2)),
        ("deepseek-v3", "fp8_channel", (1, 3)),
        ("deepseek-v3", "mxfp4", (1, 2)),
        ("gpt-oss", "fp8", (0, 1)),
        ("kimi-k2.6", "fp8_channel", (2, 3)),
        ("bf16", "nvfp4", (1, 2)),
        ("nvfp4", "int4_zp", (0, 1)),
        ("awq", "fp8_tensor", (1, 2)),
    ],
)
def test_another_format_is_the_rounding_of_the_decoded_weights(tmp_path, layout, weights, shard):
    made = written(tmp_path, layout)
    spec, tensors, _ = read_layer(tmp_path, 1, weights=weights, shard=shard)
    assert spec == moec.LayerSpec.load(tmp_path, 1, weights).shard(shard[1])
    start, width = shard[0] * spec.intermediate, spec.intermediate
    down = torch.nn.functional.pad(made.values["down"], (0, width))[..., start : start + width]
    gate_up = torch.nn.functional.pad(made.values["gate_up"].unflatten(1, (2, -1)), (0, 0, 0, width))
    expected = pack_all(spec, {"down": down, "gate_up": gate_up[:, :, start : start + width].flatten(1, 2)})
    assert_same_bits({name: tensors[name] for name in expected}, expected)


@pytest.mark.parametrize("layout", ["deepseek-v3", "gpt-oss"])
def test_some_experts_are_read_alone(tmp_path, layout):
    written(tmp_path, layout)
    whole, part = read_layer(tmp_path, 1).tensors, read_layer(tmp_path, 1, experts=[3, 1]).tensors
    routed = [name for name in whole if name.startswith(("gate_up", "down"))]
    assert_same_bits(part, whole | {name: whole[name].float()[[3, 1]] for name in routed})
    with pytest.raises(SpecError, match="experts must be from 0 to 3"):
        read_layer(tmp_path, 1, experts=[4])


def test_only_the_shards_that_are_needed_are_downloaded(tmp_path, monkeypatch):
    made = checkpoints.layer("deepseek-v3")
    others = {f"model.layers.0.other.{at}": torch.zeros(1) for at in range(2 * len(made.tensors))}
    folder, asked = checkpoints.write(tmp_path / "c0ffee", made.config, others | made.tensors), []

    def download(repository, file, revision):
        asked.append((repository, file, revision))
        return str(folder / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    moec.MoE.from_pretrained("someone/model", 1, revision="v2")
    files = ("model.safetensors.index.json", "model-2.safetensors")
    assert asked == [("someone/model", "config.json", "v2"), *(("someone/model", file, "c0ffee") for file in files)]


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (f"{EXPERT}.weight", None, "index.json lacks the tensor `{}`"),
        (f"{EXPERT}.weight_scale_inv", None, "index.json lacks the tensor `{}`"),
        ("model.layers.1.mlp.gate.e_score_correction_bias", None, "index.json lacks the tensor `{}`"),
        (f"{EXPERT}.weight_scale_inv", torch.ones(2, 1), r"model-2.safetensors: `{}` has shape \[2, 1\].*\[1, 2\]"),
        (f"{EXPERT}.weight_scale_inv", torch.ones(1, 2).byte(), "model-2.safetensors: `{}` is torch.uint8"),
        (f"{EXPERT}.weight", torch.ones(128, 160), "model-2.safetensors: `{}` is torch.float32.*config it is fp8"),
        (f"{EXPERT}.bias", torch.ones(128), "safetensors: `{}` would change the result"),
        (f"{EXPERT}.weight_zero_point", torch.ones(1, 2), "safetensors: `{}` would change the result"),
        (f"{EXPERT}.weight_g_idx", torch.tensor([1, 0]), "safetensors: `{}` would change the result"),
        ("model.layers.1.mlp.gate.weight", torch.ones(128, 4), "model-0.safetensors: `{}` has shape"),
    ],
)
def test_a_faulty_tensor_is_named_with_its_file(tmp_path, name, tensor, message):
    made = checkpoints.layer("deepseek-v3")
    tensors = {key: value for key, value in (made.tensors | {name: tensor}).items() if value is not None}
    with pytest.raises(CheckpointError, match=message.format(name)):
        moec.MoE.from_pretrained(checkpoints.write(tmp_path, made.config, tensors), 1)


@pytest.mark.parametrize("kept", [None, 0, 100, -1])
def test_a_cut_or_absent_shard_is_named_with_its_tensor(tmp_path, kept):
    written(tmp_path, "deepseek-v3")
    shard = tmp_path / "model-2.safetensors"
    shard.unlink() if kept is None else shard.write_bytes(shard.read_bytes()[:kept])
    with pytest.raises(CheckpointError, match=r"model-2.safetensors: cannot read `model.layers.1.mlp.experts.\d"):
        moec.MoE.from_pretrained(tmp_path, 1)


def test_fp8_stacks_may_be_transposed(tmp_path):
    sizes = dict(hidden_size=160, moe_intermediate_size=128, num_experts=2, num_experts_per_tok=1, num_hidden_layers=1)
    formats = dict(quant_method="fp8", weight_block_size=[128, 128])
    block, expected = "model.language_model.layers.0.mlp", {}
    tensors = {f"{block}.gate.weight": torch.randn(2, 160)}
    for keyword, shape in dict(gate_up=(256, 160), down=(160, 128)).items():
        parts, values = zip(*(checkpoints.fp8(*shape) for _ in range(2)), strict=True)
        expected[keyword] = torch.stack(values)
        for end in parts[0]:
            name = f"{block}.experts.{keyword}_proj{end.removeprefix('weight')}"
            tensors[name] = torch.stack([part[end] for part in parts]).mT
    checkpoints.write(
        tmp_path, dict(model_type="qwen3_vl_moe", text_config=sizes, quantization_config=formats), tensors
    )
    spec, found, _ = read_layer(tmp_path, 0)
    assert found["down"].dtype == torch.float8_e4m3fn
    assert_same_bits({keyword: decoded(spec, found)[keyword] for keyword in expected}, expected)


@pytest.mark.parametrize(
    ("kind", "config", "weights", "share"),
    [
        (partial(checkpoints.gptq, group=128, symmetric=True), checkpoints.GPTQ | dict(sym=True), "int4_128", "int4"),
        (partial(checkpoints.awq, group=128), checkpoints.AWQ, "int4_128_zp", "int4_zp"),
    ],
)
def test_a_shard_of_long_groups_repeats_their_scales(tmp_path, kind, config, weights, share):
    keys = dict(model_type="deepseek_v3", quantization_config=config | dict(group_size=128))
    made, x = written(tmp_path, (*LAYOUTS["gptq"][:2], kind, kind, keys), width=256), torch.randn(5, 128)
    whole, shards = read_layer(tmp_path, 1), [read_layer(tmp_path, 1, shard=(index, 3)) for index in range(3)]
    assert (whole.spec.weights, shards[0].spec.weights, whole.tensors["down_scale"].dtype) == (
        weights,
        share,
        torch.half,
    )
    assert_same_bits(decoded(whole.spec, whole.tensors), made.values)
    total = sum(reference(spec, decoded(spec, tensors), x) for spec, tensors, _ in shards)
    assert tiny.distance(total, reference(whole.spec, made.values, x)) < 1e-12


@pytest.mark.parametrize(
    ("layout", "keys", "name", "tensor"),
    [
        ("gptq", dict(sym=True), "qzeros", None),
        ("gptq", {}, f"{EXPERT}.g_idx", torch.arange(160).flip(0) // 32),
        ("modelopt", {}, f"{EXPERT}.pre_quant_scale", torch.ones(160)),
        ("static fp8", {}, f"{EXPERT}.weight_scale_2", torch.ones(())),
        ("awq", {}, f"{EXPERT}.lora_A.weight_norm", torch.ones(1)),
    ],
)
def test_a_tensor_that_the_config_does_not_announce_is_refused(tmp_path, layout, keys, name, tensor):
    made = checkpoints.layer(layout)
    config = made.config | dict(quantization_config=made.config["quantization_config"] | keys)
    checkpoints.write(tmp_path, config, made.tensors | ({} if tensor is None else {name: tensor}))
    with pytest.raises(CheckpointError, match=f"{name}` would change the result"):
        read_layer(tmp_path, 1)


@pytest.mark.parametrize("shape", [(), (2,), (2, 1, 1), (2, 2)])
def test_one_scale_may_serve_a_half_a_matrix_or_a_stack(tmp_path, shape):
    sizes = dict(hidden_size=64, moe_intermediate_size=48, num_experts=2, num_experts_per_tok=1, num_hidden_layers=1)
    block, scale = "model.layers.0.mlp", torch.rand(shape)
    tensors = {f"{block}.gate.weight": torch.randn(2, 64)}
    for name, sides, own in (("gate_up", (96, 64), scale), ("down", (64, 48), torch.ones(2))):
        stack = f"{block}.experts.{name}_proj"
        tensors |= {stack: checkpoints.codes(2, *sides).view(torch.float8_e4m3fn), f"{stack}_scale_inv": own}
        tensors[f"{stack}_activation_scale"] = torch.ones(2)
    formats = dict(quant_method="fp8", activation_scheme="static", weight_block_size=None)
    checkpoints.write(tmp_path, sizes | dict(model_type="qwen3_moe", quantization_config=formats), tensors)
    expected = scale.view(len(scale) if shape else 1, -1, 1).expand(2, 2, 1)
    assert torch.equal(read_layer(tmp_path, 0).tensors["gate_up_scale"], expected)


def test_a_noisy_router_starts_from_a_checkpoint_with_no_noise(tmp_path):
    written(tmp_path, "gpt-oss")
    layer = moec.NoisyMoE.from_pretrained(tmp_path, 1)
    assert layer.packed and layer.noise.requires_grad and not layer.noise.any()
    with pytest.raises(InputError, match="packed=False asks for plain weights"):
        moec.MoE.from_pretrained(tmp_path, 1, packed=False, weights="int4")


def test_one_file_beside_the_index_of_removed_shards_is_read(tmp_path):
    made = written(tmp_path, next(iter(LAYOUTS)))
    expected = read_layer(tmp_path, 1).tensors
    save_file({name: torch.zeros_like(one) for name, one in made.tensors.items()}, tmp_path / "model.safetensors")
    assert_same_bits(read_layer(tmp_path, 1).tensors, expected)  # the shards are there, so they are the later save
    for shard in tmp_path.glob("model-*"):
        shard.unlink()
    save_file({name: one.contiguous() for name, one in made.tensors.items()}, tmp_path / "model.safetensors")
    assert_same_bits(read_layer(tmp_path, 1).tensors, expected)


def test_a_faulty_index_or_source_is_refused(tmp_path):
    made = written(tmp_path, "deepseek-v3")
    index = tmp_path / "model.safetensors.index.json"
    files = json.loads(index.read_text())["weight_map"]
    for text, message in [
        (json.dumps({"weight_map": files | {f"{EXPERT}.weight": "model-0.safetensors"}}), f"model-0.*{EXPERT}.weight"),
        (json.dumps({"weight_map": files | {"other": "../model-0.safetensors"}}), "outside the checkpoint"),
        (json.dumps({"weight_map": {}}), "no experts' tensors for layer 1"),
        ("{", "index.json cannot be read as JSON"),
    ]:
        index.write_text(text)
        with pytest.raises(CheckpointError, match=message):
            moec.MoE.from_pretrained(tmp_path, 1)
    with pytest.raises(CheckpointError, match="neither a model's folder nor a hub id"):
        moec.MoE.from_pretrained(tmp_path / "absent", 1)
    with pytest.raises(SpecError, match="layer 0 is dense"):
        moec.MoE.from_pretrained(tmp_path, 0)
    with pytest.raises(SpecError, match="index must be from 0 to 1"):
        moec.MoE.from_pretrained(tmp_path, 1, shard=(2, 2))
    checkpoints.write(tmp_path, made.config | {"quantization_config": {"quant_method": "hqq"}}, made.tensors)
    with pytest.raises(SpecError, match="'hqq', which moec lacks"):
        moec.MoE.from_pretrained(tmp_path, 1, weights="model")


_PEAK = """
import re, sys, moec
from pathlib import Path

def memory(key):
    return int(re.search(key + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

layers = [moec.MoE.from_pretrained(sys.argv[1], 1)]  # imports, and code that is paged in at its first use
for folder in sys.argv[2:]:
    before = memory("VmRSS")
    layers.append(moec.MoE.from_pretrained(folder, 1))
    print((memory("VmHWM") - before) / sum(tensor.nbytes for tensor in layers[-1].state_dict().values()))
"""


def test_loading_peaks_under_1_3_times_the_layer(tmp_path):
    """The process's high-water mark, which counts mapped files too. Each layer takes 50 MB, in one file."""
    written(tmp_path / "first", "deepseek-v3")
    for layout, repeats in (("deepseek-v3", 32), ("gpt-oss", 64)):
        made, tensors = checkpoints.layer(layout, hidden=1024, width=512, experts=2), {}
        for name, tensor in made.tensors.items():
            if ".experts.0." in name:
                tensors |= {name.replace(".0.", f".{e}."): tensor.clone() for e in range(repeats)}
            elif ".experts.1." not in name:
                tensors[name] = torch.cat([tensor] * (1 if "shared" in name else repeats // 2))
        config = made.config | dict(n_routed_experts=repeats, num_local_experts=repeats)
        checkpoints.write(tmp_path / layout, config, tensors, shards=1)
    folders = [tmp_path / name for name in ("first", "deepseek-v3", "gpt-oss")]
    peaks = subprocess.run([sys.executable, "-c", _PEAK, *folders], capture_output=True, text=True, check=True).stdout
    assert [0.9 < float(peak) < 1.3 for peak in peaks.split()] == [True, True], peaks


def test_steps_block_holds_its_stacks_and_its_layer_the_shared_expert(tmp_path):
    sizes = dict(hidden_size=64, moe_intermediate_size=32, share_expert_dim=48, moe_num_experts=4, moe_top_k=2)
    text = dict(sizes, num_hidden_layers=2, moe_layers_enum="1", swiglu_limits=[0, 7, 0])
    shapes = {"moe.gate.weight": (4, 64), "moe.router_bias": (4,)}
    for owner, leading, width in (("moe", (4,), 32), ("share_expert", (), 48)):
        shapes |= {f"{owner}.{name}_proj.weight": (*leading, width, 64) for name in ("gate", "up")}
        shapes[f"{owner}.down_proj.weight"] = (*leading, 64, width)
    tensors = {f"model.layers.1.{name}": torch.randn(shape) for name, shape in shapes.items()}
    checkpoints.write(tmp_path, dict(model_type="step3p7", dtype="float32", text_config=text), tensors)
    router, bias, gate, up, down, *shared = tensors.values()
    expected = dict(router=router, selection_bias=bias, gate_up=torch.cat([gate, up], 1), down=down)
    spec, found, _ = read_layer(tmp_path, 1)
    assert_same_bits(found, expected | dict(shared_gate_up=torch.cat(shared[:2]), shared_down=shared[2]))
    assert "clamp(silu(g), max=7.0)" in spec.activation and spec.shared_activation == "silu(g) * u"
