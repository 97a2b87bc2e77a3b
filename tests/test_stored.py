"""What users stored with a release opens in every later one. Each folder in `stored` was written by its release.

Never regenerate one: add a migration, and a folder for the new release.
"""

import platform
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import moec
from moec.ir.dtype import BF16
from moec.ir.parse import parse_graph
from moec.ir.target import load_target
from moec.runtime import call, loaded
from moec.runtime.check import random_inputs
from moec.runtime.definition import Definition
from moec.scheduling import store
from tests.support.machines import SMALL, assert_exact

pytestmark = pytest.mark.parametrize("home", sorted((Path(__file__).parent / "stored").iterdir()), ids=lambda p: p.name)
FORMATS = {"weights": "int4", "shared_weights": "fp8", "activations": "fp8"}
SPEC = moec.LayerSpec(32, 32, 2, 1, score="sigmoid", selection_bias=True, shared=32, **FORMATS)


def test_a_spec(home):
    assert moec.LayerSpec.load(home / "spec.toml") == SPEC


def test_a_graph(home):
    op = moec.compile(parse_graph((home / "graph.mlir").read_text()), simulate=True)
    tensors = random_inputs(op.definition.graph(), 2, torch.bfloat16)
    assert torch.equal(op(**tensors), moec.compile(SPEC, simulate=True)(**tensors))


@pytest.mark.parametrize("kind", ["plain", "packed"])
def test_a_state_dict(home, kind):
    layer, state = (
        moec.MoE(SPEC, dtype=torch.bfloat16, packed=kind == "packed"),
        load_file(home / f"{kind}.safetensors"),
    )
    layer.load_state_dict(state)
    assert all(torch.equal(tensor.float(), state[name].float()) for name, tensor in layer.state_dict().items())


def test_a_schedule(home):
    key = replace(
        Definition(SMALL).record_key(BF16, load_target("h100")),
        device="an example, not measured",
        toolchain="triton 3.6",
    )
    op = moec.compile(SMALL, simulate=True, schedule=store.read(home, key)[64].schedule)
    assert_exact(op, random_inputs(op.definition.graph(), 50, torch.bfloat16))


@pytest.mark.parametrize(("target", "tokens"), [("h100", 50), ("cpu", 3)])
def test_a_bundle(home, target, tokens, monkeypatch):
    if target == "cpu" and platform.machine() != "x86_64":
        pytest.skip("this bundle is for x86-64")
    monkeypatch.setattr(loaded, "_loaded", {})
    tensors = random_inputs(Definition(SMALL).graph(), tokens, torch.bfloat16)
    with monkeypatch.context() as patch:
        patch.setattr(call, "cached_plan", lambda *_: pytest.fail("this call went to the compiler"))
        y = moec.load(home / target, simulate=target != "cpu")(**tensors)
    assert_exact(moec.compile(SMALL, simulate=True), tensors, y)
