"""The CPU back end's kernels: each form, weight layout and schedule against the reference."""

import math
from dataclasses import replace

import pytest
import torch

pytest.importorskip("tvm")

import moec
import moec.ops
from moec.backends.cpu import instruction_sets
from moec.errors import TargetError
from moec.ir import graph as g
from moec.ir.dtype import BF16
from moec.ir.expr import call, maximum, minimum
from moec.ir.target import load_target
from moec.runtime.call import forget
from moec.runtime.check import TOLERANCE, compare, compare_gradients, random_inputs
from moec.runtime.layout import usual_layouts
from moec.scheduling import cpu
from tests.support.cpu_isas import runnable
from tests.support.machines import EVERYTHING, slow

# No size is a multiple of a vector, so every loop has a remainder.
SPEC = moec.LayerSpec(hidden=75, intermediate=45, experts=5, top_k=2)
TARGET = load_target("cpu")
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def routed(dtype, shares=(1, 2, 3, 7, 9), **changes):
    """Inputs for `experts` that give the experts these many rows, which reaches every height of micro-kernel."""
    op = moec.compile(replace(SPEC, top_k=1, experts=len(shares), **changes), "cpu", simulate=True)
    tensors = random_inputs(op.definition.graph("experts"), sum(shares), dtype)
    tensors["ids"] = torch.arange(len(shares)).repeat_interleave(torch.tensor(shares))[:, None]
    return op, tensors


def passes(op, tensors, entry="forward"):
    result = compare(op, tensors, entry=entry)
    assert result.passed, result
    return True


# A sample has each form in bf16, and each of the other dtypes in one form.
FORM_CASES = [
    (name, dtype)
    for name, sampled in zip(instruction_sets.INSTRUCTION_SETS, DTYPES[::-1], strict=True)
    for dtype in DTYPES
    if EVERYTHING or dtype in (torch.bfloat16, sampled)
]


@pytest.mark.parametrize(("name", "dtype"), FORM_CASES, ids=str)
def test_each_form_meets_the_contract(name, dtype, use_isa):
    use_isa(runnable(name))
    assert passes(*routed(dtype, shares=(1, 2, 3, 4, 5, 8, 9, 10, 11, 12, 13, 14)), "experts")


@slow
def test_the_avx512_form_uses_bf16_dot_products(use_isa):
    if "x86_64" not in instruction_sets.host_name():
        pytest.skip("needs an x86 host")
    use_isa(instruction_sets.INSTRUCTION_SETS["avx512"])
    definition = moec.compile(SPEC).definition
    plan = definition.plan("forward", usual_layouts(definition.graph(), BF16), TARGET, 32)
    reports = {report.name: report for report in plan.executable.report(32)}
    for name in ("moec_gather_gemm", "moec_grouped_gemm"):
        assert reports[name].facts["bf16_dots"] >= 24
        assert b"vdpbf16ps\t%zmm" in reports[name].files[".s"]
        assert reports[name].files[".o"].startswith(b"\x7fELF")
        assert b"pair_dot" in reports[name].files[".py"]


def test_a_form_that_is_unknown_or_cannot_run_is_refused(use_isa, monkeypatch):
    op, tensors = routed(torch.float32)
    use_isa(replace(instruction_sets.INSTRUCTION_SETS["portable"], flags=("warp_drive",)))
    with pytest.raises(TargetError, match="lacks warp_drive"):
        op.experts(**tensors)
    monkeypatch.setenv("MOEC_CPU_FORM", "sse")
    forget()
    with pytest.raises(TargetError, match="the instruction sets are avx512, avx2, portable"):
        op.experts(**tensors)


def among_nans(tensor, offset):
    """A copy that starts `offset` elements into a buffer, with NaN on both sides to show a stray read."""
    room = torch.full((tensor.numel() + 256,), math.nan, dtype=tensor.dtype)
    return room[offset : offset + tensor.numel()].view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("dtype", DTYPES if EVERYTHING else DTYPES[::2], ids=str)  # one of each size
def test_alignment_changes_no_bit(dtype):
    op, tensors = routed(dtype)
    expected = op.experts(**tensors)
    for offset in (1, 3, 4):
        moved = {name: among_nans(tensors[name], offset) for name in ("x", "gate_up", "down")}
        assert torch.equal(op.experts(**tensors | moved), expected)


@pytest.mark.parametrize("layout", ["transposed", "interleaved", "both", "every_third"])
def test_weights_are_read_with_any_strides(layout):
    op, tensors = routed(torch.bfloat16)
    expected = op.experts(**tensors).float()
    gate, up = tensors.pop("gate_up").chunk(2, 1)
    pairs, down = torch.stack([gate, up], 2).flatten(1, 2), tensors["down"]
    if layout in ("transposed", "both"):
        gate, up, pairs, down = (among_nans(weight.mT, 1).mT for weight in (gate, up, pairs, down))
    if layout in ("interleaved", "both"):
        gate, up = pairs[:, 0::2], pairs[:, 1::2]
    if layout == "every_third":
        gate, up, down = (weight.repeat_interleave(3, -1)[..., ::3] for weight in (gate, up, down))
    out = op.experts(**tensors | {"gate": gate, "up": up, "down": down}).float()
    assert ((out - expected).norm(dim=1) / expected.norm(dim=1)).max() < 5e-3


@pytest.mark.parametrize(
    ("family", "tokens", "tiling"),
    [
        ("decode", 3, {"rows": 4, "cols": 8, "depth": 32}),
        ("decode", 3, {"rows": 1, "cols": 1, "depth": 1}),
        ("tile", 40, {"rows": 16, "cols": 16, "depth": 32, "swap": True, "resident": 1, "group": 2}),
    ],
)
def test_a_schedule_changes_only_speed(family, tokens, tiling):
    spec = replace(SPEC, shared=40)
    schedule = cpu.outlines(moec.compile(spec).definition.work(BF16, TARGET), TARGET, 64)[0]
    schedule = (
        replace(schedule, family=family, height=tiling.get("rows", schedule.height))
        .with_tiling("gather_gemm", **tiling)
        .with_tiling("grouped_gemm", **tiling)
    )
    op = moec.compile(spec, "cpu", simulate=True, schedule=schedule)
    assert passes(op, random_inputs(op.definition.graph(), tokens, torch.bfloat16))


def test_a_product_whose_factor_is_computed():
    hidden = g.Dim("hidden", 75)
    squares = g.elementwise(lambda x: x * x, g.tensor("x", g.TOKEN, hidden), element=g.Element.model)
    product = g.Linear((squares, g.tensor("weight", g.Dim("out", 20), hidden)))
    op = moec.compile(g.Graph({"y": g.elementwise(lambda y: y, product, element=g.Element.model)}), "cpu")
    assert passes(op, random_inputs(op.definition.graph(), 20, torch.float32))


def mapped(function, values, element=g.Element.f32):
    x = g.tensor("x", g.TOKEN, g.Dim("hidden", len(values)))
    return moec.compile(g.Graph({"y": g.elementwise(function, x, element=element)}), "cpu")(values[None])[0]


EDGES = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40, 3e38, -3e38, 88.7, 88.8, -87.4, -103.0, -105.0])
VALUES = torch.cat([EDGES, torch.linspace(-110, 110, 1011)])


@pytest.mark.parametrize("op", ["exp", "sigmoid", "log", "log1p", "sqrt", "tanh", "erf", "abs", "neg"])
def test_functions_agree_with_torch_to_a_few_roundings(op):
    expected = getattr(torch, op)(VALUES.double()).float()
    # A sigmoid gives 0 where its exponential overflows, as torch's does in fp32.
    least = torch.finfo().smallest_normal if op == "sigmoid" else 2e-45
    torch.testing.assert_close(mapped(lambda x: call(op, x), VALUES), expected, rtol=3e-7, atol=least, equal_nan=True)


@pytest.mark.parametrize("order", [1, -1])
def test_min_and_max_pass_a_nan_on(order):
    out = mapped(lambda x: minimum(*(maximum(*(x, -2.0)[::order]), 3.0)[::order]), VALUES)
    torch.testing.assert_close(out, VALUES.clamp(-2, 3), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_results_round_to_nearest_even(dtype):
    every = torch.arange(-(2**15), 2**15, 7, dtype=torch.int16).view(dtype)
    out = mapped(lambda x: x * 1.5, every, g.Element.model)
    torch.testing.assert_close(out, (every.float() * 1.5).to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("tokens", [1, 4, 16, 512, 65536])
@pytest.mark.parametrize("sizes", [(2048, 1024, 64, 8, 64), (75, 45, 5, 2, 5), (4096, 14336, 8, 2, 8)])
def test_the_search_space_is_small_and_starts_at_the_default(sizes, tokens):
    work = moec.compile(moec.LayerSpec(*sizes[:4])).definition.work(BF16, TARGET)
    outlines = cpu.outlines(work, TARGET, tokens)
    assert 1 <= len(outlines) <= 3
    for schedule in outlines:
        for problem in work.problems(schedule.sorts):
            tiling, options = schedule.tiling(problem), cpu.tilings(problem, schedule, TARGET, tokens)
            assert options[0] == tiling
            assert len(set(options)) == len(options) <= 6
            assert {option.rows for option in options} == {tiling.rows}


@pytest.mark.parametrize(("name", "dtype"), [("avx512", torch.bfloat16), ("avx2", torch.float32)], ids=str)
def test_a_weight_gradient_takes_any_count_of_rows(name, dtype, use_isa):
    use_isa(runnable(name))
    x, weight = g.tensor("x", g.TOKEN, g.Dim("hidden", 75)), g.tensor("weight", g.Dim("out", 45), g.Dim("hidden", 75))
    op = moec.compile(g.Graph({"y": g.elementwise(lambda y: y, g.Linear((x, weight)), element=g.Element.model)}), "cpu")
    for tokens in (65, 127, 128):  # pairs of rows, and panels of them, with and without a remainder
        errors = compare_gradients(op, random_inputs(op.definition.graph(), tokens, dtype))
        assert max(errors.values()) <= TOLERANCE[dtype], errors


@pytest.mark.parametrize(("name", "dtype"), [("avx512", torch.bfloat16), ("avx2", torch.float32)], ids=str)
def test_a_narrow_product_takes_every_height_of_micro_kernel(name, dtype, use_isa):
    use_isa(runnable(name))

    def layer(x, ids, weight):
        order = moec.ops.sort(ids, 12)
        return moec.ops.combine(moec.ops.grouped_gemm(moec.ops.permute(x, order), weight.mT, order), order)

    ids = torch.arange(12).repeat_interleave(torch.arange(12) + 13)[:, None]
    tensors = dict(x=torch.randn(len(ids), 75, dtype=dtype), ids=ids, weight=torch.randn(12, 75, 13, dtype=dtype))
    errors = compare_gradients(moec.compile(layer, "cpu", example=tensors).usual().op, tensors)
    assert max(errors.values()) <= TOLERANCE[dtype], errors
