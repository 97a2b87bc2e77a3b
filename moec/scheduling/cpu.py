"""Schedules for a CPU."""

from __future__ import annotations

from moec.ir.schedule import Schedule, Tiling, power_of_two
from moec.ir.target import Target
from moec.scheduling.shape import Shape


def outlines(shape: Shape, target: Target, tokens: int) -> list[Schedule]:
    height = min(128, tokens)
    tilings = {
        "logits": Tiling(rows=min(16, tokens), cols=32, depth=2048),
        "select": Tiling(rows=min(16, tokens), cols=128),
        "count": Tiling(cols=power_of_two(shape.experts), depth=128),
        "scan": Tiling(rows=8, cols=64, depth=16),
        "scatter": Tiling(rows=64, cols=power_of_two(shape.experts), depth=64),
        "up": Tiling(rows=height, cols=128, depth=2048),
        "down": Tiling(rows=height, cols=128, depth=2048),
        "combine": Tiling(cols=1024),
    }
    return [Schedule("decode" if tokens == 1 else "stream", tilings, 16)]


def tilings(stage: str, schedule: Schedule, shape: Shape, target: Target, tokens: int) -> list[Tiling]:
    return [schedule.tilings[stage]]
