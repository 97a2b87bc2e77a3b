"""The times that `moec compile` predicts."""

import json
import math
from dataclasses import replace
from functools import cache

import pytest
from typer.testing import CliRunner

from moec.cli import app
from moec.ir.dtype import BF16
from moec.ir.problem import GROUPED_KINDS
from moec.ir.target import load_target
from moec.runtime.definition import Definition
from moec.runtime.entry import full_backward
from moec.runtime.layout import usual_layouts
from moec.scheduling.gpu_constants import FITTED
from moec.scheduling.gpu_cost import NEVER, cost
from moec.scheduling.job import Job, Structure
from moec.scheduling.predict import launch_times
from moec.spec import LayerSpec
from tests.support.machines import slow

H100 = load_target("h100")
INSTRUCTION_SETS = {
    "bf16": {},
    "fp8": {"weights": "fp8", "activations": "fp8"},
    "int4": {"weights": "int4"},
    "shared": {"shared": 1536},
}


def spec_of(form):
    return LayerSpec.load("qwen3-30b-a3b").replace(**INSTRUCTION_SETS[form])


@cache
def planned(form, tokens, backward=False, backend="auto"):
    definition = Definition(spec_of(form), backend=backend)
    entry = full_backward(definition.graph(), BF16) if backward else "forward"
    return definition.plan(entry, usual_layouts(definition.graph(entry), BF16), H100, tokens)


def times(plan, tokens, **options):
    return launch_times(plan.problems, plan.schedule, H100, tokens, **options)


@pytest.mark.parametrize(("tokens", "backward"), [(1, False), (64, False), (16384, False), (16384, True)])
@pytest.mark.parametrize("form", INSTRUCTION_SETS)
def test_a_time_lies_between_the_floor_and_a_few_times_that(form, tokens, backward):
    spec, plan = spec_of(form), planned(form, tokens, backward)
    weights = 3 * spec.hidden * spec.intermediate
    size = {"fp8": 1, "int4": 0.5}.get(form, 2)
    rate = H100.flops * (2 if form == "fp8" and not backward else 1)
    moved = min(spec.experts, tokens * spec.top_k) * weights * size / (H100.bandwidth * FITTED.read_rate)
    floor = 1e6 * max(moved, 2 * tokens * spec.top_k * weights / rate)
    found = times(plan, tokens, even=True)
    assert len(found) == len(plan.program.kernels) and min(found) > FITTED.launch
    assert floor < sum(found) < 6 * floor + 20


def test_problems_that_share_a_launch_pay_for_one():
    plan = planned("bf16", 16384)
    apart = [[problem] for problems in plan.problems for problem in problems]
    added = sum(launch_times(apart, plan.schedule, H100, 16384)) - sum(times(plan, 16384))
    assert len(apart) > len(plan.problems)
    assert added == pytest.approx((len(apart) - len(plan.problems)) * FITTED.launch)


def test_a_problem_whose_products_are_launched_apart_is_counted_once():
    plan = planned("shared", 16384)
    (up,), *_ = (problems for problems in plan.problems if len(problems[0].products) == 2)
    once, twice = (sum(launch_times([[up]] * count, plan.schedule, H100, 16384)) for count in (1, 2))
    assert twice == pytest.approx(once + FITTED.launch)


def test_dependent_launch_shortens_all_launches_but_the_first():
    plan = planned("bf16", 1)
    usual, early = times(plan, 1), times(replace(plan, schedule=replace(plan.schedule, dependent=True)), 1)
    assert early[0] == usual[0]
    assert all(0 < late - soon < FITTED.launch for late, soon in zip(usual[1:], early[1:], strict=True))


def test_a_tiling_that_the_model_rules_out_has_a_time_too():
    plan = planned("bf16", 16384)
    schedule = plan.schedule.with_tiling("grouped_gemm", stages=16)
    (down,) = (problem for problems in plan.problems for problem in problems if problem.kind == "grouped_gemm")
    assert cost(Job(down, H100, 16384), Structure.of(schedule), schedule.tiling(down)) == NEVER
    assert math.isfinite(sum(times(replace(plan, schedule=schedule), 16384)))


def test_tvms_kernels_are_priced_like_tritons():
    own, usual = (sum(times(planned("bf16", 16384, backend=backend), 16384)) for backend in ("tvm", "auto"))
    assert own == pytest.approx(usual, rel=0.15)


def test_even_routing_hits_more_experts_than_random_routing():
    plan = planned("bf16", 16)
    assert sum(times(plan, 16, even=True)) > 1.3 * sum(times(plan, 16))


@slow
@pytest.mark.parametrize(("form", "tokens"), [("bf16", 1), ("int4", 1), ("int4", 64), ("fp8", 64)])
def test_the_models_counts_are_near_the_audits(form, tokens):
    plan = planned(form, tokens)
    audits = [report.facts for report in plan.executable.report(tokens)]
    counted = times(plan, tokens, audits=audits)
    assert times(plan, tokens) == pytest.approx(counted, rel=0.2)
    slower = times(plan, tokens, audits=[{**facts, "instructions_per_weight": 100} for facts in audits])
    for problems, a, b in zip(plan.problems, counted, slower, strict=True):
        assert (b > 1.5 * a) == (problems[0].kind in GROUPED_KINDS)


def test_the_command_gives_the_sum_of_its_kernels_times():
    result = CliRunner().invoke(app, ["compile", "qwen3-30b-a3b", "--target", "h100", "--tokens", "1", "--json"])
    found, plan = json.loads(result.stdout), planned("bf16", 1)
    wanted = times(plan, 1, audits=[report.facts for report in plan.executable.report(1)])
    assert [kernel["predicted_us"] for kernel in found["kernels"]] == pytest.approx(wanted, abs=0.01)
    assert found["predicted_us"] == pytest.approx(sum(wanted), abs=0.02)
