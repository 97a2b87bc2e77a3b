"""The disk cache survives damage, crashes and crowds."""

import os
import signal
import subprocess
import sys

import pytest

from moec.backends.cache import cache_dir, cached
from moec.errors import InputError

# A write past the size limit is cut short, and brings SIGXFSZ. With "die" that kills; else it is like a full disk.
WORKER = """
import resource, signal, sys
from moec.backends.cache import cached

def make():
    print("missed", flush=True)
    sys.stdin.readline()
    return b"x" * 2**20

if sys.argv[1] != "write":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, 2**19))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if sys.argv[1] == "die" else signal.SIG_IGN)
assert cached("kind", "key", make) == b"x" * 2**20
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEC_CACHE_DIR", str(tmp_path))
    return tmp_path / "kind"


def exit_codes(*roles):
    """Every worker misses before any writes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, role], **pipes) for role in roles]
    assert [worker.stdout.readline() for worker in workers] == [b"missed\n"] * len(roles)
    for worker in workers:
        worker.stdin.close()
        worker.stdout.close()
    return [worker.wait() for worker in workers]


def test_location(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert cache_dir() == tmp_path
    monkeypatch.delenv("MOEC_CACHE_DIR")
    assert cache_dir() == tmp_path / "xdg/moec"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_dir() == tmp_path / "home/.cache/moec"


def test_makes_each_key_once():
    assert cached("kind", "a", lambda: b"first") == b"first"
    assert cached("kind", "a", lambda: b"second") == b"first"
    assert cached("kind", "b", lambda: b"third") == b"third"


@pytest.mark.parametrize("damage", [lambda entry: b"", lambda entry: entry[:-1], lambda entry: entry[:-1] + b"?"])
def test_damaged_entry_is_rebuilt(folder, damage):
    cached("kind", "key", lambda: b"first")
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cached("kind", "key", lambda: b"second") == b"second"
    assert cached("kind", "key", lambda: b"third") == b"second"


def test_folder_that_cannot_be_written(folder):
    folder.write_text("a file in the folder's place, which stops root too")
    assert cached("kind", "key", lambda: b"made") == b"made"


def test_full_folder_keeps_no_partial_entry(folder):
    assert exit_codes("fill") == [0]
    assert not list(folder.iterdir())


def test_eight_processes_with_one_killed_while_it_writes():
    assert exit_codes("die", *["write"] * 7) == [-signal.SIGXFSZ] + [0] * 7
    assert cached("kind", "key", lambda: b"rebuilt") == b"x" * 2**20


def test_the_least_recently_used_entries_go_past_the_limit(folder, monkeypatch):
    monkeypatch.setenv("MOEC_CACHE_MB", "1")
    folder.mkdir()
    (theirs := folder / ("0" * 64)).write_text("a user's file, with a name like an entry's")
    for number in range(12):
        for path in folder.iterdir():  # a file's clock is too coarse to order what happens within a test
            os.utime(path, (0, path.stat().st_mtime - 1))
        cached("kind", "favourite", lambda: bytes(200_000))
        cached("kind", str(number), lambda: bytes(200_000))
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 2**20
    monkeypatch.delenv("MOEC_CACHE_MB")
    kept = [key for key in ("favourite", *map(str, range(12))) if cached("kind", key, bytes)]
    assert kept == ["favourite", "9", "10", "11"] and theirs.exists()


def test_a_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv("MOEC_CACHE_MB", "2G")
    with pytest.raises(InputError, match=r"MOEC_CACHE_MB .* not '2G'"):
        cached("kind", "key", bytes)
