"""The GPUs other than Hopper, each of which is only a file in targets/."""

import re
from dataclasses import replace
from itertools import product

import pytest
import torch

import moec
from bench.targets import TARGETS, faults
from moec.backends.cuda.audit import audit
from moec.errors import BundleError, TargetError
from moec.ir.dtype import BF16
from moec.ir.formats import FORMATS
from moec.ir.schedule import FAMILIES
from moec.ir.target import load_target
from moec.runtime import call, loaded
from moec.runtime.check import compare_gradients
from moec.runtime.definition import Definition
from moec.runtime.devices import resolve_target
from moec.runtime.entry import full_backward
from moec.runtime.layout import usual_layouts
from moec.spec import PRESETS
from tests.support.machines import EVERYTHING, SIMULATED, SMALL, TOKENS, assert_exact, schedule_in
from tests.support.mock_cuda import pretend

LAYER = moec.LayerSpec(hidden=288, intermediate=160, experts=3, top_k=2, shared=96)
CUDA = torch.device("cuda")


def simulated(name):
    return replace(SIMULATED, target=name)


def plan_of(definition, name, tokens, entry="forward", layouts=None):
    target = load_target(name)
    layouts = layouts or usual_layouts(definition.graph(entry, fp8=target.fp8), BF16)
    return definition.plan(entry, layouts, target, tokens)


def sample(*choices, size):
    """Every combination, or a few that go through each list in turn."""
    turns = [tuple(items[turn % len(items)] for items in choices) for turn in range(size)]
    return list(product(*choices)) if EVERYTHING else turns


@pytest.mark.parametrize(("name", "preset", "family"), sample(TARGETS, PRESETS, FAMILIES, size=12))
def test_a_shrunk_preset_in_the_simulator(name, preset, family):
    machine = simulated(name)
    op = machine.compile(moec.LayerSpec.load(preset).shrunk(), family)
    assert_exact(op, machine.inputs(op, TOKENS[family]))


@pytest.mark.parametrize(("name", "form", "family"), sample(TARGETS, list(FORMATS), FAMILIES, size=len(FORMATS)))
def test_each_format_in_the_simulator(name, form, family):
    machine = simulated(name)
    layer = LAYER.replace(hidden=256, intermediate=128, shared=128) if form.startswith("int4_") else LAYER
    op = machine.compile(layer.quantized(form, "fp8" if form.startswith("fp8") else "model"), family)
    assert_exact(op, machine.inputs(op, TOKENS[family]))


@pytest.mark.parametrize("name", TARGETS if EVERYTHING else ["l40s", "b200"])
def test_gradients_in_the_simulator(name):
    machine = simulated(name)
    op = machine.compile(SMALL)
    assert max(compare_gradients(op, machine.inputs(op, TOKENS["tile"])).values()) < 2e-2


@pytest.mark.parametrize(
    ("name", "preset", "tokens", "instruction"),
    [
        ("a100", "deepseek-v3", 64, "HMMA"),
        ("l40s", "deepseek-v3", 4096, "QMMA"),
        ("b200", "qwen3-30b-a3b", 4096, "UTCHMMA"),
        ("rtx5090", "gpt-oss-20b", 64, "HMMA"),
    ],
)
def test_a_preset_builds_for_its_own_tensor_cores(name, preset, tokens, instruction):
    spec, target = moec.LayerSpec.load(preset), load_target(name)
    assert list(faults(spec, target, tokens)) == []
    down = audit(plan_of(Definition(spec), name, tokens).executable.binaries()[-2])
    assert {one.partition(".")[0] for one in down.matrix_instructions} == {instruction}
    assert bool(down.tma_loads) == target.tma and down.shared <= target.shared_bytes and down.buffers >= 2


def test_fp8_is_weight_only_where_the_card_has_no_such_products():
    definition = Definition(LAYER.quantized("fp8", "fp8"))
    assert definition.formats(load_target("a100")) == "fp8 weights, weight-only"
    assert definition.formats(load_target("l40s")) == "fp8 weights, FP8 products"


def test_every_fp8_code_is_decoded_from_its_bits_as_the_hardware_does():
    spec = moec.LayerSpec(hidden=256, intermediate=32, experts=1, top_k=1, activation="relu(u)").quantized("fp8")
    ops = [simulated(name).compile(spec, "stream") for name in ("a100", "l40s")]
    tensors = SIMULATED.inputs(ops[0], 5)
    codes = tensors["down"].view(torch.uint8).zero_()
    codes[0] = torch.arange(256, dtype=torch.uint8)[:, None]
    ours, theirs = (op(**tensors) for op in ops)
    assert ours.isnan().any(0).nonzero().flatten().tolist() == [127, 255]
    assert torch.equal(ours.nan_to_num(), theirs.nan_to_num()) and ours[:, 1].any()


def test_blackwell_never_chains_two_products_in_a_step():
    definition = Definition(moec.LayerSpec(256, 256, 4, 2))
    entry = full_backward(definition.graph(), BF16).replace("gate_up=bf16", "gate=bf16,up=bf16")
    layouts = usual_layouts(definition.graph(entry), BF16)
    half = replace(layouts.pop("gate_up"), shape=(4, 256, 256), strides=(65536, 256, 1))

    def chains(name):
        sources = plan_of(definition, name, 1024, entry, layouts | {"gate": half, "up": half}).executable.sources
        loops = [loop for source in sources for loop in source.text.split("    for ")[1:]]
        return any(len(sums) > len(set(sums)) for sums in (re.findall(r"(\w+) = tl\.dot", loop) for loop in loops))

    assert chains("h100") and not chains("b200")


def test_what_an_older_card_lacks_is_left_out_of_a_given_schedule():
    schedule = replace(schedule_in("tile", SMALL, "h100"), dependent=True)
    plan = plan_of(Definition(SMALL, backend="tvm", schedule=schedule), "a100", 64)
    assert plan.origin == "given; kernels for a100 stay on Triton"
    assert {(one.backend, one.dependent, one.capability) for one in plan.executable.sources} == {("triton", False, 80)}


@pytest.mark.parametrize(
    ("model", "capability", "name"),
    [
        ("NVIDIA A100 80GB PCIe", (8, 0), "a100"),
        ("NVIDIA A10", (8, 6), "a100"),
        ("NVIDIA GeForce RTX 4090", (8, 9), "l40s"),
        ("NVIDIA B300", (10, 3), "b200"),
        ("NVIDIA GB10", (12, 1), "rtx5090"),
    ],
)
def test_auto_goes_by_compute_capability_and_takes_the_devices_facts(monkeypatch, model, capability, name):
    pretend(monkeypatch, model, capability, processors=72, shared=101376)
    target = resolve_target("auto", CUDA, False)
    assert (target.name, target.model, target.capability) == (name, model, capability)
    assert (target.processors, target.shared_bytes) == (72, 101376)


@pytest.mark.parametrize(("name", "capability"), [("auto", (7, 5)), ("h100", (8, 0)), ("l40s", (8, 6))])
def test_a_gpu_that_no_target_serves_is_refused_by_name(monkeypatch, name, capability):
    pretend(monkeypatch, "A GPU", capability)
    with pytest.raises(TargetError, match=r"A GPU has compute capability \d\.\d; the choice is .*\(\d+\.\d\)"):
        resolve_target(name, CUDA, False)


def test_a_bundle_serves_only_the_architecture_that_it_was_built_for(tmp_path, monkeypatch):
    monkeypatch.setattr(loaded, "_loaded", {})
    moec.export(moec.compile(SMALL, "a100"), tmp_path, 1)
    op = moec.load(tmp_path)
    tensors = SIMULATED.inputs(op, 1)

    def kernels_on(capability):
        target = replace(load_target("a100"), capability=capability)
        return call.kernels_for(call.kind_of(*op.arguments("forward", tensors), target), 1)

    assert all(step.source.capability == 80 for step in kernels_on((8, 0)).executable.steps)
    with pytest.raises(BundleError, match="for another GPU"):
        kernels_on((8, 6))
