"""Random specs, graphs, schedules and layouts against the interpreter: a slice of what the fuzzers run."""

import pytest
import torch

from moec.runtime.check import compare
from tests import fuzz_graphs
from tests.fuzz import fuzz
from tests.support.machines import EVERYTHING, SMALL, TOKENS, only

EXAMPLES = {"simulated": 12, "gpu": 5, "cpu": 3} if EVERYTHING else {"simulated": 4, "gpu": 5, "cpu": 1}


def test_random_calls_match_the_interpreter(machine, family):
    outcomes, failures = fuzz(machine, family, EXAMPLES[machine.name], each=2)
    assert outcomes["passed"] and not failures


def test_random_graphs_match_the_interpreter(machine):
    outcomes, failures = fuzz_graphs.fuzz(machine, range(18, 18 + 2 * EXAMPLES[machine.name]))
    assert outcomes["passed"] >= outcomes.total() / 2 and not failures


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_comparison_fails_on_a_dropped_expert(simulated, dtype):
    op = simulated.compile(SMALL)
    tensors = simulated.inputs(op, TOKENS["stream"], dtype)
    ids, gates = op.route(**only(tensors, op, "route"))
    weights = only(tensors, op, "experts")
    assert compare(op, tensors, op.experts(ids=ids, gates=gates, **weights)).passed

    assert not compare(op, tensors, op.experts(ids=ids.where(ids != ids[0, 0], -1), gates=gates, **weights)).passed
    ids[5, -1] = -1  # one token's lightest expert
    assert not compare(op, tensors, op.experts(ids=ids, gates=gates, **weights)).passed


@pytest.mark.parametrize("fill", [0.0, torch.nan])
def test_the_comparison_fails_on_an_unwritten_token(simulated, fill):
    op = simulated.compile(SMALL)
    tensors = simulated.inputs(op, TOKENS["stream"])
    y = op(**tensors)
    y[-1] = fill
    assert not compare(op, tensors, y).passed


@pytest.mark.parametrize("ignored", [{"groups": None}, {"select": "logits"}], ids=str)
def test_the_comparison_fails_on_wrong_routing(simulated, monkeypatch, ignored):
    """The output agrees with the ids that were chosen, so only the check of those ids can object."""
    spec = SMALL.replace(experts=8, score="sigmoid", groups=(4, 1), selection_bias=True)
    op, wrong = simulated.compile(spec), simulated.compile(spec.replace(**ignored))
    tensors = simulated.inputs(op, TOKENS["tile"])
    monkeypatch.setattr(op, "_text", wrong._text)
    found = compare(op, tensors)
    assert found.worst_token <= found.tolerance and found.misrouted > 0 and not found.passed
