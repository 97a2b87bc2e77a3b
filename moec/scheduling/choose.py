"""The schedule that a call gets."""

from __future__ import annotations

import warnings
from dataclasses import replace

from moec.errors import InputError
from moec.ir.dtype import F32
from moec.ir.schedule import Schedule
from moec.ir.target import Target, data_folder
from moec.scheduling import store
from moec.scheduling.model import model_of
from moec.scheduling.shape import Shape


def choose(shape: Shape, target: Target, tokens: int) -> tuple[Schedule, str]:
    """The best known schedule for a bucket, and where it comes from. Nothing is ever timed here."""
    key = store.Key.of(shape, target)
    for origin, folder in (("your record", store.user_folder()), ("shipped record", data_folder("schedules"))):
        try:
            record = store.read(folder, key).get(tokens)
        except InputError as error:
            # A schedule only changes speed, so a damaged file is no reason to stop a model.
            warnings.warn(str(error), stacklevel=1)
            continue
        if record:
            return record.schedule, f"{origin}, measured on {key.device} with {key.toolchain} on {record.date}"
    return model_of(target).outlines(shape, target, tokens)[0], "cost model"


def for_training(schedule: Schedule, shape: Shape, target: Target, tokens: int) -> Schedule:
    """Saved rows are sorted, so training always sorts. It keeps the logits' tiling, and so chooses the same experts."""
    if schedule.family != "decode":
        return schedule
    outline = model_of(target).outlines(replace(shape, backward=True), target, tokens)[0]
    return replace(outline, tilings={**outline.tilings, "logits": schedule.tilings["logits"]}, fuse_logits=False)


def for_wide_router(schedule: Schedule, shape: Shape, target: Target, tokens: int) -> Schedule:
    """A router in another dtype than the input's needs an fp32 product, for which 16-bit tiles are far too large."""
    wide = model_of(target).outlines(replace(shape, dtype=F32), target, tokens)
    alike = [one for one in wide if (one.family == "decode") == (schedule.family == "decode")]
    return replace(schedule.with_routing_of(alike[0]), dependent=schedule.dependent) if alike else schedule
