"""Random specs, schedules and layouts against the interpreter. MOEC_FUZZ=N tries N fresh calls in each family."""

import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, reject, settings
from machines import SMALL, TOKENS, assert_exact, only
from strategies import calls, laid_out

from moec.errors import TargetError
from moec.runtime.check import compare

FUZZ = int(os.environ.get("MOEC_FUZZ", 0))
EXAMPLES = {"simulated": 12, "gpu": 5, "cpu": 3}  # a build takes longer than a simulation


def test_random_calls_match_the_interpreter(machine, family):
    @settings(
        max_examples=FUZZ or EXAMPLES[machine.name],
        derandomize=not FUZZ,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(calls(family))
    def check(call):
        op = machine.compile(call.spec, schedule=call.schedule)
        tensors = laid_out(machine.inputs(op, call.tokens, call.dtype, given=call.given, seed=call.seed), call.layout)
        try:
            assert_exact(op, tensors)
        except TargetError as error:
            if "bytes of shared memory" not in str(error):
                raise
            reject()

    check()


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
