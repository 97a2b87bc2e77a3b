"""Builds generated Triton source into sm_90a cubins, with no GPU and no C compiler."""

from __future__ import annotations

import base64
import functools
import json
import os
import re
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from moec.backends.base import compiler_release
from moec.backends.cache import cached
from moec.backends.cuda.launch import (
    SCRATCH_POINTERS,
    WARP_THREADS,
    Binary,
    IntParam,
    MapFormat,
    Param,
    PointerParam,
    Source,
    TensorMapParam,
)
from moec.backends.cuda.libcuda import TENSOR_MAP_BYTES
from moec.backends.cuda.triton.frontend import LANGUAGE_LOCK, TYPE_NAMES, load_kernel
from moec.backends.cuda.tvm import build as nvrtc
from moec.errors import TargetError

# Triton reports element types in the device's numbering, which differs from CUtensorMapDataType for these.
_HOST_ELEMENT_TYPES = {8: 10, 9: 8, 10: 9}

_built: dict[Source, Binary] = {}


def build(source: Source) -> Binary:
    """Compile `source`, unless this process or the disk cache has it. Only a compile imports Triton."""
    if source not in _built and source.backend == "tvm":
        _built.setdefault(source, nvrtc.build(source))
    elif source not in _built:
        entry = cached("triton", f"{_toolchain()}\n{source!r}", lambda: _encode(_compile(source)))
        _built.setdefault(source, _decode(entry))
    return _built[source]


def build_all(sources: Sequence[Source], audit: bool = False) -> list[Binary]:
    """Build in parallel. With `audit`, each binary's audit is made in parallel too."""

    def prepare(source: Source) -> object:
        return build(source).audit if audit else build(source)

    if wanted := [source for source in dict.fromkeys(sources) if audit or source not in _built]:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(prepare, wanted))
    return [build(source) for source in sources]


@functools.cache
def _toolchain() -> str:
    """Everything but the source that decides what a build gives."""
    settings = sorted(item for item in os.environ.items() if re.fullmatch(r"TRITON_\w+(?<!_DIR)(?<!_HOME)", item[0]))
    return f"{compiler_release('triton')}\n{settings}\n{Path(__file__).read_text()}"


def _encode(fields: dict[str, Any]) -> bytes:
    return zlib.compress(json.dumps(fields | {"cubin": base64.b64encode(fields["cubin"]).decode()}).encode(), 1)


def _decode(entry: bytes) -> Binary:
    fields = json.loads(zlib.decompress(entry))
    fields["cubin"] = base64.b64decode(fields["cubin"])
    fields["maps"] = tuple(MapFormat(kind, size, swizzle, tuple(box)) for kind, size, swizzle, box in fields["maps"])
    fields["param_bytes"] = tuple(fields["param_bytes"])
    return Binary(**fields)


def _compile(source: Source) -> dict[str, Any]:
    """The fields of the source's `Binary`."""
    try:
        stages, metadata = _run_stages(source)
    except Exception as error:
        raise TargetError(f"Triton cannot build {source.name}: {_root_cause(error)}") from error
    if metadata["global_scratch_size"] or metadata["profile_scratch_size"]:
        raise TargetError(f"{source.name} needs Triton's scratch memory, which moec's launcher does not provide")
    maps = [
        (_HOST_ELEMENT_TYPES.get(m["elem_type"], m["elem_type"]), m["elem_size"], m["swizzle"], m["block_size"])
        for m in metadata["tensordesc_meta"] or ()
    ]
    expected = [size for param in source.params for size in _param_bytes(param)] + [8] * SCRATCH_POINTERS
    found = _ptx_param_bytes(stages["ptx"])
    if found != expected or len(maps) != sum(isinstance(param, TensorMapParam) for param in source.params):
        raise TargetError(f"Triton gave {source.name} parameters of {found} bytes, but moec passes {expected}")
    return {
        "name": metadata["name"],
        "cubin": stages["cubin"],
        "shared": metadata["shared"],
        "threads": metadata["num_warps"] * WARP_THREADS,
        "maps": maps,
        "param_bytes": found,
        "ttgir": stages["ttgir"],
    }


def _run_stages(source: Source) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each stage's output, and Triton's metadata.

    `triton.compile` runs the same stages, but first spends a second on hashing its own library, and then stores
    every stage in a cache of its own, which has to be writable.
    """
    with LANGUAGE_LOCK:
        from triton._C.libtriton import ir
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource, make_backend

        target = GPUTarget("cuda", 90, WARP_THREADS)
        backend = make_backend(target)
        options = backend.parse_options(
            {
                "num_warps": source.warps,
                "num_stages": source.stages,
                "maxnreg": source.registers,
                "launch_pdl": source.dependent,
                "enable_fp_fusion": True,  # the default differs between releases
                "sanitize_overflow": False,  # these checks are dropped later anyway, outside debug builds
            }
        )
        aligned = [i for i, param in enumerate(source.params) if isinstance(param, PointerParam) and param.aligned]
        program = ASTSource(
            load_kernel(source),
            {param.name: _type_name(param) for param in source.params},
            attrs={(i,): [["tt.divisibility", 16]] for i in aligned},
        )
        context = ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        codegen = backend.get_codegen_implementation(options)
        module = program.make_ir(target, options, codegen, backend.get_module_map(), context)

    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, program.language)
    metadata = {"target": target, **vars(options)}
    outputs = {}
    for name, stage in stages.items():
        module = stage(module, metadata)
        # Source locations name this machine's folders, which a bundle must not give away.
        if name == "ptx":
            module = re.sub(r'(\.file\s+\d+ ")[^"\n]*/', r"\1", module)
        outputs[name] = re.sub(r"(?m)^#loc.*\n| loc\(#loc\d*\)", "", str(module)) if name == "ttgir" else module
    return outputs, metadata


def _root_cause(error: BaseException) -> str:
    """One line. Triton's own message quotes the kernel up to the fault, and ends with what went wrong."""
    while error.__cause__:
        error = error.__cause__
    return " ".join((getattr(error, "error_message", None) or f"{type(error).__name__}: {error}").split())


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
