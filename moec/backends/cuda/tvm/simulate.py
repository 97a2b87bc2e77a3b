"""Runs TVM's CUDA C on CPU tensors. The host's C++ compiler builds it, unchanged, against a model of the GPU."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from ctypes import addressof, byref, c_char_p, c_int, c_int64, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from moec.backends.cache import cached
from moec.backends.cuda.launch import WARP_THREADS, IntParam, Launch, Source, TensorMapParam
from moec.backends.cuda.model.memory import Buffer, Extent
from moec.backends.cuda.model.tma import Descriptor
from moec.errors import SimulationError, TargetError

_HERE = Path(__file__).parent
_FLAGS = ("-std=c++20", "-shared", "-fPIC", "-w", "-pipe", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE")
_REGION_BITS = 44  # see `Region` in machine.h


class _Region(ctypes.Structure):
    _fields_ = (("data", c_void_p), *((name, c_int64) for name in ("size", "in_flight", "written")), ("name", c_char_p))


class _Launch(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("kernel", "arguments", "regions")),
        *((name, c_int64) for name in ("region_count", "threads", "shared", "registers", "dependent", "blocks")),
    )


class _Map(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("start", "rank", "swizzle_bytes", "loadable")),
        *((name, c_int64 * 5) for name in ("shape", "stride_bytes", "box")),
    )


def run(
    launch: Launch, bound: Sequence[int | Buffer | Descriptor], order: list[int], in_flight: list[Extent], seed: int
) -> list[Extent]:
    """Run one launch's blocks in this order, and give what it wrote. The caller keeps other threads out."""
    source = launch.source
    buffers: list[Buffer] = []
    values: list[Any] = []
    for item in bound:
        if isinstance(item, int):
            values.append(c_int(item))
            continue
        buffers.append(item if isinstance(item, Buffer) else item.buffer)
        address = (len(buffers) << _REGION_BITS) + buffers[-1].address % 256
        values.append(c_int64(address) if isinstance(item, Buffer) else _map(item, address))
    regions = (_Region * len(buffers))(*(_region(buffer, in_flight) for buffer in buffers))
    arguments = (c_void_p * len(values))(*map(addressof, values))
    facts = (source.warps * WARP_THREADS, source.shared, source.registers or 0, source.dependent, launch.blocks)
    kernel = ctypes.cast(_kernel(source).enter, c_void_p)
    described = _Launch(kernel, addressof(arguments), addressof(regions), len(buffers), *facts)
    if problem := _model().moec_simulate(byref(described), (c_int * len(order))(*order), c_uint64(seed)):
        raise SimulationError(f"{source.name}, {problem.decode()}")
    return [buffer.extent for buffer, region in zip(buffers, regions, strict=True) if region.written]


def _region(buffer: Buffer, in_flight: list[Extent]) -> _Region:
    start, end = buffer.extent
    unfinished = any(start < last and first < end for first, last in in_flight)
    return _Region(start, end - start, unfinished, False, buffer.name.encode())


def _map(descriptor: Descriptor, address: int) -> _Map:
    view, box, width = descriptor.view, descriptor.box, descriptor.buffer.width
    strides = tuple(stride * width for stride in view.strides)
    facts = address + view.start * width, len(box), box[-1] * width, descriptor.loadable
    return _Map(*facts, view.shape[::-1], strides[::-1], box[::-1])


@functools.cache
def _model() -> ctypes.CDLL:
    library = _library('#include "model.cc"\n', "-O2", "-ftree-vectorize", mode=ctypes.RTLD_GLOBAL)
    library.moec_simulate.restype = c_char_p
    return library


@functools.cache
def _kernel(source: Source) -> ctypes.CDLL:
    _model()
    kinds = [{IntParam: "int", TensorMapParam: "CUtensorMap"}.get(type(param), "int64_t") for param in source.params]
    arguments = ", ".join(f"*({kind}*)given[{n}]" for n, kind in enumerate(kinds))
    entry = f'extern "C" void enter(void** given) {{ {source.name}({arguments}); }}\n'
    return _library(source.text.replace('"ptx.cuh"', '"model.h"', 1) + entry, "-O0", "-nostdlib", "-fno-exceptions")


@functools.cache
def _toolchain() -> tuple[str, str]:
    """The compiler, and everything else but the text that decides what a build gives."""
    compiler = shutil.which(os.environ.get("CXX") or "g++")
    if compiler is None:
        raise TargetError("simulating TVM's Hopper kernels needs a C++20 compiler: install g++, or set CXX")
    files = (_HERE / name for name in ("model.h", "machine.h", "model.cc", "simulate.py"))
    version = subprocess.run([compiler, "--version"], capture_output=True, text=True, check=False).stdout
    return compiler, "\n".join((version, platform.machine(), *(path.read_text("utf-8") for path in files)))


def _library(text: str, *flags: str, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    compiler, key = _toolchain()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "library.so"

        def make() -> bytes:
            command = [compiler, *_FLAGS, *flags, "-I", str(_HERE), "-x", "c++", "-", "-o", str(path)]
            done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
            if done.returncode:
                cause = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr)
                raise TargetError(f"{compiler} cannot build the simulation: {cause}")
            return path.read_bytes()

        path.write_bytes(cached("tvm-simulation", key + text, make))
        return ctypes.CDLL(str(path), mode)
