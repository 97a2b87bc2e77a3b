"""The plugin in a real vLLM engine, with simulated Hopper kernels. .ci/vllm runs these."""

import copy
import json
import os
import subprocess
import sys
from functools import cache

import pytest
import torch

pytest.importorskip("vllm")

import moec
from moec.integrations.vllm import calls
from moec.ir.formats import FORMATS
from moec.runtime.definition import decode
from tests.support import ROOT
from tests.support.machines import EVERYTHING
from tests.support.vllm_engine import build_for_the_cpu, described
from tests.support.vllm_models import EXPERTS, MODELS

# Of the median difference in log-probability. bfloat16 and FP8 products make about a quarter of this.
TOLERANCE = 0.02
_TWO = {"tensor_parallel_size": 2, "distributed_executor_backend": "external_launcher"}
MODES = {"one-rank": {}, "tensor-parallel": _TWO, "expert-parallel": _TWO | {"enable_expert_parallel": True}}
# Two ranks cost twice as much, so they take a sample: here each way of cutting scales, and there each way of routing.
SAMPLES = {
    "tensor-parallel": ["bf16", "fp8", "fp8_64", "fp8_channel", "modelopt nvfp4", "int4_zp", "awq 64", "gpt-oss"],
    "expert-parallel": ["bf16", "fp8_tensor", "gptq 64", "gpt-oss", "groups and a shared expert", "gates on the input"],
}
NAMES = {mode: MODELS if EVERYTHING else SAMPLES.get(mode, MODELS) for mode in MODES}
CASES = [(mode, name) for mode, names in NAMES.items() for name in names]


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Their folder, and each one's reference model."""
    folder = tmp_path_factory.mktemp("checkpoints")
    return folder, {name: model.write(folder / name) for name, model in MODELS.items()}


def engines(folder, label, names, options, **settings):
    """What vLLM gives for these checkpoints, on its first rank."""
    out, size = folder / f"{label}.json", options.get("tensor_parallel_size", 1)
    command = [sys.executable, "-m", "tests.support.vllm_engine", out, json.dumps(options)]
    settings |= {"WORLD_SIZE": str(size), "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen(
            [*command, *(folder / name for name in names)],
            cwd=ROOT,
            env=os.environ | settings | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
        )
        for rank in range(size)
    ]
    try:
        assert [rank.wait(1800) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
    return json.loads(out.read_text())


@pytest.fixture(scope="module")
def results(checkpoints):
    of_mode = cache(lambda mode: engines(checkpoints[0], mode, NAMES[mode], MODES[mode], MOEC_VLLM="simulate"))

    def of(mode, name):
        found = of_mode(mode)[name]
        assert "error" not in found, found["error"]
        return found

    return of


@torch.no_grad()
def difference(model, found):
    """The median, over the prompts' tokens and the generated ones, since a near tie may reroute a few."""
    gaps = []
    for tokens, logprobs in zip(map(torch.tensor, found["tokens"]), found["logprobs"], strict=True):
        expected = model(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
        gaps.append((expected - torch.tensor(logprobs)).abs())
    return float(torch.cat(gaps).median())


@pytest.mark.parametrize(("mode", "name"), CASES)
def test_a_checkpoint_matches_its_dequantised_weights(checkpoints, results, mode, name):
    found, model, reference = results(mode, name), MODELS[name], checkpoints[1][name]
    (line,) = found["log"]
    assert "layers 0 run on moec" in line and model.told in line
    experts, width = found["held"]
    assert experts == EXPERTS // (1 + (mode == "expert-parallel")) and (width < model.width) == (
        mode == "tensor-parallel"
    )
    assert difference(reference, found) < TOLERANCE
    # The same measure does tell wrong experts apart.
    wrong = copy.deepcopy(reference)
    (down,) = (weight for key, weight in wrong.state_dict().items() if key.endswith(".experts.down_proj"))
    down.copy_(down.roll(1, 0))
    assert difference(wrong, found) > 4 * TOLERANCE


@pytest.mark.parametrize("mode", MODES)
def test_no_torch_op_runs_beside_moecs_and_no_request_plans_a_kernel(results, mode):
    for name in NAMES[mode]:
        found = results(mode, name)
        assert (found["ops"], found["own result"], found["late plans"]) == (["moec::infer"], True, 0), name
        assert "moec" in found["cache key"]


def test_every_format_is_served(results):
    lines = [results("one-rank", name)["log"][0] for name in MODELS]
    assert [name for name in FORMATS if not any(f" {name} weights" in line for line in lines)] == []


@pytest.mark.parametrize(("mode", "name"), CASES)
def test_the_plugins_call_is_among_those_that_compile_builds(checkpoints, results, mode, name):
    spec = calls.served(moec.LayerSpec.load(checkpoints[0] / name))
    spec, held = calls.sharded(spec, 1 + (mode == "tensor-parallel")), 2 if mode == "expert-parallel" else None
    examples = calls.examples(moec.compile(spec, simulate=True), torch.bfloat16, held)
    built = [described(one.op.arguments(one.entry, one.tensors)) for one in examples]
    made = results(mode, name)["kind"]
    assert made[1:] in [kind[1:] for kind in built]
    # The plugin adopts a bundle's spec where it differs only in the router.
    called = decode(made[0]).layer
    assert called == (spec if "with top-k" in results(mode, name)["log"][0] else calls.experts_of(spec))


def test_with_no_compiler_a_layer_runs_from_a_bundle_or_stays_with_vllm_and_says_why(checkpoints, tmp_path):
    folder, references = checkpoints
    build_for_the_cpu(folder / "gpt-oss", tmp_path, 32)
    found = engines(folder, "bundled", ["gpt-oss", "bf16"], {}, MOEC_VLLM="1", MOEC_BUNDLES=str(tmp_path))
    assert [one.get("log") or one for one in found.values()] == [
        [f"moec: layers 0 run on moec (128×96×4×2, mxfp4 weights, with top-k, kernels from {tmp_path})."],
        ["moec: layers 0 stay with vLLM, since moec's CPU kernels need TVM, or a bundle in MOEC_BUNDLES."],
    ]
    assert all(difference(references[name], one) < TOLERANCE for name, one in found.items())
    assert not found["bf16"]["cache key"]
