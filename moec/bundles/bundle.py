"""Bundles: one layer's built kernels as two files, and those that this process has loaded."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from moec.backends.base import Built
from moec.backends.cpu.program import CpuProgram
from moec.backends.cuda import libcuda
from moec.backends.cuda.program import GpuProgram
from moec.bundles import records
from moec.bundles.folder import checksum
from moec.errors import BundleError, MoecError
from moec.ir.target import Target, load_target
from moec.runtime.definition import Definition, decode
from moec.runtime.entry import Entry
from moec.runtime.layout import Layout
from moec.version import VERSION

FORMAT_VERSION = 1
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
    definition: Definition  # with its target and back end named
    variants: tuple[Variant, ...]
    folder: str
    digest: str

    def serves(self, asked: Definition, target: Target) -> bool:
        """Whether these are kernels of that layer, with the same options, for that kind of device."""
        own = load_target(self.definition.target)
        same = replace(settled(asked, target), target=own.name).encode() == self.definition.encode()
        return same and (own.device, own.capability) == (target.device, target.capability)

    def variant(self, entry: str, layouts: Layouts, tf32: bool, tokens: int) -> Variant:
        """The one with the smallest bucket that holds this many tokens."""
        found = [one for one in self.variants if one.entry == entry]
        if not found:
            raise self._lacks(_missing_entry(entry, list(dict.fromkeys(one.entry for one in self.variants))))
        alike = [one for one in found if one.layouts == layouts]
        if not alike:
            raise self._lacks(min((_differences(one.layouts, layouts) for one in found), key=len)[0])
        exact = [one for one in alike if one.tf32 == tf32]
        if not exact:
            raise self._lacks(f"it was built with torch's TF32 setting {'off' if tf32 else 'on'}")
        large = [one for one in exact if one.max_tokens >= tokens]
        if not large:
            raise self._lacks(f"it serves at most {max(one.max_tokens for one in exact)} tokens")
        return min(large, key=lambda one: one.max_tokens)

    def _lacks(self, why: str) -> BundleError:
        return BundleError(f"the bundle {self.folder} has no kernel for this call: {why}")


_loaded: dict[str, Bundle] = {}  # by digest, the latest last


def settled(asked: Definition, target: Target) -> Definition:
    """The definition as a bundle records it."""
    # On a GPU, "auto" differs from either name: it lets a tuned schedule mix the two.
    backend = target.backend if asked.backend == "auto" and target.device != "cuda" else asked.backend
    return replace(asked, target=target.name, backend=backend, simulate=False, bundle=(), strided=False)


def find(asked: Definition, target: Target, entry: str, layouts: Layouts, tf32: bool, tokens: int) -> Variant | None:
    """A bundle's op gets that bundle's kernels or an error. Any other takes what a loaded bundle happens to have."""
    tf32 = tf32 and target.device == "cuda"
    if asked.bundle:
        own = _named(*asked.bundle)
        if not own.serves(asked, target):
            raise BundleError(f"the bundle {own.folder} holds another layer's kernels")
        return own.variant(entry, layouts, tf32, tokens)
    wanted = entry, layouts, tf32, tokens
    bundles = [] if asked.simulate else [one for one in reversed(list(_loaded.values())) if one.serves(asked, target)]
    variants = (variant for bundle in bundles for variant in bundle.variants)
    return next((one for one in variants if (one.entry, one.layouts, one.tf32, one.max_tokens) == wanted), None)


def _named(digest: str, folder: str) -> Bundle:
    """An op that came from another process, in a saved program or a pickle, looks where its bundle last was."""
    if digest not in _loaded:
        try:
            load(Path(folder), digest)
        except BundleError as error:
            hint = f"this op needs the bundle {digest[:12]}; call moec.load on its folder first"
            raise BundleError(f"{hint} ({error})") from None
    return _loaded[digest]


def _missing_entry(entry: str, held: Sequence[str]) -> str:
    parsed, parts = Entry.parse(entry), list(map(Entry.parse, held))
    if not any(part.name == parsed.name for part in parts):
        return f"it holds {', '.join(dict.fromkeys(part.name for part in parts))}, and not {parsed.name}"
    backward = [part.wanted for part in parts if part.name == parsed.name and part.phase == "backward"]
    if not backward:
        return "it is for inference, and this call needs gradients; use torch.no_grad(), or export the backward kernels"
    has, needs = (", ".join(f"{name} ({dtype})" for name, dtype in wanted) for wanted in (backward[0], parsed.wanted))
    return f"it gives the gradients of {has}, and this call wants {needs}"


def _differences(held: Layouts, given: Layouts) -> list[str]:
    old, new = dict(held), dict(given)
    found = [f"it was built without `{name}`" for name in new if name not in old]
    found += [f"it was built with `{name}`" for name in old if name not in new]
    for name in sorted(old.keys() & new.keys(), key=lambda name: (name != "x", name)):
        for fact, value in vars(new[name]).items():
            if value != (built := getattr(old[name], fact)):
                found.append(f"`{name}` has {fact} {value}, and it was built for {built}")
    return found


def to_files(definition: Definition, variants: Sequence[Variant], compiler: str) -> dict[str, bytes]:
    writer = records.Writer()
    stored = writer.add(tuple(variants))
    content = {
        "format": FORMAT_VERSION,
        "moec": VERSION,
        "compiler": compiler,
        "definition": json.loads(definition.encode()),
        "blob_sha256": checksum(writer.blob),
        "variants": stored,
        "records": writer.records,
    }
    index = json.dumps({"sha256": _digest(content), **content}).replace('{"class"', '\n{"class"')
    return {BLOB: bytes(writer.blob), INDEX: index.encode() + b"\n"}


def load(folder: Path, digest: str | None = None) -> Bundle:
    """Read a bundle, check that this machine can use it, and make it known to `find`."""
    path = folder / INDEX
    try:
        content = json.loads(_read(path))
        if content["format"] != FORMAT_VERSION:
            raise BundleError(f"its format is version {content['format']!r:.20}, and this moec reads {FORMAT_VERSION}")
        found, blob = content.pop("sha256"), _read(folder / BLOB)
        if found != _digest(content):
            raise BundleError(f"{INDEX} is damaged: its checksum does not match")
        if content["blob_sha256"] != checksum(blob):
            raise BundleError(f"{BLOB} is damaged, or belongs to another bundle: its checksum does not match")
        if digest not in (None, found):
            raise BundleError("the folder holds another bundle now")
        definition = decode(json.dumps(content["definition"]))
        load_target(definition.target)
        variants = records.Reader(content["records"], blob).get(content["variants"])
        _check_machine(variants[0].executable, content["compiler"])
    except MoecError as error:
        raise BundleError(f"cannot load the bundle {folder}: {error}") from None
    except (ValueError, LookupError, TypeError, AttributeError, ImportError, RecursionError) as error:
        raise BundleError(f"cannot load the bundle {folder}: {INDEX} is damaged, or not moec's: {error!r}") from None
    _loaded.pop(found, None)
    bundle = _loaded[found] = Bundle(definition, variants, str(folder.absolute()), found)
    return bundle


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
