"""A trained Granite layer, on the hidden states of real text, against transformers in fp32.

With no network, set MOEC_GRANITE_LAYER to a file from `python -m tests.runtime.test_granite FILE [WIDTH]`.
The whole layer takes 101 MB. WIDTH keeps only that many of each expert's 512 channels: 192 take 38 MB.
"""

import os
import sys

import pytest
import torch
import transformers
from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeMoE

from moec import LayerSpec
from moec.checkpoints.packing import pack_all
from moec.runtime.check import compare
from tests.support.machines import EVERYTHING, assert_close

MODEL, LAYER = "ibm-granite/granite-3.1-1b-a400m-instruct", 2
TEXT = (
    "It was the best of times, it was the worst of times, it was the age of wisdom, it was the age of foolishness, "
    "it was the epoch of belief, it was the epoch of incredulity."
)
NAMES = {"router": "router.weight", "gate_up": "experts.gate_up_proj", "down": "experts.down_proj"}


def download():
    """The layer's config, weights and input, in the checkpoint's bfloat16."""
    model = transformers.AutoModel.from_pretrained(MODEL, num_hidden_layers=LAYER + 1, dtype=torch.bfloat16)
    block, seen = model.layers[LAYER].block_sparse_moe, []
    block.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
    with torch.no_grad():
        model(transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids)
    weights = {keyword: block.get_parameter(name).detach().clone() for keyword, name in NAMES.items()}
    sizes = ("hidden_size", "intermediate_size", "num_local_experts", "num_experts_per_tok", "hidden_act")
    return {"config": {key: getattr(model.config, key) for key in sizes}, "weights": weights, "x": seen[0]}


def narrowed(layer, width):
    weights = layer["weights"]
    gate_up = weights["gate_up"].unflatten(1, (2, -1))[:, :, :width].flatten(1, 2).clone()
    weights = weights | {"gate_up": gate_up, "down": weights["down"][..., :width].clone()}
    return layer | {"config": layer["config"] | {"intermediate_size": width}, "weights": weights}


@pytest.fixture(scope="module")
def granite():
    """The spec, the op's tensors, and what transformers gives."""
    if saved := os.environ.get("MOEC_GRANITE_LAYER"):
        layer = torch.load(saved)
    else:
        try:
            layer = download()
        except OSError as error:
            pytest.skip(f"cannot get {MODEL}: {error}")
    config = transformers.GraniteMoeConfig(**layer["config"])
    config._experts_implementation = "eager"
    block = GraniteMoeMoE(config).requires_grad_(False)
    block.load_state_dict({NAMES[keyword]: weight for keyword, weight in layer["weights"].items()})
    return LayerSpec.from_config(config), layer["x"], layer["weights"], block(layer["x"].float())


@pytest.mark.parametrize(("dtype", "tokens"), [(torch.bfloat16, slice(None)), (torch.float32, slice(2))])
def test_a_real_layer_matches_transformers(machine, granite, dtype, tokens):
    spec, x, weights, expected = granite
    tensors = {name: tensor.to(dtype) for name, tensor in {"x": x[:, tokens], **weights}.items()}
    assert_close(machine.compile(spec)(**machine.move(tensors)).cpu(), expected[:, tokens])


@pytest.mark.parametrize("kind", ["model", "fp8", "fp8-products", "mxfp4", "int4"])
def test_a_real_layer_keeps_the_contract_in_each_format_and_family(machine, granite, kind, family):
    if machine.target != "h100" or (machine.simulate and not EVERYTHING):
        pytest.skip("for the Hopper kernels; set MOEC_TEST_ALL=1 to simulate them")
    spec, x, weights, _ = granite
    spec = spec.quantized(kind.removesuffix("-products"), "fp8" if kind == "fp8-products" else "model")
    tensors = pack_all(spec, {"x": x[0, :3] if family == "decode" else x[0], **weights})
    found = compare(machine.compile(spec, family), machine.move(tensors))
    print(found)
    assert found.passed, found


if __name__ == "__main__":
    torch.save(narrowed(download(), int(sys.argv[2])) if sys.argv[2:] else download(), sys.argv[1])
