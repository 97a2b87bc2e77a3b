"""`moec.tune`."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from moec.errors import InputError, TargetError
from moec.ir.dtype import DType
from moec.ir.graph import Graph
from moec.ir.target import data_folder
from moec.runtime import call
from moec.runtime.compiled import CompiledLayer, compile
from moec.runtime.devices import default_device, resolve_target
from moec.runtime.entry import full_backward
from moec.runtime.traced import TracedLayer
from moec.scheduling import store
from moec.scheduling.buckets import bucket
from moec.spec import LayerSpec
from moec.tuning.candidates import Builders
from moec.tuning.measure import Setting
from moec.tuning.search import Search
from moec.tuning.worker import JobError, Worker
from moec.tuning.workload import check_routing

USUAL_TOKENS = {"cuda": 32768, "cpu": 512}  # with no token counts given, every bucket up to this is tuned
_SEARCHING = 0.93  # of the budget; the rest is for finishing the last batch


@dataclass(frozen=True)
class Tuned:
    """One bucket's outcome. `record` is None if the budget ended before two schedules were compared."""

    tokens: int
    record: store.Record | None
    file: Path
    timed: int
    dropped: dict[str, int]  # how many candidates were dropped, by reason
    gain: tuple[float, float] | None = None  # seconds a call, before the search and after it, timed in turn


def tune(
    layer: LayerSpec | Graph | str | Path | CompiledLayer | TracedLayer | torch.nn.Module,
    tokens: int | Iterable[int] | None = None,
    *,
    budget: float = 120.0,
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str | None = None,
    routing: str | Tensor = "uniform",
    backward: bool = False,
    fresh: bool = False,
    progress: Callable[[int, store.Record], None] | None = None,
) -> list[Tuned]:
    """Find this machine's best schedules within `budget` seconds, and store them for every later call.

    The budget, and each bucket's share of it, counts from the first candidate's run: start-up comes on top.
    `routing` is "uniform", "skewed", or recorded ids of shape [n, k]. `backward` tunes the backward kernels instead.
    A search resumes where the last one with the same routing stopped, unless `fresh`. `progress` is given a bucket
    and its record each time that one is stored.
    """
    end = time.monotonic() + budget * _SEARCHING
    op = compile(layer) if isinstance(layer, LayerSpec | Graph | str | Path) else layer
    if not hasattr(op, "definition"):
        raise InputError(f"tune takes a spec, a graph or what moec.compile gives, not {type(layer).__name__}")
    definition = replace(cast(CompiledLayer, op).definition, schedule=None)
    model = DType.from_torch(dtype)
    if model is None or not model.computes:
        raise InputError(f"moec computes in bfloat16, float16 or float32, not {dtype}")
    if not 0 < budget <= 86400:
        raise InputError(f"the budget is {budget} seconds, and must be above 0 and at most a day")
    device = default_device(device, definition.target, definition.simulate)
    target = resolve_target(definition.target, device, definition.simulate)
    if definition.simulate:
        target = replace(target, model=f"simulated {target.name}")  # so that no real call takes these for measured
    entry = full_backward(definition.graph(), model) if backward else "forward"
    check_routing(routing, definition.routing)
    work, key, folder = (
        definition.work(model, target, entry),
        definition.record_key(model, target, entry),
        store.user_folder(),
    )
    own, shipped = store.read(folder, key), store.read(data_folder("schedules"), key)
    recorded = routing if isinstance(routing, str) else tuple(map(tuple, routing.flatten(0, -2).tolist()))
    label = (
        routing if isinstance(routing, str) else f"recorded {hashlib.sha256(repr(recorded).encode()).hexdigest()[:8]}"
    )
    setting = Setting(definition.encode(), entry, model, target, str(device), torch.get_num_threads(), 1, recorded)

    def saver(size: int) -> Callable[[store.Record], None]:
        def save(record: store.Record) -> None:
            store.write(folder, key, size, record)
            call.forget()
            if progress:
                progress(size, record)

        return save

    with closing(Builders(setting.definition, entry, model, target)) as builders, closing(Worker()) as runner:
        sizes = buckets(tokens, device)
        searches = [Search(replace(setting, tokens=n), work, builders, runner, label, saver(n)) for n in sizes]
        started = 0
        for position, search in enumerate(searches):
            if position and time.monotonic() >= end:
                break
            while started < min(len(searches), position + 1 + search.overlaps):
                mine = own.get(sizes[started])
                resumed = bool(mine and mine.routing == label and not fresh)
                searches[started].start(mine or shipped.get(sizes[started]), resumed)
                started += 1
            try:
                search.run((end - time.monotonic()) / (len(searches) - position))
            except JobError as error:
                raise TargetError(f"cannot set up {sizes[position]} tokens for timing: {error}") from None
            if search.tally.dropped and not search.tally.timed:
                raise TargetError(
                    f"no schedule for {sizes[position]} tokens passed: {next(iter(search.tally.dropped))}"
                )
            if position == 0:  # starting the workers and making the weights is no bucket's time
                end = search.began + budget * _SEARCHING
    return [
        Tuned(size, search.record, key.file(folder), search.tally.timed, dict(search.tally.dropped), search.gain)
        for size, search in zip(sizes, searches, strict=True)
    ]


def buckets(tokens: int | Iterable[int] | None, device: torch.device) -> list[int]:
    if tokens is None:
        return [1 << n for n in range(USUAL_TOKENS[device.type].bit_length())]
    counts = [tokens] if isinstance(tokens, int) else list(tokens)
    if not counts or not all(isinstance(count, int) and count >= 1 for count in counts):
        raise InputError(f"token counts must be whole numbers of at least 1, not {counts}")
    return list(dict.fromkeys(map(bucket, counts)))
