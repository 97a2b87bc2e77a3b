"""Register-blocked matrix products that read their right factor where it lies."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from moec.backends.tvm.code import LINE_BYTES, Code, Memory, Value, index, load, round_up
from moec.backends.tvm.forms import Form
from moec.backends.tvm.scalars import multiply_add, pair_of, parted, type_name, widen
from moec.ir.dtype import BF16, F32, DType

GROUP = 4  # accumulators in each row of a micro-kernel
_PREFETCH_BYTES = 512
_PACKED_VALUES = 2**17  # bounds a thread's memory, whatever the schedule
_PANEL_DEPTH = 64
_PADDING = LINE_BYTES // 4  # cells, which keep rows out of each other's cache sets
_DEPTHS_AT_ONCE = 8

Lines = Callable[[Value], Value]  # a line -> its fp32 value at one depth
Reader = Callable[[Value], list[Value]]  # a depth in the chunk -> the vectors that one span of a column gives
Advance = Callable[[Value, int, Value], None]  # adds one step to a micro-kernel's sums: (first row, height, step)


@dataclass(frozen=True)
class Factor:
    """Rows of a left factor, or columns of a right one. Each is a line that runs along the depth."""

    memory: Memory
    dtype: DType
    stride: int  # along a line
    most: int  # lines
    count: Value  # lines that are wanted
    gather: Callable[[Value], Lines] | None  # finds a depth, if they are unevenly spaced

    def read(self, start: Value, depth: Value, width: int = 1) -> Value:
        return load(self.memory, start + depth * self.stride, width, self.stride)


@dataclass(frozen=True)
class Left(Factor):
    locate: Callable[[Value], tuple[Value, Value]]  # a row -> whether it may be read, and where it starts


@dataclass(frozen=True)
class Right(Factor):
    start: Value
    spacing: int  # between columns


def padded_columns(columns: int, form: Form) -> int:
    """The row length that a result needs, since micro-kernels write whole groups."""
    return round_up(columns, GROUP * form.width)


def multiply(
    code: Code, form: Form, left: Left, right: Right, depth: Value, chunk: int, out: Memory, at: Value
) -> None:
    """Add the product to the rows that begin at `at` in `out`."""
    if not isinstance(depth, int):
        AlongColumns(code, form, left, right, out, at).run(0, depth)
        return
    step = LINE_BYTES // right.dtype.size
    whole = depth // step * step if right.stride == 1 else 0
    if whole:
        AlongDepth(code, form, left, right, out, at).run(whole, chunk)
    if whole < depth:
        AlongColumns(code, form, left, right, out, at).run(whole, depth)


def quotient(size: Value, divisor: int) -> Value:
    return size // divisor if isinstance(size, int) else tirx.truncdiv(size, divisor)


def _four_sums(code: Code, vectors: list[Value], width: int) -> Value:
    """Each of four vectors' sums. Shuffles stay within groups of four lanes, where they are cheapest."""

    def mix(a: Value, b: Value, picks: tuple[int, ...]) -> Value:
        order = [quad + pick % 4 + pick // 4 * width for quad in range(0, width, 4) for pick in picks]
        return tirx.Shuffle([a, b], order)

    a, b = (code.let("pair", mix(x, y, (0, 4, 1, 5)) + mix(x, y, (2, 6, 3, 7))) for x, y in (vectors[:2], vectors[2:]))
    sums = code.let("sums", mix(a, b, (0, 1, 4, 5)) + mix(a, b, (2, 3, 6, 7)))
    while width > 4:
        width //= 2
        low, high = (tirx.Shuffle([sums], list(range(first, first + width))) for first in (0, width))
        sums = code.let("sums", low + high)
    return sums


class _Product:
    few_rows: int  # up to this many, reading the right factor costs more than the arithmetic

    def __init__(self, code: Code, form: Form, left: Left, right: Right, out: Memory, at: Value) -> None:
        self.code, self.form, self.left, self.right, self.out, self.at = code, form, left, right, out, at
        self.width, self.out_row = form.width, padded_columns(right.most, form)
        self.sums = code.array("sums", f"float32x{self.width}", max(form.rows, GROUP) * GROUP)

    @contextmanager
    def chunks(self, start: int, stop: Value, size: int) -> Iterator[None]:
        """A loop over the depth. Within it, `first` and `length` give the chunk."""
        with self.code.loop("chunk", quotient(stop - start + (size - 1), size)) as chunk:
            self.first = self.code.let("first", chunk * size + start)
            even = isinstance(stop, int) and (stop - start) % size == 0
            self.length = size if even else self.code.let("length", tirx.min(stop - self.first, size))
            yield

    def by_row_count(self, few: Callable[[], None], many: Callable[[], None]) -> None:
        with self.code.when(self.left.count <= self.few_rows):
            few()
        if self.left.most > self.few_rows:
            with self.code.when(self.left.count > self.few_rows):
                many()

    def row_groups(self, height: int) -> Iterator[tuple[Value, int]]:
        """Emits a body for each height that a group can have, and gives it the group's first row and that height."""
        code, count, height = self.code, self.left.count, min(height, self.left.most)
        whole = code.let("whole", quotient(count, height))
        with code.loop("rows", whole) as group:
            yield code.let("top", group * height), height
        for rest in range(1, height):
            with code.when(tirx.EQ(count - whole * height, index(rest))):
                yield code.let("top", whole * height), rest

    def pack_left(self, packed: Memory, row_length: int, span: int, arrange: Callable[[Value], Value]) -> None:
        """Gather the chunk of each row into `packed`, `span` values at a time."""
        code, left = self.code, self.left
        with code.loop("row", left.count) as row:
            readable, start = left.locate(row)
            with code.loop("step", quotient(self.length, span)) as step:
                stored = left.read(start, self.first + step * span, span)
                stored = tirx.if_then_else(readable, stored, tirx.const(0, type_name(left.dtype)))
                code.store(packed, row * row_length + step * span, arrange(stored), span)

    def add_products(self, lefts: list[Value], rights: list[Value]) -> None:
        """One step of a micro-kernel. It holds one operand and the shorter list, so the sums stay in registers."""
        held: dict[tuple[bool, int], Value] = {}

        def operand(right: bool, number: int) -> Value:
            if (right, number) not in held:
                held[right, number] = self.code.let("operand", (rights if right else lefts)[number])
            return held[right, number]

        places = [(row, column) for row in range(len(lefts)) for column in range(len(rights))]
        for row, column in sorted(places, key=lambda place: place[len(lefts) <= len(rights)]):
            slot = row * GROUP + column
            total = multiply_add(operand(False, row), operand(True, column), load(self.sums, slot))
            self.code.store(self.sums, slot, total)

    def place(self, row: Value) -> Value:
        return self.at + row * self.out_row


class AlongDepth(_Product):
    """For contiguous columns: a vector holds neighbouring depths, and is summed across at the end."""

    few_rows = 8

    def run(self, depth: int, chunk: int) -> None:
        left, right = self.left, self.right
        self.paired = bool(self.form.pair_dot) and left.dtype == right.dtype == BF16
        # Two bf16 values share a 32-bit lane, and a shift and a mask part them. The left factor is packed to match.
        self.parted = right.dtype == BF16 and not self.paired
        self.span = self.width * (2 if right.dtype == BF16 else 1)
        self.step = LINE_BYTES // right.dtype.size
        self.stream_rows = self.form.rows - self.parted  # parting takes registers of its own
        with self.depth_chunks(depth, chunk):
            self.pack_left(self.room_for_left(), self.row_length, self.span, self.arranged)
            self.by_row_count(self.stream, self.reuse)

    def depth_chunks(self, depth: int, chunk: int) -> AbstractContextManager[None]:
        chunk = min(depth, max(self.step, min(chunk, _PACKED_VALUES // self.left.most)))
        self.row_length = chunk + LINE_BYTES  # keeps rows out of each other's cache sets
        self.groups = self.code.let("groups", quotient(self.right.count + (GROUP - 1), GROUP))
        return self.chunks(0, depth, chunk)

    def room_for_left(self) -> Memory:
        dtype = type_name(BF16 if self.paired else F32)
        self.packed = self.code.temporary("packed", dtype, self.left.most * self.row_length)
        return self.packed

    def arranged(self, stored: Value) -> Value:
        values = stored if self.paired else widen(stored, self.left.dtype)
        return tirx.Shuffle([values], [*range(0, self.span, 2), *range(1, self.span, 2)]) if self.parted else values

    def operands(self, start: Value, at: Value) -> list[Value]:
        stored = self.right.read(start, at, self.span)
        return (
            parted(stored, self.width) if self.parted else [stored if self.paired else widen(stored, self.right.dtype)]
        )

    def starts(self, columns: list[Value]) -> list[Value]:
        return [self.code.let("start", self.right.start + self.first + at * self.right.spacing) for at in columns]

    def within(self, columns: list[Value]) -> list[Value]:
        """Past the last column, a group reads that one again."""
        return [self.code.let("column", tirx.min(column, self.right.count - 1)) for column in columns]

    def sweep(self, top: Value, height: int, advance: Advance) -> Iterator[tuple[Value, Value]]:
        """The micro-kernel, which gives each row's place in the result and its four sums."""
        code, width = self.code, self.width
        for slot in range(height * GROUP):
            code.store(self.sums, slot, tirx.Broadcast(tirx.const(0, "float32"), width))
        with code.loop("line", quotient(self.length, self.step)) as line:
            advance(top, height, line)
        for row in range(height):
            sums = _four_sums(code, [load(self.sums, row * GROUP + n) for n in range(GROUP)], width)
            yield code.let("place", self.place(top + row)), sums

    def add_line(self, columns: Sequence[Reader], top: Value, height: int, line: Value) -> None:
        size = self.width * (2 if self.paired else 1)
        for offset in range(0, self.step, self.span):
            at = line * self.step + offset
            for part, rights in enumerate(zip(*(column(at) for column in columns), strict=True)):
                rows = [(top + row) * self.row_length + at + part * size for row in range(height)]
                self.add_products([load(self.packed, row, size) for row in rows], list(rights))

    def stream(self) -> None:
        """For few rows. A group's columns lie far apart, so that memory sees four long streams and not many short."""
        code = self.code
        with code.loop("columns", self.groups) as group:
            columns = [group + n * self.groups for n in range(GROUP)]
            advance = self.streamed(self.within(columns))
            for top, height in self.row_groups(self.stream_rows):
                for place, sums in self.sweep(top, height, advance):
                    for n, column in enumerate(columns):
                        code.store(self.out, place + column, load(self.out, place + column) + tirx.Shuffle([sums], [n]))

    def streamed(self, columns: list[Value]) -> Advance:
        starts, right = self.starts(columns), self.right

        def advance(top: Value, height: int, line: Value) -> None:
            for start in starts:
                self.code.prefetch(right.memory, start + _PREFETCH_BYTES // right.dtype.size + line * self.step)
            self.add_line([partial(self.operands, start) for start in starts], top, height, line)

        return advance

    def reuse(self) -> None:
        """For many rows. They all pass over a group of columns while it is in the cache, and fetch the next one."""
        code = self.code
        with code.loop("columns", self.groups) as group:
            advance = self.reused(self.within([group * GROUP + n for n in range(GROUP)]))
            for top, height in self.row_groups(self.form.rows):
                for place, sums in self.sweep(top, height, advance):
                    place += group * GROUP
                    code.store(self.out, place, load(self.out, place, GROUP) + sums, GROUP)

    def reused(self, columns: list[Value]) -> Advance:
        starts, right, rows = self.starts(columns), self.right, self.form.rows
        readers: list[Reader] = [partial(self.operands, start) for start in starts]
        readers = self.kept(readers) if self.parted else readers
        sweeps = quotient(self.left.count + (rows - 1), rows)
        pace = self.code.let("pace", tirx.truncdiv(sweeps + (self.step - 1), sweeps))

        def advance(top: Value, height: int, line: Value) -> None:
            fetched = (quotient(top, rows) * quotient(self.length, self.step) + line) * pace
            for start in starts:
                self.code.prefetch(right.memory, start + GROUP * right.spacing + fetched)
            self.add_line(readers, top, height, line)

        return advance

    def kept(self, columns: list[Reader]) -> list[Reader]:
        """Read the columns once for all rows, and give a way to read each again."""
        code, size = self.code, self.width * (2 if self.paired else 1)
        panel = code.temporary("panel", type_name(BF16 if self.paired else F32), GROUP * self.row_length)

        def places(column: int, at: Value) -> list[Value]:
            return [at * GROUP + (part * GROUP + column) * size for part in range(self.span // size)]

        with code.loop("step", quotient(self.length, self.span)) as step:
            at = step * self.span
            for column, reader in enumerate(columns):
                for place, vector in zip(places(column, at), reader(at), strict=True):
                    code.store(panel, place, vector, size)

        def read(column: int, at: Value) -> list[Value]:
            return [load(panel, place, size) for place in places(column, at)]

        return [partial(read, column) for column in range(GROUP)]


class AlongColumns(_Product):
    """For any strides: a vector holds neighbouring columns.

    A micro-kernel's operands are 32-bit cells, each an fp32 value or, if `paired`, two neighbouring depths in bf16.
    """

    few_rows = 2

    def run(self, start: int, stop: Value) -> None:
        known = isinstance(stop, int)
        self.size = min(_PANEL_DEPTH, round_up(stop - start, 2)) if known else _PANEL_DEPTH
        with self.chunks(start, stop, self.size):
            self.by_row_count(partial(self.stream, math.gcd(stop - start, _DEPTHS_AT_ONCE) if known else 1), self.reuse)

    def multiplies_pairs(self) -> bool:
        return bool(self.form.pair_dot) and self.left.dtype == self.right.dtype == BF16

    def columns(self, depth: Value) -> Lines:
        right, depth = self.right, self.first + depth
        if right.gather:
            return right.gather(depth)
        return lambda column: widen(right.read(right.start + column * right.spacing, depth), right.dtype)

    def depths(self, step: Value) -> list[Value]:
        """Those of one step's cells. Past the chunk's end, it is the last one again."""
        return [2 * step, tirx.min(2 * step + 1, self.length - 1)] if self.paired else [step]

    def cell(self, values: list[Value], step: Value) -> Value:
        """From each depth's fp32 value, or vector. For a pair, only their upper halves count."""
        return pair_of(*values, 2 * step + 1 < self.length) if self.paired else values[0]

    def gather_left(self, paired: bool) -> Callable[[Value, Value], Value]:
        """Copy the chunk of each row, in the order that it lies in, and give a way to read (row, step)."""
        code, left, self.paired = self.code, self.left, paired
        self.steps = quotient(self.length + 1, 2) if paired else self.length
        across, along = (self.size, 1) if left.gather is None else (1, left.most + _PADDING)
        packed = code.temporary("packed", "float32", (left.most + _PADDING) * self.size)
        if left.gather is None:
            with code.loop("row", left.count) as row:
                readable, start = left.locate(row)
                with code.loop("step", self.steps) as step:
                    stored = (widen(left.read(start, self.first + depth), left.dtype) for depth in self.depths(step))
                    values = [tirx.if_then_else(readable, value, tirx.const(0, "float32")) for value in stored]
                    code.store(packed, row * across + step, self.cell(values, step))
        else:
            with code.loop("step", self.steps) as step:
                depths = [left.gather(self.first + depth) for depth in self.depths(step)]
                with code.loop("row", left.count) as row:
                    code.store(packed, row + step * along, self.cell([rows(row) for rows in depths], step))
        return lambda row, step: load(packed, row * across + step * along)

    def stream(self, together: int) -> None:
        """For few rows, which would not repay a panel. The result stays in memory, and takes several depths at once."""
        code, left = self.code, self.gather_left(paired=False)
        with code.loop("step", quotient(self.length, together)) as step:
            depths = [step * together + n for n in range(together)]
            for depth in depths:
                self.prefetch(self.first + depth + _DEPTHS_AT_ONCE)
            rights = [self.columns(depth) for depth in depths]
            with code.loop("row", self.left.count) as row:
                lefts = [code.let("left", left(row, depth)) for depth in depths]
                with code.loop("column", self.right.count) as column:
                    total = load(self.out, self.place(row) + column)
                    for value, right in zip(lefts, rights, strict=True):
                        total = multiply_add(value, right(column), total)
                    code.store(self.out, self.place(row) + column, total)

    def reuse(self) -> None:
        """For many rows. They all pass over a thin panel of the right factor, copied into the cache."""
        code, right, width, left = self.code, self.right, self.width, self.gather_left(self.multiplies_pairs())
        self.panel_row = self.out_row + _PADDING
        self.panel = code.temporary("panel", "float32", self.size * self.panel_row)
        with code.loop("step", self.steps) as step:
            self.fill(step, index(0))
        groups = code.let("groups", quotient(right.count + (GROUP * width - 1), GROUP * width))
        sweeps = code.let("sweeps", quotient(self.left.count + (self.form.rows - 1), self.form.rows))
        pace = code.let("pace", tirx.truncdiv(groups * sweeps + (self.size - 1), groups * sweeps))
        with code.loop("columns", groups) as group:
            for top, height in self.row_groups(self.form.rows):
                # Each micro-kernel fetches its share of the next chunk.
                fetched = code.let("fetched", (group * sweeps + quotient(top, self.form.rows)) * pace)
                with code.loop("ahead", tirx.min(pace, self.size - fetched)) as ahead:
                    self.prefetch(self.first + self.size + fetched + ahead)
                self.sweep(left, top, height, [(group * GROUP + n) * width for n in range(GROUP)])

    def fill(self, step: Value, first: Value) -> None:
        """One step of the panel, from this column on."""
        depths = [self.columns(depth) for depth in self.depths(step)]
        with self.code.loop("column", self.right.count - first) as column:
            cell = self.cell([columns(first + column) for columns in depths], step)
            self.code.store(self.panel, step * self.panel_row + first + column, cell)

    def prefetch(self, depth: Value) -> None:
        """The hardware would not: each depth's run of columns is short, and far from the next."""
        right = self.right
        step = LINE_BYTES // right.dtype.size
        if 0 < right.spacing < step and not right.gather:
            with self.code.loop("line", quotient(right.count * right.spacing + (step - 1), step)) as line:
                self.code.prefetch(right.memory, right.start + depth * right.stride + line * step)

    def sweep(self, left: Callable[[Value, Value], Value], top: Value, height: int, columns: list[Value]) -> None:
        code, width = self.code, self.width

        def operand(cells: Value) -> Value:
            return tirx.reinterpret(f"uint16x{2 * width}", cells) if self.paired else cells

        places = [self.place(top + row) + column for row in range(height) for column in columns]
        for slot, place in enumerate(places):
            code.store(self.sums, slot, load(self.out, place, width))
        with code.loop("step", self.steps) as step:
            self.add_products(
                [operand(tirx.Broadcast(left(top + row, step), width)) for row in range(height)],
                [operand(load(self.panel, step * self.panel_row + column, width)) for column in columns],
            )
        for slot, place in enumerate(places):
            code.store(self.out, place, load(self.sums, slot), width)
