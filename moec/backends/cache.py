"""A disk cache of built artefacts, shared by processes and threads.

Nothing is locked, so a process that dies holds nobody up. Two that miss at once both build, and either entry will do.
"""

from __future__ import annotations

import hashlib
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_dir() -> Path:
    """`$MOEC_CACHE_DIR`, else `$XDG_CACHE_HOME/moec`, else `~/.cache/moec`."""
    if chosen := os.environ.get("MOEC_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "moec"


def cached(kind: str, key: str, make: Callable[[], bytes]) -> bytes:
    """The bytes stored for `key` in the folder `kind`. If they are missing or damaged, `make` gives them anew."""
    path = cache_dir() / kind / hashlib.sha256(key.encode()).hexdigest()
    with suppress(OSError):
        entry = path.read_bytes()
        payload = entry[CHECKSUM_BYTES:]
        if entry[:CHECKSUM_BYTES] == _checksum(path, payload):
            return payload
    payload = make()
    with suppress(OSError):  # a read-only or full folder only costs the next process a build
        _publish(path, _checksum(path, payload) + payload)
    return payload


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
