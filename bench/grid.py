"""Runs the standard grid, or renders stored results. From the checkout:

python -m bench.grid run results.jsonl --group decode --budget 200
python -m bench.grid render results.jsonl
"""

from __future__ import annotations

import argparse
import gc
import itertools
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

import moec
from bench.standard import CASES, GROUPS, Case, best_peer, verdicts
from moec.benchmark import report
from moec.benchmark.measure import Benchmark
from moec.benchmark.peers import PEERS, select
from moec.benchmark.report import Table, micros, times
from moec.benchmark.result import MODES, Result, Row, append, load
from moec.tuning.workload import ROUTINGS

_PROFILING_SHARE = 0.12  # of the budget
_TRAINING_PEERS = ["transformers-grouped_mm", "liger"]  # a backward pass of transformers' loop takes seconds


def benchmark_of(
    case: Case, peers: Sequence[str], toy: bool, seconds: float = 0.4, thorough: bool = False
) -> Benchmark:
    gc.collect()  # the last layer's weights
    op, device = moec.compile(case.spec, simulate=toy), torch.device("cpu" if toy else "cuda")
    train = case.group == "training"
    rivals = select(peers or _TRAINING_PEERS * train)
    # The grid has rows in bf16 already, so a peer that lacks a format sits its rows out.
    return Benchmark(case.name, op, rivals, torch.bfloat16, device, seconds, thorough, train, same_format=True)


def run(options: argparse.Namespace) -> list[Result]:
    start = time.monotonic()

    def spent() -> float:
        return (time.monotonic() - start) / options.budget

    def begin(case: Case) -> Benchmark:
        return benchmark_of(case, options.peers, options.toy, options.seconds, options.thorough)

    cases = [case for case in CASES if case.group in options.group and case.name in (options.layers or [case.name])]
    done: list[tuple[Case, list[Result]]] = []
    skipped = []
    for case in map(Case.toy, cases) if options.toy else cases:
        benchmark, found = None, []
        for routing, tokens, phase in itertools.product(options.routing, options.tokens or case.tokens, case.phases):
            if spent() > 1 - _PROFILING_SHARE:
                skipped.append(case.name)
                continue
            benchmark = benchmark or begin(case)
            found.append(benchmark.measure(tokens, routing, phase))
            append(options.out, found[-1])
            print(f"{time.monotonic() - start:4.0f} s", *filter(None, _summary(found[-1])[:-1]), sep="  ", flush=True)
        done.append((case, found))

    # Last, since the profiler slows later launches. A result is then stored again, and the later line counts.
    for case, found in done:
        benchmark = None
        for result in found:
            if result.routing == options.routing[0] and spent() < 1:
                benchmark = benchmark or begin(case)
                benchmark.profile(result)
                append(options.out, result)
    if skipped:
        print(f"The budget left out {len(skipped)} workloads of {', '.join(dict.fromkeys(skipped))}.")
    return [result for _, found in done for result in found]


def _time(row: Row, mode: str | None = None) -> str:
    return micros(row.times[mode or row.mode or ""].median)


def _summary(result: Result) -> list[str]:
    own, peer, work = result.own(), best_peer(result), result.work["layer"]
    cells = [result.title, str(result.tokens), result.routing]
    if not (own.mode and result.rates):
        checked = ", ".join(row.side for row in result.rows if row.status == "ok" and row.scope == "layer")
        return [*cells, "not timed" if own.status == "ok" else own.status, *[""] * 6, f"correct: {checked or 'none'}"]
    seconds = own.times[own.mode].median
    cells += [_time(own), _time(own, "eager"), micros(work.floor(result.rates)), f"{work.flops / seconds / 1e12:.3g}"]
    if peer:
        name = peer.label.removeprefix("transformers-") + " (eager)" * (peer.mode != own.mode)
        cells += [name, _time(peer), times(result.ratio(peer))]
    else:
        cells += [""] * 3
    return [*cells, "; ".join(map(str, verdicts(result)))]


def summary(results: Sequence[Result]) -> Table:
    headers = ["layer", "tokens", "routing", "moec µs", "eager", "floor", "TFLOP/s", "best peer", "µs", "lead", "goal"]
    return Table(headers, list(map(_summary, results))).without_blanks()


def every_side(results: Sequence[Result], scope: str, mode: str) -> Table:
    """Median, spread, and the time over moec's."""
    names = ["moec", *(peer.name for peer in PEERS)]
    lines = []
    for result in results:
        timed = [row for row in result.rows if row.scope == scope and mode in row.times]
        cells = {row.side: f"{report.timing(row.times[mode])} ({times(result.ratio(row, mode))})" for row in timed}
        if cells:
            lines.append([result.title, str(result.tokens), result.routing, *(cells.get(name, "") for name in names)])
    return Table(["layer", "tokens", "routing", *names], lines).without_blanks()


def saved(results: Sequence[Result]) -> Table:
    lines = [
        [result.layer, str(result.tokens), row.side, row.scope, report.megabytes(row.saved_bytes)]
        for result in results
        for row in result.rows
        if row.saved_bytes and result.routing == results[0].routing
    ]
    return Table(["layer", "tokens", "side", "scope", "MB"], lines)


def markdown(results: Sequence[Result], breakdown: bool) -> str:
    parts = []
    for device in dict.fromkeys(result.device for result in results):
        mine = [result for result in results if result.device == device]
        parts += [f"## {device}", report.provenance(max(mine, key=lambda result: len(result.versions)))]
        sections = [("Goals", summary(mine))]
        for scope, mode in itertools.product(("layer", "experts"), MODES):
            title = f"{'Whole layer' if scope == 'layer' else 'Experts alone'}, {mode}: µs, and ÷ moec"
            sections.append((title, every_side(mine, scope, mode)))
        sections.append(("Saved for backward: MB, counted", saved(mine)))
        sections.append(("Notes", report.notes(mine)))
        if breakdown:
            sections += [(f"{result.layer}, {report.heading(result)}", report.kernels(result)) for result in mine]
        parts += [f"### {title}\n\n{table.markdown()}" for title, table in sections if table.rows]
    return "\n\n".join(parts)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    runner = commands.add_parser("run", help="measure, appending each result to a JSON-lines file")
    runner.add_argument("out", type=Path)
    runner.add_argument("--group", nargs="+", choices=GROUPS, default=GROUPS)
    runner.add_argument("--layers", nargs="+", choices=list(dict.fromkeys(case.name for case in CASES)))
    runner.add_argument("--tokens", nargs="+", type=int, help="in place of each layer's own token counts")
    runner.add_argument("--routing", nargs="+", choices=ROUTINGS, default=ROUTINGS)
    runner.add_argument("--peers", nargs="+", default=[], help="as for `moec bench`")
    runner.add_argument("--budget", type=float, default=540, help="seconds, after which no further workload starts")
    runner.add_argument("--seconds", type=float, default=0.4, help="roughly how long to sample each workload")
    runner.add_argument("--thorough", action="store_true", help="let peers run their whole autotuning")
    runner.add_argument("--toy", action="store_true", help="rehearse on shrunk layers, in simulation")
    renderer = commands.add_parser("render", help="print stored results as Markdown")
    renderer.add_argument("files", nargs="+", type=Path)
    renderer.add_argument("--kernels", action="store_true", help="add each workload's per-kernel breakdown")
    options = parser.parse_args(arguments)

    if options.command == "render":
        print(markdown(load(options.files), options.kernels))
        return 0
    if not (options.toy or torch.cuda.is_available()):
        parser.error("the grid needs a GPU; --toy rehearses it without one")
    results = run(options)
    if results:
        print(report.notes(results).text(), report.provenance(results[0]), summary(results).text(), sep="\n\n")
    return int(any(row.side == "moec" and row.status != "ok" for result in results for row in result.rows))


if __name__ == "__main__":
    sys.exit(main())
