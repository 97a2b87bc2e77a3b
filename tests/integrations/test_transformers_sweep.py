"""Every model type on transformers' experts interface, and every family that moec knows, as a whole tiny model."""

import re
from collections import Counter

import pytest
import torch
import transformers
from packaging.version import Version

import moec
from moec.errors import SpecError
from moec.integrations.transformers.weights import is_normed
from moec.spec.families import FAMILIES
from tests.support import ROOT
from tests.support import tiny_models as tiny
from tests.support.machines import EVERYTHING

NEWEST_DOCUMENTED = Version("5.27.1")
TOLERANCE = 2e-5
TYPES = sorted({*tiny.interface_types(), *FAMILIES} - {"kimi_k2", "kimi_k3_text"})
# Each layer that differs costs the CPU's compiler seconds, so the default run takes one of each kind.
SAMPLE = (
    "deepseek_v4",
    "ergo",
    "gemma4_text",
    "glm4_moe_lite",
    "gpt_oss",
    "llama4_text",
    "longcat_flash",
    "nemotron_h",
)


def documented():
    """From a model type to its row of the table in the docs: (selected by name, patched)."""
    page = (ROOT / "docs" / "transformers.md").read_text()
    rows = re.findall(r"^\| (matches|refused)[^|]*\| (block|experts|refused) \|(.*)$", page, re.MULTILINE)
    return {name: (by_name, patched) for by_name, patched, names in rows for name in re.findall(r"`(\w+)`", names)}


def select(model):
    model.set_experts_implementation("moec")
    return Counter(entry(module) for module in model.modules() if hasattr(module, "moec_call"))


def entry(experts):
    return "forward" if is_normed(experts) else "experts"  # a norm makes them a graph, which has one entry point


def patch(model):
    return Counter("forward" if layer.patched == "block" else "experts" for layer in moec.patch(model))


def outcome(model, switch, expected):
    """The entry points that ran, or None if the model is refused."""
    try:
        layers = switch(model)
    except SpecError as error:
        assert any(type(module).__name__ in str(error) for module in model.modules() if "Experts" in repr(type(module)))
        assert torch.equal(tiny.run(model), expected)
        return None
    y, calls = tiny.run_counting(model)
    assert tiny.distance(y, expected) < TOLERANCE
    assert calls.keys() == layers.keys()
    return calls.keys()


@pytest.mark.parametrize("model_type", TYPES)
def test_each_type_is_read_as_the_docs_say(model_type):
    """Patching checks each layer on its replica, and builds no kernel."""
    model = tiny.build(model_type)
    patched = "block" if {layer.patched for layer in moec.patch(model)} == {"block"} else "experts"
    if model_type in documented() or Version(transformers.__version__) <= NEWEST_DOCUMENTED:
        assert patched == documented()[model_type][1]


@pytest.mark.parametrize("model_type", [name for name in TYPES if EVERYTHING or name in SAMPLE])
def test_matches_or_is_refused_by_name(model_type):
    model = tiny.build(model_type)
    expected = tiny.run(model)
    by_name = "matches" if outcome(model, select, expected) else "refused"
    entries = outcome(model, patch, expected)
    patched = "refused" if not entries else "experts" if "experts" in entries else "block"

    table = documented()
    if model_type in table or Version(transformers.__version__) <= NEWEST_DOCUMENTED:
        assert patched == table[model_type][1]
        assert by_name == (table[model_type][0] if model_type in tiny.interface_types() else "refused")

    # The comparison means something only if the output depends on the routed experts.
    for name, weight in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.up_proj")):
            weight.data.neg_()
    assert tiny.distance(tiny.run(model), expected) > 10 * TOLERANCE


def test_nine_in_ten_model_types_match_and_four_in_five_are_fused_whole():
    rows = [documented().get(name, ("refused", "refused")) for name in tiny.interface_types()]
    assert sum(by_name == "matches" for by_name, _ in rows) >= 0.9 * len(rows)
    assert sum(patched == "block" for _, patched in rows) >= 0.8 * len(rows)
