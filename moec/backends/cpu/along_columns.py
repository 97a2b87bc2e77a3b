"""Products whose right factor has any strides, such as a transposed one."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from tvm import tirx

from moec.backends.cpu.blocked import GROUP, Blocked, Lines, quotient
from moec.backends.tirx.code import LINE_BYTES, Value, index, load, round_up
from moec.backends.tirx.scalars import multiply_add, pair_of, widen
from moec.ir.dtype import BF16

_PANEL_DEPTH = 64
_PADDING = LINE_BYTES // 4  # cells, which keep rows out of each other's cache sets
_DEPTHS_AT_ONCE = 8


class AlongColumns(Blocked):
    """For any strides: a vector holds neighbouring columns.

    A micro-kernel's operands are 32-bit cells, each an fp32 value or, if `paired`, two neighbouring depths in bf16.
    """

    few_rows = 2

    def run(self, start: int, stop: Value) -> None:
        known = isinstance(stop, int)
        self.size = min(_PANEL_DEPTH, round_up(stop - start, 2)) if known else _PANEL_DEPTH
        with self.chunks(start, stop, self.size):
            stream = partial(self.stream, math.gcd(stop - start, _DEPTHS_AT_ONCE) if known else 1)
            self.by_row_count(stream, self.reuse, alike=not self.multiplies_pairs())

    def multiplies_pairs(self) -> bool:
        return bool(self.isa.pair_dot) and self.left.dtype == self.right.dtype == BF16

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
        return pair_of(values[0], values[1], 2 * step + 1 < self.length) if self.paired else values[0]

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
        # A narrow product, such as LoRA's, fills only some of a row's accumulators, and takes more rows instead.
        across = min(GROUP, -(-right.most // width))
        rows = self.isa.rows * min(2, GROUP // across)
        groups = code.let("groups", quotient(right.count + (across * width - 1), across * width))
        sweeps = code.let("sweeps", quotient(self.left.count + (rows - 1), rows))
        pace = code.let("pace", tirx.truncdiv(groups * sweeps + (self.size - 1), groups * sweeps))
        with code.loop("columns", groups) as group:
            for top, height in self.row_groups(rows):
                # Each micro-kernel fetches its share of the next chunk.
                fetched = code.let("fetched", (group * sweeps + quotient(top, rows)) * pace)
                with code.loop("ahead", tirx.min(pace, self.size - fetched)) as ahead:
                    self.prefetch(self.first + self.size + fetched + ahead)
                self.sweep(left, top, height, [(group * across + n) * width for n in range(across)])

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
