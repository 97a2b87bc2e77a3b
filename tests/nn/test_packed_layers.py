"""`moec.MoE` with packed weights, and `moec.quantize` on layers."""

import copy
import io

import pytest
import safetensors.torch
import torch

import moec
from moec.errors import InputError, SpecError
from moec.ir.formats import FORMATS
from tests.support.checkpoints import assert_same_bits, decoded
from tests.support.machines import assert_close

PLAIN = moec.LayerSpec(hidden=64, intermediate=32, experts=6, top_k=2, shared=32)
PUBLISHED = ("fp8", "mxfp4", "int4", "nvfp4", "int4_zp")


def packed(weights, spec=PLAIN, **options):
    return moec.MoE(spec.quantized(weights), packed=True, **options)


def dtypes(layer):
    return {name: tensor.dtype for name, tensor in layer.state_dict().items()}


def test_a_layer_is_plain_and_trainable_unless_it_is_asked_to_be_packed():
    layer = moec.MoE(PLAIN.quantized("fp8", "fp8"))
    assert layer.op.definition.layer == PLAIN and not layer.packed
    assert all(weight.requires_grad and weight.dtype == torch.float32 for weight in layer.parameters())
    with pytest.raises(InputError, match="needs a spec with a weight format"):
        moec.MoE(PLAIN, packed=True)


@pytest.mark.parametrize("weights", FORMATS)
def test_packed_weights_start_frozen_and_about_as_large_as_plain_ones(weights):
    layer = packed(weights, PLAIN.replace(hidden=128, intermediate=128, shared=128))
    assert [name for name, weight in layer.named_parameters() if weight.requires_grad] == ["router"]
    for tensor in decoded(layer.spec, layer.state_dict()).values():
        assert 0.3 < tensor.std() * tensor.shape[-1] ** 0.5 < 0.9 and tensor.mean().abs() < 0.2 * tensor.std()


@pytest.mark.parametrize("weights", PUBLISHED)
def test_conversions_leave_codes_and_scales_alone(weights):
    layer = packed(weights)
    before = {name: tensor.clone() for name, tensor in layer.state_dict().items() if name != "router"}
    model = torch.nn.Sequential(layer)
    for convert in (model.half, model.float, lambda: model.to(torch.bfloat16), lambda: model.type(torch.float16)):
        convert()
        assert dtypes(layer) == {name: tensor.dtype for name, tensor in before.items()} | {"router": layer.router.dtype}
        assert_same_bits({name: getattr(layer, name) for name in before}, before)
    assert layer.router.dtype == layer.moec_call(torch.zeros(1, 64))[2]["x"].dtype == torch.float16
    assert all(tensor.is_meta for tensor in model.to("meta", torch.bfloat16).parameters())
    assert layer.down.element_size() == 1


@pytest.mark.parametrize("weights", PUBLISHED)
@pytest.mark.parametrize("assign", [False, True])
def test_a_packed_state_dict_round_trips(weights, assign):
    source, other = moec.quantize(moec.MoE(PLAIN), weights), packed(weights, device="meta" if assign else None)
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(source.state_dict())), assign=assign)
    torch.save(source, file := io.BytesIO())
    for layer in (other, copy.deepcopy(source), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_same_bits(layer.state_dict(), source.state_dict())
        assert dtypes(layer) == dtypes(source) and not layer.down_scale.requires_grad


def test_wider_scales_are_not_rounded_on_loading():
    layer = packed("int4")
    state = layer.state_dict() | {"down_scale": torch.rand(layer.down_scale.shape)}
    layer.load_state_dict(state)
    assert torch.equal(layer.down_scale, state["down_scale"])


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("saved", "held"),
    [("fp8", "model"), ("model", "fp8"), ("int4", "mxfp4"), ("mxfp4", "int4"), ("fp8", "fp8_32"), ("int4", "model")],
)
def test_a_state_dict_in_another_format_is_refused_and_changes_nothing(saved, held, assign):
    source, layer = (moec.MoE(PLAIN.quantized(name), packed=name != "model") for name in (saved, held))
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(InputError, match=r"`gate_up` is .* in the state dict, and .* in the layer"):
        layer.load_state_dict(source.state_dict(), strict=False, assign=assign)
    assert_same_bits(layer.state_dict(), before)


@pytest.mark.parametrize("held", ["fp8", "model"])
def test_codes_without_their_scales_are_refused(held):
    layer = moec.MoE(PLAIN.quantized(held), packed=held != "model")
    with pytest.raises(InputError, match="float8_e4m3fn with no scales"):
        layer.load_state_dict({"down": packed("fp8").down}, strict=False)


@pytest.mark.parametrize("weights", PUBLISHED)
def test_a_quantised_layer_is_its_decoded_layer_forward_and_backward(simulated, weights):
    torch.manual_seed(0)
    layer, plain = simulated.module(PLAIN), simulated.module(PLAIN, torch.float32)
    original = copy.deepcopy(layer.state_dict())
    assert moec.quantize(layer, weights) is layer and layer.spec == PLAIN.quantized(weights)
    plain.load_state_dict(decoded(layer.spec, layer.state_dict()))
    assert all((plain.state_dict()[name] - old).norm() < 0.13 * old.float().norm() for name, old in original.items())
    x, upstream = torch.randn(2, 3, 64).bfloat16()
    results = []
    for module, given in ((layer, x.clone().requires_grad_()), (plain, x.float().requires_grad_())):
        y = module(given)
        y.backward(upstream.to(y.dtype))
        results.append((y.detach(), given.grad, module.router.grad))
    assert_close(results[0][0], results[1][0])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() < 2e-2 * expected.norm()
    assert layer.down.grad is None and layer.down_scale.grad is None
    with torch.no_grad():
        y = layer(x)
        with torch.autocast("cpu", torch.bfloat16):
            assert torch.equal(layer.float()(x.float()), y)
    assert moec.warmup(layer, 1) == 1


def test_quantize_follows_the_spec_and_takes_tensors_and_containers():
    spec = PLAIN.replace(weights="mxfp4", shared_weights="fp8", activations="fp8")
    model = torch.nn.Sequential(moec.MoE(spec), moec.MoE(spec))
    codes, scales = moec.quantize(model[1].shared_gate_up, "fp8", stacked=True)
    moec.quantize(model)
    assert [layer.op.definition.layer for layer in model] == [spec, spec] and model[0].down.dtype == torch.uint8
    assert_same_bits(dict(a=model[1].shared_gate_up, b=model[1].shared_gate_up_scale), dict(a=codes, b=scales))


def test_what_quantize_refuses_it_leaves_whole():
    model = torch.nn.Sequential(moec.MoE(PLAIN), moec.MoE(PLAIN))
    model[1].down.data[0, 0, 0] = torch.nan
    for what, weights, error, message in [
        (model, "int4", InputError, "`1.down` holds a NaN"),
        (model, None, InputError, "no weight format"),
        (model, "nf4", InputError, "unknown weight format 'nf4'"),
        (packed("fp8"), "int4", InputError, "packed already"),
        (moec.MoE(PLAIN, "meta"), "int4", InputError, "not loaded"),
        (moec.MoE(PLAIN.replace(hidden=48)), "int4", SpecError, "groups of 32"),
        (torch.nn.Linear(4, 4), "fp8", InputError, "no MoE layer"),
        ("layer", "fp8", InputError, "not str"),
    ]:
        with pytest.raises(error, match=message):
            moec.quantize(what, weights)
    assert set(dtypes(model).values()) == {torch.float32}


def test_a_layer_made_on_the_meta_device_takes_the_dtype_of_assigned_weights():
    spec = moec.LayerSpec(hidden=64, intermediate=32, experts=2, top_k=1).quantized("int4")
    layer = moec.MoE(spec, device="meta", packed=True)
    layer.load_state_dict(moec.MoE(spec, dtype=torch.bfloat16, packed=True).state_dict(), assign=True)
    assert layer.moec_call(torch.zeros(1, 64))[2]["x"].dtype == torch.bfloat16
