"""`moec bench` with several processes, and the script that checks NCCL."""

import contextlib
import io
import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from moec.cli import main
from moec.parallel.exchange import ExactExchange
from tests.support.machines import HAS_HOPPER, SMALL, slow


def _bench(*arguments, broken=False):
    """In the ranks' own group, which stands for torchrun's."""
    out, errors = io.StringIO(), io.StringIO()
    total = ExactExchange.total
    with (
        mock.patch.dict(os.environ, TORCHELASTIC_RUN_ID="test"),
        mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT),
        mock.patch.object(ExactExchange, "total", lambda self, rows: total(self, rows.flip(0) if broken else rows)),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(errors),
    ):
        return main(["bench", *arguments]), out.getvalue(), errors.getvalue()


def _broken(*arguments):
    return _bench(*arguments, broken=True)


@pytest.fixture
def spec(tmp_path):
    SMALL.save(tmp_path / "layer.toml")
    return str(tmp_path / "layer.toml")


@slow
def test_time_is_split_into_exchange_and_compute(ranks, spec):
    # Only the exact exchange runs at this size, and so there is one set of kernels to build.
    (status, out, _), other = ranks.run(2, _bench, spec, "--target", "cpu", "--tokens", "300", "--json")
    report = json.loads(out)
    (result,) = report["results"]
    assert status == 0 and other == (0, "", "") and (report["ranks"], report["backend"]) == (2, "gloo")
    assert result["passed"] and 0 < result["error"] < 1e-2 and 1 <= result["imbalance"] < 1.3
    assert result["traffic"] == pytest.approx((160 + 128) / 256, abs=0.002)
    assert list(result["seconds"]) == ["whole", "compute", "exchange"] and min(result["seconds"].values()) > 0


def test_a_wrong_output_is_not_timed(ranks, spec):
    (status, out, errors), other = ranks.run(2, _broken, spec, "--target", "cpu", "--tokens", "300", "--json")
    assert status == other[0] == 1 and "outside the numerical contract" in errors
    assert json.loads(out)["results"][0]["seconds"] == {}


@pytest.mark.parametrize("options", [["--spare", "2", "--routing", "skewed"], ["--backward"]])
@pytest.mark.skipif(HAS_HOPPER, reason="a GPU is not simulated")
def test_a_simulation_is_checked_and_has_no_times(ranks, spec, options):
    status, out, _ = ranks.run(2, _bench, spec, "--target", "h100", "--tokens", "8", *options)[0]
    rows = [line.split() for line in out.splitlines() if " exact " in line or " fixed " in line]
    assert status == 0 and "2 × simulated h100" in out and len(rows) == 1 + ("--spare" in options)
    assert all(row[3:6] == ["-"] * 3 and float(row[-1]) < 1e-2 for row in rows)


def test_options_that_do_not_apply(ranks, spec, capsys):
    assert "no peers" in ranks.run(2, _bench, spec, "--target", "cpu", "--peers", "all")[0][2]
    assert "only serves" in ranks.run(2, _bench, spec, "--target", "cpu", "--spare", "2", "--backward")[0][2]
    assert main(["bench", spec, "--spare", "2"]) == 1 and "torchrun" in capsys.readouterr().err


def _rehearse():
    from bench import nccl

    nccl.check(torch.device("cpu"), toy=True)


@slow
def test_the_nccl_check_in_rehearsal(ranks):
    ranks.run(2, _rehearse)


@pytest.mark.gpu
def test_nccl_and_graph_capture_on_one_gpu():
    subprocess.run([sys.executable, "-m", "bench.nccl"], check=True, timeout=300)


@slow
def test_under_torchrun_itself(spec):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, *launch, "-m", "moec", "bench", spec, "--target=cpu", "--tokens=300", "--json"]
    done = subprocess.run(
        command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, stdout=subprocess.PIPE, check=True, timeout=300
    )
    assert json.loads(done.stdout)["results"][0]["seconds"]["exchange"] > 0
