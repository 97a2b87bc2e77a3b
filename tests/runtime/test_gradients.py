"""The derived backward kernels against float64 autograd. MOEC_FUZZ=N tries N fresh calls in each family."""

import json
import os
import re

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, reject, settings
from hypothesis import strategies as st
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

import moec
from moec.benchmark.training import saved_bytes
from moec.cli import main
from moec.errors import TargetError
from moec.ir.dtype import BF16, I64
from moec.ir.expr import walk
from moec.ir.target import load_target
from moec.ir.tile import Pointer, exprs
from moec.runtime import call
from moec.runtime.check import TOLERANCE, compare_gradients
from moec.runtime.definition import Definition
from moec.runtime.entry import full_backward
from moec.runtime.layout import usual_layouts
from moec.scheduling.buckets import MAX_TOKENS
from moec.spec import PRESETS, LayerSpec
from tests.support.machines import SMALL, TOKENS, assert_close, assert_exact, offset, only, sample_on_cpu, slow
from tests.support.strategies import laid_out, training_calls

FUZZ = int(os.environ.get("MOEC_FUZZ", 0))
EXAMPLES = {"simulated": 3, "gpu": 3, "cpu": 1}
WIDE = LayerSpec(4224, 64, 8, 8)  # at MAX_TOKENS, its rows pass 2**31 elements
FEW = TOKENS["stream"]  # most tests use this count and `SMALL`, so that they share kernels


def tiny(spec):
    """The same rules at the least size, which presets of one family then share."""
    groups = spec.group_rule and spec.group_rule[0] > 1 and (4, 2, spec.group_rule[2])
    sizes = dict(hidden=32, intermediate=16, experts=8, top_k=min(spec.top_k, 2), shared=min(spec.shared, 16))
    return spec.replace(**sizes, groups=groups or None, scale=1.0 if spec.scale == 1 else 2.5)


SPECS = {name: LayerSpec.load(name, weights="model") for name in PRESETS}
SPECS["deepseek-v4-hash"] = LayerSpec.load("deepseek-v4-flash", 0, weights="model")
FAMILIES = {name: spec for spec, name in {tiny(spec): name for name, spec in reversed(SPECS.items())}.items()}


def assert_gradients(op, tensors, entry="forward"):
    errors = compare_gradients(op, tensors, entry)
    assert max(errors.values()) <= 2 * TOLERANCE[tensors["x"].dtype], errors


def leaves(tensors, *names):
    wanted = names or [name for name, tensor in tensors.items() if tensor.is_floating_point()]
    return {name: tensor.detach().requires_grad_(name in wanted) for name, tensor in tensors.items()}


def gradients(run, tensors, *names):
    """For a fixed random gradient of the output."""
    tensors = leaves(tensors, *names)
    y = run(**tensors)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y))
    return {name: tensor.grad for name, tensor in tensors.items() if tensor.requires_grad}


def same(found, expected):
    return found.keys() == expected.keys() and all(torch.equal(found[name], expected[name]) for name in found)


@pytest.fixture
def launched(monkeypatch):
    """The launch plans of the calls made, by entry."""
    plans, plan = {}, Definition.plan
    monkeypatch.setattr(
        Definition, "plan", lambda self, entry, *rest: plans.setdefault(entry, plan(self, entry, *rest))
    )
    call.forget()
    yield plans
    call.forget()


@pytest.mark.parametrize("name", FAMILIES)
def test_each_preset_family(machine, name):
    sample_on_cpu(machine, name != "deepseek-v3")
    op = machine.compile(FAMILIES[name])
    assert_gradients(op, machine.inputs(op, FEW))


@pytest.mark.parametrize("kind", ["stream", "tile"])
def test_random_calls(machine, kind):
    @settings(
        max_examples=FUZZ or EXAMPLES[machine.name],
        derandomize=not FUZZ,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(training_calls(kind), st.booleans(), st.sampled_from(["forward", "forward_with_scores", "experts"]))
    def check(drawn, recompute, entry):
        op = machine.compile(drawn.spec, schedule=drawn.schedule, recompute=recompute)
        tensors = machine.inputs(op, drawn.tokens, drawn.dtype, entry, drawn.given, drawn.seed)
        try:
            assert_gradients(op, laid_out(tensors, drawn.layout), entry)
        except TargetError as error:
            if "bytes of shared memory" not in str(error):
                raise
            reject()

    check()


def test_the_comparison_fails_on_a_wrong_derivative(simulated, monkeypatch):
    op, wrong = simulated.compile(SMALL), simulated.compile(SMALL.replace(activation="gelu(g) * u"))
    monkeypatch.setattr(op, "_text", wrong._text)
    assert compare_gradients(op, simulated.inputs(op, 3))["gate_up"] > 2 * TOLERANCE[torch.bfloat16]


def test_an_activation_that_no_preset_uses(machine):
    """Against a reference that shares nothing with the compiler."""
    op = machine.compile(SMALL.replace(activation="g * tanh(softplus(g)) * u"))

    def plain(x, router, gate_up, down):
        logits, ids = (x @ router.T).topk(2)
        g, u = torch.einsum("th,tkih->tki", x, gate_up[ids]).chunk(2, -1)
        return torch.einsum("tk,tki,tkhi->th", logits.softmax(-1), torch.nn.functional.mish(g) * u, down[ids])

    tensors = machine.inputs(op, FEW, torch.float32)
    expected = gradients(plain, {name: tensor.double() for name, tensor in tensors.items()})
    for name, found in gradients(op, tensors).items():
        assert (found - expected[name]).norm() <= 2e-5 * expected[name].norm(), name


@pytest.mark.parametrize("entry", ["route_with_scores", "experts"])
def test_other_entry_points(machine, entry):
    op = machine.compile(SMALL)
    assert_gradients(op, machine.inputs(op, FEW, entry=entry), entry)


def test_replayed_ids_still_teach_the_router(simulated):
    op = simulated.compile(SMALL)
    tensors = simulated.inputs(op, 3, given=["ids"])
    assert_gradients(op, tensors)
    assert gradients(op, tensors, "router")["router"].any()


def test_the_same_call_gives_the_same_gradients_with_or_without_recompute(machine):
    sample_on_cpu(machine)
    op = machine.compile(SMALL)
    tensors = machine.inputs(op, FEW)
    expected = gradients(op, tensors)
    assert same(gradients(op, tensors), expected)
    assert same(gradients(machine.compile(SMALL, recompute=True), tensors), expected)


@pytest.mark.parametrize("normalize", [True, False], ids=["renormalised", "switch"])
def test_top_1(machine, normalize):
    """Two experts and one token, so that one expert is idle too."""
    sample_on_cpu(machine)
    op = machine.compile(SMALL.replace(experts=2, top_k=1, normalize=normalize, expert_bias=True))
    tensors = machine.inputs(op, 1)
    found = gradients(op, tensors)
    assert found["router"].any() == (not normalize)
    busy = int((tensors["x"].float() @ tensors["router"].float().T).argmax())
    for name in ("gate_up", "gate_up_bias", "down", "down_bias"):
        assert found[name][busy].any() and not found[name][1 - busy].any(), name


def test_every_token_to_the_same_experts(machine):
    op = machine.compile(SMALL)
    tensors = machine.inputs(op, 150 if machine.name != "cpu" else FEW)
    tensors["x"][:, 0], tensors["router"][:, 0] = 1, torch.tensor([0, 0, 16, 0, 0, 16])
    assert_gradients(op, tensors)
    found = gradients(op, tensors)
    assert found["gate_up"].flatten(1).any(1).tolist() == found["down"].flatten(1).any(1).tolist() == [0, 0, 1, 0, 0, 1]


@pytest.mark.parametrize("leading", [(0,), (3, 0)])
def test_no_tokens(machine, leading):
    op = machine.compile(SMALL)
    tensors = machine.inputs(op, 0)
    tensors["x"] = tensors["x"].view(*leading, SMALL.hidden)
    for name, found in gradients(op, tensors).items():
        assert (found.shape, found.dtype) == (tensors[name].shape, tensors[name].dtype) and not found.any()


def test_odd_sizes_and_misaligned_weights(machine):
    op = machine.compile(LayerSpec(hidden=95, intermediate=40, experts=5, top_k=3))
    assert_gradients(op, {name: offset(tensor) for name, tensor in machine.inputs(op, FEW).items()})


def test_unused_slots_get_and_give_nothing(machine):
    op = machine.compile(SMALL)
    tensors = machine.inputs(op, FEW, entry="experts")
    tensors["ids"][2, 0], tensors["ids"][5] = -1, SMALL.experts
    assert_gradients(op, tensors, "experts")
    found = gradients(op.experts, tensors)
    assert not found["gates"][2, 0] and not found["gates"][5].any() and not found["x"][5].any()
    tensors["ids"].fill_(-1)
    assert not any(found.any() for found in gradients(op.experts, tensors).values())


def test_a_nan_row_stays_in_its_row(machine):
    op = machine.compile(SMALL)
    tensors = machine.inputs(op, FEW)
    clean = gradients(op, tensors)["x"]
    tensors["x"][1] = torch.nan
    found = gradients(op, tensors)["x"]
    assert found[1].isnan().all() and torch.equal(found[2:], clean[2:]) and torch.equal(found[0], clean[0])


def test_a_clamp_stops_the_gradient(machine):
    sample_on_cpu(machine)
    op = machine.compile(FAMILIES["minimax-m3"])
    tensors = machine.inputs(op, FEW)
    tensors["x"][:, 0] = 1
    tensors["gate_up"][..., 0] = tensors["shared_gate_up"][..., 0] = 50
    found = gradients(op, tensors)
    assert not found["gate_up"].any() and not found["shared_gate_up"].any() and found["shared_down"].any()


def test_gradients_are_finite_when_every_score_underflows(machine):
    sample_on_cpu(machine)
    op = machine.compile(FAMILIES["deepseek-v3"])
    tensors = machine.inputs(op, FEW)
    tensors["x"][:, 0], tensors["router"][:, 0] = 1, -200
    found = gradients(op, tensors)
    assert found.pop("selection_bias") is None and all(tensor.isfinite().all() for tensor in found.values())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_tie_falls_the_same_way_under_checkpointing(simulated, reentrant):
    op = simulated.compile(SMALL)
    tensors = simulated.inputs(op, 3)
    tensors["router"].zero_()
    found = gradients(lambda x, **rest: checkpoint(lambda x: op(x, **rest), x, use_reentrant=reentrant), tensors)
    assert found["down"].flatten(1).any(1).tolist() == [1, 1, 0, 0, 0, 0]


def test_a_second_derivative_by_a_weight_is_refused(simulated):
    op = simulated.compile(SMALL)
    tensors = leaves(simulated.inputs(op, 3))
    (gradient,) = torch.autograd.grad(op(**tensors).square().sum(), tensors["down"], create_graph=True)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        torch.autograd.grad(gradient.square().sum(), tensors["gate_up"])


@pytest.mark.parametrize("recompute", [False, True])
def test_bytes_saved(machine, recompute):
    op = machine.compile(SMALL, recompute=recompute)
    tensors = leaves(machine.inputs(op, FEW))
    routing, rows = 8 * FEW * SMALL.top_k, 4 * FEW * SMALL.top_k * SMALL.intermediate
    assert saved_bytes(lambda: op(**tensors), [tensors["x"]]) == 2 * FEW * SMALL.hidden + routing + rows * (
        not recompute
    )


@pytest.mark.parametrize("name", SPECS)
def test_bytes_saved_at_full_size(name):
    """A shared expert's pre-activations count as those of further slots."""
    spec, tokens = SPECS[name], 4096
    for recompute in (False, True):
        layer = moec.MoE(spec, "meta", torch.bfloat16, recompute=recompute)
        _, _, tensors = layer.moec_call(torch.empty(tokens, spec.hidden, device="meta", dtype=torch.bfloat16))
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor, kept=kept: kept.append(tensor), lambda _: None):
            layer.op(**tensors)
        found = sum(
            tensor.nbytes
            for tensor in kept
            if not any(tensor is it for it in layer.state_dict(keep_vars=True).values())
        )
        rows = 0 if recompute else 4 * (spec.top_k * spec.intermediate + spec.shared)
        rows += 0 if recompute else 8 * spec.latent  # the experts' input, and their sum before and after its norm
        assert 2 * spec.hidden < found / tokens <= 2 * spec.hidden + rows + 8 * spec.top_k


def test_frozen_experts_cost_no_weight_gradient(machine, launched):
    op = machine.compile(SMALL)
    tensors = machine.inputs(op, FEW)
    everything, frozen = gradients(op, tensors), gradients(op, tensors, "x")
    assert_close(frozen["x"], everything["x"])
    whole, partial = (
        {it.name for it in plan.program.kernels} for entry, plan in launched.items() if "backward" in entry
    )
    assert any(re.search(r"\bouter|_outer", name) for name in whole)
    assert not any(re.search(r"\bouter|_outer", name) for name in partial)


def test_opcheck(machine):
    op = machine.compile(SMALL)
    tensors = leaves(machine.inputs(op, FEW if machine.name == "cpu" else 1))
    arguments = (op.definition.encode(), " ".join(["forward:save", *tensors]), list(tensors.values()))
    assert set(torch.library.opcheck(torch.ops.moec.forward.default, arguments).values()) == {"SUCCESS"}


def test_torch_compile_with_a_dynamic_token_count(machine):
    torch._dynamo.reset()
    op = machine.compile(SMALL)
    backend = "inductor" if machine.name == "gpu" else "aot_eager"
    compiled = torch.compile(lambda **tensors: op(**tensors), fullgraph=True, dynamic=True, backend=backend)
    for tokens in (FEW, FEW - 2):
        tensors = machine.inputs(op, tokens)
        with torch.compiler.set_stance("default" if tokens == FEW else "fail_on_recompile"):
            assert same(gradients(compiled, tensors), gradients(op, tensors))


@pytest.mark.parametrize("entry", ["forward", "grouped"])
def test_a_long_call_runs_in_slices(simulated, monkeypatch, launched, entry):
    monkeypatch.setattr(Definition, "bucket", lambda *_: 16)
    op = simulated.compile(SMALL)
    tensors = simulated.inputs(op, 35, entry=entry)
    assert_gradients(op, tensors, entry)
    assert any("backward" in entry for entry in launched)


def test_grouped_rows_with_padding_and_separate_weights(machine):
    op = machine.compile(SMALL)
    tensors = laid_out(machine.inputs(op, 30, entry="grouped"), "separate")
    tensors["counts"] = torch.tensor([3, 0, 17, 1, 0, 4], dtype=torch.int32, device=machine.device)
    assert_exact(op, tensors, entry="grouped")
    assert_gradients(op, tensors, "grouped")

    def run(x, **rest):
        return op.grouped(x, **rest)

    clean = gradients(run, tensors)
    tensors["x"][25:] = torch.nan
    assert same(gradients(run, tensors), clean) and not run(**tensors)[25:].any()
    assert not clean["x"][25:].any() and not clean["gate"][1].any() and not clean["down"][4].any()


def test_grouped_copies_no_weight(simulated):
    op = simulated.compile(SMALL)
    tensors = leaves(laid_out(simulated.inputs(op, 30, entry="grouped"), "separate"))
    x = tensors.pop("x")
    rows = 2 * 30 * (SMALL.hidden + 2 * SMALL.intermediate)
    assert saved_bytes(lambda: op.grouped(x, **tensors), [x]) == rows + tensors["counts"].nbytes


def test_a_batch_invariant_token_is_the_same_bits_in_any_batch(machine):
    op = machine.compile(SMALL.replace(shared=16), batch_invariant=True)
    tensors = machine.inputs(op, 40)
    x = tensors.pop("x")
    y = op(x, **tensors)
    assert_exact(op, {"x": x, **tensors}, y)
    for some in ([7], [39, 2, 7, 7, 20]):
        assert torch.equal(op(x[some], **tensors), y[some])
    assert torch.equal(op(x[:5], **leaves(tensors)), y[:5])  # so a rollout and the step that learns from it agree
    assert torch.equal(op.with_routing(x[:5], return_scores=True, **leaves(tensors))[0], y[:5])


def test_training_chooses_the_experts_that_inference_does(machine):
    op = machine.compile(SMALL)
    tensors = machine.inputs(op, 3)
    ids, _, logits = op.route(**only(tensors, op, "route"), return_logits=True)
    _, trained, same_logits, _ = op.with_routing(**leaves(tensors), return_scores=True)
    assert torch.equal(ids, trained) and torch.equal(logits, same_logits)


@pytest.mark.parametrize("spec", [WIDE, SPECS["deepseek-v3"]], ids=["rows", "weights"])
def test_offsets_past_31_bits_are_wide(spec):
    definition = Definition(spec)
    entry = full_backward(definition.graph(), BF16)
    plan = definition.plan(entry, usual_layouts(definition.graph(entry), BF16), load_target("h100"), MAX_TOKENS)
    nodes = walk(*(expr for kernel in plan.program.kernels for expr in exprs(kernel.body)))
    offsets = [node.args[0] for node in nodes if isinstance(node, Pointer) and node.buffer.extent(MAX_TOKENS) > 2**31]
    assert offsets and {offset.dtype for offset in offsets} == {I64}


def test_rows_past_31_bits(gpu):
    op = gpu.compile(WIDE)
    tensors = gpu.inputs(op, 256, entry="experts")
    expected = gradients(op.experts, tensors)
    idle = ("x", "ids", "gates")  # tokens of zeros go first, and take expert 0's rows
    long = {name: pad(tensors[name], (0, 0, MAX_TOKENS - 256, 0)) for name in idle}
    found = gradients(lambda **given: op.experts(**given)[-256:], tensors | long)
    for name, gradient in expected.items():
        got = found[name][-256:] if name in idle else found[name]
        assert (got.double() - gradient).norm() <= 2 * TOLERANCE[torch.bfloat16] * gradient.double().norm(), name


@slow
def test_the_commands(tmp_path, capsys):
    SMALL.save(path := tmp_path / "layer.toml")
    found = {}
    for command, *options in (["compile"], ["check"], ["bench", "--peers", "transformers-grouped_mm"]):
        assert main([command, str(path), "--backward", "--target", "h100", "--tokens", "3", "--json", *options]) == 0
        found[command] = json.loads(capsys.readouterr().out)
    assert "moec_outer" in [kernel["name"] for kernel in found["compile"]["kernels"]]
    assert found["check"]["calls"][0]["gradients"].keys() == {"x", "router", "gate_up", "down"}
    forward, backward = found["bench"]["results"]
    assert [row["status"] for row in (*forward["rows"], *backward["rows"])] == ["ok"] * 6
    assert forward["rows"][0]["saved_bytes"] < forward["rows"][2]["saved_bytes"]
    assert backward["work"]["layer"]["flops"] == 2 * forward["work"]["layer"]["flops"]
