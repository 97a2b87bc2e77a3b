"""The adapters of the peers that are written in Triton, under its interpreter. .ci/vllm runs these.

Each side goes through the benchmark's own check. The interpreter's bf16 is wrong, so most run in fp16.
"""

import importlib
import os
from unittest.mock import MagicMock, Mock

import pytest
import torch

import moec
from moec.benchmark.measure import Benchmark
from moec.benchmark.peers import liger, select
from moec.benchmark.peers.base import GPT_OSS, Setting
from tests.support import vllm_ops

pytestmark = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs TRITON_INTERPRET=1")

PLAIN = moec.LayerSpec(hidden=128, intermediate=128, experts=8, top_k=2)
BIASED = PLAIN.replace(hidden=96, intermediate=96, activation=GPT_OSS, router_bias=True, expert_bias=True)
GROUPED = PLAIN.replace(score="sigmoid", groups=(4, 2), selection_bias=True, scale=2.5, shared=128)
LAYERS = {
    "plain": PLAIN,
    "gated shared expert": PLAIN.replace(normalize=False, shared=64, shared_gate=True),
    "gpt-oss": BIASED,
    "deepseek": GROUPED,
    "deepseek in fp8": GROUPED.quantized("fp8", "fp8"),
    "gpt-oss in mxfp4": BIASED.quantized("mxfp4"),
    "int4": PLAIN.quantized("int4"),
}


@pytest.fixture(autouse=True)
def no_gpu_needed(monkeypatch):
    monkeypatch.setattr(Setting, "require_gpu", lambda *_: None)


@pytest.fixture
def vllm(monkeypatch):
    pytest.importorskip("vllm")
    platform = importlib.import_module("vllm.platforms").current_platform
    importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe")  # before it can think that it has a GPU
    vllm_ops.install(monkeypatch)
    answers = {"is_cuda": True, "is_cuda_alike": True, "get_device_name": "NVIDIA H200", "num_compute_units": 132}
    for name, answer in answers.items():
        monkeypatch.setattr(platform, name, Mock(return_value=answer))
    for name in ("Stream", "current_stream", "stream"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())


def rows(names, spec, tokens, dtype=torch.float16, phase="inference"):
    op, train = moec.compile(spec, simulate=True), phase != "inference"
    benchmark = Benchmark("toy", op, select(names), dtype, torch.device("cpu"), train=train, same_format=True)
    return [row for row in benchmark.check(tokens, phase=phase)[0].rows if row.side != "moec"]


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("tokens", [1, 9])  # with few slots, vLLM sorts nothing
def test_vllm(vllm, layer, tokens):
    dtype = torch.bfloat16 if "mxfp4" in layer else torch.float16
    found = rows(["vllm", "vllm-experts"], LAYERS[layer], tokens, dtype)
    assert [row.status for row in found] == ["ok", "ok"], [row.notes for row in found]


@pytest.mark.parametrize("phase", ["inference", "backward"])
def test_liger(phase):
    kernels = pytest.importorskip("liger_kernel.ops.fused_moe_kernels")
    liger.shorten_search()
    for tuner in (one for one in vars(kernels).values() if hasattr(one, "configs")):
        assert 1 <= len(tuner.configs) <= 3
        tuner.configs = tuner.configs[-1:]  # the interpreter cannot time a search
    (found,) = rows(["liger"], PLAIN, 9, phase=phase)
    assert found.status == "ok", found.notes
