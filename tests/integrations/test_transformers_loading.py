"""`moec.from_pretrained` on checkpoints that are easy to misread."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import moec
from moec.errors import CheckpointError, SpecError
from tests.support import checkpoints
from tests.support import tiny_models as tiny
from tests.support.checkpoints import assert_same_bits

VISION = dict(depth=1, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=tiny.HIDDEN)


def saved(model, folder):
    model.save_pretrained(folder)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    return json.loads((folder / "config.json").read_text()), tensors


def multimodal(model_type, **keys):
    text = tiny.config(f"{model_type}_text", num_hidden_layers=1, **keys).to_dict()
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=VISION)
    return transformers.AutoModelForImageTextToText.from_config(config)


@pytest.mark.parametrize("weights", [None, "fp8_channel"])
@pytest.mark.parametrize("width", [tiny.HIDDEN // 2, tiny.HIDDEN, 48])
def test_square_stacks_are_transposed_like_any_other(tmp_path, width, weights):
    """Qwen3-VL is published as [E, in, out], and transformers saves it as [E, out, in]."""
    model = multimodal("qwen3_vl_moe", moe_intermediate_size=width)
    config, tensors = saved(model, tmp_path / "resaved")
    stacks = {name: it.mT for name, it in model.state_dict().items() if ".experts." in name}
    published = checkpoints.write(tmp_path / "published", config, tensors | stacks)
    expected = (moec.quantize(model, weights) if weights else model).state_dict()
    for folder in (published, tmp_path / "resaved"):
        assert_same_bits(moec.from_pretrained(folder, weights=weights).state_dict(), expected)


@pytest.mark.parametrize("root", ["model.", "model.language_model."])
def test_a_text_model_that_names_its_multimodal_class(tmp_path, root):
    model = tiny.build("qwen3_5_moe_text", num_hidden_layers=1)
    config, tensors = saved(model, tmp_path / "plain")
    config["architectures"] = ["Qwen3_5MoeForConditionalGeneration"]
    tensors = {name.replace("language_model.", "").replace("model.", root, 1): it for name, it in tensors.items()}
    loaded = moec.from_pretrained(checkpoints.write(tmp_path / "text", config, tensors))
    assert type(loaded) is type(model)
    assert_same_bits(loaded.state_dict(), model.state_dict())
    with pytest.raises(SpecError, match="lacks text_config"):
        moec.from_pretrained(checkpoints.write(tmp_path / "text", config | dict(model_type="qwen3_5_moe"), tensors))


def int8(rows, columns):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    codes, scale = torch.randint(-128, 128, (rows, columns), dtype=torch.int8), (1 + torch.rand(rows, 2)) / 1024
    value = codes * scale.repeat_interleave(columns // 2, 1)
    return {"weight_packed": pack_to_int32(codes, 8), "weight_scale": scale}, value


@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral"])
def test_int8_attention_and_a_quantised_router_beside_int4_experts(tmp_path, model_type):
    config, plain = saved(tiny.build(model_type, num_hidden_layers=1), tmp_path / "plain")
    tensors, values = {}, dict(plain)
    for name, tensor in plain.items():
        kind = int8 if "attn" in name else checkpoints.int4
        if "layers" not in name or tensor.dim() == 1:
            tensors[name] = tensor
            continue
        parts, values[name] = kind(*tensor.shape)
        tensors |= {name.removesuffix("weight") + end: part for end, part in parts.items()}
    eight = dict(type="int", num_bits=8, strategy="group", group_size=32)
    groups = checkpoints.INT4["config_groups"] | {"group_1": dict(targets=["re:.*self_attn"], weights=eight)}
    said = checkpoints.INT4 | dict(config_groups=groups, ignore=["lm_head"])
    folder = checkpoints.write(tmp_path / "packed", config | dict(quantization_config=said), tensors)

    expected = transformers.AutoModelForCausalLM.from_pretrained(checkpoints.write(tmp_path / "values", config, values))
    found = [moec.from_pretrained(folder).state_dict(), expected.state_dict()]
    assert_same_bits(*({name: it for name, it in each.items() if ".experts." not in name} for each in found))
    assert torch.equal(moec.MoE.from_pretrained(folder, 0).router, expected.model.layers[0].mlp.gate.weight)

    eight["num_bits"] = 2
    with pytest.raises(SpecError, match=r"self_attn\..*INT2 in groups of 32"):
        moec.from_pretrained(checkpoints.write(folder, config | dict(quantization_config=said), tensors))
    with pytest.raises(CheckpointError, match="by the config it is unquantised"):
        moec.from_pretrained(checkpoints.write(folder, config, tensors))


def test_a_quantised_matrix_that_the_model_does_not_use_is_not_read(tmp_path):
    model = tiny.build("qwen3_moe", num_hidden_layers=1)
    config, tensors = saved(model, tmp_path / "plain")
    tensors |= {f"mtp.0.ffn.experts.0.w1.{end}": part for end, part in checkpoints.fp4(32, 64)[0].items()}
    loaded = moec.from_pretrained(checkpoints.write(tmp_path / "more", config, tensors))
    assert_same_bits(loaded.state_dict(), model.state_dict())
