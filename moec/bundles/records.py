"""moec's frozen dataclasses as JSON records, with their bytes in one blob beside them.

A record has its class's tag, and gives each field. A field is a JSON scalar, a list for a tuple, `{"record": n}` for an
earlier record, or `{"bytes": [offset, size]}`. Equal values are stored once. Reading builds only the classes
of `CLASSES`.

These classes are therefore a stored format. One may gain fields at its end, with defaults. Any other change needs a
migration here, and `tests/test_stored.py` fails until it has one.
"""

from __future__ import annotations

import dataclasses
import json
import pkgutil
from collections.abc import Sequence
from enum import Enum
from functools import cache
from typing import Any

# A tag never changes, so a class is free to move or to be renamed.
CLASSES = {
    "Binary": "moec.backends.cuda.launch:Binary",
    "Buffer": "moec.ir.kernel:Buffer",
    "Buffers": "moec.backends.buffers:Buffers",
    "Call": "moec.ir.expr:Call",
    "Const": "moec.ir.expr:Const",
    "CpuProgram": "moec.backends.cpu.program:CpuProgram",
    "DType": "moec.ir.dtype:DType",
    "Function": "moec.backends.cpu.program:Function",
    "GpuProgram": "moec.backends.cuda.program:GpuProgram",
    "IntParam": "moec.backends.cuda.launch:IntParam",
    "Layout": "moec.ir.layout:Layout",
    "MapFormat": "moec.backends.cuda.launch:MapFormat",
    "PointerParam": "moec.backends.cuda.launch:PointerParam",
    "Source": "moec.backends.cuda.launch:Source",
    "Step": "moec.backends.cuda.program:Step",
    "TensorMapParam": "moec.backends.cuda.launch:TensorMapParam",
    "Var": "moec.ir.expr:Var",
    "Variant": "moec.bundles.bundle:Variant",
    "Window": "moec.ir.tile:Window",
}
_TAGS = {path: tag for tag, path in CLASSES.items()}


class Writer:
    def __init__(self) -> None:
        self.records: list[dict[str, Any]] = []
        self.blob = bytearray()
        self._numbers: dict[str, int] = {}  # by a record's text
        self._offsets: dict[bytes, int] = {}
        self._seen: dict[int, tuple[Any, int]] = {}  # by identity; holding the value keeps its id from being reused

    def add(self, value: Any) -> Any:
        """What stands for the value in JSON."""
        if isinstance(value, Enum) or dataclasses.is_dataclass(value):
            if id(value) not in self._seen:
                self._seen[id(value)] = value, self._record(value)
            return {"record": self._seen[id(value)][1]}
        if isinstance(value, tuple):
            return [self.add(item) for item in value]
        if isinstance(value, bytes):
            if value not in self._offsets:
                self._offsets[value] = len(self.blob)
                self.blob += value
            return {"bytes": [self._offsets[value], len(value)]}
        if isinstance(value, str | int | float | None):
            return value
        raise TypeError(f"a bundle cannot hold a {type(value).__name__}")

    def _record(self, value: Any) -> int:
        path = f"{type(value).__module__}:{type(value).__name__}"
        name = _TAGS.get(path, path)
        record = {"class": name, **{field: self.add(getattr(value, field)) for field in _class(name)[1]}}
        number = self._numbers.setdefault(json.dumps(record), len(self.records))
        if number == len(self.records):
            self.records.append(record)
        return number


class Reader:
    def __init__(self, records: Sequence[dict[str, Any]], blob: bytes) -> None:
        self._blob = blob
        self._values: list[Any] = []
        for record in records:
            kind, fields = _class(record["class"])
            given = fields[: len(record) - 1]
            if set(record) != {"class", *given}:
                raise TypeError(f"{kind.__name__} has the fields {', '.join(fields)}")
            self._values.append(kind(*[self.get(record[field]) for field in given]))

    def get(self, stored: Any) -> Any:
        """The value that `Writer.add` was given."""
        if isinstance(stored, list):
            return tuple(map(self.get, stored))
        if not isinstance(stored, dict):
            return stored
        if "record" in stored:
            return self._values[stored["record"]]
        offset, size = stored["bytes"]
        return self._blob[offset : offset + size]


@cache
def _class(name: str) -> tuple[Any, tuple[str, ...]]:
    """The class, and the arguments that build it."""
    tag = name.rpartition(".")[2] if name.startswith("moec.") else name  # version 1 puts a module before the tag
    if tag not in CLASSES:
        raise TypeError(f"a bundle cannot hold a {name}")
    kind: Any = pkgutil.resolve_name(CLASSES[tag])
    return kind, ("value",) if issubclass(kind, Enum) else tuple(field.name for field in dataclasses.fields(kind))
