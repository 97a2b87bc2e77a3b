"""A tile kernel as CUDA C, through TVM. This adds the consumers' `wgmma` loops to the other statements."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain, groupby

from tvm import tirx
from tvm.ir import PointerType

from moec.backends.cuda.launch import IntParam, Param, TensorMapParam
from moec.backends.cuda.params import Operand
from moec.backends.cuda.tvm.blocks import Block, Point
from moec.backends.cuda.tvm.build import NARROW
from moec.backends.cuda.tvm.code import CudaCode, address, equals, int32, ptx, read
from moec.backends.cuda.tvm.map_threads import COPY_BYTES
from moec.backends.cuda.tvm.ring import RingEmitter
from moec.backends.cuda.tvm.shared import BARRIER_BYTES, SharedPlan
from moec.backends.cuda.tvm.specialise_warps import resident_blocks
from moec.backends.tirx.code import Memory, Value
from moec.backends.tirx.internals import cuda_text
from moec.ir import tile as t
from moec.ir.dtype import F32
from moec.ir.expr import Const
from moec.ir.kernel import Store
from moec.ir.warps import (
    MATRIX_DEPTH_BYTES,
    MATRIX_ROWS,
    MOST_MATRIX_COLUMNS,
    SECOND_GROUP,
    Fragment,
    Multiply,
    Scales,
    Side,
    Tile,
    bit_count,
    extent,
)

_DECLARATION = 'extern "C" __global__ void '
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}  # in a matrix descriptor, by the bytes in a row
_SCALED_COLUMNS = 128  # of sums that wait for their scales: 64 registers, which is what fits beside 128 accumulators


@dataclass(frozen=True)
class _Piece:
    """The part of a product that one `wgmma` covers."""

    product: int
    part: int  # which of a warpgroup's blocks of 64 rows
    left: int
    columns: int


def emit(kernel: t.TileKernel, name: str, params: Mapping[Operand, Param], plan: SharedPlan) -> str:
    kinds = {IntParam: "int32", TensorMapParam: PointerType(tirx.TensorMapType())}
    values = {operand: tirx.Var(param.name, kinds.get(type(param), "int64")) for operand, param in params.items()}
    code = CudaCode()
    _Emitter(kernel, code, values, plan).run()
    function = tirx.PrimFunc(list(values.values()), code.finish())
    text = cuda_text(function, name)
    # `setmaxnreg` needs the second bound. Without it, the assembler aims at as many resident blocks as it likes.
    resident = resident_blocks(kernel)
    bounds = f"{plan.threads}, {resident}" if resident else plan.threads
    return (
        f'#include "ptx.cuh"\n\n{_DECLARATION}__launch_bounds__({bounds}) {text.rpartition(_DECLARATION)[2].strip()}\n'
    )


def _known_steps(item: Multiply) -> int:
    return int(item.steps.value) if isinstance(item.steps, Const) else 0


class _Emitter(RingEmitter):
    def statement(self, item: t.Statement) -> None:
        if isinstance(item, Multiply):
            self.multiply(item)
            return
        if isinstance(item, t.For) and item.persistent:
            # A first step ignores its accumulators, but ptxas 12.8 serialises it unless they hold something. So they
            # are cleared once, and not for each tile, unless an epilogue with several results needs their registers.
            crowded = (
                sum(isinstance(one, Store) and isinstance(one.place, t.Box) for one in t.statements(item.body)) > 1
            )
            inside = [one for one in t.statements(item.body) if isinstance(one, Multiply)]
            if len(inside) == 1 and _known_steps(inside[0]) and not (inside[0].scales or crowded):
                self.named.update((fragment, self.accumulator(fragment)) for fragment in inside[0].fragments)
        super().statement(item)

    def accumulator(self, fragment: Fragment) -> Block:
        """Registers run over a pair of columns, rows 8 apart, groups of 8 columns, and then blocks of 64 rows."""
        columns = bit_count(extent(fragment.cols)) - 1
        places, layout = {}, fragment.layout(self.team.threads)
        for side, bits in ((fragment.cols, [0, *range(2, columns)]), (fragment.rows, [1, *range(columns, 32)])):
            for lane in reversed(side):
                held = layout[lane].count(None)
                places[lane], bits = bits[:held], bits[held:]
        return Block(self.zeros(fragment.name, self.registers(fragment)), places)

    def zeros(self, name: str, count: int) -> Memory:
        memory = self.code.array(name, "float32", count)
        with self.code.unrolled("each", count) as each:
            self.code.store(memory, each, tirx.const(0.0, "float32"))
        self.code.do(f"pin<{count}>", address(memory))
        return memory

    def registers(self, fragment: Fragment) -> int:
        return 1 << sum(bits.count(None) for bits in fragment.layout(self.team.threads).values())

    def descriptor(self, slot: Value, tile: Tile, side: Side, first: Value, depth: int) -> Value:
        """For the part of a tile that begins at element `first` of the side, and `depth` of the other dimension."""
        along = tile.row_length
        if tile.outer == side:
            offset = first * tile.row_bytes + depth // along * tile.panel_bytes + depth % along * tile.item
            leading = COPY_BYTES
        else:
            offset, leading = first * (tile.panel_bytes // along) + depth * tile.row_bytes, tile.panel_bytes
        fields = f"{leading}, {8 * tile.row_bytes}, {_SWIZZLE_MODES[tile.row_bytes]}"
        return ptx("uint64", f"descriptor<{fields}>", slot, tile.offset + offset)

    def multiply(self, item: Multiply) -> None:
        code = self.code
        blocks = {fragment: self.named.get(fragment) or self.accumulator(fragment) for fragment in item.fragments}
        self.named.update(blocks.items())
        steps = self.scalar(item.steps)
        if self.teams > 1:  # a new barrier lets a wait for phase 1 through, so the first team starts
            code.do("wait", self.turn + BARRIER_BYTES * self.group, (((read(self.tiles) + 1) >> 1) & 1) ^ 1)
        # With fewer steps than slots, the leader could signal twice before the other had looked once.
        lead = self.lead if _known_steps(item) >= self.plan.slots else 0
        if lead:
            with code.when(equals(self.group, 1)):
                code.do("wait", self.turn, read(self.tiles) & 1)
            code.store(self.tiles, 0, read(self.tiles) + 1)
        consume = self.consume_scaled if item.scales else self.consume
        if item.rows is None or SECOND_GROUP not in self.thread_bits(item.fragments[0].rows):
            consume(item, blocks, steps, lead)
            return
        with code.when(tirx.Or(equals(self.group, 0), self.scalar(item.rows) > MATRIX_ROWS)):
            consume(item, blocks, steps, lead)
        # A warpgroup whose rows are all cut off leaves the matrix units to the other.
        with code.otherwise(), code.strided("step", 0, steps, 1):
            code.do("wait", self.full + BARRIER_BYTES * read(self.slot), read(self.phase))
            code.do("sync_warp")
            code.do("arrive_once", self.empty + BARRIER_BYTES * read(self.slot), tirx.const(True, "bool"))
            self.advance()

    def consume(self, item: Multiply, blocks: Mapping[Fragment, Block], steps: Value, lead: int) -> None:
        """Each step's products are issued before the last one's are waited for, and only then is its slot released."""
        code = self.code
        used = code.variable("used", 0)

        def pin() -> None:
            for fragment, block in blocks.items():
                code.do(f"pin<{self.registers(fragment)}>", address(block.memory))

        with code.strided("step", 0, steps, 1) as step:
            slot = self.filled_slot(item)
            pin()
            code.do("wgmma_fence")
            self.issue(item, blocks, slot, step > 0)
            code.do("wgmma_commit")
            code.do("wgmma_wait<1>")
            pin()
            code.do("arrive_once", self.empty + BARRIER_BYTES * read(used), step > 0)
            self.start_follower(step, lead)
            code.store(used, 0, read(self.slot))
            self.advance()
        self.end_turn()
        code.do("wgmma_wait<0>")
        pin()
        code.do("arrive_once", self.empty + BARRIER_BYTES * read(used), int32(steps) > 0)

    def filled_slot(self, item: Multiply) -> Value:
        self.code.do("wait", self.full + BARRIER_BYTES * read(self.slot), read(self.phase))
        if item.fenced:
            self.code.do("fence_async")
        return self.code.let("start", self.shared + self.plan.slot_bytes * read(self.slot))

    def start_follower(self, step: Value, lead: int) -> None:
        if lead:
            self.code.do("arrive_once", self.turn, tirx.And(equals(self.group, 0), equals(step, lead)))

    def end_turn(self) -> None:
        if self.teams > 1:
            self.code.do("arrive_once", self.turn + BARRIER_BYTES * (self.group ^ 1), tirx.const(True, "bool"))

    def pieces(self, item: Multiply, most_columns: int) -> Iterator[_Piece]:
        for number, (fragment, _, _) in enumerate(item.products):
            columns = extent(fragment.cols)
            for part in range(2 * self.registers(fragment) // columns):
                for left in range(0, columns, most_columns):
                    yield _Piece(number, part, left, min(columns, most_columns))

    def wgmma(self, item: Multiply, piece: _Piece, slot: Value, depth: int, sums: Value, adds: Value) -> None:
        fragment, a, b = item.products[piece.product]
        shared_out = SECOND_GROUP in self.thread_bits(fragment.rows)
        first = MATRIX_ROWS * (2 * piece.part + self.group if shared_out else piece.part)
        transposed = f"{int(a.outer != fragment.rows)}, {int(b.outer != fragment.cols)}"
        self.code.do(
            f"wgmma_{NARROW[item.dtype]}_{piece.columns}<{transposed}>",
            sums,
            self.descriptor(slot, a, fragment.rows, first, depth),
            self.descriptor(slot, b, fragment.cols, piece.left, depth),
            adds,
        )

    def issue(self, item: Multiply, blocks: Mapping[Fragment, Block], slot: Value, started: Value) -> None:
        begun: set[Fragment] = set()
        for number, pieces in groupby(self.pieces(item, MOST_MATRIX_COLUMNS), lambda piece: piece.product):
            fragment, parts = item.products[number][0], list(pieces)
            for depth in _depths(item, number):
                for piece in parts:
                    sums = address(blocks[fragment].memory, piece.part * piece.columns // 2)
                    self.wgmma(
                        item, piece, slot, depth, sums, tirx.const(True, "bool") if fragment in begun else started
                    )
                begun.add(fragment)

    def consume_scaled(self, item: Multiply, blocks: Mapping[Fragment, Block], steps: Value, lead: int) -> None:
        """A step's sums are waited for, scaled and added. The other warpgroup has the matrix units meanwhile."""
        code, pieces = self.code, list(self.pieces(item, _SCALED_COLUMNS))
        widest = max(piece.columns for piece in pieces)
        together = _SCALED_COLUMNS // widest
        batches = [pieces[at : at + together] for at in range(0, len(pieces), together)]
        count = len(batches[0]) * widest // 2
        sums = self.zeros("sums", count)
        with code.strided("step", 0, steps, 1) as step:
            slot = self.filled_slot(item)
            scales = {place: self.read_scales(place) for place in dict.fromkeys(chain(*item.scales))}
            for batch in batches:
                code.do(f"pin<{count}>", address(sums))
                code.do("wgmma_fence")
                for number, piece in enumerate(batch):
                    for depth in _depths(item, piece.product):
                        into = address(sums, number * widest // 2)
                        self.wgmma(item, piece, slot, depth, into, tirx.const(depth > 0, "bool"))
                code.do("wgmma_commit")
                code.do("wgmma_wait<0>")
                code.do(f"pin<{count}>", address(sums))
                if batch is batches[-1]:
                    code.do("arrive_once", self.empty + BARRIER_BYTES * read(self.slot), tirx.const(True, "bool"))
                for number, piece in enumerate(batch):
                    fragment, factors = item.products[piece.product][0], item.scales[piece.product]
                    self.promote(fragment, piece, sums, number * widest // 2, [scales[one] for one in factors])
            self.start_follower(step, lead)
            self.advance()
        self.end_turn()

    def read_scales(self, place: Scales) -> Callable[[Point], Value]:
        """Take this thread's scales from the slot, and give the one that goes with an element."""
        code, shape = self.code, () if place.lane is None else (place.lane,)
        # The elements that a thread holds of one run share a scale.
        alike = sum(self.layout[lane][: bit_count(place.run)].count(None) for lane in shape)
        held = code.array("scale", "float32", math.prod(map(self.held, shape)) >> alike)

        def index(point: Point) -> Value:
            return sum(point[lane] >> alike for lane in shape)

        with self.points(shape, 1 << alike) as point:
            at = sum(F32.size * (self.position(lane, point) >> bit_count(place.run)) for lane in shape)
            code.store(held, index(point), ptx("float32", "get", self.scales_at(place) + at, tirx.const(0, "float32")))
        return lambda point: read(held, index(point))

    def promote(
        self, fragment: Fragment, piece: _Piece, sums: Memory, start: int, scales: Sequence[Callable[[Point], Value]]
    ) -> None:
        code, block, (row,), (col,) = self.code, self.named[fragment], fragment.rows, fragment.cols
        with code.unrolled("each", piece.columns // 2) as each:
            point = {row: 2 * piece.part + (each >> 1 & 1), col: piece.left // 4 + (each >> 2) * 2 + (each & 1)}
            term = tirx.Mul(read(sums, start + each), reduce(tirx.Mul, [scale(point) for scale in scales]))
            code.store(block.memory, block.index(point), tirx.Add(read(block.memory, block.index(point)), term))


def _depths(item: Multiply, product: int) -> range:
    """Where each `wgmma` of a step begins."""
    fragment, a, _ = item.products[product]
    return range(0, a.size // a.item // extent(fragment.rows), MATRIX_DEPTH_BYTES // a.item)
