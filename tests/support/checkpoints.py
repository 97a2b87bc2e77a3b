"""Checkpoints in the published layouts, written with no help from moec, and their weights as others decode them."""

import json
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from moec.checkpoints.packing import packed_formats
from moec.ir.interpret import dequantize

FP8 = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128])


def _compressed(format, weights, ignore):
    groups = {"group_0": dict(targets=["Linear"], weights=dict(symmetric=True) | weights)}
    return dict(quant_method="compressed-tensors", format=format, config_groups=groups, ignore=ignore)


INT4 = _compressed(
    "pack-quantized",
    dict(type="int", num_bits=4, strategy="group", group_size=32),
    ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*", "re:.*lm_head.*"],
)
CHANNEL = _compressed("float-quantized", dict(type="float", num_bits=8, strategy="channel"), ["lm_head"])

NVFP4 = _compressed("nvfp4-pack-quantized", dict(type="float", num_bits=4, strategy="tensor_group", group_size=16), [])
ASYMMETRIC = _compressed(
    "pack-quantized", dict(type="int", num_bits=4, strategy="group", group_size=32, symmetric=False), []
)
GPTQ = dict(quant_method="gptq", bits=4, group_size=32, sym=False, desc_act=False)
AWQ = dict(quant_method="awq", bits=4, group_size=32, zero_point=True, version="gemm")


def codes(*shape, every=False):
    """Random bytes. Without `every`, none is FP8's NaN."""
    found = torch.randint(256, shape, dtype=torch.uint8)
    found.view(-1)[:256] = torch.arange(256)
    return found if every else found.where(found & 0x7F != 0x7F, 0)


def exponents(*shape, every=False):
    """e8m0 scales."""
    found = torch.randint(119, 123, shape, dtype=torch.uint8)
    if every:
        found.view(-1)[:255] = torch.arange(255)
    return found


def _transformers_decodes(weight, scale):
    return Fp8Dequantize(SimpleNamespace())._dequantize_one(weight, scale, output_dtype=torch.float32)


# Each of these gives one random matrix's tensors, by the ends of their names, and its value in fp32.
def plain(rows, columns, every=False):
    weight = (torch.randn(rows, columns) * columns**-0.5).bfloat16()
    return {"weight": weight}, weight.float()


def fp8(rows, columns, every=False, e8m0=False):
    weight, grid = codes(rows, columns, every=every).view(torch.float8_e4m3fn), (-(-rows // 128), -(-columns // 128))
    scale = (exponents(*grid) - 5).view(torch.float8_e8m0fnu) if e8m0 else (1 + torch.rand(grid)) / 2048
    # transformers' decoder takes whole blocks only.
    padded = torch.zeros(grid[0] * 128, grid[1] * 128, dtype=weight.dtype)
    padded[:rows, :columns] = weight
    value = _transformers_decodes(padded, scale)[:rows, :columns]
    return {"weight": weight, "scale" if e8m0 else "weight_scale_inv": scale}, value


def fp8_e8m0(rows, columns, every=False):
    return fp8(rows, columns, every, e8m0=True)


def fp8_channel(rows, columns, every=False):
    weight = codes(rows, columns, every=every).view(torch.float8_e4m3fn)
    scale = ((1 + torch.rand(rows, 1)) / 2048).bfloat16()
    return {"weight": weight, "weight_scale": scale}, _transformers_decodes(weight, scale)


def fp4(rows, columns, every=False):
    weight = codes(rows, columns // 2, every=True).view(torch.int8)
    scale = exponents(rows, columns // 32, every=every).view(torch.float8_e8m0fnu)
    return {"weight": weight, "scale": scale}, _transformers_decodes(weight, scale)


def int4(rows, columns, every=False):
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    weight, shape = codes(rows, columns // 2, every=True).view(torch.int32), torch.tensor([rows, columns])
    scale = ((1 + torch.rand(rows, columns // 32)) / 64).bfloat16()
    args = QuantizationArgs(**INT4["config_groups"]["group_0"]["weights"])
    value = dequantize(unpack_from_int32(weight, 4, shape), scale.float(), args=args)
    return {"weight_packed": weight, "weight_scale": scale, "weight_shape": shape}, value


def fp8_tensor(rows, columns, every=False):
    weight, scale = codes(rows, columns, every=every).view(torch.float8_e4m3fn), (1 + torch.rand(())) / 2048
    return {"weight": weight, "weight_scale": scale, "input_scale": torch.rand(())}, weight.float() * scale


def _compressed_tensors_decodes(tensors, config):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    scheme = QuantizationScheme(**config["config_groups"]["group_0"])
    return BaseCompressor.get_value_from_registry(config["format"]).decompress(tensors, scheme)["weight"].float()


def nvfp4(rows, columns, every=False):
    """The second scale is a power of two, since compressed-tensors decodes to bfloat16, which then rounds nothing."""
    scale = torch.randint(0 if every else 0x60, 0x7F, (rows, columns // 16), dtype=torch.uint8).view(
        torch.float8_e4m3fn
    )
    tensors = {"weight_packed": codes(rows, columns // 2, every=True), "weight_scale": scale}
    tensors |= {"weight_global_scale": 2.0 ** torch.randint(12, 15, (1,)), "input_global_scale": torch.rand(1)}
    return tensors, _compressed_tensors_decodes(tensors, NVFP4)


def modelopt_nvfp4(rows, columns, every=False):
    (weight, scale, inverse, _), value = (found := nvfp4(rows, columns, every))[0].values(), found[1]
    return {
        "weight": weight,
        "weight_scale": scale,
        "weight_scale_2": 1 / inverse[0],
        "input_scale": torch.rand(()),
    }, value


def asymmetric(rows, columns, every=False):
    tensors = int4(rows, columns)[0]
    tensors["weight_zero_point"] = torch.randint(-(2**31), 2**31, (rows // 8, columns // 32), dtype=torch.int32)
    return tensors, _compressed_tensors_decodes(tensors | {"weight_scale": tensors["weight_scale"].float()}, ASYMMETRIC)


def _words(nibbles, order=range(8)):
    """Eight neighbours along the last dimension to an int32, whose nth nibble is the `order[n]`th."""
    return sum(nibbles[..., at::8] << 4 * n for n, at in enumerate(order)).to(torch.int32)


def _integers(rows, columns, group, symmetric=False):
    """Codes [in, out], zero points and scales [groups, out], and the matrix."""
    values, scales = torch.randint(16, (columns, rows)), ((1 + torch.rand(columns // group, rows)) / 64).half()
    zeros = torch.full(scales.shape, 8) if symmetric else torch.randint(16, scales.shape)
    return (
        values,
        zeros,
        scales,
        ((values - zeros.repeat_interleave(group, 0)) * scales.float().repeat_interleave(group, 0)).T,
    )


def gptq(rows, columns, every=False, group=32, symmetric=False):
    values, zeros, scales, value = _integers(rows, columns, group, symmetric)
    tensors = {"qweight": _words(values.T).T, "qzeros": _words(zeros) - 0x11111111, "scales": scales}
    return tensors | {"g_idx": torch.arange(columns, dtype=torch.int32) // group}, value


def awq(rows, columns, every=False, group=32):
    (values, zeros, scales, value), order = _integers(rows, columns, group), (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": _words(values, order), "qzeros": _words(zeros, order), "scales": scales}, value


def gpt_oss_stack(experts, rows, columns, every=False):
    blocks = codes(experts, rows, columns // 32, 16, every=True)
    scales = exponents(experts, rows, columns // 32, every=every)
    return {"blocks": blocks, "scales": scales}, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT


def write(folder, config, tensors, shards=3):
    """Tensors go to the shards in runs, in their order."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    files = {name: f"model-{at * shards // len(tensors)}.safetensors" for at, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name].contiguous() for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


@dataclass
class Written:
    config: dict
    tensors: dict = field(default_factory=dict)
    values: dict = field(default_factory=dict)  # by the op's keywords, in fp32

    def add(self, keyword, name, tensor):
        self.tensors[name], self.values[keyword] = tensor, tensor.float()

    def mlp(self, stem, names, kind, hidden, width, every):
        found = []
        for name, shape in zip(names, [(width, hidden), (width, hidden), (hidden, width)], strict=True):
            tensors, value = kind(*shape, every)
            self.tensors |= {f"{stem}.{name}.{end}": tensor for end, tensor in tensors.items()}
            found.append(value)
        return torch.cat(found[:2]), found[2]


_PROJ, _W = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
# The block's name, its projections', the kinds of routed and shared matrices, and the config's keys.
LAYOUTS = {
    "bf16": ("model.layers.1.mlp", _PROJ, plain, plain, dict(model_type="deepseek_v3")),
    "deepseek-v3": ("model.layers.1.mlp", _PROJ, fp8, fp8, dict(model_type="deepseek_v3", quantization_config=FP8)),
    "deepseek-v4": (
        "layers.1.ffn",
        _W,
        fp4,
        fp8_e8m0,
        dict(model_type="deepseek_v4", expert_dtype="fp4", quantization_config=FP8 | dict(scale_fmt="ue8m0")),
    ),
    "kimi-k2.6": (
        "language_model.model.layers.1.mlp",
        _PROJ,
        int4,
        plain,
        dict(model_type="kimi_k2", quantization_config=INT4),
    ),
    "channels": (
        "model.layers.1.mlp",
        _PROJ,
        fp8_channel,
        fp8_channel,
        dict(model_type="deepseek_v3", quantization_config=CHANNEL),
    ),
    "gpt-oss": None,
    **{
        name: ("model.layers.1.mlp", _PROJ, kind, kind, dict(model_type="deepseek_v3", quantization_config=config))
        for name, kind, config in [
            ("static fp8", fp8_tensor, dict(quant_method="modelopt", quant_algo="FP8")),
            ("modelopt", modelopt_nvfp4, dict(quant_method="modelopt", quant_algo="NVFP4")),
            ("nvfp4", nvfp4, NVFP4),
            ("asymmetric", asymmetric, ASYMMETRIC),
            ("gptq", gptq, GPTQ),
            ("awq", awq, AWQ),
        ]
    },
}


def layer(layout, hidden=128, width=160, experts=4, every=False):
    """Layer 1 of a model. With `every`, the weights hold every code, NaN and huge ones too."""
    torch.manual_seed(0)
    sizes = dict(hidden_size=hidden, num_hidden_layers=2, num_experts_per_tok=2, dtype="bfloat16")
    if layout == "gpt-oss":
        return _gpt_oss(sizes, hidden, width, experts, every)
    block, names, routed, shared, keys = LAYOUTS[layout] if isinstance(layout, str) else layout
    config = sizes | keys | dict(moe_intermediate_size=width, n_routed_experts=experts, n_group=1, topk_group=1)
    config |= dict(first_k_dense_replace=1, num_hash_layers=1)
    made = Written({"model_type": "kimi_k25", "text_config": config} if layout == "kimi-k2.6" else config)
    made.add("router", f"{block}.gate.weight", plain(experts, hidden)[0]["weight"])
    bias = "bias" if layout == "deepseek-v4" else "e_score_correction_bias"
    made.add("selection_bias", f"{block}.gate.{bias}", torch.randn(experts) / 10)
    made.values["shared_gate_up"], made.values["shared_down"] = made.mlp(
        f"{block}.shared_experts", names, shared, hidden, width, every
    )
    pairs = [made.mlp(f"{block}.experts.{e}", names, routed, hidden, width, every) for e in range(experts)]
    made.values["gate_up"], made.values["down"] = map(torch.stack, zip(*pairs, strict=True))
    return made


def _gpt_oss(sizes, hidden, width, experts, every):
    keys = dict(model_type="gpt_oss", intermediate_size=width, num_local_experts=experts)
    made, block = Written(sizes | keys | dict(quantization_config=dict(quant_method="mxfp4"))), "model.layers.1.mlp"
    made.add("router", f"{block}.router.weight", plain(experts, hidden)[0]["weight"])
    made.add("router_bias", f"{block}.router.bias", torch.randn(experts).bfloat16())
    for keyword, shape in (("gate_up", (2 * width, hidden)), ("down", (hidden, width))):
        tensors, made.values[keyword] = gpt_oss_stack(experts, *shape, every)
        made.tensors |= {f"{block}.experts.{keyword}_proj_{end}": tensor for end, tensor in tensors.items()}
        made.add(f"{keyword}_bias", f"{block}.experts.{keyword}_proj_bias", torch.randn(experts, shape[0]).bfloat16())
    for keyword in ("gate_up", "gate_up_bias"):
        made.values[keyword] = torch.cat([made.values[keyword][:, 0::2], made.values[keyword][:, 1::2]], 1)
    return made


def decoded(spec, tensors):
    """As moec decodes them, to be set against the values above."""
    values = {name: tensor.float() for name, tensor in tensors.items() if name not in spec.scales}
    for name, form in packed_formats(spec).items():
        halves = (2 if name.endswith("gate_up") else 1, -1)
        stored = (tensors[name + end].unflatten(-2, halves) for end in ("", *(part.suffix for part in form.parts)))
        values[name] = dequantize(form.name, *stored).flatten(-3, -2)
    return values


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        a, b = (it[name].float().nan_to_num(12345.0, torch.inf, -torch.inf).contiguous() for it in (found, expected))
        assert torch.equal(a.view(torch.int32), b.view(torch.int32)), name
