"""The schedules that a GPU gets by default."""

from functools import partial

import pytest
import torch

import moec
from moec.ir.dtype import BF16
from moec.ir.target import load_target
from moec.runtime.check import compare
from moec.runtime.definition import Definition
from moec.runtime.layout import usual_layouts
from moec.scheduling.gpu_cost import cost
from moec.scheduling.gpu_space import outlines, tilings
from moec.scheduling.job import Job, Structure
from moec.spec import PRESETS
from tests.support.machines import EVERYTHING, SIMULATED, SIMULATED_TVM, assert_exact, schedule_in, slow

H100 = load_target("h100")


def best(spec, tokens, target=H100):
    return outlines(Definition(spec).work(BF16, target), target, tokens)[0]


def own_tiling(schedule, problem):
    return [schedule.tiling(problem)]


def fitted_time(work, schedule, tokens, choices):
    """With the best of `choices(problem)` for each problem."""
    structure = Structure.of(schedule)
    problems = work.problems(schedule.sorts)
    return sum(min(cost(Job(one, H100, tokens), structure, tiling) for tiling in choices(one)) for one in problems)


@pytest.mark.parametrize("name", PRESETS if EVERYTHING else ["qwen3-30b-a3b", "deepseek-v3", "gpt-oss-120b"])
def test_the_fitted_constants_find_no_schedule_over_6_percent_faster_than_the_default(name):
    work = Definition(moec.LayerSpec.load(name)).work(BF16, H100)
    for tokens in (1, 16, 512, 16384):
        default, *_ = options = outlines(work, H100, tokens)
        least = min(
            fitted_time(work, one, tokens, partial(tilings, schedule=one, target=H100, tokens=tokens))
            for one in options
        )
        assert fitted_time(work, default, tokens, partial(own_tiling, default)) <= 1.06 * least, tokens


def test_fp8_prefills_down_has_one_warpgroup_in_a_block():
    schedule = best(moec.LayerSpec.load("deepseek-v3"), 16384)
    down = schedule.of_kind("grouped_gemm")
    assert (schedule.height, down.rows, down.cols, down.warps) == (128, 64, 128, 4)


@pytest.mark.parametrize("tokens", [20, 130, 290])
def test_two_blocks_share_a_row_tile_whose_second_half_may_be_empty(tokens):
    spec = moec.LayerSpec(hidden=256, intermediate=256, experts=3, top_k=2, shared=128).quantized("fp8", "fp8")
    options = outlines(Definition(spec).work(BF16, H100), H100, 4096)
    schedule = next(one for one in options if one.height == 128)
    assert schedule.of_kind("grouped_gemm").rows == 64
    op = SIMULATED.compile(spec, schedule=schedule)
    found = compare(op, SIMULATED.inputs(op, tokens, torch.bfloat16))
    assert found.passed, found


@slow
@pytest.mark.parametrize(("name", "instructions"), [("qwen3-30b-a3b", 4.3), ("deepseek-v3", 6.5)])
def test_decodes_down_converts_an_activation_once_for_several_weights(name, instructions):
    definition = Definition(moec.LayerSpec.load(name))
    plan = definition.plan("forward", usual_layouts(definition.graph(), BF16), H100, 1)
    down = plan.executable.report(1)[-1].facts
    assert down["instructions_per_weight"] <= instructions
    assert down["bytes_in_flight"] >= 32768 and down["awaited_loads"] == 0


@slow
@pytest.mark.parametrize(
    ("runner", "weights"),
    [(SIMULATED, "model"), (SIMULATED, "fp8"), (SIMULATED, "mxfp4"), (SIMULATED_TVM, "model")],
    ids=str,
)
def test_decodes_down_is_right_with_its_columns_first(runner, weights):
    spec = moec.LayerSpec(hidden=160, intermediate=544, experts=6, top_k=3, shared=288)
    spec = spec if weights == "model" else spec.quantized(weights, "fp8" if weights == "fp8" else "model")
    schedule = schedule_in("decode", spec, "h100").with_tiling("grouped_gemm", cols=4, depth=128, stages=3, unroll=1)
    op = runner.compile(spec, schedule=schedule)
    assert_exact(op, runner.inputs(op, 3))
