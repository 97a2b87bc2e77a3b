"""Results as tables of text. How a table is drawn is up to the caller."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from moec.benchmark.peers.base import NEEDS_GPU
from moec.benchmark.result import INFERENCE, MODES, Result, Row, Timing

_LONGEST_KERNEL_NAME = 70


@dataclass(frozen=True)
class Table:
    headers: list[str]
    rows: list[list[str]]

    def without_blanks(self) -> Table:
        """Without the columns in which no row has a value."""
        kept = [at for at in range(len(self.headers)) if any(row[at] for row in self.rows)]
        return Table([self.headers[at] for at in kept], [[row[at] for at in kept] for row in self.rows])

    def markdown(self) -> str:
        lines = [self.headers, ["---"] * len(self.headers), *self.rows]
        return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)

    def text(self) -> str:
        lines = [self.headers, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def micros(seconds: float) -> str:
    return f"{seconds * 1e6:,.{int(seconds < 1e-3)}f}"


def timing(found: Timing | None) -> str:
    return f"{micros(found.median)} ±{found.spread / 2:.1%}" if found else ""


def times(ratio: float | None) -> str:
    return f"{ratio:.2f}×" if ratio else ""


def megabytes(count: int | None) -> str:
    return "" if count is None else f"{count / 1e6:,.1f}"


def provenance(result: Result) -> str:
    """Where and how the figures came about."""
    where = f"{result.device} ({', '.join(f'{name} {it}' for name, it in result.versions.items())}), {result.date}"
    if not result.rates:
        return f"Checked on a {where}. A simulation has no speed. Work is counted."
    launch = f", an empty launch in a graph {micros(result.rates.launch)} µs" if result.rates.launch else ""
    moving = "copy" if result.rates.launch else "read"
    return (
        f"Measured on {where}: {moving} {result.rates.bandwidth / 1e9:,.0f} GB/s, dense product "
        f"{result.rates.flops / 1e12:.3g} TFLOP/s{launch}. Times are measured medians, ± half the interquartile range. "
        "Launches, bytes and FLOPs are counted. Floors are predicted from those counts and the measured rates."
    )


def heading(result: Result) -> str:
    work = result.work["layer"]
    text = (
        f"{result.tokens:,} token{'s' * (result.tokens > 1)}, {result.routing} routing ({result.schedule}): "
        f"{work.experts_hit:.3g} experts hit, {work.bytes / 1e6:,.1f} MB, {work.flops / 1e9:,.3f} GFLOP"
    )
    if result.formats:
        text += f" with {result.formats}"
    if result.phase != INFERENCE:
        text = f"Training {result.phase}, {text}"
    if result.rates:
        floors = [micros(work.floor(result.rates, intermediates)) for intermediates in (False, True)]
        text += f"; floor {floors[0]} µs, or {floors[1]} with intermediates"
    return text


def sides(result: Result) -> Table:
    """The sides that ran. Rates and the floor refer to the graph's time where there is one."""
    by_mode = [header for mode in MODES for header in (f"{mode} µs", "÷ moec")]
    headers = ["side", "scope", "error", *by_mode, "÷ floor", "TFLOP/s", "GB/s", "peak MB", "saved MB", "launches"]
    return Table(headers, [_side(result, row) for row in result.rows if row.error is not None]).without_blanks()


def _side(result: Result, row: Row) -> list[str]:
    cells = [row.label, row.scope, f"{row.error:.1e}" if row.status == "ok" else row.status]
    for mode in MODES:
        cells += [timing(row.times.get(mode)), times(result.ratio(row, mode))]
    if row.mode and result.rates:
        seconds, work = row.times[row.mode].median, result.work[row.scope]
        over = times(seconds / work.floor(result.rates))
        rate = f"{work.bytes / seconds / 1e9:,.0f}"
        cells += [over, f"{work.flops / seconds / 1e12:.3g}", "" if row.dequantized else rate]
    else:
        cells += [""] * 3
    return [*cells, megabytes(row.peak_bytes), megabytes(row.saved_bytes), str(row.launches or "")]


def kernels(result: Result, most: int = 8) -> Table:
    """Each side's longest kernels, in launch order."""
    lines = []
    for row in result.rows:
        longest = sorted(row.kernels, key=lambda kernel: -kernel.seconds)
        shown = [(it.name, it.launches, it.seconds) for it in row.kernels if it in longest[:most]]
        if rest := longest[most:]:
            shown.append((f"{len(rest)} more", sum(it.launches for it in rest), sum(it.seconds for it in rest)))
        for name, launches, seconds in shown:
            short = name.removeprefix("void ")[:_LONGEST_KERNEL_NAME]
            lines.append([row.side, row.scope, short, f"{launches:g}", micros(seconds)])
    return Table(["side", "scope", "kernel", "launches", "µs, eager"], lines)


def remarks(results: Sequence[Result]) -> list[str]:
    """What `notes` holds, for one layer: sides with the same note share a line, and so do all absent peers."""
    absent: dict[str, dict[str, None]] = {}
    said: dict[str, dict[str, None]] = {}
    for row in (row for result in results for row in result.rows):
        if row.status == "missing" or row.notes == [NEEDS_GPU]:
            absent.setdefault("not installed" if row.status == "missing" else "no GPU", {})[row.side] = None
            continue
        for note in row.notes:
            said.setdefault(note if row.status == "ok" else f"{row.status}: {note}", {})[row.side] = None
    lines = [f"{', '.join(names)}: {note}" for note, names in said.items()]
    if absent:
        lines.append("Not run: " + "; ".join(f"{', '.join(names)} ({why})" for why, names in absent.items()))
    return lines


def notes(results: Sequence[Result]) -> Table:
    """Each side that did not run, and whatever must be disclosed about one that did."""
    layers: dict[tuple[str, str, str], dict[str, None]] = {}
    for result in results:
        for row in result.rows:
            for note in row.notes:
                layers.setdefault((row.side, row.status, note), {})[result.layer] = None
    several = len({result.layer for result in results}) > 1
    lines = [[*key, textwrap.shorten(", ".join(found), 120) * several] for key, found in sorted(layers.items())]
    return Table(["side", "status", "note", "layers"], lines).without_blanks()
