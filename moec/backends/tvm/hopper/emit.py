"""A tile kernel as CUDA C, through TVM. This adds the ring, `wgmma` and TMA stores to the thread-mapped statements."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import tvm
from tvm import tirx
from tvm.ir import PointerType

from moec.backends.gpu import Operand
from moec.backends.launch import WARP_THREADS, IntParam, Param, TensorMapParam
from moec.backends.tvm.code import Value
from moec.backends.tvm.hopper.blocks import Block, BlockEmitter, Point, Team
from moec.backends.tvm.hopper.code import CudaCode, address, convert, equals, int32, moved, packed, ptx, read
from moec.backends.tvm.hopper.shared import BARRIER_BYTES, PANEL_BYTES, SharedPlan
from moec.ir import tile as t
from moec.ir.dtype import F32
from moec.ir.expr import Const, Expr, cast
from moec.ir.kernel import TOKENS, Store
from moec.ir.warps import (
    GROUP_THREADS,
    MATRIX_DEPTH,
    MATRIX_ROWS,
    SECOND_GROUP,
    WARP_BITS,
    WARP_ROWS,
    Fill,
    Fragment,
    Multiply,
    Role,
    Side,
    Tile,
    Turns,
    bit_count,
    extent,
)
from moec.passes.specialise import resident_blocks
from moec.passes.threads import COPY_BYTES

_DECLARATION = 'extern "C" __global__ void '
_GROUP_WARPS = GROUP_THREADS // WARP_THREADS
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}  # in a matrix descriptor, by the bytes in a row


def emit(kernel: t.TileKernel, name: str, params: Mapping[Operand, Param], plan: SharedPlan) -> str:
    kinds = {IntParam: "int32", TensorMapParam: PointerType(tirx.TensorMapType())}
    values = {operand: tirx.Var(param.name, kinds.get(type(param), "int64")) for operand, param in params.items()}
    code = CudaCode()
    _Emitter(kernel, code, values, plan).run()
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_90a"})
    attributes = {"global_symbol": name, "target": target, "calling_conv": tvm.ir.CallingConv.DEVICE_KERNEL_LAUNCH}
    function = tirx.PrimFunc(list(values.values()), code.finish()).with_attr(attributes)
    # The emitter leaves nothing for TVM's pipeline to lower, and its simplifier does not respect NaN.
    text = tvm.get_global_func("target.build.cuda")(tvm.IRModule({name: function}), target).inspect_source()
    # `setmaxnreg` needs the second bound. Without it, the assembler aims at as many resident blocks as it likes.
    resident = resident_blocks(kernel)
    bounds = f"{plan.threads}, {resident}" if resident else plan.threads
    return (
        f'#include "ptx.cuh"\n\n{_DECLARATION}__launch_bounds__({bounds}) {text.rpartition(_DECLARATION)[2].strip()}\n'
    )


def _swizzled(offset: Value, row_bytes: int) -> Value:
    return offset ^ ((offset >> 3) & (row_bytes - COPY_BYTES))


class _Emitter(BlockEmitter):
    def __init__(self, kernel: t.TileKernel, code: CudaCode, params: Mapping[Operand, Value], plan: SharedPlan) -> None:
        self.kernel, self.plan = kernel, plan
        self.shared = code.let("shared", ptx("int32", "shared_start")) if plan.size else 0
        self.thread = code.let("thread", ptx("int32", "thread"))
        super().__init__(kernel, code, params, Team(self.thread, plan.threads, 0, self.shared + plan.exchange))
        used = {var for expr in t.exprs(kernel.body) for var in expr.free}
        self.named = {var: code.let(var.name, ptx("int32", var.name)) for var in (t.BLOCK, t.BLOCKS) if var in used}
        self.named[TOKENS] = params.get(None)
        self.by_threads = any(isinstance(item, Fill) and item.by_threads for item in t.statements(kernel.body))

    def run(self) -> None:
        code, plan = self.code, self.plan
        roles = [item for item in self.kernel.body if isinstance(item, Role)]
        if not roles:
            self.body(self.kernel.body)
            return
        producer, consumer = roles
        self.full = code.let("full", self.shared + plan.barriers)
        self.empty = code.let("empty", self.full + BARRIER_BYTES * plan.slots)
        self.turn = self.empty + BARRIER_BYTES * plan.slots
        self.warp = code.let("warp", ptx("int32", "warp"))
        with code.when(equals(self.thread, 0)):
            with code.unrolled("each", plan.slots) as slot:
                # One thread announces the bytes that TMA will bring. If threads copy too, each of them arrives.
                code.do("init_barrier", self.full + BARRIER_BYTES * slot, 1 + GROUP_THREADS * self.by_threads)
                code.do(
                    "init_barrier", self.empty + BARRIER_BYTES * slot, consumer.threads // consumer.teams >> WARP_BITS
                )
            for team in range(consumer.teams) if consumer.teams > 1 or consumer.lead else ():
                code.do("init_barrier", self.turn + BARRIER_BYTES * team, _GROUP_WARPS)
            code.do("fence_async")
        self.barrier()
        with code.when(self.warp < _GROUP_WARPS), self.role(producer, "decrease"), ExitStack() as alone:
            if not self.by_threads:
                alone.enter_context(self.one_thread())
            self.body(producer.body)
            if self.by_threads:
                code.do("wait_copies")  # a thread must not end while its copies are in flight
        with code.otherwise(), self.role(consumer, "increase"):
            self.panel, self.tiles = code.variable("panel", 0), code.variable("tiles", 0)
            self.body(consumer.body)
            if plan.panels:
                with code.when(ptx("bool", "elected")):
                    code.do("wait_stores<0>")

    @contextmanager
    def role(self, role: Role, change: str) -> Iterator[None]:
        code, threads = self.code, role.threads // role.teams
        if role.registers:
            code.do(f"{change}_registers<{role.registers}>")
        self.warp_in_role = self.warp - (role.first >> WARP_BITS)
        self.group = code.let("group", self.warp_in_role >> 2)
        self.lead = min(role.lead, self.plan.slots - 1)
        self.teams, team = role.teams, self.group if role.teams > 1 else 0
        member = code.let("member", (self.thread - role.first) & (threads - 1))
        self.team = Team(member, threads, 1 + team, self.shared + self.plan.exchange + team * self.plan.exchange_bytes)
        self.slot, self.phase = code.variable("slot", 0), code.variable("phase", 0)
        with self.scope():
            yield

    @contextmanager
    def one_thread(self) -> Iterator[None]:
        with self.code.when(equals(self.warp, 0)), self.code.when(ptx("bool", "elected")):
            yield

    def statement(self, item: t.Statement) -> None:
        match item:
            case Fill():
                self.fill(item)
            case Multiply():
                self.multiply(item)
            case Turns():
                self.turns(item)
            case Store(place=t.Box() as box):
                self.store_panels(box, item.value)
            case _:
                super().statement(item)

    def advance(self, steps: int = 1) -> None:
        code, (laps, rest) = self.code, divmod(steps, self.plan.slots)
        code.store(self.slot, 0, read(self.slot) + rest)
        if laps % 2:
            code.store(self.phase, 0, read(self.phase) ^ 1)
        with code.when(read(self.slot) >= self.plan.slots):
            code.store(self.slot, 0, read(self.slot) - self.plan.slots)
            code.store(self.phase, 0, read(self.phase) ^ 1)

    def turns(self, item: Turns) -> None:
        code, tiles = self.code, read(self.tiles)
        with self.scope(), code.when(equals(tiles & 1, self.group)):
            # A new barrier lets a wait for phase 1 through, so the first team starts.
            code.do("wait", self.turn + BARRIER_BYTES * self.group, (((tiles + 1) >> 1) & 1) ^ 1)
            self.body(item.body)
        with code.otherwise():
            self.advance(item.steps)
        code.store(self.tiles, 0, tiles + 1)

    def fill(self, item: Fill) -> None:
        code = self.code
        self.prepare(*item.operands)
        code.do("wait", self.empty + BARRIER_BYTES * read(self.slot), read(self.phase) ^ 1)
        full = code.let("filled", self.full + BARRIER_BYTES * read(self.slot))
        slot = code.let("start", self.shared + self.plan.slot_bytes * read(self.slot))
        boxes = [(tile, source) for tile, _, source in item.copies if isinstance(source, t.Box)]
        with ExitStack() as alone:
            if self.by_threads:
                alone.enter_context(self.one_thread())
            code.do("arrive_expecting", full, sum(tile.size for tile, _ in boxes))
            for tile, box in boxes:
                *corner, last = (self.element(arg, {}) for arg in box.args)
                with code.unrolled("panel", tile.size // tile.panel_bytes) as panel:
                    into, last = slot + tile.offset + panel * tile.panel_bytes, last + panel * (tile.row_bytes // 2)
                    code.do("tma_load", into, self.tensor_map(box), full, last, *reversed(corner))
        for tile, how, source in item.copies:
            if how != "tma":
                with self.points((*tile.outer, *tile.inner), COPY_BYTES // 2 if how == "cp.async" else 1) as point:
                    into = slot + tile.offset + self.place_in(tile, point)
                    if how == "cp.async":
                        code.do("copy", into, *self.location(source, point))
                    else:
                        code.do("put", into, self.element(source, point))
        if any(how == "store" for _, how, _ in item.copies):
            code.do("wait_copies")
            code.do("fence_async")
            code.do("arrive", full)
        elif self.by_threads:
            code.do("arrive_after_copies", full)
        self.advance()

    def tensor_map(self, box: t.Box) -> Value:
        return tirx.address_of(self.params[box.buffer, box.window])

    def place_in(self, tile: Tile, point: Point) -> Value:
        """The swizzled byte offset of an element. The thread's part is apart from the part that is constant."""
        width = bit_count(tile.row_bytes)
        along = [
            bit + bit_count(extent(tile.outer)) * (bit >= width) for bit in range(1, 1 + bit_count(extent(tile.inner)))
        ]
        own, constant = 0, 0
        for side, destinations in ((tile.inner, iter(along)), (tile.outer, iter(range(width, 32)))):
            for lane in reversed(side):
                bits = [(source, next(destinations)) for source in self.layout[lane]]
                own += moved(self.team.thread, [(source, to) for source, to in bits if source is not None])
                constant += moved(point[lane], enumerate(to for source, to in bits if source is None))
        return _swizzled(own, tile.row_bytes) ^ _swizzled(constant, tile.row_bytes)

    def accumulator(self, fragment: Fragment) -> Block:
        """Registers run over a pair of columns, rows 8 apart, groups of 8 columns, and then blocks of 64 rows."""
        columns = bit_count(extent(fragment.cols)) - 1
        places = {}
        for side, bits in ((fragment.cols, [0, *range(2, columns)]), (fragment.rows, [1, *range(columns, 32)])):
            for lane in reversed(side):
                held = self.layout[lane].count(None)
                places[lane], bits = bits[:held], bits[held:]
        return Block(self.code.array(fragment.name, "float32", self.registers(fragment)), places)

    def registers(self, fragment: Fragment) -> int:
        return extent(fragment.rows) * extent(fragment.cols) >> len(self.thread_bits((*fragment.rows, *fragment.cols)))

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
        blocks = {fragment: self.accumulator(fragment) for fragment in item.fragments}
        self.named.update(blocks.items())
        known = int(item.steps.value) if isinstance(item.steps, Const) else 0
        steps = self.scalar(item.steps)
        for fragment, block in () if known else blocks.items():
            with code.unrolled("each", self.registers(fragment)) as each:
                code.store(block.memory, each, tirx.const(0.0, "float32"))
        # With fewer steps than slots, the leader could signal twice before the other had looked once.
        lead = self.lead if known >= self.plan.slots else 0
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

    def store_panels(self, box: t.Box, value: Expr) -> None:
        """Each warp puts 16 rows of a panel in shared memory, and one of its threads sends them on."""
        code, plan = self.code, self.plan
        (row,), (col,) = box.spans[-2:]
        width = box.window.box[-1]
        wide = value.args[0] if value.args and cast(value.args[0], value.dtype) is value else value
        self.prepare(*box.args, value)
        *corner, top, left = (code.let("corner", self.element(arg, {})) for arg in box.args)
        rows = list(enumerate(self.layout[row]))
        top += moved(self.warp_in_role, [(bit - WARP_BITS, to) for to, bit in rows if bit and bit >= WARP_BITS])
        blocks = [to for to, bit in rows if bit is None][1:]
        # Thread n gives `stmatrix` the address of row n % 16, in the first or second eight columns.
        given = code.let("given", (self.thread & 15) * (2 * width) + (self.thread & 16))
        with (
            code.when(self.first_copy((row, col), WARP_BITS)),
            code.unrolled("part", 1 << len(blocks)) as part,
            code.unrolled("piece", col.size // width) as piece,
        ):
            words = code.array("words", "uint32", width // 4)
            with code.unrolled("word", width // 4) as word:
                pair = [{row: 2 * part + (word & 1), col: piece * (width // 4) + (word & ~1) + n} for n in (0, 1)]
                low, high = (convert(self.element(wide, point), wide.dtype, F32) for point in pair)
                code.store(words, word, packed(low, high, value.dtype))
            number = self.warp_in_role * plan.panels + read(self.panel)
            panel = code.let("staged", self.shared + plan.staging + number * PANEL_BYTES)
            with code.when(ptx("bool", "elected")):
                code.do(f"wait_stores<{plan.panels - 1}>")
            code.do("sync_warp")
            with code.unrolled("square", width // WARP_ROWS) as square:
                into = panel + (_swizzled(given, 2 * width) ^ (square * 2 * WARP_ROWS))
                code.do("put_matrices", into, address(words, 4 * square))
            code.do("fence_async")
            code.do("sync_warp")
            with code.when(ptx("bool", "elected")):
                at: Sequence[Value] = (*corner, top + moved(part, enumerate(blocks)), left + piece * width)
                code.do("tma_store", panel, self.tensor_map(box), *reversed(at))
            last = equals(read(self.panel), plan.panels - 1)
            code.store(self.panel, 0, tirx.Select(last, int32(0), read(self.panel) + 1))
