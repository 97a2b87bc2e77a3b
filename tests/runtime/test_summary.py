"""What `print` says of ops and modules."""

import torch

import moec
from tests.support.torch_layers import LAYERS, Block, H, weights

SPEC = moec.LayerSpec(64, 32, 6, 2, shared=32)
SIZES = "top-2 of 6 experts, hidden 64, width 32, shared 32, silu(g) * u"


def test_an_op_names_its_sizes_formats_and_unusual_options():
    assert repr(moec.compile(SPEC)) == f"CompiledLayer({SIZES})"
    op = moec.compile(SPEC.replace(weights="int4"), "h100", recompute=True).with_lora(4, 8)
    unusual = "int4 weights, unpacked shared expert, target='h100', recompute=True, LoRA of ranks 4 and 8"
    assert repr(op) == f"CompiledLayer({SIZES}, {unusual})"


def test_a_layer_names_a_format_only_if_it_holds_one():
    spec = SPEC.quantized("fp8", "fp8")
    assert repr(moec.MoE(spec)) == f"MoE({SIZES})"
    assert repr(moec.MoE(spec, packed=True)) == f"MoE({SIZES}, fp8 weights, FP8 activations)"


def test_a_function_has_sizes_once_it_is_traced():
    function, shapes = LAYERS["norm_before"]
    assert repr(moec.compile(function)) == f"TracedLayer({function.__name__}: not traced yet)"
    op = moec.compile(function, example={"x": torch.empty(2, H), **weights(shapes)})
    assert repr(op).endswith(f" experts, hidden {H})")
    assert "takes x " in repr(moec.compile(op.definition.layer))


def test_a_compiled_module_shows_its_children_and_its_format():
    block = Block()
    fast = moec.compile(block)
    moec.quantize(fast, "int4")
    lines = repr(fast).splitlines()
    assert lines[0] == "CompiledBlock(" and lines[1].startswith("  moec: ") and lines[1].endswith("int4 weights")
    assert lines[2:] == repr(block).splitlines()[1:]
