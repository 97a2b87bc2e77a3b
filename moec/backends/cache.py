"""A disk cache of built artefacts, shared by processes and threads.

Nothing is locked, so a process that dies holds nobody up. Two that miss at once both build, and either entry will do.
An entry's modification time is that of its last use, and past the size limit the least recently used go.
"""

from __future__ import annotations

import hashlib
import os
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from moec.errors import InputError

CHECKSUM_BYTES = hashlib.sha256().digest_size
DEFAULT_MEGABYTES = 2048
_SLACK = 16  # a process looks over the folder at its first write, and again whenever it has added 1/16 of the limit
_ENTRY = re.compile(r"[0-9a-f]{64}")

_written: dict[Path, int] = {}  # bytes since each folder was looked over


def cache_dir() -> Path:
    """`$MOEC_CACHE_DIR`, else `$XDG_CACHE_HOME/moec`, else `~/.cache/moec`."""
    if chosen := os.environ.get("MOEC_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "moec"


def size_limit() -> int:
    """In bytes: `$MOEC_CACHE_MB`, else the default."""
    text = os.environ.get("MOEC_CACHE_MB", "").strip() or str(DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise InputError(f"MOEC_CACHE_MB must be a whole number of megabytes, not {text!r}")
    return int(text) * 2**20


def cached(kind: str, key: str, make: Callable[[], bytes]) -> bytes:
    """The bytes stored for `key` in the folder `kind`. If they are missing or damaged, `make` gives them anew."""
    path = cache_dir() / kind / hashlib.sha256(key.encode()).hexdigest()
    if (payload := _read(path)) is not None:
        with suppress(OSError):  # the folder may be read-only
            os.utime(path)
        return payload
    limit, payload = size_limit(), make()
    with suppress(OSError):  # a read-only or full folder only costs the next process a build
        _publish(path, _checksum(path, payload) + payload)
    home = path.parents[1]
    _written[home] = _written.get(home, limit) + len(payload)
    if _written[home] >= limit // _SLACK:
        _written[home] = 0
        _trim(home, limit - limit // _SLACK)
    return payload


def _read(path: Path) -> bytes | None:
    with suppress(OSError):
        entry = path.read_bytes()
        payload = entry[CHECKSUM_BYTES:]
        if entry[:CHECKSUM_BYTES] == _checksum(path, payload):
            return payload
    return None


def _trim(home: Path, size: int) -> None:
    """Keep the most recently used entries that fit. The folder may hold a user's files too, which have no checksum."""
    entries = []
    with suppress(OSError):
        for path in home.glob("*/*"):
            if _ENTRY.fullmatch(path.name):
                with suppress(OSError):  # another process may be trimming too
                    status = path.stat()
                    entries.append((status.st_mtime_ns, status.st_size, path))
    for _, length, path in sorted(entries, reverse=True):
        size -= length
        if size < 0 and _read(path) is not None:
            with suppress(OSError):
                path.unlink()


def _checksum(path: Path, payload: bytes) -> bytes:
    """Covers the name too, so that an entry is good for its own key alone."""
    return hashlib.sha256(path.name.encode() + payload).digest()


def _publish(path: Path, entry: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(entry)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
