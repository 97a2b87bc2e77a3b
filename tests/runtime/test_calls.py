"""Calls as programs really make them: with slices, odd routings, and layers at the edge of what a spec allows."""

import pytest
import torch

import moec
from moec.errors import InputError
from moec.ir.dtype import F32
from moec.ir.expr import Var, substitute, terms
from moec.ir.interpret import top_k
from moec.runtime.call import cached_plan
from moec.runtime.check import TOLERANCE, compare_gradients
from tests.support.machines import SMALL, TOKENS, assert_exact, only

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
