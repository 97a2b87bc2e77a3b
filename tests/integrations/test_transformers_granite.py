"""Granite 3.1 1B, whole and trained, with and without moec."""

import gc

import pytest
import torch
import transformers
from torch.profiler import ProfilerActivity, profile

import moec
from tests.runtime.test_granite import MODEL
from tests.support import tiny_models as tiny
from tests.support.machines import slow

pytestmark = slow

# Rounding reroutes tokens at random, so the errors of a short text are too noisy to compare within a tenth.
TEXT = """It was the best of times, it was the worst of times, it was the age of wisdom, it was the age of foolishness,
it was the epoch of belief, it was the epoch of incredulity, it was the season of Light, it was the season of Darkness,
it was the spring of hope, it was the winter of despair, we had everything before us, we had nothing before us.
Four score and seven years ago our fathers brought forth on this continent, a new nation, conceived in Liberty, and
dedicated to the proposition that all men are created equal. Now we are engaged in a great civil war, testing whether
that nation, or any nation so conceived and so dedicated, can long endure. We are met on a great battle-field of that
war. Call me Ishmael. Some years ago, never mind how long precisely, having little or no money in my purse, and nothing
particular to interest me on shore, I thought I would sail about a little and see the watery part of the world."""
PROMPT = "The three most important ideas in the history of computing are"


def greedy(model, tokenizer):
    return tokenizer.decode(
        model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=20, do_sample=False)[0]
    )


def peak_bytes(action):
    """The most that torch's allocator holds during the action, beyond what it held before."""
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        action()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


@pytest.fixture(scope="module")
def found():
    """All from one copy of the model, which takes 5 GB in fp32."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    except OSError as error:
        pytest.skip(f"{MODEL} is not available: {error}")
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    found = {"bf16": tiny.run(model, ids), "model bytes": model.get_memory_footprint()}
    # Profiling is slow, and the layers are alike.
    patching = peak_bytes(lambda: moec.patch(model.model.layers[0])) * len(model.model.layers)
    moec.patch(model)
    found["added bytes"] = patching + peak_bytes(lambda: tiny.run(model, ids[:, :1]))
    found["patched bf16"] = tiny.run(model, ids)
    found["patched text"] = greedy(model.float(), tokenizer)
    moec.unpatch(model)
    return found | {"text": greedy(model, tokenizer), "fp32": tiny.run(model, ids)}


def test_greedy_text_in_fp32(found):
    assert found["patched text"] == found["text"] and len(found["text"]) > len(PROMPT) + 40


def test_bf16_logits_are_as_near_to_fp32_as_transformers_own(found):
    assert tiny.distance(found["patched bf16"], found["fp32"]) <= 1.1 * tiny.distance(found["bf16"], found["fp32"])


def test_patching_and_decoding_copy_no_weights(found):
    # One layer's smallest expert tensor is 1.3% of the model.
    assert 0 < found["added bytes"] < 0.005 * found["model bytes"]
