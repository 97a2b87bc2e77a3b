"""Building for sm_90a with no GPU, and the audit of what comes out."""

import dataclasses
import subprocess
import sys

import pytest

from moec.backends.cuda.audit import audit, audit_all
from moec.backends.cuda.build import build, build_all
from moec.backends.cuda.launch import IntParam, MapFormat
from moec.backends.cuda.sass import disassemble
from moec.backends.cuda.triton import build as builder
from moec.errors import TargetError
from tests.support import ROOT
from tests.support.small_kernels import ADD_ONE, gemm, kernel, pointer

BUILD_AND_REPORT = """
import sys
from tests.support.small_kernels import ADD_ONE
from moec.backends.cuda.audit import audit
from moec.backends.cuda.build import build
print(audit(build(ADD_ONE)).registers > 0, "triton" in sys.modules, "torch" in sys.modules)
"""


def test_binary_describes_its_launch():
    binary = build(gemm())
    assert (binary.name, binary.threads, binary.cubin[:4]) == ("gemm", 128, b"\x7fELF")
    assert binary.shared >= 3 * 2 * 128 * 64 * 2
    assert binary.maps == (MapFormat(9, 2, 3, (128, 64)), MapFormat(9, 2, 3, (1, 128, 64)))
    assert binary.param_bytes == (8, 128, 4, 4, 8, 8, 4, 128, 4, 4, 4, 8, 8, 8, 8, 8, 8)
    assert "sm_90a" in disassemble(binary.cubin) and "warp_group_dot" in binary.ttgir


def test_build_all_keeps_order_and_tells_options_apart():
    wide = dataclasses.replace(ADD_ONE, warps=8)
    binaries = build_all([wide, ADD_ONE, wide])
    assert [binary.threads for binary in binaries] == [256, 128, 256]
    assert binaries[0] is binaries[2] is build(wide)


def test_only_a_miss_imports_triton_and_neither_needs_a_c_compiler(tmp_path):

    environment = {"HOME": str(tmp_path), "PATH": "", "PYTHONPATH": str(ROOT)}

    def report():
        return subprocess.check_output([sys.executable, "-c", BUILD_AND_REPORT], env=environment, text=True).split()

    assert report() == ["True", "True", "False"]
    assert report() == ["True", "False", "False"]
    assert [path.name for path in tmp_path.iterdir()] == [".cache"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (kernel("tl.store(x + tl.arange(0, 3), 1.0)", pointer("x")), "cannot build probe: .*power of 2"),
        (kernel("tl.store(x, missing)", pointer("x")), "cannot build probe: .*missing is not defined"),
        (dataclasses.replace(ADD_ONE, params=ADD_ONE.params[::-1]), "its source declares"),
        (
            kernel(
                "d = tl.make_tensor_descriptor(x, [n, 64], [64, 1], [16, 64])\nd.store([0, 0], d.load([16, 0]))",
                pointer("x"),
                IntParam("n"),
            ),
            "needs Triton's scratch memory",
        ),
    ],
)
def test_refusal_is_one_line(source, message):
    with pytest.raises(TargetError, match=message) as caught:
        build(source)
    assert "\n" not in str(caught.value)


def test_unexpected_parameter_list_is_refused(monkeypatch):
    monkeypatch.setattr(builder, "SCRATCH_POINTERS", 1)
    with pytest.raises(TargetError, match=r"parameters of \[8, 8, 8\] bytes, but moec passes \[8, 8\]"):
        build(kernel("tl.store(x, 41.0)", pointer("x")))


def test_audit_of_a_good_kernel():
    found = audit(build(gemm(128, 256, warps=8)))
    assert found.matrix_instructions == ("HGMMA.64x256x16.F32.BF16",)
    assert found.tma_loads and found.tma_stores and found.async_copies
    assert found.pipelined and not found.spills and 128 < found.registers < 256
    assert 1 < found.instructions_per_matrix < 50  # the epilogue would add some 90


@pytest.mark.parametrize(
    ("source", "buffers", "full_waits", "pipelined"),
    [
        pytest.param(gemm(), 3, False, True, id="flattened"),
        pytest.param(gemm(flatten=False, stages=4), 4, False, True, id="nested"),
        pytest.param(gemm(loops=2), 3, False, True, id="two loops"),
        pytest.param(gemm(stages=2), 2, True, False, id="two stages"),
        pytest.param(gemm(64, 64, aligned=False), 1, True, False, id="misaligned operand"),
        pytest.param(gemm(step="total *= 0.5"), 3, True, False, id="sum read in every step"),
        pytest.param(ADD_ONE, 0, False, False, id="no dot"),
    ],
)
def test_pipelining(source, buffers, full_waits, pipelined):
    found = audit(build(source))
    assert (found.buffers, found.full_waits, found.pipelined) == (buffers, full_waits, pipelined)


@pytest.mark.parametrize("position", [0, 1])
def test_one_serialised_loop_of_two_is_not_pipelined(position):
    parts = gemm(loops=2, step="STEP").text.split("STEP")
    steps = ["total *= 0.5", ""] if position == 0 else ["", "total *= 0.5"]
    text = parts[0] + steps[0] + parts[1] + steps[1] + parts[2]
    assert not audit(build(dataclasses.replace(gemm(), text=text))).pipelined


def test_audit_sees_spills_and_the_slow_matrix_path():
    spilling, narrow = audit_all(build_all([gemm(128, 256, warps=4), gemm(16, 128)]))
    assert spilling.spills and spilling.stack > 32
    assert narrow.matrix_instructions == ("HMMA.16816.F32.BF16",)
