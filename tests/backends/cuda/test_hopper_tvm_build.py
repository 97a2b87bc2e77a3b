"""TVM's kernels for Hopper, built: what their binaries hold, how they agree with Triton's, and how they launch."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest

import moec
from bench.standard import CASES
from moec.backends.cuda.audit import audit
from moec.backends.cuda.build import build
from moec.backends.cuda.launcher import Launcher
from moec.backends.cuda.sass import Code, disassemble, is_matrix, named
from moec.backends.cuda.triton import build as triton_build
from moec.backends.cuda.triton.frontend import LANGUAGE_LOCK
from moec.backends.cuda.tvm import build as nvrtc
from moec.backends.cuda.weight_loop import launch_counts
from moec.cli import main
from moec.errors import TargetError
from moec.ir.dtype import BF16, F32, I32
from moec.ir.schedule import GpuTiling
from moec.ir.target import load_target
from moec.ir.tile import Lane
from moec.ir.warps import Fragment
from moec.runtime.definition import Definition
from moec.runtime.entry import full_backward
from moec.runtime.layout import usual_layouts
from tests.support import ROOT
from tests.support.machines import EVERYTHING
from tests.support.mock_cuda import EncodedMap, mock_cuda_fixture  # noqa: F401

pytest.importorskip("tvm")

H100, QWEN = load_target("h100"), moec.LayerSpec(2048, 768, 128, 8)
QWEN_FP8 = QWEN.quantized("fp8", "fp8")
PREFILL = [
    (case.spec, tokens)
    for case in CASES
    if case.group == "prefill" and case.spec.weights == "model"
    for tokens in case.tokens
]


def planned(spec=QWEN, tokens=32768, backend="tvm", schedule=None, transposed=False, backward=False):
    definition = Definition(spec, backend=backend, schedule=schedule)
    entry = full_backward(definition.graph(), BF16) if backward else "forward"
    layouts = usual_layouts(definition.graph(entry), BF16)
    if transposed:
        layouts["down"] = replace(layouts["down"], strides=(spec.hidden * spec.intermediate, 1, spec.hidden))
    return definition.plan(entry, layouts, H100, tokens)


def source_of(plan, kernel):
    return next(source for source in plan.executable.sources if source.name == f"moec_{kernel}")


def assert_specialised(binary):
    found = audit(binary)
    assert all(name.startswith("HGMMA") for name in found.matrix_instructions) and found.matrix_instructions
    assert found.tma_loads and found.tma_stores and found.register_moves == 2
    assert found.pipelined and found.stack == 0 and binary.log == ""


@pytest.mark.parametrize(("spec", "tokens"), PREFILL if EVERYTHING else PREFILL[:1])
def test_prefill_compiles_to_a_specialised_pipeline(spec, tokens):
    binaries = {binary.name: binary for binary in planned(spec, tokens).executable.binaries()}
    assert_specialised(binaries["moec_gather_gemm"])
    assert_specialised(binaries["moec_grouped_gemm"])
    assert audit(binaries["moec_gather_gemm"]).async_copies
    assert not EVERYTHING or not any(audit(binary).spills or binary.log for binary in binaries.values())


@pytest.mark.parametrize(("tokens", "per_weight"), [(16384, 2), (64, 1)])
@pytest.mark.parametrize("kernel", ["gather_gemm", "grouped_gemm"])
def test_fp8_products_are_persistent_with_no_barrier_in_their_loop(kernel, tokens, per_weight):
    executable = planned(QWEN_FP8, tokens).executable
    number = [source.name for source in executable.sources].index(f"moec_{kernel}")
    launch, binary = executable.launches(tokens)[0][number], build(executable.sources[number])
    found, counts = audit(binary), launch_counts(launch, executable.operands[number], binary, H100)
    assert all("E4M3" in name for name in found.matrix_instructions) and found.matrix_instructions
    assert launch.blocks == H100.processors and found.register_moves == 2 and found.stack == 0 and binary.log == ""
    assert counts["loop_barriers"] == counts["loop_calls"] == 0 and counts["instructions_per_weight"] <= per_weight
    assert counts["bytes_in_flight"] >= 128 * 1024


def test_the_backward_products_are_specialised():
    plan = planned(moec.LayerSpec(1536, 256, 128, 8), backward=True)
    for kernel in ("outer", "grouped_gemm")[: 1 + EVERYTHING]:
        assert_specialised(build(source_of(plan, kernel)))
    up = build(source_of(plan, "gather_gemm"))
    assert audit(up).pipelined and not audit(up).spills and up.log == ""
    code = Code(disassemble(up.cubin))
    epilogue = code.where(named("UTMASTG"))[-1] - code.where(is_matrix)[-1]
    assert epilogue < 25 * 128  # for each of a thread's elements


def test_pingpong_compiles_likewise():
    schedule = planned().schedule.with_tiling("gather_gemm", cols=64, stages=6, pingpong=True)
    assert_specialised(build(source_of(planned(schedule=schedule), "gather_gemm")))


def test_no_sum_of_a_few_rows_is_read_before_the_last_wait():
    """CUDA 13.2's assembler would move the first conversion of this kernel above a plain wait."""
    assert audit(build(source_of(planned(tokens=16), "grouped_gemm"))).matrix_instructions


def test_the_assemblers_warning_of_a_stalled_product_is_kept():
    source = source_of(planned(), "grouped_gemm")
    touched = source.text.replace("ptx::wgmma_commit();", "product_ptr[0] += 1.0f; ptx::wgmma_commit();")
    assert "is injected" in build(replace(source, text=touched)).log


def test_a_kernel_that_would_wait_for_registers_for_ever_is_refused():
    with pytest.raises(TargetError, match="moec_grouped_gemm has to start with 176 registers"):
        build(replace(source_of(planned(), "grouped_gemm"), registers=176))


def test_a_ring_that_cannot_fit_is_refused():
    with pytest.raises(TargetError, match=r"moec_grouped_gemm needs \d+ bytes of shared memory"):
        planned(schedule=planned().schedule.with_tiling("grouped_gemm", depth=256))


@pytest.mark.parametrize(
    ("depth", "transposed", "item"), [(64, False, 2), (32, False, 2), (64, True, 2), (128, False, 1)]
)
def test_descriptors_and_swizzles_are_tritons_for_the_same_tiles(depth, transposed, item):
    spec = QWEN if item == 2 else QWEN_FP8
    tiling = GpuTiling(128, 128 * item, depth, warps=8, stages=3)
    schedule = planned(spec).schedule.with_tilings({"grouped_gemm": tiling})
    ours, theirs = (
        source_of(planned(spec, backend=backend, schedule=schedule, transposed=transposed), "grouped_gemm")
        for backend in ("tvm", "triton")
    )
    ptx = triton_build.lower(theirs)[2]
    # Triton adds each descriptor's fields and offset to the tile's address as one constant.
    constants = re.findall(r"(?:or\.b64|add\.s64)\s.*, (-?\d{19});", ptx)
    # From 3.9 on, it adds the two halves apart.
    lower = dict(re.findall(r"(?:or\.b32|add\.s32)\s+(%r\d+), %r\d+, (\d+);", ptx))
    halves = re.findall(r"cvt\.u64\.u32\s+(%rd\d+), (%r\d+);\s+or\.b64\s+%rd\d+, \1, (-?\d{19});", ptx)
    constants += [int(upper) + int(lower.get(register, 0)) for _, register, upper in halves]
    found = re.findall(r"descriptor<(\d+), (\d+), (\d)>\(\w+, (\d+)\)", ours.text)
    words = set()
    for leading, stride, swizzle, at in (map(int, fields) for fields in found):
        words.add(swizzle << 62 | stride >> 4 << 32 | leading * transposed >> 4 << 16 | at - int(found[0][3]) >> 4)
    assert len(words) == depth * item // 32 and words <= {int(constant) % 2**64 for constant in constants}
    instruction = rf"1, 1, 0, {int(transposed)};" if item == 2 else r"m64n128k32\.f32\.e4m3\.e4m3 .*, 1, 1;"
    assert f"<0, {int(transposed)}>" in ours.text and re.search(instruction, ptx)
    own_maps = [nvrtc.map_format(param) for param in ours.params if hasattr(param, "box")]
    assert set(own_maps) == set(build(theirs).maps)


def test_accumulators_lie_where_triton_says():
    with LANGUAGE_LOCK:
        from triton._C.libtriton import gluon_ir, ir
        from triton.backends.compiler import GPUTarget
        from triton.compiler import make_backend
        from triton.experimental.gluon.language import NVMMADistributedLayout

        context = ir.context()
        ir.load_dialects(context)
        make_backend(GPUTarget("cuda", 90, 32)).load_dialects(context)
        builder = gluon_ir.GluonOpBuilder(context)
        theirs = builder.to_linear_layout(
            NVMMADistributedLayout([3, 0], [8, 1], [16, 256, 16])._to_ir(builder), [256, 256]
        )
    row, col = Lane("row", I32, 256, 0), Lane("col", I32, 256, 1)
    layout = Fragment("sums", F32, (row,), (col,), ()).layout(256)
    ours = {bit: [1 << n, 0] for n, bit in enumerate(layout[row])} | {
        bit: [0, 1 << n] for n, bit in enumerate(layout[col])
    }
    assert [ours[bit] for bit in range(8)] == theirs.lane_bases + theirs.warp_bases


def test_launches_reach_the_driver(mock_cuda):
    executable, pointers = planned().executable, [0x7F00_0000_0000 + (slot << 32) for slot in range(6)]
    Launcher(executable.launches(30000)[0], executable.binaries(), 1)(pointers, 0x7001)
    launches = {launch.name: launch for launch in mock_cuda.launches()}
    up = launches["moec_gather_gemm"]
    assert (up.grid, up.block, up.stream, up.device) == ([132, 1, 1], [384, 1, 1], 0x7001, 1)
    assert up.shared == source_of(planned(), "gather_gemm").shared <= H100.shared_bytes and pointers[0] in up.params
    sizes = (2048, 768, 2, 128), (4096, 768 * 4096, 1536 * 4096), (64, 128, 2, 1)
    assert EncodedMap(pointers[2], *sizes, (1, 1, 1, 1), (9, 0, 3, 2, 0), True) in up.params
    assert launches["moec_scan"].params[-1] == 30000


SERVER = """
import sys
sys.modules.update(tvm=None, tvm_ffi=None, triton=None)  # importing any of these is an error
import ctypes, pathlib, torch
from moec.backends.cuda.launcher import Launcher
from moec.bundles import bundle

ctypes.CDLL(sys.argv[1]).mock_log_to(sys.argv[2].encode())
program = bundle.load(pathlib.Path("out")).variants[0].executable
Launcher(program.launches(32768)[0], program.binaries, 0)([slot << 40 for slot in range(1, 7)], 9)
"""


def test_the_report_the_ir_and_a_bundle_that_launches_without_tvm(mock_cuda, tmp_path, capsys):
    (tmp_path / "layer.toml").write_text("hidden = 2048\nintermediate = 768\nexperts = 128\ntop_k = 8\n")
    options = ["--target", "h100", "--backend", "tvm", "--tokens", "32768", "--min-tokens", "32768", "--print-ir"]
    assert main(["compile", str(tmp_path / "layer.toml"), *options, "--out", str(tmp_path / "out"), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert {kernel["backend"] for kernel in report["kernels"]} == {"tvm"}
    for shown in (
        "producer threads [0, 128) registers 56",
        "cp.async slot+0[",
        "swizzle 128]",
        "ring consume 32 slots",
    ):
        assert shown in report["ir"]["tile"]
    assert len(list((tmp_path / "out").rglob("*.cu"))) == len(report["kernels"])
    paths = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    command = [sys.executable, "-c", SERVER, mock_cuda.path, mock_cuda.path.with_name("calls.jsonl")]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths}, check=True)
    launched = [(launch.name, launch.grid[0], launch.stream) for launch in mock_cuda.launches()]
    assert launched == [(kernel["name"], kernel["blocks"], 9) for kernel in report["kernels"]]
