"""Register-blocked matrix products that read their right factor where it lies."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tvm import tirx

from moec.backends.tvm.code import LINE_BYTES, Code, Memory, Value, index, load
from moec.backends.tvm.forms import Form
from moec.backends.tvm.scalars import multiply_add, type_name, widen
from moec.ir.dtype import BF16, F32, DType

GROUP = 4  # accumulators in each row of a micro-kernel
_PACKED_VALUES = 2**16  # bounds the stack, whatever the schedule
_PANEL_DEPTH = 32


@dataclass(frozen=True)
class Factor:
    """Rows of a left factor, or columns of a right one. Each is a line that runs along the depth."""

    memory: Memory
    dtype: DType
    stride: int  # along a line
    most: int  # lines
    count: Value  # lines that are wanted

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
    return _round_up(columns, GROUP * form.width)


def multiply(code: Code, form: Form, left: Left, right: Right, depth: int, chunk: int, out: Memory, at: Value) -> None:
    """Add the product to the rows that begin at `at` in `out`."""
    product = _Product(code, form, left, right, out, at)
    step = LINE_BYTES // right.dtype.size
    whole = depth // step * step if right.stride == 1 else 0
    if whole:
        product.along_depth(whole, min(whole, max(step, min(chunk, _PACKED_VALUES // left.most))))
    if whole < depth:
        product.along_columns(whole, depth)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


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
    def __init__(self, code: Code, form: Form, left: Left, right: Right, out: Memory, at: Value) -> None:
        self.code, self.form, self.left, self.right, self.out, self.at = code, form, left, right, out, at
        self.width, self.out_row = form.width, padded_columns(right.most, form)
        self.height = min(form.rows, left.most)
        self.sums = code.array("sums", f"float32x{self.width}", self.height * GROUP)

    def chunks(self, start: int, stop: int, size: int) -> Iterator[tuple[Value, Value]]:
        """Emits a loop, and gives its body each chunk's start and length."""
        with self.code.loop("chunk", -(-(stop - start) // size)) as chunk:
            first = self.code.let("first", chunk * size + start)
            yield first, size if (stop - start) % size == 0 else self.code.let("length", tirx.min(stop - first, size))

    def row_groups(self) -> Iterator[tuple[Value, int]]:
        """Emits a body for each height that a group can have, and gives it the group's first row and that height."""
        code, count, height = self.code, self.left.count, self.height
        whole = code.let("groups", tirx.truncdiv(count, height))
        with code.loop("group", whole) as group:
            yield code.let("top", group * height), height
        for rest in range(1, height):
            with code.when(tirx.EQ(count - whole * height, index(rest))):
                yield code.let("top", whole * height), rest

    def pack_left(
        self, packed: Memory, row_length: int, steps: Value, width: int, read: Callable[[Value, Value], Value]
    ) -> None:
        """Gather the rows into `packed`. `read` takes a row's start and a depth, and gives `width` values."""
        code = self.code
        with code.loop("row", self.left.count) as row:
            readable, start = self.left.locate(row)
            with code.loop("step", steps) as step:
                code.store(packed, row * row_length + step * width, read(start, step * width, readable), width)

    def add_products(self, lefts: list[Value], right: Callable[[int], Value], add: Callable[..., Value]) -> None:
        """One step of a micro-kernel. It holds the left operands and one right one, so the sums stay in registers."""
        lefts = [self.code.let("left", value) for value in lefts]
        for column in range(GROUP):
            operand = self.code.let("right", right(column))
            for row, value in enumerate(lefts):
                slot = row * GROUP + column
                self.code.store(self.sums, slot, add(value, operand, load(self.sums, slot)))

    def along_depth(self, depth: int, chunk: int) -> None:
        """For columns that are contiguous: a vector holds neighbouring depths, and is summed across at the end."""
        code, left, right, width = self.code, self.left, self.right, self.width
        paired = bool(self.form.pair_dot) and left.dtype == right.dtype == BF16
        # Two bf16 values share a 32-bit lane, and a shift and a mask part them. The left factor is packed to match.
        split = right.dtype == BF16 and not paired
        span, step = width * (2 if right.dtype == BF16 else 1), LINE_BYTES // right.dtype.size
        row_length = chunk + LINE_BYTES  # keeps rows out of each other's cache sets
        packed = code.array("packed", type_name(BF16 if paired else F32), left.most * row_length)

        def operand(start: Value, at: Value, half: int) -> Value:
            stored = right.read(start, at, span)
            if not split:
                return stored if paired else widen(stored, right.dtype)
            pairs = tirx.reinterpret(f"uint32x{width}", stored)
            bits = pairs & tirx.const(0xFFFF0000, "uint32") if half else pairs << tirx.const(16, "uint32")
            return tirx.reinterpret(f"float32x{width}", bits)

        def pair_dot(a: Value, b: Value, total: Value) -> Value:
            return tirx.call_pure_extern(f"float32x{width}", "pair_dot", total, a, b)

        for first, length in self.chunks(0, depth, chunk):

            def read(start: Value, at: Value, readable: Value, first: Value = first) -> Value:
                stored = _guarded(readable, left.read(start, first + at, span))
                values = stored if paired else widen(stored, left.dtype)
                return tirx.Shuffle([values], [*range(0, span, 2), *range(1, span, 2)]) if split else values

            self.pack_left(packed, row_length, _quotient(length, span), span, read)
            with code.loop("columns", _quotient(right.count + (GROUP - 1), GROUP)) as group:
                # Past the last column, a group reads that one again.
                columns = [tirx.min(group * GROUP + column, right.count - 1) for column in range(GROUP)]
                starts = [code.let("start", right.start + first + column * right.spacing) for column in columns]
                for top, height in self.row_groups():
                    for slot in range(height * GROUP):
                        code.store(self.sums, slot, tirx.Broadcast(tirx.const(0, "float32"), width))
                    with code.loop("line", _quotient(length, step)) as line:
                        for start in starts:
                            code.prefetch(right.memory, start + line * step + GROUP * right.spacing)
                        for offset in range(0, step, span):
                            at = line * step + offset
                            for half in range(2 if split else 1):
                                rows = [(top + row) * row_length + at + half * width for row in range(height)]
                                self.add_products(
                                    [load(packed, row, span if paired else width) for row in rows],
                                    lambda column, at=at, half=half, starts=starts: operand(starts[column], at, half),
                                    pair_dot if paired else multiply_add,
                                )
                    for row in range(height):
                        sums = _four_sums(code, [load(self.sums, row * GROUP + n) for n in range(GROUP)], width)
                        place = code.let("place", self.at + (top + row) * self.out_row + group * GROUP)
                        code.store(self.out, place, load(self.out, place, GROUP) + sums, GROUP)

    def along_columns(self, start: int, stop: int) -> None:
        """For any strides: a thin panel of the right factor is widened into the cache, and a vector holds columns."""
        code, left, right, width = self.code, self.left, self.right, self.width
        size = min(_PANEL_DEPTH, stop - start)
        packed = code.array("packed", "float32", left.most * size)
        panel = code.array("panel", "float32", size * self.out_row)
        for first, length in self.chunks(start, stop, size):

            def read(start: Value, at: Value, readable: Value, first: Value = first) -> Value:
                return widen(_guarded(readable, left.read(start, first + at)), left.dtype)

            self.pack_left(packed, size, length, 1, read)
            with code.loop("depth", length) as depth, code.loop("column", right.count) as column:
                value = right.read(right.start + column * right.spacing, first + depth)
                code.store(panel, depth * self.out_row + column, widen(value, right.dtype))
            with code.loop("columns", _quotient(right.count + (GROUP * width - 1), GROUP * width)) as group:
                columns = [(group * GROUP + column) * width for column in range(GROUP)]
                for top, height in self.row_groups():
                    places = [self.at + (top + row) * self.out_row + at for row in range(height) for at in columns]
                    for slot, place in enumerate(places):
                        code.store(self.sums, slot, load(self.out, place, width))
                    with code.loop("depth", length) as depth:
                        self.add_products(
                            [tirx.Broadcast(load(packed, (top + row) * size + depth), width) for row in range(height)],
                            lambda n, depth=depth, columns=columns: load(
                                panel, depth * self.out_row + columns[n], width
                            ),
                            multiply_add,
                        )
                    for slot, place in enumerate(places):
                        code.store(self.out, place, load(self.sums, slot), width)


def _quotient(size: Value, divisor: int) -> Value:
    return size // divisor if isinstance(size, int) else tirx.truncdiv(size, divisor)


def _guarded(readable: Value, value: Value) -> Value:
    return tirx.if_then_else(readable, value, tirx.const(0, str(value.ty.dtype).partition("x")[0]))
