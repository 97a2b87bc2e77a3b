"""Products of a few rows as the diagonal of a matrix product."""

import numpy as np
import pytest

import moec
from moec.backends.cuda.triton.ptx_model import quotient
from moec.ir.dtype import BF16
from moec.ir.schedule import Schedule, TritonTiling
from moec.ir.target import load_target
from moec.runtime.definition import Definition
from moec.runtime.layout import usual_layouts
from tests.support.machines import assert_exact
from tests.support.passes import kernel, steps

# Ten runs and three, which no step divides; three slots in a lane of four; and a shared expert with no slots.
RAGGED = moec.LayerSpec(1280, 384, 8, 3, shared=256)
LAYERS = {
    "fp8 products": RAGGED.quantized("fp8", "fp8"),
    "int4": RAGGED.quantized("int4_128_zp"),
    "mxfp4 in runs of 64": moec.LayerSpec(320, 192, 8, 4).quantized("mxfp4"),
    "bf16": moec.LayerSpec(640, 128, 8, 2, shared=128),
}


def batched(rows):
    up, down = (TritonTiling(rows, cols, depth, stages=3, swap=True) for cols, depth in ((64, 512), (32, 256)))
    return Schedule("decode", {"gather_gemm": up, "grouped_gemm": down})


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("tokens", "rows"), [(1, 1), (3, 2)])
def test_they_meet_the_contract(machine, name, tokens, rows):
    if machine.name == "cpu" or machine.backend == "tvm":
        pytest.skip("only Triton's kernels batch their products")
    op = machine.compile(LAYERS[name], schedule=batched(rows))
    assert_exact(op, machine.inputs(op, tokens))


def test_slots_and_runs_make_the_batch():
    tiling = {"rows": 1, "cols": 8, "depth": 256, "swap": True}
    text = kernel(steps(moec.LayerSpec(128, 512, 8, 4), "decode", grouped_gemm=tiling)["tile"], "grouped_gemm")
    assert "over %within<128>" in text and "over %weight<64> into %hidden<8>, %slot<4>, %inner_run<2>" in text


def test_fp8_decode_is_within_its_budgets():
    definition = Definition(moec.LayerSpec.load("deepseek-v3", weights="fp8"))
    plan = definition.plan("forward", usual_layouts(definition.graph(), BF16), load_target("h100"), 1)
    _, *products = plan.executable.report(1)
    for report in products:
        facts = report.facts
        assert facts["instructions_per_weight"] <= 3 and facts["loop_calls"] == 0 and not facts["spills"]
        assert facts["barriers_before_weights"] <= 4 and facts["bytes_in_flight"] >= 32768 and report.blocks >= 120


@pytest.mark.parametrize("reciprocal_error", [-1, 0, 1])
def test_the_quotient_of_an_activations_peak_is_correctly_rounded(reciprocal_error):
    """For every bf16 peak that is allowed, and some of fp32's between them."""
    peaks = np.arange(27 << 23, 255 << 23, 1 << 16, dtype=np.uint32)
    peaks = np.concatenate(
        [peaks, peaks + np.random.default_rng(0).integers(1 << 16, size=len(peaks), dtype=np.uint32)]
    )
    most = np.full(len(peaks), 448, np.float32)
    found = quotient(most.view(np.uint32), peaks, reciprocal_error)
    assert np.array_equal(found.view(np.float32), most / peaks.view(np.float32))
