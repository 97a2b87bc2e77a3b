"""The schedule that a call gets."""

from __future__ import annotations

from moec.ir.schedule import Schedule
from moec.ir.target import Target
from moec.scheduling.model import model_of
from moec.scheduling.shape import Shape


def choose(shape: Shape, target: Target, tokens: int) -> tuple[Schedule, str]:
    """The best known schedule for a bucket, and where it comes from."""
    return model_of(target).outlines(shape, target, tokens)[0], "cost model"
