"""Matrix products whose right factor is packed. It is decoded in registers, or into a panel that many rows share."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tvm import tirx

from moec.backends.cpu.along_columns import AlongColumns
from moec.backends.cpu.along_depth import Advance, AlongDepth
from moec.backends.cpu.blocked import GROUP, Left, Lines, Right, quotient
from moec.backends.cpu.decode import RUN, Matrix, Nibbles, spans_of
from moec.backends.cpu.instruction_sets import InstructionSet
from moec.backends.tirx.code import LINE_BYTES, Code, Memory, Value, index, load, round_up
from moec.backends.tirx.scalars import convert, multiply_add, spread, type_name, widen
from moec.ir.dtype import BF16, F32

_BF16_MINUS_ONE = 0xBF80
_PREFETCH_BYTES = 2048  # far, since decoding leaves the processor little room to run ahead by itself


def multiply_packed(
    matrix: Matrix,
    code: Code,
    isa: InstructionSet,
    left: Left,
    right: Right,
    depth: Value,
    chunk: int,
    out: Memory,
    at: Value,
) -> None:
    """As `multiply`. `right` counts weights as if they were not packed."""
    whole_rows = isinstance(depth, int) and depth == matrix.columns and right.stride == 1
    whole = depth // RUN * RUN if whole_rows and right.spacing in (0, depth) else 0
    if whole:
        _AlongDepth(matrix, code, isa, left, right, out, at).run(whole, chunk)
    if not isinstance(depth, int) or whole < depth:
        _AlongColumns(matrix, code, isa, left, right, out, at).run(whole, depth)


def _to_pairs(vectors: list[Value], width: int) -> list[Value]:
    twos = zip(vectors[::2], vectors[1::2], strict=True)
    return [tirx.call_pure_extern(f"uint16x{2 * width}", "to_pairs", *two) for two in twos]


class _AlongDepth(AlongDepth):
    few_rows = stream_rows = GROUP  # a panel is cheaper than decoding twice

    def __init__(
        self, matrix: Matrix, code: Code, isa: InstructionSet, left: Left, right: Right, out: Memory, at: Value
    ):
        super().__init__(code, isa, left, right, out, at)
        self.matrix, self.spans = matrix, spans_of(matrix, isa)

    def run(self, depth: int, chunk: int) -> None:
        self.depth, self.span, self.step = depth, self.spans.span, self.spans.span
        in_pairs = bool(self.isa.pair_dot) and self.left.dtype == BF16

        def few() -> None:
            self.paired, self.order = False, self.spans.order
            if in_pairs and isinstance(self.spans, Nibbles):
                self.paired, self.order = True, self.spans.pair_order
            self.pack_left()
            if self.matrix.format.zero_points:
                self.sum_left()
            self.stream()

        def many() -> None:
            self.paired, self.order = in_pairs, self.spans.order
            self.pack_left()
            self.reuse()

        with self.depth_chunks(round_up(depth, self.span), chunk):
            self.by_row_count(few, many, alike=False)

    def span_at(self, at: Value) -> Value:
        """Where a span of the chunk is read. The last one of a row may overlap the one before it."""
        return tirx.min(self.first + at, self.depth - self.span) if self.depth % self.span else self.first + at

    def span_of_left(self, start: Value, at: Value) -> Value:
        """With zeros where it overlaps."""
        span, first = self.span, self.code.let("first", self.span_at(at))
        values = self.left.read(start, first, span)
        if self.depth % span == 0:
            return values
        repeated = tirx.Ramp(0, 1, span) < tirx.Cast("int32", self.first + at - first)
        return tirx.Select(repeated, spread(tirx.const(0, type_name(self.left.dtype)), span), values)

    def streamed(self, columns: list[Value]) -> Advance:
        code, spans, size = self.code, self.spans, self.width * (2 if self.paired else 1)
        decode = spans.pairs if self.paired and isinstance(spans, Nibbles) else spans.floats

        def advance(top: Value, height: int, line: Value) -> None:
            at = code.let("at", self.span_at(line * self.span))
            for n, column in enumerate(columns):
                self.matrix.prefetch(column, at, _PREFETCH_BYTES)
                # A scale multiplies the span's sum, and not each weight.
                sums = [spread(tirx.const(-0.0, "float32"), self.width)] * height
                if self.matrix.format.zero_points:  # and a zero point multiplies the sum of its block's inputs
                    offsets = spans.offsets(column, at)
                    totals = (load(self.totals, self.total_at(top + row, line), self.width) for row in range(height))
                    sums = [tirx.Mul(total, offsets) for total in totals]
                for part, vector in enumerate(decode(column, at)):
                    vector = code.let("right", vector)
                    for row in range(height):
                        place = (top + row) * self.row_length + line * self.span + part * size
                        sums[row] = code.let("part", multiply_add(load(self.packed, place, size), vector, sums[row]))
                scales = spans.scales(column, at)
                for row in range(height):
                    slot = row * GROUP + n
                    code.store(self.sums, slot, multiply_add(sums[row], scales, load(self.sums, slot)))

        return advance

    def total_at(self, row: Value, line: Value) -> Value:
        return (row * (self.row_length // self.span) + line) * self.width

    def sum_left(self) -> None:
        """For each span of each packed row, minus the sum of what each lane multiplies."""
        code, size = self.code, self.width * (2 if self.paired else 1)
        minus_one = tirx.const(_BF16_MINUS_ONE, "uint16") if self.paired else tirx.const(-1, "float32")
        self.totals = code.temporary("totals", "float32", self.total_at(self.left.most, 0))
        with code.loop("row", self.left.count) as row, code.loop("line", quotient(self.length, self.span)) as line:
            total = spread(tirx.const(-0.0, "float32"), self.width)
            for first in range(0, self.span, size):
                inputs = load(self.packed, row * self.row_length + line * self.span + first, size)
                total = code.let("total", multiply_add(inputs, spread(minus_one, size), total))
            code.store(self.totals, self.total_at(row, line), total, self.width)

    def reused(self, columns: list[Value]) -> Advance:
        return partial(self.add_line, self.kept([partial(self.scaled, column) for column in columns]))

    def scaled(self, column: Value, at: Value) -> list[Value]:
        at = self.code.let("at", self.span_at(at))
        self.matrix.prefetch(column + GROUP, at)
        vectors = self.spans.weights(column, at)
        return _to_pairs(vectors, self.width) if self.paired else vectors


class _AlongColumns(AlongColumns):
    def __init__(
        self, matrix: Matrix, code: Code, isa: InstructionSet, left: Left, right: Right, out: Memory, at: Value
    ):
        super().__init__(code, isa, left, right, out, at)
        self.matrix, self.spans = matrix, spans_of(matrix, isa)
        self.transposed = right.spacing == 1 and right.stride == matrix.columns

    def by_row_count(self, few: Callable[[], None], many: Callable[[], None], alike: bool) -> None:
        many()  # only the panel is decoded in vectors

    def corner(self, column: Value, depth: Value) -> list[Value]:
        moves = (divmod(stride, self.matrix.columns) for stride in (self.right.spacing, self.right.stride))
        return [column * across + depth * along for across, along in zip(*moves, strict=True)]

    def columns(self, depth: Value) -> Lines:
        return partial(self.element, depth=depth)

    def element(self, column: Value, depth: Value) -> Value:
        weight = self.matrix.weight(*self.corner(column, self.first + depth))
        return widen(convert(self.code, weight, F32, BF16), BF16) if self.paired else weight

    def multiplies_pairs(self) -> bool:
        return bool(self.isa.pair_dot) and self.left.dtype == BF16

    def fill(self, step: Value, first: Value) -> None:
        code, span = self.code, self.spans.span
        if self.transposed and self.right.most >= span:
            aligned = tirx.EQ(self.matrix.column & span - 1, index(0))
            whole = code.let("whole", tirx.Select(aligned, quotient(self.right.count, span), index(0)))
            with code.loop("span", whole) as number:
                cells = self.cell([self.in_order(number * span, depth) for depth in self.depths(step)], step)
                code.store(self.panel, step * self.panel_row + number * span, cells, span)
            first = whole * span
        super().fill(step, first)

    def in_order(self, column: Value, depth: Value) -> Value:
        spans = self.spans
        vectors = spans.weights(self.first + depth, column)
        places = [spans.order.index(weight) for weight in range(spans.span)]
        if self.paired:
            return widen(tirx.Shuffle(_to_pairs(vectors, self.width), places), BF16)
        return tirx.Shuffle(vectors, places)

    def prefetch(self, depth: Value) -> None:
        if self.transposed:
            step = LINE_BYTES * self.matrix.format.per_byte
            with self.code.loop("line", quotient(self.right.count + (step - 1), step)) as line:
                self.matrix.prefetch(depth, line * step)
