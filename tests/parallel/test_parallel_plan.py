"""What expert parallelism works out in one process: the sharded graph, its parts, placements and predictions."""

import json
import statistics
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import moec
from bench import placement as granite
from bench import traffic
from moec.errors import InputError, IRError
from moec.ir.dtype import BF16
from moec.ir.exchange import Dispatch, Return
from moec.ir.interpret import interpret
from moec.ir.parse import parse_graph
from moec.ir.target import load_target
from moec.ir.text import to_text
from moec.parallel.exchange import parcel
from moec.parallel.op import program
from moec.parallel.placement import Seating
from moec.passes.graph.shard import cut, shard
from moec.runtime.check import graph_inputs, random_inputs
from moec.runtime.definition import Definition
from moec.runtime.entry import full_backward
from moec.runtime.layout import usual_layouts
from moec.spec import PRESETS
from tests.support import SUPPORT
from tests.support.machines import EVERYTHING, SMALL, slow

SHARDED = to_text(shard(Definition(SMALL).graph(), 4))


@pytest.mark.parametrize("name", PRESETS)
def test_sharding_keeps_a_graphs_meaning_and_sends_only_the_input_gates_and_ids(name):
    graph = Definition(moec.LayerSpec.load(name).shrunk()).graph()
    sharded = parse_graph(to_text(shard(graph, 3)))
    inputs = graph_inputs(graph, random_inputs(graph, 7, torch.float32))
    torch.testing.assert_close(interpret(sharded, inputs), interpret(graph, inputs), rtol=1e-12, atol=1e-12)
    moved = sorted(op.type.element for op in sharded.ops if isinstance(op, Dispatch | Return))
    assert moved == ["f32", "index", "model", "model"]


def test_the_parts_of_a_layer():
    parts = cut(shard(Definition(moec.LayerSpec.load("deepseek-v3", weights="model")).graph(), 32), 8)
    assert set(parts.before.inputs) == {"x", "router", "selection_bias"}
    assert set(parts.beside.inputs) == {"x", "shared_gate_proj", "shared_up", "shared_down"}
    assert [dim.size for dim in parts.experts.inputs["down"].dims] == [8, 7168, 2048]
    # A token needs this rank with a chance of 1 − (31/32)^8, so one slot of a visitor's in 7.2 is for an expert here.
    assert (parts.experts.sort.experts, parts.experts.sort.among) == (8, 57)
    plain = cut(parse_graph(SHARDED), 2)
    assert plain.beside is plain.after is None and plain.results == {"y": "returned"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("permute(%sent_x,", "permute(%x,", "%rows confuses a rank's own tokens"),
        ("return(%partial,", "return(%x,", "%returned confuses"),
        ("map(%returned) { %returned }", "map(%partial) { %partial }", "needs a `return`"),
        ("dispatch(%x, %owners)", "dispatch(%x, %chosen)", "the result of `assign`"),
        ("ranks = 4", "ranks = 0", "and a rank"),
    ],
)
def test_a_token_on_the_wrong_rank_is_a_type_error(old, new, message):
    assert old in SHARDED
    with pytest.raises(IRError, match=message):
        parse_graph(SHARDED.replace(old, new))


def test_a_sharded_graph_is_not_run_whole():
    graph = parse_graph(SHARDED)
    with pytest.raises(IRError, match="expert_parallel"):
        moec.compile(graph)(**random_inputs(graph, 3, torch.bfloat16))


CASES = [("model", 32, 512, ""), ("model", 8, 16384, ""), ("fp8", 32, 512, ""), ("fp8", 144, 16384, "")]
CASES += [("model", 32, 16384, "save"), ("model", 32, 16384, "backward")]


@slow
@pytest.mark.parametrize(("weights", "ranks", "tokens", "phase"), CASES if EVERYTHING else CASES[:1])
@slow
def test_deepseeks_experts_build_well_on_rows_as_they_arrive(weights, ranks, tokens, phase):
    spec = moec.LayerSpec.load("deepseek-v3", weights=weights)
    steps = program(
        Definition(spec).encode(), "forward", frozenset(spec.scales), "cuda", ranks, -(-256 // ranks), tokens < 1024
    )
    definition = steps.experts.op.definition
    entry = {"": "forward", "save": "forward:save"}.get(phase) or full_backward(definition.graph(), BF16)
    layouts = usual_layouts(definition.graph(entry), BF16)
    like = [torch.empty(0, 7168, dtype=torch.bfloat16), torch.empty(0, 8), torch.empty(0, 8, dtype=torch.int32)]
    for name, view in zip(("x", "sent_gates", "sent_chosen"), parcel(like, 2)[1], strict=True):
        layouts[name] = replace(layouts[name], dtype=BF16.from_torch(view.dtype), strides=view.stride())
    plan = definition.plan(entry, layouts, load_target("h100"), tokens)
    # 512 tokens give an expert 16 rows, though they have 4,096 slots for 8 experts.
    assert plan.schedule.family == ("stream" if tokens == 512 else "tile")
    facts = {report.name.removeprefix("moec_"): report.facts for report in plan.executable.report(tokens)}
    assert [name for name, own in facts.items() if own["spills"]] == []
    assert all(
        facts[stage]["matrix_instructions"] and facts[stage]["tma_loads"] for stage in ("gather_gemm", "grouped_gemm")
    )


@settings(max_examples=60, deadline=None)
@given(st.lists(st.integers(0, 1000), min_size=1, max_size=40).filter(any), st.integers(1, 9), st.data())
def test_a_plan_fills_every_slot_evenly_and_is_near_the_least_possible_load(loads, ranks, data):
    spare = data.draw(st.integers(0, min(12, len(loads) * (ranks - 1))))
    plan = moec.plan_placement(loads, ranks, spare)
    sizes = [len(row) for row in plan.held]
    assert (plan.experts, plan.ranks, sum(sizes)) == (len(loads), ranks, len(loads) + spare)
    assert max(sizes) - min(sizes) <= 1
    largest = max(load / len(holders) for load, holders in zip(loads, plan.holders, strict=True))
    assert 1 - 1e-9 <= plan.imbalance(loads) <= 1 + largest * ranks / sum(loads)
    assert moec.Placement.from_json(plan.to_json()) == plan == moec.plan_placement(torch.tensor(loads), ranks, spare)


def test_the_busiest_expert_is_replicated_and_its_tokens_are_split_evenly():
    plan = moec.plan_placement([90, 10, 10, 10], 3, 2)
    assert plan.holders[0] == [0, 1, 2] and plan.imbalance([90, 10, 10, 10]) == 1
    seating, ids = Seating(plan, torch.device("cpu")), torch.tensor([[0, 3, -1, 4]] * 9)
    owners = seating.owners[seating.seats(ids, 0)]
    assert owners[:, 0].bincount().tolist() == [3, 3, 3] and owners[:, 1:].unique(dim=0).tolist() == [
        [*plan.holders[3], 3, 3]
    ]
    # One token on each rank, as in decoding, spreads too.
    assert [seating.owners[seating.seats(ids[:1], rank)][0, 0] for rank in range(3)] == [0, 1, 2]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: moec.Placement([[0, 0]]), "rank 0 holds an expert twice"),
        (lambda: moec.Placement([[0], [2]]), "no rank holds expert 1"),
        (lambda: moec.Placement([[], []]), "no rank holds expert 0"),
        (lambda: moec.Placement([[0], [10**9]]), "an expert of rank 1 must be"),
        (lambda: moec.Placement([0, 1]), "a list of expert ids for each rank"),
        (lambda: moec.Placement.from_json("[1]"), "not the JSON of a placement"),
        (lambda: moec.Placement.from_json('{"version": 2}'), "version 2"),
        (lambda: moec.Placement.even(4, 2).imbalance([1, 2]), "2 loads for a placement of 4"),
        (lambda: moec.plan_placement([1, 2], 2, 3), "spare must be a whole number from 0 to 2"),
        (lambda: moec.plan_placement([1, 2], 0), "ranks must be"),
        (lambda: moec.plan_placement([0, 0], 2), "some expert must have had a token"),
        (lambda: moec.plan_placement([1, float("nan")], 2), "finite"),
        (lambda: moec.plan_placement([[1, 2]], 2), "one number for each"),
        (lambda: moec.plan_placement("busy", 2), "must be numbers"),
        (lambda: moec.fixed_exchange(moec.MoE(SMALL), 4).__enter__(), "no moec.MoE with expert_parallel"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()


def test_a_plan_from_half_of_a_text_balances_granite_on_the_other_half():
    """The file is from `python -m bench.placement --save`: each layer's loads on the two halves."""
    layers = json.loads((SUPPORT / "granite_loads.json").read_text())
    planned = statistics.median(moec.plan_placement(first, 8, 8).imbalance(second) for first, second in layers)
    unplanned = statistics.median(moec.Placement.even(32, 8).imbalance(second) for _, second in layers)
    assert len(layers) == 24 and planned <= 1.15 < 1.5 < unplanned


@slow
def test_and_on_routing_that_is_recorded_afresh():
    assert statistics.median(granite.report(granite.record(), 8, 8)["Planned, 8 spare slots"]) <= 1.15


def test_the_traffic_model_on_a_case_worked_by_hand():
    """Every token of 16 ranks, in two nodes, needs the first two experts, which are on rank 0."""
    spec, ids = SMALL.replace(experts=32), torch.tensor([0, 1]).expand(16, 10, 2)
    exact, fixed = (traffic.predict(spec, moec.Placement.even(32, 16), ids, kind) for kind in (False, True))
    both_ways = (128 + 16 + 16) + 128
    assert (exact.remote, exact.sent, exact.imbalance) == (15 / 16, 150 * both_ways / 16, 16)
    assert exact.exchange == fixed.exchange == 80 * both_ways / traffic.NETWORK and fixed.sent == 150 * both_ways
