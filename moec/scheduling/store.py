"""Measured schedules, as one JSON file for each device, toolchain and set of problems."""

from __future__ import annotations

import hashlib
import json
import os
import re
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from moec.backends.base import compiler_release
from moec.errors import InputError, MoecError
from moec.ir.problem import Kind
from moec.ir.schedule import Schedule, Tiling, power_of_two
from moec.ir.target import Target
from moec.scheduling import version1
from moec.scheduling.job import Work
from moec.spec import checks

FORMAT_VERSION = 2
KERNEL_VERSION = 1  # raise this when a change to the passes makes old timings meaningless
MAX_FILE_BYTES = 2**20
_LAYER_FIELDS = ("family", "height", "chunk", "fuse_logits", "dependent")


@dataclass(frozen=True)
class Key:
    """A record counts as measured only where all of these match."""

    device: str
    toolchain: str
    layer: str
    kernel_version: int = KERNEL_VERSION
    sizes: str = ""  # what a file of version 1 calls the layer
    migrates: bool = False  # whether that version's stages are this layer's kernels

    @staticmethod
    def of(work: Work, sizes: str, target: Target) -> Key:
        kinds = [problem.kind for problem in work.sorted]
        migrates = len(set(kinds)) == len(kinds) and set(kinds) <= {*version1.KINDS.values(), Kind.map, Kind.quantize}
        return Key(target.model, _toolchain(target.backend), str(work), KERNEL_VERSION, sizes, migrates)

    @property
    def fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("device", "toolchain", "layer", "kernel_version")}

    def file(self, folder: Path) -> Path:
        routing = self.layer.split()[0]
        return self._named(folder, f"{routing}-{hashlib.sha256(self.layer.encode()).hexdigest()[:10]}")

    def version1_file(self, folder: Path) -> Path:
        return self._named(folder, self.sizes)

    def _named(self, folder: Path, layer: str) -> Path:
        parts = (self.device, self.toolchain, layer, f"v{self.kernel_version}")
        return folder / ("_".join(re.sub(r"[^a-z0-9.]+", "-", part.lower()).strip("-") for part in parts) + ".json")


@dataclass(frozen=True)
class Record:
    """One bucket's result."""

    schedule: Schedule
    seconds: float  # of the whole layer
    routing: str
    date: str
    torch: str
    tried: dict[str, int] = field(default_factory=dict)  # how far down each problem's ranking the search has come
    kernel_seconds: dict[str, float] = field(default_factory=dict)  # from the layer's start to the end of that problem


def _toolchain(backend: str) -> str:
    """Without its patch number."""
    return ".".join(compiler_release(backend).split(".")[:2])


def user_folder() -> Path:
    """`$MOEC_SCHEDULE_DIR`, else `$XDG_DATA_HOME/moec/schedules`. Not the cache: these take minutes to replace."""
    data = Path(os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share"))
    return Path(os.path.expanduser(os.environ.get("MOEC_SCHEDULE_DIR") or data / "moec" / "schedules"))


def read(folder: Path, key: Key) -> dict[int, Record]:
    """The records by bucket. Raises InputError for a file that is there but cannot be used."""
    records = _read(key.file(folder), FORMAT_VERSION, key)
    return _read(key.version1_file(folder), 1, replace(key, layer=key.sizes)) | records if key.migrates else records


def stale(folder: Path, key: Key) -> Path | None:
    """A file of version 1 for a graph that now runs other kernels. It is left as it is."""
    path = key.version1_file(folder)
    return path if not key.migrates and os.path.exists(path) else None


def _read(path: Path, version: int, key: Key) -> dict[int, Record]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"it is larger than {MAX_FILE_BYTES} bytes")
        content = json.loads(path.read_bytes())
        if content["version"] != version:
            raise InputError(f"its version is {content['version']!r}, and this moec reads version {version} there")
        for name, value in key.fields.items():
            if content[name] != value:
                raise InputError(f"its {name} is {content[name]!r}, and this one is {value!r}")
        return dict(_bucket(tokens, values, version) for tokens, values in content["buckets"].items())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except KeyError as error:
        raise InputError(f"cannot use the schedules in {path}: {error} is missing") from None
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"cannot use the schedules in {path}: {error}") from None


def _bucket(tokens: str, values: dict[str, Any], version: int) -> tuple[int, Record]:
    if not tokens.isdigit() or int(tokens) != power_of_two(int(tokens)):
        raise InputError(f"the bucket {checks.show(tokens)} is no power of two, so no call would use it")
    try:
        if version == 1:
            height, kernels = version1.migrated(values["kernels"])
            values = {**values, "height": height, "kernels": kernels}
        return int(tokens), _record(values)
    except KeyError as error:
        raise InputError(f"in bucket {tokens}, {error} is missing") from None
    except MoecError as error:
        raise InputError(f"in bucket {tokens}, {error}") from None


def _record(values: dict[str, Any]) -> Record:
    tilings, tried, times = {}, {}, {}
    for problem, kernel in values["kernels"].items():
        choices = dict(kernel)
        if "tried" in choices:
            tried[problem] = checks.integer("tried", choices.pop("tried"), 0, 2**31)
        if "done_by_us" in choices:
            times[problem] = checks.number("done_by_us", choices.pop("done_by_us")) / 1e6
        tilings[problem] = Tiling.from_dict(choices)
    schedule = Schedule(tilings=tilings, **{name: values[name] for name in _LAYER_FIELDS})
    routing, date, torch = (checks.string(name, values[name]) for name in ("routing", "date", "torch"))
    return Record(schedule, checks.number("us", values["us"]) / 1e6, routing, date, torch, tried, times)


def _values(record: Record) -> dict[str, Any]:
    kernels = {problem: tiling.to_dict() for problem, tiling in record.schedule.tilings.items()}
    for problem, seconds in record.kernel_seconds.items():
        kernels[problem]["done_by_us"] = round(seconds * 1e6, 2)
    for problem, count in record.tried.items():
        kernels[problem]["tried"] = count
    facts = {
        "us": round(record.seconds * 1e6, 2),
        "routing": record.routing,
        "date": record.date,
        "torch": record.torch,
    }
    return {**facts, **{name: getattr(record.schedule, name) for name in _LAYER_FIELDS}, "kernels": kernels}


def write(folder: Path, key: Key, tokens: int, record: Record) -> Path:
    """Replace one bucket's record, and keep the others. A reader sees the old file or the new one."""
    from filelock import FileLock

    path = key.file(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            records = sorted((read(folder, key) | {tokens: record}).items())
            content = {"version": FORMAT_VERSION, **key.fields, "buckets": {n: _values(one) for n, one in records}}
            # One line for each kernel.
            text = re.sub(r"\{[^{}]*\}", lambda match: " ".join(match[0].split()), json.dumps(content, indent=2))
            with tempfile.TemporaryDirectory(dir=folder) as scratch, open(Path(scratch, "new"), "w") as file:
                file.write(text + "\n")
                file.flush()
                os.fsync(file.fileno())
                os.replace(file.name, path)
    except OSError as error:
        raise InputError(f"cannot store schedules in {folder}: {error.strerror}") from None
    return path
