"""Products whose right factor is contiguous along the depth, as weights usually are."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial

from tvm import tirx

from moec.backends.cpu.blocked import GROUP, Blocked, quotient
from moec.backends.tirx.code import LINE_BYTES, Code, Value, load
from moec.backends.tirx.scalars import parted, spread, type_name, widen
from moec.ir.dtype import BF16, F32

_PREFETCH_BYTES = 512
_PACKED_VALUES = 2**17  # bounds a thread's memory, whatever the schedule

Reader = Callable[[Value], list[Value]]  # a depth in the chunk -> the vectors that one span of a column gives
Advance = Callable[[Value, int, Value], None]  # adds one step to a micro-kernel's sums: (first row, height, step)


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


class AlongDepth(Blocked):
    """For contiguous columns: a vector holds neighbouring depths, and is summed across at the end."""

    few_rows = 8

    def run(self, depth: int, chunk: int) -> None:
        left, right = self.left, self.right
        self.paired = bool(self.isa.pair_dot) and left.dtype == right.dtype == BF16
        # Two bf16 values share a 32-bit lane, and a shift and a mask part them. The left factor is packed to match.
        self.parted = right.dtype == BF16 and not self.paired
        self.span = self.width * (2 if right.dtype == BF16 else 1)
        self.order = sorted(range(self.span), key=lambda at: at % 2 * self.parted)
        self.step = LINE_BYTES // right.dtype.size
        self.stream_rows = self.isa.rows - self.parted  # parting takes registers of its own
        with self.depth_chunks(depth, chunk):
            self.pack_left()
            self.by_row_count(self.stream, self.reuse, alike=True)

    def depth_chunks(self, depth: int, chunk: int) -> AbstractContextManager[None]:
        chunk = min(depth, max(self.step, min(chunk, _PACKED_VALUES // self.left.most)))
        self.row_length = chunk + LINE_BYTES  # keeps rows out of each other's cache sets
        self.groups = self.code.let("groups", quotient(self.right.count + (GROUP - 1), GROUP))
        return self.chunks(0, depth, chunk)

    def pack_left(self) -> None:
        """Gather the chunk of each row, a span at a time."""
        code, left, span = self.code, self.left, self.span
        self.packed = code.temporary("packed", type_name(BF16 if self.paired else F32), left.most * self.row_length)
        with code.loop("row", left.count) as row:
            readable, start = left.locate(row)
            with code.loop("step", quotient(self.length, span)) as step:
                stored = self.span_of_left(start, step * span)
                values = tirx.if_then_else(readable, stored, spread(tirx.const(0, type_name(left.dtype)), span))
                values = tirx.Shuffle([values], self.order)
                code.store(
                    self.packed,
                    row * self.row_length + step * span,
                    values if self.paired else widen(values, left.dtype),
                    span,
                )

    def span_of_left(self, start: Value, at: Value) -> Value:
        return self.left.read(start, self.first + at, self.span)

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
            for top, height in self.row_groups(self.isa.rows):
                for place, sums in self.sweep(top, height, advance):
                    place += group * GROUP
                    code.store(self.out, place, load(self.out, place, GROUP) + sums, GROUP)

    def reused(self, columns: list[Value]) -> Advance:
        starts, right, rows = self.starts(columns), self.right, self.isa.rows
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
