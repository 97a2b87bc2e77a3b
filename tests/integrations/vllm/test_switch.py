"""The plugin's switch, its log line, and the layers that it is to build. None of this needs vLLM."""

import json
import subprocess
import sys
from importlib import metadata

import pytest

import moec
from moec.cli import main
from moec.errors import InputError, TargetError
from moec.integrations import vllm as plugin
from moec.integrations.vllm import calls
from tests.support.machines import SMALL


@pytest.fixture(autouse=True)
def unregistered():
    plugin.register.cache_clear()


def test_it_is_inert_unless_switched_on(monkeypatch):
    monkeypatch.delenv("MOEC_VLLM", raising=False)
    script = (
        "import sys, moec.integrations.vllm as p; p.register(); sys.exit(any(map(sys.modules.get, ('torch', 'vllm'))))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_misspelt_switch_is_an_error(monkeypatch):
    monkeypatch.setenv("MOEC_VLLM", "yes")
    with pytest.raises(InputError, match="MOEC_VLLM is 'yes'"):
        plugin.register()


def test_an_untested_release_is_named(monkeypatch):
    said = []
    monkeypatch.setenv("MOEC_VLLM", "1")
    monkeypatch.setattr(metadata, "version", lambda _: "0.99.1")
    monkeypatch.setattr(plugin.logger, "warning", said.append)
    monkeypatch.setitem(sys.modules, "moec.integrations.vllm.plugin", None)  # as if its imports had moved
    with pytest.raises(TargetError, match=r"this is vLLM 0\.99\.1, which lacks"):
        plugin.register()
    assert said == [f"moec's plugin was tested with vLLM {', '.join(plugin.TESTED)}, and this is vLLM 0.99.1"]


def test_layers_are_listed_in_runs():
    names = [f"model.layers.{number}.mlp.experts" for number in (1, 2, 3, 7, 9, 10)]
    assert plugin.listed([*names, "draft.experts"]) == "layers 1-3, 7, 9-10, draft.experts"


@pytest.mark.parametrize(
    ("preset", "ranks", "width", "weights"),
    [("deepseek-v3", 8, 256, "fp8"), ("deepseek-v3", 32, 64, "fp8_64"), ("gpt-oss-120b", 4, 736, "mxfp4")],
)
def test_a_shard_has_the_width_and_the_blocks_that_vllm_gives_it(preset, ranks, width, weights):
    shard = calls.sharded(calls.served(moec.LayerSpec.load(preset)), ranks)
    assert (shard.intermediate, shard.weights, shard.shared) == (width, weights, 0)


@pytest.mark.parametrize(
    ("options", "kernels"),
    [("--shard 2", ["router", "gather_gemm", "grouped_gemm"]), ("--vllm --shard 2", ["gather_gemm", "grouped_gemm"])],
)
def test_compile_builds_a_ranks_share(options, kernels, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("moec.runtime.loaded._loaded", {})
    SMALL.save(path := tmp_path / "layer.toml")
    assert main(["compile", str(path), "--tokens=1", "--json", f"--out={tmp_path}/out", *options.split()]) == 0
    assert [one["name"].removeprefix("moec_") for one in json.loads(capsys.readouterr().out)["kernels"]] == kernels
    assert moec.load(tmp_path / "out").definition.layer == SMALL.replace(intermediate=SMALL.intermediate // 2)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("tune olmoe --shard 3", "3 ranks do not divide the experts' width, 1024"),
        ("compile olmoe --vllm --shard 3 --expert-parallel", "3 ranks do not divide the 64 experts"),
        ("compile olmoe --shard 2 --expert-parallel", "needs --vllm"),
        ("compile olmoe --vllm --backward", "neither --backward"),
        ("compile deepseek-v3 --vllm --shard 128", "no FP8 in blocks of 16×16"),
    ],
)
def test_a_share_that_cannot_be_is_one_line(command, cause, capsys):
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
