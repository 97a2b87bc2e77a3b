"""Hopper's search space: the structures and tilings that are legal for a layer, ranked by `hopper_cost`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product

from moec.ir.schedule import STAGES, Schedule, Tiling, power_of_two
from moec.ir.target import Target
from moec.scheduling.hopper_cost import Job, Structure, seconds

MOST_UNSORTED = 32  # tokens
MOST_CHUNKS_UNSCANNED = 256  # without a scan launch, every block of the scatter reads every chunk's counts
_STEP_ELEMENTS = 64  # for each thread; more would spill


def outlines(shape, target, tokens):
    job = Job(shape, target, tokens)
    ranked = sorted(_structures(job), key=lambda structure: _total(job, structure))
    best = ranked[0]
    # Experts and routing hardly affect each other, so vary one at a time.
    wanted = {(one.family, one.height): one for one in reversed(ranked)}
    chosen = [one for one in ranked if one in wanted.values() or (one.family, one.height) == (best.family, best.height)]
    schedules = [_schedule(job, one) for one in chosen]
    return [schedules[0], replace(schedules[0], dependent=not schedules[0].dependent), *schedules[1:]]


def tilings(stage, schedule, shape, target, tokens):
    height = 0 if schedule.family == "decode" else schedule.tilings["up"].rows
    structure = Structure(schedule.family, height, schedule.chunk, schedule.fuse_logits)
    return [tiling for _, tiling in _ranked(Job(shape, target, tokens), structure.seen_by(stage), stage)]


def _schedule(job: Job, structure: Structure) -> Schedule:
    best = {stage: (_ranked(job, structure.seen_by(stage), stage) or [(0, Tiling())])[0][1] for stage in STAGES}
    return Schedule(structure.family, best, structure.chunk, structure.fuse_logits, dependent=False)


def _total(job: Job, structure: Structure) -> float:
    stages = [_ranked(job, structure.seen_by(stage), stage) for stage in structure.stages(job)]
    return sum(ranked[0][0] if ranked else float("inf") for ranked in stages)


def _structures(job: Job) -> Iterator[Structure]:
    if job.tokens == 1 or (job.tokens <= MOST_UNSORTED and job.slots <= 2 * job.shape.experts):
        yield Structure("decode", 0, 16, False)
    load = job.slots / job.shape.experts
    heights = [("stream", rows) for rows in (16, 32, 64) if rows <= max(16, 8 * load) and load <= 4 * rows]
    heights += [("tile", rows) for rows in ((64, 128) if job.shape.dtype.size == 2 else (64,)) if 4 * load >= rows]
    for (family, height), chunk, fused in product(heights, (4, 8, 16, 32, 64, 128, 256), (False, True)):
        chunks = -(-job.tokens // chunk)
        if chunk > max(job.tokens, 4) or (fused and not 16 <= chunk <= 128):
            continue
        if (chunks >= 32 or chunk <= 32) and chunks <= (1024 if fused else MOST_CHUNKS_UNSCANNED):
            yield Structure(family, height, chunk, fused)


@lru_cache(4096)
def _ranked(job: Job, structure: Structure, stage: str) -> list[tuple[float, Tiling]]:
    if structure.family == "decode" and stage not in ("logits", "select", "up", "down"):
        return []
    options = _unsorted if structure.family == "decode" and stage in ("up", "down") else _SPACES[stage]
    timed = [(seconds(job, structure, stage, tiling), tiling) for tiling in dict.fromkeys(options(job, structure, stage))]
    return sorted((pair for pair in timed if pair[0] < float("inf")), key=lambda pair: pair[0])


def _sizes(least: int, most: int, extent: int) -> list[int]:
    """Powers of two, without those that an axis this long would shrink to another."""
    top = max(least, min(most, power_of_two(extent)))
    return [1 << n for n in range(least.bit_length() - 1, top.bit_length())]


def _logits(job: Job, structure: Structure, stage: str) -> Iterator[Tiling]:
    hidden, choices, wide = job.shape.hidden, job.shape.choices, job.shape.dtype.size == 4
    if job.tokens <= 8 and not structure.fuse_logits:
        for cols, depth, warps in product((1, 2), _sizes(512, 8192, hidden), (2, 4, 8, 16)):
            if 8 <= job.tokens * cols * depth // (32 * warps) <= _STEP_ELEMENTS or (depth, warps) == (512, 2):
                yield Tiling(job.tokens, cols, depth, warps, unroll=min(4, -(-hidden // depth)))
    if job.tokens < 4:
        return
    heights = [structure.chunk] if structure.fuse_logits else _sizes(16, 128, job.tokens)
    splits = [n for n in (1, 2, 4, 8) if n == 1 or (not structure.fuse_logits and hidden % (128 * n) == 0)]
    depths = (32,) if wide else (64, 128, 256)
    for rows, cols, depth, split, warps in product(heights, _sizes(16, 256, choices), depths, splits, (4, 8)):
        elements = rows * cols // (32 * warps)
        if elements <= (32 if wide else 128) and (warps == 4 or rows * cols >= 64 * 64) and depth * split <= max(hidden, 64):
            yield Tiling(rows, cols, depth, warps, stages=4, split=split, swap=rows < 64 <= cols)


def _select(job: Job, structure: Structure, stage: str) -> Iterator[Tiling]:
    width = power_of_two(job.shape.choices)
    for rows, warps in product(_sizes(1, 64, min(structure.chunk, job.tokens)), (1, 2, 4, 8, 16)):
        if structure.fuse_logits and warps != 4:
            continue
        if rows == 1 or rows * max(width, 32) <= 32 * warps * 32:
            yield Tiling(rows, min(width, 128), warps=warps)


def _count(job: Job, structure: Structure, stage: str) -> Iterator[Tiling]:
    for cols, depth, unroll in product(_sizes(16, 256, job.shape.experts)[-2:], (16, 32), (1, 4)):
        yield Tiling(1, cols, depth, unroll=unroll)


def _scan(job: Job, structure: Structure, stage: str) -> Iterator[Tiling]:
    for rows, cols, depth, unroll in product((2, 4, 8), (32,), (16, 32, 64), (1, 4)):
        if rows * depth <= 256:
            yield Tiling(rows, cols, depth, unroll=unroll)


def _scatter(job: Job, structure: Structure, stage: str) -> Iterator[Tiling]:
    slots = min(structure.chunk, job.tokens) * job.shape.top_k
    for rows, cols, depth, warps in product(_sizes(16, 128, slots), (32, 128), (16, 32, 64), (2, 4, 8)):
        if max(rows * cols, rows * depth, cols * depth) <= 32 * warps * 32:
            yield Tiling(rows, cols, depth, warps, unroll=2)


def _combine(job: Job, structure: Structure, stage: str) -> Iterator[Tiling]:
    slots = power_of_two(job.shape.top_k)
    for rows, cols, warps in product((1, 2, 4), _sizes(256, 2048, job.shape.hidden), (1, 2, 4, 8)):
        elements = rows * slots * cols // (32 * warps)
        if rows <= job.tokens and cols >= 128 * warps and (elements <= 2 * _STEP_ELEMENTS or (rows, cols, warps) == (1, 256, 2)):
            yield Tiling(rows, cols, warps=warps)


def _sorted(job: Job, structure: Structure, stage: str) -> Iterator[Tiling]:
    rows, halves = structure.height, job.halves(stage)
    width, reach = job.sides(stage)
    if job.shape.dtype.size == 4:
        for cols, depth in product(_sizes(16, 64, width), (16, 32)):
            if rows * cols * halves <= 64 * 64:
                yield Tiling(rows, cols, depth, stages=3, group=8)
    elif structure.family == "stream":
        for cols, depth, stages, resident in product(_sizes(64, 256 // halves, width), _sizes(64, 256, reach), (3, 4, 6), (0, 1, 2)):
            yield Tiling(rows, cols, depth, 4, stages, swap=True, resident=resident, flatten=resident > 0, group=8 if job.tall else 1)
    else:
        for cols, stages, resident, group in product(_sizes(128 // halves, 256 // halves, width), (3, 4, 5), (0, 1, 2), (1, 8)):
            for warps in (4, 8):
                if not 64 <= rows * cols * halves // (32 * warps) <= 128 or warps * 16 > rows:
                    continue
                plain = Tiling(rows, cols, 64, warps, stages, resident=resident, flatten=resident > 0, group=group)
                yield plain
                yield replace(plain, box_store=True)
                if resident:
                    yield replace(plain, box_store=True, slices=2)
                    yield replace(plain, box_store=True, flatten=False)


def _unsorted(job: Job, structure: Structure, stage: str) -> Iterator[Tiling]:
    width, reach = job.sides(stage)
    # Every token goes through a block together where that reads the shared expert once.
    rows = min(job.tokens, 4) if job.shape.shared else 1
    across = job.halves(stage) * rows * (power_of_two(job.shape.top_k) if stage == "down" else 1)
    group = power_of_two(job.slots) if job.tokens > 1 else 1
    for cols, depth, warps in product(_sizes(1, 32, width), _sizes(32, 8192, reach), (2, 4, 8)):
        elements, steps = across * cols * depth // (32 * warps), -(-reach // depth)
        smallest = (cols, depth) == (1, 32)
        if not smallest and not 16 <= elements <= _STEP_ELEMENTS * (2 if steps == 1 else 1):
            continue
        tiling = Tiling(rows, cols, depth, warps, group=group)
        for option in [tiling] if steps == 1 else [
            *(replace(tiling, unroll=min(steps, unroll)) for unroll in (1, 2, 4, 8) if unroll * elements <= 256),
            *(replace(tiling, stages=stages) for stages in (3, 5) if stages <= steps + 1),
        ]:
            yield option
            if stage == "up" and job.tokens == 1:
                yield replace(option, resident=16 // warps)


_SPACES = {
    "logits": _logits,
    "select": _select,
    "count": _count,
    "scan": _scan,
    "scatter": _scatter,
    "up": _sorted,
    "down": _sorted,
    "combine": _combine,
}
