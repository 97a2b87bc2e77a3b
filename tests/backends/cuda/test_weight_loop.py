"""The counts of a kernel's loop over its weights, on kernels whose answers are known."""

from dataclasses import replace

import pytest

import moec
from moec.backends.cuda.build import build
from moec.backends.cuda.launch import TensorMapParam
from moec.backends.cuda.weight_loop import weight_loop
from moec.ir.dtype import BF16, I32
from moec.ir.target import load_target
from moec.runtime.definition import Definition
from moec.runtime.layout import usual_layouts
from tests.support.machines import slow
from tests.support.small_kernels import gemm, kernel, pointer


def streaming(before="", step="total += block", dtype=BF16, options=""):
    body = f"""
    i = tl.arange(0, 2048)
    total = tl.load(x + i)
    {before}
    for k in tl.range(0, tl.num_programs(0){options}):
        block = tl.load(w + k * 2048 + i).to(tl.float32)
        {step}
    tl.store(x + i, total)
    """
    return kernel(body, pointer("x"), pointer("w", dtype))


def counted(source, weights="w"):
    return weight_loop(source, build(source), [weights])


def test_a_plain_loop_awaits_its_own_loads():
    found = counted(streaming(step="total += block; tl.debug_barrier()", before="tl.debug_barrier()"))
    trips = found.loop_barriers  # the assembler may unroll it
    assert found.awaited_loads == 2 * trips and found.barriers_before_weights == 1 and found.loop_calls == 0
    assert found.block_bytes_in_flight == 4096 and 2 <= found.instructions_per_weight < 4  # unpack, add


def test_a_pipelined_loop_awaits_none_and_has_more_in_flight():
    found = counted(streaming(options=", num_stages=4"))
    assert found.awaited_loads == 0 and found.block_bytes_in_flight == 3 * 4096


def test_calls_count_even_where_they_are_skipped():
    assert counted(streaming(step="total = tl.div_rn(total, block)")).loop_calls >= 16


def test_a_word_holds_eight_weights():
    assert counted(streaming(dtype=I32)).instructions_per_weight < 3 / 8


def test_each_operand_of_a_product_is_told_from_the_other():
    source = gemm(64, 128, flatten=False, stages=4)
    assert counted(source, "w").block_bytes_in_flight == 3 * 128 * 64 * 2
    assert counted(source, "x").block_bytes_in_flight == 3 * 64 * 64 * 2
    assert counted(source, "y") is None


def test_a_box_in_several_pieces_counts_whole_and_a_map_may_come_first():
    body = """
    total = tl.zeros((64, 16), tl.float32)
    for k in tl.range(0, 4096, 128):
        total = tl.dot(w.load([0, k]), x.load([0, k]).T, total)
    tl.store(y + tl.arange(0, 64)[:, None] * 16 + tl.arange(0, 16), total)
    """
    source = kernel(body, TensorMapParam("x", BF16, (16, 128)), TensorMapParam("w", BF16, (64, 128)), pointer("y"))
    assert counted(source).block_bytes_in_flight == 2 * 64 * 128 * 2


@slow
@pytest.mark.parametrize("backend", ["triton", "tvm"])
def test_a_report_has_them_for_each_launch(backend):
    definition, target = Definition(moec.LayerSpec(2048, 768, 128, 8), backend=backend), load_target("h100")
    executable = definition.plan("forward", usual_layouts(definition.graph(), BF16), target, 32768).executable
    *_, up, down, combine = (report.facts for report in executable.report(32768))
    for facts in (up, down):
        assert facts["blocks_per_sm"] == 1 and facts["bytes_in_flight"] >= 2**16 and facts["loop_calls"] == 0
    assert combine["instructions_per_weight"] is None and combine["blocks_per_sm"] > 1
    executable.target = replace(target, processors=264)
    assert executable.report(32768)[-2].facts["bytes_in_flight"] == down["bytes_in_flight"] // 2
