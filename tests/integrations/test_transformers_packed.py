"""Whole transformers models whose experts are packed."""

import copy
import json
import re

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS, FP8Experts
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, use_experts_implementation
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

import moec
from moec.errors import CheckpointError, InputError, SpecError
from moec.integrations.transformers.experts import find_experts
from moec.integrations.transformers.weights import Weights
from moec.spec.families import FAMILIES
from tests.support import checkpoints
from tests.support import tiny_models as tiny
from tests.support.checkpoints import assert_same_bits, decoded
from tests.support.machines import EVERYTHING

SIMULATED = dict(target="h100", simulate=True)
SMALL = dict(num_hidden_layers=2)
SHARED, ROUTED = r".*\.shared_experts\..*", r".*\.experts\.\d+\..*"
ATTENTION = r".*attn\.(q_._proj|kv_._proj.*|o_proj|wq_.|wkv|wo_.)\.weight"
# The model type, its config's keys, and the kind of matrix for each pattern of names.
PUBLISHED = {
    "deepseek-v3": (
        "deepseek_v3",
        dict(quantization_config=checkpoints.FP8),
        {f"{ATTENTION}|{SHARED}|{ROUTED}": checkpoints.fp8},
    ),
    "deepseek-v4": (
        "deepseek_v4",
        dict(quantization_config=checkpoints.FP8 | dict(scale_fmt="ue8m0"), expert_dtype="fp4"),
        {f"{ATTENTION}|{SHARED}": checkpoints.fp8_e8m0, ROUTED: checkpoints.fp4},
    ),
    "kimi-k2.6": (
        "deepseek_v3",
        dict(quantization_config=checkpoints.INT4, model_type="kimi_k2"),
        {ROUTED: checkpoints.int4},
    ),
    "modelopt": (
        "deepseek_v3",
        dict(quantization_config=dict(quant_method="modelopt", quant_algo="NVFP4")),
        {f"{ATTENTION}|{SHARED}|{ROUTED}": checkpoints.modelopt_nvfp4},
    ),
    "awq": (
        "deepseek_v3",
        dict(quantization_config=checkpoints.AWQ),
        {f"{ATTENTION}|{SHARED}|{ROUTED}": checkpoints.awq},
    ),
    "gpt-oss": ("gpt_oss", dict(quantization_config=dict(quant_method="mxfp4")), {}),
}


def publish(folder, name):
    """A quantised checkpoint, and transformers' own model of its decoded weights."""
    model_type, keys, kinds = PUBLISHED[name]
    model = tiny.build(model_type, **SMALL)
    model.save_pretrained(folder / "plain")
    config, values, tensors = json.loads((folder / "plain/config.json").read_text()), {}, {}
    for key, tensor in load_file(folder / "plain/model.safetensors").items():
        kind = next((kind for pattern, kind in kinds.items() if re.fullmatch(pattern, key)), None)
        if kind:
            parts, values[key] = kind(*tensor.shape)
            tensors |= {key.removesuffix("weight") + end: part for end, part in parts.items()}
        elif name == "gpt-oss" and key.endswith("_proj"):
            parts, value = checkpoints.gpt_oss_stack(*tensor.mT.shape)
            tensors, values[key] = tensors | {f"{key}_{end}": part for end, part in parts.items()}, value.mT
        else:
            tensors[key] = values[key] = tensor.clone()
    plain = type(model).from_pretrained(
        checkpoints.write(folder / "decoded", config, values), experts_implementation="eager"
    )
    return checkpoints.write(folder / "packed", config | keys, tensors), plain


def assert_packed(model):
    pools = [experts for _, experts in find_experts(model)]
    assert pools
    for experts in pools:
        assert experts.down_proj.element_size() == 1 and not experts.down_proj_scale.requires_grad
        assert all(
            tensor.element_size() == 1 or "scale" in name or "bias" in name
            for name, tensor in experts.named_parameters()
        )


def with_decoded_experts(plain, model):
    """`plain`, with the values that `model`'s packed experts stand for."""
    for (_, ours), (_, theirs) in zip(find_experts(model), find_experts(plain), strict=True):
        own = {key: tensor for key, tensor in Weights.of(ours, ours).read(ours).items() if "bias" not in key}
        spec = moec.LayerSpec(32, 32, 1, 1, activation="g * u" if "gate_up" in own else "u")
        values = decoded(spec.quantized(ours.moec_packing.weights), own)
        values |= dict(zip(("gate", "up"), values["gate_up"].chunk(2, 1), strict=True)) if spec.gated else {}
        for keyword, view in Weights.of(theirs, theirs).read(theirs).items():
            if "bias" not in keyword:
                assert tiny.distance(values[keyword], view.detach()) < 0.13
                view.data.copy_(values[keyword])
    return plain


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_stays_packed_and_matches_its_decoded_twin(tmp_path, name):
    folder, plain = publish(tmp_path, name)
    model = moec.from_pretrained(folder, activations="model", **SIMULATED)
    assert_packed(model)
    assert type(model) is type(plain) and model.dtype == torch.float32 and not model.training
    others = [{key: it for key, it in each.state_dict().items() if ".experts." not in key} for each in (model, plain)]
    assert_same_bits(*others)
    out, entries = tiny.run_counting(model)
    assert set(entries) == {"forward"} and tiny.distance(out, tiny.run(plain)) < 2e-5
    assert_packed(model.to(torch.bfloat16))


def test_the_config_chooses_fp8_products_and_options_reach_transformers(tmp_path):
    folder, _ = publish(tmp_path, "deepseek-v3")
    transformers.GenerationConfig(max_new_tokens=3).save_pretrained(folder)
    for path in folder.glob("*.json"):  # as some editors save them
        path.write_text(path.read_text(), "utf-8-sig")
    model = moec.from_pretrained(
        folder, dtype="bfloat16", device_map="cpu", attn_implementation="eager", use_cache=False
    )
    block = model.model.layers[1].mlp
    assert (block._moec.spec.weights, block._moec.spec.activations) == ("fp8", "fp8")
    assert block.experts.down_proj_scale.dtype == torch.float32 and model.lm_head.weight.dtype == torch.bfloat16
    assert model.generation_config.max_new_tokens == 3 and model.name_or_path == str(folder)
    assert model.config._attn_implementation == "eager" and not model.config.use_cache
    with pytest.raises(InputError, match="needs packed experts"):
        moec.from_pretrained(tmp_path / "plain", activations="fp8")


def test_a_packed_model_offloads_and_compiles(tmp_path):
    folder, plain = publish(tmp_path, "deepseek-v3")
    places = {
        name: "cpu" for name in ("model.embed_tokens", "model.rotary_emb", "model.norm", "model.layers.0", "lm_head")
    }
    options = dict(activations="model", **SIMULATED)
    offloaded = moec.from_pretrained(
        folder, device_map=places | {"model.layers.1": "disk"}, offload_folder=tmp_path / "disk", **options
    )
    assert offloaded.model.layers[1].mlp.experts.down_proj.is_meta
    assert tiny.distance(tiny.run(offloaded), tiny.run(plain)) < 2e-5
    model = moec.from_pretrained(folder, **options)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="eager")
    assert tiny.distance(tiny.run(model), tiny.run(plain)) < 2e-5


def test_a_multimodal_model_keeps_its_formats_in_its_text_config(tmp_path):
    vision = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    text = tiny.config("deepseek_v3", **SMALL).to_dict()
    config = transformers.AutoConfig.for_model(
        "kimi_k25", text_config=text, vision_config=vision, projection_hidden_size=32
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    config, tensors = json.loads((tmp_path / "config.json").read_text()), {}
    for key, tensor in load_file(tmp_path / "model.safetensors").items():
        parts = checkpoints.int4(*tensor.shape)[0] if ".experts." in key else {}
        tensors |= {key.removesuffix("weight") + end: part for end, part in parts.items()} or {key: tensor.clone()}
    config["text_config"] |= dict(model_type="kimi_k2", quantization_config=checkpoints.INT4)
    config["architectures"] = ["RemoteCodeForConditionalGeneration"]
    assert_packed(moec.from_pretrained(checkpoints.write(tmp_path / "packed", config, tensors)))


def test_a_faulty_model_is_refused_by_name(tmp_path):
    folder, _ = publish(tmp_path, "deepseek-v3")
    config = json.loads((folder / "config.json").read_text())
    tensors = {key: it.clone() for file in folder.glob("*.safetensors") for key, it in load_file(file).items()}
    output, expert = "model.layers.1.self_attn.o_proj.weight", "model.layers.1.mlp.experts.2.up_proj.weight"
    for name, tensor, message in [
        (f"{output}_scale_inv", None, "lacks the tensor `{}`"),
        (f"{output}_scale_inv", torch.ones(3, 3), r"safetensors: `{}` has shape \[3, 3\]"),
        (expert, None, "lacks the tensor `{}`"),
        ("model.norm.weight", None, "no tensor for the model's `{}`"),
        ("model.norm.weight", torch.ones(1), r"`{}` has shape \[1\]"),
    ]:
        changed = {key: it for key, it in (tensors | {name: tensor}).items() if it is not None}
        with pytest.raises(CheckpointError, match=message.format(name)):
            moec.from_pretrained(checkpoints.write(tmp_path / "faulty", config, changed))
    with pytest.raises(InputError, match="no `tp_plan`"):
        moec.from_pretrained(folder, tp_plan="auto")
    with pytest.raises(SpecError, match="'hqq', which moec lacks"):
        moec.from_pretrained(
            checkpoints.write(folder, config | dict(quantization_config=dict(quant_method="hqq")), tensors)
        )


_SAMPLE = {"gpt_oss": "fp8", "granitemoe": "mxfp4", "llama4_text": "int4", "nemotron_h": "nvfp4", "phimoe": "fp8_32"}
_SAMPLE |= {"step3p5": "int4_zp", "mixtral": "fp8_tensor"}
_ALL = dict.fromkeys(sorted(set(FAMILIES) - {"kimi_k2", "kimi_k3_text"}), "int4")


@pytest.mark.parametrize(("model_type", "weights"), (_ALL | _SAMPLE if EVERYTHING else _SAMPLE).items())
def test_quantising_saving_and_quantising_on_loading_agree(tmp_path, monkeypatch, model_type, weights):
    plain, ids = tiny.build(model_type), tiny.tokens(1, 2)
    plain.save_pretrained(tmp_path / "plain")
    model = copy.deepcopy(plain)
    moec.patch(model, **SIMULATED)
    assert_packed(moec.quantize(model, weights))
    assert tiny.distance(tiny.run(model, ids), tiny.run(with_decoded_experts(plain, model), ids)) < 2e-5
    assert moec.warmup(model, 1)

    model.save_pretrained(tmp_path / "packed")
    for loaded in (
        moec.from_pretrained(tmp_path / "packed"),
        moec.from_pretrained(tmp_path / "plain", weights=weights),
    ):
        assert_packed(loaded)
        assert_same_bits(loaded.state_dict(), model.state_dict())
    with pytest.raises(SpecError, match=r"load it with moec\.from_pretrained"):
        type(model).from_pretrained(tmp_path / "packed")
    with monkeypatch.context() as without_moec, pytest.raises(ValueError, match='experts_implementation="moec"'):
        without_moec.delitem(AUTO_QUANTIZATION_CONFIG_MAPPING, "moec")
        for registry in (ALL_EXPERTS_FUNCTIONS, ALL_FP8_EXPERTS_FUNCTIONS):
            without_moec.delitem(registry._global_mapping, "moec")
        type(model).from_pretrained(tmp_path / "packed")
    if model_type in FAMILIES:
        name, experts = next(find_experts(model))
        layer = moec.MoE.from_pretrained(tmp_path / "packed", int(name.split("layers.")[1][0]))
        assert_same_bits(dict(down=layer.down), dict(down=experts.down_proj))


@pytest.fixture
def models():
    """A packed model, and transformers' own with the same values."""
    plain = tiny.build("qwen3_moe", **SMALL)
    model = copy.deepcopy(plain)
    moec.patch(model, **SIMULATED)
    return moec.quantize(model, "fp8"), with_decoded_experts(plain, model)


def test_packed_experts_never_reach_transformers_own_code(models):
    model, plain = models
    moec.unpatch(model)
    model.set_experts_implementation("eager")
    out, entries = tiny.run_counting(copy.deepcopy(model))
    assert entries == {"experts": 2} and tiny.distance(out, tiny.run(plain)) < 2e-5
    moec.patch(plain)
    for source, other in (models, models[::-1]):
        with pytest.raises(InputError, match="in the state dict"):
            other.load_state_dict(source.state_dict(), strict=False)
    with pytest.raises(InputError, match="packed already"):
        moec.quantize(model, "int4")


def test_lora_on_attention_trains_through_packed_experts(models):
    gradients, ids = [], tiny.tokens(1, 4)
    for base in models:
        torch.manual_seed(0)
        model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False))
        loss = model.train()(input_ids=ids, labels=ids).loss
        loss.backward()
        gradients.append(torch.cat([it.grad.flatten() for it in model.parameters() if it.requires_grad]))
        torch.optim.SGD(model.parameters(), lr=1e-4).step()
        assert model(input_ids=ids, labels=ids).loss < loss
    assert tiny.distance(*gradients) < 1e-4
    assert_packed(models[0])


def test_packing_under_an_adapter_is_refused_by_name(models):
    lora = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    with pytest.raises(SpecError, match=r"LoRA.*Qwen3MoeExperts.*fp8"):
        moec.quantize(peft.get_peft_model(models[1], lora), "fp8")


def test_patch_goes_by_the_tensors_whatever_the_config_says():
    model = tiny.build("qwen3_moe", **SMALL)
    expected = tiny.run(model)
    for said in (checkpoints.FP8, dict(quant_method="awq")):
        model.config.quantization_config = said
        assert {(it.patched, it.spec.weights) for it in moec.patch(model, **SIMULATED)} == {("block", "model")}
        assert tiny.distance(tiny.run(model), expected) < 2e-5


def fp8_experts(width=128, **options):
    kind = use_experts_implementation(type("Quantised", (FP8Experts,), {}), experts_interface=ALL_FP8_EXPERTS_FUNCTIONS)
    config = tiny.config("mixtral", experts_implementation="moec", hidden_size=128, intermediate_size=width)
    if "expert_dtype" in options and "expert_dtype" not in FP8Experts.__init__.__code__.co_varnames:
        config.expert_dtype = options.pop("expert_dtype")
    return kind(config, **dict(block_size=(128, 128)) | options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (checkpoints.fp8, {}),
        (checkpoints.fp8_tensor, dict(block_size=None, activation_scheme="static")),
        (checkpoints.fp8_e8m0, dict(scale_fmt="ue8m0")),
        (checkpoints.fp4, dict(scale_fmt="ue8m0", expert_dtype="fp4")),
    ],
)
def test_transformers_fp8_experts_run_through_their_registry(kind, options):
    module, plain = fp8_experts(**options), tiny.build("mixtral", hidden_size=128, intermediate_size=128, **SMALL)
    plain = plain.model.layers[0].mlp.experts
    for name in ("gate_up_proj", "down_proj"):
        for expert in range(tiny.EXPERTS):
            parts, getattr(plain, name).data[expert] = kind(*getattr(plain, name).shape[1:])
            getattr(module, name).data[expert], getattr(module, f"{name}_scale_inv").data[expert], *_ = parts.values()
    routed = torch.randn(3, 128), torch.rand(3, tiny.EXPERTS).argsort()[:, :2], torch.rand(3, 2)
    assert tiny.distance(module(*routed).detach(), plain(*routed).detach()) < 2e-5
    assert module.down_proj.element_size() == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(block_size=(16, 16)), "FP8 in blocks of"),
        (dict(width=96), "spans both"),
    ],
)
def test_fp8_experts_in_other_schemes_are_refused(options, message):
    with pytest.raises(SpecError, match=f"Quantised: .*{message}"):
        moec.patch(fp8_experts(**options))
