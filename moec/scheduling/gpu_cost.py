"""How long a problem should take on a GPU. Every result is a prediction, in microseconds.

A problem takes about the longest of three times: its bytes from memory; the work of its busiest SM; and its waves of
blocks, each as long as a block's chain of latencies. Registers and shared memory set how many blocks a wave holds.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import ceil
from typing import NamedTuple

from moec.ir.formats import FORMATS
from moec.ir.problem import GROUPED_KINDS, SORT_KINDS, Kind, Problem, Product
from moec.ir.schedule import TritonTiling, power_of_two
from moec.passes.tile.batch_dots import run_length
from moec.passes.tile.match_dots import MATRIX_SIDE
from moec.scheduling.job import Job, Structure

NEVER = float("inf")  # the tiling would spill, or not fit
CLOCK, LANES = 1700, 128  # an SM's cycles in a microsecond, and the threads' instructions that it can issue in each
REGISTERS, BLOCKS = 65536, 32  # of one SM
_RISK_FACTOR = 1.3
_MMA_SUMS = 64  # for each thread; more leave no registers for the operands


class _Blocks(NamedTuple):
    """A problem, as a tiling cuts it."""

    number: float
    resident: int  # on each SM; 0 if one would spill, or not fit
    latency: float  # a block's time with an SM to itself
    busy: float  # how much of that no other block can use
    traffic: float  # all of their bytes from memory and to it
    besides: float = 0.0  # time that overlaps with none of this
    risks: int = 0  # reasons why only a measurement may choose it


@dataclass(frozen=True)
class _Weights:
    """What a weight costs. Instructions are counted in the kernels' SASS."""

    size: float  # bytes
    largest: float  # of any product in the launch
    streamed: float = 2  # instructions, beside its multiplication, on the ordinary units
    decoded: float = 0  # instructions on its way to a matrix unit
    fp8: bool = False  # it is multiplied as it is
    quantizes: bool = False  # what it multiplies is quantised by the same kernel
    paired: bool = False  # it is decoded with its neighbour, in the register that the matrix unit reads
    each_step: float = 0  # a thread's instructions in a step, beside those

    def per_step(self, depth: int) -> float:
        """Each wgmma that reads registers has a fence, a wait and a descriptor of its own."""
        return self.each_step + 6 * self.paired * depth / MATRIX_SIDE

    @staticmethod
    def of(job: Job) -> _Weights:
        problem = job.problem
        sizes, fp8 = [one.weight_bytes(problem.dtype) for one in problem.products], bool(problem.products[0].fp8_depth)
        streamed, decoded = (2, 0) if sizes[0] >= 2 else (2, 4.5 * (not fp8)) if sizes[0] >= 1 else (3.5, 6.5)
        found = _Weights(sizes[0], max(sizes), streamed, decoded, fp8, fp8 and problem.quantises_input)
        form = FORMATS.get(job.main.weights)
        floats = form is not None and form.value is FORMATS["mxfp4"].value  # these codes take more to decode
        found = replace(found, streamed=streamed + 1.1 * floats)
        if form is None or not pairs_codes(job):
            return found
        return replace(found, decoded=3.6 if floats else 2.8 if form.zero_points else 2.0, paired=True, each_step=90)


def pairs_codes(job: Job) -> bool:
    """Whether `pair_codes` takes the main product, once that is on the matrix units."""
    main, dtype = job.main, job.problem.dtype
    return job.target.matrix == "wgmma" and dtype.size == 2 and main.weight_bytes(dtype) < 1 and not main.transposed


def batches(job: Job) -> bool:
    """Whether products of a few rows reach the matrix units with no trip through shared memory for their weights."""
    dtype = job.problem.dtype

    def suits(one: Product) -> bool:
        direct = one.fp8_depth or one.weight_bytes(dtype) == dtype.size or one.weight_bytes(dtype) < 1
        return bool(direct and not one.transposed and run_length(one.depth, one.fp8_depth))

    plain = not job.problem.minor_weights and job.target.matrix == "wgmma" and dtype.size == 2
    return plain and all(map(suits, job.problem.products))


def running_time(job: Job, structure: Structure, tiling: TritonTiling) -> float:
    """Without its launch. Any tiling has one, since a record or another back end may run what the model rules out."""
    blocks = _blocks(job, structure, tiling)
    return _time(job, blocks, max(1, job.counts.blocks_per_sm if job.counts else blocks.resident))


def cost(job: Job, structure: Structure, tiling: TritonTiling) -> float:
    """What tilings and structures are ranked by: the time with any launch that it adds, and a margin for risks."""
    blocks = _blocks(job, structure, tiling)
    if not blocks.resident:
        return NEVER
    time = job.constants.launch * _adds_launch(job, structure) + _time(job, blocks, blocks.resident)
    return time * _RISK_FACTOR**blocks.risks


def _adds_launch(job: Job, structure: Structure) -> bool:
    """As `pack_launches` will find."""
    kind, chunked = job.problem.kind, job.tokens > structure.chunk
    if kind == Kind.select:
        return not structure.fuse_logits
    if kind in (Kind.scan, Kind.scatter):
        return chunked and (structure.fuse_logits or kind == Kind.scatter)
    return kind not in (Kind.count, Kind.quantize)


def _blocks(job: Job, structure: Structure, tiling: TritonTiling) -> _Blocks:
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
        blocks = _products(job, structure, tiling)
        # After a split, the next kernel loads and finishes the parts, and may spill.
        return blocks._replace(besides=blocks.besides + _minor(job), risks=blocks.risks + (tiling.split > 1))
    return _light(job)


def _time(job: Job, blocks: _Blocks, resident: int) -> float:
    each, constants = max(1, ceil(blocks.number / job.target.processors)), job.constants
    waves = each / min(resident, each)
    on_sm = _longer(max(waves, ceil(waves) - 0.5) * blocks.latency, each * blocks.busy, constants.sm_sharpness)
    return _longer(on_sm, _moving(job, blocks.traffic), constants.sharpness) + blocks.besides


def _longer(a: float, b: float, sharpness: float) -> float:
    """A soft maximum: two times that are nearly equal never overlap fully."""
    short, long = sorted((a, b))
    return long and long * (1 + (short / long) ** sharpness) ** (1 / sharpness)


def _moving(job: Job, traffic: float) -> float:
    return 1e6 * traffic / (job.target.bandwidth * job.constants.read_rate)


def _issuing(job: Job, instructions: float) -> float:
    return instructions / (LANES * CLOCK * job.constants.issue_share)


def _counted(job: Job, weights: int) -> float:
    """The instructions that so many weights take, by the audit; 0 if it has not said."""
    return weights * ((job.counts and job.counts.instructions_per_weight) or 0)


def _from_cache(job: Job, size: float) -> float:
    return size / job.constants.cache_gb_per_sm / 1e3


def _light(job: Job) -> _Blocks:
    """One pass over memory. This is the same for every tiling, which leaves them in the order that they are listed."""
    problem = job.problem
    sides = [(job.slots if one.grouped else job.tokens) * (one.cols + one.depth) for one in problem.products]
    latency = job.constants.elementwise_block * (problem.kind != Kind.quantize)  # which runs beside another problem
    return _Blocks(1, 1, latency, 0, (sum(sides) or job.rows * problem.cols * 1.5) * problem.dtype.size)


def _minor(job: Job) -> float:
    """Low-rank terms, which take the tiling of the product that they are added to."""
    if not (weights := job.problem.minor_weights):
        return 0.0
    traffic = (job.experts_hit if job.main.grouped else 1) * weights * job.problem.dtype.size
    return max(_moving(job, traffic), 2e6 * job.rows * weights / job.target.flops)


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


def _routing(job: Job, structure: Structure, tiling: TritonTiling) -> _Blocks:
    kind, routing, chunks = job.problem.kind, job.routing, ceil(job.tokens / structure.chunk)
    chunk, constants = min(structure.chunk, job.tokens), job.constants
    slots, trip = chunk * routing.top_k, constants.cache_trip
    compared: float
    if kind == Kind.select:
        passes = ceil(chunk / tiling.rows)
        spans_warps = tiling.warps > 1 and (routing.choices > 128 or tiling.rows < tiling.warps)
        each = constants.round_across_warps if spans_warps else constants.round
        blocks, compared = chunks, 2 * passes * tiling.rows * routing.choices * routing.top_k
        waiting = passes * (2 * trip + routing.top_k * each)
    elif kind == Kind.count:
        blocks, compared = chunks, slots * routing.experts
        waiting = ceil(routing.experts / tiling.cols) * ceil(slots / tiling.depth / tiling.unroll) * trip
    elif kind == Kind.scan:
        if not _adds_launch(job, structure):
            return _Blocks(1, 1, 0, 0, 0)  # the scatter's blocks do it
        blocks = ceil(chunks / tiling.rows) * ceil(routing.experts / tiling.cols)
        compared = tiling.rows * tiling.cols * chunks
        waiting = ceil(chunks / tiling.depth / tiling.unroll) * trip
    else:
        scanned = 0 if structure.fuse_logits else chunks  # with no scan launch, each block sums the counts itself
        blocks = chunks * ceil(slots / tiling.rows)
        compared = tiling.rows * (slots / 2 + routing.experts + 8 * scanned) + scanned * routing.experts
        waiting = (
            slots / tiling.depth / 2 + ceil(routing.experts / tiling.cols) * (1 + scanned / tiling.depth / 2)
        ) * trip
    busy = 3 * compared / 64 / CLOCK
    return _Blocks(blocks, max(1, 16 // tiling.warps), waiting + busy * max(1.5, 6 / tiling.warps), busy, 0)


def _elementwise(job: Job, tiling: TritonTiling) -> _Blocks:
    problem = job.problem
    cols = power_of_two(problem.cols) if problem.kind == Kind.row else tiling.cols
    tensors = job.routing.top_k + 1 if problem.combines else max(2, problem.reads + problem.writes)
    held = power_of_two(job.routing.top_k) if problem.kind == Kind.combine else min(tensors, 4)
    elements = tiling.rows * held * cols
    resident = _resident(job, tiling, 24 + elements * problem.dtype.size / (128 * tiling.warps))
    blocks = ceil(job.rows / tiling.rows) * ceil(problem.cols / cols)
    traffic: float = job.rows * problem.cols * ((tensors - 1) * problem.dtype.size + _result_bytes(problem))
    traffic *= 1.03 if cols < 256 * tiling.warps else 1  # under 16 bytes a thread
    return _Blocks(blocks, resident, job.constants.elementwise_block, elements / 64 / CLOCK, traffic)


def _result_bytes(problem: Problem) -> int:
    return 1 if problem.quantises else problem.dtype.size


def _router(job: Job, structure: Structure, tiling: TritonTiling) -> _Blocks:
    choices, hidden, row_tiles = job.main.cols, job.main.depth, ceil(job.tokens / tiling.rows) * tiling.split
    traffic = (job.tokens + choices) * hidden * job.problem.dtype.size + 8 * job.tokens * choices * tiling.split
    columns, steps = ceil(choices / tiling.cols), ceil(hidden / tiling.split / tiling.depth)
    if tiling.rows < MATRIX_SIDE:
        loaded = tiling.cols * tiling.depth
        return _streamed(job, tiling, row_tiles * columns, steps, loaded, loaded * tiling.rows, 0.0, traffic)
    blocks, steps = (row_tiles, steps * columns) if structure.fuse_logits else (row_tiles * columns, steps)
    return _multiplied(job, tiling, blocks, steps, tiling.cols, 0, traffic)


def _products(job: Job, structure: Structure, tiling: TritonTiling) -> _Blocks:
    problem, main, (grouped, dense), constants = job.problem, job.main, job.shares, job.constants
    gathers, kind, hit = problem.kind == Kind.gather_gemm, _Weights.of(job), job.experts_hit
    weights = main.cols * main.depth * main.accumulators * kind.size  # the bytes of one of the main product's matrices
    outputs = problem.reads + problem.writes if problem.reads else 1
    traffic = sum(
        (hit if one.grouped else 1) * one.cols * one.depth * main.accumulators * one.weight_bytes(problem.dtype)
        for one in problem.products
    )
    rows, row = job.slots if main.grouped else job.tokens, main.depth * (1 if kind.fp8 else problem.dtype.size)
    traffic += rows * (outputs * main.cols * _result_bytes(problem) + row * (constants.gather_share if gathers else 1))
    traffic *= 1 + constants.run_bytes / (min(tiling.depth, main.depth) * kind.size)
    columns, steps = ceil(main.cols / tiling.cols), ceil(main.depth / tiling.depth / tiling.split)
    width = tiling.cols * main.accumulators
    if tiling.rows >= MATRIX_SIDE and (structure.sorts or not main.grouped):
        height = max(tiling.rows, structure.height * main.grouped)  # several blocks may share a row tile
        tiles = job.row_tiles(height) * (height // tiling.rows)
        if tiling.group == 1 and 3 * weights > job.target.cache_bytes:
            traffic = max(traffic, tiles * weights)  # an expert's next row tile finds its weights gone from the cache
        return _multiplied(job, tiling, tiles * columns, steps, width, outputs, traffic, kind)
    token_tiles, loaded = ceil(job.tokens / tiling.rows), width * tiling.depth
    # Slots that share an expert each load it. The cache serves the repeats while they are few.
    repeats = grouped * (job.slots - hit) * (job.tokens > 4) + dense * (token_tiles - 1)
    traffic += repeats * weights * constants.repeat_share
    if problem.kind == Kind.grouped_gemm:  # a block takes all of its tokens' slots
        loaded *= tiling.rows * power_of_two(job.routing.top_k)
        start = 2 * constants.cache_trip
        return _streamed(job, tiling, token_tiles * columns, steps, loaded, loaded, start, traffic, kind)
    # Each block chooses its own expert first. Persistent ones do so once.
    choice = constants.choice * gathers
    blocks, start = (grouped * job.slots + dense * token_tiles) * tiling.split, choice * (not tiling.resident)
    found = _streamed(job, tiling, blocks * columns, steps, loaded, loaded * tiling.rows, start, traffic, kind)
    return found._replace(besides=choice - start)


def _outer(job: Job, tiling: TritonTiling) -> _Blocks:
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
) -> _Blocks:
    """A product with few rows, on the ordinary units. A step loads `loaded` weights into `held` running sums."""
    threads, size, constants = 32 * tiling.warps, job.problem.dtype.size, job.constants
    inputs = held / tiling.cols  # loaded again by each block of columns
    kind = kind or _Weights(size, size)
    if tiling.swap:
        return _batched(job, tiling, blocks, steps, loaded, start, traffic, kind)
    size = 9 if kind.quantizes else size  # an input that is quantised as it is read comes twice, in fp32
    step, sums = loaded * kind.largest + inputs * size, held / (2 if kind.largest < 1 else 8 if kind.largest < 2 else 1)
    registers = 32 + (sums * (steps > 1) + step * tiling.unroll / 4 + held / 4) / threads
    resident = _resident(job, tiling, registers, step * (tiling.stages - 1))
    # 4-bit codes get their scales through shared memory, and no load is moved ahead of the barriers that this takes.
    trips = ceil(steps / max(tiling.unroll if kind.size >= 1 else 1, tiling.stages - 1))
    latency = start + trips * constants.memory_trip + 2 * constants.cache_trip
    each = kind.streamed + constants.loop_instructions
    each += constants.slot_instructions * (job.problem.kind == Kind.grouped_gemm and tiling.stages == 1)
    instructions = _counted(job, loaded) or each * loaded + held + inputs * (10 if kind.quantizes else 1)
    busy = steps * max(_issuing(job, instructions), _from_cache(job, loaded * kind.size + inputs * size))
    return _Blocks(blocks, resident, latency, busy + constants.block, traffic)


def _batched(
    job: Job, tiling: TritonTiling, blocks: float, steps: int, loaded: int, start: float, traffic: float, kind: _Weights
) -> _Blocks:
    """A product with few rows, as the diagonal of one on the matrix units. A step loads `loaded` weights."""
    threads, constants, run = 32 * tiling.warps, job.constants, run_length(job.main.depth, job.main.fp8_depth)
    inputs = MATRIX_SIDE * run * (5 if kind.quantizes else 1 if kind.fp8 else job.problem.dtype.size)
    sums = MATRIX_SIDE * loaded / run * (1 + kind.fp8)
    registers = 56 + (sums + kind.paired * loaded * 0.6) / threads
    resident = _resident(job, tiling, registers, (loaded * kind.largest + inputs) * min(tiling.stages, steps + 1))
    each_step = (kind.per_step(run) or 60) * threads + kind.quantizes * 8 * MATRIX_SIDE * run
    issuing = _issuing(job, _counted(job, loaded) or (kind.decoded or 0.4) * loaded + each_step)
    busy = max(issuing, _from_cache(job, loaded * kind.size))
    alone = max(busy, issuing + constants.batched_step, constants.memory_trip / (tiling.stages - 1 or 1))
    latency = start + constants.memory_trip + steps * alone + 3 * constants.cache_trip
    # The ordinary units keep up with 16-bit weights, and start sooner.
    return _Blocks(blocks, resident, latency, steps * busy + constants.block, traffic, risks=kind.size >= 2)


def _multiplied(
    job: Job,
    tiling: TritonTiling,
    blocks: float,
    steps: int,
    width: int,
    outputs: int,
    traffic: float,
    kind: _Weights | None = None,
) -> _Blocks:
    """A product on the matrix units, `width` wide, whose epilogue moves `outputs` values for each column."""
    target, size, threads, constants = job.target, job.problem.dtype.size, 32 * tiling.warps, job.constants
    kind = kind or _Weights(size, size)
    inputs, piece = tiling.rows * (1 if kind.fp8 else size), tiling.rows * tiling.cols // tiling.slices
    step, room = ((inputs + width * each) * tiling.depth for each in (kind.size, kind.largest))
    if kind.decoded and any(one.fp8_depth for one in job.problem.products):
        room = max(room, (tiling.rows + 256) * 128)  # the shared expert's FP8 product has tiles of its own
    staging = piece * size * min(outputs, 3) if tiling.box_store else min(piece * size, 32768)
    decoded = width * tiling.depth * bool(kind.decoded)
    # mma takes its operands from registers, which hold a step in place of one buffer.
    synchronous = target.matrix == "mma"
    ring = room * (tiling.stages - synchronous) + decoded * (not kind.paired)
    shared = ring + staging if tiling.flatten else max(ring, staging)
    held = decoded * (0.5 if kind.paired else 0.9)
    registers = 40 + (tiling.rows * width + piece * (max(0, outputs - 1) + kind.fp8) + held) / threads
    resident = _resident(job, tiling, min(registers, 240) if registers < 300 else registers, shared + 64)
    if synchronous and tiling.rows * width > _MMA_SUMS * threads:
        resident = 0
    # With wgmma, a block scales each step's FP8 sum after the product has ended, and only other blocks fill that gap.
    pauses = kind.fp8 and target.matrix == "wgmma"
    slowness = 0.5 if pauses else constants.fp8_factor if kind.fp8 else 1 if size == 2 else 16
    rate = target.flops / 1e6 / target.processors / slowness
    multiply = 2 * max(tiling.rows, 32) * width * tiling.depth / rate * (1 if width >= 256 else constants.narrow_factor)
    counted = _counted(job, width * tiling.depth)
    if kind.decoded:
        multiply += _issuing(job, counted or kind.decoded * decoded + kind.per_step(tiling.depth) * threads)
    busy = max(multiply, _from_cache(job, step)) * (1 if tiling.stages > 3 else constants.shallow_factor)
    alone = max(busy, constants.memory_trip / max(1, tiling.stages - 1))
    if pauses:
        scaling = _issuing(job, counted or width * (2 * tiling.rows + tiling.depth))
        alone = max(alone, multiply + scaling + constants.fp8_step)
    store = constants.box_store_per_kilo if tiling.box_store else constants.store_per_kilo
    ends = constants.flat_tile_start if tiling.flatten else constants.tile_start
    ends += tiling.rows * tiling.cols * max(outputs, 1) / 1024 * store
    if outputs > 1:
        ends += tiling.slices * constants.memory_trip  # each slice waits for the saved values
    # An epilogue near the limit spills for some activations.
    risky = registers > 240 or (outputs > 1 and tiling.resident > 0)
    return _Blocks(blocks, resident, ends + steps * alone, steps * busy, traffic, risks=risky)
