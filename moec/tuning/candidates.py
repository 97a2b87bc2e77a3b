"""Building candidates, in parallel and without torch."""

from __future__ import annotations

import os
import pickle
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from moec.errors import TargetError
from moec.ir.dtype import DType
from moec.ir.schedule import ROUTING_STAGES, Schedule
from moec.ir.target import Target
from moec.runtime.definition import decode
from moec.runtime.layout import usual_layouts
from moec.tuning.worker import Worker

BUILD_TIMEOUT = 90.0


@dataclass(frozen=True)
class Candidate:
    """A schedule whose kernels are in the disk cache."""

    definition: str  # with the schedule in it
    keywords: tuple[str, ...]
    kernels: tuple[str, ...]
    program: bytes = field(repr=False)  # pickled, so that the one process that times need not run the passes

    @property
    def schedule(self) -> Schedule:
        schedule = decode(self.definition).schedule
        assert schedule is not None
        return schedule

    @property
    def stages(self) -> set[str]:
        """Kernels are named after the stages in them."""
        return {stage.rstrip("0123456789") for kernel in self.kernels for stage in kernel.split("_")}

    def launches(self, stage: str) -> int:
        """How many launches to time for a stage. Leaving out the long ones after it keeps their noise out."""
        if self.schedule.family == "decode" or "up" not in self.kernels or stage not in (*ROUTING_STAGES, "up"):
            return len(self.kernels)
        return max(1, self.kernels.index("up") + (stage == "up"))


def build(definition: str, entry: str, dtype: DType, target: Target, tokens: int) -> Candidate:
    asked = decode(definition)
    plan = asked.plan(entry, usual_layouts(asked.graph(entry), dtype), target, tokens)
    plan.executable.build()
    reports = plan.executable.report(tokens) if target.device == "cuda" else []
    spilling = [kernel.name for kernel in reports if kernel.facts["spills"]]
    if spilling:
        raise TargetError(f"{spilling[0]} spills registers")
    names = tuple(kernel.name for kernel in plan.program.kernels)
    return Candidate(definition, plan.keywords, names, pickle.dumps(plan.program))


class Builders:
    """A worker for each processor."""

    def __init__(self, definition: str, entry: str, dtype: DType, target: Target) -> None:
        self._definition, self._dtype, self._target = decode(definition), dtype, target
        self._entry = entry
        self.count = len(os.sched_getaffinity(0))
        self._threads = ThreadPoolExecutor(self.count)
        self._express = ThreadPoolExecutor(1)
        self._workers: dict[int, Worker] = {}

    def submit(self, schedule: Schedule, tokens: int, urgent: bool = False) -> Future[Candidate]:
        threads = self._express if urgent else self._threads
        return threads.submit(self._build, replace(self._definition, schedule=schedule).encode(), tokens)

    def _build(self, definition: str, tokens: int) -> Candidate:
        worker = self._workers.setdefault(threading.get_ident(), Worker())
        return worker.call(build, definition, self._entry, self._dtype, self._target, tokens, timeout=BUILD_TIMEOUT)

    def close(self) -> None:
        for threads in (self._threads, self._express):
            threads.shutdown(wait=False, cancel_futures=True)
        for worker in list(self._workers.values()):
            worker.close()
