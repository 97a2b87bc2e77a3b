"""What register-blocked matrix products share: their factors, and the steps of a micro-kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from moec.backends.cpu.instruction_sets import InstructionSet
from moec.backends.tirx.code import Code, Memory, Value, index, load, round_up
from moec.backends.tirx.scalars import multiply_add
from moec.ir.dtype import DType

GROUP = 4  # accumulators in each row of a micro-kernel

Lines = Callable[[Value], Value]  # a line -> its fp32 value at one depth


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


def padded_columns(columns: int, isa: InstructionSet) -> int:
    """The row length that a result needs, since micro-kernels write whole groups."""
    return round_up(columns, GROUP * isa.width)


def quotient(size: Value, divisor: int) -> Value:
    return size // divisor if isinstance(size, int) else tirx.truncdiv(size, divisor)


class Blocked:
    few_rows: int  # up to this many, reading the right factor costs more than the arithmetic

    def __init__(self, code: Code, isa: InstructionSet, left: Left, right: Right, out: Memory, at: Value) -> None:
        self.code, self.isa, self.left, self.right, self.out, self.at = code, isa, left, right, out, at
        self.width, self.out_row = isa.width, padded_columns(right.most, isa)
        self.sums = code.array("sums", f"float32x{self.width}", max(isa.rows, GROUP) * GROUP)

    @contextmanager
    def chunks(self, start: int, stop: Value, size: int) -> Iterator[None]:
        """A loop over the depth. Within it, `first` and `length` give the chunk."""
        with self.code.loop("chunk", quotient(stop - start + (size - 1), size)) as chunk:
            self.first = self.code.let("first", chunk * size + start)
            even = isinstance(stop, int) and (stop - start) % size == 0
            self.length = size if even else self.code.let("length", tirx.min(stop - self.first, size))
            yield

    def by_row_count(self, few: Callable[[], None], many: Callable[[], None], alike: bool) -> None:
        """`alike` says that the two give the same bits."""
        if self.isa.invariant and not alike:
            many()
            return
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

    def add_products(self, lefts: list[Value], rights: list[Value]) -> None:
        """One step of a micro-kernel. It holds one operand and the shorter list, so the sums stay in registers."""
        held: dict[tuple[bool, int], Value] = {}

        def operand(right: bool, number: int) -> Value:
            if (right, number) not in held:
                held[right, number] = self.code.let("operand", (rights if right else lefts)[number])
            return held[right, number]

        places = [(row, column) for row in range(len(lefts)) for column in range(len(rights))]
        for row, column in sorted(places, key=lambda place: place[len(lefts) <= len(rights)]):
            slot = row * len(rights) + column
            total = multiply_add(operand(False, row), operand(True, column), load(self.sums, slot))
            self.code.store(self.sums, slot, total)

    def place(self, row: Value) -> Value:
        return self.at + row * self.out_row
