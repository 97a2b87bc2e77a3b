"""`moec tune`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moec.cli import common, serving
from moec.cli.options import Options, TokenCounts, with_options
from moec.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from moec.scheduling.store import Record
    from moec.tuning.tune import Tuned


@with_options
def tune(
    options: Options,
    tokens: TokenCounts = None,
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="Stop after this long.")] = 120.0,
    routing: Annotated[
        str, typer.Option(metavar="KIND", help="uniform, skewed, or a .npy file of recorded ids, [n, k].")
    ] = "uniform",
    fresh: Annotated[bool, typer.Option("--fresh", help="Search from the start, instead of resuming.")] = False,
    simulate: Annotated[
        bool, typer.Option("--simulate", help="Rehearse a GPU's search on the CPU. No real call uses the result.")
    ] = False,
    shard: serving.Shard = 1,
    vllm: serving.Vllm = False,
) -> None:
    """Find and store this machine's best schedules."""
    source, model = options.load()
    source, _ = serving.rank_layer(source, shard, vllm)

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    import moec
    from moec.runtime.devices import default_device, resolve_target

    op, start = moec.compile(source, options.target, options.backend, simulate), time.monotonic()
    columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("building the first candidates", total=budget)

        def show(size: int, record: Record) -> None:
            news = f"{size} tokens: {sum(record.tried.values())} tilings tried"
            news += "" if simulate else f", best {record.seconds * 1e6:.1f} µs"
            bar.update(task, description=news, completed=time.monotonic() - start)
            if not console.is_terminal:
                console.print(news, highlight=False)

        search: dict[str, Any] = {"budget": budget, "routing": _routing(routing), "fresh": fresh, "progress": show}
        results = moec.tune(op, tokens or None, dtype=model.to_torch(), backward=options.backward, **search)
    rows = [_row(result, simulate) for result in results]
    formats = op.definition.formats(
        resolve_target(options.target, default_device(None, options.target, simulate), simulate)
    )
    if options.as_json:
        common.print_json({"file": str(results[0].file), "simulated": simulate, "formats": formats, "buckets": rows})
        return
    print(f"{options.spec}: {common.precision(model, formats)}\n")
    common.print_table(
        ("tokens", "family", "µs (measured)", "timed", "dropped"),
        (
            (row["tokens"], row["family"], row["us"] and f"{row['us']:.1f}", row["timed"], sum(row["dropped"].values()))
            for row in rows
        ),
    )
    if any(result.record for result in results):
        print(f"Stored in {results[0].file}")
    if not all(result.record for result in results):
        print("The budget ended before every bucket was searched. Run the command again to go on.")


def _row(result: Tuned, simulated: bool) -> dict[str, Any]:
    record = result.record
    return {
        "tokens": result.tokens,
        "family": record and record.schedule.family,
        "us": None if simulated or not record else record.seconds * 1e6,  # a simulation has no speed
        "timed": result.timed,
        "dropped": result.dropped,
        "schedule": record and record.schedule.to_dict(),
    }


def _routing(name: str) -> str | Tensor:
    if not name.lower().endswith(".npy"):
        return name.lower()

    import numpy
    import torch

    try:
        return torch.from_numpy(numpy.load(Path(name).expanduser(), allow_pickle=False))
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise InputError(f"{name}: cannot read recorded ids: {error}") from None
