"""What each kind of device says about its schedules."""

from __future__ import annotations

from typing import Protocol

from moec.ir.problem import Problem
from moec.ir.schedule import Schedule, Tiling
from moec.ir.target import Target
from moec.scheduling import cpu, gpu_space
from moec.scheduling.job import Work


class Model(Protocol):
    """A search space with a cost model. `tokens` is the largest count of a bucket."""

    def outlines(self, work: Work, target: Target, tokens: int) -> list[Schedule]:
        """A complete schedule for each structure worth trying (family, height of a row tile), the fastest first."""

    def tilings(self, problem: Problem, schedule: Schedule, target: Target, tokens: int) -> list[Tiling]:
        """Every legal tiling of one problem that keeps the schedule's structure, the fastest first."""


def model_of(target: Target) -> Model:
    return cpu if target.device == "cpu" else gpu_space
