"""Writing a set of files into a folder that may hold the user's own."""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from moec.errors import InputError

LEDGER = ".moec-files.json"  # the checksum of each file that the last run wrote
# A run's files are written aside, and take effect all at once when their folder gets this name. Readers look there
# first, while the files move out of it one by one. So a run that is killed leaves the old set or the new one.
_COMMITTED = ".moec-committed"


def checksum(data: bytes | bytearray) -> str:
    return hashlib.sha256(data).hexdigest()


def prepare(folder: Path) -> None:
    """Make the folder. Call this before a long build, to refuse early."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None


def current(folder: Path, name: str) -> Path:
    """Where the latest run's file of this name is."""
    committed = folder / _COMMITTED / name
    return committed if os.path.exists(committed) else folder / name


def replace_files(folder: Path, files: Mapping[str, bytes]) -> list[Path]:
    """Replace the last run's files. One that moec did not write, or that has been edited since, is never lost."""
    prepare(folder)
    sums = {name: checksum(data) for name, data in files.items()}
    ledgers = [_recorded(folder / LEDGER), _recorded(folder / _COMMITTED / LEDGER)]
    for path in sorted(folder.iterdir()):
        known = [ledger[path.name] for ledger in (*ledgers, sums) if path.name in ledger]
        if known and not (path.is_file() and checksum(path.read_bytes()) in known):
            ours = any(path.name in ledger for ledger in ledgers)
            why = "has changed since moec wrote it" if ours else "was not written by moec"
            raise InputError(f"{path} {why}; move it, or choose another folder")
    try:
        _settle(folder)
        with tempfile.TemporaryDirectory(prefix=".moec-", dir=folder) as aside:
            (drafts := Path(aside, "drafts")).mkdir()  # unlike its parent, it is open to other users
            for name, data in {LEDGER: json.dumps(sums, indent=2).encode(), **files}.items():
                (drafts / name).write_bytes(data)
            drafts.replace(folder / _COMMITTED)
        _settle(folder)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
    return [folder / name for name in files]


def _settle(folder: Path) -> None:
    """Move the committed files, if any, into place. The ledger goes last, so that this can be stopped and run again."""
    committed = folder / _COMMITTED
    if (committed / LEDGER).exists():
        outdated = _recorded(folder / LEDGER).keys() - _recorded(committed / LEDGER).keys()
        for path in [path for path in folder.iterdir() if path.name in outdated]:
            path.unlink()
        for path in sorted(committed.iterdir(), key=lambda path: path.name == LEDGER):
            path.replace(folder / path.name)
    if committed.exists():
        committed.rmdir()


def _recorded(ledger: Path) -> dict[str, str]:
    try:
        return dict(json.loads(ledger.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError, RecursionError):
        return {}
