"""`moec bench`: the layer's time beside its peers' and the hardware's floor, on this machine."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moec.cli import common
from moec.cli.options import Options, TokenCounts, with_options
from moec.errors import InputError

if TYPE_CHECKING:
    from moec.benchmark.report import Table

_TOKENS = {"cuda": [1, 4, 16, 64, 256, 1024, 4096], "cpu": [1, 4, 16, 64], "simulated": [1, 16]}

Peers = Annotated[
    list[str] | None,
    typer.Option(
        "--peers",
        metavar="NAMES",
        help="With commas between: transformers, vllm, vllm-experts, liger, triton_kernels and monomoe, which are the "
        "default; transformers-compiled and sonicmoe, which are slow to start; all; or none.",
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
    (given, model), title = options.load(), options.spec
    chosen, simulate = common.where(options.target, options.backend)

    import torch

    from moec.benchmark import report
    from moec.benchmark.graph import GraphBenchmark
    from moec.benchmark.measure import Benchmark
    from moec.benchmark.peers import select
    from moec.benchmark.result import MOEC
    from moec.runtime.compiled import compile
    from moec.runtime.definition import Definition
    from moec.spec import LayerSpec
    from moec.tuning.workload import check_routing

    is_spec, distributed = isinstance(given, LayerSpec), "TORCHELASTIC_RUN_ID" in os.environ
    if not is_spec and (distributed or select(peers or ["none"]) or routing not in (None, [], ["uniform"])):
        raise InputError(f"{title}: peers, skewed routing and torchrun need a spec, and this is a graph")
    rivals, routings = select(peers or []) if is_spec else [], list(dict.fromkeys(routing or ["uniform"]))
    for name in routings:
        check_routing(name, Definition(given).routing)
    if plot:
        _check_plot(plot, simulate)
    device = torch.device("cpu" if simulate else chosen.device)
    counts = sorted(set(tokens or _TOKENS["simulated" if simulate else device.type]))
    if distributed and isinstance(given, LayerSpec):
        from moec.cli import parallel

        if peers or thorough or plot:
            raise InputError("under torchrun there are no peers and no plot")
        with parallel.joined(device):
            where = chosen, options.backend, simulate
            return parallel.bench(
                title, given, model, where, counts, routings, spare, options.backward, options.as_json
            )
    if spare is not None:
        raise InputError("--spare places experts on several processes; start them with torchrun")
    if obstacle := common.obstacle(Definition(given), model, max(counts), device.type, simulate):
        if not simulate:
            raise InputError(f"{title} at {max(counts)} tokens {obstacle}")
        given, title = common.shrink(given, obstacle)[0], f"{title}, shrunk"

    op = compile(given, chosen.name, options.backend, simulate)
    kind = Benchmark if is_spec else GraphBenchmark
    benchmark = kind(title, op, rivals, model.to_torch(), device, thorough=thorough, train=options.backward)
    results = [
        benchmark.measure(count, name, phase) for name in routings for count in counts for phase in benchmark.phases
    ]
    for result in results:
        benchmark.profile(result)

    if options.as_json:
        common.print_json({"results": [result.to_dict() for result in results]})
    else:
        print(f"{title}, {common.precision(model, results[0].formats)}. {report.provenance(results[0])}")
        for result in results:
            print(f"\n{report.heading(result)}")
            _print(report.sides(result))
            _print(report.kernels(result))
        _print(report.notes(results))
    if broken := [row for result in results for row in result.rows if row.side == MOEC and row.status != "ok"]:
        typer.echo(f"moec: its own layer was not timed: {broken[0].notes[-1]}", err=True)
        raise typer.Exit(1)
    if plot:
        from moec.benchmark.plot import plot as draw

        draw(results, plot)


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
