"""moec's times beside the fastest engine's published ones, from logits to output.

python -m bench.cells measure TIMES.csv OWN.csv            on a GPU; appends to OWN.csv, and skips what it has
python -m bench.cells compare TIMES.csv DIR --own OWN.csv  measured times
python -m bench.cells compare TIMES.csv DIR [--audit]      predicted times, with no GPU

DIR gets every cell in cells.csv, and their ratios in cells.png.
"""

import argparse
import csv
import sys
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

from bench import launches, published
from bench.launches import Load, Trial
from bench.published import Cell, Measurement, Sizes
from moec.cli.common import print_table
from moec.ir.dtype import BF16
from moec.ir.formats import FORMATS
from moec.ir.target import load_target
from moec.runtime.definition import Definition
from moec.runtime.layout import usual_layouts
from moec.scheduling.buckets import bucket
from moec.scheduling.predict import launch_times

WORST = 10  # cells that are shown
OWN_COLUMNS = ["gpu", "weights", *Sizes._fields, "tokens", "us", "family", "launches"]


@dataclass(frozen=True)
class Comparison:
    peer: Measurement  # the fastest
    family: str
    launches: int
    moec_us: float

    @property
    def cell(self) -> Cell:
        return self.peer.cell

    @property
    def ratio(self) -> float:
        """Above 1, moec is the faster."""
        return self.peer.us / self.moec_us

    def row(self):
        gpu, weights, sizes, tokens = self.cell
        times = [f"{self.peer.floor_us:.1f}", self.peer.engine, f"{self.peer.us:.1f}", f"{self.moec_us:.1f}"]
        return [gpu, weights, str(sizes), tokens, *times, f"{self.ratio:.2f}", self.family, self.launches]


COLUMNS = [
    "card",
    "weights",
    "shape",
    "tokens",
    "floor_us",
    "peer",
    "peer_us",
    "moec_us",
    "ratio",
    "family",
    "launches",
]


def predicted(peer: Measurement, audit: bool = False) -> Comparison:
    """With the schedule that an untuned call gets, and the measurement's even routing."""
    cell, target = peer.cell, load_target(peer.cell.gpu)
    spec = published.spec_of(cell.weights, cell.sizes)
    definition = Definition(spec)
    layouts = usual_layouts(definition.graph("forward", ["router_logits", *spec.scales]), BF16)
    plan = definition.plan("forward", layouts, target, bucket(cell.tokens))
    audits = [report.facts for report in plan.executable.report(cell.tokens)] if audit else None
    times = launch_times(plan.problems, plan.schedule, target, cell.tokens, audits, even=True)
    return Comparison(peer, plan.schedule.family, len(times), sum(times))


def fastest(measurements: list[Measurement]) -> list[Measurement]:
    """One for each cell."""
    ordered = sorted(measurements, key=lambda one: (one.cell, one.us))
    return [next(group) for _, group in groupby(ordered, lambda one: one.cell)]


def _narrow_decode(cell: Cell) -> bool:
    narrow = cell.weights != "bf16" and cell.sizes.intermediate <= 512 and cell.tokens <= 2
    return narrow or (cell.weights == "mxfp4" and cell.tokens == 1)


def _large_decode(cell: Cell) -> bool:
    hidden, inner, experts, top_k = cell.sizes
    size = FORMATS[cell.weights].bytes if cell.weights in FORMATS else BF16.size
    return cell.tokens <= 16 and min(experts, cell.tokens * top_k) * 3 * hidden * inner * size >= 200e6


GROUPS = {
    "All cells": lambda cell: True,
    "Packed experts up to 512 wide, 1 and 2 tokens; MXFP4, 1 token": _narrow_decode,
    "INT4, from 4,096 tokens": lambda cell: cell.weights == "int4" and cell.tokens >= 4096,
    "FP8, 16,384 tokens": lambda cell: cell.weights == "fp8" and cell.tokens == 16384,
    "Up to 16 tokens, with 200 MB of weights or more": _large_decode,
    **{name: lambda cell, name=name: cell.weights == name for name in ("bf16", "fp8", "int4", "mxfp4")},
}


def summary(comparisons: list[Comparison]):
    for name, holds in GROUPS.items():
        if chosen := [one for one in comparisons if holds(one.cell)]:
            ratios = [one.ratio for one in chosen]
            over_floor = geometric_mean(one.moec_us / one.peer.floor_us for one in chosen)
            figures = (f"{figure:.2f}" for figure in (geometric_mean(ratios), min(ratios), over_floor))
            yield [name, len(chosen), sum(ratio < 1 / 1.05 for ratio in ratios), *figures]


def plot(comparisons: list[Comparison], path: Path, kind: str) -> None:
    """A panel for each card and format, with a line for each shape."""
    gpus, formats = (sorted({getattr(one.cell, name) for one in comparisons}) for name in ("gpu", "weights"))
    figure = Figure(figsize=(5 * len(formats), 0.6 + 4.2 * len(gpus)), layout="constrained")
    panels = figure.subplots(len(gpus), len(formats), squeeze=False, sharex=True, sharey=True)
    for (gpu, weights), cells in groupby(comparisons, lambda one: one.cell[:2]):
        panel = panels[gpus.index(gpu), formats.index(weights)]
        for number, (sizes, line) in enumerate(groupby(cells, lambda one: one.cell.sizes)):
            points = zip(*((one.cell.tokens, one.ratio) for one in line), strict=True)
            panel.plot(*points, "o-" if number < 10 else "s--", markersize=3, label=str(sizes))
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set(title=f"{gpu}, {weights}", xscale="log", xlabel="tokens", ylabel="engine's time / moec's")
        panel.label_outer()
        panel.legend(fontsize="x-small", ncols=2, frameon=False)
    figure.suptitle(f"moec's {kind} time against the fastest engine's published one. Above 1, moec is ahead.")
    figure.savefig(path, dpi=100)


def measure(peers: list[Measurement], path: Path, gpu: str, budget: float) -> int:
    """Each cell's schedule is the one that a call gets. Its result is held against float64 before its time counts."""
    done = set(read_own(path)) if path.exists() else set()
    cells = [one.cell for one in peers if one.cell.gpu == gpu and one.cell not in done]
    trials = {Trial(Load(published.spec_of(one.weights, one.sizes), one.tokens, True)): one for one in cells}
    with path.open("a", encoding="utf-8", newline="", buffering=1) as file:
        out = csv.writer(file, lineterminator="\n")
        if not file.tell():
            out.writerow(OWN_COLUMNS)
        for trial, found in launches.run(list(trials), budget):
            cell = trials[trial]
            assert gpu in found["device"].lower(), f"this is an {found['device']}"
            if found.get("error", 2) > 1:
                print("FAILED:", cell, found.get("failure") or f"{found['error']} times the error allowed")
                continue
            cells.remove(cell)
            times = found["us"], found["schedule"]["family"], found["launch_count"]
            out.writerow([gpu, cell.weights, *cell.sizes, cell.tokens, *times])
    print(f"{len(trials) - len(cells)} of {len(trials)} cells were measured.")
    return int(bool(cells))


def read_own(path: Path) -> dict[Cell, tuple[str, int, float]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file)
        return {published.cell_of(row): (row["family"], int(row["launches"]), float(row["us"])) for row in rows}


def report(comparisons: list[Comparison], folder: Path, kind: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "cells.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([COLUMNS, *(one.row() for one in comparisons)])
    plot(comparisons, folder / "cells.png", kind)
    print(f"moec's times are {kind}. A ratio is the fastest engine's published time over moec's.\n")
    print_table(["cells", "count", "over 5% behind", "geometric mean", "least", "over floor"], summary(comparisons))
    print("\nThe worst cells\n")
    print_table(COLUMNS, (one.row() for one in sorted(comparisons, key=lambda one: one.ratio)[:WORST]))


def main(arguments=None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=("measure", "compare"))
    parser.add_argument("times", type=Path, help="the published times")
    parser.add_argument("out", type=Path)
    parser.add_argument("--own", type=Path, help="what `measure` wrote")
    parser.add_argument("--audit", action="store_true", help="predict from what is counted in each built kernel")
    parser.add_argument("--gpu", default="h200", help="whose cells to measure")
    parser.add_argument("--budget", type=float, default=300, help="seconds, after which no further cell is measured")
    args = parser.parse_args(arguments)
    peers = fastest(published.read(args.times))
    if args.command == "measure":
        return measure(peers, args.out, args.gpu, args.budget)
    if args.own:
        own = read_own(args.own)
        report([Comparison(peer, *own[peer.cell]) for peer in peers if peer.cell in own], args.out, "measured")
    else:
        report([predicted(peer, args.audit) for peer in peers], args.out, "predicted")
    return 0


if __name__ == "__main__":
    sys.exit(main())
