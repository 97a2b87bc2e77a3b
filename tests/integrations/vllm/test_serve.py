"""`vllm serve`, and moec's commands, in an environment that has only what vLLM brings. .ci/vllm runs these."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from importlib.util import find_spec

import pytest

pytest.importorskip("vllm")

import psutil
from huggingface_hub import snapshot_download

from moec.cli import main
from tests.support import ROOT
from tests.support.machines import SMALL
from tests.support.vllm_engine import OPTIONS, build_for_the_cpu

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listening(server):
    processes = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
    return {it.laddr for one in processes for it in one.net_connections("tcp") if it.status == psutil.CONN_LISTEN}


def test_vllm_serve_answers_with_granite(tmp_path):
    try:
        model = snapshot_download(GRANITE)
    except OSError as error:
        pytest.skip(f"{GRANITE} is not available: {error}")
    bundle, log, port = tmp_path / "kernels", tmp_path / "log", free_port()
    build_for_the_cpu(model, bundle, OPTIONS["max_num_batched_tokens"])
    options = OPTIONS | {"host": "127.0.0.1", "port": port, "served_model_name": "granite"}
    command = [os.path.join(os.path.dirname(sys.executable), "vllm"), "serve", model]
    for name, value in options.items():
        text = json.dumps(value) if isinstance(value, dict) else value
        command += [f"--{name.replace('_', '-')}" + f"={text}" * (value is not True)]
    settings = os.environ | {"MOEC_VLLM": "1", "MOEC_BUNDLES": str(bundle), "HF_HUB_OFFLINE": "1"}
    settings["VLLM_LOGGING_LEVEL"] = "INFO"  # the benchmark's adapter lowers it for this whole process
    with log.open("w") as file:
        server = subprocess.Popen(command, cwd=ROOT, env=settings, stdout=file, stderr=file, start_new_session=True)
    try:
        deadline = time.monotonic() + 600
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-5000:]
            time.sleep(0.5)
        asked = {"model": "granite", "prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/v1/completions", json.dumps(asked).encode(), {"Content-Type": "application/json"}
        )
        with _DIRECT.open(request, timeout=300) as response:
            assert "Paris" in json.load(response)["choices"][0]["text"]
        assert {address.ip for address in listening(server)} == {"127.0.0.1"}
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    (line,) = re.findall("moec: .*", log.read_text())
    assert (
        line == f"moec: layers 0-23 run on moec (1024×512×32×8, unpacked weights, with top-k, kernels from {bundle})."
    )


@pytest.fixture
def layer(tmp_path):
    assert not any(map(find_spec, ("tvm", "tomli_w", "pyparsing", "matplotlib")))
    sizes = (f"{name} = {getattr(SMALL, name)}" for name in ("hidden", "intermediate", "experts", "top_k"))
    (path := tmp_path / "layer.toml").write_text("\n".join(sizes))
    return str(path)


@pytest.mark.parametrize(
    "command",
    ["compile --vllm --shard=2 --out=kernels", "check", "tune --simulate --budget=0.1", "bench --peers=none"],
)
def test_a_command_needs_nothing_else(layer, command, tmp_path):
    name, *options = command.split()
    settings = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    subprocess.run(
        [sys.executable, "-m", "moec", name, layer, "--tokens=1", *options], cwd=tmp_path, env=settings, check=True
    )


def test_what_does_need_more_says_so(layer, capsys):
    assert main(["compile", "layer.mlir"]) == 1
    assert "pip install pyparsing" in capsys.readouterr().err
