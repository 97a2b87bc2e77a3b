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
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import moec
from bench.standard import CASES, GROUPS, Case, best_peer, verdicts
from moec.benchmark import report
from moec.benchmark.measure import BROKE_THE_DEVICE, Benchmark
from moec.benchmark.peers import PEERS, select
from moec.benchmark.report import Table, micros, times
from moec.benchmark.result import MODES, MOEC, Result, Row, append, load
from moec.tuning.worker import JobError, Worker
from moec.tuning.workload import ROUTINGS

_PROFILING_SHARE = 0.12  # of the budget
_LEAST_PATIENCE = 30.0  # seconds for one workload, which otherwise may take half the budget
_HEADLINE_PEERS = ["transformers-grouped_mm", "vllm"]  # these search nothing, and build little


def _usual_peers(case: Case) -> list[str]:
    # A backward pass of transformers' loop takes seconds.
    return ["transformers-grouped_mm", "liger"] if case.group == "training" else ["default"]


def benchmark_of(
    case: Case, peers: Sequence[str], toy: bool, seconds: float = 0.4, thorough: bool = False
) -> Benchmark:
    gc.collect()  # the last layer's weights
    op, device = moec.compile(case.spec, simulate=toy), torch.device("cpu" if toy else "cuda")
    train = case.group == "training"
    rivals = select(peers or _usual_peers(case))
    # The grid has rows in bf16 already, so a peer that lacks a format sits its rows out.
    return Benchmark(case.name, op, rivals, torch.bfloat16, device, seconds, thorough, train, same_format=True)


@dataclass(frozen=True)
class Contest:
    """A case and its peers, as a worker is told of them."""

    case: int  # its place in CASES
    peers: tuple[str, ...]
    toy: bool
    seconds: float
    thorough: bool


_latest: dict[Contest, Benchmark] = {}  # one at most, since a layer's weights may fill half the device


def _benchmark(contest: Contest) -> Benchmark:
    if contest not in _latest:
        _latest.clear()
        case = CASES[contest.case].toy() if contest.toy else CASES[contest.case]
        _latest[contest] = benchmark_of(case, contest.peers, contest.toy, contest.seconds, contest.thorough)
    return _latest[contest]


def _measured(contest: Contest, tokens: int, routing: str, phase: str) -> Result:
    return _benchmark(contest).measure(tokens, routing, phase)


def _profiled(contest: Contest, result: Result) -> Result:
    _benchmark(contest).profile(result)
    return result


class Run:
    """Measures in a child process, which is replaced after a CUDA fault or a hang. So that costs one workload, and a
    peer that caused a fault sits out the rest of its layer."""

    def __init__(self, options: argparse.Namespace, worker: Worker) -> None:
        self.options, self.worker, self.start = options, worker, time.monotonic()
        self.done: list[tuple[Contest, Result]] = []
        self.skipped: list[str] = []
        self.failures = 0

    def spent(self) -> float:
        return (time.monotonic() - self.start) / self.options.budget

    def say(self, *cells: str) -> None:
        print(f"{time.monotonic() - self.start:4.0f} s", *filter(None, cells), sep="  ", flush=True)

    def ask(self, job: Callable[..., Result], *arguments: object) -> Result:
        return self.worker.call(job, *arguments, timeout=max(_LEAST_PATIENCE, self.options.budget / 2))

    def measure(self, position: int) -> None:
        options = self.options
        case = CASES[position].toy() if options.toy else CASES[position]
        peers = select(options.peers or (_HEADLINE_PEERS if options.headline else _usual_peers(case)))
        names = ("none", *(peer.name for peer in peers))  # never empty, which would mean the usual ones
        contest = Contest(position, names, options.toy, options.seconds, options.thorough)
        workloads = list(itertools.product(options.routing, options.tokens or case.tokens, case.phases))
        waiting = workloads[: len(case.phases)] if options.headline else workloads
        while waiting and self.spent() < (1 if options.headline else 1 - _PROFILING_SHARE):
            routing, tokens, phase = waiting[0]
            try:
                result = self.ask(_measured, contest, tokens, routing, phase)
            except JobError as error:
                self.say(case.name, str(tokens), routing, phase, f"FAILED: {error}")
                culprit = str(error).partition(BROKE_THE_DEVICE)[0]
                if culprit in contest.peers:
                    contest = replace(contest, peers=tuple(name for name in contest.peers if name != culprit))
                    continue
                self.failures += 1
            else:
                self.done.append((contest, result))
                self.failures += any(row.side == MOEC and row.status != "ok" for row in result.rows)
                append(options.out, result)
                self.say(*_summary(result)[:-1])
            del waiting[0]
        self.skipped += [case.name] * len(waiting)

    def profile(self) -> None:
        """Last, since the profiler slows later launches. A result is stored again, and the later line counts."""
        for position, (contest, result) in enumerate(self.done):
            if result.routing == self.options.routing[0] and self.spent() < 1:
                try:
                    self.done[position] = contest, self.ask(_profiled, contest, result)
                    append(self.options.out, self.done[position][1])
                except JobError as error:
                    self.say(result.title, str(result.tokens), f"not profiled: {error}")


def run(options: argparse.Namespace) -> int:
    with closing(Worker()) as worker:
        work = Run(options, worker)
        for position, case in enumerate(CASES):
            named = case.group in options.group and case.name in (options.layers or [case.name])
            if named and (case.headline or not options.headline):
                work.measure(position)
        if not options.headline:
            work.profile()
    if work.skipped:
        print(f"The budget left out {len(work.skipped)} workloads of {', '.join(dict.fromkeys(work.skipped))}.")
    if results := [result for _, result in work.done]:
        print(report.notes(results).text(), report.provenance(results[0]), summary(results).text(), sep="\n\n")
    return int(bool(work.failures))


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
    runner.add_argument("--headline", action="store_true", help="only the first workload of the five chief layers")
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
    return run(options)


if __name__ == "__main__":
    from bench.grid import main as imported  # a worker finds functions by their module's name

    sys.exit(imported())
