"""The CPU back end in a process: threads, forks, the disk cache, and loading code."""

import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

pytest.importorskip("tvm")

import moec
from moec.backends.cpu import build, instruction_sets
from moec.ir.dtype import BF16
from moec.ir.target import load_target
from moec.runtime.check import random_inputs
from moec.runtime.layout import usual_layouts
from moec.scheduling import cpu

SPEC = moec.LayerSpec(hidden=128, intermediate=64, experts=4, top_k=2)
PRELUDE = """
import os, sys, torch, moec
from moec.runtime.check import random_inputs
op = moec.compile(moec.LayerSpec(hidden=128, intermediate=64, experts=4, top_k=2))
tensors = random_inputs(op.definition.graph(), 30, torch.bfloat16)
"""


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


def run(script, cache):
    """With nothing on the path, so that there is no C compiler to find."""
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    environment = os.environ | {"MOEC_CACHE_DIR": str(cache), "PATH": "", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_a_warm_start_imports_no_tvm_and_a_damaged_entry_is_rebuilt(cache):
    script = "print(op(**tensors).double().sum().item(), 'tvm' in sys.modules)"
    total, _ = run(script, cache)
    assert run(script, cache) == [total, "False"]
    entry = next((cache / "tvm-cpu").iterdir())
    entry.write_bytes(entry.read_bytes()[:-100])
    assert run(script, cache) == [total, "True"]


def test_it_runs_on_torchs_threads_and_after_a_fork(cache):
    script = """
    import signal
    threads = lambda: set(os.listdir("/proc/self/task"))  # by id, since a builder's thread may still be ending
    expected = op(**tensors)
    torch.set_num_threads(7)
    started = threads()  # torch starts a pool for its mobile kernels here
    same = torch.equal(op(**tensors), expected)
    team = threads() - started
    torch.ones(2**22).sum()
    print(same, len(team), len(threads() - started), flush=True)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(0 if torch.equal(op(**tensors), expected) else 1)
    print(os.waitpid(child, 0)[1], torch.equal(op(**tensors), expected))
    """
    assert run(script, cache) == ["True", "6", "6", "0", "True"]


def test_python_threads_may_call_at_once():
    op = moec.compile(SPEC)
    calls = [random_inputs(op.definition.graph(), 17 + seed, torch.bfloat16, seed=seed) for seed in range(4)]
    expected = [op(**call) for call in calls]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda call: op(**call), calls * 10))
    assert all(map(torch.equal, outputs, expected * 10))


def test_large_tiles_fit_a_thread_with_a_small_stack():
    schedule = cpu.outlines(moec.compile(SPEC).definition.work(BF16, load_target("cpu")), load_target("cpu"), 32)[0]
    op = moec.compile(
        SPEC,
        schedule=replace(schedule, height=4096)
        .with_tiling("gather_gemm", rows=4096)
        .with_tiling("grouped_gemm", rows=4096),
    )
    tensors = random_inputs(op.definition.graph(), 30, torch.bfloat16)
    expected, usual = op(**tensors), threading.stack_size(256 * 1024)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert torch.equal(pool.submit(op, **tensors).result(), expected)
    finally:
        threading.stack_size(usual)


def keys(tokens):
    definition = moec.compile(SPEC).definition
    plan = definition.plan("forward", usual_layouts(definition.graph(), BF16), load_target("cpu"), tokens)
    return {unit.name: unit.key for unit in plan.executable.units}


def test_buckets_share_the_kernels_that_are_equal():
    small, large = keys(8), keys(16)
    assert (small["moec_gather_gemm"], small["moec_grouped_gemm"]) == (
        large["moec_gather_gemm"],
        large["moec_grouped_gemm"],
    )
    assert len(set(small.values())) == len(small)


def test_the_key_holds_the_form_and_the_host(monkeypatch):
    found = []
    for name in instruction_sets.INSTRUCTION_SETS:
        monkeypatch.setenv("MOEC_CPU_FORM", name)
        found.append(keys(8)["moec_gather_gemm"])
    monkeypatch.setattr(build, "host_name", lambda: "another processor")
    monkeypatch.setattr(build, "_toolchain", build._toolchain.__wrapped__)
    found.append(keys(8)["moec_gather_gemm"])
    assert len(set(found)) == len(found)
