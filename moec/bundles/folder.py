"""Writing a set of files into a folder that may hold the user's own."""

from __future__ import annotations

import hashlib
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

from moec.errors import InputError

LEDGER = ".moec-files.json"  # the checksum of each file that the last run wrote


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


def replace_files(folder: Path, files: Mapping[str, bytes]) -> list[Path]:
    """Replace the last run's files. One that moec did not write, or that has been edited since, is never lost."""
    prepare(folder)
    recorded, sums = _recorded(folder / LEDGER), {name: checksum(data) for name, data in files.items()}
    earlier = [path for path in sorted(folder.iterdir()) if path.name in files or path.name in recorded]
    for path in earlier:
        if not path.is_file() or checksum(path.read_bytes()) not in (recorded.get(path.name), sums.get(path.name)):
            why = "has changed since moec wrote it" if path.name in recorded else "was not written by moec"
            raise InputError(f"{path} {why}; move it, or choose another folder")
    # All is written before anything goes, so a full disk leaves the last run whole. And at each step after that, the
    # ledger describes every file of moec's, so the next run can clear up after one that was killed.
    ordered = {LEDGER: json.dumps(sums, indent=2).encode(), **files}
    try:
        with tempfile.TemporaryDirectory(prefix=".moec-", dir=folder) as drafts:
            for name, data in ordered.items():
                Path(drafts, name).write_bytes(data)
            for path in earlier:
                path.unlink()
            for name in ordered:
                Path(drafts, name).replace(folder / name)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
    return [folder / name for name in files]


def _recorded(ledger: Path) -> dict[str, str]:
    try:
        return dict(json.loads(ledger.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError, RecursionError):
        return {}
