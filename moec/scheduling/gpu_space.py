"""A GPU's search space: the structures and Triton tilings that are legal for a layer, ranked by `gpu_cost`.

The best few lie within the model's error of each other, and differ in ways that no measured kernel does. A refit would
reorder them by chance, so they are ranked with the prior constants. A test holds that order to the fitted ones.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product, zip_longest

from moec.ir.dtype import DType
from moec.ir.problem import Kind, Problem
from moec.ir.schedule import Schedule, Tiling, TritonTiling, power_of_two
from moec.ir.target import Target
from moec.ir.warps import MATRIX_ROWS
from moec.passes.fusion.groups import LOW_RANK
from moec.passes.tile.batch_dots import run_length
from moec.passes.tile.match_dots import MATRIX_SIDE
from moec.scheduling.gpu_constants import PRIOR
from moec.scheduling.gpu_cost import NEVER, batches, cost, pairs_codes
from moec.scheduling.job import Job, Structure, Work

MOST_UNSORTED = 32  # tokens
FINE_GRAINED = 32  # experts
_STEP_ELEMENTS = 64  # for each thread; more would spill

Tilings = Iterator[TritonTiling]


def outlines(work: Work, target: Target, tokens: int) -> list[Schedule]:
    def best(structure: Structure) -> dict[Problem, tuple[float, TritonTiling]]:
        ranked = {
            one: _ranked(Job(one, target, tokens), structure.seen_by(one.kind))
            for one in work.problems(structure.sorts)
        }
        return {problem: found[0] if found else (NEVER, TritonTiling()) for problem, found in ranked.items()}

    def schedule(structure: Structure) -> Schedule:
        tilings = {problem.key: tiling for problem, (_, tiling) in reversed(best(structure).items())}
        return Schedule(structure.family, tilings, structure.height or 16, structure.chunk, structure.fuse_logits)

    totals = {one: sum(time for time, _ in best(one).values()) for one in _structures(work, tokens)}
    # A few tokens among many experts always take three launches, whose host time the cost model does not see.
    sorts = not (tokens <= 4 and work.routing.experts >= FINE_GRAINED)
    first, *others = sorted(totals, key=lambda one: (totals[one] == NEVER, not sorts and one.sorts, totals[one]))
    # Experts and routing hardly affect each other, so vary one at a time.
    experts = {(one.family, one.height): one for one in reversed(others)}
    experts.pop((first.family, first.height), None)
    routings = [one for one in others if (one.family, one.height) == (first.family, first.height)][:4]
    rest = [schedule(one) for one in others if one in (*experts.values(), *routings) and totals[one] < NEVER]
    early = [replace(schedule(first), dependent=True)] if target.launches_early else []
    return [schedule(first), *early, *rest]


def tilings(problem: Problem, schedule: Schedule, target: Target, tokens: int) -> list[Tiling]:
    return [tiling for _, tiling in _ranked(Job(problem, target, tokens), Structure.of(schedule).seen_by(problem.kind))]


def varied(ranked: list[Tiling]) -> list[Tiling]:
    """The ranking, in turn with the best tiling of each sort. Neighbours in it share the model's errors."""

    def sort(one: Tiling) -> tuple[int, ...]:
        return one.swap, one.stages > 1, one.resident > 0, one.cols, getattr(one, "warps", 0)

    leaders = {sort(one): one for one in reversed(ranked)}
    turns = zip_longest(ranked, (one for one in ranked if leaders[sort(one)] is one))
    return list(dict.fromkeys(one for pair in turns for one in pair if one))


def _structures(work: Work, tokens: int) -> Iterator[Structure]:
    routing = work.routing
    slots = tokens * routing.top_k
    if work.unsorted and tokens <= MOST_UNSORTED and slots <= max(2 * routing.experts, routing.top_k):
        yield Structure("decode", 0, 16, False)
    # With no router to give the selection a launch, the sort always has one to spare for its scan.
    routers = (False, True) if any(problem.kind == Kind.router for problem in work.sorted) else (True,)
    for (family, height), chunk, fused in product(
        _heights(slots / routing.choices, work.dtype), _sizes(4, 4096, tokens), routers
    ):
        chunks = -(-tokens // chunk)
        # Without a scan launch, every block of the scatter reads every chunk's counts.
        fits = 16 <= chunk <= 128 and chunks <= 1024 if fused and len(routers) > 1 else chunks <= 256
        if fits and (chunk <= 32 or chunks >= 32):
            yield Structure(family, height, chunk, fused)


def _heights(load: float, dtype: DType) -> list[tuple[str, int]]:
    """The row tiles that suit a matrix with so many rows to multiply, each with its family."""
    heights = [("stream", rows) for rows in (16, 32, 64) if rows <= max(16, 8 * load) and load <= 4 * rows]
    return heights + [("tile", rows) for rows in ((64, 128) if dtype.size == 2 else (64,)) if 4 * load >= rows]


@lru_cache(4096)
def _ranked(job: Job, structure: Structure) -> list[tuple[float, TritonTiling]]:
    space = dict.fromkeys(_within(job.target, one) for one in _SPACES[job.problem.kind](job, structure))
    prior = replace(job, constants=PRIOR)
    timed = [(cost(prior, structure, tiling), tiling) for tiling in space]
    return sorted((pair for pair in timed if pair[0] < NEVER), key=lambda pair: pair[0])


def _within(target: Target, tiling: TritonTiling) -> TritonTiling:
    """The nearest tiling that a target takes."""
    if target.matrix != "wgmma":
        # On the other tensor cores, a persistent loop or a wide tile on few warps is apt to spill.
        warps = max(tiling.warps, 8) if tiling.rows * tiling.cols >= 64 * 128 else tiling.warps
        tiling = replace(tiling, warps=warps, resident=0, flatten=False)
    return replace(tiling, box_store=False) if tiling.box_store and not target.tma else tiling


def _sizes(least: int, most: int, extent: int) -> list[int]:
    """Powers of two, without those that an axis this long would shrink to another."""
    top = max(least, min(most, power_of_two(extent)))
    return [1 << n for n in range(least.bit_length() - 1, top.bit_length())]


def _router(job: Job, structure: Structure) -> Tilings:
    hidden, choices, wide = job.main.depth, job.main.cols, job.problem.dtype.size == 4
    if job.tokens <= 8 and not structure.fuse_logits:
        for cols, depth, warps in product((1, 2), _sizes(512, 8192, hidden), (2, 4, 8, 16)):
            if 8 <= job.tokens * cols * depth // (32 * warps) <= _STEP_ELEMENTS or (depth, warps) == (512, 2):
                yield TritonTiling(job.tokens, cols, depth, warps=warps, unroll=min(4, -(-hidden // depth)))
    if job.tokens < 4 and not structure.fuse_logits:
        return
    heights = [structure.chunk] if structure.fuse_logits else _sizes(16, 128, job.tokens)
    splits = [n for n in (1, 2, 4, 8) if n == 1 or (not structure.fuse_logits and hidden % (128 * n) == 0)]
    depths = (32,) if wide else (64, 128, 256)
    for rows, cols, depth, split, warps in product(heights, _sizes(16, 256, choices), depths, splits, (4, 8)):
        fits = rows * cols // (32 * warps) <= (32 if wide else 128) and depth * split <= max(hidden, 64)
        if fits and (warps == 4 or rows * cols >= 64 * 64):
            yield TritonTiling(rows, cols, depth, warps=warps, stages=4, split=split, swap=rows < 64 <= cols)


def _select(job: Job, structure: Structure) -> Tilings:
    width = power_of_two(job.routing.choices)
    each = 8 if job.problem.reads else 32  # scores for each thread; a gradient's scatter keeps several of each
    for rows, warps in product(_sizes(1, 64, min(structure.chunk, job.tokens)), (2, 4, 8)):
        if (warps == 4 or not structure.fuse_logits) and (rows == 1 or rows * max(width, 32) <= 32 * warps * each):
            yield TritonTiling(rows, min(width, 128), warps=warps)


def _count(job: Job, structure: Structure) -> Tilings:
    for cols, depth, unroll in product(_sizes(16, 128, job.routing.experts)[-2:], (16, 8), (4, 1)):
        yield TritonTiling(1, cols, depth, unroll=unroll)


def _scan(job: Job, structure: Structure) -> Tilings:
    for rows, cols, depth, unroll in product((2, 4, 8), (32,), (16, 32, 64), (1, 4)):
        if rows * depth <= 256:
            yield TritonTiling(rows, cols, depth, unroll=unroll)


def _scatter(job: Job, structure: Structure) -> Tilings:
    slots = min(structure.chunk, job.tokens) * job.routing.top_k
    for rows, cols, depth, warps in product(_sizes(16, 128, slots), (16, 32, 64, 128), (16, 32, 64), (2, 4, 8)):
        if max(rows * cols, rows * depth, cols * depth) <= 32 * warps * 16:
            yield TritonTiling(rows, cols, depth, warps=warps, unroll=2)


def _elementwise(job: Job, structure: Structure) -> Tilings:
    problem = job.problem
    held = power_of_two(job.routing.top_k) if problem.combines else max(2, problem.reads + problem.writes)
    for rows, cols, warps in product((1, 2, 4), _sizes(256, 2048, problem.cols), (1, 2, 4, 8)):
        fits = rows * held * cols // (32 * warps) <= 2 * _STEP_ELEMENTS or (rows, cols, warps) == (1, 256, 2)
        if fits and rows <= job.rows and cols >= 128 * warps:
            yield TritonTiling(rows, cols, warps=warps)


def _resident_rows(job: Job, structure: Structure) -> Tilings:
    """A thread holds one vector of 8 from each tensor, or two; more only where a row is too long for that."""
    width = power_of_two(job.problem.cols)
    for rows, warps in product(_sizes(1, 16, job.rows), (1, 2, 4, 8, 16)):
        each = rows * width / (32 * warps)
        if 8 <= each <= 16 or (rows == 1 and ((warps == 1 and each < 8) or (warps == 16 and each > 16))):
            yield TritonTiling(rows, warps=warps)


def _grouped(job: Job, structure: Structure) -> Tilings:
    return _on_matrix_units(job, structure.family, structure.height) if structure.sorts else _few_rows(job)


def _dense(job: Job, structure: Structure) -> Tilings:
    if not structure.sorts and job.tokens <= 8:
        yield from _few_rows(job)
        return
    for family, height in _heights(job.tokens, job.problem.dtype):
        yield from _on_matrix_units(job, family, height)


def _on_matrix_units(job: Job, family: str, rows: int) -> Tilings:
    problem, width, depth, sides = job.problem, job.main.cols, job.main.depth, job.main.accumulators
    heavy = problem.reads > 0  # its epilogue holds several tensors at once, as a backward pass's does
    slices = (8, 4) if heavy else (4, 8) if problem.biased and sides == 1 else (1, 2)
    shares_rows = (job.shares[1] > 0 and job.tokens > rows) or job.load > rows / 2  # several row tiles read one matrix
    if problem.packed and (problem.dtype.size == 2 or job.main.fp8_depth):
        yield from _packed(job, rows, 8 if family == "tile" or shares_rows else 1, slices[0] if heavy else 1)
    elif problem.dtype.size == 4:
        for cols, step in product(_sizes(16, 64, width), (16, 32)):
            if rows * cols * sides <= 64 * 64 or cols == 16:
                yield TritonTiling(rows, cols, step, stages=3, group=8)
    elif width * sides <= LOW_RANK and depth >= 4 * LOW_RANK:
        for step, stages in product((128, 64), (4, 3)):
            yield TritonTiling(rows, max(16, power_of_two(width)), step, stages=stages)
    elif family == "stream":
        widths = _sizes(min(64, 256 // power_of_two(sides)), 64 if heavy else 256 // sides, width)
        for cols, step, stages, resident in product(widths, _sizes(64, 256, depth), (3, 4, 6), (0, 1, 2)):
            tile = TritonTiling(rows, cols, step, stages=stages, swap=True, group=8 if shares_rows else 1)
            yield replace(tile, resident=resident, flatten=resident > 0)
    else:
        widest = max(16, 256 // power_of_two(sides))
        for cols, group, count in product(_sizes(max(16, widest // 2), widest, width), (8, 1), slices):
            options = _large(TritonTiling(rows, cols, 64, group=group, slices=count), sides)
            yield from (one for one in options if not heavy or not one.flatten)


def _packed(job: Job, rows: int, group: int, slices: int) -> Tilings:
    """Weights pass through registers on their way to the matrix units, or else each step's sum does."""
    problem, main = job.problem, job.main
    sides, run, scaled = main.accumulators, main.fp8_depth, any(one.fp8_depth for one in problem.products)
    if run and sides == 1 and not problem.quantises and job.target.matrix == "wgmma":
        rows = min(rows, MATRIX_ROWS)  # warpgroups of one block wait for each other at every step's scaling
    widths = [run] if run and problem.quantises else _sizes(64, 128 if scaled or slices > 1 else 256, main.cols)
    paired, widest = pairs_codes(job), max(one.weight_bytes(problem.dtype) for one in problem.products)
    steps = [run] if run else _sizes(64, 256 if rows < 64 or paired else 64, main.depth)
    for cols, step, warps, stages, resident in product(widths, steps, (4, 8), (3, 4, 6), (0, 1, 2)):
        threads = 32 * warps
        sums, decoded = rows * cols * sides // threads, 0 if run else cols * sides * step // threads
        # An epilogue that quantises holds a whole group of columns, of every expert in the launch.
        needs_eight = rows >= (64 if problem.quantises else 128)
        fits = warps == 8 if needs_eight else 16 * warps <= max(cols, 64)
        # Two blocks of one warpgroup share no barrier, so one decodes while the other multiplies.
        fits |= paired and needs_eight and not scaled and decoded <= 64 and main.weight_bytes(problem.dtype) == widest
        # A scaled step's sums need registers too, and on tcgen05 that spills even with two sides to share them.
        limit = 64 if slices > 1 or (run and (sides == 1 or job.target.matrix == "tcgen05")) else 128
        if fits and sums <= limit and decoded <= 128 and sums + decoded // (1 + paired) <= 192:
            tile = TritonTiling(rows, cols, step, warps=warps, stages=stages, swap=rows < 64)
            yield replace(tile, resident=resident, group=group, slices=slices)


def _large(tile: TritonTiling, sides: int) -> Tilings:
    """The ways to run a tile that fills the matrix units."""
    for warps, stages, resident, box_store in product((8, 4), (4, 3, 5), (1, 2, 0), (False, True)):
        if 64 <= tile.rows * tile.cols * sides // (32 * warps) <= 128 and 16 * warps <= tile.rows:
            for flatten in (True, False) if resident else (False,):
                yield replace(tile, warps=warps, stages=stages, resident=resident, flatten=flatten, box_store=box_store)


def _outer(job: Job, structure: Structure) -> Tilings:
    if job.problem.dtype.size == 4:
        yield TritonTiling(64, 64, 16, stages=3)
        return
    for cols, depth in product(_sizes(128, 256, job.main.cols), _sizes(32, 64, int(job.load))[-1:]):
        # Tiles differ in depth from one expert to the next, so the hardware shares them out best.
        yield from (one for one in _large(TritonTiling(128, cols, depth), 1) if not one.resident)


def _narrow(job: Job, structure: Structure) -> Tilings:
    if job.problem.dtype.size == 4:
        yield TritonTiling(64, 64, 16, stages=3)
        return
    for cols, depth, stages in ((64, 128, 3), (128, 64, 4), (32, 128, 4)):
        yield TritonTiling(64, cols, depth, stages=stages)


def _sum(job: Job, structure: Structure) -> Tilings:
    yield TritonTiling(16, 64, 64, unroll=2)
    yield TritonTiling(16, 128, 32, unroll=4)


def _quantize(job: Job, structure: Structure) -> Tilings:
    yield TritonTiling(32, 32, 64)


def _few_rows(job: Job) -> Tilings:
    yield from _streamed(job)
    if batches(job):
        yield from _batched(job)


def _batched(job: Job) -> Tilings:
    """A product of a few rows, as the diagonal of a product on the matrix units."""
    main, down = job.main, job.problem.kind == Kind.grouped_gemm
    run, slots = run_length(main.depth, main.fp8_depth), power_of_two(job.routing.top_k) if down else 1
    rows = min(job.tokens, 4) if job.shares[1] and not down else 1
    group = power_of_two(job.slots) if job.tokens > 1 else 1
    for cols, runs, warps, stages in product(_sizes(4, 64, main.cols), (1, 2, 4, 8), (4, 8), (3, 4, 6)):
        tall, steps = cols * slots * runs, -(-main.depth // (run * runs))
        fills = 16 * warps <= tall <= 64 * warps // main.accumulators and slots * runs <= max(slots, MATRIX_SIDE)
        if fills and run * runs <= power_of_two(main.depth) and stages <= max(3, steps + 2):
            yield TritonTiling(rows, cols, run * runs, warps=warps, stages=stages, swap=True, group=group)


def _streamed(job: Job) -> Tilings:
    """A product of a few rows, on the ordinary units."""
    problem, width, reach = job.problem, job.main.cols, job.main.depth
    # Every token goes through a block together where that reads a dense matrix once.
    rows = min(job.tokens, 4) if job.shares[1] else 1
    slots = power_of_two(job.routing.top_k) if problem.kind == Kind.grouped_gemm else 1
    across, group = job.main.accumulators * rows * slots, power_of_two(job.slots) if job.tokens > 1 else 1
    # Eight 4-bit codes share one running sum, and a thread needs 32 of them for a whole vector load.
    widest = max(one.weight_bytes(problem.dtype) for one in problem.products)
    words, runs = widest < 1, widest < 2  # and 16 FP8 ones share one too
    for cols, depth, warps in product(_sizes(1, 32, width), _sizes(32, 8192, reach), (2, 4, 8)):
        elements, steps = across * cols * depth // (32 * warps), -(-reach // depth)
        least, most = 16 * (4 if words else 2 if problem.packed else 1), _STEP_ELEMENTS * (1 + (steps == 1 or runs))
        fits = least <= elements <= most and depth >= min(reach, 128) * problem.packed
        if not fits and (cols, depth) != (1, 32):
            continue
        tiling = TritonTiling(rows, cols, depth, warps=warps, group=group)
        unrolled = [replace(tiling, unroll=min(steps, n)) for n in (1, 2, 4, 8) if n * elements <= 256 * (1 + words)]
        staged = [replace(tiling, stages=stages) for stages in (3, 5) if stages <= steps + 1]
        for option in [tiling] if steps == 1 else [*unrolled, *staged]:
            yield option
            if problem.kind == Kind.gather_gemm and steps > 2 and reach % (2 * depth) == 0:
                yield replace(option, split=2)
            if problem.kind == Kind.gather_gemm and job.tokens == 1:
                yield replace(option, resident=16 // warps)


_SPACES: dict[Kind, Callable[[Job, Structure], Tilings]] = {
    Kind.router: _router,
    Kind.select: _select,
    Kind.count: _count,
    Kind.scan: _scan,
    Kind.scatter: _scatter,
    Kind.gemm: _dense,
    Kind.gather_gemm: _grouped,
    Kind.grouped_gemm: _grouped,
    Kind.outer: _outer,
    Kind.narrow: _narrow,
    Kind.combine: _elementwise,
    Kind.map: _elementwise,
    Kind.row: _resident_rows,
    Kind.sum: _sum,
    Kind.quantize: _quantize,
}
