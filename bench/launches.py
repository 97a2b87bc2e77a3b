"""Checks and times many schedules of many layers on a GPU, whole and launch by launch.

Building takes far longer than timing, so every processor builds while one process holds the device.
"""

from __future__ import annotations

import gc
import math
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from moec.backends.cuda.program import GpuProgram
from moec.ir.dtype import BF16
from moec.ir.graph import Graph
from moec.ir.schedule import Schedule
from moec.ir.target import Target
from moec.runtime.definition import Definition
from moec.runtime.layout import has_tokens, keywords, usual_layouts
from moec.scheduling.buckets import bucket
from moec.spec import LayerSpec
from moec.tuning.worker import JobError, Worker

if TYPE_CHECKING:
    from torch import Tensor

DEVICE, ROUNDS, TIMEOUT = "cuda:0", 5, 90.0
_MOST_CALLS = 32
_CHECKED = 12  # tokens that are held against float64; the others have only to be finite


@dataclass(frozen=True)
class Load:
    """One layer at one token count. With `from_logits` it has no router product, and its routing is even."""

    spec: LayerSpec
    tokens: int
    from_logits: bool

    def graph(self) -> Graph:
        return Definition(self.spec).graph("forward", ["router_logits"] * self.from_logits + [*self.spec.scales])


@dataclass(frozen=True)
class Trial:
    """`schedule` runs in a builder. None stands for the schedule that a call gets."""

    load: Load
    schedule: Callable[[Load, Target], Schedule] | None = None


@dataclass(frozen=True)
class Built:
    program: GpuProgram
    keywords: tuple[str, ...]
    schedule: Schedule
    problems: list[list[str]]  # the keys of each launch


def build(trial: Trial, target: Target) -> Built:
    load = trial.load
    definition = Definition(load.spec, schedule=trial.schedule and trial.schedule(load, target))
    plan = definition.plan("forward", usual_layouts(load.graph(), BF16), target, bucket(load.tokens))
    problems = [[problem.key for problem in launch] for launch in plan.problems]
    return Built(plan.executable.built(), plan.keywords, plan.schedule, problems)


@lru_cache(1)
def _weights(spec: LayerSpec, device: str) -> dict[str, Tensor]:
    import torch

    from moec.runtime.check import random_inputs

    return random_inputs(Definition(spec).graph(), 1, torch.bfloat16, device)


class _Bench:
    """Calls that take turns, so that between them they touch four times the cache."""

    def __init__(self, load: Load, target: Target, device: str) -> None:
        import torch

        from moec.runtime.check import random_inputs
        from moec.tuning.timing import Timer

        self.load, self.device, self.timer = load, torch.device(device), Timer(device)
        spec, graph, weights = load.spec, load.graph(), _weights(load.spec, device)
        slots, expert = load.tokens * spec.top_k, 3 * weights["down"][0].nbytes
        touched = min(slots, spec.experts) * expert
        count = 1 if touched > 8 * target.cache_bytes else math.ceil(8 * target.cache_bytes / touched)
        order = torch.randperm(spec.experts, generator=torch.Generator().manual_seed(0)).to(device)
        self.calls = []
        for number in range(min(count, _MOST_CALLS)):
            call = weights | random_inputs(graph, load.tokens, torch.bfloat16, device, number + 1, ["x"])
            if load.from_logits:
                ids = order[(number * slots + torch.arange(slots, device=device)) % spec.experts].view(load.tokens, -1)
                noise = torch.rand(load.tokens, spec.experts, device=device)
                logits = noise.scatter_add(1, ids, torch.full_like(noise, 2))
                call["router_logits"] = logits.to(usual_layouts(graph, BF16)["router_logits"].dtype.to_torch())
            self.calls.append({name: call[name] for name in keywords(graph)})
        self.launch_times: dict[tuple[bytes, int], float] = {}

    def expected(self) -> tuple[Tensor, Tensor]:
        """Some of the first call's tokens, which no near tie could route another way, and their float64 results."""
        import torch

        from moec.ir.interpret import interpret
        from moec.runtime.check import graph_inputs

        graph = self.load.graph()
        wanted = Graph({"y": next(iter(graph.results.values())), "keys": graph.choice.operands[0]})
        some = torch.linspace(0, self.load.tokens - 1, _CHECKED, device=self.device).long().unique()
        call = {name: one[some] if has_tokens(graph, name) else one for name, one in self.calls[0].items()}
        values = interpret(wanted, graph_inputs(graph, call))
        best = values["keys"].topk(min(self.load.spec.top_k + 1, self.load.spec.experts)).values
        clear = best[:, -2] - best[:, -1] > 1e-4 * best[:, 0].abs()
        return some[clear], values["y"][clear]

    def seconds(self, program: GpuProgram, slots: Sequence[Sequence[Tensor]], part: slice = slice(None)) -> float:
        run = program.runner(self.load.tokens, self.device, self.device.type == "cpu", part)[0]
        sampler = self.timer.prepare(run, slots)
        first = sampler()
        return statistics.median([first, *(sampler() for _ in range(ROUNDS - 1 if first < 2e-3 else 2))])

    def measure(self, built: Built, expected: tuple[Tensor, Tensor], each: bool) -> dict[str, Any]:
        import torch

        from moec.runtime.check import distance, tolerances

        program, tokens = built.program, self.load.tokens
        launches, scratch = program.launches(tokens)
        slots = [
            [
                *(call[name] for name in built.keywords),
                torch.full_like(call["x"], torch.nan),
                torch.full((scratch,), 0xFF, dtype=torch.uint8, device=self.device),
            ]
            for call in self.calls
        ]
        found: dict[str, Any] = {"us": round(1e6 * self.seconds(program, slots), 2), "launch_count": len(launches)}
        (some, reference), allowed = expected, tolerances(self.load.graph(), torch.bfloat16)
        errors = distance(slots[0][-2][some], reference) if slots[0][-2].isfinite().all() else (math.inf,) * 2
        found["error"] = round(max(error / most for error, most in zip(errors, allowed, strict=True)), 3)
        if each:
            found["launches"] = []
            for n, (problems, launch, binary) in enumerate(
                zip(built.problems, launches, program.binaries, strict=True)
            ):
                key = binary.cubin, launch.blocks
                if key not in self.launch_times:
                    self.launch_times[key] = round(1e6 * self.seconds(program, slots, slice(n, n + 1)), 2)
                found["launches"].append({"problems": problems, "blocks": launch.blocks, "us": self.launch_times[key]})
        return found


_latest: list[tuple[_Bench, tuple[Tensor, Tensor]]] = []


def measure(load: Load, target: Target, built: Built, each: bool) -> dict[str, Any]:
    """`error` is the distance from the float64 result, over what the contract allows."""
    import torch

    if not _latest or _latest[0][0].load != load:
        other_layer = bool(_latest) and _latest[0][0].load.spec != load.spec
        _latest.clear()
        if other_layer:
            _weights.cache_clear()
            gc.collect()
            torch.cuda.empty_cache()
        bench = _Bench(load, target, DEVICE)
        _latest.append((bench, bench.expected()))
    bench, expected = _latest[0]
    return bench.measure(built, expected, each)


def _target() -> Target:
    from moec.runtime.devices import default_device, resolve_target

    return resolve_target("auto", default_device(DEVICE, "auto", False), False)


def run(trials: Sequence[Trial], budget: float, each: bool = False) -> Iterator[tuple[Trial, dict[str, Any]]]:
    """Each trial's schedule and times, or why it has none, until the budget is spent."""
    end, builders = time.monotonic() + budget, {}

    def built(trial: Trial) -> Built:
        return builders.setdefault(threading.get_ident(), Worker()).call(build, trial, target, timeout=TIMEOUT)

    pool = ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) - 1))
    try:
        with closing(Worker()) as worker:
            target = worker.call(_target, timeout=TIMEOUT)
            for trial, future in [(trial, pool.submit(built, trial)) for trial in trials]:
                if time.monotonic() > end:
                    return
                try:
                    one = future.result()
                    found = worker.call(measure, trial.load, target, one, each, timeout=TIMEOUT)
                    yield trial, {"device": target.model, **found, "schedule": one.schedule.to_dict()}
                except JobError as error:
                    yield trial, {"device": target.model, "failure": str(error)}
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for builder in list(builders.values()):
            builder.close()
