"""Each rule for machine code catches its planted fault, and nothing that breaks one is cached or launched."""

import re
from dataclasses import replace
from functools import cache

import pytest
import torch

from moec.backends import base
from moec.backends.cuda import build as builder
from moec.backends.cuda import hazards as rules
from moec.backends.cuda.build import build
from moec.backends.cuda.hazards import hazards
from moec.backends.cuda.launch import Binary, TensorMapParam
from moec.backends.cuda.launcher import Launcher
from moec.backends.cuda.sass import Code, disassemble
from moec.backends.cuda.triton import build as triton_build
from moec.backends.cuda.triton import mend
from moec.bundles import bundle
from moec.errors import TargetError
from moec.ir.dtype import BF16, F8, I32
from tests.support import ROOT
from tests.support.mock_cuda import mock_cuda_fixture  # noqa: F401
from tests.support.small_kernels import gemm, kernel, pointer

OVERWRITE = "an operand of a running wgmma is overwritten"
# Weights that pass through registers on their way to the tensor cores.
DECODING = kernel(
    """
    total = tl.zeros((128, 16), tl.float32)
    for k in range(0, 2048, 64):
        total = tl.dot(w.load([0, k]).to(tl.bfloat16), x.load([0, k]).T, total)
    tl.store(y + tl.arange(0, 128)[:, None] * 16 + tl.arange(0, 16)[None, :], total)
    """,
    TensorMapParam("w", F8, (128, 64)),
    TensorMapParam("x", BF16, (16, 64)),
    pointer("y"),
)
DEPENDENT = kernel("tl.extra.cuda.gdc_wait()\ntl.store(y, tl.load(x))", pointer("x"), pointer("y"), dependent=True)
WIDE = gemm(warps=8, flatten=False)
lowered = cache(triton_build.lower)


def broken(binary):
    return [hazard.rule for hazard in hazards(binary)]


def planted(source, pattern="^", replacement=""):
    """Assembled from edited PTX."""
    compilation, ttgir, ptx = lowered(source)
    text, count = re.subn(pattern, replacement, next(mend.variants(ptx)))
    assert count
    return Binary(source.name, compilation.assemble(text), 0, 32 * source.warps, (), (), ttgir)


@pytest.mark.parametrize("source", [DECODING, DEPENDENT, WIDE], ids=["decoding", "dependent", "wide"])
def test_what_is_built_keeps_every_rule(source):
    assert build(source).vetted and broken(build(source)) == []


@pytest.mark.parametrize(
    ("source", "pattern", "replacement", "rule"),
    [
        (WIDE, r"bar\.sync\s+0;", "", "shared memory is written while another warpgroup's wgmma may read it"),
        (WIDE, r"fence\.proxy\.async\S*;", "", "TMA reads what threads wrote, with no proxy fence"),
        (DECODING, r"fence\.proxy\.async\S*;", "", "TMA refills what threads read, with no proxy fence"),
        (DEPENDENT, r"ld\.global", "ld.global.nc", "a load may move ahead of the wait for the launch before"),
    ],
)
def test_a_fault_planted_in_the_ptx(source, pattern, replacement, rule):
    assert broken(planted(source, pattern, replacement)) == [rule]


@pytest.mark.parametrize(
    ("source", "pattern", "replacement", "rule"),
    [
        (DECODING, r"gsb0, 0x0", "gsb0, 0x1", OVERWRITE),
        (WIDE, r"gsb0, 0x0", "gsb0, 0x1", "the sums of a running wgmma are touched"),
        (WIDE, r"UTMALDG\.2D \[UR\d+", "UTMALDG.2D [UR62", "a uniform register is read and never written"),
        (WIDE, r"NOP", "VIADD.16x2 R4, R4, 0x0", "a packed 16-bit addition has lost its constant"),
    ],
)
def test_a_fault_that_only_an_assembler_makes(source, pattern, replacement, rule, monkeypatch):
    binary = build(source)
    listing = re.sub(pattern, replacement, disassemble(binary.cubin))
    monkeypatch.setattr(rules, "disassemble", lambda _: listing)
    assert rule in broken(binary)


def test_a_store_that_is_never_awaited():
    binary = build(WIDE)
    edited = replace(binary, ttgir=binary.ttgir.replace("async_tma_store_wait", ""))
    assert broken(edited) == ["a block may end while TMA reads its shared memory"]


def test_chained_products_on_blackwell():
    chained = gemm(flatten=False, step="total = tl.dot(a, w.load([0, k + 64]).T, total)")
    binary = next(triton_build.candidates(replace(chained, capability=100)))
    apart = binary.ttgir.count("ttng.tmem_alloc") > 1  # as they are before Triton 3.9
    assert broken(binary) == ["a pipelined loop passes one sum between two products"] * apart


def test_notes_on_scheduling_are_no_operands():
    code = Code("/*0000*/ @!P0 BRA 0x20   &req={0}  ?trans5;\n/*0010*/ EXIT   ?trans5;\n/*0020*/ EXIT ;")
    assert code.successors == [[2, 1], [], []]


def test_missing_barriers_are_put_in():
    compilation, ttgir, ptx = lowered(WIDE)
    bare = re.sub(r"bar\.sync\s+0;", "", ptx)
    _, second, *_ = mend.variants(bare)
    assert broken(Binary("gemm", compilation.assemble(second), 0, 256, (), (), ttgir)) == []


def test_packed_additions_are_taken_apart():
    body = """
    i = tl.reshape(tl.arange(0, 256), (1, 32, 8))
    tl.store(x + i, tl.where((tl.arange(0, 32) % 2 == 1)[None, :, None], (i * 9 + 1) % 1000, i), mask=i % 2 == 0)
    """
    source = kernel(body, pointer("x", I32), warps=1)
    if "add.s16x2" not in lowered(source)[2]:
        pytest.skip("this Triton packs no additions")
    assert ".16x2" not in disassemble(build(source).cubin)


def test_an_unsafe_binary_is_neither_given_out_nor_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(builder, "_built", {})
    monkeypatch.setattr(mend, "variants", lambda ptx: [re.sub(r"fence\.proxy\.async\S*;", "", ptx)])
    with pytest.raises(TargetError, match=r"probe is unsafe as it is built here \(.* at 0x"):
        build(DECODING)
    assert not builder._built and not (tmp_path / "cubin").exists()


@pytest.fixture
def released(monkeypatch):
    """The program of an INT4 bundle that moec 0.1.0 exported."""
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    return bundle.load(ROOT / "tests/stored/0.1.0/h100-int4").variants[0].executable


def test_the_first_releases_weight_only_kernels_break_the_rules_and_are_rebuilt(released, mock_cuda):
    suspects = [binary for binary in released.binaries if binary.suspect]
    assert [binary.name for binary in suspects] == ["moec_up", "moec_down"]
    assert OVERWRITE in broken(suspects[0]) + broken(suspects[1])
    with pytest.raises(TargetError, match="moec_up has not passed the checks"):
        Launcher(released.launches(16)[0], released.binaries, 0)
    run, _ = released.runner(16, torch.device("cuda", 0), simulate=False)
    run([torch.empty(64) for _ in range(len(released.buffers.given) + 1)])
    assert [launch.name for launch in mock_cuda.launches()] == [binary.name for binary in released.binaries]


def test_with_no_compiler_they_are_refused_with_the_step_to_take(released, mock_cuda, monkeypatch):
    monkeypatch.setitem(base._PACKAGES, "triton", "no-such-package")
    monkeypatch.setattr(triton_build, "compiler_release", base.compiler_release.__wrapped__)
    monkeypatch.setattr(triton_build, "toolchain", triton_build.toolchain.__wrapped__)
    with pytest.raises(TargetError, match=r"moec_up comes from a bundle of moec 0\.1\.0.*export the bundle again"):
        released.runner(16, torch.device("cuda", 0), simulate=False)
    assert not mock_cuda.calls("load")


def test_a_new_bundles_kernels_need_no_compiler():
    binary = build(DECODING)
    assert replace(binary, vetted=False).suspect and builder.vetted(DECODING, binary) is binary
