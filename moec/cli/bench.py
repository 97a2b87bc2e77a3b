"""`moec bench`: the layer's time beside its peers' and the hardware's floor, on this machine."""

from __future__ import annotations

import itertools
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moec.cli import common
from moec.cli.options import Options, TokenCounts, with_options
from moec.cli.progress import Say, progress
from moec.errors import InputError

if TYPE_CHECKING:
    from moec.benchmark.report import Table
    from moec.benchmark.result import Result
    from moec.ir.graph import Graph
    from moec.ir.target import Target
    from moec.spec import LayerSpec

_TOKENS = {"cuda": [1, 4, 16, 64, 256, 1024, 4096], "cpu": [1, 4, 16, 64], "simulated": [1, 16]}

Peers = Annotated[
    list[str] | None,
    typer.Option(
        "--peers",
        metavar="NAMES",
        help="With commas between: transformers, vllm, vllm-experts, liger, triton_kernels and monomoe, which are the "
        "default; transformers-compiled and sonicmoe, which are slow to start; all; or none. Plain torch always runs.",
    ),
]
Routings = Annotated[
    list[str] | None,
    typer.Option("--routing", metavar="NAME", help="uniform, the default, or skewed; may be repeated."),
]
Thorough = Annotated[
    bool, typer.Option("--thorough", help="Let peers run their whole autotuning, which takes minutes.")
]
Plot = Annotated[
    Path | None, typer.Option("--plot", metavar="FILE", help="Draw time against token count: .png, .svg or .pdf.")
]
Spare = Annotated[
    int | None,
    typer.Option("--spare", metavar="N", min=0, help="Under torchrun: plan a placement, with N slots for replicas."),
]


@with_options
def bench(
    options: Options,
    tokens: TokenCounts = None,
    peers: Peers = None,
    routing: Routings = None,
    thorough: Thorough = False,
    plot: Plot = None,
    spare: Spare = None,
) -> None:
    """Time the layer beside its peers and the hardware's floor.

    Every side gets the same inputs, and is checked before it is timed. A GPU target with no GPU is simulated, which
    checks outputs and gives no time. With --backward, training's forward and backward passes are timed apart.
    Under torchrun, the processes share the experts, and the time is split into exchange and compute.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ:
        if peers or thorough or plot:
            raise InputError("under torchrun there are no peers and no plot")
        return _on_ranks(options, tokens, routing, spare)
    if spare is not None:
        raise InputError("--spare places experts on several processes; start them with torchrun")
    with progress() as say:
        results = _measure(options, tokens, peers, routing, thorough, plot, say)

    from moec.benchmark.result import MOEC

    if options.as_json:
        common.print_json({"results": [result.to_dict() for result in results]})
    else:
        _show(results)
    if broken := [row for result in results for row in result.rows if row.side == MOEC and row.status != "ok"]:
        typer.echo(f"moec: its own layer was not timed: {broken[0].notes[-1]}", err=True)
        raise typer.Exit(1)
    if plot:
        from moec.benchmark.plot import plot as draw

        draw(results, plot)


def _workloads(
    options: Options, layer: LayerSpec | Graph, tokens: list[int] | None, routing: list[str] | None
) -> tuple[Target, bool, list[int], list[str]]:
    """The target, whether it is simulated, the token counts and the routings."""
    from moec.runtime.definition import Definition
    from moec.tuning.workload import check_routing

    target, simulate = common.where(options.target, options.backend)
    routings = list(dict.fromkeys(name.lower() for name in routing or ["uniform"]))
    for name in routings:
        check_routing(name, Definition(layer).routing)
    return target, simulate, sorted(set(tokens or _TOKENS["simulated" if simulate else target.device])), routings


def _on_ranks(options: Options, tokens: list[int] | None, routing: list[str] | None, spare: int | None) -> None:
    import torch

    from moec.cli import parallel
    from moec.spec import LayerSpec

    given, model = options.load()
    if not isinstance(given, LayerSpec):
        raise InputError(f"{options.spec}: torchrun needs a spec, and this is a graph")
    target, simulate, counts, routings = _workloads(options, given, tokens, routing)
    with parallel.joined(torch.device("cpu" if simulate else target.device)):
        where = target, options.backend, simulate
        parallel.bench(options.spec, given, model, where, counts, routings, spare, options.backward, options.as_json)


def _measure(
    options: Options,
    tokens: list[int] | None,
    peers: list[str] | None,
    routing: list[str] | None,
    thorough: bool,
    plot: Path | None,
    say: Say,
) -> list[Result]:
    (given, model), title = options.load(), options.spec

    import torch

    from moec.benchmark.graph import GraphBenchmark
    from moec.benchmark.measure import Benchmark
    from moec.benchmark.peers import select
    from moec.runtime.compiled import compile
    from moec.runtime.definition import Definition
    from moec.spec import LayerSpec

    target, simulate, counts, routings = _workloads(options, given, tokens, routing)
    is_spec = isinstance(given, LayerSpec)
    rivals = select(peers or ["default" if is_spec else "none"])
    if not is_spec and (rivals or routings != ["uniform"]):
        raise InputError(f"{title}: peers and skewed routing need a spec, and this is a graph")
    if plot:
        _check_plot(plot, simulate)
    device = torch.device("cpu" if simulate else target.device)
    if obstacle := common.obstacle(Definition(given), model, max(counts), device.type, simulate):
        if not simulate:
            raise InputError(f"{title} at {max(counts)} tokens {obstacle}")
        given, title = common.shrink(given, obstacle)[0], f"{title}, shrunk"

    op = compile(given, target.name, options.backend, simulate)
    kind = Benchmark if is_spec else GraphBenchmark
    benchmark = kind(
        title, op, rivals, model.to_torch(), device, thorough=thorough, train=options.backward, with_baseline=True
    )
    workloads, results = list(itertools.product(routings, counts, benchmark.phases)), []
    for number, (name, count, phase) in enumerate(workloads, 1):
        place = f"[{number}/{len(workloads)}] {common.counted(count, 'token')}, {name}, {phase}: "
        results.append(benchmark.measure(count, name, phase, partial(_say_at, say, place)))
    for result in results if device.type == "cuda" else ():
        say(f"profiling {common.counted(result.tokens, 'token')}")
        benchmark.profile(result)
    return results


def _say_at(say: Say, place: str, step: str) -> None:
    say(place + step)


def _show(results: list[Result]) -> None:
    from moec.benchmark import report

    first = results[0]
    precision = f"{first.dtype} with {first.formats}" if first.formats else first.dtype
    common.print_wrapped(f"{first.layer}, {precision}. {report.provenance(first)}")
    for result in results:
        print()
        for part in report.heading(result).replace("; floor", "\nFloor:").splitlines():
            common.print_wrapped(part)
        _print(report.sides(result))
        _print(report.kernels(result))
    print()
    for line in report.remarks(results):
        common.print_wrapped(line)


def _check_plot(path: Path, simulate: bool) -> None:
    """Before the minutes of measuring."""
    if simulate:
        raise InputError("a simulation has no times to plot")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"{path}: a plot is a .png, .svg or .pdf file")
    if not path.parent.is_dir():
        raise InputError(f"{path}: there is no folder {path.parent}")


def _print(table: Table) -> None:
    if table.rows:
        print()
        common.print_table(table.headers, table.rows)
