"""A back end's pipeline names a pass that is missing or misplaced."""

from dataclasses import replace

import pytest

from moec.backends.cpu.pipeline import PIPELINE
from moec.backends.cuda.pipeline import triton_pipeline, tvm_pipeline
from moec.errors import IRError
from moec.ir.dtype import BF16
from moec.ir.target import load_target
from moec.runtime.definition import Definition
from moec.runtime.layout import usual_layouts
from tests.support.machines import SMALL

PIPELINES = {"triton": triton_pipeline(load_target("h100")), "tvm": tvm_pipeline(), "cpu": PIPELINE}


@pytest.mark.parametrize("pipeline", PIPELINES.values(), ids=PIPELINES)
def test_a_missing_pass_is_named(pipeline):
    for dropped in pipeline.passes:
        with pytest.raises(IRError, match=f"`{dropped.name}` is missing"):
            replace(pipeline, passes=tuple(step for step in pipeline.passes if step is not dropped))


@pytest.mark.parametrize(
    ("backend", "first", "second"),
    [
        ("triton", "box_loads", "linearise"),
        ("triton", "pair_dots", "box_loads"),
        ("triton", "linearise", "hoist"),
        ("tvm", "box_loads", "linearise"),
        ("tvm", "specialise_warps", "map_threads"),
        ("cpu", "find_products", "hoist"),
    ],
)
def test_a_misplaced_pass_is_named(backend, first, second):
    passes = {step.name: step for step in PIPELINES[backend].passes}
    passes[first], passes[second] = passes[second], passes[first]
    with pytest.raises(IRError, match=f"must run before `{second}`|`{first}` must run before"):
        replace(PIPELINES[backend], passes=tuple(passes.values()))


def test_an_emitter_refuses_a_node_that_it_cannot_spell():
    definition, steps = Definition(SMALL), {}
    definition.plan(
        "forward", usual_layouts(definition.graph(), BF16), load_target("h100"), 1, observe=steps.setdefault
    )
    with pytest.raises(IRError, match="triton: kernel router still holds a Load"):
        replace(PIPELINES["triton"], passes=(), needs=())(steps["tile"])
