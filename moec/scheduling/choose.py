"""The schedule that a call gets."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import replace

from moec.errors import InputError, TargetError
from moec.ir.problem import Kind, Problem, selection
from moec.ir.schedule import Schedule, kind_of
from moec.ir.target import Target, data_folder
from moec.scheduling import store
from moec.scheduling.job import Work
from moec.scheduling.model import model_of


def choose(work: Work, key: store.Key, target: Target, tokens: int) -> tuple[Schedule, str]:
    """The best known schedule for a bucket, and where it comes from. Nothing is ever timed here."""
    stale = ""
    for origin, folder in (("your record", store.user_folder()), ("shipped record", data_folder("schedules"))):
        try:
            record = store.read(folder, key).get(tokens)
        except InputError as error:
            # A schedule only changes speed, so a damaged file is no reason to stop a model.
            warnings.warn(str(error), stacklevel=1)
            continue
        if record:
            measured = f"{origin}, measured on {key.device} with {key.toolchain} on {record.date}"
            return _for_wide_router(record.schedule, work, target, tokens), measured
        if path := store.stale(folder, key):
            stale = f"; {path} is stale, since it was tuned for other kernels"
    return model_of(target).outlines(work, target, tokens)[0], f"cost model{stale}"


def complete(schedule: Schedule, problems: Iterable[Problem], target: Target, tokens: int) -> Schedule:
    """With a tiling under each problem's own key: the schedule's, or else the cost model's."""
    tilings = {}
    for problem in (one for given in problems for one in (given, selection(given))):
        if problem.key in tilings:
            continue
        ranked = (
            [schedule.tiling(problem)]
            if schedule.covers(problem)
            else model_of(target).tilings(problem, schedule, target, tokens)
        )
        if not ranked:
            raise TargetError(f"no tiling of {problem.key} fits {target.name} in this {schedule.family} schedule")
        tilings[problem.key] = ranked[0]
    return replace(schedule, tilings=tilings)


def for_training(schedule: Schedule, work: Work, target: Target, tokens: int) -> Schedule:
    """Saved rows are sorted, so training always sorts. It keeps the router's tiling, to choose the same experts."""
    if schedule.sorts:
        return schedule
    outline = model_of(target).outlines(replace(work, unsorted=None), target, tokens)[0]
    routers = {key: tiling for key, tiling in schedule.tilings.items() if kind_of(key) == Kind.router}
    return replace(outline.with_tilings(routers), fuse_logits=False)


def _for_wide_router(schedule: Schedule, work: Work, target: Target, tokens: int) -> Schedule:
    """A router in another dtype than the input's needs an fp32 product, which a record's routing was not tuned for."""
    if all(problem.dtype == work.dtype for problem in work.sorted if problem.kind == Kind.router):
        return schedule
    alike = [one for one in model_of(target).outlines(work, target, tokens) if one.sorts == schedule.sorts]
    return replace(schedule.with_routing_of(alike[0]), dependent=schedule.dependent) if alike else schedule
