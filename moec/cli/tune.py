"""`moec tune`."""

from __future__ import annotations

import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moec.cli import common, serving
from moec.cli.options import Options, TokenCounts, with_options
from moec.cli.progress import progress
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
    with progress() as say:
        source, model = options.load()
        source, _ = serving.rank_layer(source, shard, vllm)

        import moec
        from moec.runtime.devices import default_device, resolve_target

        def show(size: int, record: Record) -> None:
            best = "" if simulate else f", best {record.seconds * 1e6:,.1f} µs"
            say(f"{common.counted(size, 'token')}: {sum(record.tried.values())} tilings tried{best}")

        op = moec.compile(source, options.target, options.backend, simulate)
        search: dict[str, Any] = {"budget": budget, "routing": _routing(routing), "fresh": fresh, "progress": show}
        say(f"building the first candidates; the search then takes up to {budget:g} s")
        results = moec.tune(op, tokens or None, dtype=model.to_torch(), backward=options.backward, **search)
    rows = [_row(result, simulate) for result in results]
    formats = op.definition.formats(
        resolve_target(options.target, default_device(None, options.target, simulate), simulate)
    )
    if options.as_json:
        common.print_json({"file": str(results[0].file), "simulated": simulate, "formats": formats, "buckets": rows})
        return
    print(f"{options.spec}: {common.precision(model, formats)}\n")
    headers = "tokens", "family", "timed", "dropped", "before, µs", "after, µs", "speed-up"
    common.print_table(headers, map(_cells, rows))
    if gains := [row["before_us"] / row["after_us"] for row in rows if row["after_us"]]:
        print(f"\nMeasured: {statistics.geometric_mean(gains):.2f}× as fast as before, in the geometric mean.")
    if any(result.record for result in results):
        print(f"Stored in {results[0].file}")
    if not all(result.record for result in results):
        print("The budget ended before every bucket was searched. Run the command again to go on.")


def _cells(row: dict[str, Any]) -> list[object]:
    before, after = row["before_us"], row["after_us"]
    times = [f"{before:,.1f}", f"{after:,.1f}", f"{before / after:.2f}×"] if after else [None] * 3
    return [row["tokens"], row["family"], row["timed"], sum(row["dropped"].values()), *times]


def _row(result: Tuned, simulated: bool) -> dict[str, Any]:
    record = result.record
    before, after = (1e6 * it for it in result.gain) if record and result.gain and not simulated else (None, None)
    return {
        "tokens": result.tokens,
        "family": record and record.schedule.family,
        "us": None if simulated or not record else record.seconds * 1e6,  # a simulation has no speed
        "before_us": before,
        "after_us": after,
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
