"""Warp roles as TIRx: their barriers, the producer's copies into the ring, and stores through shared memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import product

from tvm import tirx

from moec.backends.cuda.launch import WARP_THREADS
from moec.backends.cuda.params import Operand
from moec.backends.cuda.tvm.blocks import Block, BlockEmitter, Point, Team
from moec.backends.cuda.tvm.code import CudaCode, address, convert, equals, int32, literal, moved, packed, ptx, read
from moec.backends.cuda.tvm.map_threads import COPY_BYTES
from moec.backends.cuda.tvm.shared import BARRIER_BYTES, PANEL_BYTES, SharedPlan
from moec.backends.tirx.code import Memory, Value
from moec.ir import tile as t
from moec.ir.dtype import F32
from moec.ir.expr import Expr, cast
from moec.ir.kernel import TOKENS, Store, identity
from moec.ir.warps import (
    GROUP_THREADS,
    WARP_BITS,
    WARP_ROWS,
    Fill,
    Panels,
    Role,
    Scales,
    Tally,
    Tile,
    Turns,
    bit_count,
    extent,
)

_GROUP_WARPS = GROUP_THREADS // WARP_THREADS


def _swizzled(offset: Value, row_bytes: int) -> Value:
    return offset ^ ((offset >> 3) & (row_bytes - COPY_BYTES))


class RingEmitter(BlockEmitter):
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
            self.next_panel, self.tiles = code.variable("panel", 0), code.variable("tiles", 0)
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
            case Turns():
                self.turns(item)
            case Panels():
                self.panels(item)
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
        tiles = [(tile, how, source) for tile, how, source in item.copies if isinstance(tile, Tile)]
        boxes = [(tile, source) for tile, _, source in tiles if isinstance(source, t.Box)]
        with ExitStack() as alone:
            if self.by_threads:
                alone.enter_context(self.one_thread())
            code.do("arrive_expecting", full, sum(tile.size for tile, _ in boxes))
            for tile, box in boxes:
                *corner, last = (self.element(arg, {}) for arg in box.args)
                with code.unrolled("panel", tile.size // tile.panel_bytes) as panel:
                    into, last = slot + tile.offset + panel * tile.panel_bytes, last + panel * tile.row_length
                    code.do("tma_load", into, self.tensor_map(box), full, last, *reversed(corner))
        for tile, how, source in tiles:
            if how != "tma":
                with self.points(
                    (*tile.outer, *tile.inner), COPY_BYTES // tile.item if how == "cp.async" else 1
                ) as point:
                    into = slot + tile.offset + self.place_in(tile, point)
                    if how == "cp.async":
                        code.do("copy", into, *self.location(source, point))
                    else:
                        code.do("put", into, self.element(source, point))
        for place, how, source in item.copies:
            if isinstance(place, Scales):
                self.copy_scales(place, how, source)
        if any(how == "store" for _, how, _ in tiles):
            code.do("wait_copies")
            code.do("fence_async")
            code.do("arrive", full)
        elif any(how == "store" for _, how, _ in item.copies):
            code.do("hold_for_copies", full)
            code.do("arrive", full)
        elif self.by_threads:
            code.do("arrive_after_copies", full)
        self.advance()

    def scales_at(self, place: Scales) -> Value:
        return self.shared + self.plan.scale_bytes * read(self.slot) + (self.plan.scales + place.offset)

    def copy_scales(self, place: Scales, how: str, source: Expr) -> None:
        shape = t.lanes(source)
        with self.code.when(self.first_copy(shape)), self.points(shape) as point:
            into = self.scales_at(place) + sum(F32.size * self.position(lane, point) for lane in shape)
            if how == "cp.async":
                self.code.do("copy_word", into, *self.location(source, point))
            else:
                self.code.do("put", into, self.element(source, point))

    def tensor_map(self, box: t.Box) -> Value:
        return tirx.address_of(self.params[box.buffer, box.window])

    def place_in(self, tile: Tile, point: Point) -> Value:
        """The swizzled byte offset of an element. The thread's part is apart from the part that is constant."""
        width, in_bytes = (
            bit_count(tile.row_bytes),
            range(bit_count(tile.item), bit_count(tile.item * extent(tile.inner))),
        )
        along = [bit + bit_count(extent(tile.outer)) * (bit >= width) for bit in in_bytes]
        own, constant = 0, 0
        for side, destinations in ((tile.inner, iter(along)), (tile.outer, iter(range(width, 32)))):
            for lane in reversed(side):
                bits = [(source, next(destinations)) for source in self.layout[lane]]
                own += moved(self.team.thread, [(source, to) for source, to in bits if source is not None])
                constant += moved(point[lane], enumerate(to for source, to in bits if source is None))
        return _swizzled(own, tile.row_bytes) ^ _swizzled(constant, tile.row_bytes)

    def panels(self, item: Panels) -> None:
        code, row, col, width = self.code, item.row, item.col, item.width
        stores = [one for one in item.body if isinstance(one, Store)]
        totals = {one: self.block(one.total.name, one.total, (row,)) for one in item.body if isinstance(one, Tally)}
        for tally, block in totals.items():
            with self.points((row,)) as point:
                code.store(block.memory, block.index(point), literal(identity(tally.reduction.op, tally.total.dtype)))
        with (
            self.scope(),
            code.when(self.first_copy((row, col), WARP_BITS)),
            code.unrolled("part", self.held(row) // 2) as part,
            code.unrolled("piece", col.size // width) as piece,
        ):
            self.panel = {row: (2 * part, 2), col: (piece * (width // 4), width // 4)}
            self.body(tuple(one for one in item.body if not isinstance(one, Store | Tally)))
            self.prepare(*t.exprs((*stores, *totals)))
            for start in range(0, len(stores), self.plan.panels):
                self.stage(stores[start : start + self.plan.panels], {} if start else totals, part, piece, width)
        self.panel = {}
        for tally, block in totals.items():
            self.among_threads(block, tally.reduction)
            self.named[tally.total] = block

    def rounded(self, value: Expr, pair: Sequence[Point]) -> Value:
        wide = value.args[0] if value.args and cast(value.args[0], value.dtype) is value else value
        low, high = (convert(self.element(wide, point), wide.dtype, F32) for point in pair)
        return packed(low, high, value.dtype)

    def stage(self, stores: list[Store], totals: Mapping[Tally, Block], part: Value, piece: Value, width: int) -> None:
        """A warp puts panels in shared memory, and one of its threads sends them on."""
        code, plan, (row, col) = self.code, self.plan, self.panel
        with code.when(ptx("bool", "elected")):
            code.do(f"wait_stores<{plan.panels - len(stores)}>")
        code.do("sync_warp")
        panels = []
        for _ in stores:
            number = self.warp_in_role * plan.panels + read(self.next_panel)
            panels.append(code.let("staged", self.shared + plan.staging + number * PANEL_BYTES))
            last = equals(read(self.next_panel), plan.panels - 1)
            code.store(self.next_panel, 0, tirx.Select(last, int32(0), read(self.next_panel) + 1))
        with code.unrolled("square", width // WARP_ROWS) as square:
            words = [code.array("words", f"uint{16 * store.value.dtype.size}", 4) for store in stores]
            with code.unrolled("word", 4) as word:
                first = piece * (width // 4) + 4 * square + (word & 2)
                pair = [{row: 2 * part + (word & 1), col: first + n} for n in (0, 1)]
                for store, memory in zip(stores, words, strict=True):
                    code.store(memory, word, self.rounded(store.value, pair))
                for (tally, block), point in product(totals.items(), pair):
                    self.update(block, point, tally.reduction, self.element(tally.reduction.args[0], point))
            for store, panel, memory in zip(stores, panels, words, strict=True):
                (self.put_halves if store.value.dtype.size == 2 else self.put_bytes)(panel, memory, square, width)
        code.do("fence_async")
        code.do("sync_warp")
        rows = list(enumerate(self.layout[row]))
        down = moved(self.warp_in_role, [(bit - WARP_BITS, to) for to, bit in rows if bit and bit >= WARP_BITS])
        down += moved(part, enumerate([to for to, bit in rows if bit is None][1:]))
        with code.when(ptx("bool", "elected")):
            for store, panel in zip(stores, panels, strict=True):
                assert isinstance(store.place, t.Box)
                *outer, top, left = (self.element(arg, {}) for arg in store.place.args)
                corner = left + piece * width, top + down, *reversed(outer)
                code.do("tma_store", panel, self.tensor_map(store.place), *corner)

    def put_halves(self, panel: Value, words: Memory, square: Value, width: int) -> None:
        # Thread n gives `stmatrix` the address of row n % 16, in the first or second eight columns.
        given = _swizzled((self.thread & 15) * (2 * width) + (self.thread & 16), 2 * width)
        self.code.do("put_matrices", panel + (given ^ (square * 2 * WARP_ROWS)), address(words))

    def put_bytes(self, panel: Value, pairs: Memory, square: Value, width: int) -> None:
        """Hopper's `stmatrix` has no 8-bit form, so each thread stores its own pairs."""
        own = _swizzled((self.thread >> 2 & 7) * width + (self.thread & 3) * 2, width) ^ square * WARP_ROWS
        with self.code.unrolled("pair", 4) as pair:
            self.code.do("put", panel + own + ((pair >> 1) * 8 + (pair & 1) * (8 * width)), read(pairs, pair))
