"""How long a stage should take on Hopper. Every result is a prediction, and is used only to rank.

A launch takes about the longest of three times: its bytes from memory; the work of its busiest SM; and its waves of
blocks, each as long as a block's chain of latencies. Registers and shared memory set how many blocks a wave holds.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil

from moec.ir.schedule import Tiling, power_of_two
from moec.passes.tile.match_dots import MATRIX_SIDE
from moec.scheduling.job import Job, Structure
from moec.scheduling.shape import Shape

NEVER = float("inf")  # the tiling would spill, or not fit
CLOCK = 1.7e9
REGISTERS, THREADS, BLOCKS = 65536, 2048, 32  # of one SM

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
    def of(shape: Shape, stage: str) -> _Weights:
        size, fp8 = shape.weight_bytes, bool(shape.product_depth)
        streamed, decoded = (2, 0) if size >= 2 else (3.5, 4.5 * (not fp8)) if size >= 1 else (3.5, 6.5)
        return _Weights(size, max(size, shape.shared_weight_bytes), streamed, decoded, fp8, fp8 and stage == "down")


def _fit(name: str) -> float:
    return FIT[name] * 1e-6


def seconds(job: Job, structure: Structure, stage: str, tiling: Tiling) -> float:
    if stage in ("select", "count", "scan", "scatter"):
        return _routing(job, structure, stage, tiling)
    if stage == "combine":
        return _combine(job, tiling)
    if stage == "up" and tiling.split > 1:
        # The down kernel then loads and finishes the parts, and may spill, so only measurement may choose this.
        return _experts(job, structure, stage, tiling) * FIT["risk_factor"]
    if stage == "outer":
        return _outer(job, tiling)
    if stage in ("steer", "sum"):
        return 0.0  # small, and left in the order that they are listed
    return _logits(job, structure, tiling) if stage == "logits" else _experts(job, structure, stage, tiling)


def _launch(job: Job, blocks: float, resident: int, latency: float, busy: float, traffic: float) -> float:
    """`latency` is a block's time with an SM to itself, and `busy` how much of that no other block can use."""
    each, power = ceil(blocks / job.target.processors), FIT["sharpness"]
    waves = each / min(resident, each)
    times = (max(waves, ceil(waves) - 0.5) * latency, each * busy, traffic / job.target.bandwidth)
    return _fit("launch") + sum(time**power for time in times) ** (1 / power)


def _resident(job: Job, tiling: Tiling, registers: float, shared: float = 0) -> int:
    threads = 32 * tiling.warps
    if registers > 240 or shared > job.target.shared_bytes:
        return 0
    fits = min(
        BLOCKS,
        THREADS // threads,
        int(REGISTERS / (threads * registers)),
        int(job.target.shared_bytes / (shared + 1024)),
    )
    return (tiling.resident or fits) if tiling.resident <= fits else 0


def _routing(job: Job, structure: Structure, stage: str, tiling: Tiling) -> float:
    shape, chunks = job.shape, ceil(job.tokens / structure.chunk)
    chunk = min(structure.chunk, job.tokens)
    slots, trip = chunk * shape.top_k, _fit("cache_trip")
    compared: float
    if stage == "select":
        passes, spans_warps = (
            ceil(chunk / tiling.rows),
            tiling.warps > 1 and (shape.choices > 128 or tiling.rows < tiling.warps),
        )
        blocks, compared, shares_launch = (
            chunks,
            2 * passes * tiling.rows * shape.choices * shape.top_k,
            structure.fuse_logits,
        )
        waiting = passes * (2 * trip + shape.top_k * _fit("round_across_warps" if spans_warps else "round"))
    elif stage == "count":
        blocks, compared, shares_launch = chunks, slots * shape.experts, True
        waiting = ceil(shape.experts / tiling.cols) * ceil(slots / tiling.depth / tiling.unroll) * trip
    elif stage == "scan":
        blocks = ceil(chunks / tiling.rows) * ceil(shape.experts / tiling.cols)
        compared, shares_launch = tiling.rows * tiling.cols * chunks, False
        waiting = ceil(chunks / tiling.depth / tiling.unroll) * trip
    else:
        scanned = 0 if structure.fuse_logits else chunks  # with no scan launch, each block sums the counts itself
        blocks, shares_launch = chunks * ceil(slots / tiling.rows), chunks == 1
        compared = tiling.rows * (slots / 2 + shape.experts + 8 * scanned) + scanned * shape.experts
        waiting = (
            slots / tiling.depth / 2 + ceil(shape.experts / tiling.cols) * (1 + scanned / tiling.depth / 2)
        ) * trip
    busy = 3 * compared / 64 / CLOCK
    total = _launch(job, blocks, max(1, 16 // tiling.warps), waiting + busy * max(1.5, 6 / tiling.warps), busy, 0)
    return total - _fit("launch") * shares_launch


def _combine(job: Job, tiling: Tiling) -> float:
    shape = job.shape
    elements = tiling.rows * power_of_two(shape.top_k) * tiling.cols
    resident = _resident(job, tiling, 24 + elements * shape.dtype.size / (128 * tiling.warps))
    blocks = ceil(job.tokens / tiling.rows) * ceil(shape.hidden / tiling.cols)
    traffic: float = job.tokens * (shape.top_k + 1) * shape.hidden * shape.dtype.size
    traffic *= 1.03 if tiling.cols < 256 * tiling.warps else 1  # under 16 bytes a thread
    return (
        _launch(job, blocks, resident, 2 * _fit("memory_trip"), elements / 64 / CLOCK, traffic) if resident else NEVER
    )


def _logits(job: Job, structure: Structure, tiling: Tiling) -> float:
    shape, row_tiles = job.shape, ceil(job.tokens / tiling.rows) * tiling.split
    traffic = (
        job.tokens + shape.choices
    ) * shape.hidden * shape.dtype.size + 8 * job.tokens * shape.choices * tiling.split
    columns, steps = ceil(shape.choices / tiling.cols), ceil(shape.hidden / tiling.split / tiling.depth)
    if tiling.rows < MATRIX_SIDE:
        loaded = tiling.cols * tiling.depth
        return _streamed(job, tiling, row_tiles * columns, steps, loaded, loaded * tiling.rows, 0.0, traffic)
    blocks, steps = (row_tiles, steps * columns) if structure.fuse_logits else (row_tiles * columns, steps)
    return _multiplied(job, tiling, blocks, steps, tiling.cols, 0, traffic)


def _experts(job: Job, structure: Structure, stage: str, tiling: Tiling) -> float:
    shape, size, sides = job.shape, job.shape.dtype.size, job.accumulators(stage)
    width, depth = job.sides(stage)
    kind = _Weights.of(shape, stage)
    shared, weights = shape.shared / shape.inner, width * depth * sides * kind.size  # it counts as so many experts
    outputs = 2 * shape.halves + 1 if shape.backward and stage == "up" else 1  # with the saved values that it reads
    traffic = (shape.experts_hit(job.tokens) + shared * shape.shared_weight_bytes / kind.size) * weights
    traffic += job.slots * (outputs * width + depth * (stage == "down")) * size
    traffic *= 1 + FIT["run_bytes"] / (min(tiling.depth, depth) * kind.size)
    columns, steps = ceil(width / tiling.cols), ceil(depth / tiling.depth / tiling.split)
    if structure.family == "decode":
        token_tiles, loaded = ceil(job.tokens / tiling.rows), tiling.cols * tiling.depth * sides
        if stage == "up":
            blocks, start = (job.slots + token_tiles * shared) * tiling.split, _fit("choice") * (not tiling.resident)
            held = loaded * tiling.rows
        else:
            blocks, start = token_tiles, 2 * _fit("cache_trip")
            loaded = held = loaded * tiling.rows * power_of_two(shape.top_k)
        # Slots that share an expert each load it. The cache serves the repeats while they are few.
        traffic += (job.slots - shape.experts_hit(job.tokens)) * weights * FIT["repeat_share"] * (job.tokens > 4)
        traffic += (token_tiles - 1) * shared * weights * FIT["repeat_share"]
        return _streamed(job, tiling, blocks * columns, steps, loaded, held, start, traffic, kind) + (
            _fit("choice") - start
        ) * (stage == "up")
    tiles = job.row_tiles(tiling.rows) + ceil(job.tokens / tiling.rows) * shared
    if tiling.group == 1 and 3 * weights > job.target.cache_bytes:
        traffic = max(traffic, tiles * weights)  # an expert's next row tile finds its weights gone from the cache
    return _multiplied(job, tiling, tiles * columns, steps, tiling.cols * sides, outputs, traffic, kind)


def _outer(job: Job, tiling: Tiling) -> float:
    shape = job.shape
    matrices = shape.experts * (shape.halves + 1)
    blocks = matrices * ceil(shape.hidden / tiling.rows) * ceil(shape.inner / tiling.cols)
    traffic = (matrices * shape.hidden * shape.inner + (shape.halves + 1) * job.slots * shape.inner) * shape.dtype.size
    return _multiplied(job, tiling, blocks, ceil(job.load / tiling.depth + 0.5), tiling.cols, 1, traffic)


def _streamed(
    job: Job,
    tiling: Tiling,
    blocks: float,
    steps: int,
    loaded: int,
    held: int,
    start: float,
    traffic: float,
    kind: _Weights | None = None,
) -> float:
    """A product with few rows, on the ordinary units. A step loads `loaded` weights into `held` running sums."""
    threads, size = 32 * tiling.warps, job.shape.dtype.size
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
    tiling: Tiling,
    blocks: float,
    steps: int,
    width: int,
    outputs: int,
    traffic: float,
    kind: _Weights | None = None,
) -> float:
    """A product on the matrix units, `width` wide, whose epilogue moves `outputs` values for each column."""
    target, size, threads = job.target, job.shape.dtype.size, 32 * tiling.warps
    kind = kind or _Weights(size, size)
    inputs, piece = tiling.rows * (1 if kind.fp8 else size), tiling.rows * tiling.cols // tiling.slices
    step, room = ((inputs + width * each) * tiling.depth for each in (kind.size, kind.largest))
    if job.shape.fp8_products and kind.decoded:  # the shared expert's FP8 product has tiles of its own
        room = max(room, (tiling.rows + 256) * 128)
    staging = piece * size * min(outputs, 3) if tiling.box_store else min(piece * size, 32768)
    decoded = width * tiling.depth * bool(kind.decoded)
    ring = room * tiling.stages + decoded
    shared = ring + staging if tiling.flatten else max(ring, staging)
    registers = 40 + (tiling.rows * width + piece * (max(0, outputs - 1) + kind.fp8) + decoded * 0.9) / threads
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
