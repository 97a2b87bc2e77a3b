"""The compiled layer as a torch op."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import moec
from moec.backends.cuda.executable import Executable
from moec.errors import InputError, TargetError
from moec.ir.target import load_target
from moec.runtime import call
from moec.runtime.devices import resolve_target
from tests.support.machines import SMALL, TOKENS, assert_close, assert_exact, only
from tests.support.mock_cuda import mock_cuda_fixture, pretend  # noqa: F401


@pytest.fixture
def fresh_calls():
    """For a test that changes how calls are prepared."""
    call.forget()
    yield
    call.forget()


@pytest.mark.parametrize(("name", "entry"), [("infer", "forward"), ("infer", "route"), ("forward", "forward")])
def test_opcheck(machine, name, entry):
    op = machine.compile(SMALL)
    tensors = machine.inputs(op, 3, entry=entry)
    arguments = (op.definition.encode(), " ".join([entry, *tensors]), list(tensors.values()))
    assert set(torch.library.opcheck(getattr(torch.ops.moec, name).default, arguments).values()) == {"SUCCESS"}


def test_opcheck_with_gradients_wanted(simulated):
    op = simulated.compile(SMALL)
    tensors = {name: tensor.requires_grad_() for name, tensor in simulated.inputs(op, 3).items()}
    arguments = (op.definition.encode(), " ".join(["forward:save", *tensors]), list(tensors.values()))
    assert set(torch.library.opcheck(torch.ops.moec.forward.default, arguments).values()) == {"SUCCESS"}


def test_torch_compile_with_a_dynamic_token_count(machine):
    torch._dynamo.reset()
    op = machine.compile(SMALL)
    compiled = torch.compile(lambda x, weights: op(x, **weights), fullgraph=True)
    for tokens in (13, 3, 50):
        tensors = machine.inputs(op, tokens)
        x = tensors.pop("x")
        torch._dynamo.mark_dynamic(x, 0)
        with torch.compiler.set_stance("default" if tokens == 13 else "fail_on_recompile"):
            y = compiled(x, tensors)
        assert torch.equal(y, op(x, **tensors))


def test_torch_export(simulated, tmp_path):
    layer = simulated.module(SMALL).requires_grad_(False)
    x = simulated.inputs(layer.op, 13)["x"]
    program = torch.export.export(layer, (x,), dynamic_shapes=[{0: torch.export.Dim("tokens")}])
    assert [node.target for node in program.graph.nodes].count(torch.ops.moec.infer.default) == 1
    torch.export.save(program, tmp_path / "layer.pt2")
    assert torch.equal(torch.export.load(tmp_path / "layer.pt2").module()(x[:3]), layer(x[:3]))


def test_autocast_converts_weights_but_not_the_selection_bias(machine):
    op = machine.compile(SMALL.replace(selection_bias=True))
    tensors = machine.inputs(op, 3, torch.float32)
    tensors["selection_bias"] += 1000  # float16 would keep no difference between them
    with torch.autocast(machine.device, torch.float16):
        y = op(**tensors)
    halved = {name: tensor if name == "selection_bias" else tensor.half() for name, tensor in tensors.items()}
    assert y.dtype == torch.float16 and torch.equal(y, op(**halved))


def test_leading_dimensions(machine):
    op = machine.compile(SMALL)
    tensors = machine.inputs(op, 12)
    x, y = tensors["x"], op(**tensors)
    cube = x.view(3, 4, -1)
    assert torch.equal(op(**tensors | {"x": cube}), y.view(3, 4, -1))
    assert_close(op(**tensors | {"x": cube.transpose(0, 1)}), y.view(3, 4, -1).transpose(0, 1))
    assert_close(op(**tensors | {"x": x.T.contiguous().T}), y)
    assert_close(op(**tensors | {"x": x[5]})[None], y[5:6])
    assert [result.shape for result in op.route(cube, router=tensors["router"])] == [(3, 4, 2)] * 2


def test_residual(simulated, family):
    op = simulated.compile(SMALL, family, torch.float32)
    tensors = simulated.inputs(op, TOKENS[family], torch.float32, given=["residual"])
    assert_close(op(**tensors), op(**tensors | {"residual": None}).double() + tensors["residual"])


def test_replayed_ids_get_the_routers_gates(simulated, family):
    op = simulated.compile(SMALL, family)
    tensors = simulated.inputs(op, TOKENS[family], given=["ids"])
    ids, gates = op.route(tensors["x"], router=tensors["router"], ids=tensors["ids"])
    assert torch.equal(ids, tensors["ids"])
    assert_close(gates, (tensors["x"].double() @ tensors["router"].double().T).gather(1, ids).softmax(-1))
    assert_exact(op, tensors)


def test_route_and_experts_agree_with_the_whole_layer(machine, family):
    op = machine.compile(SMALL, family)
    tensors = machine.inputs(op, TOKENS[family])
    ids, gates = op.route(**only(tensors, op, "route"))
    assert (ids.dtype, gates.dtype) == (torch.int64, torch.float32)
    assert_close(op.experts(ids=ids, gates=gates, **only(tensors, op, "experts")), op(**tensors))


def test_the_same_call_gives_the_same_bits(machine, family):
    op = machine.compile(SMALL, family)
    tensors = machine.inputs(op, TOKENS[family])
    assert torch.equal(op(**tensors), op(**tensors))


def test_a_long_call_runs_in_slices(simulated, monkeypatch, fresh_calls):
    monkeypatch.setattr("moec.scheduling.buckets.MAX_TOKENS", 16)
    counts, runner = [], Executable.runner
    monkeypatch.setattr(Executable, "runner", lambda self, n, *rest: counts.append(n) or runner(self, n, *rest))
    op = simulated.compile(SMALL)
    tensors = simulated.inputs(op, 35, given=["residual"])
    y = op(**tensors | {name: tensors[name].view(5, 7, -1) for name in ("x", "residual")})
    assert y.shape == (5, 7, SMALL.hidden) and counts == [16, 3]
    assert_exact(op, tensors, y)


def test_an_activation_that_no_preset_uses(machine):
    op = machine.compile(SMALL.replace(activation="g * tanh(softplus(g)) * u"), dtype=torch.float32)
    tensors = machine.inputs(op, 13, torch.float32)
    x, router, gate_up, down = (tensors[name].double() for name in ("x", "router", "gate_up", "down"))
    logits, ids = (x @ router.T).topk(2)
    g, u = torch.einsum("th,tkih->tki", x, gate_up[ids]).chunk(2, -1)
    expected = torch.einsum("tk,tki,tkhi->th", logits.softmax(-1), torch.nn.functional.mish(g) * u, down[ids])
    assert_close(op(**tensors), expected)


def test_a_second_derivative_is_refused(simulated):
    op = simulated.compile(SMALL)
    tensors = simulated.inputs(op, 3)
    x = tensors["x"].requires_grad_()
    (gradient,) = torch.autograd.grad(op(**tensors).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        gradient.sum().backward()


def test_forward_mode_is_refused_rather_than_zero(simulated):
    op = simulated.compile(SMALL)
    tensors = simulated.inputs(op, 3)
    x = tensors.pop("x")
    with pytest.raises(NotImplementedError, match="reverse-mode"):
        torch.func.jvp(lambda x: op(x, **tensors), (x,), (x,))


def zeros(*shape, dtype=torch.bfloat16, **options):
    return torch.zeros(shape, dtype=dtype, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"down": None}, "also needs `down`"),
        ({"gate_up": None}, "also needs `gate_up`"),
        ({"gate_up": None, "gate": zeros(6, 32, 64)}, "also needs `up`"),
        ({"gate": zeros(6, 32, 64)}, "`gate_up` and `gate` both supply `gate`"),
        ({"down": None, "dwon": zeros(6, 64, 32)}, "no use for `dwon`; did you mean `down`?"),
        ({"selection_bias": zeros(6)}, "no use for `selection_bias`; it takes x, "),
        ({"router": [1.0]}, "`router` must be a tensor, not list"),
        ({"x": zeros(3, 63)}, "`x` has shape [3, 63], and this layer needs [3, 64]"),
        ({"x": zeros()}, "`x` has shape [], and this layer needs [64]"),
        ({"down": zeros(6, 32, 64)}, "`down` has shape [6, 32, 64], and this layer needs [6, 64, 32]"),
        ({"residual": zeros(4, 64)}, "`residual` has shape [4, 64], and this layer needs [3, 64]"),
        ({"ids": zeros(3, 3, dtype=torch.int64)}, "`ids` has shape [3, 3], and this layer needs [3, 2]"),
        ({"x": zeros(3, 64, dtype=torch.float64)}, "`x` is torch.float64; moec computes in"),
        ({"x": zeros(3, 64, dtype=torch.int64)}, "`x` is torch.int64; moec computes in"),
        ({"down": zeros(6, 64, 32, dtype=torch.float16)}, "`down` is torch.float16, but `x` is torch.bfloat16"),
        ({"router": zeros(6, 64, dtype=torch.float64)}, "`router` is torch.float64, and must be bfloat16,"),
        ({"ids": zeros(3, 2)}, "`ids` is torch.bfloat16, and must be int32 or int64"),
        ({"down": zeros(6, 64, 32, device="meta")}, "`down` is on meta, but `x` is on cpu"),
    ],
)
def test_a_bad_call_names_its_fault(simulated, change, message):
    op = simulated.compile(SMALL)
    with pytest.raises(InputError) as error:
        op(**simulated.inputs(op, 3) | change)
    assert message in str(error.value)


def test_an_empty_hash_table_is_refused(simulated):
    op = simulated.compile(SMALL.replace(select="hash"))
    tensors = simulated.inputs(op, 3)
    with pytest.raises(InputError, match=r"`hash_table` has shape \[0, 2\], and this layer needs \[rows, 2\]"):
        op(**tensors | {"hash_table": tensors["hash_table"][:0]})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("mixtral-8x7b",), "a function or a module, not str"),
        ((SMALL, "v100"), "unknown target 'v100'"),
        ((SMALL, "auto", "cutlass"), "unknown back end 'cutlass'"),
        ((SMALL, "h100", "cutlass"), "h100 has no back end 'cutlass'"),
    ],
)
def test_bad_arguments_to_compile(arguments, message):
    with pytest.raises(moec.MoecError, match=message):
        moec.compile(*arguments)


def test_a_target_must_suit_the_device(simulated):
    op = moec.compile(SMALL, "h100")
    with pytest.raises(TargetError, match="does not run on cpu tensors; pass simulate=True"):
        op(**simulated.inputs(op, 3))
    with pytest.raises(TargetError, match="simulate=True takes CPU tensors"):
        resolve_target("h100", torch.device("cuda"), True)


@pytest.mark.parametrize(("name", "target"), [("NVIDIA H100 PCIe", "h100"), ("NVIDIA H200", "h200"), ("New", "h100")])
def test_hopper_gpus_find_their_target(monkeypatch, name, target):
    pretend(monkeypatch, name, (9, 0))
    assert resolve_target("auto", torch.device("cuda"), False).name == target


def test_a_whole_call_on_gpu_1_over_the_mock_driver(simulated, family, mock_cuda, monkeypatch, fresh_calls):
    # CPU tensors stand in for those of GPU 1: the mock driver only records their addresses.
    runner = Executable.runner
    monkeypatch.setattr(Executable, "runner", lambda self, n, *_: runner(self, n, torch.device("cuda", 1), False))
    monkeypatch.setattr(call, "resolve_target", lambda name, *_: load_target(name))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0x7000 + index, raising=False)
    op = moec.compile(SMALL, "h100", schedule=simulated.compile(SMALL, family).definition.schedule)
    tensors = simulated.inputs(op, TOKENS[family])
    mock_cuda.set_device(0)
    op(**tensors)
    mock_cuda.clear()

    with profile(activities=[ProfilerActivity.CPU]) as seen:
        y = op(**tensors)
    assert {event.name for event in seen.events() if "::" in event.name} == {"moec::infer", "aten::empty_strided"}
    launches = mock_cuda.launches()
    assert 2 <= len(launches) <= (3 if family == "decode" else 6) and not mock_cuda.calls("load")
    assert {(launch.device, launch.stream) for launch in launches} == {(1, 0x7001)}
    assert mock_cuda.current_device() == 0
    addresses = {getattr(param, "address", param) for launch in launches for param in launch.params}
    assert {tensor.data_ptr() for tensor in (*tensors.values(), y)} <= addresses
