"""Calls as programs really make them: with slices, odd routings, and layers at the edge of what a spec allows."""

import builtins
import itertools
import re
import tempfile

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import moec
from moec.errors import InputError
from moec.ir import TOKEN, Dim, TopK, tensor
from moec.ir.dtype import F32
from moec.ir.expr import Var, substitute, terms
from moec.ir.interpret import top_k
from moec.runtime.call import cached_plan
from moec.runtime.check import TOLERANCE, compare_gradients, misrouted, random_inputs, reference
from tests.support import ROOT
from tests.support.machines import SMALL, TOKENS, assert_exact, only, sample_on_cpu

HASHED = SMALL.replace(select="hash")


@pytest.mark.parametrize("batch", [1, 3])
def test_a_growing_sequence_builds_once(simulated, batch):
    op = simulated.compile(HASHED)
    tensors = simulated.inputs(op, batch)
    op(**tensors)
    plans = cached_plan.cache_info().misses
    for length in range(2, 7):
        h, tokens = torch.randn(batch, length, SMALL.hidden).bfloat16(), torch.randint(1000, (batch, length))
        for last in (-1, slice(-1, None)):
            step = tensors | {"x": h[:, last], "token_ids": tokens[:, last]}
            assert_exact(op, step, op(**step))
    assert cached_plan.cache_info().misses == plans


@pytest.mark.parametrize("keyword", ["ids", "gates", "residual"])
def test_tokens_in_another_order_are_refused(simulated, keyword):
    op = simulated.compile(SMALL)
    flat = simulated.inputs(op, 12, entry="experts", given=["residual"])
    flat["x"] = flat["x"].view(2, 3, 2, -1)
    expected = op.experts(**flat)
    for leading in [(2, 3, 2), (6, 2), (2, 6), (1, 12)]:
        assert torch.equal(op.experts(**flat | {keyword: flat[keyword].view(*leading, -1)}), expected)
    for leading in [(3, 2, 2), (2, 2, 3), (4, 3), (3, 4)]:
        with pytest.raises(InputError, match=f"`{keyword}` has shape"):
            op.experts(**flat | {keyword: flat[keyword].view(*leading, -1)})


def test_a_token_past_the_hash_table_is_nan_and_a_negative_one_is_padding(machine, family):
    sample_on_cpu(machine, family != "decode")
    op = machine.compile(HASHED, family)
    tensors = machine.inputs(op, TOKENS[family])
    clean = op(**tensors)
    tensors["token_ids"][:2] = torch.tensor([len(tensors["hash_table"]), -100])
    ids, gates = op.route(**only(tensors, op, "route"))
    for y in (op(**tensors), op.experts(ids=ids, gates=gates, **only(tensors, op, "experts"))):
        assert y[0].isnan().all() and not y[1].any()
        torch.testing.assert_close(y[2:], clean[2:], atol=1e-2, rtol=1e-2)


def test_a_layer_with_no_vocabulary_shows_a_late_token(simulated):
    layer = simulated.module(HASHED).eval().requires_grad_(False)
    y = layer(torch.randn(3, SMALL.hidden).bfloat16(), token_ids=torch.tensor([151_935, 5, 2**40]))
    assert y.isnan().all(-1).tolist() == [True, False, True]


@pytest.mark.parametrize("tokens", [1, 13])
def test_more_slots_than_experts(machine, tokens):
    op = machine.compile(SMALL.replace(experts=2))
    tensors = machine.inputs(op, tokens, entry="experts")
    ids = torch.rand(tokens, 6).argsort(-1)
    tensors |= machine.move({"ids": ids.where(ids < 2, -1), "gates": torch.rand(tokens, 6)})
    assert_exact(op, tensors, op.experts(**tensors), "experts")
    if machine.simulate:
        assert max(compare_gradients(op, tensors, "experts").values()) <= 2 * TOLERANCE[torch.bfloat16]
    with pytest.raises(InputError, match="1 to 32 slots"):
        op.experts(**tensors | {"ids": tensors["ids"].repeat(1, 6)})


def test_a_deeply_nested_activation_is_differentiated(simulated):
    op = simulated.compile(SMALL.replace(activation="silu(" * 40 + "g" + ")" * 40 + " * u"))
    assert max(compare_gradients(op, simulated.inputs(op, 13, torch.float32)).values()) <= 2e-5


def test_long_chains_of_expressions():
    a, b = Var("a", F32), Var("b", F32)
    chain, same = a, b
    for _ in range(3000):
        chain, same = chain * chain, same * same
    assert substitute(chain, {a: b}) is same
    assert len(terms(chain, "mul")) == 3001


@pytest.mark.parametrize(("experts", "groups"), [(1024, (512, 256)), (120, (2, 1, 40))], ids=["kept", "best"])
def test_many_kept_groups_or_many_scores_in_each(machine, experts, groups):
    spec = moec.LayerSpec(hidden=16, intermediate=16, experts=experts, top_k=2, groups=groups, select="logits")
    op = machine.compile(spec)
    tensors = only(machine.inputs(op, 4), op, "route")
    # Small whole logits, so that many groups tie exactly. The last token's are all negative.
    tensors["x"].copy_(torch.eye(4, 16))
    tensors["router"].copy_(torch.randint(-3, 4, (experts, 16)))[:, 3] -= 9
    tensors["router"][:, 2] = 0
    expected = top_k(tensors["router"].T[:4].double(), 2, spec.group_rule)
    assert torch.equal(op.route(**tensors)[0], expected)


RECORDERS = {
    "export": lambda layer, x: torch.export.export(layer, (x,)).module(),
    "strict": lambda layer, x: torch.export.export(layer, (x,), strict=True).module(),
    "decomposed": lambda layer, x: torch.export.export(layer, (x,)).run_decompositions().module(),
    "jit": lambda layer, x: torch.jit.trace(layer, x),
    "make_fx": lambda layer, x: make_fx(layer)(x),
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("recorder", RECORDERS)
def test_gradients_flow_through_a_program_that_was_recorded_without_them(simulated, recorder):
    if recorder == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch no longer has jit.trace")
    layer, x = simulated.module(SMALL, torch.float32).eval().requires_grad_(False), torch.randn(3, SMALL.hidden)
    program = RECORDERS[recorder](layer, x)
    assert torch.equal(program(x), layer(x))
    x.requires_grad_()
    found, expected = (torch.autograd.grad((x + run(x)).square().sum(), x)[0] for run in (program, layer))
    assert torch.equal(found, expected)


def test_balancing_losses_are_not_exported(simulated):
    with pytest.raises(InputError, match="cannot hold balancing losses"):
        torch.export.export(simulated.module(SMALL, torch.float32, losses=moec.Losses(z=1)), (torch.randn(3, 64),))


@pytest.mark.parametrize("losses", [None, moec.Losses(z=1)], ids=["plain", "losses"])
def test_torch_func(simulated, losses):
    layer, x = simulated.module(SMALL, torch.float32, losses=losses), torch.randn(2, 3, SMALL.hidden)
    weights = dict(layer.named_parameters())

    def loss(weights, x):
        y = torch.func.functional_call(layer, weights, x)
        return y.square().sum() + (moec.aux_loss(layer) if losses else 0)

    expected = [torch.autograd.grad(loss(weights, one), list(weights.values())) for one in x]
    moec.expert_load(layer, reset=True)
    torch.testing.assert_close(tuple(torch.func.grad(loss)(weights, x[0]).values()), expected[0])
    each = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, x)
    torch.testing.assert_close(list(each.values()), [torch.stack(parts) for parts in zip(*expected, strict=True)])
    assert layer.expert_load().counts.sum() == 9 * SMALL.top_k

    layer.eval()
    mapped = torch.func.vmap(layer, 1, 1)(x)
    torch.testing.assert_close(mapped, layer(x))
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), layer.down) for y in (mapped, layer(x))))
    with torch.no_grad():
        torch.testing.assert_close(torch.func.vmap(layer)(x), layer(x))
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        torch.func.grad(lambda x: torch.func.grad(lambda x: layer(x).sum())(x).sum())(x)
    with pytest.raises(NotImplementedError, match="reverse-mode"):
        torch.func.jacfwd(layer)(x[0, 0])


@pytest.mark.parametrize("left", [0, 64])
def test_a_freed_weight_is_refused(machine, left):
    op = machine.compile(SMALL)
    tensors = machine.inputs(op, 3)
    op(**tensors)
    tensors["down"].untyped_storage().resize_(left)
    for x in (tensors["x"], tensors["x"].repeat(1, 2)[:, ::2]):  # a kind of call that is known, and a new one
        with pytest.raises(InputError, match=f"`down` has shape .* its storage holds {left} bytes"):
            op(**tensors | {"x": x})


def test_the_routing_check_holds_where_groups_tie():
    rule = TopK((tensor("keys", TOKEN, Dim("choice", 8)),), 2, (4, 2, 1))
    keys = torch.tensor([[9.0, 1, 5, 4, 5, 2, 3, 3]], dtype=torch.float64)  # the second and third groups tie
    wrong = {
        ids: misrouted(rule, keys, torch.tensor([ids])) for ids in itertools.product((99, -5, *range(8)), repeat=2)
    }
    assert {ids for ids in wrong if not wrong[ids]} == {(0, 2), (2, 0), (0, 4), (4, 0)}


def test_an_overflow_inside_fp16_shows(machine):
    op = machine.compile(SMALL)
    tensors = machine.inputs(op, 3, torch.float16)
    tensors["x"][0] *= 1000
    tensors["down"] *= 1e-3
    y, (expected, _) = op(**tensors), reference(op, tensors)
    assert expected.abs().max() < 65504 and not y[0].isfinite().any() and y[1:].isfinite().all()


def test_the_slope_at_a_clamps_edge_is_that_of_the_stored_value(simulated):
    op = simulated.compile(SMALL.replace(activation="clamp(g, max=1) * u"))
    tensors = simulated.inputs(op, 13)
    tensors["x"][:, :2] = 1
    tensors["gate_up"][:, : SMALL.intermediate] = torch.tensor(
        [1, 2**-10, *[0] * 62]
    )  # g is just over 1, and stores as 1
    assert max(compare_gradients(op, tensors).values()) <= 2 * TOLERANCE[torch.bfloat16]
    op(**tensors | {"gate_up": (weight := tensors["gate_up"].requires_grad_())}).sum().backward()
    assert weight.grad[:, : SMALL.intermediate].any()


def test_a_cpu_build_needs_no_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", "/dev/full")
    op = moec.compile(SMALL.replace(hidden=7), "cpu")
    assert_exact(op, random_inputs(op.definition.graph(), 1, torch.float32))


def test_the_manuals_errors_are_imported_from_moec():
    named = {
        name for page in (ROOT / "docs").glob("*.md") for name in re.findall(r"\b[A-Z]\w+Error\b", page.read_text())
    }
    own = {name for name in vars(moec.errors) if name.endswith("Error")}
    assert named - set(dir(builtins)) <= own <= set(moec.__all__)
    assert all(getattr(moec, name) is getattr(moec.errors, name) for name in own)
