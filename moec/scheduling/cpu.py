"""Schedules for a CPU, and what each is predicted to cost.

Masked rows cost nothing here, so a row tile may be far taller than an expert's share, and buckets share kernels.
"""

from __future__ import annotations

import math
import os

from moec.ir.problem import GROUPED_KINDS, Kind, Problem
from moec.ir.schedule import Schedule, Tiling, power_of_two
from moec.ir.target import Target
from moec.scheduling.job import Work

_HEIGHTS = (16, 128, 256)
_COLUMNS = (32, 64, 128, 256, 512)
_DEPTHS = (512, 1024, 8192)
_PACKED_COLUMNS = 128  # a transposed product decodes up to this many columns at once
_MOST_UNSORTED = 4  # tokens
MOST_TILINGS: int | None = 6  # tilings of a product that are worth a build

# One Zen 3 core. Only the ratios matter.
_BYTES_A_SECOND = 24e9
_FLOPS_A_SECOND = 90e9
_CACHE_BYTES = 2**18  # packed rows that stay in the second-level cache, beside the weights that pass through it
_RESTART_SECONDS = 0.8e-6  # until memory streams at full speed from a new place
_SORT_SECONDS = 30e-6
_SUM_DEPTH = 24  # summing an accumulator's lanes takes as long as this much depth
_WIDEN_ROWS = 2  # widening a tile's weights takes as long as multiplying them by this many rows
_PACK_COLUMNS = 6  # packing a row takes as long as multiplying it by this many columns


_PRODUCTS = (Kind.gemm, *GROUPED_KINDS)
# Together, these take a few hundredths of a layer's time.
_FIXED = {
    Kind.router: Tiling(16, 16, 2048),
    Kind.select: Tiling(cols=128),
    Kind.narrow: Tiling(64, 128, 64),
    Kind.combine: Tiling(cols=1024),
    Kind.map: Tiling(cols=1024),
    Kind.row: Tiling(),
    Kind.sum: Tiling(16, 256, 16),
    Kind.quantize: Tiling(32, 32, 64),
}
_SORT_STEPS = {Kind.count: (1, 64), Kind.scan: (8, 16), Kind.scatter: (64, 64)}  # rows and depth, across all experts


def outlines(work: Work, target: Target, tokens: int) -> list[Schedule]:
    structures = [("decode", tokens)] if tokens <= _MOST_UNSORTED and work.unsorted else []
    # The tallest tile that is worth trying holds twice an expert's mean share.
    share = tokens * work.routing.top_k / work.routing.experts
    enough = next((height for height in _HEIGHTS if height >= 2 * share), _HEIGHTS[-1])
    most = max(enough, _HEIGHTS[1] if tokens > _HEIGHTS[0] else 0)
    structures += [("stream" if height == _HEIGHTS[0] else "tile", height) for height in _HEIGHTS if height <= most]
    schedules = [_outline(family, height, work, target, tokens) for family, height in structures]
    return sorted(schedules, key=lambda schedule: _layer_seconds(schedule, work, tokens))


def tilings(problem: Problem, schedule: Schedule, target: Target, tokens: int) -> list[Tiling]:
    if problem.kind == Kind.outer:
        return [Tiling(rows, cols, 16) for rows in (256, 128) for cols in (128, 256)]
    if problem.kind == Kind.narrow and any(one.grouped for one in problem.products):
        return [Tiling(512, 512, 64)]  # LoRA's gradients wait on memory, and the experts give blocks enough
    if problem.kind in _SORT_STEPS:
        rows, depth = _SORT_STEPS[problem.kind]
        return [Tiling(rows, power_of_two(problem.routing.experts), depth)]
    if problem.kind not in _PRODUCTS:
        return [_FIXED[problem.kind]]
    main = problem.products[0]
    # A dense product has all the tokens to itself.
    rows = schedule.height if main.grouped or not schedule.sorts else next(n for n in _HEIGHTS if n >= min(tokens, 256))
    least = _PACKED_COLUMNS if any(one.transposed and one.weights != "model" for one in problem.products) else 0
    widths = sorted({min(size, power_of_two(main.cols)) for size in _COLUMNS if size >= least})
    depths = sorted({min(size, power_of_two(main.depth // main.terms)) for size in _DEPTHS})
    options = [Tiling(rows, width, depth) for width in widths for depth in depths]
    return sorted(options, key=lambda tiling: _product_seconds(problem, tiling, schedule.sorts, tokens))[:MOST_TILINGS]


def _layer_seconds(schedule: Schedule, work: Work, tokens: int) -> float:
    """Good for ranking schedules, and no more."""
    products = [problem for problem in work.problems(schedule.sorts) if problem.kind in _PRODUCTS]
    total = sum(_product_seconds(problem, schedule.tiling(problem), schedule.sorts, tokens) for problem in products)
    return total + _SORT_SECONDS * schedule.sorts


def _outline(family: str, height: int, work: Work, target: Target, tokens: int) -> Schedule:
    # A slot's place sums over earlier chunks and over its own chunk's slots, so the two should be about as many.
    bare = Schedule(family, height=height, chunk=16 if tokens <= 1024 else 64)
    return bare.with_tilings({one.key: tilings(one, bare, target, tokens)[0] for one in work.problems(bare.sorts)})


def _product_seconds(problem: Problem, tiling: Tiling, sorts: bool, tokens: int) -> float:
    main = problem.products[0]
    columns, depth, products = main.cols, main.depth // main.terms, main.accumulators * main.terms
    slots = tokens * problem.routing.top_k
    if not main.grouped:
        tiles: float = math.ceil(tokens / tiling.rows)
        rows = tokens / tiles
    elif not sorts:
        # Where the rows are not gathered, a block takes all the slots in turn.
        tiles, rows, products = (
            (slots, 1.0, products) if problem.kind == Kind.gather_gemm else (1, 1.0, slots * products)
        )
    else:
        # Shares scatter about their mean, so some experts spill into one more tile before the mean does.
        hit = problem.routing.experts_hit(tokens)
        tiles = hit * max(1.0, slots / hit / tiling.rows + 0.5)
        rows = slots / tiles
    across, chunks = math.ceil(columns / tiling.cols), math.ceil(depth / tiling.depth)
    width, chunk = columns / across, depth / chunks
    # Whole columns follow one another in memory. Chunks of them do not, so each group of four starts afresh.
    restarts = 1 if chunks == 1 else chunks * width / 16
    memory = width * depth * main.weight_bytes(problem.dtype) / _BYTES_A_SECOND + restarts * _RESTART_SECONDS
    flops = 2 * (rows + _WIDEN_ROWS) * (width + _PACK_COLUMNS) * depth
    arithmetic = flops * (1 + _SUM_DEPTH / chunk) / _FLOPS_A_SECOND
    arithmetic *= 1 + 0.05 * max(0.0, math.log2(4 * rows * chunk / _CACHE_BYTES))
    # Threads claim blocks as they go, so all but one idle for half of the last block.
    threads = len(os.sched_getaffinity(0))
    turns = max(1.0, (tiles * across + (threads - 1) / 2) / threads)
    # Packed weights are bound by their decoding, none of which can hide the wait for the first of them.
    waits = restarts * _RESTART_SECONDS if problem.packed else 0.0
    return turns * products * (math.hypot(memory, arithmetic) + waits)
