"""The launcher, over a mock driver."""

import dataclasses
import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from moec.backends.cuda import launcher as cuda
from moec.backends.cuda.build import build, build_all
from moec.backends.cuda.launch import IntParam, Launch, PointerParam, Region, TensorMap, TensorMapParam
from moec.backends.cuda.launcher import Launcher
from moec.backends.cuda.libcuda import driver_release
from moec.backends.cuda.triton.frontend import load_kernel
from moec.errors import TargetError
from moec.ir.dtype import F16, F32, I32
from tests.support.mock_cuda import EncodedMap, MockCuda, RecordedLaunch, mock_cuda_fixture  # noqa: F401
from tests.support.small_kernels import ADD_ONE, gemm, gemm_launch, kernel

POINTERS = [0x7F00_0000_0000 + (slot << 32) for slot in range(4)]
STREAM = 0x5500_1234_5678
ADD = Launch(ADD_ONE, 3, (Region(1, 32, 64), Region(0, 0, 64), -7))
GEMM = gemm_launch(gemm(dependent=True), count=300, tokens=50)
COPIES = Launch(
    kernel(
        "a.store([0, 0, 0, 0, 0], a.load([1, 0, 0, 0, 0]))\nb.store([n, 0], b.load([0, 0]))\n"
        "c.store([0, 0, 0, 0], c.load([1, 0, 0, 0]))",
        TensorMapParam("a", F32, (1, 2, 1, 512, 8)),
        IntParam("n"),
        TensorMapParam("b", F16, (16, 32)),
        TensorMapParam("c", I32, (1, 2, 8, 4)),
        warps=8,
    ),
    1,
    (
        TensorMap(Region(0, 256, 0), 0, (3, 2, 5, 600, 8), (2**33, 24000, 4800, 8, 1)),
        17,
        TensorMap(Region(1, 0, 0), 8, (40, 30), (32, 1)),
        TensorMap(Region(2, 0, 0), 0, (2, 2, 8, 4), (64, 32, 4, 1)),
    ),
)


def launcher(*launches, device=0):
    return Launcher(launches, build_all([launch.source for launch in launches]), device)


def test_launches_reach_the_driver(mock_cuda):
    launcher(ADD, dataclasses.replace(ADD, blocks=0), GEMM)(POINTERS, STREAM)
    x, w, y, picks = POINTERS
    w_map = EncodedMap(w, (512, 128), (1024,), (64, 128), (1, 1), (9, 0, 3, 2, 0), flagged=False)
    y_map = EncodedMap(y - 128 * 256, (128, 128, 301), (256, 256), (64, 128, 1), (1, 1, 1), (9, 0, 3, 2, 0), False)
    gemm_params = [x, w_map, 128, 512, 512, 1, 300, y_map, 301, 128, 128, 128, 128, 1, picks, 0, 0]
    assert mock_cuda.launches() == [
        RecordedLaunch("add_one", 0, [3, 1, 1], [128, 1, 1], 0, STREAM, False, [w + 32, x, -7, 0, 0]),
        RecordedLaunch("gemm", 0, [2, 1, 1], [128, 1, 1], build(GEMM.source).shared, STREAM, True, gemm_params),
    ]


def launch_both_ways(folder):
    """What the driver sees from Triton's JIT and launcher, and from ours. Takes over the process's driver."""
    os.environ |= {"TRITON_CACHE_DIR": str(folder), "TRITON_LIBCUDA_PATH": str(folder), "TRITON_DEFAULT_FP_FUSION": "1"}
    mock = MockCuda(folder)
    mock.set("version", 13020)  # releases differ in whether they mend what older drivers encode
    mock.set_device(0)

    import triton
    from triton.backends.nvidia.driver import CudaDriver
    from triton.tools.tensor_descriptor import TensorDescriptor

    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda _: STREAM
    driver.get_device_capability = lambda _: (9, 0)
    triton.runtime.driver.set_active(driver)

    class Tensor:
        def __init__(self, region, dtype, start=0):
            self.dtype = dtype.to_torch()
            self.data_ptr = lambda: POINTERS[region.slot] + region.offset + start * dtype.size
            self.element_size = lambda: dtype.size

    def convert(param, argument):
        if isinstance(param, TensorMapParam):
            base = Tensor(argument.region, param.dtype, argument.start)
            return TensorDescriptor(base, list(argument.shape), list(argument.strides), list(param.box))
        return Tensor(argument, param.dtype) if isinstance(param, PointerParam) else argument

    cubins = []
    for launch in (ADD, GEMM, COPIES):
        source = launch.source
        options = {"num_warps": source.warps, "num_stages": source.stages, "launch_pdl": source.dependent}
        compiled = load_kernel(source)[(launch.blocks,)](*map(convert, source.params, launch.args), **options)
        cubins.append((compiled.asm["cubin"], build(source).cubin))
    theirs = mock.launches()
    mock.clear()
    launcher(ADD, GEMM, COPIES)(POINTERS, STREAM)
    return theirs, mock.launches(), cubins


@pytest.mark.skipif(driver_release() is not None, reason="the mock cannot stand in for a real driver")
def test_same_cubins_and_arguments_as_tritons_own_launcher(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEC_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")  # moec leaves folders out of it
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        theirs, ours, cubins = pool.submit(launch_both_ways, tmp_path).result()
    assert len(ours) == 3
    assert ours == theirs
    assert [jit == built for jit, built in cubins] == [True] * 3


@pytest.mark.parametrize(("version", "flags"), [(13010, [True, False, False]), (13020, [True] * 3)])
def test_small_maps_are_mended_on_older_drivers(mock_cuda, version, flags):
    mock_cuda.set("version", version)
    launcher(COPIES)(POINTERS, 0)
    assert [param.flagged for param in mock_cuda.launches()[0].params if isinstance(param, EncodedMap)] == flags


def test_each_call_takes_its_own_pointers_and_stream(mock_cuda, monkeypatch):
    monkeypatch.setattr(cuda, "ADDRESSES_KEPT", 2)
    run = launcher(GEMM)
    calls = [(0, STREAM), (256, 0), (0, 9), (512, 9), (256, STREAM)]
    for shift, stream in calls:
        run([pointer + shift for pointer in POINTERS], stream)
    seen = mock_cuda.launches()
    assert [(launch.params[0] - POINTERS[0], launch.stream) for launch in seen] == calls
    assert [launch.params[1].address - POINTERS[1] for launch in seen] == [shift for shift, _ in calls]
    assert len(mock_cuda.calls("encode")) == 2 * 4  # the third call's maps were kept, and the fifth's were not


@pytest.mark.parametrize("current", [-1, 0, 1])
def test_runs_on_its_own_device_and_restores_the_context(mock_cuda, current):
    if current >= 0:
        mock_cuda.set_device(current)
    launcher(GEMM, device=1)(POINTERS, 0)
    assert [launch.device for launch in mock_cuda.launches()] == [1]
    assert mock_cuda.current_device() == current


def test_loads_once_for_each_device_even_during_capture(mock_cuda):
    mock_cuda.set("capturing", 1)
    for device in (0, 1, 0, 1):
        launcher(ADD, ADD, device=device)
    assert [load["device"] for load in mock_cuda.calls("load")] == [0, 1]


def test_two_threads_inside_one_launcher(mock_cuda):
    run = launcher(ADD, GEMM)
    meeting = threading.Barrier(2, timeout=60)
    mock_cuda.before_launch(meeting.wait)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda stream: run([pointer + stream for pointer in POINTERS], stream), (256, 512)))
    seen = mock_cuda.launches()
    assert sorted(launch.stream for launch in seen) == [256, 256, 512, 512]
    for launch in seen:
        address = launch.params[1].address if launch.name == "gemm" else launch.params[0] - 32
        assert address == POINTERS[1] + launch.stream


def test_too_much_shared_memory(mock_cuda):
    with pytest.raises(TargetError, match="gemm needs 232449 bytes of shared memory, and the device has 232448"):
        Launcher([GEMM], [dataclasses.replace(build(GEMM.source), shared=232449)], 0)


def test_driver_errors_are_raised_and_leave_the_launcher_usable(mock_cuda):
    run = launcher(GEMM)
    with pytest.raises(TargetError, match="encoding a tensor map at 0x7f0100000002"):
        run([pointer + 2 for pointer in POINTERS], 0)
    mock_cuda.set("launch_result", 700)
    with pytest.raises(TargetError, match="launching gemm failed with CUDA error 700: refused by the mock"):
        run(POINTERS, 0)
    mock_cuda.set("launch_result", 0)
    run(POINTERS, 0)
    assert len(mock_cuda.launches()) == 1 and mock_cuda.current_device() == -1


@pytest.mark.parametrize(
    ("position", "argument"), [(0, 5), (2, 2**31), (1, dataclasses.replace(GEMM.args[1], strides=(1, 512)))]
)
def test_argument_that_does_not_fit(mock_cuda, position, argument):
    args = (*GEMM.args[:position], argument, *GEMM.args[position + 1 :])
    with pytest.raises(TargetError, match="does not fit"):
        launcher(dataclasses.replace(GEMM, args=args))


def test_missing_device_or_driver(mock_cuda):
    with pytest.raises(TargetError, match="cuDeviceGet failed"):
        launcher(ADD, device=2)
    mock_cuda.set("version", 0)
    with pytest.raises(TargetError, match="cuInit failed with CUDA error 100"):
        launcher(ADD)
