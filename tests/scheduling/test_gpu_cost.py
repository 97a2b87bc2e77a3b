"""The GPU cost model against vLLM's published times. Those tests skip where ../shared has no such file."""

import json
import os
import statistics
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from bench import fit, published
from bench.published import Cell, Sizes
from bench.vllm_launches import TABLES, default_tile, launches, predicted_us, tuned_tile
from moec.ir.schedule import TritonTiling
from moec.scheduling.gpu_constants import FITTED, PRIOR
from tests.support import ROOT

TIMES = ROOT.parent / "shared" / "peer-times.csv"
# vLLM 0.24.0's wheel. Without it, the few layers that have a tuned table get the default tiles too.
VLLM = Path(os.environ["MOEC_VLLM_WHEEL"]) if os.environ.get("MOEC_VLLM_WHEEL") else None
QWEN3 = Sizes(2048, 768, 128, 8)

needs_times = pytest.mark.skipif(not TIMES.exists(), reason="no published times")


@needs_times
def test_held_out_shapes_are_predicted_within_15_percent():
    seen, held = fit.split(published.read(TIMES))
    assert {one.cell.sizes for one in seen}.isdisjoint(one.cell.sizes for one in held)
    errors = fit.Sample(held, VLLM).errors(FITTED)
    assert list(errors) == [(gpu, weights) for gpu in ("h100", "h200") for weights in ("bf16", "fp8")]
    for key, found in errors.items():
        assert len(found) >= 20 and statistics.median(found) <= 0.15, key


@needs_times
@pytest.mark.skipif(VLLM is None, reason="the fit reads vLLM's tables: set MOEC_VLLM_WHEEL")
def test_the_constants_are_those_of_the_fit():
    pytest.importorskip("scipy")
    constants, _ = fit.fit(fit.Sample(fit.split(published.read(TIMES))[0], VLLM))
    assert vars(constants) == pytest.approx(vars(FITTED), rel=0.02)


def test_the_fit_finds_the_constants_that_made_the_times():
    pytest.importorskip("scipy")
    true = replace(FITTED, launch=4.0, cache_gb_per_sm=55.0, fp8_step=0.5, gather_share=0.5, sm_sharpness=6.0)
    cells = [
        Cell("h100", weights, sizes, tokens)
        for weights in ("bf16", "fp8")
        for sizes in (QWEN3, Sizes(4096, 256, 8, 2))
        for tokens in (1, 16, 256, 1024, 16384)
    ]
    times = [predicted_us(cell, launches(cell, default_tile(cell)), true) for cell in cells]
    sample = fit.Sample([published.Measurement(cell, "", "", us, 0) for cell, us in zip(cells, times, strict=True)])
    assert abs(sample.ratios(PRIOR) - 1).max() > 0.2
    assert vars(fit.fit(sample)[0]) == pytest.approx(vars(true), rel=0.02)


@pytest.mark.parametrize(
    ("weights", "sizes", "tokens", "kinds"),
    [
        ("bf16", QWEN3, 4, "select gather_gemm map grouped_gemm combine"),
        ("bf16", QWEN3, 8, "select count map gather_gemm map grouped_gemm combine"),
        ("fp8", QWEN3, 8, "select map count map gather_gemm map grouped_gemm combine"),
        ("bf16", Sizes(4096, 14336, 8, 2), 8, "select count gather_gemm map grouped_gemm combine"),
    ],
)
def test_vllms_launches(weights, sizes, tokens, kinds):
    cell = Cell("h100", weights, sizes, tokens)
    assert [launch.problem.kind for launch in launches(cell, default_tile(cell))] == kinds.split()


def test_tiles_come_from_the_nearest_entry_of_a_table(tmp_path):
    def config(rows):
        sizes = {"BLOCK_SIZE_M": rows, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 256, "GROUP_SIZE_M": 2}
        return {**sizes, "num_warps": 8, "num_stages": 5}

    wheel, name = tmp_path / "vllm.whl", "E=128,N=768,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,128].json"
    with zipfile.ZipFile(wheel, "w") as file:
        file.writestr(f"{TABLES}/{name}", json.dumps({"triton_version": "3.6", "1": config(16), "100": config(32)}))
    cell = Cell("h200", "fp8", QWEN3, 64)
    assert tuned_tile(cell, wheel) == TritonTiling(32, 64, 128, warps=8, stages=5, group=2)
    assert tuned_tile(cell._replace(gpu="h100"), wheel) is None
    with pytest.raises(FileNotFoundError, match="holds no"):
        tuned_tile(cell, tmp_path)
