"""What each kind of device says about its schedules."""

from __future__ import annotations

import importlib
from typing import Protocol

from moec.ir.schedule import Schedule, Tiling
from moec.ir.target import Target
from moec.scheduling.shape import Shape

_MODELS = {"cuda": "moec.scheduling.hopper", "cpu": "moec.scheduling.cpu"}


class Model(Protocol):
    """A search space with a cost model. `tokens` is the largest count of a bucket."""

    def outlines(self, shape: Shape, target: Target, tokens: int) -> list[Schedule]:
        """A complete schedule for each structure worth trying (family, height of a row tile), the fastest first."""

    def tilings(self, stage: str, schedule: Schedule, shape: Shape, target: Target, tokens: int) -> list[Tiling]:
        """Every legal tiling of one stage that keeps the schedule's structure, the fastest first."""


def model_of(target: Target) -> Model:
    return importlib.import_module(_MODELS[target.device])
