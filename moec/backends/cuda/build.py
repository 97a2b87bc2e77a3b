"""The one way from a kernel's source to a binary. What breaks a rule of `hazards` is neither cached nor given out."""

from __future__ import annotations

import base64
import functools
import json
import os
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

from moec.backends.cache import cached
from moec.backends.cuda.hazards import hazards
from moec.backends.cuda.launch import Binary, MapFormat, Source
from moec.backends.cuda.triton import build as triton_build
from moec.backends.cuda.tvm import build as tvm_build
from moec.errors import TargetError

_COMPILERS = {"triton": triton_build, "tvm": tvm_build}
_built: dict[Source, Binary] = {}


def build(source: Source) -> Binary:
    """Compile `source`, unless this process or the disk cache has it."""
    if source not in _built:
        key = f"{_COMPILERS[source.backend].toolchain()}\n{_rules()}\n{source!r}"
        _built.setdefault(source, _decode(cached("cubin", key, lambda: _encode(_compile(source)))))
    return _built[source]


def build_all(sources: Sequence[Source]) -> list[Binary]:
    """Build in parallel."""
    if wanted := [source for source in dict.fromkeys(sources) if source not in _built]:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(build, wanted))
    return [build(source) for source in sources]


def vetted(source: Source, binary: Binary) -> Binary:
    """A stored binary if it is safe to launch, and otherwise its source built again."""
    if not binary.suspect:
        return binary
    try:
        triton_build.toolchain()
    except TargetError:
        raise TargetError(
            f"{binary.name} comes from a bundle of moec 0.1.0, and may overwrite registers that the tensor cores are "
            "still reading; export the bundle again with this moec, or `pip install triton` to have it rebuilt here"
        ) from None
    return build(source)


def _compile(source: Source) -> Binary:
    for binary in _COMPILERS[source.backend].candidates(source):
        if not (found := [] if binary.vetted else hazards(binary)):
            return replace(binary, vetted=True)
    raise TargetError(f"{source.name} is unsafe as it is built here ({found[0]}); try another schedule or compiler")


@functools.cache
def _rules() -> str:
    return "".join(Path(__file__).with_stem(name).read_text("utf-8") for name in ("hazards", "sass"))


def _encode(binary: Binary) -> bytes:
    return zlib.compress(json.dumps(asdict(binary) | {"cubin": base64.b64encode(binary.cubin).decode()}).encode(), 1)


def _decode(entry: bytes) -> Binary:
    fields = json.loads(zlib.decompress(entry))
    fields["cubin"] = base64.b64decode(fields["cubin"])
    fields["maps"] = tuple(MapFormat(**form | {"box": tuple(form["box"])}) for form in fields["maps"])
    fields["param_bytes"] = tuple(fields["param_bytes"])
    return Binary(**fields)
