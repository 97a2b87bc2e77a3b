"""The tilings that suit TVM's kernels on Hopper, and which back end builds each kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, product, zip_longest

from moec.backends.cuda.tvm.build import can_build
from moec.ir.problem import GROUPED_KINDS, Kind, Problem
from moec.ir.schedule import Schedule, Tiling, TritonTiling, TvmTiling
from moec.ir.target import Target
from moec.ir.warps import MATRIX_ROWS
from moec.passes.tile.match_dots import MATRIX_SIDE
from moec.scheduling import gpu_space

_SCATTER_POINTS = 2048  # for each warp


def triton_only(problems: Sequence[Problem], target: Target, sorts: bool = True) -> str:
    """What makes a program one that TVM does not build, if anything does."""
    if target.matrix != "wgmma":
        return target.name
    if any(one.weights != "model" and not one.fp8_depth for problem in problems for one in problem.products):
        return "weight-only formats"
    if any(problem.quantises_input or (problem.packed and not sorts) for problem in problems):
        return "FP8 decode"
    return "fp32" if all(problem.dtype.size != 2 for problem in problems) else ""


def for_backend(schedule: Schedule, backend: str, why_not: str) -> tuple[Schedule, str]:
    """The schedule with the back end that was asked for, and what a report should add. "auto" keeps its own."""
    if why_not:
        return schedule.through(TritonTiling), f"; kernels for {why_not} stay on Triton" * (backend == "tvm")
    if backend != "auto":
        return schedule.through(TvmTiling if backend == "tvm" else TritonTiling), ""
    own = {key: tiling for key, tiling in schedule.tilings.items() if isinstance(tiling, TvmTiling)}
    if own and not can_build():
        return schedule.through(TritonTiling), "; TVM or NVRTC is missing, so Triton builds every kernel"
    return replace(schedule, tilings={**schedule.through(TritonTiling).tilings, **own}), ""


def retiled(schedule: Schedule, problems: Sequence[Problem], target: Target, tokens: int) -> Schedule:
    """A schedule that was chosen for Triton, with tilings that suit TVM."""
    best = {}
    for problem in () if triton_only(problems, target, sorts=schedule.sorts) else problems:
        current = schedule.tiling(problem)
        if (
            problem.kind in (Kind.router, Kind.scatter, Kind.gemm, Kind.outer, *GROUPED_KINDS)
            and current.backend != "tvm"
        ):
            ranked = [current, *gpu_space.tilings(problem, schedule, target, tokens)]
            best[problem.key] = tilings(ranked, problem, schedule, target)[0]
    return schedule.with_tilings(best)


def tilings(ranked: list[Tiling], problem: Problem, schedule: Schedule, target: Target) -> list[TvmTiling]:
    """The most promising first. Triton's, as `ranked`, serve for all but the large products."""
    if problem.kind in GROUPED_KINDS and problem.products[0].fp8_depth:
        return list(dict.fromkeys(_scaled(problem, schedule.height, target)))
    if schedule.family == "tile" and problem.kind in GROUPED_KINDS and (main := problem.products[0]).accumulators <= 2:
        large = _large(schedule.height, main.accumulators, _groups(problem, target))
        if not problem.reads:
            return list(large)
        # An epilogue that reads, as a backward pass's does, is long, and only turns hide all of it. Its several
        # results need a slot's room.
        shallower = (replace(one, stages=one.stages - 64 // one.depth) for one in large)
        return sorted(shallower, key=lambda one: not one.pingpong)
    if problem.kind == Kind.outer and problem.dtype.size == 2:
        # Tiles differ in depth from one expert to the next, so the hardware may share them out better.
        wide = TvmTiling(128, 256, 64, warps=8, stages=4, resident=1, box_store=True)
        return [wide, replace(wide, resident=0), replace(wide, depth=32, stages=8), replace(wide, cols=128, stages=6)]
    found = dict.fromkeys(one.through(TvmTiling) for one in ranked)
    return sorted(found, key=lambda one: _awkward(one, problem.kind, schedule))


def _awkward(tiling: TvmTiling, kind: Kind, schedule: Schedule) -> bool:
    if kind == Kind.router:  # a product with no side of 64 would miss the matrix units
        return tiling.rows >= MATRIX_SIDE and max(tiling.rows, tiling.cols) < MATRIX_ROWS
    # With no scan launch, a scatter's three lanes meet in pairs, so they have to share the bits of a thread's number.
    crowded = tiling.rows * tiling.cols * tiling.depth > _SCATTER_POINTS * tiling.warps
    return kind == Kind.scatter and not schedule.fuse_logits and crowded


def candidates(
    ranked: list[Tiling], problem: Problem, schedule: Schedule, target: Target, backend: str, leads: bool
) -> list[Tiling]:
    """What the tuner tries, given Triton's ranking. Only a problem that `leads` a launch chooses its back end."""
    if backend == "triton" or target.matrix != "wgmma" or (backend == "auto" and not (leads and can_build())):
        return ranked
    if problem.packed and triton_only([problem], target, sorts=schedule.sorts):
        return ranked
    own = tilings(ranked, problem, schedule, target)
    return list(own) if backend == "tvm" else [one for one in chain(*zip_longest(ranked, own)) if one]


def _groups(problem: Problem, target: Target) -> tuple[int, int]:
    """Bands of row tiles cost a division for each tile, and pay only where an expert's weights crowd the cache."""
    main = problem.products[0]
    crowded = 3 * main.cols * main.depth * main.accumulators * main.weight_bytes(problem.dtype) > target.cache_bytes
    return (8, 1) if crowded or problem.products[1:] else (1, 8)


def _scaled(problem: Problem, rows: int, target: Target) -> Iterator[TvmTiling]:
    """FP8 products. Two consumers share the rows if there are 128, and otherwise the weights."""
    main, tall = problem.products[0], rows > MATRIX_ROWS
    widths = [problem.quantises] if problem.quantises else [256 // main.accumulators, 128 // main.accumulators]
    for group, cols in product(_groups(problem, target), widths):
        tile = TvmTiling(rows, cols, main.fp8_depth, warps=8, stages=8, swap=not tall, resident=1, group=group)
        if tall:
            yield from (replace(tile, box_store=True, stagger=steps) for steps in (1, 0, 2))
        else:
            # One consumer alone would spill at 64 rows.
            yield from (tile, replace(tile, warps=4, resident=2))[: 1 + (rows < MATRIX_ROWS)]


def _large(rows: int, sides: int, groups: tuple[int, int]) -> Iterator[TvmTiling]:
    for group, (depth, stages) in product(groups, ((64, 4), (32, 8), (64, 3))):
        wide = TvmTiling(rows, 256 // sides, depth, warps=8, stages=stages, resident=1, group=group, box_store=True)
        narrow = replace(wide, cols=128 // sides, stages=stages * 3 // 2)
        if rows > MATRIX_ROWS:
            yield from (replace(wide, stagger=steps * 64 // depth) for steps in (1, 0, 2))
        else:
            yield replace(wide, pingpong=True, stages=stages + 1)
            yield replace(narrow, warps=4, stages=stages, resident=2)
        yield replace(narrow, pingpong=True)
