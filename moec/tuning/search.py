"""Searching one bucket: first the structure, then each problem's tiling, down the cost model's ranking."""

from __future__ import annotations

import datetime
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import torch

from moec.backends.cuda.tvm.build import can_build
from moec.ir.problem import GROUPED_KINDS, ROUTING_KINDS, Kind
from moec.ir.schedule import Schedule, Tiling, kind_of
from moec.runtime.definition import decode
from moec.scheduling import gpu_space, tvm_space
from moec.scheduling.choose import complete
from moec.scheduling.job import Work
from moec.scheduling.model import model_of
from moec.scheduling.store import Record
from moec.tuning import measure
from moec.tuning.candidates import Builders, Candidate
from moec.tuning.worker import JobError, Worker

SET_UP_TIMEOUT, RUN_TIMEOUT = 600.0, 60.0
_CONTENDS = 1.15  # a first time within this factor of the best enters the race
_BETTER = {"cuda": 0.995, "cpu": 0.975}  # a challenger must win by more than the device's noise
_FINAL_ROUNDS, _COMPARING_ROUNDS = 12, 5
# Of the candidates tried; other kinds have 1.
_SHARE = {Kind.gather_gemm: 4, Kind.grouped_gemm: 4, Kind.outer: 4, Kind.gemm: 2, Kind.router: 2}

Entrant = tuple[Candidate, float]  # with its latest time


@dataclass
class Tally:
    timed: int = 0
    dropped: Counter[str] = field(default_factory=Counter)  # by reason


class Search:
    """`save` is given the best record so far whenever there is news, so stopping at any moment loses little."""

    def __init__(
        self,
        setting: measure.Setting,
        work: Work,
        builders: Builders,
        runner: Worker,
        routing: str,
        save: Callable[[Record], None],
    ) -> None:
        self.setting, self.work, self.routing = setting, work, routing
        self.builders, self.runner, self.save = builders, runner, save
        self.model, self.tally = model_of(setting.target), Tally()
        # Where kernels run on the processors that build them, the two must take turns.
        self.overlaps = setting.target.device != "cpu"
        self.backend = decode(setting.definition).backend if setting.target.device == "cuda" else None
        if self.backend and tvm_space.triton_only(work.sorted, setting.target):
            self.backend = "triton"
        self.record: Record | None = None
        self.gain: tuple[float, float] | None = None  # seconds a call, before and after
        self._outlines: list[Future[Candidate]] = []

    def start(self, known: Record | None, resumed: bool) -> None:
        """Begin building. A resumed search keeps its record's structure; otherwise the record is one more outline."""
        keys = {problem.key for problem in self.work.problems(not known or known.schedule.sorts)}
        self.tried = {key: n for key, n in known.tried.items() if key in keys} if known and resumed else {}
        self.record = known if resumed else None
        schedules = [known.schedule] if known else []
        if not self.tried:
            schedules += self.model.outlines(self.work, self.setting.target, self.setting.tokens)
        if self.backend == "tvm":
            schedules = list(map(self._retiled, schedules))
        elif self.backend == "auto" and not self.tried and can_build():
            schedules[2:2] = [self._products_through_tvm(one) for one in schedules if one.family == "tile"][:1]
        self._outlines = [self._submit(one) for n, one in enumerate(schedules) if one not in schedules[:n]]

    def _retiled(self, schedule: Schedule) -> Schedule:
        job = self.work.problems(schedule.sorts), self.setting.target, self.setting.tokens
        return tvm_space.retiled(complete(schedule, *job), *job)

    def _products_through_tvm(self, schedule: Schedule) -> Schedule:
        large = {key: one for key, one in self._retiled(schedule).tilings.items() if kind_of(key) in GROUPED_KINDS}
        return schedule.with_tilings(large)

    def run(self, seconds: float) -> None:
        """Search for `seconds` from the first candidate's run, so that start-up cannot use the time up."""
        self.runner.call(measure.set_up, self.setting, timeout=SET_UP_TIMEOUT)
        entrants: list[Entrant] = []
        while self._outlines and not entrants:
            entrants = self._admitted([self._outlines.pop(0)], "", None)
        if not entrants:
            return
        self.began = time.monotonic()
        self.deadline = self.began + seconds
        entrants += self._admitted(self._outlines, "", self.began + max(seconds / 2, min(seconds, 1)))
        self.best = self._halve(entrants, "")
        self._cross(entrants)
        self._record({})
        self._tune_problems(self.best[0])
        self._compare(entrants[0][0])

    def _compare(self, first: Candidate) -> None:
        """Time the schedule that the search began with in turn with the best, since earlier times have drifted."""
        with suppress(JobError):
            field = [(one, one.launches("")) for one in {it.definition: it for it in (first, self.best[0])}.values()]
            times = self._ask(measure.race, field, _COMPARING_ROUNDS)
            self.gain = times[0], times[-1]

    def _cross(self, entrants: list[Entrant]) -> None:
        """Outlines vary one thing at a time, so give the winner's experts the best routing that the others showed."""
        first, winner = entrants[0][0].schedule, self.best[0].schedule
        if _experts(winner) == _experts(first):
            return
        alike = [entrant for entrant in entrants if _experts(entrant[0].schedule) == _experts(first)]
        routed = min(alike, key=lambda entrant: entrant[1])[0].schedule
        both_sort = first.sorts and winner.sorts
        self._challenge(winner.with_routing_of(routed) if both_sort else replace(winner, dependent=routed.dependent))

    def _tune_problems(self, base: Candidate) -> None:
        # Each candidate differs from one fixed base in one problem, so it can be built before earlier ones are judged.
        queue, size = self._queue(base), max(8, 2 * self.builders.count)
        champions: dict[str, Entrant] = {}

        def submit() -> list[tuple[str, Future[Candidate]]]:
            return [
                (key, self._submit(base.schedule.with_tilings({key: tiling}))) for key, tiling in islice(queue, size)
            ]

        batch = submit()
        while batch and time.monotonic() < self.deadline:
            following = submit() if self.overlaps else []
            before = {key: champion[0] for key, champion in champions.items()}
            if not self.overlaps:
                wait([future for _, future in batch], self.deadline - time.monotonic())
            for key in dict.fromkeys(key for key, _ in batch):
                futures = [future for other, future in batch if other == key]
                entrants = self._admitted(futures, key, self.deadline, counts=True)
                if entrants:
                    incumbent = champions.get(key) or (base, min(seconds for _, seconds in entrants))
                    champions[key] = self._halve([incumbent, *entrants], key)
            if any(champion[0] != before.get(key, base) for key, champion in champions.items()):
                self._combine(base, champions)
            self._record(champions)
            batch = following or (submit() if time.monotonic() < self.deadline else [])
        self._abandon([future for _, future in batch])

    def _queue(self, base: Candidate) -> Iterator[tuple[str, Tiling]]:
        """Untried tilings of every problem that the schedule runs, the most promising first."""
        setting, waiting = self.setting, []
        for key, problem in base.problems.items():
            ranking = self.model.tilings(problem, base.schedule, setting.target, setting.tokens)
            if self.backend:
                leads = any(kernel[0] == problem for kernel in base.kernels)
                ranking = gpu_space.varied(ranking)
                ranking = tvm_space.candidates(ranking, problem, base.schedule, setting.target, self.backend, leads)
            done = self.tried.setdefault(key, 0)
            waiting += [(rank / _SHARE.get(problem.kind, 1), key, one) for rank, one in enumerate(ranking[done:])]
        return ((key, tiling) for _, key, tiling in sorted(waiting, key=lambda entry: entry[0]))

    def _combine(self, base: Candidate, champions: dict[str, Entrant]) -> None:
        tilings = {key: champion[0].schedule.tilings[key] for key, champion in champions.items()}
        if not self._challenge(base.schedule.with_tilings(tilings)):
            # Routing steps may share a kernel, whose registers hold each one's best but not all of them.
            self._challenge(
                self.best[0].schedule.with_tilings(
                    {k: v for k, v in tilings.items() if kind_of(k) not in ROUTING_KINDS}
                )
            )

    def _challenge(self, schedule: Schedule) -> bool:
        """Race a whole schedule against the best. False if it does not build or pass."""
        if schedule == self.best[0].schedule:
            return True
        entrants = self._admitted([self._submit(schedule, urgent=True)], "", None)
        self.best = self._halve([self.best, *entrants], "")
        return bool(entrants)

    def _record(self, champions: dict[str, Entrant]) -> None:
        if self.tally.timed + self.tally.dropped.total() < 2:
            return  # a schedule that met no rival would pass for a tuned one, and hide later and better predictions
        kept = {
            key: seconds
            for key, (candidate, seconds) in champions.items()
            if candidate.schedule.tilings[key] == self.best[0].schedule.tilings.get(key)
        }
        today, version = datetime.date.today().isoformat(), str(torch.__version__)
        self.record = Record(self.best[0].schedule, self.best[1], self.routing, today, version, dict(self.tried), kept)
        self.save(self.record)

    def _submit(self, schedule: Schedule, urgent: bool = False) -> Future[Candidate]:
        return self.builders.submit(schedule, self.setting.tokens, urgent)

    def _abandon(self, futures: list[Future[Candidate]]) -> None:
        running = [future for future in futures if not future.cancel()]
        if not self.overlaps:
            wait(running)

    def _ask(self, job: Callable[..., Any], *args: Any) -> Any:
        self.runner.call(measure.set_up, self.setting, timeout=SET_UP_TIMEOUT)
        return self.runner.call(job, self.setting, *args, timeout=RUN_TIMEOUT)

    def _admitted(
        self, futures: list[Future[Candidate]], key: str, until: float | None, counts: bool = False
    ) -> list[Entrant]:
        """Those that build and pass in time, each with a first time."""
        wait(futures if not self.overlaps else [], None if until is None else max(0.0, until - time.monotonic()))
        entrants = []
        for position, future in enumerate(futures):
            left = None if until is None else until - time.monotonic()
            if (left is not None and left <= 0) or not wait([future], left).done:
                self._abandon(futures[position:])
                break
            try:
                candidate = future.result()
                entrants.append((candidate, self._ask(measure.admit, candidate, candidate.launches(key))))
                self.tally.timed += 1
            except JobError as error:
                self.tally.dropped[str(error)] += 1
            if counts:
                self.tried[key] += 1
        return entrants

    def _halve(self, entrants: list[Entrant], key: str) -> Entrant:
        """Successive halving. The first entrant is the incumbent, which stays unless it is clearly beaten."""
        incumbent, fastest = entrants[0], min(seconds for _, seconds in entrants)
        rivals = [
            entrant for entrant in entrants[1:] if entrant[1] <= _CONTENDS * fastest and entrant[0] != incumbent[0]
        ]
        rounds = 3
        while True:
            field = [candidate for candidate, _ in (incumbent, *rivals)]
            try:
                times = self._ask(measure.race, [(one, one.launches(key)) for one in field], rounds)
            except JobError as error:
                self.tally.dropped[str(error)] += 1
                return incumbent
            incumbent, *rivals = zip(field, times, strict=True)
            rivals = sorted((rival for rival in rivals if rival[1] < incumbent[1]), key=lambda rival: rival[1])
            wins = bool(rivals) and rivals[0][1] < _BETTER[self.setting.target.device] * incumbent[1]
            if not rivals or (len(rivals) == 1 and rounds > 3 and not wins):
                return incumbent
            if len(rivals) == 1 and rounds == _FINAL_ROUNDS:
                return rivals[0]
            rivals, rounds = rivals[: -(-len(rivals) // 2)], min(2 * rounds, _FINAL_ROUNDS)


def _experts(schedule: Schedule) -> tuple[str, int, set[Tiling]]:
    large = {tiling for key, tiling in schedule.tilings.items() if kind_of(key) in GROUPED_KINDS}
    return schedule.family, schedule.height, large
