"""Measured schedules, as one JSON file for each device, toolchain and layer shape."""

from __future__ import annotations

import json
import os
import re
import tempfile
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from moec.backends.base import compiler_release
from moec.errors import InputError, MoecError
from moec.ir.schedule import Schedule, Tiling, power_of_two
from moec.ir.target import Target
from moec.scheduling.shape import Shape
from moec.spec import checks

FORMAT_VERSION = 1
KERNEL_VERSION = 1  # raise this when a change to the passes makes old timings meaningless
MAX_FILE_BYTES = 2**20
_LAYER_FIELDS = ("family", "chunk", "fuse_logits", "dependent")


@dataclass(frozen=True)
class Key:
    """A record counts as measured only where all of these match."""

    device: str
    toolchain: str
    layer: str
    kernel_version: int = KERNEL_VERSION

    @staticmethod
    def of(shape: Shape, target: Target) -> Key:
        return Key(target.model, _toolchain(target.backend), str(shape))

    def file(self, folder: Path) -> Path:
        parts = (self.device, self.toolchain, self.layer, f"v{self.kernel_version}")
        return folder / ("_".join(re.sub(r"[^a-z0-9.]+", "-", part.lower()).strip("-") for part in parts) + ".json")


@dataclass(frozen=True)
class Record:
    """One bucket's result."""

    schedule: Schedule
    seconds: float  # of the whole layer
    routing: str
    date: str
    torch: str
    tried: dict[str, int] = field(default_factory=dict)  # how far down each stage's ranking the search has come
    kernel_seconds: dict[str, float] = field(default_factory=dict)  # from the layer's start to the end of that stage


def _toolchain(backend: str) -> str:
    """Without its patch number."""
    return ".".join(compiler_release(backend).split(".")[:2])


def user_folder() -> Path:
    """`$MOEC_SCHEDULE_DIR`, else `$XDG_DATA_HOME/moec/schedules`. Not the cache: these take minutes to replace."""
    data = Path(os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share"))
    return Path(os.path.expanduser(os.environ.get("MOEC_SCHEDULE_DIR") or data / "moec" / "schedules"))


def read(folder: Path, key: Key) -> dict[int, Record]:
    """The records by bucket. Raises InputError for a file that is there but cannot be used."""
    path = key.file(folder)
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"it is larger than {MAX_FILE_BYTES} bytes")
        content = json.loads(path.read_bytes())
        if content["version"] != FORMAT_VERSION:
            raise InputError(f"its version is {content['version']!r}, and this moec reads version {FORMAT_VERSION}")
        for name, value in vars(key).items():
            if content[name] != value:
                raise InputError(f"its {name} is {content[name]!r}, and this one is {value!r}")
        return dict(_bucket(tokens, values) for tokens, values in content["buckets"].items())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except KeyError as error:
        raise InputError(f"cannot use the schedules in {path}: {error} is missing") from None
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"cannot use the schedules in {path}: {error}") from None


def _bucket(tokens: str, values: dict[str, Any]) -> tuple[int, Record]:
    if not tokens.isdigit() or int(tokens) != power_of_two(int(tokens)):
        raise InputError(f"the bucket {checks.show(tokens)} is no power of two, so no call would use it")
    try:
        return int(tokens), _record(values)
    except KeyError as error:
        raise InputError(f"in bucket {tokens}, {error} is missing") from None
    except MoecError as error:
        raise InputError(f"in bucket {tokens}, {error}") from None


def _record(values: dict[str, Any]) -> Record:
    tilings, tried, times = {}, {}, {}
    known = [one.name for one in fields(Tiling)]
    for stage, kernel in values["kernels"].items():
        choices = dict(kernel)
        if "tried" in choices:
            tried[stage] = checks.integer("tried", choices.pop("tried"), 0, 2**31)
        if "done_by_us" in choices:
            times[stage] = checks.number("done_by_us", choices.pop("done_by_us")) / 1e6
        tilings[stage] = Tiling(**{checks.choice(f"key of {stage}", key, known): choices[key] for key in choices})
    schedule = Schedule(tilings=tilings, **{name: values[name] for name in _LAYER_FIELDS})
    routing, date, torch = (checks.string(name, values[name]) for name in ("routing", "date", "torch"))
    return Record(schedule, checks.number("us", values["us"]) / 1e6, routing, date, torch, tried, times)


def _values(record: Record) -> dict[str, Any]:
    kernels = {stage: record.schedule.tilings[stage].changed() for stage in record.schedule.stages}
    for stage, seconds in record.kernel_seconds.items():
        kernels[stage]["done_by_us"] = round(seconds * 1e6, 2)
    for stage, count in record.tried.items():
        kernels[stage]["tried"] = count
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
            content = {"version": FORMAT_VERSION, **vars(key), "buckets": {n: _values(one) for n, one in records}}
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
