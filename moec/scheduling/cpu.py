"""Schedules for a CPU, and what each is predicted to cost.

Masked rows cost nothing here, so a row tile may be far taller than an expert's share, and buckets share kernels.
"""

from __future__ import annotations

import math
import os
from dataclasses import replace

from moec.ir.schedule import Schedule, Tiling, power_of_two
from moec.ir.target import Target
from moec.scheduling.shape import Shape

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


def outlines(shape: Shape, target: Target, tokens: int) -> list[Schedule]:
    structures = [("decode", tokens)] if tokens <= _MOST_UNSORTED and not shape.backward else []
    # The tallest tile that is worth trying holds twice an expert's mean share.
    enough = next((height for height in _HEIGHTS if height * shape.experts >= 2 * tokens * shape.top_k), _HEIGHTS[-1])
    most = max(enough, _HEIGHTS[1] if tokens > _HEIGHTS[0] else 0)
    structures += [("stream" if height == _HEIGHTS[0] else "tile", height) for height in _HEIGHTS if height <= most]
    schedules = [_outline(family, height, shape, target, tokens) for family, height in structures]
    return sorted(schedules, key=lambda schedule: predicted_seconds(schedule, shape, tokens))


def tilings(stage: str, schedule: Schedule, shape: Shape, target: Target, tokens: int) -> list[Tiling]:
    current = schedule.tilings[stage]
    if stage == "outer":
        return [replace(current, rows=rows, cols=cols) for rows in (256, 128) for cols in (128, 256)]
    if stage not in ("up", "down"):
        return [current]  # together, the other stages take a few hundredths of a layer's time
    columns, depth = (shape.inner, shape.hidden) if stage == "up" else (shape.hidden, shape.inner)
    least = _PACKED_COLUMNS if shape.packed and shape.backward else 0
    widths = sorted({min(size, power_of_two(columns)) for size in _COLUMNS if size >= least})
    depths = sorted({min(size, power_of_two(depth)) for size in _DEPTHS})
    options = [replace(current, cols=width, depth=size) for width in widths for size in depths]
    return sorted(options, key=lambda tiling: _product_seconds(stage, tiling, schedule.family, shape, tokens))[
        :MOST_TILINGS
    ]


def predicted_seconds(schedule: Schedule, shape: Shape, tokens: int) -> float:
    """Good for ranking schedules, and no more."""
    family = schedule.family
    products = sum(_product_seconds(stage, schedule.tilings[stage], family, shape, tokens) for stage in ("up", "down"))
    return products + (0.0 if family == "decode" else _SORT_SECONDS)


def _outline(family: str, height: int, shape: Shape, target: Target, tokens: int) -> Schedule:
    experts = power_of_two(shape.experts)
    stages = {
        "logits": Tiling(rows=16, cols=16, depth=2048),
        "select": Tiling(cols=128),
        "count": Tiling(cols=experts, depth=64),
        "scan": Tiling(rows=8, cols=experts, depth=16),
        "scatter": Tiling(rows=64, cols=experts, depth=64),
        "up": Tiling(rows=height),
        "down": Tiling(rows=height),
        "combine": Tiling(cols=1024),
    }
    if shape.backward:
        stages |= {"outer": Tiling(rows=256, cols=128, depth=16), "sum": Tiling(rows=16, cols=256, depth=16)}
        stages["steer"] = Tiling(rows=64, cols=128, depth=64)
    # A slot's place sums over earlier chunks and over its own chunk's slots, so the two should be about as many.
    schedule = Schedule(family, stages, chunk=16 if tokens <= 1024 else 64)
    best = {stage: tilings(stage, schedule, shape, target, tokens)[0] for stage in ("up", "down")}
    return replace(schedule, tilings=stages | best)


def _product_seconds(stage: str, tiling: Tiling, family: str, shape: Shape, tokens: int) -> float:
    columns, depth = (shape.inner, shape.hidden) if stage == "up" else (shape.hidden, shape.inner)
    slots = tokens * shape.top_k
    products = shape.halves if stage == "up" else 1
    if family == "decode":
        # A block of the second product takes all the slots in turn.
        tiles, rows, products = (float(slots), 1.0, products) if stage == "up" else (1.0, 1.0, slots)
    else:
        # Shares scatter about their mean, so some experts spill into one more tile before the mean does.
        hit = shape.experts_hit(tokens)
        tiles = hit * max(1.0, slots / hit / tiling.rows + 0.5)
        rows = slots / tiles
    across, chunks = math.ceil(columns / tiling.cols), math.ceil(depth / tiling.depth)
    width, chunk = columns / across, depth / chunks
    # Whole columns follow one another in memory. Chunks of them do not, so each group of four starts afresh.
    restarts = 1 if chunks == 1 else chunks * width / 16
    memory = width * depth * shape.weight_bytes / _BYTES_A_SECOND + restarts * _RESTART_SECONDS
    flops = 2 * (rows + _WIDEN_ROWS) * (width + _PACK_COLUMNS) * depth
    arithmetic = flops * (1 + _SUM_DEPTH / chunk) / _FLOPS_A_SECOND
    arithmetic *= 1 + 0.05 * max(0.0, math.log2(4 * rows * chunk / _CACHE_BYTES))
    # Threads claim blocks as they go, so all but one idle for half of the last block.
    threads = len(os.sched_getaffinity(0))
    turns = max(1.0, (tiles * across + (threads - 1) / 2) / threads)
    # Packed weights are bound by their decoding, none of which can hide the wait for the first of them.
    waits = restarts * _RESTART_SECONDS if shape.packed else 0.0
    return turns * products * (math.hypot(memory, arithmetic) + waits)
