"""bench/gpu.sh, rehearsed at toy size, and with planted faults."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile

import pytest

from bench import backends
from tests.support import ROOT
from tests.support.machines import slow

SCRIPT = ROOT / "bench" / "gpu.sh"
# As on a GPU, nothing in the process works after the fault, and the test that caused it does not notice.
STICKY = """
import pytest, torch

def test_faults():
    def broken():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, broken

@pytest.mark.parametrize("number", range(8))
def test_later(number):
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
"""
HANGING = """
import os, signal, time

def test_earlier():
    assert "planted" == "failure"

def test_hangs():
    {before}
    time.sleep(1000)

def test_later():
    pass
"""


def run(*arguments, **settings):
    usual = {"TOY": "1", "PYTHON": sys.executable, "LIMIT": "6000", "PEERS": "none", "OMP_NUM_THREADS": "1"}
    return subprocess.run(
        ["bash", SCRIPT, *arguments], env=os.environ | usual | settings, capture_output=True, text=True
    )


def run_planted(folder, source, options=""):
    """The summary and the log of the tests stage, on these tests alone."""
    (folder / "test_planted.py").write_text(source)
    done = run(folder, "tests", TESTS=f"{folder}/test_planted.py -n 1 {options}")
    assert done.returncode == 1
    return (folder / "summary.txt").read_text(), (folder / "tests.log").read_text()


def failed(summary):
    return re.findall(r"FAILED \S*::(\S+)", summary)


@slow
def test_every_stage_passes(tmp_path):
    out = tmp_path / "with space"
    done = run(out)
    assert done.returncode == 0, done.stdout + "".join(log.read_text() for log in out.glob("*.log"))
    summary = (out / "summary.txt").read_text()
    passed = re.findall(r"\] (\w+): passed", summary)
    assert passed == ["verdict", "headline", "tests", "tune", "prefill", "decode", "training"]
    assert "PASSED tests/runtime/test_verdict.py::test_triton[simulated-bf16-decode]" in summary
    assert "s  4096x192x128x8  2  uniform" in summary
    assert "sanitizer: skipped" in summary and "generate: skipped" in summary
    assert len(list(out.iterdir())) < 8  # tvm.jsonl may join them
    assert len([json.loads(line) for line in (out / "grid.jsonl").read_text().splitlines()]) >= 4
    with tarfile.open(out / "schedules.tar") as stored:
        (name,) = set(stored.getnames()) - {"."}
    assert name.startswith("./simulated-")


def test_a_sticky_fault_fails_one_test(tmp_path):
    summary, log = run_planted(tmp_path, STICKY)
    assert failed(summary) == ["test_faults"] and "1 failed, 8 passed" in summary
    assert "test_faults broke the device: CUDA error: an illegal memory access" in log


@slow
def test_a_hang_fails_one_test(tmp_path):
    summary, log = run_planted(tmp_path, HANGING.format(before=""), "--hang-after 3")
    assert failed(summary) == ["test_earlier", "test_hangs"] and "2 failed, 1 passed" in summary
    assert "in test_hangs" in log


def test_a_run_that_is_stopped_in_a_hang_keeps_the_earlier_failures(tmp_path):
    # `timeout` leads the process group, and takes this signal to mean that the time is up.
    summary, log = run_planted(tmp_path, HANGING.format(before="time.sleep(1), os.kill(os.getpgrp(), signal.SIGALRM)"))
    assert "tests: FAILED, stopped after" in summary and failed(summary) == ["test_earlier"]
    assert "assert 'planted' == 'failure'" in log and "in test_hangs" in log


def test_a_failing_stage_costs_nothing_else(tmp_path):
    done = run(tmp_path, "decode", "sanitizer", PYTHON="false")
    assert done.returncode == 1
    assert "decode: FAILED" in done.stdout and "sanitizer: skipped" in done.stdout


def test_stages_that_do_not_fit_are_named_and_nothing_may_wait_for_the_hub(tmp_path):
    (python := tmp_path / "python").write_text('#!/bin/sh\necho "offline=$HF_HUB_OFFLINE"\n')
    python.chmod(0o755)
    done = run(tmp_path, "prefill", "tune", "decode", PYTHON=str(python), LIMIT="100")
    assert done.returncode == 3 and "left for another run: tune decode" in done.stdout
    assert (tmp_path / "grid.log").read_text() == "prefill: offline=1\n"


@slow
def test_prebuilt_bundles_are_judged_and_timed_and_a_damaged_one_is_reported(tmp_path):
    pytest.importorskip("tvm")
    backends.build(tmp_path / "built", [backends.TOY])
    (good,) = backends.defaults(tmp_path / "built")
    assert backends.compared(good, "cpu").passed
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
