"""Reads packed weights into vectors.

What a code or a byte of scale stands for is looked up, in a table that is made from the format's own expression.
That expression is written for a GPU, and may pass through subnormals, which some CPUs multiply very slowly.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import torch
from tvm import tirx

from moec.backends.cpu.forms import Form
from moec.backends.tirx.code import Code, Memory, Value, constants, index, joined, load
from moec.backends.tirx.scalars import FP8_SHRINK, parted, shrunk_fp8, spread, widen
from moec.ir.dtype import F8, I32, U8, DType
from moec.ir.expr import Expr, Var
from moec.ir.formats import FORMATS, Format
from moec.ir.interpret import scalar
from moec.ir.kernel import Buffer, Packed

RUN = 32  # weights. Every format's blocks are whole runs
_NIBBLES = 16
_QUAD = 4  # fp32 values in 16 bytes, which hold a run of 4-bit codes


def _for_each_byte(value: Callable[[Expr, Expr], Expr], dtype: DType, positions: int) -> torch.Tensor:
    byte, position = Var("byte", dtype), Var("position", I32)
    every = torch.arange(256, device="cpu").byte().view(dtype.to_torch())[:, None]
    given = {byte: every, position: torch.arange(positions, device="cpu").int()}
    return scalar(value(byte, position), given, None).expand(-1, positions)


@functools.cache
def _values(form: Format) -> torch.Tensor:
    return _for_each_byte(form.value, form.dtype, form.per_byte).flatten()


@functools.cache
def _scales(form: Format) -> torch.Tensor:
    """Each one repeated, so that a load fills its run's share of a vector."""
    return _for_each_byte(lambda byte, _: form.scale(byte), U8, _QUAD).flatten()


class Matrix:
    """One packed matrix, from the corner (`row`, `column`) on. Codes are addressed as bytes."""

    def __init__(
        self,
        code: Code,
        form: Form,
        packed: Packed,
        memories: Mapping[Buffer, Memory],
        first_word: Value,
        first_scale: Value,
        row: Value,
        column: Value,
    ) -> None:
        self.code, self.format, self.row, self.column = code, FORMATS[packed.format], row, column
        self.shrunk = self.format.dtype == F8 and "f16c" in form.flags  # converting is then faster than a table
        self.columns = packed.strides[-2]
        codes, scales = packed.stored
        self.codes, self.scales, self.scale_dtype = memories[codes], memories[scales], scales.dtype
        self.first_byte, self.row_bytes = first_word * codes.dtype.size, codes.strides[-2] * codes.dtype.size
        self.byte_stride = codes.strides[-1]
        self.first_scale, self.scale_strides = first_scale, scales.strides[-2:]

    def byte_at(self, row: Value, column: Value) -> Value:
        within = (self.column + column) >> self.format.per_byte.bit_length() - 1
        return self.first_byte + (self.row + row) * self.row_bytes + within * self.byte_stride

    def scale_at(self, row: Value, column: Value) -> Value:
        parts = zip((self.row + row, self.column + column), self.format.block, self.scale_strides, strict=True)
        return sum(((at >> size.bit_length() - 1) * stride for at, size, stride in parts if size), self.first_scale)

    def prefetch(self, row: Value, column: Value, ahead: int = 0) -> None:
        """The codes `ahead` bytes on, and their scales if rows do not share them."""
        self.code.prefetch(self.codes, self.byte_at(row, column) + ahead)
        height, width = self.format.block
        if height == 1 and width:
            self.code.prefetch(self.scales, self.scale_at(row, column) + ahead * self.format.per_byte // width)

    def bytes(self, row: Value, column: Value, count: int) -> Value:
        return self.code.let("codes", load(self.codes, self.byte_at(row, column), count, self.byte_stride))

    def values(self, row: Value, column: Value, width: int) -> Value:
        """Neighbouring codes' values, which `scale` suits. More than one start a byte."""
        form, per_byte = self.format, self.format.per_byte
        if self.shrunk:
            return shrunk_fp8(self.bytes(row, column, width))
        table = self.code.table(form.name, _values(form).tolist())
        places = [index(self.bytes(row, column + first, 1)) * per_byte for first in range(0, width, per_byte)]
        if width == 1:
            return load(table, places[0] + ((self.column + column) & per_byte - 1))
        return joined([load(table, place, per_byte) for place in places])

    def scale(self, row: Value, column: Value, count: int, width: int) -> Value:
        """The scales of `count` neighbouring blocks, each over its share of a vector."""
        at, stride, share = self.scale_at(row, column), self.scale_strides[1], width // count
        if self.scale_dtype == U8:
            table = self.code.table(f"{self.format.name}_scale", _scales(self.format).tolist())
            places = [index(load(self.scales, at + n * stride)) * _QUAD for n in range(count)]
            return (
                spread(load(table, places[0]), width)
                if count == 1
                else joined([load(table, place, share) for place in places])
            )
        scales = widen(load(self.scales, at, count, stride), self.scale_dtype)
        scales = scales * tirx.const(FP8_SHRINK, "float32") if self.shrunk else scales
        # TIRx wants a shuffle to take as many lanes as it gives.
        return (
            spread(scales, width) if count == 1 else tirx.Shuffle([scales] * share, [n // share for n in range(width)])
        )

    def weight(self, row: Value, column: Value) -> Value:
        return tirx.Mul(self.values(row, column, 1), self.scale(row, column, 1, 1))


class Spans:
    """Decodes `span` neighbours in a row at once, into vectors that one vector of scales suits.

    An order says which of the span's weights each element of the vectors holds.
    """

    blocks = 1  # in a span

    def __init__(self, matrix: Matrix, width: int) -> None:
        self.matrix, self.width = matrix, width
        sizes = matrix.columns, matrix.format.block[1] or 0
        self.span = RUN if any(size % (2 * RUN) for size in sizes) else 2 * RUN
        self.order = list(range(self.span))

    def floats(self, row: Value, column: Value) -> list[Value]:
        size, vectors = 2 * self.width, []  # 16-bit steps then fill a vector
        for first in range(0, self.span, size):
            both = self.matrix.code.let("values", self.matrix.values(row, column + first, size))
            vectors += [tirx.Shuffle([both], list(range(start, start + self.width))) for start in (0, self.width)]
        return vectors

    def scales(self, row: Value, column: Value) -> Value:
        return self.matrix.code.let("scales", self.matrix.scale(row, column, self.blocks, self.width))

    def weights(self, row: Value, column: Value) -> list[Value]:
        scales = self.scales(row, column)
        return [tirx.Mul(vector, scales) for vector in self.floats(row, column)]


class Nibbles(Spans):
    """Looks a whole vector of 4-bit codes up in registers. Their values have so few bits that bf16 holds them."""

    def __init__(self, matrix: Matrix, width: int) -> None:
        self.matrix, self.width, self.span, self.blocks = matrix, width, 8 * width, width // _QUAD
        bits = _values(matrix.format)[: 2 * _NIBBLES : 2].view(torch.int32)
        assert not (bits & 0xFFFF).any()
        self.table: list[int] = (bits >> 16 & 0xFFFF).tolist()
        self.pair_order = [weight for vector in self.arrangement() for weight in vector]
        self.order = [weight for vector in self.arrangement() for parity in (0, 1) for weight in vector[parity::2]]

    def arrangement(self) -> list[list[int]]:
        return [list(range(nibble, self.span, 4)) for nibble in range(4)]

    def pairs(self, row: Value, column: Value) -> list[Value]:
        kind = f"uint16x{2 * self.width}"
        codes = tirx.reinterpret(kind, self.matrix.bytes(row, column, 4 * self.width))
        table = constants(self.table * (2 * self.width // _NIBBLES), "uint16")
        return [self.look_up(kind, table, codes >> tirx.const(shift, "uint16")) for shift in (0, 4, 8, 12)]

    def look_up(self, kind: str, table: Value, places: Value) -> Value:
        return self.matrix.code.let("found", tirx.call_pure_extern(kind, "look_up", table, places))

    def floats(self, row: Value, column: Value) -> list[Value]:
        return [vector for pairs in self.pairs(row, column) for vector in parted(pairs, self.width)]


class _NibblesByBytes(Nibbles):
    """For a form that looks up bytes: a value's two are found apart, and then joined."""

    def halves(self) -> list[list[int]]:
        """A shuffle is cheap if it keeps each byte within its 16."""
        return [[at for at in range(4 * self.width) if at // 8 % 2 == half] for half in (0, 1)]

    def arrangement(self) -> list[list[int]]:
        return [[2 * at + nibble for at in half] for nibble in (0, 1) for half in self.halves()]

    def pairs(self, row: Value, column: Value) -> list[Value]:
        size, vectors = 4 * self.width, []
        tables = [constants([bits >> shift & 0xFF for bits in self.table] * self.blocks, "uint8") for shift in (0, 8)]
        codes = self.matrix.bytes(row, column, size)
        for nibbles in (codes & tirx.const(15, "uint8"), codes >> tirx.const(4, "uint8")):
            found = [self.look_up(f"uint8x{size}", table, nibbles) for table in tables]
            for half in self.halves():
                pairs = tirx.Shuffle(found, [byte for at in half for byte in (at, size + at)])
                vectors.append(self.matrix.code.let("pairs", tirx.reinterpret(f"uint16x{size // 2}", pairs)))
        return vectors


def spans_of(matrix: Matrix, form: Form) -> Spans:
    if form.look_up and matrix.format.per_byte == 2 and matrix.columns >= 8 * form.width:
        return (Nibbles if form.pair_dot else _NibblesByBytes)(matrix, form.width)
    return Spans(matrix, form.width)
