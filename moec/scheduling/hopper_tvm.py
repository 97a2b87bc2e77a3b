"""The tilings that suit TVM's kernels on Hopper, and which back end builds each kernel."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, product, zip_longest

from moec.backends.cuda.tvm.build import can_build
from moec.ir.schedule import Schedule, Tiling
from moec.ir.target import Target
from moec.ir.warps import MATRIX_ROWS
from moec.passes.tile.tile import MATRIX_SIDE
from moec.scheduling import hopper
from moec.scheduling.shape import Shape

_SCATTER_POINTS = 2048  # for each warp


def triton_only(shape: Shape, training: bool = False) -> str:
    """What makes a program one that TVM does not build, if anything does."""
    if training or shape.backward:
        return "training"
    return "packed weights" if shape.packed else "fp32" if shape.dtype.size != 2 else ""


def for_backend(schedule: Schedule, backend: str, shape: Shape, training: bool = False) -> tuple[Schedule, str]:
    """The schedule with the back end that was asked for, and what a report should add. "auto" keeps its own."""
    if why := triton_only(shape, training):
        return schedule.through(tvm=False), f"; kernels for {why} stay on Triton" * (backend == "tvm")
    if backend != "auto":
        return schedule.through(tvm=backend == "tvm"), ""
    if any(tiling.tvm for tiling in schedule.tilings.values()) and not can_build():
        return schedule.through(tvm=False), "; TVM or NVRTC is missing, so Triton builds every kernel"
    return schedule, ""


def retiled(schedule: Schedule, shape: Shape, target: Target, tokens: int) -> Schedule:
    """A schedule that was chosen for Triton, with tilings that suit TVM."""
    best = dict(schedule.tilings)
    for stage in () if triton_only(shape) else ("logits", "scatter", "up", "down"):
        if not best[stage].tvm:
            ranked = [best[stage], *hopper.tilings(stage, schedule, shape, target, tokens)]
            best[stage] = tilings(ranked, stage, schedule, shape, target)[0]
    return replace(schedule, tilings=best)


def tilings(ranked: list[Tiling], stage: str, schedule: Schedule, shape: Shape, target: Target) -> list[Tiling]:
    """The most promising first. Triton's, as `ranked`, serve for all but the large products."""
    if schedule.family == "tile" and stage in ("up", "down"):
        sides = shape.halves if stage == "up" else 1
        # Bands of row tiles cost a division for each tile, and pay only where an expert's weights crowd the cache.
        crowded = 3 * shape.hidden * shape.inner * sides * shape.dtype.size > target.cache_bytes
        return list(_large(schedule.tilings["up"].rows, sides, (8, 1) if crowded or shape.shared else (1, 8)))
    found = dict.fromkeys(replace(one, flatten=False, slices=1, tvm=True) for one in ranked)
    return sorted(found, key=lambda one: _awkward(one, stage, schedule))


def _awkward(tiling: Tiling, stage: str, schedule: Schedule) -> bool:
    if stage == "logits":  # a product with no side of 64 would miss the matrix units
        return tiling.rows >= MATRIX_SIDE and max(tiling.rows, tiling.cols) < MATRIX_ROWS
    # With no scan launch, a scatter's three lanes meet in pairs, so they have to share the bits of a thread's number.
    crowded = tiling.rows * tiling.cols * tiling.depth > _SCATTER_POINTS * tiling.warps
    return stage == "scatter" and not schedule.fuse_logits and crowded


def candidates(
    ranked: list[Tiling], stage: str, schedule: Schedule, shape: Shape, target: Target, backend: str, leads: bool
) -> list[Tiling]:
    """What the tuner tries, given Triton's ranking. Only a stage that `leads` a kernel chooses its back end."""
    if backend == "triton" or triton_only(shape) or (backend == "auto" and not (leads and can_build())):
        return ranked
    own = tilings(ranked, stage, schedule, shape, target)
    return own if backend == "tvm" else [one for one in chain(*zip_longest(ranked, own)) if one]


def _large(rows: int, sides: int, groups: tuple[int, int]) -> Iterator[Tiling]:
    for group, (depth, stages) in product(groups, ((64, 4), (32, 8), (64, 3))):
        wide = Tiling(rows, 256 // sides, depth, 8, stages, resident=1, group=group, box_store=True, tvm=True)
        narrow = replace(wide, cols=128 // sides, stages=stages * 3 // 2)
        if rows > MATRIX_ROWS:
            yield from (replace(wide, stagger=steps * 64 // depth) for steps in (1, 0, 2))
        else:
            yield replace(wide, pingpong=True, stages=stages + 1)
            yield replace(narrow, warps=4, stages=stages, resident=2)
        yield replace(narrow, pingpong=True)
