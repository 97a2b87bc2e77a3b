"""Processes that are interrupted, killed or spawned, and machines that lack a compiler."""

import importlib.metadata
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest
import torch

import moec
from moec.backends.base import compiler_release
from moec.backends.cache import cache_dir
from moec.cli import main
from moec.scheduling.store import user_folder
from tests.support import ROOT
from tests.support.machines import SMALL, slow

# Starts a command with the default handler, which a background job lacks.
COMMAND = "import signal, sys, moec.cli; signal.signal(2, signal.default_int_handler); sys.exit(moec.cli.main())"


@pytest.mark.parametrize(
    "arguments",
    [
        "compile granite-3.1-1b --target h100",
        pytest.param("compile granite-3.1-1b --target h100 --out {}/out", marks=slow),
        *(pytest.param(f"{name} granite-3.1-1b --target cpu", marks=slow) for name in ("check", "bench", "tune")),
    ],
)
def test_ctrl_c_in_the_middle_of_a_command(tmp_path, arguments):
    cache = tmp_path / "cache"
    with subprocess.Popen(
        [sys.executable, "-W", "ignore", "-c", COMMAND, *arguments.format(tmp_path).split()],
        cwd=ROOT,
        env=os.environ | {"MOEC_CACHE_DIR": str(cache)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        while process.poll() is None and not cache.exists():  # until its first kernel is built
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=120)[1]
    assert process.returncode in (130, -signal.SIGINT) and "Traceback" not in errors
    assert not list(tmp_path.glob("out/*"))


TUNER = """
import os, time
from moec.tuning.worker import Worker

worker = Worker()
print(worker.call(os.getpid, timeout=60), flush=True)
worker.call(time.sleep, 100, timeout=100)
"""


def test_a_killed_tuner_leaves_no_worker_behind():
    with subprocess.Popen([sys.executable, "-c", TUNER], cwd=ROOT, stdout=subprocess.PIPE) as tuner:
        status = Path(f"/proc/{int(tuner.stdout.readline())}/status")
        time.sleep(0.2)
        tuner.kill()

    def running():
        try:
            return "zombie" not in status.read_text()
        except OSError:
            return False

    deadline = time.monotonic() + 10
    while running() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not running()


@slow
def test_a_layer_runs_in_a_spawned_process():
    layer, x = moec.MoE(SMALL, dtype=torch.bfloat16).requires_grad_(False), torch.randn(3, 64, dtype=torch.bfloat16)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert torch.equal(pool.submit(layer.eval(), x).result(), layer(x))


@pytest.mark.parametrize(("target", "package"), [("h100", "triton"), ("cpu", "apache-tvm")])
def test_a_missing_compiler_is_one_line(target, package, monkeypatch, capsys):
    def absent(name):
        raise importlib.metadata.PackageNotFoundError(name)

    compiler_release.cache_clear()
    monkeypatch.setattr(importlib.metadata, "version", absent)
    assert main(["compile", "granite-3.1-1b", "--target", target]) == 1
    errors = capsys.readouterr().err
    assert errors.count("\n") == 1 and errors.endswith(f"pip install {package}\n")


def test_a_tilde_that_no_shell_expanded_is_still_home(monkeypatch):
    monkeypatch.setenv("MOEC_CACHE_DIR", "~/kernels")
    monkeypatch.setenv("MOEC_SCHEDULE_DIR", "~/tuned")
    assert (cache_dir(), user_folder()) == (Path.home() / "kernels", Path.home() / "tuned")
