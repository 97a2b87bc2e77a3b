"""moec's predicted times beside the fastest engine's published ones, from logits to output. It needs no GPU.

python -m bench.predicted TIMES.csv DIR [--audit]

DIR gets every cell in cells.csv, and their ratios in cells.png.
"""

import argparse
import csv
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

from bench import published
from bench.published import Cell, Measurement
from moec.cli.common import print_table
from moec.ir.dtype import BF16
from moec.ir.formats import FORMATS
from moec.ir.target import load_target
from moec.runtime.definition import Definition
from moec.runtime.layout import usual_layouts
from moec.scheduling.buckets import bucket
from moec.scheduling.predict import launch_times

WORST = 10  # cells that are shown


@dataclass(frozen=True)
class Comparison:
    peer: Measurement  # the fastest
    family: str
    launches: int
    predicted_us: float

    @property
    def cell(self) -> Cell:
        return self.peer.cell

    @property
    def ratio(self) -> float:
        """Above 1, moec is predicted to be the faster."""
        return self.peer.us / self.predicted_us

    def row(self):
        gpu, weights, sizes, tokens = self.cell
        times = [f"{self.peer.floor_us:.1f}", self.peer.engine, f"{self.peer.us:.1f}", f"{self.predicted_us:.1f}"]
        return [gpu, weights, str(sizes), tokens, *times, f"{self.ratio:.2f}", self.family, self.launches]


COLUMNS = [
    "card",
    "weights",
    "shape",
    "tokens",
    "floor_us",
    "peer",
    "peer_us",
    "predicted_us",
    "ratio",
    "family",
    "launches",
]


def compare(peer: Measurement, audit: bool = False) -> Comparison:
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
            over_floor = geometric_mean(one.predicted_us / one.peer.floor_us for one in chosen)
            figures = (f"{figure:.2f}" for figure in (geometric_mean(ratios), min(ratios), over_floor))
            yield [name, len(chosen), sum(ratio < 1 / 1.05 for ratio in ratios), *figures]


def plot(comparisons: list[Comparison], path: Path) -> None:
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
        panel.set(title=f"{gpu}, {weights}", xscale="log", xlabel="tokens", ylabel="measured peer / predicted moec")
        panel.label_outer()
        panel.legend(fontsize="x-small", ncols=2, frameon=False)
    figure.suptitle("A prediction for moec against the fastest engine's published time. Above 1, moec is ahead.")
    figure.savefig(path, dpi=100)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("times", type=Path, help="the published times")
    parser.add_argument("out", type=Path)
    parser.add_argument("--audit", action="store_true", help="build each kernel, and use what is counted in it")
    args = parser.parse_args(arguments)
    args.out.mkdir(parents=True, exist_ok=True)
    comparisons = [compare(peer, args.audit) for peer in fastest(published.read(args.times))]
    with (args.out / "cells.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([COLUMNS, *(one.row() for one in comparisons)])
    plot(comparisons, args.out / "cells.png")
    print("moec's times are predictions. A ratio is the fastest engine's measured time over moec's.\n")
    print_table(["cells", "count", "over 5% behind", "geometric mean", "least", "over floor"], summary(comparisons))
    print("\nThe worst cells\n")
    print_table(COLUMNS, (one.row() for one in sorted(comparisons, key=lambda one: one.ratio)[:WORST]))


if __name__ == "__main__":
    main()
