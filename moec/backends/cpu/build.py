"""Builds tile kernels into machine code for this host, with no C compiler."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moec.backends.base import compiler_release
from moec.backends.cache import cached
from moec.backends.cpu.instruction_sets import InstructionSet, host_name
from moec.ir.dtype import U8
from moec.ir.expr import Expr, Var, walk
from moec.ir.formats import FORMATS
from moec.ir.kernel import Buffer, Packed
from moec.ir.tile import TileKernel

_MFD_CLOEXEC = 1


@dataclass(frozen=True)
class Unit:
    """One kernel to build. Units with the same key give the same code."""

    key: str
    name: str = field(compare=False)
    kernel: TileKernel = field(compare=False, repr=False)
    buffers: tuple[Buffer, ...] = field(compare=False, repr=False)
    isa: InstructionSet = field(compare=False, repr=False)

    @staticmethod
    def of(kernel: TileKernel, isa: InstructionSet) -> Unit:
        buffers = tuple(dict.fromkeys(buffer for access in kernel.accesses() for buffer in access.buffer.stored))
        name = f"moec_{kernel.name}"
        return Unit(digest((_toolchain(), name, kernel.body, isa), {}), name, kernel, buffers, isa)


_built: dict[str, bytes] = {}


def build_all(units: Sequence[Unit]) -> list[bytes]:
    """An ELF object for each unit. What neither this process nor the disk cache has is compiled, in parallel."""

    def build(unit: Unit) -> None:
        _built[unit.key] = cached("tvm-cpu", unit.key, lambda: _object(unit))

    if wanted := [unit for unit in dict.fromkeys(units) if unit.key not in _built]:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(build, wanted))
    return [_built[unit.key] for unit in units]


def listings(unit: Unit) -> tuple[str, str]:
    """The TIRx source and the assembly. A call needs neither, so they are made apart from the object."""

    def make() -> bytes:
        source, compiled = _compile(unit)
        return json.dumps([source.script(), compiled.inspect_source("asm")]).encode()

    source, assembly = json.loads(cached("tvm-cpu-listing", unit.key, make))
    return source, assembly


def _object(unit: Unit) -> bytes:
    # A file in memory: LLVM ends the whole process when a write fails, as one to a full temporary folder would.
    with open(_memory_file(), "rb") as file:
        _compile(unit)[1].write_to_file(f"/proc/self/fd/{file.fileno()}", "o")
        return file.read()


def _memory_file() -> int:
    # Portable builds of Python, such as uv's, lack `os.memfd_create`.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"kernel.o", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _compile(unit: Unit) -> tuple[Any, Any]:
    from moec.backends.cpu.emit import emit
    from moec.backends.tirx.internals import generate

    target = {"kind": "llvm", "mcpu": unit.isa.processor, "mattr": list(unit.isa.features)}
    function = emit(unit.kernel, unit.name, unit.buffers, unit.isa)
    # The emitter leaves nothing for TVM's pipeline to lower, and its simplifier does not respect NaN.
    return generate(function, unit.name, target)


@functools.cache
def _toolchain() -> str:
    """Everything but the kernel and the instruction set that decides what a build gives."""
    backends = Path(__file__).parents[1]
    sources = [path.read_text("utf-8") for name in ("cpu", "tirx") for path in sorted((backends / name).glob("*.py"))]
    return digest((compiler_release("tvm"), host_name(), *sources), {})


def digest(item: Any, known: dict[Expr, str]) -> str:
    """Stands for a piece of IR in any process. Its `repr` would too, but repeats a shared node at each use."""
    if not isinstance(item, Expr):
        return _digest_of_parts(item, known)
    for node in walk(item, into=lambda node: node not in known):
        if node not in known:
            known[node] = _digest_of_parts(node, known)
    return known[item]


def _digest_of_parts(item: Any, known: dict[Expr, str]) -> str:
    if isinstance(item, Packed):
        isa, code = FORMATS[item.format], Var("code", U8)
        decoding = isa.decode(code, code, *[code] * len(item.parts))
        parts: Any = (item.strides, item.codes, item.parts, isa.block, isa.per_byte, isa.scale_dtype, decoding)
    elif isinstance(item, Buffer):
        parts = (item.name, item.dtype, item.strides)  # code depends on neither its size nor its alignment
    elif dataclasses.is_dataclass(item):
        parts = [getattr(item, field.name) for field in dataclasses.fields(item)]
    elif isinstance(item, tuple):
        parts = item
    else:
        return repr(item)
    text = " ".join((type(item).__name__, *(digest(part, known) for part in parts)))
    return hashlib.sha256(text.encode()).hexdigest()
