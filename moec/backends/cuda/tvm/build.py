"""Builds TVM's CUDA C into sm_90a cubins with NVRTC, which needs no GPU, no toolkit and no C compiler."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from pathlib import Path

from cuda.bindings import nvrtc

from moec.backends.base import compiler_release
from moec.backends.cuda.launch import (
    TENSOR_MAP_BYTES,
    WARP_THREADS,
    Binary,
    IntParam,
    MapFormat,
    Source,
    TensorMapParam,
)
from moec.errors import TargetError
from moec.ir.dtype import BF16, F8, F16, DType
from moec.ir.warps import MATRIX_DEPTH_BYTES

NARROW = {BF16: "bf16", F16: "f16", F8: "e4m3"}  # as PTX names them
WGMMA_COLUMNS = (16, 32, 64, 128, 256)
_OPTIONS = (b"--gpu-architecture=sm_90a", b"--std=c++17", b"--ptxas-options=-v", b"--diag-suppress=177,549,550")
_ELEMENT_TYPES = {F8: 0, F16: 6, BF16: 9}  # CUtensorMapDataType
_SWIZZLES = {32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle, by the bytes in a box's row


def map_format(param: TensorMapParam) -> MapFormat:
    size = param.dtype.size
    return MapFormat(_ELEMENT_TYPES[param.dtype], size, _SWIZZLES[param.box[-1] * size], param.box)


@functools.cache
def toolchain() -> str:
    """Everything but the source that decides what a build gives."""
    return f"{nvrtc_version()}\n{_headers()}\n{Path(__file__).read_text('utf-8')}"


def candidates(source: Source) -> Iterator[Binary]:
    """There is only one."""
    log, cubin = _compile(source)
    used = re.search(r"Used (\d+) registers", log)
    if source.registers and (not used or int(used[1]) < source.registers):
        # Its consumers would wait for ever for registers that the block does not have.
        raise TargetError(f"{source.name} has to start with {source.registers} registers, and ptxas says: {log}")
    maps = tuple(map_format(param) for param in source.params if isinstance(param, TensorMapParam))
    sizes = tuple({IntParam: 4, TensorMapParam: TENSOR_MAP_BYTES}.get(type(param), 8) for param in source.params)
    warnings = "\n".join(re.findall(r"^ptxas.*(?:warning|\(C\d{4}\)).*$", log, re.MULTILINE))
    threads = source.warps * WARP_THREADS
    yield Binary(source.name, cubin, source.shared, threads, maps, sizes, "", "tvm", source.stages, warnings)


@functools.cache
def can_build() -> bool:
    try:
        return bool(compiler_release("tvm") and nvrtc_version())
    except TargetError:
        return False


def nvrtc_version() -> tuple[int, int]:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError:  # no library
        raise TargetError("building TVM's Hopper kernels needs NVRTC: pip install nvidia-cuda-nvrtc") from None
    return major, minor


@functools.cache
def _headers() -> dict[str, str]:
    wrappers = (_wgmma(dtype, columns) for dtype in _ELEMENT_TYPES for columns in WGMMA_COLUMNS)
    return {"ptx.cuh": Path(__file__).with_name("ptx.cuh").read_text("utf-8"), "wgmma.cuh": "".join(wrappers)}


def _wgmma(dtype: DType, columns: int) -> str:
    """The instruction names each of its accumulators, so each width needs a wrapper of its own."""
    count = columns // 2
    a, b, add, transpose_a, transpose_b = (f"%{count + n}" for n in range(5))
    sums, bound = (", ".join(form.format(n) for n in range(count)) for form in ("%{}", '"+f"(d[{}])'))
    name, transposes = NARROW[dtype], f", {transpose_a}, {transpose_b}" * (dtype.size == 2)
    return (
        f"template <int A, int B> INLINE void wgmma_{name}_{columns}(float* d, uint64_t a, uint64_t b, bool add) {{\n"
        f'  asm volatile("{{ .reg .pred p; setp.ne.u32 p, {add}, 0; '
        f"wgmma.mma_async.sync.aligned.m64n{columns}k{MATRIX_DEPTH_BYTES // dtype.size}.f32.{name}.{name} "
        f'{{{sums}}}, {a}, {b}, p, 1, 1{transposes}; }}"\n'
        f'    : {bound} : "l"(a), "l"(b), "r"(uint(add)), "n"(A), "n"(B));\n}}\n'
    )


def _compile(source: Source) -> tuple[str, bytes]:
    """The log and the cubin."""
    texts, names = ([item.encode() for item in items] for items in (_headers().values(), _headers()))
    _, program = nvrtc.nvrtcCreateProgram(source.text.encode(), b"kernel.cu", len(names), texts, names)

    def fetch(what: str) -> bytes:
        _, size = getattr(nvrtc, f"nvrtcGet{what}Size")(program)
        getattr(nvrtc, f"nvrtcGet{what}")(program, found := bytearray(size))
        return bytes(found)

    try:
        # NVRTC's own cache would start the driver, and what it holds comes without the assembler's log.
        options = [*_OPTIONS, *([b"--no-cache"] if nvrtc_version() >= (12, 9) else [])]
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if failed:
            cause = next((line for line in log.splitlines() if "error" in line or "fatal" in line), f"error {failed}")
            raise TargetError(f"NVRTC cannot build {source.name}: {cause}")
        return log, fetch("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
