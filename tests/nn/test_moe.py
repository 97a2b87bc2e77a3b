"""`moec.MoE`."""

import copy
import io
from unittest import mock

import pytest
import torch

import moec
from moec.errors import InputError
from moec.runtime import call
from moec.spec import PRESETS
from tests.support.machines import SMALL, assert_close, assert_exact

BIASED = SMALL.replace(score="sigmoid", selection_bias=True, groups=(2, 1))
HASHED = SMALL.replace(select="hash")
EVERYTHING = BIASED.replace(
    router_bias=True, expert_scale=True, expert_bias=True, shared=16, shared_gate=True, router_input=True
)
BIASES = torch.tensor([7.0, 7.01, 1e-8, -3.3, 1e6, 0.1])


def test_weights_have_the_ops_names():
    layer = moec.MoE(EVERYTHING, dtype=torch.bfloat16)
    assert {name: tuple(weight.shape) for name, weight in layer.named_parameters()} == {
        "router": (6, 64),
        "router_bias": (6,),
        "expert_scale": (6,),
        "gate_up": (6, 64, 64),
        "gate_up_bias": (6, 64),
        "down": (6, 64, 32),
        "down_bias": (6, 64),
        "shared_gate_up": (32, 64),
        "shared_down": (64, 16),
        "shared_gate": (1, 64),
    }
    assert {weight.dtype for weight in layer.parameters()} == {torch.bfloat16}
    assert layer.state_dict()["selection_bias"].dtype == torch.float32
    assert set(moec.MoE(SMALL.replace(activation="relu(u)")).state_dict()) == {"router", "up", "down"}


def test_reset_fills_a_layer_made_on_the_meta_device():
    layer = moec.MoE(EVERYTHING, device="meta").to_empty(device="cpu")
    for tensor in layer.state_dict().values():
        tensor.fill_(torch.nan)
    layer.reset_parameters()
    for name, tensor in layer.state_dict().items():
        if name.endswith("bias") or name == "expert_scale":
            assert tensor.eq(name == "expert_scale").all()
        else:
            assert 0.3 < tensor.std() * tensor.shape[-1] ** 0.5 < 0.8


@pytest.mark.parametrize("preset", PRESETS)
def test_full_size_layers_run_on_the_meta_device(preset):
    with torch.device("meta"):
        layer = moec.MoE(moec.LayerSpec.load(preset)).bfloat16()
        x = torch.empty(2, 5, layer.spec.hidden, dtype=torch.bfloat16)
    y = layer(x)
    assert (y.shape, y.dtype, y.device) == (x.shape, x.dtype, x.device)


@pytest.mark.parametrize("spec", [SMALL, HASHED, EVERYTHING], ids=["plain", "hashed", "everything"])
def test_forward_and_route(machine, spec):
    layer = machine.module(spec, vocabulary=1000)
    weights = layer.state_dict()
    extra = {name: tensor for name, tensor in machine.inputs(layer.op, 13).items() if name not in weights}
    x = extra.pop("x")
    y = layer(x, **extra)
    assert_exact(layer.op, {"x": x, **weights, **extra}, y)

    ids, _ = layer.route(x, **extra)
    extra.pop("token_ids", None)
    assert_close(layer(x, ids=ids, **extra), y)


def test_the_residual_and_the_logits(simulated):
    layer = simulated.module(SMALL, torch.float32)
    x = simulated.inputs(layer.op, 3, torch.float32)["x"]
    assert_close(layer(x, residual=x, ids=None), x + layer(x))
    assert_close(layer.route(x, return_logits=True)[2], x @ layer.router.T)


@pytest.mark.parametrize(
    "convert",
    [
        lambda layer: layer.to(torch.bfloat16),
        lambda layer: layer.half().float().bfloat16(),
        lambda layer: layer.type(torch.bfloat16),
        lambda layer: torch.nn.Sequential(layer).to("cpu", torch.bfloat16),
    ],
)
def test_buffers_keep_their_dtype_and_values(convert):
    biased, hashed = moec.MoE(BIASED), moec.MoE(HASHED, vocabulary=9)
    biased.selection_bias.copy_(BIASES)
    convert(biased), convert(hashed)
    assert biased.router.dtype == torch.bfloat16 and hashed.hash_table.dtype == torch.int64
    assert biased.selection_bias.dtype == torch.float32 and torch.equal(biased.selection_bias, BIASES)
    assert biased.to("meta", torch.float16).selection_bias.is_meta


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_a_loaded_selection_bias_is_fp32(assign, stored):
    layer = moec.MoE(BIASED, dtype=torch.bfloat16)
    layer.load_state_dict(layer.state_dict() | {"selection_bias": BIASES.to(stored)}, assign=assign)
    bias = layer.get_buffer("selection_bias")
    assert bias.dtype == torch.float32 and torch.equal(bias, BIASES.to(stored).float())


def test_a_hash_table_has_distinct_ids_in_each_row():
    table = moec.MoE(HASHED.replace(top_k=5), vocabulary=500).get_buffer("hash_table")
    assert table.shape == (500, 5) and set(table.flatten().tolist()) == set(range(6))
    assert all(len(set(row)) == 5 for row in table.tolist())


def saved_and_loaded(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_equal_and_independent(simulated, duplicate):
    layer = simulated.module(BIASED).requires_grad_(False)
    x = simulated.inputs(layer.op, 3)["x"]
    y, twin = layer(x), duplicate(layer)
    layer.down.zero_()
    assert twin.spec == layer.spec and torch.equal(twin(x), y)


def test_torch_compile(machine):
    torch._dynamo.reset()
    layer = machine.module(SMALL)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for tokens in (13, 11):
        x = machine.inputs(layer.op, tokens)["x"]
        assert torch.equal(compiled(x), layer(x))


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("mixtral-8x7b", {}, "takes a LayerSpec"),
        (SMALL, {"dtype": torch.float64}, "float64"),
        (SMALL, {"dtype": torch.int32}, "int32"),
        (HASHED, {"vocabulary": 0}, "vocabulary"),
    ],
)
def test_bad_arguments(spec, options, message):
    with pytest.raises(InputError, match=message):
        moec.MoE(spec, **options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(moec.MoE, {}), (moec.MoE, dict(losses=moec.Losses(z=0.1))), (moec.SwitchMoE, {}), (moec.NoisyMoE, {})],
    ids=["plain", "losses", "switch", "noisy"],
)
def test_warmup_covers_a_modules_own_training_step_and_inference(kind, options):
    layer, x = kind(SMALL, target="h100", simulate=True, **options), torch.randn(1, SMALL.hidden, requires_grad=True)
    with mock.patch.object(call, "kernels_for") as warmed:
        moec.warmup(layer, 1, backward=True)
    with mock.patch.object(call, "kernels_for", wraps=call.kernels_for) as used, mock.patch.object(call, "_calls", {}):
        (layer(x).square().sum() + (moec.aux_loss(layer) if layer.losses else 0)).backward()
        with torch.no_grad():
            layer.eval()(x)
    needed = {one.args for one in used.call_args_list}
    assert len(needed) >= 3 and needed <= {one.args for one in warmed.call_args_list}
