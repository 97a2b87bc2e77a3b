"""Building candidates, in parallel and without torch."""

from __future__ import annotations

import os
import pickle
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import takewhile

from moec.errors import TargetError
from moec.ir.dtype import DType
from moec.ir.problem import ROUTING_KINDS, Problem
from moec.ir.schedule import Schedule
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
    kernels: tuple[tuple[Problem, ...], ...]  # the problems of each launch
    program: bytes = field(repr=False)  # pickled, so that the one process that times need not run the passes

    @property
    def schedule(self) -> Schedule:
        schedule = decode(self.definition).schedule
        assert schedule is not None
        return schedule

    @property
    def problems(self) -> dict[str, Problem]:
        return {problem.key: problem for kernel in reversed(self.kernels) for problem in kernel}

    def launches(self, key: str) -> int:
        """How many launches to time for a problem. Leaving out the long ones after it keeps their noise out."""
        holding = [n for n, kernel in enumerate(self.kernels, 1) if any(problem.key == key for problem in kernel)]
        if not holding or not self.schedule.sorts:
            return len(self.kernels)
        # Each step of the routing bears on the others, so they are timed together.
        routing = len(list(takewhile(lambda kernel: kernel[0].kind in ROUTING_KINDS, self.kernels)))
        return max(holding[-1], routing)


def build(definition: str, entry: str, dtype: DType, target: Target, tokens: int) -> Candidate:
    asked = decode(definition)
    plan = asked.plan(entry, usual_layouts(asked.graph(entry, fp8=target.fp8), dtype), target, tokens)
    plan.executable.build()
    reports = plan.executable.report(tokens) if target.device == "cuda" else []
    spilling = [kernel.name for kernel in reports if kernel.facts["spills"]]
    if spilling:
        raise TargetError(f"{spilling[0]} spills registers")
    return Candidate(
        replace(asked, schedule=plan.schedule).encode(), plan.keywords, plan.problems, pickle.dumps(plan.program)
    )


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
