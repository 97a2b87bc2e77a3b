"""A tile kernel as CUDA C, through TVM. This adds the consumers' `wgmma` loops to the other statements."""

from __future__ import annotations

from collections.abc import Mapping

from tvm import tirx
from tvm.ir import PointerType

from moec.backends.cuda.launch import IntParam, Param, TensorMapParam
from moec.backends.cuda.params import Operand
from moec.backends.cuda.tvm.blocks import Block
from moec.backends.cuda.tvm.code import CudaCode, address, equals, int32, ptx, read
from moec.backends.cuda.tvm.map_threads import COPY_BYTES
from moec.backends.cuda.tvm.ring import RingEmitter
from moec.backends.cuda.tvm.shared import BARRIER_BYTES, SharedPlan
from moec.backends.cuda.tvm.specialise_warps import resident_blocks
from moec.backends.tirx.code import Value
from moec.backends.tirx.internals import cuda_text
from moec.ir import tile as t
from moec.ir.expr import Const
from moec.ir.warps import (
    MATRIX_DEPTH,
    MATRIX_ROWS,
    SECOND_GROUP,
    Fragment,
    Multiply,
    Side,
    Tile,
    bit_count,
    extent,
)

_DECLARATION = 'extern "C" __global__ void '
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}  # in a matrix descriptor, by the bytes in a row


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
            # are cleared once, and not for each tile.
            inside = [one for one in t.statements(item.body) if isinstance(one, Multiply)]
            if len(inside) == 1 and _known_steps(inside[0]):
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
        count = self.registers(fragment)
        memory = self.code.array(fragment.name, "float32", count)
        with self.code.unrolled("each", count) as each:
            self.code.store(memory, each, tirx.const(0.0, "float32"))
        self.code.do(f"pin<{count}>", address(memory))
        return Block(memory, places)

    def registers(self, fragment: Fragment) -> int:
        return 1 << sum(bits.count(None) for bits in fragment.layout(self.team.threads).values())

    def descriptor(self, slot: Value, tile: Tile, side: Side, first: Value, depth: int) -> Value:
        """For the part of a tile that begins at element `first` of the side, and `depth` of the other dimension."""
        along = tile.row_bytes // 2
        if tile.outer == side:
            offset, leading = first * tile.row_bytes + depth // along * tile.panel_bytes + depth % along * 2, COPY_BYTES
        else:
            offset, leading = first * (tile.panel_bytes // along) + depth * tile.row_bytes, tile.panel_bytes
        fields = f"{leading}, {8 * tile.row_bytes}, {_SWIZZLE_MODES[tile.row_bytes]}"
        return ptx("uint64", f"descriptor<{fields}>", slot, tile.offset + offset)

    def multiply(self, item: Multiply) -> None:
        code = self.code
        blocks = {fragment: self.named.get(fragment) or self.accumulator(fragment) for fragment in item.fragments}
        self.named.update(blocks.items())
        steps = self.scalar(item.steps)
        # With fewer steps than slots, the leader could signal twice before the other had looked once.
        lead = self.lead if _known_steps(item) >= self.plan.slots else 0
        if lead:
            with code.when(equals(self.group, 1)):
                code.do("wait", self.turn, read(self.tiles) & 1)
            code.store(self.tiles, 0, read(self.tiles) + 1)
        if item.rows is None or SECOND_GROUP not in self.thread_bits(item.fragments[0].rows):
            self.consume(item, blocks, steps, lead)
            return
        with code.when(tirx.Or(equals(self.group, 0), self.scalar(item.rows) > MATRIX_ROWS)):
            self.consume(item, blocks, steps, lead)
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
            code.do("wait", self.full + BARRIER_BYTES * read(self.slot), read(self.phase))
            if item.fenced:
                code.do("fence_async")
            slot = code.let("start", self.shared + self.plan.slot_bytes * read(self.slot))
            pin()
            code.do("wgmma_fence")
            self.issue(item, blocks, slot, step > 0)
            code.do("wgmma_commit")
            code.do("wgmma_wait<1>")
            pin()
            code.do("arrive_once", self.empty + BARRIER_BYTES * read(used), step > 0)
            if lead:
                code.do("arrive_once", self.turn, tirx.And(equals(self.group, 0), equals(step, lead)))
            code.store(used, 0, read(self.slot))
            self.advance()
        if self.teams > 1:
            code.do("arrive_once", self.turn + BARRIER_BYTES * (self.group ^ 1), tirx.const(True, "bool"))
        code.do("wgmma_wait<0>")
        pin()
        code.do("arrive_once", self.empty + BARRIER_BYTES * read(used), int32(steps) > 0)

    def issue(self, item: Multiply, blocks: Mapping[Fragment, Block], slot: Value, started: Value) -> None:
        begun: set[Fragment] = set()
        for fragment, a, b in item.products:
            columns, shared_out = extent(fragment.cols), SECOND_GROUP in self.thread_bits(fragment.rows)
            kind = f"{item.dtype}_{columns}<{int(a.outer != fragment.rows)}, {int(b.outer != fragment.cols)}>"
            for depth in range(0, a.size // 2 // extent(fragment.rows), MATRIX_DEPTH):
                for part in range(2 * self.registers(fragment) // columns):
                    first = MATRIX_ROWS * (2 * part + self.group if shared_out else part)
                    self.code.do(
                        f"wgmma_{kind}",
                        address(blocks[fragment].memory, part * columns // 2),
                        self.descriptor(slot, a, fragment.rows, first, depth),
                        self.descriptor(slot, b, fragment.cols, 0, depth),
                        tirx.const(True, "bool") if fragment in begun else started,
                    )
                begun.add(fragment)
