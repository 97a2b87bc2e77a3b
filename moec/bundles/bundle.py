"""Bundles: one layer's built kernels as two files."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moec.backends.base import Built
from moec.backends.cpu.program import CpuProgram
from moec.backends.cuda import libcuda
from moec.backends.cuda.program import GpuProgram
from moec.bundles import records
from moec.bundles.folder import checksum, current
from moec.errors import BundleError, MoecError
from moec.ir.layout import Layout
from moec.version import VERSION

FORMAT_VERSION = 2  # version 1 named each record's class by its module, and opens too
INDEX, BLOB = "bundle.json", "bundle.bin"
MAX_FILE_BYTES = 2**28

Layouts = tuple[tuple[str, Layout], ...]


@dataclass(frozen=True)
class Variant:
    """The kernels for one entry point, set of layouts and bucket."""

    entry: str
    layouts: Layouts
    tf32: bool
    max_tokens: int
    keywords: tuple[str, ...]  # whose tensors the program takes, in order
    executable: Built


@dataclass(frozen=True)
class Bundle:
    definition: str  # as the runtime encodes it, with its target and back end named
    variants: tuple[Variant, ...]
    folder: str
    digest: str
    version: int  # of its format


def to_files(definition: str, variants: Sequence[Variant], compiler: str) -> dict[str, bytes]:
    writer = records.Writer()
    stored = writer.add(tuple(variants))
    content = {
        "format": FORMAT_VERSION,
        "moec": VERSION,
        "compiler": compiler,
        "definition": json.loads(definition),
        "blob_sha256": checksum(writer.blob),
        "variants": stored,
        "records": writer.records,
    }
    index = json.dumps({"sha256": _digest(content), **content}).replace('{"class"', '\n{"class"')
    return {BLOB: bytes(writer.blob), INDEX: index.encode() + b"\n"}


def load(folder: Path) -> Bundle:
    """Read a bundle, and check that this machine can use it."""
    with blamed(folder):
        content = json.loads(_read(current(folder, INDEX)))
        if (version := content["format"]) not in range(1, FORMAT_VERSION + 1):
            raise BundleError(f"its format is version {version!r:.20}, and this moec reads 1 to {FORMAT_VERSION}")
        digest, blob = content.pop("sha256"), _read(current(folder, BLOB))
        if digest != _digest(content):
            raise BundleError(f"{INDEX} is damaged: its checksum does not match")
        if content["blob_sha256"] != checksum(blob):
            raise BundleError(f"{BLOB} is damaged, or belongs to another bundle: its checksum does not match")
        variants = records.Reader(content["records"], blob).get(content["variants"])
        _check_machine(variants[0].executable, content["compiler"])
        return Bundle(json.dumps(content["definition"]), variants, str(folder.absolute()), digest, version)


@contextmanager
def blamed(folder: Path) -> Iterator[None]:
    """Whatever goes wrong in reading a bundle becomes a `BundleError` that names its folder."""
    try:
        yield
    except (MoecError, ImportError) as error:
        raise BundleError(f"cannot load the bundle {folder}: {error}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise BundleError(f"cannot load the bundle {folder}: {INDEX} is damaged, or not moec's: {error!r}") from None


def _digest(content: dict[str, Any]) -> str:
    """Of the values, so that a tool may change the file's spacing and line ends."""
    return checksum(json.dumps(content, sort_keys=True).encode())


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_BYTES or not path.is_file():
            raise BundleError(f"{path.name} must be a file of at most {MAX_FILE_BYTES} bytes")
        return path.read_bytes()
    except OSError as error:
        raise BundleError(f"cannot read {path.name}: {error.strerror}") from None


def _check_machine(program: Built, compiler: str) -> None:
    """A GPU's architecture is checked at the first call, when its device is known."""
    if isinstance(program, CpuProgram):
        program.check_host()
    elif isinstance(program, GpuProgram) and (driver := libcuda.driver_release()):
        # A driver runs the code of any CUDA release with its own major number or an earlier one.
        needed = max(_cuda_release(binary.cubin) for binary in program.binaries)
        if needed > driver:
            raise BundleError(f"{compiler} built it with CUDA {needed}, and this machine's driver is for CUDA {driver}")


def _cuda_release(cubin: bytes) -> int:
    """The major number. Newer assemblers leave a note, and older ones put ten times the release in the ELF version."""
    note = re.search(rb"Cuda compilation tools, release (\d+)", cubin)
    return int(note[1]) if note else cubin[20] // 10
