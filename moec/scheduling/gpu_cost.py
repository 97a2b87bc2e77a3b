"""How long a problem should take on a GPU. Every result is a prediction.

A launch takes about the longest of three times: its bytes from memory; the work of its busiest SM; and its waves of
blocks, each as long as a block's chain of latencies. Registers and shared memory set how many blocks a wave holds.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil

from moec.ir.problem import GROUPED_KINDS, SORT_KINDS, Kind, Problem
from moec.ir.schedule import TritonTiling, power_of_two
from moec.passes.tile.match_dots import MATRIX_SIDE
from moec.scheduling.job import Job, Structure

NEVER = float("inf")  # the tiling would spill, or not fit
CLOCK = 1.7e9
REGISTERS, BLOCKS = 65536, 32  # of one SM
_MMA_SUMS = 64  # for each thread; more leave no registers for the operands

# Estimates, in microseconds unless the name says otherwise.
FIT = {
    "launch": 1.5,
    "memory_trip": 1.0,
    "cache_trip": 0.25,
    "choice": 2.2,  # a block of the decode family choosing its expert
    "block": 0.18,  # of an SM's time
    "round": 0.12,
    "round_across_warps": 0.3,
    "tile_start": 2.5,
    "flat_tile_start": 0.5,
    "store_per_kilo": 0.08,
    "box_store_per_kilo": 0.05,
    "cache_gb_per_sm": 48.0,
    "narrow_factor": 1.12,  # for a product under 256 wide, which shared memory cannot feed at the full rate
    "shallow_factor": 1.03,  # for three buffers, against four
    "run_bytes": 8.0,  # what starting a new run of addresses costs memory
    "repeat_share": 0.4,
    "risk_factor": 1.3,
    "fp8_factor": 0.8,  # the time of FP8 products with a scale for each step, against bf16's
    "sharpness": 4.0,  # of the maximum over the three times
}


@dataclass(frozen=True)
class _Weights:
    """What a weight costs. Instructions are counted in the kernels' SASS."""

    size: float  # bytes
    largest: float  # of any product in the launch
    streamed: float = 2  # instructions, beside its multiplication, on the ordinary units
    decoded: float = 0  # instructions on its way to a matrix unit
    fp8: bool = False  # it is multiplied as it is
    quantizes: bool = False  # what it multiplies is quantised by the same kernel

    @staticmethod
    def of(problem: Problem) -> _Weights:
        sizes, fp8 = [one.weight_bytes(problem.dtype) for one in problem.products], bool(problem.products[0].fp8_depth)
        streamed, decoded = (2, 0) if sizes[0] >= 2 else (3.5, 4.5 * (not fp8)) if sizes[0] >= 1 else (3.5, 6.5)
        return _Weights(sizes[0], max(sizes), streamed, decoded, fp8, fp8 and problem.quantises_input)


def _fit(name: str) -> float:
    return FIT[name] * 1e-6


def seconds(job: Job, structure: Structure, tiling: TritonTiling) -> float:
    kind = job.problem.kind
    if kind == Kind.select or kind in SORT_KINDS:
        return _routing(job, structure, tiling)
    if kind in (Kind.combine, Kind.map, Kind.row):
        return _elementwise(job, tiling)
    if kind == Kind.router:
        return _router(job, structure, tiling)
    if kind == Kind.outer:
        return _outer(job, tiling)
    if kind in (Kind.gemm, *GROUPED_KINDS):
        # After a split, the next kernel loads and finishes the parts, and may spill, so only measurement may choose it.
        return _products(job, structure, tiling) * (FIT["risk_factor"] if tiling.split > 1 else 1) + _minor(job)
    return _light(job)


def _light(job: Job) -> float:
    """One pass over memory. This is the same for every tiling, which leaves them in the order that they are listed."""
    problem = job.problem
    sides = [(job.slots if one.grouped else job.tokens) * (one.cols + one.depth) for one in problem.products]
    traffic = (sum(sides) or job.rows * problem.cols * 1.5) * problem.dtype.size
    return _fit("launch") * (problem.kind != Kind.quantize) + traffic / job.target.bandwidth


def _minor(job: Job) -> float:
    """Low-rank terms, which take the tiling of the product that they are added to."""
    weights, target = job.problem.minor_weights, job.target
    traffic = (job.routing.experts_hit(job.tokens) if job.main.grouped else 1) * weights * job.problem.dtype.size
    return max(traffic / target.bandwidth, 2 * job.rows * weights / target.flops)


def _launch(job: Job, blocks: float, resident: int, latency: float, busy: float, traffic: float) -> float:
    """`latency` is a block's time with an SM to itself, and `busy` how much of that no other block can use."""
    each, power = ceil(blocks / job.target.processors), FIT["sharpness"]
    waves = each / min(resident, each)
    times = (max(waves, ceil(waves) - 0.5) * latency, each * busy, traffic / job.target.bandwidth)
    return _fit("launch") + sum(time**power for time in times) ** (1 / power)


def _resident(job: Job, tiling: TritonTiling, registers: float, shared: float = 0) -> int:
    threads = 32 * tiling.warps
    if registers > 240 or shared > job.target.shared_bytes:
        return 0
    fits = min(
        BLOCKS,
        job.target.processor_threads // threads,
        int(REGISTERS / (threads * registers)),
        int(job.target.shared_bytes / (shared + 1024)),
    )
    return (tiling.resident or fits) if tiling.resident <= fits else 0


def _routing(job: Job, structure: Structure, tiling: TritonTiling) -> float:
    kind, routing, chunks = job.problem.kind, job.routing, ceil(job.tokens / structure.chunk)
    chunk = min(structure.chunk, job.tokens)
    slots, trip = chunk * routing.top_k, _fit("cache_trip")
    compared: float
    if kind == Kind.select:
        passes, spans_warps = (
            ceil(chunk / tiling.rows),
            tiling.warps > 1 and (routing.choices > 128 or tiling.rows < tiling.warps),
        )
        blocks, compared, shares_launch = (
            chunks,
            2 * passes * tiling.rows * routing.choices * routing.top_k,
            structure.fuse_logits,
        )
        waiting = passes * (2 * trip + routing.top_k * _fit("round_across_warps" if spans_warps else "round"))
    elif kind == Kind.count:
        blocks, compared, shares_launch = chunks, slots * routing.experts, True
        waiting = ceil(routing.experts / tiling.cols) * ceil(slots / tiling.depth / tiling.unroll) * trip
    elif kind == Kind.scan:
        if chunks == 1 or not structure.fuse_logits:
            return 0.0  # the scatter's blocks do it
        blocks = ceil(chunks / tiling.rows) * ceil(routing.experts / tiling.cols)
        compared, shares_launch = tiling.rows * tiling.cols * chunks, False
        waiting = ceil(chunks / tiling.depth / tiling.unroll) * trip
    else:
        scanned = 0 if structure.fuse_logits else chunks  # with no scan launch, each block sums the counts itself
        blocks, shares_launch = chunks * ceil(slots / tiling.rows), chunks == 1
        compared = tiling.rows * (slots / 2 + routing.experts + 8 * scanned) + scanned * routing.experts
        waiting = (
            slots / tiling.depth / 2 + ceil(routing.experts / tiling.cols) * (1 + scanned / tiling.depth / 2)
        ) * trip
    busy = 3 * compared / 64 / CLOCK
    total = _launch(job, blocks, max(1, 16 // tiling.warps), waiting + busy * max(1.5, 6 / tiling.warps), busy, 0)
    return total - _fit("launch") * shares_launch


def _elementwise(job: Job, tiling: TritonTiling) -> float:
    problem = job.problem
    cols = power_of_two(problem.cols) if problem.kind == Kind.row else tiling.cols
    tensors = job.routing.top_k + 1 if problem.combines else max(2, problem.reads + problem.writes)
    held = power_of_two(job.routing.top_k) if problem.kind == Kind.combine else min(tensors, 4)
    elements = tiling.rows * held * cols
    resident = _resident(job, tiling, 24 + elements * problem.dtype.size / (128 * tiling.warps))
    blocks = ceil(job.rows / tiling.rows) * ceil(problem.cols / cols)
    traffic: float = job.rows * tensors * problem.cols * problem.dtype.size
    traffic *= 1.03 if cols < 256 * tiling.warps else 1  # under 16 bytes a thread
    busy = elements / 64 / CLOCK
    return _launch(job, blocks, resident, 2 * _fit("memory_trip"), busy, traffic) if resident else NEVER


def _router(job: Job, structure: Structure, tiling: TritonTiling) -> float:
    choices, hidden, row_tiles = job.main.cols, job.main.depth, ceil(job.tokens / tiling.rows) * tiling.split
    traffic = (job.tokens + choices) * hidden * job.problem.dtype.size + 8 * job.tokens * choices * tiling.split
    columns, steps = ceil(choices / tiling.cols), ceil(hidden / tiling.split / tiling.depth)
    if tiling.rows < MATRIX_SIDE:
        loaded = tiling.cols * tiling.depth
        return _streamed(job, tiling, row_tiles * columns, steps, loaded, loaded * tiling.rows, 0.0, traffic)
    blocks, steps = (row_tiles, steps * columns) if structure.fuse_logits else (row_tiles * columns, steps)
    return _multiplied(job, tiling, blocks, steps, tiling.cols, 0, traffic)


def _products(job: Job, structure: Structure, tiling: TritonTiling) -> float:
    problem, main, (grouped, dense) = job.problem, job.main, job.shares
    gathers, kind, hit = problem.kind == Kind.gather_gemm, _Weights.of(problem), job.routing.experts_hit(job.tokens)
    weights = main.cols * main.depth * main.accumulators * kind.size  # the bytes of one of the main product's matrices
    outputs = problem.reads + problem.writes if problem.reads else 1
    traffic = sum(
        (hit if one.grouped else 1) * one.cols * one.depth * main.accumulators * one.weight_bytes(problem.dtype)
        for one in problem.products
    )
    rows = job.slots if main.grouped else job.tokens
    traffic += rows * (outputs * main.cols + main.depth * (not gathers)) * problem.dtype.size
    traffic *= 1 + FIT["run_bytes"] / (min(tiling.depth, main.depth) * kind.size)
    columns, steps = ceil(main.cols / tiling.cols), ceil(main.depth / tiling.depth / tiling.split)
    width = tiling.cols * main.accumulators
    if tiling.rows >= MATRIX_SIDE and (structure.sorts or not main.grouped):
        tiles = job.row_tiles(tiling.rows)
        if tiling.group == 1 and 3 * weights > job.target.cache_bytes:
            traffic = max(traffic, tiles * weights)  # an expert's next row tile finds its weights gone from the cache
        return _multiplied(job, tiling, tiles * columns, steps, width, outputs, traffic, kind)
    token_tiles, loaded = ceil(job.tokens / tiling.rows), width * tiling.depth
    # Slots that share an expert each load it. The cache serves the repeats while they are few.
    repeats = grouped * (job.slots - hit) * (job.tokens > 4) + dense * (token_tiles - 1)
    traffic += repeats * weights * FIT["repeat_share"]
    if problem.kind == Kind.grouped_gemm:  # a block takes all of its tokens' slots
        loaded *= tiling.rows * power_of_two(job.routing.top_k)
        return _streamed(
            job, tiling, token_tiles * columns, steps, loaded, loaded, 2 * _fit("cache_trip"), traffic, kind
        )
    # Each block chooses its own expert first. Persistent ones do so once.
    choice = _fit("choice") * gathers
    blocks, start = (grouped * job.slots + dense * token_tiles) * tiling.split, choice * (not tiling.resident)
    return (
        _streamed(job, tiling, blocks * columns, steps, loaded, loaded * tiling.rows, start, traffic, kind)
        + choice
        - start
    )


def _outer(job: Job, tiling: TritonTiling) -> float:
    """A dense product's tiles are deeper than the main one's, and count as so many more of those."""
    blocks = traffic = 0.0
    for one in job.problem.products:
        matrices, rows = (job.routing.experts, job.slots) if one.grouped else (1, job.tokens)
        depth = 1 if one.grouped == job.main.grouped else max(1, job.tokens / job.load)
        blocks += matrices * depth * ceil(one.depth / tiling.rows) * ceil(one.cols / tiling.cols)
        traffic += (matrices * one.depth + rows) * one.cols * job.problem.dtype.size
    return _multiplied(job, tiling, blocks, ceil(job.load / tiling.depth + 0.5), tiling.cols, 1, traffic)


def _streamed(
    job: Job,
    tiling: TritonTiling,
    blocks: float,
    steps: int,
    loaded: int,
    held: int,
    start: float,
    traffic: float,
    kind: _Weights | None = None,
) -> float:
    """A product with few rows, on the ordinary units. A step loads `loaded` weights into `held` running sums."""
    threads, size = 32 * tiling.warps, job.problem.dtype.size
    inputs = held / tiling.cols  # loaded again by each block of columns
    kind = kind or _Weights(size, size)
    size = 9 if kind.quantizes else size  # an input that is quantised as it is read comes twice, in fp32
    step, sums = loaded * kind.largest + inputs * size, held / (2 if kind.largest < 1 else 1)
    registers = 32 + (sums * (steps > 1) + step * tiling.unroll / 4 + held / 4) / threads
    resident = _resident(job, tiling, registers, step * (tiling.stages - 1))
    latency = start + ceil(steps / max(tiling.unroll, tiling.stages - 1)) * _fit("memory_trip") + 2 * _fit("cache_trip")
    cache = (loaded * kind.size + inputs * size) / FIT["cache_gb_per_sm"] / 1e9
    instructions = kind.streamed * loaded + held + inputs * (10 if kind.quantizes else 1)
    busy = steps * max(instructions / 128 / CLOCK, cache) + _fit("block")
    return _launch(job, blocks, resident, latency, busy, traffic) if resident else NEVER


def _multiplied(
    job: Job,
    tiling: TritonTiling,
    blocks: float,
    steps: int,
    width: int,
    outputs: int,
    traffic: float,
    kind: _Weights | None = None,
) -> float:
    """A product on the matrix units, `width` wide, whose epilogue moves `outputs` values for each column."""
    target, size, threads = job.target, job.problem.dtype.size, 32 * tiling.warps
    kind = kind or _Weights(size, size)
    inputs, piece = tiling.rows * (1 if kind.fp8 else size), tiling.rows * tiling.cols // tiling.slices
    step, room = ((inputs + width * each) * tiling.depth for each in (kind.size, kind.largest))
    if (
        any(one.fp8_depth for one in job.problem.products) and kind.decoded
    ):  # the shared expert's FP8 product has tiles of its own
        room = max(room, (tiling.rows + 256) * 128)
    staging = piece * size * min(outputs, 3) if tiling.box_store else min(piece * size, 32768)
    decoded = width * tiling.depth * bool(kind.decoded)
    # mma takes its operands from registers, which hold a step in place of one buffer.
    synchronous = target.matrix == "mma"
    ring = room * (tiling.stages - synchronous) + decoded
    shared = ring + staging if tiling.flatten else max(ring, staging)
    registers = 40 + (tiling.rows * width + piece * (max(0, outputs - 1) + kind.fp8) + decoded * 0.9) / threads
    if synchronous and tiling.rows * width > _MMA_SUMS * threads:
        return NEVER
    # An epilogue near the limit spills for some activations, so only measurement may choose it.
    risk = FIT["risk_factor"] if registers > 240 or (outputs > 1 and tiling.resident) else 1
    resident = _resident(job, tiling, min(registers, 240) if registers < 300 else registers, shared + 64)
    rate = target.flops / target.processors / (FIT["fp8_factor"] if kind.fp8 else 1 if size == 2 else 16)
    multiply = 2 * max(tiling.rows, 32) * width * tiling.depth / rate * (1 if width >= 256 else FIT["narrow_factor"])
    multiply += kind.decoded * decoded / 128 / CLOCK
    busy = max(multiply, step / FIT["cache_gb_per_sm"] / 1e9) * (1 if tiling.stages > 3 else FIT["shallow_factor"])
    stores = (
        tiling.rows
        * tiling.cols
        * max(outputs, 1)
        / 1024
        * _fit("box_store_per_kilo" if tiling.box_store else "store_per_kilo")
    )
    ends = _fit("flat_tile_start" if tiling.flatten else "tile_start") + stores
    if outputs > 1:
        ends += tiling.slices * _fit("memory_trip")  # each slice waits for the saved values
    latency = ends + steps * max(busy, _fit("memory_trip") / (tiling.stages - 1))
    return _launch(job, blocks, resident, latency, steps * busy, traffic) * risk if resident else NEVER
