"""What the runtime asks of a back end."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from moec.errors import TargetError
from moec.ir.kernel import Program
from moec.ir.target import Target
from moec.ir.tile import TileKernel

if TYPE_CHECKING:
    import torch

# Runs the kernels on a call's tensors: the program's inputs, its outputs, and then its scratch.
Runner = Callable[[Sequence["torch.Tensor"]], None]

# The module that defines `Executable` for each back end and kind of device.
_BACKENDS = {
    ("triton", "cuda"): "moec.backends.cuda.executable",
    ("tvm", "cuda"): "moec.backends.cuda.executable",  # a schedule names the back end of each GPU kernel
    ("tvm", "cpu"): "moec.backends.cpu.executable",
}
_PACKAGES = {"triton": "triton", "tvm": "apache-tvm"}


@dataclass(frozen=True)
class KernelReport:
    name: str
    blocks: int
    facts: dict[str, Any]  # what the built code shows: registers, instructions and so on
    files: dict[str, bytes] = field(repr=False)  # source and binary, by suffix


class Built(Protocol):
    """A program that needs no compiler any more. It is a frozen dataclass of plain values, which a bundle can store."""

    def runner(self, tokens: int, device: torch.device, simulate: bool) -> tuple[Runner, int]:
        """How to run a call with this many tokens, and the bytes of scratch that it needs."""


class Executable(Built, Protocol):
    """A tile program in a back end's own language. It compiles what it needs on demand."""

    def __init__(self, program: Program[TileKernel], target: Target, tf32: bool) -> None: ...

    def build(self) -> None:
        """Compile whatever the cache lacks. Needs no device."""

    def built(self) -> Built: ...

    def scratch_bytes(self, tokens: int) -> int: ...

    def report(self, tokens: int) -> list[KernelReport]: ...


def executable_type(backend: str, target: Target) -> type[Executable]:
    name = target.backend if backend == "auto" else backend
    if (name, target.device) not in _BACKENDS:
        known = ", ".join(other for other, device in _BACKENDS if device == target.device)
        raise TargetError(f"the target {target.name} has no back end {backend!r}; it has {known}")
    return importlib.import_module(_BACKENDS[name, target.device]).Executable


@functools.cache
def compiler_release(backend: str) -> str:
    """Such as "triton 3.6.0". This does not import it."""
    try:
        return f"{backend} {importlib.metadata.version(_PACKAGES[backend])}"
    except importlib.metadata.PackageNotFoundError:
        raise TargetError(f"building for the back end {backend} needs it: pip install {_PACKAGES[backend]}") from None


def require_compiler(backend: str) -> None:
    """Raise an error that says what is lacking, unless the back end's compiler can be imported."""
    try:
        importlib.import_module(backend)
    except (ImportError, OSError) as error:
        problem = f"building kernels needs {_PACKAGES[backend]}, which cannot be imported ({error})"
        raise TargetError(f"{problem}: pip install {_PACKAGES[backend]}") from error
    compiler_release(backend)
