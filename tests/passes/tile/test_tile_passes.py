"""Each pass over tile programs, on the printed IR before and after it."""

import re
from functools import cache

import pytest

import moec
from moec.ir.schedule import TvmTiling
from tests.support.layers import Sizes, layer
from tests.support.passes import EXPERTS, kernel, steps

TILE = {"rows": 64, "cols": 64, "depth": 32, "stages": 3, "box_store": True, "slices": 2}
SHORT = TILE | {"rows": 16, "depth": 64}
ADDED = "%a = linear(%x, %w)\n%b = linear(%x, %v)\n%y = map(%a, %b) { %a + %b }\nreturn %y"
INT4 = moec.LayerSpec(128, 64, 4, 2, weights="int4")


@cache
def lowered(case):
    """The name of a kernel, and the IR after each pass."""
    return {
        "triton": lambda: ("gather_gemm", steps(EXPERTS, gather_gemm=TILE)),
        "added": lambda: ("gemm", steps(ADDED, gemm=TILE)),
        "int4": lambda: ("grouped_gemm", steps(INT4, "stream", grouped_gemm=SHORT)),
        "int4 up": lambda: ("gather_gemm", steps(INT4, "stream", gather_gemm=SHORT)),
        "int4 by mma": lambda: ("grouped_gemm", steps(INT4, "stream", target="a100", grouped_gemm=SHORT)),
        "tvm": lambda: ("gather_gemm", steps(EXPERTS, backend="tvm", gather_gemm=TILE | {"warps": 8, "resident": 1})),
        "narrow": lambda: ("gemm", steps(ADDED, "stream", backend="tvm", gemm=TILE | {"rows": 16})),
        "cpu": lambda: ("gather_gemm", steps(EXPERTS, target="cpu")),
    }[case]()


@pytest.mark.parametrize(
    ("case", "name", "gone", "made"),
    [
        ("triton", "tile", r"forall", r"in_range\(%\d+, @tile_table\[%block, 2\]\)"),
        ("triton", "tile", r"reduce add", r"dot\(%\d+, @gate_up\[%\d+, 0, %inner<64>, %\d+\] over %hidden<32>\)"),
        ("added", "chain_dots", r"(?s)fold add.*fold add", r"dot\(.*\) \+ dot\("),
        ("triton", "pair_dots", r"(?s)fold add.*fold add", r"%pair<2>, %inner<64>"),
        ("int4 up", "pair_packed_dots", r"(?s)fold add.*fold add", r"@gate_up\[%\d+, %pair<2>"),
        ("int4", "pair_codes", r"%inner<64> & 7", r"fma\.rn\.bf16x2"),
        ("int4 by mma", "unpack_words", r"%inner<64> & 7", r"join\("),
        ("int4", "broadcast_scales", None, r"repeat\("),
        ("int4 up", "widen_scales", r"@gate_up_scale\[%\d+, %pair<2>", r"%next<2>"),
        ("triton", "box_loads", r"@gate_up\[", r"box\(@gate_up, start 0, shape \[4, 2, 64, 128\]"),
        ("triton", "slice_epilogues", r"store @act\[%\d+, %inner<64>", r"store @act\[%\d+, 32 \+ %inner<32>"),
        ("triton", "box_epilogues", r"store @act\[", r"store box\(@act"),
        ("triton", "linearise", r"@x\[", r"pointer\(@x, "),
        ("triton", "hoist", r"%\d+ = ", r"(?s)%x_at = pointer\(@x.*%act_acc = fold add.*at\[%x_at, step %hidden_start"),
        ("triton", "overlap_launches", None, r"\{\n +sync wait\n"),
        ("narrow", "place_products", r"dot\((%\d+|@x\[.*?\]), @w\[", r"dot\(@w\["),
        ("tvm", "stage_epilogues", r"store @act\[", r"store box\(@act"),
        ("tvm", "specialise_warps", r"dot\(", r"(?s)producer threads.*ring publish.*consumer threads.*wgmma\("),
        ("tvm", "share_registers", None, r"(?s)registers 56.*registers 224"),
        ("tvm", "map_threads", None, r"mapped %hidden<32> as \[r r r t0 t1\]"),
        ("cpu", "find_products", r"fold add|dot\(", r"product\(%\d+, @gate_up\["),
    ],
)
def test_a_pass(case, name, gone, made):
    which, found = lowered(case)
    before, after = (kernel(found[step], which) for step in (list(found)[list(found).index(name) - 1], name))
    assert re.search(made, after) and not re.search(made, before), after
    assert gone is None or (re.search(gone, before) and not re.search(gone, after)), before


def test_a_low_rank_term_accumulates_onto_the_main_product():
    text = kernel(steps(layer("lora", Sizes(128, 128)), grouped_gemm=TILE)["slice_epilogues"], "grouped_gemm2")
    assert len(re.findall(r"half0\(", text)) == 1  # of their sum, and not one of each


def test_consumers_take_tiles_in_turn():
    found = steps(EXPERTS, backend="tvm", gather_gemm=TvmTiling(64, 64, 32, warps=8, resident=1, pingpong=True))
    before, after = (kernel(found[name], "gather_gemm") for name in ("specialise_warps", "alternate_tiles"))
    assert "turn" in after and "turn" not in before
