"""What a GPU runs first: one short check of each kernel family, weight format and back end."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import moec
from bench import backends
from moec.ir.formats import FORMATS
from moec.ir.schedule import FAMILIES
from moec.runtime.check import TOLERANCE, compare_gradients, random_inputs
from tests.support.machines import EVERYTHING, GPU, SIMULATED, assert_exact

GRANITE = os.environ.get("GRANITE", "ibm-granite/granite-3.1-1b-a400m-instruct")
# Large enough for TMA, wgmma and several trips of every loop, and small enough for all workers at once.
LAYER = moec.LayerSpec(hidden=1024, intermediate=512, experts=32, top_k=8)
TOKENS = {"decode": 3, "stream": 61, "tile": 2001}
LAYERS = {"bf16": LAYER, "fp8-products": LAYER.quantized("fp8", "fp8")}
LAYERS |= {name: LAYER.quantized(name) for name in FORMATS}
BUNDLES = backends.defaults(Path(os.environ["BUNDLES"])) if os.environ.get("BUNDLES") else []


def cases(*names):
    """Each case on a GPU, and the first in simulation."""
    real = [pytest.param(GPU, *one, id="-".join(("gpu", *one)), marks=pytest.mark.gpu) for one in names]
    simulated = [pytest.param(SIMULATED, *one, id="-".join(("simulated", *one))) for one in names]
    return real + simulated[: None if EVERYTHING else 1]


def prepared(where, layer, family, forced=True):
    spec, tokens = LAYERS[layer], TOKENS[family]
    if where.simulate:
        spec, tokens = spec.shrunk(), min(tokens, 70)
    op = where.compile(spec, family if forced else None)
    return op, random_inputs(op.definition.graph(), tokens, torch.bfloat16, where.device)


@pytest.mark.parametrize(("where", "layer", "kernels"), cases(*((one, kind) for one in LAYERS for kind in FAMILIES)))
def test_triton(where, layer, kernels):
    op, tensors = prepared(replace(where, backend="triton"), layer, kernels)
    out = op(**tensors)
    assert_exact(op, tensors, out)
    # A race seldom shows in one run.
    assert all(torch.equal(out, op(**tensors)) for _ in range(0 if where.simulate else 20))


@pytest.mark.parametrize(("where", "layer"), cases(("bf16",), ("mxfp4",)))
def test_backward(where, layer):
    errors = compare_gradients(*prepared(where, layer, "tile", forced=False))
    assert max(errors.values()) <= 2 * TOLERANCE[torch.bfloat16], errors


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", FAMILIES)
def test_tvm(kernels):
    pytest.importorskip("tvm", reason="TVM is missing, so its kernels are checked from BUNDLES")
    assert_exact(*prepared(replace(GPU, backend="tvm"), "bf16", kernels))


@pytest.mark.parametrize("bundle", BUNDLES, ids=lambda path: path.parent.name)
def test_tvm_bundle(bundle):
    found = backends.compared(bundle, "cuda:0" if torch.cuda.is_available() else "cpu")
    assert found.passed, found


@pytest.mark.gpu
def test_patched_granite_generates_text():
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
        model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16).cuda()
    except OSError:
        pytest.skip(f"{GRANITE} is not on this machine")
    assert len(moec.patch(model)) == model.config.num_hidden_layers
    prompt = tokenizer("The capital of France is", return_tensors="pt").to("cuda")
    assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=8, do_sample=False)[0])
