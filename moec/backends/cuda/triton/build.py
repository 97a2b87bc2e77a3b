"""Compiles generated Triton source into cubins, with no GPU and no C compiler. Only a compile imports Triton."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from moec.backends.base import compiler_release
from moec.backends.cuda.launch import (
    SCRATCH_POINTERS,
    TENSOR_MAP_BYTES,
    WARP_THREADS,
    Binary,
    IntParam,
    MapFormat,
    Param,
    PointerParam,
    Source,
    TensorMapParam,
)
from moec.backends.cuda.triton import mend
from moec.backends.cuda.triton.frontend import LANGUAGE_LOCK, TYPE_NAMES, load_kernel
from moec.errors import TargetError

if TYPE_CHECKING:
    from moec.backends.cuda.triton.internals import Compilation

# Triton reports element types in the device's numbering, which differs from CUtensorMapDataType for these.
_HOST_ELEMENT_TYPES = {8: 10, 9: 8, 10: 9}
# A kernel with none of these has nothing that the rules for machine code look at.
_HAZARDOUS = re.compile(r"wgmma\.|tcgen05\.|cp\.async\.bulk|[su]16x2|ld\.global\S*\.nc")


@functools.cache
def toolchain() -> str:
    """Everything but the source that decides what a build gives."""
    settings = sorted(item for item in os.environ.items() if re.fullmatch(r"TRITON_\w+(?<!_DIR)(?<!_HOME)", item[0]))
    code = (Path(__file__).with_stem(name).read_text("utf-8") for name in ("build", "mend", "internals"))
    return "\n".join((compiler_release("triton"), str(settings), *code))


def candidates(source: Source) -> Iterator[Binary]:
    """Binaries of the source, the fastest first. Each is assembled only if the one before it is turned down."""
    with _reporting(source):
        compilation, ttgir, ptx = lower(source)
    if compilation.needs_scratch:
        raise TargetError(f"{source.name} needs Triton's scratch memory, which moec's launcher does not provide")
    maps = tuple(MapFormat(_HOST_ELEMENT_TYPES.get(kind, kind), *rest) for kind, *rest in compilation.tensor_maps)  # type: ignore[arg-type]
    expected = [size for param in source.params for size in _param_bytes(param)] + [8] * SCRATCH_POINTERS
    found = _ptx_param_bytes(ptx)
    if found != expected or len(maps) != sum(isinstance(param, TensorMapParam) for param in source.params):
        raise TargetError(f"Triton gave {source.name} parameters of {found} bytes, but moec passes {expected}")
    shared, threads = compilation.shared_bytes, compilation.warps * WARP_THREADS
    harmless = not _HAZARDOUS.search(ptx)
    for variant in mend.variants(ptx):
        with _reporting(source):
            cubin = compilation.assemble(variant)
        yield Binary(source.name, cubin, shared, threads, maps, tuple(found), ttgir, vetted=harmless)


def lower(source: Source) -> tuple[Compilation, str, str]:
    """With the TTGIR and the PTX. Source locations name this machine's folders, which a bundle must not give away."""
    with LANGUAGE_LOCK:
        from moec.backends.cuda.triton.internals import Compilation

        compilation = Compilation(
            load_kernel(source),
            {param.name: _type_name(param) for param in source.params},
            [i for i, param in enumerate(source.params) if isinstance(param, PointerParam) and param.aligned],
            source.capability,
            num_warps=source.warps,
            num_stages=source.stages,
            maxnreg=source.registers,
            launch_pdl=source.dependent,
            enable_fp_fusion=True,  # the default differs between releases
            supported_fp8_dtypes=("fp8e4nv",),  # a GPU that cannot convert it can still load it
            sanitize_overflow=False,  # these checks are dropped later anyway, outside debug builds
        )
    ttgir, ptx = compilation.lower()
    ttgir = re.sub(r"(?m)^#loc.*\n| loc\(#loc\d*\)", "", ttgir)
    return compilation, ttgir, re.sub(r'(\.file\s+\d+ ")[^"\n]*/', r"\1", ptx)


@contextmanager
def _reporting(source: Source) -> Iterator[None]:
    """Turn whatever Triton raises into one line."""
    with LANGUAGE_LOCK:
        from moec.backends.cuda.triton.internals import error_text

    try:
        yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        text = error_text(cause) or f"{type(cause).__name__}: {cause}"
        raise TargetError(f"Triton cannot build {source.name}: {' '.join(text.split())}") from error


def _type_name(param: Param) -> str:
    if isinstance(param, IntParam):
        return "i32"
    element = TYPE_NAMES[param.dtype]
    return f"*{element}" if isinstance(param, PointerParam) else f"tensordesc<{element}{list(param.box)}>"


def _param_bytes(param: Param) -> list[int]:
    if isinstance(param, TensorMapParam):
        return [TENSOR_MAP_BYTES] + [4] * len(param.box) + [8] * len(param.box)
    return [4 if isinstance(param, IntParam) else 8]


def _ptx_param_bytes(ptx: str) -> list[int]:
    header = ptx.partition(".entry")[2].partition(")")[0]
    params = re.findall(r"\.param .*?\.[usbf](\d+) .*?(?:\[(\d+)\])?,?$", header, re.MULTILINE)
    return [int(bits) // 8 * int(count or 1) for bits, count in params]
