"""The commands take `file.py:name`."""

import json

import pytest
import torch

import moec
from moec.cli import main
from tests.support.torch_layers import Block, H

FILE = """
import torch, moec
from tests.support.torch_layers import LAYERS, Block, H, weights

print("a line of the file's own")
function, shapes = LAYERS["norm_before"]
op = moec.compile(function, example={"x": torch.empty(2, H), **weights(shapes)})
block = Block()
spec = moec.LayerSpec(64, 32, 6, 2, activation=lambda g, u: g.tanh() * u)
sine = torch.nn.Sequential(Block(), type("Sine", (torch.nn.Module,), {"forward": lambda _, x: x.sin()})())
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # so that the command's own addition is undone
    (tmp_path / "layer.py").write_text(FILE)
    (tmp_path / "broken.py").write_text("x = 1\nx.y\n")

    def run(*arguments):
        status = main([*arguments, "--json"])
        out, errors = capsys.readouterr()
        return errors if status else json.loads(out)

    return run


@pytest.mark.parametrize("name", ["op", "block", "spec"])
def test_check(run, name):
    result = run("check", f"layer.py:{name}", "--target", "h100", "--tokens", "50", "--backward")
    assert result["passed"] and "down" in result["calls"][0]["gradients"]


def test_packed_weights(run):
    result = run("check", "layer.py:op", "--target", "h100", "--tokens", "3", "--weights", "int4")
    assert result["passed"] and result["formats"] == "int4 weights"


def test_a_bundle_from_the_command_serves_the_module(run, monkeypatch):
    monkeypatch.setattr("moec.runtime.loaded._loaded", {})
    run("compile", "layer.py:block", "--target", "cpu", "--tokens", "1", "--out", "out")
    moec.load("out")
    monkeypatch.setattr("moec.runtime.call.cached_plan", lambda *_: pytest.fail("this call went to the compiler"))
    block, x = Block().bfloat16().eval(), torch.randn(1, 1, H).bfloat16()
    with torch.no_grad():
        torch.testing.assert_close(moec.compile(block)(x), block(x), atol=0.05, rtol=0.05)


def test_bench(run):
    results = run("bench", "layer.py:op", "--target", "h100", "--tokens", "3", "--backward")["results"]
    rows = [(row["side"], row["status"]) for result in results for row in result["rows"]]
    assert rows == [("moec", "ok"), ("torch", "ok")] * 2
    assert [result["work"]["layer"]["flops"] for result in results] == [n * 3 * 2 * 3 * 64 * 32 for n in (2, 4)]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("layer.py:function", "sizes come from a call"),
        ("layer.py:absent", "defines no `absent`"),
        ("layer.py", "write file.py:name"),
        ("layer.py:sine", "layer.py, line 10: `sin` is not an operator"),
        ("absent.py:op", "no such file"),
        ("broken.py:x", "broken.py, line 2: AttributeError"),
    ],
)
def test_a_mistake_names_its_cause(run, source, message):
    assert message in run("compile", source)
