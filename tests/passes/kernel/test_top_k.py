"""Decode's top-k, which each warp of a product's block works out by itself."""

import math

import pytest
import torch

import moec
from moec.ir.dtype import BF16
from moec.ir.interpret import top_k
from moec.ir.target import load_target
from moec.runtime.definition import Definition
from moec.runtime.layout import usual_layouts
from tests.support.machines import SIMULATED_TVM

ROUTERS = {
    "whole pieces": (128, 8, None),
    "an overlapping piece": (60, 4, None),
    "the most steps": (512, 10, None),
    "groups of a warp": (256, 8, (8, 4, 2)),
    "narrow groups": (160, 6, (8, 3)),
    "wide groups": (120, 3, (3, 2, 3)),
}


def chosen_and_expected(machine, experts, k, groups):
    spec = moec.LayerSpec(hidden=16, intermediate=16, experts=experts, top_k=k, groups=groups, select="logits")
    op = machine.compile(spec, "decode")
    tensors = machine.inputs(op, 4, given=["router_logits"])
    # Small whole logits, so that many tie. One token's all do, one's are all negative, and one's are mostly -inf.
    logits = torch.randint(-3, 4, (4, experts), generator=torch.Generator().manual_seed(0)).float()
    logits[1], logits[2], logits[3, :-2] = 0, logits[2] - 9, -math.inf
    tensors["router_logits"] = logits.to(machine.device)
    return op.with_routing(**tensors)[1].cpu(), top_k(logits.double(), k, spec.group_rule)


@pytest.mark.parametrize("router", ROUTERS)
def test_ties_go_to_the_lowest_id(machine, router):
    if machine.name == "cpu":
        pytest.skip("a CPU has no warps")
    assert torch.equal(*chosen_and_expected(machine, *ROUTERS[router]))


def test_through_tvm():
    assert torch.equal(*chosen_and_expected(SIMULATED_TVM, *ROUTERS["wide groups"]))


@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "deepseek-v3"])
def test_no_barrier_comes_before_the_weights(name):
    definition = Definition(moec.LayerSpec.load(name))
    plan = definition.plan("forward", usual_layouts(definition.graph(), BF16), load_target("h100"), 1)
    assert [report.facts["barriers_before_weights"] for report in plan.executable.report(1)[1:]] == [0, 0]
