"""A mock CUDA driver. Import `mock_cuda_fixture` into a test module to launch against it, as `mock_cuda`."""

import ctypes
import importlib.util
import json
import re
import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from moec.backends.cuda import libcuda
from moec.backends.cuda.launch import TensorMapParam


@dataclass(frozen=True)
class EncodedMap:
    """The arguments of `cuTensorMapEncodeTiled`, innermost dimension first, with strides in bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    steps: tuple[int, ...]
    modes: tuple[int, ...]  # element type, interleave, swizzle, L2 promotion, fill
    flagged: bool  # as the driver left it


@dataclass(frozen=True)
class RecordedLaunch:
    name: str
    device: int
    grid: list[int]
    block: list[int]
    shared: int
    stream: int
    dependent: bool
    params: list[int | EncodedMap]


def _decode(param):
    if len(param) <= 8:
        return int.from_bytes(param, "little", signed=True)
    address, flags, *fields, kind, rank, interleave, swizzle, promotion, fill = struct.unpack_from("11Q5H11B", param)
    arrays = (tuple(fields[at : at + count]) for at, count in ((0, rank), (5, rank - 1), (9, rank), (14, rank)))
    return EncodedMap(address, *arrays, (kind, interleave, swizzle, promotion, fill), bool(flags))


class MockCuda:
    """Built in `folder`. All later loads of libcuda.so.1 in the process get it, so a process has only one."""

    def __init__(self, folder):
        self.path, self._log = Path(folder, "libcuda.so.1"), Path(folder, "calls.jsonl")
        headers = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"
        flags = ["-shared", "-fPIC", f"-I{headers}", "-Wl,-soname,libcuda.so.1"]
        subprocess.run(["gcc", *flags, Path(__file__).with_suffix(".c"), "-o", self.path], check=True)
        self.library = ctypes.CDLL(str(self.path))
        self.clear()

    def clear(self):
        self.library.mock_log_to(bytes(self._log))

    def calls(self, kind):
        """The calls of one kind since `clear`: "load", "encode" or "launch"."""
        records = map(json.loads, self._log.read_text().splitlines())
        return [record for record in records if record.pop("call") == kind]

    def launches(self):
        return [
            RecordedLaunch(**record | {"params": [_decode(bytes.fromhex(param)) for param in record["params"]]})
            for record in self.calls("launch")
        ]

    def set(self, name, value):
        """Set "capturing", "version", "unlogged_launches", or "launch_result" to make launches fail."""
        ctypes.c_int.in_dll(self.library, f"mock_{name}").value = value

    def allocate(self, storages, launches):
        """Map memory, as (address, size). From now on these launches fault if a view that they load starts outside."""
        for storage in storages:
            self.library.mock_allocate(*map(ctypes.c_uint64, storage))
        for source in (launch.source for launch in launches):
            maps = [param.name for param in source.params if isinstance(param, TensorMapParam)]
            loaded = [re.search(rf"\b{name}\.load\(|tma_load\(.*\b{name}\b", source.text) for name in maps]
            bits = sum(1 << position for position, found in enumerate(loaded) if found)
            self.library.mock_loads_through(source.name.encode(), ctypes.c_uint64(bits))

    def before_launch(self, callback):
        """Run `callback` inside each launch, before its parameters are read."""
        self._callback = ctypes.CFUNCTYPE(None)(callback)
        ctypes.c_void_p.in_dll(self.library, "mock_before_launch").value = ctypes.cast(
            self._callback, ctypes.c_void_p
        ).value

    def set_device(self, device):
        """Make a device current on this thread, as torch does."""
        context = ctypes.c_void_p()
        self.library.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
        self.library.cuCtxSetCurrent(context)

    def current_device(self):
        """-1 if this thread has no context."""
        return self.library.mock_current_device()


def pretend(monkeypatch, name, capability, processors=132, shared=232448):
    """Have torch describe such a GPU."""
    facts = SimpleNamespace(
        multi_processor_count=processors, max_threads_per_multi_processor=2048, shared_memory_per_block_optin=shared
    )
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: facts)


_loaded = []


@pytest.fixture(name="mock_cuda")
def mock_cuda_fixture(tmp_path_factory):
    """The driver as it is when a process starts, which launchers made during the test use."""
    if libcuda.driver_release():
        pytest.skip("this process has a real driver")
    if not _loaded:
        _loaded.append(MockCuda(tmp_path_factory.mktemp("cuda")))
    (mock,) = _loaded
    mock.library.mock_reset(13000)
    mock.clear()
    yield mock
    mock.library.mock_reset(0)
    libcuda._open.cache_clear()
