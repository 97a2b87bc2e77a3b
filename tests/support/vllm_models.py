"""Tiny checkpoints for vLLM, each with transformers' fp32 model of its dequantised weights."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import transformers

from tests.support import checkpoints as stored

HIDDEN, EXPERTS, VOCABULARY = 128, 4, 64
_SIZES = dict(
    hidden_size=HIDDEN,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=2,
    head_dim=64,
    num_experts_per_tok=2,
    vocab_size=VOCABULARY,
    max_position_embeddings=64,
    tie_word_embeddings=False,
    pad_token_id=None,
    bos_token_id=None,
    eos_token_id=None,
)
_NOT_EXPERTS = ["re:.*self_attn.*", r"re:.*mlp\.gate$", "lm_head"]


def compressed(format, weights, activations=None):
    group = dict(targets=["Linear"], weights=dict(symmetric=True) | weights, input_activations=activations)
    return dict(quant_method="compressed-tensors", format=format, config_groups={"0": group}, ignore=_NOT_EXPERTS)


def fp8(block):
    ignored = [f"model.layers.0.self_attn.{name}_proj" for name in "qkvo"] + ["model.layers.0.mlp.gate"]
    return stored.FP8 | dict(weight_block_size=[block, block], ignored_layers=ignored)


def modelopt(algorithm):
    ignored = ["*self_attn*", "model.layers.0.mlp.gate", "lm_head"]
    return dict(quant_method="modelopt", quant_algo=algorithm, ignore=ignored, group_size=16)


def fp8_blocks(block, scale_name="weight_scale_inv"):
    def matrix(rows, columns):
        codes = stored.codes(rows, columns).view(torch.float8_e4m3fn)
        scales = (1 + torch.rand(rows // block, columns // block)) / 2048
        value = codes.float() * scales.repeat_interleave(block, 0).repeat_interleave(block, 1)
        return {"weight": codes, scale_name: scales}, value

    return matrix


def mxfp4(rows, columns):
    tensors, value = stored.fp4(rows, columns)
    codes, scales = (tensors[name].view(torch.uint8) for name in ("weight", "scale"))
    return {"weight_packed": codes, "weight_scale": scales + 1}, 2 * value  # so that the experts show in the output


@dataclass(frozen=True)
class Tiny:
    """`matrix` gives one random matrix's stored tensors, by the ends of their names, and its value."""

    told: str  # what the plugin's line has to say of it
    family: str = "qwen3_moe"
    matrix: Any = stored.plain
    quantization: dict | None = None
    width: int = 128
    keys: dict = field(default_factory=dict)

    def write(self, folder):
        """Gives the reference model."""
        torch.manual_seed(0)
        widths = dict(intermediate_size=self.width, moe_intermediate_size=self.width)
        counts = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), EXPERTS)
        config = transformers.AutoConfig.for_model(self.family, **_SIZES | widths | counts | self.keys)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        state = model.state_dict()
        for name, tensor in state.items():
            spread = 1 if "embed" in name else 0.2 if "bias" in name else HIDDEN**-0.5
            if "norm" not in name:
                tensor.copy_((spread * torch.randn_like(tensor)).bfloat16())
        tensors = {name: tensor.bfloat16() for name, tensor in state.items()}
        if self.family != "llama4_text":  # which is stored as transformers holds it
            store = self._store_stacks if self.family == "gpt_oss" else self._store_matrices
            store(state, tensors, "model.layers.0.mlp.experts")
        fields = config.to_dict() | {"architectures": [type(model).__name__], "dtype": "bfloat16"}
        stored.write(
            folder, fields | ({"quantization_config": self.quantization} if self.quantization else {}), tensors
        )
        return model

    def _store_matrices(self, state, tensors, stem):
        gate_up, down = (state[f"{stem}.{name}"] for name in ("gate_up_proj", "down_proj"))
        del tensors[f"{stem}.gate_up_proj"], tensors[f"{stem}.down_proj"]
        for expert in range(EXPERTS):
            for name, home in zip(("gate", "up", "down"), (*gate_up[expert].chunk(2), down[expert]), strict=True):
                parts, value = self.matrix(*home.shape)
                home.copy_(value)
                tensors |= {f"{stem}.{expert}.{name}_proj.{end}": part for end, part in parts.items()}

    def _store_stacks(self, state, tensors, stem):
        for name in (f"{stem}.gate_up_proj", f"{stem}.down_proj") if self.quantization else ():
            parts, value = stored.gpt_oss_stack(*state[name].mT.shape)
            if "gate_up" in name:  # large enough to reach the clamp
                parts["scales"], value = parts["scales"] + 2, 4 * value
            else:
                parts["scales"], value = parts["scales"] - 3, value / 8
            state[name].copy_(value.mT)
            del tensors[name]
            tensors |= {f"{name}_{end}": part for end, part in parts.items()}


_FLOAT8, _TOKENS = dict(type="float", num_bits=8), dict(type="float", num_bits=8, dynamic=True, symmetric=True)
_INT4 = dict(type="int", num_bits=4, strategy="group", group_size=32)
_GROUPS = dict(n_group=2, topk_group=1, first_k_dense_replace=0, n_shared_experts=1, routed_scaling_factor=2.5)
_LLAMA4 = dict(num_experts_per_tok=1, intermediate_size_mlp=128, attn_temperature_tuning=False)
_FLOAT4 = dict(type="float", num_bits=4, group_size=16, symmetric=True)
_GPTQ = stored.GPTQ | dict(sym=True, dynamic={"-:.*self_attn.*": {}, r"-:.*mlp\.gate$": {}})
_AWQ = stored.AWQ | dict(modules_to_not_convert=["self_attn", "mlp.gate"])
_gptq = partial(stored.gptq, symmetric=True)
MODELS = {
    "bf16": Tiny("unpacked weights, with top-k", keys=dict(norm_topk_prob=True)),
    "fp8": Tiny("fp8 weights, FP8 products", matrix=stored.fp8, quantization=fp8(128), width=256),
    # On two ranks, vLLM cuts these blocks to 32.
    "fp8_64": Tiny("FP8 products", matrix=fp8_blocks(64), quantization=fp8(64), width=64),
    "fp8_32": Tiny("fp8_32 weights", matrix=fp8_blocks(32), quantization=fp8(32), width=64),
    "fp8_channel": Tiny(
        "fp8_channel weights",
        matrix=stored.fp8_channel,
        quantization=compressed(
            "float-quantized", _FLOAT8 | dict(strategy="channel"), _TOKENS | dict(strategy="token")
        ),
    ),
    "compressed fp8": Tiny(
        "fp8 weights",
        matrix=fp8_blocks(128, "weight_scale"),
        quantization=compressed(
            "float-quantized",
            _FLOAT8 | dict(strategy="block", block_structure=[128, 128]),
            _TOKENS | dict(strategy="group", group_size=128),
        ),
        width=256,
    ),
    "int4": Tiny("int4 weights", matrix=stored.int4, quantization=compressed("pack-quantized", _INT4)),
    "mxfp4": Tiny(
        "mxfp4 weights", matrix=mxfp4, quantization=compressed("mxfp4-pack-quantized", _INT4 | dict(type="float"))
    ),
    "fp8_tensor": Tiny(
        "fp8_tensor weights",
        matrix=stored.fp8_tensor,
        quantization=fp8(None) | dict(weight_block_size=None, activation_scheme="static"),
        width=64,
    ),
    "modelopt fp8": Tiny("fp8_tensor weights", matrix=stored.fp8_tensor, quantization=modelopt("FP8"), width=64),
    "modelopt nvfp4": Tiny("nvfp4 weights", matrix=stored.modelopt_nvfp4, quantization=modelopt("NVFP4"), width=64),
    "nvfp4": Tiny(
        "nvfp4 weights",
        matrix=stored.nvfp4,
        quantization=compressed(
            "nvfp4-pack-quantized",
            _FLOAT4 | dict(strategy="tensor_group"),
            _FLOAT4 | dict(strategy="tensor_group", dynamic="local"),
        ),
        width=64,
    ),
    "int4_zp": Tiny(
        "int4_zp weights",
        matrix=stored.asymmetric,
        quantization=compressed("pack-quantized", _INT4 | dict(symmetric=False)),
        width=64,
    ),
    **{
        f"{name} {group}": Tiny(
            f"int4_{group}{end} weights",
            matrix=partial(matrix, group=group),
            quantization=config | dict(group_size=group),
            width=2 * group,
        )
        for name, end, matrix, config in (("gptq", "", _gptq, _GPTQ), ("awq", "_zp", stored.awq, _AWQ))
        for group in (64, 128)
    },
    # On two ranks, this width is padded to whole groups.
    "gpt-oss": Tiny("mxfp4 weights, with top-k", "gpt_oss", quantization=dict(quant_method="mxfp4"), width=96),
    "gpt-oss in bf16": Tiny("unpacked weights, with top-k", "gpt_oss", width=64),
    "groups and a shared expert": Tiny("with top-k", "glm4_moe", width=64, keys=_GROUPS),
    "gates on the input": Tiny("after vLLM's top-k", "llama4_text", width=64, keys=_LLAMA4),
}
