"""Thread-mapped tile statements as TIRx. Each thread holds its share of a named block in an array of registers."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import reduce

from tvm import tirx

from moec.backends.cuda.params import Operand
from moec.backends.cuda.tvm.code import (
    CudaCode,
    address,
    bitcast,
    convert,
    deposited,
    equals,
    int32,
    literal,
    moved,
    ptx,
    read,
    type_name,
)
from moec.backends.cuda.tvm.map_threads import Alignments
from moec.backends.tirx.code import Memory, Value
from moec.ir import tile as t
from moec.ir.dtype import F32, I32, I64, DType
from moec.ir.expr import Call, Const, Expr, Var, const, is_call, walk
from moec.ir.kernel import Store, identity
from moec.ir.tile import Lane, lanes
from moec.ir.warps import WARP_BITS, Bits, Fragment, Mapped, bit_count

_BYTES_IN_FLIGHT = 384  # for each thread

Point = Mapping[Lane, Value]  # for each lane, which of its values a thread is at, among those that it holds


@dataclass(frozen=True)
class Block:
    memory: Memory
    places: Mapping[Lane, Sequence[int]]  # the bit of the array's index that each bit of a point goes to

    def index(self, point: Point) -> Value:
        return sum(deposited(point[lane], bits) for lane, bits in self.places.items() if bits)


@dataclass(frozen=True)
class Team:
    """Threads that run a body together."""

    thread: Value  # its number among them
    threads: int
    barrier: Value
    exchange: Value  # the shared memory through which its warps finish a reduction


def _reads_sums(value: Expr) -> bool:
    """Whether it takes a product's elements one by one."""
    return any(isinstance(node, Fragment) for node in walk(value, into=lambda one: not isinstance(one, t.LaneReduce)))


class BlockEmitter:
    def __init__(self, kernel: t.TileKernel, code: CudaCode, params: Mapping[Operand, Value], team: Team) -> None:
        self.code, self.params, self.team = code, params, team
        self.alignments = Alignments(kernel.body)
        self.named: dict[Expr, Block | Value] = {}
        self.layout: dict[Lane, Bits] = {}
        self.panel: dict[Lane, tuple[Value, int]] = {}  # inside one, a thread's first point of a lane, and how many
        nodes = list(walk(*t.exprs(kernel.body)))
        uses = Counter([*t.exprs(kernel.body), *(arg for node in nodes for arg in node.args)])
        # A fold that is only reduced needs one running value for each thread's share of the lane. Its name is a use.
        self.collapsed = {
            fold: node.var
            for node in nodes
            if isinstance(node, t.LaneReduce) and isinstance(fold := node.args[0], t.Fold) and fold.op == node.op
            if uses[fold] == 2
        }

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer = self.named, self.layout
        self.named = dict(self.named)
        yield
        self.named, self.layout = outer

    def body(self, body: t.Body) -> None:
        for item in body:
            self.statement(item)

    def statement(self, item: t.Statement) -> None:
        match item:
            case Mapped():
                with self.scope():
                    self.layout = dict(item.layout)
                    self.body(item.body)
            case t.If():
                with self.scope(), self.code.when(self.scalar(item.condition)):
                    self.body(item.body)
            case t.For():
                with self.loop(item.var, item.start, item.stop, item.step):
                    self.body(item.body)
            case t.Let():
                self.named.pop(item.value, None)
                self.let(item.name, item.value)
            case t.Accumulate():
                self.accumulate(item)
            case Store(place=t.Flat() as place):
                self.store(place, item.value)
            case t.Sync("barrier"):
                self.barrier()
            case t.Sync("wait"):
                self.code.do("wait_for_earlier_launch")
            case _:
                raise NotImplementedError(type(item))

    @contextmanager
    def loop(self, var: Var, start: Expr, stop: Expr, step: Expr, unroll: int = 1) -> Iterator[None]:
        first, last, stride = map(self.scalar, (start, stop, step))
        with self.scope(), self.code.strided(var.name, first, last, stride, unroll) as self.named[var]:
            yield

    def barrier(self) -> None:
        self.code.do("barrier", self.team.barrier, self.team.threads)

    def held(self, lane: Lane) -> int:
        return 1 << self.layout[lane].count(None)

    def thread_bits(self, shape: Sequence[Lane]) -> list[int]:
        return [bit for lane in shape for bit in self.layout[lane] if bit is not None]

    def first_copy(self, shape: Sequence[Lane], least: int = 0) -> Value:
        """Whether this is the first of the threads that hold the same elements, going by the bits from `least` up."""
        spare = set(range(least, bit_count(self.team.threads))) - set(self.thread_bits(shape))
        return equals(self.team.thread & sum(1 << bit for bit in spare), 0) if spare else tirx.const(True, "bool")

    def block(self, name: str, value: Expr, order: Sequence[Lane]) -> Block:
        places, bits = {}, 0
        for lane in reversed(order):
            places[lane] = range(bits, bits := bits + bit_count(self.held(lane)))
        return Block(self.code.array(name, type_name(value.dtype), 1 << bits), places)

    @contextmanager
    def points(self, shape: Sequence[Lane], step: int = 1) -> Iterator[dict[Lane, Value]]:
        """Loop over a thread's share of the lanes, and over the last one in steps."""
        with ExitStack() as loops:
            steps = {lane: step if lane is shape[-1] else 1 for lane in shape}
            spans = {lane: self.panel.get(lane, (0, self.held(lane))) for lane in shape}
            yield {
                lane: first + loops.enter_context(self.code.unrolled(lane.name, count // steps[lane])) * steps[lane]
                for lane, (first, count) in spans.items()
            }

    def position(self, lane: Lane, point: Point) -> Value:
        moves = [(source, bit) for bit, source in enumerate(self.layout[lane]) if source is not None]
        return int32(moved(self.team.thread, moves) + self.among_held(lane, point))

    def among_held(self, lane: Lane, point: Point) -> Value:
        """How far along the lane the point lies from the thread's first."""
        return deposited(point[lane], [bit for bit, source in enumerate(self.layout[lane]) if source is None])

    def vector(self, access: t.Flat) -> tuple[list[Lane], int]:
        """The access's lanes with the most contiguous one last, and how much of that one instruction moves."""

        def width(lane: Lane) -> int:
            in_registers = next(
                (n for n, bit in enumerate(self.layout[lane]) if bit is not None), len(self.layout[lane])
            )
            return max(1, min(self.alignments.width(access, lane), 1 << in_registers))

        order = sorted(lanes(access), key=width)
        return order, width(order[-1]) if order else 1

    def let(self, name: str, value: Expr) -> None:
        if isinstance(value, t.Flat):
            self.load(name, value)
        elif isinstance(value, t.LaneReduce):
            self.across(name, value)
        elif not lanes(value):
            self.prepare(*value.args)
            self.named[value] = self.code.let(name, self.element(value, {}))
        elif isinstance(value, Call | t.InRange) and not (_reads_sums(value) or self.panel):
            self.prepare(*value.args)
            block = self.block(name, value, lanes(value))
            with self.points(lanes(value)) as point:
                self.code.store(block.memory, block.index(point), self.element(value, point))
            self.named[value] = block
        # Anything else is worked out where it is used, so that an epilogue keeps little beside its accumulators.

    def unnamed(self, *values: Expr) -> Iterator[Expr]:
        """Each node that the values still need, down to those that have names."""
        seen, waiting = set(), list(values)
        while waiting:
            if (value := waiting.pop()) not in self.named and value not in seen:
                seen.add(value)
                yield value
                waiting += () if value in self.named else value.args

    def prepare(self, *values: Expr) -> None:
        """Name the loads and reductions that the values need, which cannot be done one element at a time.

        An exact quotient has a branch, so the assembler would repeat it for each element that uses it.
        """
        for value in self.unnamed(*values):
            if isinstance(value, t.Flat | t.LaneReduce) or is_call(value, "quotient"):
                self.let("term", value)

    def scalar(self, value: Expr) -> Value:
        self.prepare(value)
        return self.element(value, {})

    def element(self, root: Expr, point: Point) -> Value:
        found: dict[Expr, Value] = {}
        uses = Counter(arg for node in self.unnamed(root) for arg in node.args)

        def visit(value: Expr) -> Value:
            if value not in found:
                common = uses[value] > 1 and value.args and value not in self.named
                found[value] = self.code.let("common", compute(value)) if common else compute(value)
            return found[value]

        def compute(value: Expr) -> Value:
            if value in self.named:
                known = self.named[value]
                return read(known.memory, known.index(point)) if isinstance(known, Block) else known
            match value:
                case Const():
                    return literal(value)
                case Lane():
                    return self.position(value, point)
                case t.Part():
                    return self.element(value.args[0], {**point, value.var: value.index})
                case t.Pointer():
                    return self.stepped(self.params[value.buffer], value.args[0], value.buffer.dtype.size, point)
                case t.InRange():
                    return tirx.LT(*map(visit, value.args))
                case Call(op="cast", args=(Call(op="cast", dtype=DType.bfloat16, args=(wide,)),)) if value.dtype == F32:
                    return ptx("float32", "as_bf16", convert(visit(wide), wide.dtype, F32))
                case Call(op="cast"):
                    return convert(visit(value.args[0]), value.args[0].dtype, value.dtype)
                case Call(op="bitcast"):
                    return bitcast(visit(value.args[0]), value.dtype)
                case Call():
                    return self.code.apply(value.op, value.args[-1].dtype, *map(visit, value.args))
            raise NotImplementedError(type(value))

        return visit(root)

    def stepped(self, pointer: Value, count: Expr, size: int, point: Point) -> Value:
        if isinstance(count, Const):
            return pointer + tirx.const(count.value * size, "int64")
        return pointer + convert(self.element(count, point), count.dtype, I64) * tirx.const(size, "int64")

    def location(self, access: Expr, point: Point) -> tuple[Value, Value]:
        """The address of a `Flat` access, and its guard. Along a contiguous lane, one register serves every point."""
        guard, pointer, step = access.args
        size, first, offset = access.dtype.size, dict(point), 0
        for lane in (lane for lane in point if self.alignments.run(pointer.args[0] + step, lane)):
            first[lane], offset = 0, offset + self.among_held(lane, point) * size
        start = self.stepped(self.element(pointer, first), step, size, first)
        return start if isinstance(offset, int) and not offset else ptx("int64", "offset", start, offset), self.element(
            guard, point
        )

    def load(self, name: str, access: t.Flat) -> None:
        self.prepare(*access.args)
        order, width = self.vector(access)
        block = self.block(name, access, order)
        with self.points(order, width) as point:
            into = address(block.memory, block.index(point))
            self.code.do(f"load<{width * access.dtype.size}>", into, *self.location(access, point))
        self.named[access] = block

    def store(self, place: t.Flat, value: Expr) -> None:
        self.prepare(*place.args, value)
        order, width = self.vector(place)
        with self.points(order, width) as point:
            outgoing = self.code.array(f"{place.buffer.name}_out", type_name(value.dtype), width)
            with self.code.unrolled("along", width) as along:
                at = {**point, **{lane: point[lane] + along for lane in order[-1:]}}
                self.code.store(outgoing, along, self.element(value, at))
            where, guard = self.location(place, point)
            wanted = guard & self.first_copy(order)
            self.code.do(f"store<{width * value.dtype.size}>", address(outgoing), where, wanted)

    def accumulate(self, item: t.Accumulate) -> None:
        blocks = {}
        for result, fold in zip(item.results, item.folds, strict=True):
            kept = [lane for lane in lanes(fold) if lane is not self.collapsed.get(fold)]
            block = blocks[fold] = self.block(result.name, fold, kept)
            with self.points(kept) as point:
                self.code.store(block.memory, block.index(point), literal(identity(fold.op, fold.dtype)))
        first = item.folds[0]
        # Unrolling keeps as many loads in flight as a ring of `stages` would, while registers can take them.
        loads = [node for node in walk(*item.folds) if isinstance(node, t.Flat) and first.var in node.free]
        loaded = sum(math.prod(map(self.held, lanes(load))) * load.dtype.size for load in loads)
        unroll = min(max(first.unroll, first.stages - 1), _BYTES_IN_FLIGHT // max(1, loaded))
        with self.loop(first.var, first.args[1], first.args[2], const(first.step), unroll):
            self.body(item.body)
            for fold, block in blocks.items():
                self.prepare(fold.args[0])
                with self.points(lanes(fold)) as point:
                    self.update(block, point, fold, self.element(fold.args[0], point))
        self.named.update(blocks.items())

    def update(self, block: Block, point: Point, node: t.Fold | t.LaneReduce, term: Value) -> None:
        at = block.index(point)
        self.code.store(block.memory, at, self.code.apply(node.op, node.dtype, read(block.memory, at), term))

    def across(self, name: str, node: t.LaneReduce) -> None:
        """Within each thread, then within each warp, and then among warps."""
        self.prepare(node.args[0])
        block = self.named[node] = self.block(name, node, lanes(node))
        with self.points(lanes(node)) as point:
            self.code.store(block.memory, block.index(point), self.element(node.args[0], {**point, node.var: 0}))
            if self.held(node.var) > 1 and node.args[0] not in self.collapsed:
                with self.code.unrolled(node.var.name, self.held(node.var) - 1) as later:
                    self.update(block, point, node, self.element(node.args[0], {**point, node.var: later + 1}))
        self.among_threads(block, node)

    def among_threads(self, block: Block, node: t.LaneReduce) -> None:
        shape, bits, kind = lanes(node), self.thread_bits([node.var]), type_name(node.dtype)
        near, far = [bit for bit in bits if bit < WARP_BITS], [bit for bit in bits if bit >= WARP_BITS]
        with self.points(shape) as point:
            at = block.index(point)
            if node.dtype == I32 and len(near) == WARP_BITS:
                self.code.store(block.memory, at, ptx(kind, f"warp_{node.op}", read(block.memory, at)))
            else:
                for bit in near:
                    self.update(block, point, node, ptx(kind, "swap", read(block.memory, at), 1 << bit))
        if not far:
            return
        kept = self.thread_bits(shape)

        def cell(point: Point, part: Value) -> Value:
            row = block.index(point) * (1 << len(kept)) + moved(self.team.thread, zip(kept, range(32), strict=False))
            return self.team.exchange + (row * (1 << len(far)) + part) * node.dtype.size

        with self.points(shape) as point:
            mine = moved(self.team.thread, zip(far, range(32), strict=False))
            self.code.do("put", cell(point, mine), read(block.memory, block.index(point)))
        self.barrier()
        with self.points(shape) as point:
            own = read(block.memory, block.index(point))  # names the type
            parts = [ptx(kind, "get", cell(point, part), own) for part in range(1 << len(far))]
            total = reduce(lambda a, b: self.code.apply(node.op, node.dtype, a, b), parts)
            self.code.store(block.memory, block.index(point), total)
        self.barrier()
