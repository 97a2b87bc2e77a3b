"""Reads packed weights into vectors, by their format's own expressions."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import torch
from tvm import tirx

from moec.backends.tvm.code import Code, Memory, Value, constants, index, joined, load
from moec.backends.tvm.forms import Form
from moec.backends.tvm.scalars import evaluated, parted, spread
from moec.ir.dtype import I32
from moec.ir.expr import ZERO, Var
from moec.ir.formats import FORMATS, Format
from moec.ir.interpret import scalar
from moec.ir.kernel import Buffer, Packed

RUN = 32  # weights. Every format's blocks are whole runs
_TABLE = 16  # bytes that a byte shuffle picks from


@functools.cache
def _table(form: Format) -> torch.Tensor:
    """The value at each position of each byte. A GPU's expression for it may take a CPU through slow subnormals."""
    byte, position = Var("byte", form.dtype), Var("position", I32)
    every = {
        byte: torch.arange(256, device="cpu").byte()[:, None],
        position: torch.arange(form.per_byte, device="cpu").int(),
    }
    return scalar(form.value(byte, position), every, None)


def _repeated(vector: Value, size: int, times: int) -> Value:
    if size == 1:
        return spread(vector, times)
    return tirx.Shuffle([vector] * times, [n // times for n in range(size * times)])  # TIRx wants as many lanes in


class Matrix:
    """One expert's weights, from the corner (`row`, `column`) on. Codes are addressed as bytes."""

    def __init__(
        self,
        code: Code,
        packed: Packed,
        memories: Mapping[Buffer, Memory],
        first_word: Value,
        first_scale: Value,
        row: Value,
        column: Value,
    ) -> None:
        self.code, self.format, self.row, self.column = code, FORMATS[packed.format], row, column
        self.columns = packed.strides[-2]
        self.block = self.format.block_of(self.columns)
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

    def bytes(self, row: Value, column: Value, count: int) -> Value:
        return self.code.let("codes", load(self.codes, self.byte_at(row, column), count, self.byte_stride))

    def scale(self, row: Value, column: Value, count: int, width: int) -> Value:
        """The scales of `count` blocks, each over its share of a vector."""
        stored = Var("scale", self.scale_dtype)
        given = load(self.scales, self.scale_at(row, column), count, self.scale_strides[1])
        return _repeated(evaluated(self.code, self.format.scale(stored), {stored: given}, count), count, width // count)

    def values(self, row: Value, column: Value, width: int) -> Value:
        """Neighbouring codes' values, with no scale. More than one start a byte."""
        form, per_byte = self.format, self.format.per_byte
        if per_byte == 1:
            given = {Var("byte", form.dtype): self.bytes(row, column, width)}
            return evaluated(self.code, form.value(*given, ZERO), given, width)
        table = self.code.table(form.name, _table(form).flatten().tolist())
        places = [index(self.bytes(row, column + first, 1)) * per_byte for first in range(0, width, per_byte)]
        if width == 1:
            return load(table, places[0] + ((self.column + column) & per_byte - 1))
        return joined([load(table, place, per_byte) for place in places])

    def weight(self, row: Value, column: Value) -> Value:
        return tirx.Mul(self.values(row, column, 1), self.scale(row, column, 1, 1))


class Spans:
    """Decodes `span` neighbours in a row at once, into vectors that one vector of scales suits.

    An order says which of the span's weights each element of the vectors holds.
    """

    pair_order: list[int] | None = None  # for `pairs`, if it has them

    def __init__(self, matrix: Matrix, width: int) -> None:
        self.matrix, self.width = matrix, width
        self.span = 2 * RUN if matrix.columns % (2 * RUN) == matrix.block[1] % (2 * RUN) == 0 else RUN
        self.order = list(range(self.span))

    def floats(self, row: Value, column: Value) -> list[Value]:
        size, vectors = 2 * self.width, []  # 16-bit steps then fill a vector
        for first in range(0, self.span, size):
            both = self.matrix.values(row, column + first, size)
            vectors += [tirx.Shuffle([both], list(range(start, start + self.width))) for start in (0, self.width)]
        return vectors

    def pairs(self, row: Value, column: Value) -> list[Value]:
        raise NotImplementedError

    def scales(self, row: Value, column: Value) -> Value:
        return self.matrix.scale(row, column, max(1, self.span // max(RUN, self.matrix.block[1])), self.width)

    def weights(self, row: Value, column: Value) -> list[Value]:
        """`floats`, scaled."""
        scales = self.matrix.code.let("scales", self.scales(row, column))
        return [tirx.Mul(vector, scales) for vector in self.floats(row, column)]


class _Nibbles(Spans):
    """Looks 4-bit codes up, a vector of bytes at a time. Their values have so few bits that bf16 holds them."""

    def __init__(self, matrix: Matrix, width: int) -> None:
        self.matrix, self.width, self.span, size = matrix, width, 8 * width, 4 * width
        bits = _table(matrix.format)[:_TABLE, 0].view(torch.int32).repeat(size // _TABLE)
        assert not (bits & 0xFFFF).any()
        self.tables = [constants((bits >> shift & 0xFF).tolist(), "uint8") for shift in (16, 24)]
        # A shuffle is cheap if it keeps each byte within its 16.
        self.halves = [[at for at in range(size) if at % _TABLE // (_TABLE // 2) == half] for half in (0, 1)]
        vectors = [[2 * at + nibble for at in half] for nibble in (0, 1) for half in self.halves]
        self.pair_order = [weight for vector in vectors for weight in vector]
        self.order = [weight for vector in vectors for parity in (0, 1) for weight in vector[parity::2]]

    def pairs(self, row: Value, column: Value) -> list[Value]:
        code, size, vectors = self.matrix.code, 4 * self.width, []
        codes = self.matrix.bytes(row, column, size)
        for nibbles in (codes & tirx.const(15, "uint8"), codes >> tirx.const(4, "uint8")):
            found = [
                code.let("byte", tirx.call_pure_extern(f"uint8x{size}", "look_up", t, nibbles)) for t in self.tables
            ]
            for half in self.halves:
                pairs = tirx.Shuffle(found, [byte for at in half for byte in (at, size + at)])
                vectors.append(code.let("pairs", tirx.reinterpret(f"uint16x{size // 2}", pairs)))
        return vectors

    def floats(self, row: Value, column: Value) -> list[Value]:
        return [vector for pairs in self.pairs(row, column) for vector in parted(pairs, self.width)]


def spans_of(matrix: Matrix, form: Form) -> Spans:
    looks_up = form.look_up and matrix.format.per_byte == 2 and matrix.columns >= 8 * form.width
    return (_Nibbles if looks_up else Spans)(matrix, form.width)
