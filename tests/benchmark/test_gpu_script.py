"""bench/gpu.sh, rehearsed at toy size."""

import json
import os
import shutil
import subprocess
import sys
import tarfile

import pytest

from bench import backends
from tests.support import ROOT

SCRIPT = ROOT / "bench" / "gpu.sh"


def run(*arguments, **settings):
    settings = os.environ | {"TOY": "1", "PYTHON": sys.executable, "LIMIT": "3000", "PEERS": "none"} | settings
    return subprocess.run(["bash", SCRIPT, *arguments], env=settings, capture_output=True, text=True)


def test_every_stage_passes(tmp_path):
    out = tmp_path / "with space"
    done = run(out)
    assert done.returncode == 0, done.stdout + "".join(log.read_text() for log in out.glob("*.log"))
    summary = (out / "summary.txt").read_text()
    for name in ("tests decode", "tests stream", "tests tile", "tests other", "tune", "prefill", "decode", "training"):
        assert f"] {name}: passed" in summary
    assert "sanitizer: skipped" in summary
    assert len(list(out.iterdir())) <= 8
    assert len([json.loads(line) for line in (out / "grid.jsonl").read_text().splitlines()]) >= 3
    with tarfile.open(out / "schedules.tar") as stored:
        (name,) = set(stored.getnames()) - {"."}
    assert name.startswith("./simulated-")


def test_a_failing_stage_costs_nothing_else(tmp_path):
    done = run(tmp_path, "decode", "sanitizer", PYTHON="false")
    assert done.returncode == 1
    assert "decode: FAILED" in done.stdout and "sanitizer: skipped" in done.stdout


def test_the_tvm_stage_runs_prebuilt_bundles_and_reports_a_damaged_one(tmp_path):
    pytest.importorskip("tvm")
    backends.build(tmp_path / "built", [backends.TOY])
    (good,) = (tmp_path / "built").glob("*/01-tvm")
    (shutil.copytree(good, good.with_name("01-damaged")) / "bundle.json").write_text("{}")
    done = run(tmp_path / "out", "tvm", BUNDLES=str(tmp_path / "built"))
    damaged, passed = map(json.loads, (tmp_path / "out" / "tvm.jsonl").read_text().splitlines())
    assert "tvm: FAILED" in done.stdout and "cannot load the bundle" in damaged["error"]
    assert passed["variant"] == "tvm" and passed["from_triton"] < 1e-2 and "layer" in passed["microseconds_and_tritons"]


def test_stages_that_lack_their_folders_say_so(tmp_path):
    done = run(tmp_path, "tvm", "sonic", PYTHON="false")
    assert done.returncode == 1 and "BUNDLES names no folder" in done.stdout and "nor in SONIC" in done.stdout


def test_an_unknown_stage_is_refused(tmp_path):
    done = run(tmp_path, "$(touch x)")
    assert done.returncode == 2 and "unknown stage" in done.stderr
