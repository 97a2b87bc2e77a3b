"""`moec bench` under torchrun: one layer, with its experts divided among all of the processes."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict

import torch
import torch.distributed as dist
import typer

from moec.benchmark.measure import device_name
from moec.benchmark.parallel import Measurement, ParallelBenchmark, placement_for
from moec.cli import common
from moec.errors import InputError
from moec.ir.dtype import DType
from moec.ir.target import Target
from moec.nn.moe import MoE
from moec.parallel.layer import fixed_exchange
from moec.runtime.definition import Definition
from moec.spec import LayerSpec

_MOST_FIXED = 256  # tokens on a rank; the fixed exchange is for decoding
_PARTS = ("whole", "compute", "exchange")


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """The process group that torchrun describes, on this process's own GPU if it uses one."""
    if device.type == "cpu":
        dist.init_process_group("gloo")
    elif (processes := int(os.environ["LOCAL_WORLD_SIZE"])) > (gpus := torch.cuda.device_count()):
        raise InputError(f"torchrun started {processes} processes on a machine with {gpus} GPUs")
    else:
        torch.cuda.set_device(own := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
        dist.init_process_group("nccl", device_id=own)
    yield
    dist.destroy_process_group()  # not after an error, when it could wait for a rank that never comes


def bench(
    name: str,
    spec: LayerSpec,
    dtype: DType,
    where: tuple[Target, str, bool],
    counts: Sequence[int],
    routings: Sequence[str],
    spare: int | None,
    backward: bool,
    as_json: bool,
) -> None:
    """In a process group. `where` is the target, the back end and whether to simulate. The first rank prints."""
    (target, backend, simulate), ranks = where, dist.get_world_size()
    device = torch.device("cpu" if simulate else target.device)
    if spare is not None and backward:
        raise InputError("a layer with a placement only serves, so --spare takes no --backward")
    if obstacle := _obstacle(spec, dtype, max(counts), spare or 0, device, simulate):
        if not simulate:
            raise InputError(f"{name} on {ranks} ranks at {max(counts)} tokens {obstacle}")
        spec, name = common.shrink(spec, obstacle)[0], f"{name}, shrunk"

    def measured(routing: str) -> list[Measurement]:
        placement = None if spare is None else placement_for(spec, routing, ranks, spare)
        options = {"packed": bool(spec.scales), "expert_parallel": dist.group.WORLD, "placement": placement}
        layer = MoE(spec, device, dtype.to_torch(), target.name, backend, simulate, **options)  # type: ignore[arg-type]
        benchmark, found = ParallelBenchmark(layer, dtype.to_torch(), backward), []
        for count in counts:
            for fixed in (False, True)[: 1 + (count <= _MOST_FIXED and not backward)]:
                with fixed_exchange(layer, count) if fixed else nullcontext():
                    found.append(benchmark.measure(count, routing))
        return found

    results = [result for routing in routings for result in measured(routing)]
    facts = {"layer": name, "dtype": dtype.name, "ranks": ranks, "backend": dist.get_backend(), "spare": spare}
    facts |= {"device": f"simulated {target.name}" if simulate else device_name(device), "backward": backward}
    if not dist.get_rank():
        common.print_json(facts | {"results": list(map(asdict, results))}) if as_json else _print(facts, results)
    if not all(result.passed for result in results):
        if not dist.get_rank():
            typer.echo("moec: the layer's output is outside the numerical contract, so it was not timed", err=True)
        raise typer.Exit(1)


def _obstacle(spec: LayerSpec, dtype: DType, tokens: int, spare: int, device: torch.device, simulate: bool) -> str:
    """Of any rank, so that all of them decide alike. Processes on one CPU share its memory."""
    ranks = dist.get_world_size()
    sharing = int(os.environ.get("LOCAL_WORLD_SIZE", ranks)) if device.type == "cpu" else 1
    held = min(-(-(spec.experts + spare) // ranks) * sharing, spec.experts)
    own = Definition(spec.replace(experts=max(held, spec.top_k), groups=None))
    found: list[str | None] = [None] * ranks
    dist.all_gather_object(found, common.obstacle(own, dtype, tokens * sharing, device.type, simulate))
    return next(filter(None, found), "")


def _print(facts: dict[str, object], results: Sequence[Measurement]) -> None:
    passes = "Forward and backward" if facts["backward"] else "Inference"
    print("{layer}, {dtype}. {passes} on {ranks} × {device}, by {backend}.\n".format(passes=passes, **facts))
    rows = []
    for one in results:
        times = [f"{one.seconds[part] * 1e6:,.0f}" if one.seconds else None for part in _PARTS]
        sizes = f"{one.sent_bytes / 1e3:,.1f}", one.traffic, one.imbalance
        rows.append([one.routing, one.tokens, one.exchange, *times, *sizes, f"{one.error:.1e}"])
    headers = ["routing", "tokens", "kind", *(f"{part}, µs" for part in _PARTS)]
    common.print_table([*headers, "sent, KB", "÷ needed", "busiest ÷ mean", "error"], rows)
    print("\nTokens and bytes are a rank's. Compute and exchange are timed alone, and may overlap in a whole call.")
