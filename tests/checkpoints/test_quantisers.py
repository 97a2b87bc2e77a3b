"""Small models that real quantisers write, against those libraries' own decoders. Each runs if it is installed."""

import copy
import importlib.util
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import load_file

import moec
from tests.support import tiny_models as tiny
from tests.support.checkpoints import assert_same_bits, decoded

EXPERTS, BLOCK = 4, "model.layers.0.mlp"
IDS = torch.randint(3, tiny.VOCAB, (8, 64), generator=torch.Generator().manual_seed(0))
SAMPLES = [dict(input_ids=row[None], attention_mask=torch.ones_like(row[None])) for row in IDS]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    import tokenizers

    folder, sizes = tmp_path_factory.mktemp("plain"), dict(hidden_size=256, moe_intermediate_size=128)
    torch.manual_seed(0)
    config = tiny.config("qwen3_moe", **sizes, num_experts=EXPERTS, num_hidden_layers=1, initializer_range=0.08)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(tiny.VOCAB)}, unk_token="w2"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1").save_pretrained(folder)
    return str(folder)


def assert_reads(folder, weights, decode, dtype):
    """`decode` gives a linear layer's weight in `dtype`, from its name and its tensors."""
    stored = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}

    def theirs(stem):
        return decode(stem, {name.rpartition(".")[2]: it for name, it in stored.items() if name.startswith(f"{stem}.")})

    gate, up, down = (
        torch.stack([theirs(f"{BLOCK}.experts.{expert}.{name}_proj") for expert in range(EXPERTS)])
        for name in ("gate", "up", "down")
    )
    expected = dict(gate_up=torch.cat([gate, up], 1), down=down)
    layer, unpacked = (moec.MoE.from_pretrained(folder, 0, packed=choice, dtype=dtype) for choice in (True, False))
    assert layer.spec.weights == weights
    for found in (unpacked.state_dict(), decoded(layer.spec, layer.state_dict())):
        # ModelOpt reads e2m1's −0 as +0, and adding zero does the same to both sides.
        assert_same_bits(*({name: side[name].to(dtype) + 0 for name in expected} for side in (found, expected)))

    model = moec.from_pretrained(folder, dtype=dtype)
    attention = "model.layers.0.self_attn.o_proj"
    assert torch.equal(model.get_submodule(attention).weight, theirs(attention))
    assert_same_bits(dict(down=model.get_submodule(BLOCK).experts.down_proj), dict(down=layer.down))


@pytest.mark.parametrize("weights", ["nvfp4", "fp8_tensor"])
def test_modelopt(plain, tmp_path, weights):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    model = transformers.AutoModelForCausalLM.from_pretrained(plain, experts_implementation="eager")
    recipe = quantization.NVFP4_DEFAULT_CFG if weights == "nvfp4" else quantization.FP8_DEFAULT_CFG
    quantization.quantize(model, copy.deepcopy(recipe), lambda model: model(IDS))
    export_hf_checkpoint(model, export_dir=tmp_path)

    def decode(stem, tensors):
        codes, scale = tensors["weight"], tensors["weight_scale"]
        if weights == "fp8_tensor":
            return FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
        tensor = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
        return tensor.dequantize(scale=scale, double_scale=tensors["weight_scale_2"], block_sizes={-1: 16})

    assert_reads(tmp_path, weights, decode, torch.float32)


_SCHEMES = dict(nvfp4="NVFP4", fp8_tensor="FP8", fp8_channel="FP8_DYNAMIC", fp8="FP8_BLOCK", mxfp4="MXFP4A16")
_GROUPS = dict(int4=32, int4_64=64, int4_128=128, int4_zp=32, int4_64_zp=64, int4_128_zp=128)


@pytest.mark.parametrize("weights", [*_SCHEMES, *_GROUPS])
def test_llm_compressor(plain, tmp_path, weights):
    oneshot = pytest.importorskip("llmcompressor").oneshot
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from llmcompressor.modifiers.quantization import QuantizationModifier

    recipe = dict(targets="Linear", scheme=_SCHEMES.get(weights))
    if weights in _GROUPS:
        integers = dict(num_bits=4, strategy="group", group_size=_GROUPS[weights], symmetric="zp" not in weights)
        recipe = dict(config_groups={"group_0": dict(targets=["Linear"], weights=integers)})
    model = transformers.AutoModelForCausalLM.from_pretrained(plain)
    static = weights in ("nvfp4", "fp8_tensor")
    oneshot(
        model=model,
        recipe=QuantizationModifier(ignore=["lm_head", "re:.*mlp.gate$"], **recipe),
        processor=transformers.AutoTokenizer.from_pretrained(plain),
        dataset=torch.utils.data.DataLoader(SAMPLES, batch_size=None) if static else None,
    )
    model.save_pretrained(tmp_path, save_compressed=True)
    said = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    scheme, kind = QuantizationScheme(**said["config_groups"]["group_0"]), said["format"]
    decompress = BaseCompressor.get_value_from_registry(kind).decompress
    assert_reads(tmp_path, weights, lambda stem, tensors: decompress(tensors, scheme)["weight"], torch.bfloat16)


def _gptqmodel(plain, folder, weights, method, layout):
    import gptqmodel
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

    settings = dict(bits=4, group_size=_GROUPS[weights], sym="zp" not in weights, desc_act=False)
    recipe = gptqmodel.QuantizeConfig(
        **settings, quant_method=method, format=layout, device="cpu", offload_to_disk=False
    )
    model = gptqmodel.GPTQModel.load(plain, recipe, dtype=torch.float16)
    model.quantize(SAMPLES, batch_size=1)
    model.save(str(folder))
    stored = load_file(folder / "model.safetensors")
    stems = [name.removesuffix(".qweight") for name in stored if name.endswith(".qweight")]
    if method == "gptq":
        theirs = gptqmodel.GPTQModel.load(str(folder), backend="torch", device="cpu", dtype=torch.float16).model
        values = {stem: theirs.get_submodule(stem).dequantize_weight().T for stem in stems}
    else:
        tensors = {stem: [stored[f"{stem}.{end}"] for end in ("qweight", "qzeros", "scales")] for stem in stems}
        values = {stem: dequantize_gemm(*tensors[stem], 4, _GROUPS[weights]).T for stem in stems}
    torch.save(values, folder / "values.pt")


@pytest.mark.parametrize(
    ("weights", "method", "layout"),
    [
        ("int4_128", "gptq", "gptq"),
        ("int4_zp", "gptq", "gptq"),
        ("int4_64_zp", "gptq", "gptq_v2"),
        ("int4_128_zp", "awq", "gemm"),
    ],
)
def test_gptqmodel(plain, tmp_path, weights, method, layout):
    """In a process of its own, since that library replaces transformers' classes."""
    if not importlib.util.find_spec("gptqmodel"):
        pytest.skip("needs gptqmodel")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(_gptqmodel, plain, tmp_path, weights, method, layout).result()
    values = torch.load(tmp_path / "values.pt")
    assert_reads(tmp_path, weights, lambda stem, tensors: values[stem], torch.float16)
