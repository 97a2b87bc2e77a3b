"""Packed weights through the op: each format, in each family of kernels, forward and backward."""

import pytest
import torch

import moec
from moec.checkpoints.packing import pack_all
from moec.errors import InputError
from moec.ir.dtype import BF16
from moec.ir.formats import FORMATS
from moec.ir.interpret import dequantize
from moec.ir.parse import parse_graph
from moec.ir.target import load_target
from moec.ir.text import to_text
from moec.runtime.check import TOLERANCE, compare, compare_gradients, distance, random_inputs
from moec.runtime.definition import Definition
from moec.runtime.entry import full_backward
from moec.runtime.layout import usual_layouts
from tests.support.machines import EVERYTHING, GPU, SIMULATED, TOKENS, assert_exact, offset, slow

# 128 divides none of these sizes.
LAYER = moec.LayerSpec(hidden=288, intermediate=160, experts=3, top_k=2, shared=96)
KINDS = {
    "fp8": LAYER.quantized("fp8"),
    "fp8-products": LAYER.quantized("fp8", "fp8"),
    "mxfp4": LAYER.replace(weights="mxfp4", shared_weights="fp8", activations="fp8", expert_bias=True),
    "int4": LAYER.replace(weights="int4", activation="relu(u) * relu(u)"),
    "fp8_channel": LAYER.replace(shared=0).quantized("fp8_channel", "fp8"),
    "fp8_32": LAYER.replace(shared=0).quantized("fp8_32", "fp8"),
    "fp8_tensor": LAYER.replace(shared=0).quantized("fp8_tensor", "fp8"),
    "nvfp4": LAYER.replace(intermediate=176, shared=48).quantized("nvfp4"),
    "int4_zp": LAYER.replace(hidden=384, shared=128, weights="int4_zp", shared_weights="int4_128_zp"),
    "int4_64": LAYER.replace(hidden=384, intermediate=192, shared=128, weights="int4_64", shared_weights="int4_128"),
}
PUBLISHED = ["deepseek-v3", "deepseek-v4-pro", "gpt-oss-120b", "kimi-k2.6"]


def unpacked(spec, tensors):
    """The same call with fp32 weights."""
    plain = {name: tensor.float() for name, tensor in tensors.items() if name not in spec.scales}
    for scale in spec.scales:
        name = scale.removesuffix("_scale")
        form = spec.shared_weights if name.startswith("shared") else spec.weights
        halves = zip(*(tensors[key].chunk(1 + ("gate_up" in name), -2) for key in (name, scale)), strict=True)
        plain[name] = torch.cat([dequantize(form, *half) for half in halves], -2)
    return plain


def sampled(machine, kind, family):
    """Each new kernel costs TVM seconds, and FP8 products are weight-only there."""
    usual = {"fp8": "decode", "mxfp4": "decode", "int4": "tile", "nvfp4": "decode", "int4_zp": "decode"}
    if machine.name == "cpu" and usual.get(kind) != family and not EVERYTHING:
        pytest.skip("set MOEC_TEST_ALL=1")


@pytest.mark.parametrize("kind", KINDS)
def test_forward(machine, kind, family):
    sampled(machine, kind, family)
    op = machine.compile(KINDS[kind], family)
    found = compare(op, machine.inputs(op, TOKENS[family]))
    assert found.passed, found
    # Only a GPU's short FP8 sums are inexact enough to round an activation the other way.
    assert machine is GPU or found.worst_token <= TOLERANCE[torch.bfloat16], found


@pytest.mark.parametrize("kind", ["fp8", "mxfp4", "int4", "nvfp4", "int4_zp"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_weight_only_keeps_each_dtypes_contract(simulated, kind, dtype):
    spec = KINDS[kind].replace(activations="model")
    for family in ("decode", "stream") if EVERYTHING else ["decode" if dtype == torch.float16 else "stream"]:
        op = simulated.compile(spec, family, dtype)
        assert_exact(op, simulated.inputs(op, 3, dtype))


@pytest.mark.parametrize("kind", ["fp8", "mxfp4", "int4", "nvfp4", "int4_zp", "fp8_tensor"])
def test_gradients_reach_the_input_and_the_router(machine, kind):
    sampled(machine, kind, "tile")
    op = machine.compile(KINDS[kind].replace(activations="model"))
    errors = compare_gradients(op, machine.inputs(op, 13))
    assert {"x", "router"} <= set(errors) and not {"down", *KINDS[kind].scales} & set(errors)
    assert max(errors.values()) <= 2 * TOLERANCE[torch.bfloat16], errors


def test_fp8_products_stay_near_the_weight_only_layer(simulated):
    """The documented cost of quantising activations, forward and backward."""
    results = []
    for kind in ("fp8-products", "fp8"):
        op = simulated.compile(KINDS[kind])
        tensors = simulated.inputs(op, 13)
        y = op(**tensors | {"x": tensors["x"].requires_grad_()})
        results.append((y, *torch.autograd.grad(y, tensors["x"], torch.ones_like(y))))
    for rounded, exact in zip(*results, strict=True):
        assert 5e-3 < distance(rounded, exact.double())[0] < 6e-2


@pytest.mark.parametrize("where", [SIMULATED, pytest.param(GPU, marks=pytest.mark.gpu)], ids=lambda one: one.name)
@pytest.mark.parametrize("form", ["fp8", "mxfp4", "int4"])
@pytest.mark.parametrize("kernels", ["decode", "stream"])
def test_every_code_comes_through_the_kernels_exactly(where, form, kernels):
    """Each token picks one column of `up`, which an identity in `down` passes on."""
    size = 64
    spec = moec.LayerSpec(size, size, 1, 1, activation="u", weights=form)
    tensors = pack_all(spec, {"up": torch.zeros(1, size, size), "down": torch.zeros(1, size, size)})
    codes = (torch.arange(tensors["up"].numel()) * 37 // 5 % 256).to(torch.uint8)
    tensors["up"] = torch.where((codes & 127 == 127) & (form == "fp8"), 0, codes).view(tensors["up"].dtype)
    tensors["up"] = tensors["up"].view(1, size, -1)
    one = {"fp8": 0x38, "mxfp4": 2, "int4": 9}[form]
    eye = torch.where(torch.eye(size, dtype=torch.bool), one, 8 * (form == "int4")).to(torch.uint8)[None]
    tensors["down"] = eye.view(tensors["up"].dtype) if form == "fp8" else eye[..., ::2] | eye[..., 1::2] << 4
    tensors["down_scale"].fill_(127 if form == "mxfp4" else 1)
    powers = torch.arange(tensors["up_scale"].numel()).view_as(tensors["up_scale"]) % 81 - 40
    tensors["up_scale"].copy_(powers + 127 if form == "mxfp4" else 2.0**powers)
    expected = dequantize(form, tensors["up"], tensors["up_scale"])[0].T
    op, rows = where.compile(spec, kernels), slice(None) if kernels == "stream" else slice(8)
    routing = {"x": torch.eye(size).bfloat16(), "ids": torch.zeros(size, 1).long(), "gates": torch.ones(size, 1)}
    y = op.experts(**where.move({name: tensor[rows] for name, tensor in routing.items()} | tensors))
    assert torch.equal(y.float().cpu(), expected[rows])


@pytest.mark.parametrize("kind", ["fp8", "fp8-products"])
def test_zero_blocks_and_tiny_scales(machine, kind, family):
    sampled(machine, kind, family)
    op = machine.compile(KINDS[kind], family)
    tensors = machine.inputs(op, TOKENS[family])
    tensors["gate_up"].view(torch.uint8)[:, :128, :128] = 0
    tensors["gate_up_scale"][:, 0, 0] = 0
    tensors["x"][:, 128:256] = 0
    tensors["x"][1] = 0
    tensors["down_scale"] *= 1e-20
    tensors["shared_down_scale"] *= 1e-20
    y = op(**tensors)
    assert y[0].any() and not y[1].any()
    assert_exact(op, tensors, y)


def test_a_nan_stays_in_its_token(simulated, family):
    op = simulated.compile(KINDS["fp8-products"], family)
    tensors = simulated.inputs(op, TOKENS[family])
    clean = op(**tensors)
    tensors["x"][1, 200] = torch.nan
    y = op(**tensors)
    assert y[1].isnan().all() and torch.equal(y[[0, 2]], clean[[0, 2]])


@pytest.mark.parametrize("kind", ["fp8-products", "mxfp4"])
def test_packed_weights_are_used_where_they_lie(simulated, kind, family):
    """One byte into a buffer, and with alternating `g` and `u` rows as gpt-oss stores them."""
    op = simulated.compile(KINDS[kind], family)
    tensors = simulated.inputs(op, TOKENS[family])
    moved = tensors | {"down": offset(tensors["down"])}
    for name in ("gate_up", "gate_up_scale"):
        mixed = moved.pop(name).unflatten(1, (2, -1)).transpose(1, 2).contiguous()
        moved |= {name.replace("_up", ""): mixed[:, :, 0], name.replace("gate_", ""): mixed[:, :, 1]}
    assert_exact(op, tensors, op(**moved))


def test_a_quantised_spec_takes_plain_weights_too(simulated):
    op = simulated.compile(KINDS["int4"])
    tensors = simulated.inputs(op, 3)
    plain = op(**unpacked(KINDS["int4"], tensors))
    assert distance(op(**tensors), plain.double())[1] <= TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
def test_autocast_leaves_codes_and_scales_alone(simulated, kind):
    op = simulated.compile(KINDS[kind])
    tensors = simulated.inputs(op, 3)
    with torch.autocast("cpu", torch.bfloat16):
        y = op(**tensors | {"x": tensors["x"].float()})
    assert torch.equal(y, op(**tensors))


def test_mistakes_are_named(simulated):
    spec = LAYER.replace(shared=0)
    op = simulated.compile(spec.quantized("fp8"))
    tensors = simulated.inputs(op, 3)
    bare = {name: tensor for name, tensor in tensors.items() if not name.endswith("scale")}
    for call, given, message in [
        (op, bare, "`gate_up` is packed, so it needs `gate_up_scale`"),
        (op, tensors | {"down_scale": None}, "also needs `down_scale`"),
        (op, tensors | {"down_scale": tensors["down_scale"][:, :2]}, r"`down_scale` has shape \[3, 2, 2\]"),
        (op, tensors | {"down": tensors["down"].bfloat16()}, "fp8 is stored as float8_e4m3fn"),
        (simulated.compile(spec), tensors, "has to name the weights' format"),
    ]:
        with pytest.raises(InputError, match=message):
            call(**given)


@pytest.mark.parametrize("form", FORMATS)
def test_a_packed_graph_survives_its_text(form):
    text = to_text(
        Definition(moec.LayerSpec(128, 256, 3, 2, shared=128).quantized(form, "fp8" if "fp8" in form else None)).graph()
    )
    assert f"x {form}>" in text and to_text(parse_graph(text)) == text


def audited(name, tokens, target="h100", backward=False, weights=None):
    definition = Definition(moec.LayerSpec.load(name, weights=weights))
    entry = full_backward(definition.graph(), BF16) if backward else "forward"
    plan = definition.plan(entry, usual_layouts(definition.graph(entry), BF16), load_target(target), tokens)
    return {kernel.name.removeprefix("moec_"): kernel.facts for kernel in plan.executable.report(tokens)}


SWEEP = [
    (name, tokens, target) for name in PUBLISHED for tokens in (1, 4, 64, 4096, 32768) for target in ("h100", "h200")
]
SAMPLE = [("deepseek-v3", 4096, "h100"), ("gpt-oss-120b", 1, "h100"), ("deepseek-v4-pro", 1, "h200")]


@slow
@pytest.mark.parametrize(("name", "tokens", "target"), SWEEP if EVERYTHING else SAMPLE)
def test_published_formats_compile_cleanly(name, tokens, target):
    kernels = audited(name, tokens, target)
    assert len(kernels) <= (3 if tokens <= 4 else 6)
    assert not [kernel for kernel, facts in kernels.items() if facts["spills"]]
    for stage in ("gather_gemm", "grouped_gemm") if tokens > 4 else ():
        used = {instruction.partition(".")[0] for instruction in kernels[stage]["matrix_instructions"]}
        assert used == {"deepseek-v3": {"QGMMA"}, "deepseek-v4-pro": {"QGMMA", "HGMMA"}}.get(name, {"HGMMA"})
        assert kernels[stage]["tma_loads"]


REQUANTISED = [(form, tokens) for form in FORMATS if "fp8" not in form for tokens in (1, 64, 4096)]


@pytest.mark.parametrize(("weights", "tokens"), REQUANTISED if EVERYTHING else [("nvfp4", 1), ("int4_128_zp", 64)])
def test_each_four_bit_format_compiles_cleanly(weights, tokens):
    kernels = audited("qwen3-235b", tokens, weights=weights)
    assert not [kernel for kernel, facts in kernels.items() if facts["spills"]]
    for facts in (kernels["gather_gemm"], kernels["grouped_gemm"]) if tokens > 1 else ():
        assert facts["matrix_instructions"] and facts["tma_loads"]


@slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_formats_train_without_spills(name):
    assert not [kernel for kernel, facts in audited(name, 4096, backward=True).items() if facts["spills"]]


@slow
@pytest.mark.parametrize("weights", ["fp8_tensor", "nvfp4", "int4_128_zp"])
def test_a_third_tensor_or_a_single_scale_trains_without_spills(weights):
    assert not any(facts["spills"] for facts in audited("qwen3-30b", 4096, backward=True, weights=weights).values())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["deepseek-v4-flash", "gpt-oss-20b", "qwen3-30b-a3b"])
@pytest.mark.parametrize("tokens", [2, 61, 3000])
def test_real_sizes(name, tokens):
    spec = moec.LayerSpec.load(name)
    op = moec.compile(spec if spec.scales else spec.quantized("fp8", "fp8"))
    assert_exact(op, random_inputs(op.definition.graph(), tokens, torch.bfloat16, "cuda"))
