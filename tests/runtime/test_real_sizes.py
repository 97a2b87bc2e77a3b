"""Published layers with the schedules that users get: at full size on a GPU, and shrunk in simulation."""

import pytest
import torch

import moec
from moec.runtime.check import TOLERANCE, compare_gradients, random_inputs
from tests.support.machines import GPU, SIMULATED, assert_exact

TOKENS = {"decode": 3, "stream": 61, "tile": 5000}
LAYERS = [
    ("qwen3-30b-a3b", torch.bfloat16),
    ("gpt-oss-20b", torch.bfloat16),
    ("qwen1.5-moe", torch.float16),
    ("granite-3.1-1b", torch.float32),
    ("deepseek-v2", torch.bfloat16),
]
CASES = [pytest.param(GPU, *layer, id=f"gpu-{layer[0]}", marks=pytest.mark.gpu) for layer in LAYERS]
CASES += [pytest.param(SIMULATED, *LAYERS[0], id="simulated")]


def prepared(where, name, dtype, tokens):
    spec = moec.LayerSpec.load(name, weights="model")
    op = where.compile(spec.shrunk() if where.simulate else spec)
    tokens = min(tokens, 200) if where.simulate else tokens
    return op, random_inputs(op.definition.graph(), tokens, dtype, where.device)


@pytest.mark.parametrize(("where", "name", "dtype"), CASES)
def test_forward(where, name, dtype, family):
    op, tensors = prepared(where, name, dtype, TOKENS[family])
    out = op(**tensors)
    assert_exact(op, tensors, out)
    assert all(torch.equal(out, op(**tensors)) for _ in range(1 if where.simulate else 20))


@pytest.mark.parametrize(("where", "name", "dtype"), [*CASES[:1], *CASES[2:4], CASES[-1]])
def test_backward(where, name, dtype):
    errors = compare_gradients(*prepared(where, name, dtype, 20 if where.simulate else 5000))
    assert max(errors.values()) <= 2 * TOLERANCE[dtype], errors
