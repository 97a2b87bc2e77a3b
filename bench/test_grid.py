"""The standard grid under pytest-benchmark. A test fails on a wrong output, and never on a time.

pytest-benchmark takes one side after another. bench/grid.py takes them in turn, so ratios are quoted from that.
"""

import functools

import pytest
import torch

from bench.grid import benchmark_of
from bench.standard import CASES
from moec.benchmark.peers import select
from moec.benchmark.probes import waits_for_device
from moec.benchmark.result import INFERENCE, MODES, MOEC
from moec.tuning.timing import Timer
from moec.tuning.workload import ROUTINGS

ROUNDS = 21


def pytest_generate_tests(metafunc):
    toy, peers = metafunc.config.getoption("--toy"), select(metafunc.config.getoption("--peers"))
    rivals = [(peer.name, peer.scope) for peer in peers]
    sides = [*dict.fromkeys((MOEC, scope) for _, scope in [(MOEC, "layer"), *rivals]), *rivals]
    grid = [
        pytest.param(
            case,
            routing,
            tokens,
            phase,
            *side,
            mode,
            id="-".join([case.name, routing, str(tokens), phase, *side, mode]),
        )
        for case in ([case.toy() for case in CASES] if toy else CASES)
        for routing in ROUTINGS
        for tokens in case.tokens
        for phase in case.phases
        for side in sides
        for mode in (["eager"] if toy or phase != INFERENCE else MODES)
    ]
    metafunc.parametrize("case, routing, tokens, phase, side, scope, mode", grid)


@pytest.fixture(scope="module")
def checked(pytestconfig):
    """Each workload's checked sides. Only the latest layer's weights are kept."""
    layers = {}

    @functools.lru_cache(1)
    def check(case, tokens, routing, phase):
        if case not in layers:
            layers.clear()
            check.cache_clear()
            layers[case] = benchmark_of(case, pytestconfig.getoption("--peers"), pytestconfig.getoption("--toy"))
        return layers[case].check(tokens, routing, phase)

    return check


@torch.no_grad()
def test_layer(request, checked, case, routing, tokens, phase, side, scope, mode):
    result, entrants = checked(case, tokens, routing, phase)
    row = next((row for row in result.rows if (row.side, row.scope) == (side, scope)), None)
    if row is None:
        pytest.skip("this side is not in this workload")
    if row.status in ("missing", "unsupported"):
        pytest.skip(row.notes[-1])
    assert row.status == "ok", row.notes
    if not result.rates:
        return  # a simulation has no speed
    entrant = next(entrant for entrant in entrants if entrant.row is row)
    if mode == "graph" and waits_for_device(lambda: entrant.run(entrant.calls[0])):
        pytest.skip("waits for the device, so no graph can hold it")
    record(request.getfixturevalue("benchmark"), result, entrant, Timer("cuda", graphs=mode == "graph"))


def record(benchmark, result, entrant, timer):
    """pytest-benchmark's clock advances by each sample: the time of one call, by the timer's own method."""
    sample, elapsed = timer.prepare(entrant.run, entrant.calls), 0.0

    def advance():
        nonlocal elapsed
        elapsed += sample()

    scope = entrant.row.scope
    benchmark._timer = lambda: elapsed
    benchmark.group = f"{result.title}, T = {result.tokens}, {result.routing}, {scope}, graphs={timer.graphs}"
    benchmark.extra_info.update(
        device=result.device,
        versions=result.versions,
        notes=entrant.row.notes,
        predicted_floor=result.work[scope].floor(result.rates),
    )
    benchmark.pedantic(advance, rounds=ROUNDS, warmup_rounds=1)
