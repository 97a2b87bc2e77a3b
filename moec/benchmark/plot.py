"""Time against token count."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from moec.benchmark.peers import PEERS
from moec.benchmark.result import MODES, MOEC, TORCH, Result

_COLOURS = {MOEC: "black", TORCH: "darkgoldenrod"} | {peer.name: f"C{number}" for number, peer in enumerate(PEERS)}
_SCOPES = {"layer": "whole layer", "experts": "experts alone"}
_MODES = {"graph": "CUDA graph", "eager": "eager"}


def plot(results: Sequence[Result], path: Path) -> None:
    """One layer's timed results: a row of panels for each phase, routing and scope, and a column for each mode."""
    timed = [(result, row) for result in results for row in result.rows if row.times]
    lines = list(dict.fromkeys((result.phase, result.routing, row.scope) for result, row in timed))
    modes = [mode for mode in MODES if any(mode in row.times for _, row in timed)]
    figure = Figure(figsize=(2.5 + 5 * len(modes), 0.8 + 3.6 * len(lines)), layout="constrained")
    panels = figure.subplots(len(lines), len(modes), squeeze=False, sharey=True)
    for (phase, routing, scope), line in zip(lines, panels, strict=True):
        chosen = sorted((it for it in results if (it.phase, it.routing) == (phase, routing)), key=lambda it: it.tokens)
        for mode, panel in zip(modes, line, strict=True):
            _draw(panel, chosen, scope, mode)
            panel.set_title(f"{phase}, {_SCOPES[scope]}, {routing} routing, {_MODES[mode]}", fontsize="medium")
        line[0].set_ylabel("µs a call (measured median and quartiles)")
    labelled = {line.get_label(): line for panel in panels.flat for line in panel.lines}
    figure.legend(labelled.values(), labelled, loc="outside right center", frameon=False)
    first = results[0]
    versions = ", ".join(f"{name} {version}" for name, version in first.versions.items())
    figure.suptitle(f"{first.layer}, {first.formats or first.dtype}, on {first.device}")
    figure.supxlabel(textwrap.fill(versions, 100), fontsize="small", color="dimgray")
    figure.savefig(path, dpi=120)


def _draw(panel: Any, results: Sequence[Result], scope: str, mode: str) -> None:
    for side, colour in _COLOURS.items():
        points = [
            (result.tokens, *(1e6 * it for it in (found.median, found.low, found.high)))
            for result in results
            for row in result.rows
            if (row.side, row.scope) == (side, scope) and (found := row.times.get(mode))
        ]
        if points:
            tokens, medians, lows, highs = zip(*points, strict=True)
            label = next(row.label for it in results for row in it.rows if row.side == side and row.times)
            panel.plot(tokens, medians, "o-", markersize=4, color=colour, label=label, linewidth=1.3 + (side == MOEC))
            panel.fill_between(tokens, lows, highs, color=colour, alpha=0.15, linewidth=0)
    counts = [result.tokens for result in results]
    for label, style, intermediates in (("floor (predicted)", "_--", False), ("floor with intermediates", "_:", True)):
        floors = [1e6 * result.work[scope].floor(result.rates, intermediates) for result in results if result.rates]
        panel.plot(counts, floors, style, color="gray", label=label)
    panel.set(xscale="log", yscale="log", xlabel="tokens")
    panel.set_xticks(counts, [f"{count:,}" for count in counts])
    panel.set_xticks([], minor=True)
    panel.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
    panel.yaxis.set_major_formatter("{x:,.10g}")
    panel.grid(alpha=0.25)
