"""Hopper's search space: the structures and tilings that are legal for a layer, ranked by `hopper_cost`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product

from moec.ir.schedule import BACKWARD_STAGES, STAGES, Schedule, Tiling, power_of_two
from moec.ir.target import Target
from moec.scheduling.hopper_cost import NEVER, seconds
from moec.scheduling.job import Job, Structure
from moec.scheduling.shape import Shape

MOST_UNSORTED = 32  # tokens
FINE_GRAINED = 32  # experts
_STEP_ELEMENTS = 64  # for each thread; more would spill


def outlines(shape: Shape, target: Target, tokens: int) -> list[Schedule]:
    job = Job(shape, target, tokens)
    # A few tokens among many experts always take three launches, whose host time the cost model does not see.
    sorts = not (tokens <= 4 and shape.experts >= FINE_GRAINED)
    best, *others = sorted(_structures(job), key=lambda one: (not sorts and one.family != "decode", _total(job, one)))
    # Experts and routing hardly affect each other, so vary one at a time.
    experts = {(one.family, one.height): one for one in reversed(others) if one.seen_by("up") != best.seen_by("up")}
    routings = [one for one in others if one.seen_by("up") == best.seen_by("up")][:4]
    first = _schedule(job, best)
    rest = [_schedule(job, one) for one in others if one in (*experts.values(), *routings) and _total(job, one) < NEVER]
    return [first, replace(first, dependent=not first.dependent), *rest]


def tilings(stage: str, schedule: Schedule, shape: Shape, target: Target, tokens: int) -> list[Tiling]:
    return [tiling for _, tiling in _ranked(Job(shape, target, tokens), Structure.of(schedule).seen_by(stage), stage)]


def _schedule(job: Job, structure: Structure) -> Schedule:
    stages = (*STAGES, *BACKWARD_STAGES) if job.shape.backward else STAGES
    best = {stage: (_ranked(job, structure.seen_by(stage), stage) or [(0, Tiling())])[0][1] for stage in stages}
    return Schedule(structure.family, best, structure.chunk, structure.fuse_logits, dependent=False)


def _total(job: Job, structure: Structure) -> float:
    stages = [_ranked(job, structure.seen_by(stage), stage) for stage in structure.stages(job)]
    return sum(ranked[0][0] if ranked else NEVER for ranked in stages)


def _structures(job: Job) -> Iterator[Structure]:
    shape, load = job.shape, job.load
    if not shape.backward and job.tokens <= MOST_UNSORTED and job.slots <= max(2 * shape.experts, shape.top_k):
        yield Structure("decode", 0, 16, False)
    heights = [("stream", rows) for rows in (16, 32, 64) if rows <= max(16, 8 * load) and load <= 4 * rows]
    heights += [("tile", rows) for rows in ((64, 128) if shape.dtype.size == 2 else (64,)) if 4 * load >= rows]
    for (family, height), chunk, fused in product(heights, _sizes(4, 4096, job.tokens), (False, True)):
        chunks = -(-job.tokens // chunk)
        # Without a scan launch, every block of the scatter reads every chunk's counts.
        fits = 16 <= chunk <= 128 and chunks <= 1024 if fused else chunks <= 256
        if fits and (chunk <= 32 or chunks >= 32):
            yield Structure(family, height, chunk, fused)


@lru_cache(4096)
def _ranked(job: Job, structure: Structure, stage: str) -> list[tuple[float, Tiling]]:
    if structure.family == "decode" and stage not in ("logits", "select", "up", "down"):
        return []
    space = _unsorted if structure.family == "decode" and stage in ("up", "down") else _SPACES[stage]
    timed = [(seconds(job, structure, stage, tiling), tiling) for tiling in dict.fromkeys(space(job, structure, stage))]
    return sorted((pair for pair in timed if pair[0] < NEVER), key=lambda pair: pair[0])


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
        if (
            elements <= (32 if wide else 128)
            and (warps == 4 or rows * cols >= 64 * 64)
            and depth * split <= max(hidden, 64)
        ):
            yield Tiling(rows, cols, depth, warps, stages=4, split=split, swap=rows < 64 <= cols)


def _select(job: Job, structure: Structure, stage: str) -> Iterator[Tiling]:
    width = power_of_two(job.shape.choices)
    for rows, warps in product(_sizes(1, 64, min(structure.chunk, job.tokens)), (2, 4, 8)):
        if structure.fuse_logits and warps != 4:
            continue
        if rows == 1 or rows * max(width, 32) <= 32 * warps * (8 if job.shape.backward else 32):
            yield Tiling(rows, min(width, 128), warps=warps)


def _count(job: Job, structure: Structure, stage: str) -> Iterator[Tiling]:
    for cols, depth, unroll in product(_sizes(16, 128, job.shape.experts)[-2:], (16, 8), (4, 1)):
        yield Tiling(1, cols, depth, unroll=unroll)


def _scan(job: Job, structure: Structure, stage: str) -> Iterator[Tiling]:
    for rows, cols, depth, unroll in product((2, 4, 8), (32,), (16, 32, 64), (1, 4)):
        if rows * depth <= 256:
            yield Tiling(rows, cols, depth, unroll=unroll)


def _scatter(job: Job, structure: Structure, stage: str) -> Iterator[Tiling]:
    slots = min(structure.chunk, job.tokens) * job.shape.top_k
    for rows, cols, depth, warps in product(_sizes(16, 128, slots), (16, 32, 64, 128), (16, 32, 64), (2, 4, 8)):
        if max(rows * cols, rows * depth, cols * depth) <= 32 * warps * 16:
            yield Tiling(rows, cols, depth, warps, unroll=2)


def _combine(job: Job, structure: Structure, stage: str) -> Iterator[Tiling]:
    slots = power_of_two(job.shape.top_k)
    for rows, cols, warps in product((1, 2, 4), _sizes(256, 2048, job.shape.hidden), (1, 2, 4, 8)):
        elements = rows * slots * cols // (32 * warps)
        if (
            rows <= job.tokens
            and cols >= 128 * warps
            and (elements <= 2 * _STEP_ELEMENTS or (rows, cols, warps) == (1, 256, 2))
        ):
            yield Tiling(rows, cols, warps=warps)


def _sorted(job: Job, structure: Structure, stage: str) -> Iterator[Tiling]:
    rows, sides = structure.height, job.accumulators(stage)
    width, depth = job.sides(stage)
    heavy = job.shape.backward and stage == "up"  # its epilogue reads the saved values, and stores three
    slices = (8, 4) if heavy else (4, 8) if job.shape.biased and sides == 1 else (1, 2)
    if job.shape.packed and (job.shape.dtype.size == 2 or job.shape.product_depth):
        yield from _packed(job, structure, stage, slices[0] if heavy else 1)
    elif job.shape.dtype.size == 4:
        for cols, step in product(_sizes(16, 64, width), (16, 32)):
            if rows * cols * sides <= 64 * 64:
                yield Tiling(rows, cols, step, stages=3, group=8)
    elif structure.family == "stream":
        group = 8 if job.shape.shared or job.load > rows / 2 else 1
        for cols, step, stages, resident in product(
            _sizes(64, 64 if heavy else 256 // sides, width), _sizes(64, 256, depth), (3, 4, 6), (0, 1, 2)
        ):
            yield Tiling(rows, cols, step, 4, stages, swap=True, resident=resident, flatten=resident > 0, group=group)
    else:
        for cols, group, count in product(_sizes(128 // sides, 256 // sides, width), (8, 1), slices):
            options = _large(Tiling(rows, cols, 64, group=group, slices=count), sides)
            yield from (one for one in options if not heavy or not one.flatten)


def _packed(job: Job, structure: Structure, stage: str, slices: int) -> Iterator[Tiling]:
    """Weights pass through registers on their way to the matrix units, or else each step's sum does."""
    shape, rows, sides = job.shape, structure.height, job.accumulators(stage)
    (width, depth), run = job.sides(stage), shape.product_depth
    widths = [run] if run and stage == "up" else _sizes(64, 128 if shape.fp8_products or slices > 1 else 256, width)
    steps = [run] if run else _sizes(64, 256 if rows < 64 else 64, depth)
    group = 8 if structure.family == "tile" or shape.shared or job.load > rows / 2 else 1
    for cols, step, warps, stages, resident in product(widths, steps, (4, 8), (3, 4, 6), (0, 1, 2)):
        threads = 32 * warps
        sums, decoded = rows * cols * sides // threads, 0 if run else cols * sides * step // threads
        # An epilogue that quantises holds a whole group of columns, of every expert in the launch.
        needs_eight = rows >= (64 if shape.fp8_products and stage == "up" else 128)
        fits = warps == 8 if needs_eight else 16 * warps <= max(cols, 64)
        limit = 64 if slices > 1 or (run and sides == 1) else 128
        if fits and sums <= limit and decoded <= 128 and sums + decoded <= 192:
            yield Tiling(rows, cols, step, warps, stages, swap=rows < 64, resident=resident, group=group, slices=slices)


def _large(tile: Tiling, sides: int) -> Iterator[Tiling]:
    """The ways to run a tile that fills the matrix units."""
    for warps, stages, resident, box_store in product((8, 4), (4, 3, 5), (1, 2, 0), (False, True)):
        if 64 <= tile.rows * tile.cols * sides // (32 * warps) <= 128 and 16 * warps <= tile.rows:
            for flatten in (True, False) if resident else (False,):
                yield replace(tile, warps=warps, stages=stages, resident=resident, flatten=flatten, box_store=box_store)


def _outer(job: Job, structure: Structure, stage: str) -> Iterator[Tiling]:
    if job.shape.dtype.size == 4:
        yield Tiling(64, 64, 16, stages=3)
        return
    for cols, depth in product(_sizes(128, 256, job.shape.inner), _sizes(32, 64, int(job.load))[-1:]):
        # Tiles differ in depth from one expert to the next, so the hardware shares them out best.
        yield from (one for one in _large(Tiling(128, cols, depth), 1) if not one.resident)


def _steer(job: Job, structure: Structure, stage: str) -> Iterator[Tiling]:
    if job.shape.dtype.size == 4:
        yield Tiling(64, 64, 16, stages=3)
    else:
        yield from (Tiling(64, 64, 128, stages=3), Tiling(64, 128, 64, stages=4), Tiling(64, 32, 128, stages=4))


def _sum(job: Job, structure: Structure, stage: str) -> Iterator[Tiling]:
    yield Tiling(16, 64, 64, unroll=2)
    yield Tiling(16, 128, 32, unroll=4)


def _unsorted(job: Job, structure: Structure, stage: str) -> Iterator[Tiling]:
    width, reach = job.sides(stage)
    # Every token goes through a block together where that reads the shared expert once.
    rows = min(job.tokens, 4) if job.shape.shared else 1
    across = job.accumulators(stage) * rows * (power_of_two(job.shape.top_k) if stage == "down" else 1)
    group = power_of_two(job.slots) if job.tokens > 1 else 1
    for cols, depth, warps in product(_sizes(1, 32, width), _sizes(32, 8192, reach), (2, 4, 8)):
        elements, steps = across * cols * depth // (32 * warps), -(-reach // depth)
        smallest = (cols, depth) == (1, 32)
        # Eight 4-bit codes share one running sum, and a thread needs 32 of them for a whole vector load.
        words = max(job.shape.weight_bytes, job.shape.shared_weight_bytes) < 1
        least, most = 16 * (4 if words else 2 if job.shape.packed else 1), _STEP_ELEMENTS * (1 + (steps == 1 or words))
        if not smallest and not (least <= elements <= most and depth >= min(reach, 128) * job.shape.packed):
            continue
        tiling = Tiling(rows, cols, depth, warps, group=group)
        for option in (
            [tiling]
            if steps == 1
            else [
                *(
                    replace(tiling, unroll=min(steps, unroll))
                    for unroll in (1, 2, 4, 8)
                    if unroll * elements <= 256 * (1 + words)
                ),
                *(replace(tiling, stages=stages) for stages in (3, 5) if stages <= steps + 1),
            ]
        ):
            yield option
            if stage == "up" and steps > 2 and reach % (2 * depth) == 0:
                yield replace(option, split=2)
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
    "outer": _outer,
    "steer": _steer,
    "sum": _sum,
}
