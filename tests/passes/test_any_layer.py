"""Layers that no pass was written for are right, and get kernels as good as the plain layer's."""

import re
from functools import cache
from itertools import cycle, product

import pytest
import torch

from moec.ir import graph as g
from moec.ir.dtype import BF16
from moec.ir.expr import call
from moec.ir.problem import GROUPED_KINDS
from moec.ir.target import load_target
from moec.passes.fusion.groups import MOST_RESIDENT
from moec.runtime.check import TOLERANCE, compare_gradients
from moec.runtime.definition import Definition
from moec.runtime.entry import full_backward
from moec.runtime.layout import supplied, usual_layouts
from tests.support.layers import QWEN3, VARIANTS, Sizes, layer, rms_norm
from tests.support.machines import EVERYTHING, SIMULATED_TVM, TOKENS, assert_exact, sample_on_cpu, slow

ADDED = ("lora", "two-layer router", "latent", "norm before", "norm inside", "norm after")
CALLS = [(4096, False), (1, False), (1, True), (4096, True)]  # tokens, and whether backward


@cache
def planned(variant, tokens, backward, sizes=QWEN3, name=lambda word: word, backend="auto"):
    definition = Definition(layer(variant, sizes, name), backend=backend)
    entry = full_backward(definition.graph(), BF16) if backward else "forward"
    return definition.plan(entry, usual_layouts(definition.graph(entry), BF16), load_target("h100"), tokens)


def main_products(plan):
    """The problems of the experts' own weights, in the order of their launches."""
    grouped = [problem for launch in plan.problems for problem in launch if problem.kind in GROUPED_KINDS]
    return [problem for problem in grouped if problem.cols > QWEN3.rank]


@pytest.mark.parametrize("variant", VARIANTS)
def test_results(machine, family, variant):
    sample_on_cpu(machine, VARIANTS.index(variant) + list(TOKENS).index(family))
    op = machine.compile(layer(variant), family)
    assert_exact(op, machine.inputs(op, TOKENS[family]))


@pytest.mark.parametrize("variant", VARIANTS)
def test_gradients(machine, variant):
    sample_on_cpu(machine, VARIANTS.index(variant))
    op = machine.compile(layer(variant))
    errors = compare_gradients(op, machine.inputs(op, 21, torch.float32))
    assert errors.keys() == set(usual_layouts(op.definition.graph(), BF16))
    assert max(errors.values()) <= 2 * TOLERANCE[torch.float32], errors


@pytest.mark.parametrize(
    ("variant", "call"), list(product(VARIANTS, CALLS) if EVERYTHING else zip(ADDED[::2], cycle(CALLS)))
)
def test_nothing_spills(variant, call):
    reports = planned(variant, *call).executable.report(call[0])
    assert [report.name for report in reports if report.facts["spills"]] == []


@pytest.mark.parametrize(("tokens", "backward"), CALLS)
@pytest.mark.parametrize("variant", ADDED)
def test_the_main_products_get_the_plain_layers_tilings(variant, tokens, backward):
    # Latent experts are those of a plain layer that is as narrow.
    sizes = Sizes(**vars(QWEN3) | {"hidden": QWEN3.latent}) if variant == "latent" else QWEN3
    plan, plain = planned(variant, tokens, backward), planned("plain", tokens, backward, sizes)
    pairs = list(zip(main_products(plan), main_products(plain), strict=True))
    assert len(pairs) == 2
    for own, usual in pairs:
        tiling, wanted = plan.schedule.tiling(own), plain.schedule.tiling(usual)
        if usual.reads and not own.reads:  # the activation's gradient has moved into the norm's kernel
            assert (variant, backward) == ("norm inside", True)
            assert tiling.rows == wanted.rows and tiling.cols >= wanted.cols
        else:
            assert tiling == wanted


@pytest.mark.parametrize("tokens", [1, 4096])
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_weight_is_read_by_one_launch(variant, tokens):
    plan, graph = planned(variant, tokens, False), layer(variant, QWEN3)
    matrices = {op.operands[1].name for op in graph.ops if isinstance(op, g.Linear | g.GroupedGemm)}
    for buffer in plan.program.inputs:
        readers = [one.name for one in plan.program.kernels if any(read.buffer == buffer for read in one.accesses())]
        assert len(readers) == 1 or supplied(graph, buffer.name)[0].name not in matrices, (buffer.name, readers)


@pytest.mark.parametrize("variant", ["norm before", "bare norm before", "norm inside"])
def test_a_norm_adds_no_launch_at_one_token(variant):
    assert len(planned(variant, 1, False).program.kernels) == len(planned("plain", 1, False).program.kernels) == 3


def test_an_inner_norm_adds_no_launch_to_a_prefill():
    assert len(planned("norm inside", 4096, False).program.kernels) == len(
        planned("plain", 4096, False).program.kernels
    )


# Each is a name that the compiler gives to something of its own, or once went by; and they sort in another order.
RENAMED = {
    **{"hidden": "slot", "inner": "choice", "rank": "part", "expert": "within", "choice": "other", "slot": "expert"},
    **{"gate": "row_of", "up": "counts", "gate_up": "tile_table", "down": "router", "router": "up", "norm": "gates2"},
    **{"act": "slot_of", "out": "before", "shares": "offsets"},
}


def renamed(word):
    return RENAMED.get(word, f"a_{word}")


def anonymous(source):
    """With each name that the kernel defines replaced by the order in which it first appears."""
    own = set(re.findall(r"(?m)^\s*(?:for )?(\w+) (?:=|in)", source)) | set(re.findall(r"\w+_(?:ptr|map)\d*\b", source))
    numbers = {}
    return re.sub(
        r"(?<![\w.])\w+", lambda m: f"v{numbers.setdefault(m[0], len(numbers))}" if m[0] in own else m[0], source
    )


@pytest.mark.parametrize(("tokens", "backward"), [(1, False), (64, False), (4096, False), (4096, True)])
@pytest.mark.parametrize("variant", ["plain", *ADDED])
def test_renaming_changes_only_names(variant, tokens, backward):
    usual, other = planned(variant, tokens, backward), planned(variant, tokens, backward, QWEN3, renamed)
    assert usual.schedule == other.schedule
    for a, b in zip(usual.executable.sources, other.executable.sources, strict=True):
        assert anonymous(a.text) == anonymous(b.text)


def test_the_compilers_own_names_are_free_to_use(machine, family):
    sample_on_cpu(machine, list(TOKENS).index(family))
    op = machine.compile(layer("norm after", Sizes(), renamed), family)
    assert_exact(op, machine.inputs(op, TOKENS[family]))


@pytest.mark.parametrize("width", [8, 64], ids=["among the scores", "of a row"])
def test_a_chain_of_470_maps(simulated, width):
    x = value = g.tensor("x", g.TOKEN, g.Dim("hidden", 64))
    if width == 8:
        value = g.Router((x, g.tensor("router", g.Dim("choice", width), x.dims[1])))
    for _ in range(470):
        value = g.elementwise(lambda z: z + call("tanh", z) / 512, value)
    op = simulated.compile(g.Graph({"y": value}))
    tensors = simulated.inputs(op, 2, torch.float32)
    assert_exact(op, tensors)
    assert max(compare_gradients(op, tensors).values()) <= 2 * TOLERANCE[torch.float32]


def test_a_row_too_long_for_registers_is_streamed(simulated):
    x = g.tensor("x", g.TOKEN, g.Dim("hidden", MOST_RESIDENT + 8))
    op = simulated.compile(g.Graph({"y": rms_norm(x)}), "stream")
    assert [problem.kind for problem in op.definition.work(BF16, load_target("h100")).sorted] == ["sum", "map"]
    assert_exact(op, simulated.inputs(op, 2))


@slow
@pytest.mark.parametrize("variant", ["lora", "norm before", "norm after"])
def test_through_tvm(variant, family):
    pytest.importorskip("tvm")
    if not EVERYTHING and VARIANTS.index(variant) % 3 != list(TOKENS).index(family) and family != "tile":
        pytest.skip("set MOEC_TEST_ALL=1")
    op = SIMULATED_TVM.compile(layer(variant), family)
    assert_exact(op, SIMULATED_TVM.inputs(op, TOKENS[family]))
