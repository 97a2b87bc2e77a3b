"""Reads packed weights into vectors.

What a code or a byte of scale stands for is looked up, in a table that is made from the format's own expression.
That expression is written for a GPU, and may pass through subnormals, which some CPUs multiply very slowly.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from tvm import tirx

from moec.backends.cpu.instruction_sets import InstructionSet
from moec.backends.tirx.code import Code, Memory, Value, constants, index, joined, load
from moec.backends.tirx.scalars import FP8_SHRINK, parted, shrunk_fp8, spread, widen
from moec.ir.dtype import F8, U8, DType
from moec.ir.expr import Var
from moec.ir.formats import FORMATS, USUAL_ZERO, Block, Format
from moec.ir.interpret import code_values, scalar
from moec.ir.kernel import Buffer, Packed

RUN = 32  # weights. A block is whole runs, or half of one
_NIBBLES = 16
_QUAD = 4  # fp32 values in 16 bytes, which hold a run of 4-bit codes


@functools.cache
def _values(packing: Format) -> torch.Tensor:
    return torch.tensor(code_values(packing), dtype=torch.float32, device="cpu").flatten()


@functools.cache
def _scales(packing: Format) -> torch.Tensor:
    """Each one repeated, so that a load fills its run's share of a vector."""
    byte = Var("byte", packing.scale_dtype or U8)
    every = torch.arange(256, device="cpu").byte().view(byte.dtype.to_torch())
    return scalar(packing.scale(byte), {byte: every}, None).repeat_interleave(_QUAD)


class _Part(NamedTuple):
    """Where a matrix's scales, zero points or second scale lie."""

    memory: Memory
    dtype: DType
    first: Value
    strides: Sequence[int]
    block: Block


class Matrix:
    """One packed matrix, from the corner (`row`, `column`) on. Codes are addressed as bytes.

    `firsts` says where the matrix starts in each of its buffers.
    """

    def __init__(
        self,
        code: Code,
        isa: InstructionSet,
        packed: Packed,
        memories: Mapping[Buffer, Memory],
        firsts: Sequence[Value],
        row: Value,
        column: Value,
    ) -> None:
        self.code, self.format, self.row, self.column = code, FORMATS[packed.format], row, column
        self.converts = "f16c" in isa.flags  # converting FP8 is then faster than a table
        self.shrunk = self.format.dtype == F8 and self.converts
        self.columns = packed.strides[-2]
        codes, *others = packed.stored
        self.codes, self.byte_stride = memories[codes], codes.strides[-1]
        self.first_byte, self.row_bytes = firsts[0] * codes.dtype.size, codes.strides[-2] * codes.dtype.size
        self.parts = [
            _Part(memories[buffer], buffer.dtype, first, buffer.strides[-2:], part.block)
            for buffer, first, part in zip(others, firsts[1:], self.format.parts, strict=True)
        ]

    def byte_at(self, row: Value, column: Value) -> Value:
        within = (self.column + column) >> self.format.per_byte.bit_length() - 1
        return self.first_byte + (self.row + row) * self.row_bytes + within * self.byte_stride

    def part_at(self, part: _Part, row: Value, column: Value) -> Value:
        sides = zip((self.row + row, self.column + column), part.block, part.strides, strict=True)
        return sum(((at >> size.bit_length() - 1) * stride for at, size, stride in sides if size), part.first)

    def prefetch(self, row: Value, column: Value, ahead: int = 0) -> None:
        """The codes `ahead` bytes on, and those of their parts that rows do not share."""
        self.code.prefetch(self.codes, self.byte_at(row, column) + ahead)
        for part in self.parts:
            if part.block[0] == 1 and (width := part.block[1]):
                self.code.prefetch(part.memory, self.part_at(part, row, column) + ahead * self.format.per_byte // width)

    def bytes(self, row: Value, column: Value, count: int) -> Value:
        return self.code.let("codes", load(self.codes, self.byte_at(row, column), count, self.byte_stride))

    def values(self, row: Value, column: Value, width: int) -> Value:
        """Neighbouring codes' values, which `scale` suits. More than one start a byte."""
        per_byte = self.format.per_byte
        if self.shrunk:
            return shrunk_fp8(self.bytes(row, column, width))
        table = self.code.table(self.format.name, _values(self.format).tolist())
        places = [index(self.bytes(row, column + first, 1)) * per_byte for first in range(0, width, per_byte)]
        if width == 1:
            return load(table, places[0] + ((self.column + column) & per_byte - 1))
        return joined([load(table, place, per_byte) for place in places])

    def scale(self, row: Value, column: Value, count: int, width: int) -> Value:
        """The scales of `count` neighbouring blocks, each over its share of a vector."""
        part, last = self.parts[0], self.parts[-1]
        at, stride = self.part_at(part, row, column), part.strides[1]
        if part.dtype == U8 or (part.dtype == F8 and not self.converts):
            table = self.code.table(f"{self.format.name}_scale", _scales(self.format).tolist())
            places = [index(load(part.memory, at + n * stride)) * _QUAD for n in range(count)]
            shares = [load(table, place, 1 if count == 1 else width // count) for place in places]
            scales = spread(shares[0], width) if count == 1 else joined(shares)
        else:
            scales = widen(load(part.memory, at, count, stride), part.dtype)
            scales = _shared_out(scales * tirx.const(FP8_SHRINK, "float32") if self.shrunk else scales, count, width)
        if self.format.second_scale:
            return tirx.Mul(scales, spread(widen(load(last.memory, last.first), last.dtype), width))
        return scales

    def offset(self, row: Value, column: Value, count: int, width: int) -> Value:
        """As `scale`, what zero points take from `values`, which have the usual one taken already."""
        part = self.parts[1]
        zeros = widen(load(part.memory, self.part_at(part, row, column), count, part.strides[1]), U8)
        return _shared_out(zeros - tirx.const(USUAL_ZERO, "float32"), count, width)

    def weight(self, row: Value, column: Value) -> Value:
        value = self.values(row, column, 1)
        value = tirx.Sub(value, self.offset(row, column, 1, 1)) if self.format.zero_points else value
        return tirx.Mul(value, self.scale(row, column, 1, 1))


def _shared_out(values: Value, count: int, width: int) -> Value:
    # TIRx wants a shuffle to take as many lanes as it gives.
    share = width // count
    return spread(values, width) if count == 1 else tirx.Shuffle([values] * share, [n // share for n in range(width)])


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

    def offsets(self, row: Value, column: Value) -> Value:
        return self.matrix.code.let("offsets", self.matrix.offset(row, column, self.blocks, self.width))

    def weights(self, row: Value, column: Value) -> list[Value]:
        scales, vectors = self.scales(row, column), self.floats(row, column)
        if self.matrix.format.zero_points:
            offsets = self.offsets(row, column)
            vectors = [tirx.Sub(vector, offsets) for vector in vectors]
        return [tirx.Mul(vector, scales) for vector in vectors]


class _ShortBlocks(Spans):
    """No one vector of scales suits a span, so each vector comes scaled."""

    def floats(self, row: Value, column: Value) -> list[Value]:
        scales = (self.matrix.scale(row, column + first, 1, self.width) for first in range(0, self.span, self.width))
        return list(map(tirx.Mul, super().floats(row, column), scales))

    def scales(self, row: Value, column: Value) -> Value:
        return spread(tirx.const(1, "float32"), self.width)


class Nibbles(Spans):
    """Looks a whole vector of 4-bit codes up in registers. Their values have so few bits that bf16 holds them.

    In each of the span's vectors, fp32 lane n holds weights of block 8n // (the block's width), and of no other.
    """

    def __init__(self, matrix: Matrix, width: int) -> None:
        self.matrix, self.width, self.span = matrix, width, 8 * width
        self.blocks = max(1, self.span // (matrix.format.block[1] or self.span))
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
    """For an instruction set that looks up bytes: a value's two are found apart, and then joined."""

    def halves(self) -> list[list[int]]:
        """A shuffle is cheap if it keeps each byte within its 16."""
        return [[at for at in range(4 * self.width) if at // 8 % 2 == half] for half in (0, 1)]

    def sources(self) -> list[int]:
        """The byte of the span that each place takes. Half a run's bytes must reach the same lanes of both halves."""
        quads = (0, 2, 1, 3) if self.blocks > self.width // _QUAD else (0, 1, 2, 3)
        return [at // 16 * 16 + 4 * quads[at // 4 % 4] + at % 4 for at in range(4 * self.width)]

    def arrangement(self) -> list[list[int]]:
        sources = self.sources()
        return [[2 * sources[at] + nibble for at in half] for nibble in (0, 1) for half in self.halves()]

    def pairs(self, row: Value, column: Value) -> list[Value]:
        size, vectors = 4 * self.width, []
        tables = [constants([bits >> shift & 0xFF for bits in self.table] * (size // 16), "uint8") for shift in (0, 8)]
        codes = tirx.Shuffle([self.matrix.bytes(row, column, size)], self.sources())
        for nibbles in (codes & tirx.const(15, "uint8"), codes >> tirx.const(4, "uint8")):
            found = [self.look_up(f"uint8x{size}", table, nibbles) for table in tables]
            for half in self.halves():
                pairs = tirx.Shuffle(found, [byte for at in half for byte in (at, size + at)])
                vectors.append(self.matrix.code.let("pairs", tirx.reinterpret(f"uint16x{size // 2}", pairs)))
        return vectors


def spans_of(matrix: Matrix, isa: InstructionSet) -> Spans:
    if isa.look_up and matrix.format.per_byte == 2 and matrix.columns >= 8 * isa.width:
        return (Nibbles if isa.pair_dot else _NibblesByBytes)(matrix, isa.width)
    return (_ShortBlocks if (matrix.format.block[1] or RUN) < RUN else Spans)(matrix, isa.width)
