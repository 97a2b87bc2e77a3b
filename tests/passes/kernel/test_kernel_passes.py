"""Each pass that makes or changes loop nests, on printed IR."""

import re

from tests.support.passes import EXPERTS, ROUTED, kernel, steps


def launches(text):
    return re.findall(r"kernel @(\w+)", text)


def test_a_permutation_becomes_an_index_and_an_activation_an_epilogue():
    text = kernel(steps(EXPERTS)["lower"], "act")
    assert 'problem "gather_gemm-64x2-k128-bf16"' in text
    assert "@x[floordiv(@slot_of[%row], 2), %hidden]" in text
    assert re.search(r"store @act\[%row, %inner\] = bf16\(%\d+ \* %\d+\)", text)


def test_the_counting_sort():
    text = steps(EXPERTS)["lower"]
    assert launches(text) == ["counts", "before", "row_of", "act", "out", "y"]
    assert "store @slot_of[" in kernel(text, "row_of") and "store @tile_table[" in kernel(text, "row_of")
    assert launches(steps(EXPERTS, "decode", 2)["lower"]) == ["act", "y"]


def test_top_k_takes_two_reductions_a_round():
    text = kernel(steps(ROUTED)["lower"], "chosen")
    assert text.count("reduce max %choice") == text.count("reduce min %choice") == 2


def test_a_sum_in_an_epilogue_is_stored_in_parts():
    body = '%p = linear(%x, %w)\n%z = map(%p) { %p } : model\n%total = reduce(%z) {kind = "sum"}\nreturn %z, %total'
    text = steps(body, gemm={"rows": 64, "cols": 16, "depth": 32})["lower"]
    assert "scratch @total_parts : memref<%tokens x 4 x f32" in text
    assert "store @total_parts[%token, %part]" in kernel(text, "z") and "reduce add %part in [0, 4)" in kernel(
        text, "total"
    )


def test_a_row_stays_resident():
    body = '%total = reduce(%x) {kind = "sum"}\n%y = map(%x, %total) { %x / %total } : model\nreturn %y'
    found = steps(body)
    assert launches(found["pack_launches"]) == ["row"] and "scratch" not in found["pack_launches"]
    assert len(re.findall(r"= at\[pointer\(@x,", found["hoist"])) == 1


def test_split_k():
    found = steps(ROUTED, router={"rows": 16, "cols": 16, "depth": 32, "split": 2})
    assert "reduce add %hidden in [0, 128)" in kernel(found["lower"], "logits")
    assert "reduce add %hidden in [0, 64)" in kernel(found["split_k"], "logits_part0")
    assert "@logits_part0[%token, 0, %choice] + @logits_part0[%token, 1, %choice]" in kernel(found["split_k"], "chosen")


def test_pack_launches():
    assert launches(steps(ROUTED)["pack_launches"]) == [
        *("router", "select_count", "scatter", "gather_gemm", "grouped_gemm", "combine")
    ]
    assert launches(steps(ROUTED, tokens=32)["pack_launches"])[:2] == ["router", "select_count_scatter"]
    assert launches(steps(ROUTED, "decode", 2)["pack_launches"]) == ["router", "gather_gemm", "grouped_gemm"]
