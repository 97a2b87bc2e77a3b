"""TVM's kernels for Hopper, in their simulator. MOEC_TEST_ALL=1 also runs every machine's tests through them."""

import re
from dataclasses import replace

import pytest
import torch

import moec
from moec.backends.cuda import executable
from moec.backends.cuda import program as gpu
from moec.errors import SimulationError
from moec.ir.schedule import TvmTiling
from moec.ir.target import load_target
from moec.runtime import call
from moec.runtime.check import TOLERANCE, compare, compare_gradients
from moec.scheduling import tvm_space
from tests.fuzz import fuzz
from tests.support.machines import EVERYTHING, SIMULATED_TVM, SMALL, TOKENS, assert_exact, offset, schedule_in, slow
from tests.support.strategies import laid_out

pytest.importorskip("tvm")

SEEDS = 6 if EVERYTHING else 2
# Ragged in every direction. A tile takes more steps than the ring has slots, and some have under 64 rows.
LAYER, ROWS = moec.LayerSpec(hidden=264, intermediate=200, experts=3, top_k=1), 420
COOPERATIVE = TvmTiling(128, 128, 64, warps=8, stages=3, resident=1, box_store=True)
PIPELINES = {
    "cooperative": COOPERATIVE,
    "staggered": replace(COOPERATIVE, depth=32, stages=4, stagger=2, group=2),
    "pingpong": replace(COOPERATIVE, cols=64, pingpong=True),
    "one_consumer": replace(COOPERATIVE, rows=64, cols=32, depth=16, warps=4, resident=2),
    "swapped": replace(COOPERATIVE, rows=32, cols=64, depth=128, warps=4, swap=True, resident=0),
}
# FP8 products. The last block of scales is cut short, and down's widest tile has two scales a step.
FP8_LAYER = moec.LayerSpec(hidden=656, intermediate=256, experts=3, top_k=1).quantized("fp8", "fp8")
SCALED = {
    "fp8": replace(COOPERATIVE, cols=256, depth=128, stagger=1),
    "fp8_few_rows": TvmTiling(16, 128, 128, warps=4, stages=2, swap=True, resident=1),
    "fp8_shared_weights": TvmTiling(64, 256, 128, warps=8, stages=3, swap=True, resident=1),
}


@pytest.fixture(autouse=True)
def two_processors(monkeypatch):
    """So that a persistent block takes many tiles."""
    monkeypatch.setattr(call, "resolve_target", lambda *_: replace(load_target("h100"), processors=2))
    call.forget()
    yield
    call.forget()


def pipelined(name, spec=None, dtype=torch.bfloat16, **changes):
    spec, tiling = spec or (FP8_LAYER if name in SCALED else LAYER), (PIPELINES | SCALED)[name]
    schedule = schedule_in("tile", spec, "h100").with_tilings(dict.fromkeys(("gather_gemm", "grouped_gemm"), tiling))
    op = SIMULATED_TVM.compile(spec, schedule=replace(schedule, height=tiling.rows, **changes))
    return op, SIMULATED_TVM.inputs(op, ROWS, dtype)


def plan_of(op, tensors, entry="forward"):
    kind = call.kind_of(*op.arguments(entry, tensors))
    return call.cached_plan(kind, op.definition.bucket(len(tensors["x"]), entry))


def text_of(op, tensors, kernel):
    return next(source.text for source in plan_of(op, tensors).executable.sources if source.name == f"moec_{kernel}")


def assert_exact_across_seeds(op, tensors):
    out = op(**tensors)
    assert_exact(op, tensors, out)
    assert all(torch.equal(out, op(**tensors)) for _ in range(SEEDS - 1))  # each call has the next seed


def test_the_whole_layer_is_tvms(family):
    op = SIMULATED_TVM.compile(SMALL, family)
    tensors = SIMULATED_TVM.inputs(op, TOKENS[family])
    assert {source.backend for source in plan_of(op, tensors).executable.sources} == {"tvm"}
    assert_exact_across_seeds(op, tensors)


@pytest.mark.parametrize("name", PIPELINES)
def test_pipelines(name):
    op, tensors = pipelined(name)
    up = text_of(op, tensors, "gather_gemm")
    assert all(f"ptx::{used}" in up for used in ("wgmma_bf16", "copy(", "tma_load(", "increase_registers"))
    assert_exact_across_seeds(op, tensors)


@pytest.mark.parametrize("name", PIPELINES if EVERYTHING else ["pingpong", "swapped"])
def test_transposed_fp16_weights_with_a_shared_expert_and_dependent_launch(name):
    op, tensors = pipelined(name, LAYER.replace(shared=72), torch.float16, dependent=True)
    tensors |= laid_out({name: one for name, one in tensors.items() if name != "x"}, "transposed")
    assert re.search(r"wgmma_f16_\d+<(0, 1|1, 0)>", text_of(op, tensors, "grouped_gemm"))
    assert_exact_across_seeds(op, tensors)


@pytest.mark.parametrize("name", SCALED)
def test_fp8_pipelines(name):
    op, tensors = pipelined(name)
    assert {source.backend for source in plan_of(op, tensors).executable.sources} == {"tvm"}
    for kernel in ("gather_gemm", "grouped_gemm"):
        assert all(f"ptx::{used}" in text_of(op, tensors, kernel) for used in ("wgmma_e4m3", "copy_word(", "tma_load("))
    assert_exact_across_seeds(op, tensors)


@slow
def test_fp8_with_16_bit_scales_a_shared_expert_and_dependent_launch(monkeypatch):
    op, tensors = pipelined("fp8", FP8_LAYER.replace(intermediate=272, shared=144), dependent=True)
    tensors |= {name: one.bfloat16() for name, one in tensors.items() if name.endswith("_scale")}
    assert_exact_across_seeds(op, tensors)
    assert_caught(op, tensors, r"ptx::hold_for_copies.*", "", None, monkeypatch)


@pytest.mark.parametrize("weights", ["fp8_channel", "fp8_32", *["fp8_64", "fp8_tensor"] * EVERYTHING])
def test_other_blocks_of_fp8_scales(weights):
    op, tensors = pipelined("fp8", FP8_LAYER.quantized(weights))
    assert "wgmma_e4m3" in text_of(op, tensors, "grouped_gemm")
    assert_exact(op, tensors)


@pytest.mark.parametrize("name", PIPELINES if EVERYTHING else ["pingpong"])
def test_the_backward_pass(name, monkeypatch):
    texts, source_of = {}, executable.source_of

    def noted(kernel, target):
        source, operands = source_of(kernel, target)
        texts[kernel.name] = source.text
        return source, operands

    monkeypatch.setattr(executable, "source_of", noted)
    op, tensors = pipelined(name)
    assert max(compare_gradients(op, tensors).values()) <= 2 * TOLERANCE[torch.bfloat16]
    assert re.search(r"wgmma_bf16_\d+<1, 1>", texts["outer"]) and "ptx::copy(" in texts["outer"]


def test_unaligned_operands_still_reach_the_matrix_units():
    op, tensors = pipelined("cooperative")
    tensors = {name: offset(tensor) for name, tensor in tensors.items()}
    up = text_of(op, tensors, "gather_gemm")
    assert "wgmma_bf16" in up and "tma_load" not in up
    assert_exact(op, tensors)


def test_lanes_that_meet_in_pairs_share_the_threads():
    spec = SMALL.replace(experts=256, top_k=8)
    usual = schedule_in("stream", spec, "h100")
    tilings = {**usual.tilings, "scatter": TvmTiling(32, 128, 32, warps=8)}
    op = SIMULATED_TVM.compile(spec, schedule=replace(usual, tilings=tilings, chunk=4, fuse_logits=False))
    tensors = SIMULATED_TVM.inputs(op, 100)
    held = [int(size) for size in re.findall(r"_ptr\w*\[(\d+)\];", text_of(op, tensors, "scatter"))]
    assert max(held) <= 64
    assert_exact(op, tensors)


def test_kernels_of_both_back_ends_mix_in_one_call():
    schedule = schedule_in("stream", SMALL, "h100")
    schedule = schedule.with_tilings({"grouped_gemm": schedule.of_kind("grouped_gemm").through(TvmTiling)})
    op = moec.compile(SMALL, "h100", simulate=True, schedule=replace(schedule, dependent=True))
    tensors = SIMULATED_TVM.inputs(op, TOKENS["stream"])
    assert [source.backend for source in plan_of(op, tensors).executable.sources][-3:] == ["triton", "tvm", "triton"]
    assert_exact(op, tensors)


def test_random_calls_match_the_interpreter(family):
    outcomes, failures = fuzz(SIMULATED_TVM, family, programs=25 if EVERYTHING else 3, each=1 + EVERYTHING)
    assert outcomes["passed"] and not failures


FAULTS = {
    "no wait for a full slot": ("cooperative", r"ptx::wait\(\(full.*", "", None),
    "no wait for an empty slot": ("cooperative", r"ptx::wait\(\(empty.*", "", None),
    "a wrong phase": ("cooperative", r"(ptx::wait\(\(empty.*) \^ 1", r"\1", "deadlock"),
    "a slot released early": ("cooperative", r"wgmma_wait<1>", "wgmma_wait<2>", None),
    "no last wait for products": ("cooperative", r"ptx::wgmma_wait<0>\(\);", "", None),
    "no wgmma.fence": ("cooperative", r"ptx::wgmma_fence\(\);", "", "no wgmma.fence"),
    "a wrong swizzle in a descriptor": ("cooperative", r"1024, 1>", "1024, 2>", None),
    "a wrong swizzle in a gather": ("cooperative", r"(ptx::copy.*?)& 112", r"\1& 48", None),
    "an arrival before its copies": ("cooperative", r"arrive_after_copies", "arrive", None),
    "too few bytes expected": ("cooperative", r"(arrive_expecting\(\w+), \d+", r"\1, 16", "deadlock"),
    "no fence before a TMA store": (
        "cooperative",
        r"ptx::fence_async\(\);(\s+ptx::sync_warp)",
        r"\1",
        "no proxy fence",
    ),
    "a panel reused early": ("cooperative", r"wait_stores<[1-9]>", "wait_stores<99>", None),
    "stores left in flight": ("cooperative", r"ptx::wait_stores<0>\(\);", "", "in flight"),
    "too many registers": ("cooperative", r"increase_registers<\d+>", "increase_registers<248>", "registers"),
    "no turns": ("pingpong", r"ptx::wait\(\(\(empty.*group.*", "", None),
    "sums scaled before their wait": ("fp8", r"ptx::wgmma_wait<0>\(\);", "", None),
    "a step's sums added to the last": ("fp8", r"(wgmma_e4m3.*)\(bool\)0", r"\1true", None),
    "an FP8 operand transposed": ("fp8", r"(wgmma_e4m3_128)<0, 0>", r"\1<0, 1>", "only 16-bit"),
    "scales of another slot": ("fp8", r"(ptx::get.*?)slot_ptr\w*\[0\]", r"\g<1>0", None),
    "a wrong swizzle in a panel of bytes": ("fp8", r"(ptx::put\(.*?)& 112", r"\1& 48", None),
    "scales out of bounds": ("fp8", r"(ptx::copy_word.*)x_codes_scale_ptr", r"\1(x_codes_scale_ptr + 64)", "at byte"),
    "a read out of bounds": ("cooperative", r"(ptx::copy.*)x_ptr", r"\1(x_ptr + 64)", "reads x_ptr at byte"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, monkeypatch):
    name, *change = FAULTS[fault]
    assert_caught(*pipelined(name), *change, monkeypatch)


def assert_caught(op, tensors, pattern, replacement, message, monkeypatch):
    source_of = executable.source_of

    def planted(kernel, target):
        source, operands = source_of(kernel, target)
        text, count = re.subn(pattern, replacement, source.text)
        assert count or kernel.name != "gather_gemm"
        return replace(source, text=text) if kernel.name == "gather_gemm" else source, operands

    monkeypatch.setattr(executable, "source_of", planted)
    call.forget()
    for seed in range(4):
        monkeypatch.setattr(gpu, "SEED", 10 * seed)
        try:
            out = op(**tensors)
        except SimulationError as error:
            assert "moec_gather_gemm, block" in str(error) and (message or "") in str(error)
            return
        if not compare(op, tensors, out).passed:
            assert message is None
            return
    pytest.fail("every simulation passed")


@pytest.mark.parametrize(
    ("spec", "dtype", "entry", "why"),
    [
        (SMALL, torch.float32, "forward", "fp32"),
        (moec.LayerSpec(128, 128, 64, 2).quantized("fp8", "fp8"), torch.bfloat16, "forward", "FP8 decode"),
        (moec.LayerSpec(128, 128, 4, 2, weights="fp8"), torch.bfloat16, "forward", "weight-only formats"),
    ],
)
def test_other_programs_stay_on_triton_and_say_so(spec, dtype, entry, why):
    op = SIMULATED_TVM.compile(spec)
    plan = plan_of(op, SIMULATED_TVM.inputs(op, 1, dtype, given=None), entry)
    assert {source.backend for source in plan.executable.sources} == {"triton"}
    assert plan.origin.endswith(f"kernels for {why} stay on Triton")


def test_a_tuned_choice_of_tvm_gives_way_where_it_cannot_be_built(monkeypatch):
    monkeypatch.setattr(tvm_space, "can_build", lambda: False)
    usual = schedule_in("stream", SMALL, "h100")
    schedule, note = tvm_space.for_backend(
        usual.with_tilings({"scatter": usual.tilings["scatter"].through(TvmTiling)}), "auto", ""
    )
    assert schedule == usual and "Triton builds every kernel" in note
