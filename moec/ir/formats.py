"""The formats that weights are packed in, each with the one expression that decodes it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from moec.ir.dtype import BF16, F8, F32, I32, U8, DType
from moec.ir.expr import Expr, bitcast, call, cast, const, equal, maximum, where

FP8_MAX = 448.0
USUAL_ZERO = 8  # the INT4 code that stands for zero, where a block has no zero point
_LEAST_PEAK = 2.0**-100  # keeps the inverse finite for a group of zeros


Block = tuple[int | None, int | None]  # rows and columns; None is all of them

# What follows a weight's name, in the names of the tensors that go with its codes.
SCALE, SECOND_SCALE, ZERO_POINT = SUFFIXES = ("_scale", "_scale_2", "_zero")


class Part(NamedTuple):
    """A tensor beside the codes, with one element for each block of the matrix."""

    suffix: str
    block: Block
    dtype: DType | None  # None: any floating-point type

    @property
    def usual_dtype(self) -> DType:
        """The one that it is published in: scales of short groups are 16-bit."""
        return self.dtype or (BF16 if self.block[0] == 1 and self.block[1] else F32)

    def block_of(self, rows: int, columns: int) -> tuple[int, int]:
        return self.block[0] or rows, self.block[1] or columns

    def shape(self, rows: int, columns: int) -> tuple[int, int]:
        height, width = self.block_of(rows, columns)
        return -(-rows // height), -(-columns // width)


@dataclass(frozen=True)
class Format:
    """A matrix [out, in] is stored as codes, packed along `in`, and one scale for each block."""

    name: str
    dtype: DType
    per_byte: int
    block: Block
    # A code's value, from the little-endian word that holds it, its position there, and any zero point.
    value: Callable[..., Expr]
    scale_dtype: DType | None = None  # None: any floating-point type
    zero_points: bool = False  # each block has a byte, which is subtracted from its codes
    second_scale: bool = False  # one number multiplies all of the matrix's scales

    @property
    def parts(self) -> tuple[Part, ...]:
        scale = Part(SCALE, self.block, self.scale_dtype)
        if self.zero_points:
            return scale, Part(ZERO_POINT, self.block, U8)
        return (scale, Part(SECOND_SCALE, (None, None), None)) if self.second_scale else (scale,)

    @property
    def bytes(self) -> float:
        """For each weight, with its share of each part, in that part's usual dtype."""
        blocked = [part for part in self.parts if all(part.block)]
        return 1 / self.per_byte + sum(part.usual_dtype.size / math.prod(part.block_of(0, 0)) for part in blocked)

    def stored_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return rows, columns // self.per_byte

    def scale_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return self.parts[0].shape(rows, columns)

    def refines(self, other: Format) -> bool:
        """Whether the other's codes serve in this format, with each scale repeated over the blocks within its own."""
        alike = replace(self, name=other.name, block=other.block) == other
        return alike and all(
            old is None or (new and old % new == 0) for new, old in zip(self.block, other.block, strict=True)
        )

    def decode(self, word: Expr, position: Expr, scale: Expr, *more: Expr) -> Expr:
        """One weight, in fp32, from its code and its element of each of `parts`."""
        factor, others = self.scale(scale), [cast(one, F32) for one in more]
        if self.second_scale:
            return self.value(word, position) * (factor * others[0])
        return self.value(word, position, *others) * factor

    def scale(self, stored: Expr) -> Expr:
        return _e8m0(stored) if self.scale_dtype == U8 else cast(stored, F32)


def weight_of(name: str) -> str:
    """The name of the weight that a scale or zero point goes with. Any other name is given back."""
    return next((name.removesuffix(suffix) for suffix in SUFFIXES if name.endswith(suffix)), name)


def activation_group(name: str) -> int:
    """The channels that share a scale in what an FP8 product multiplies these weights by; 0 if they are not FP8."""
    return (FORMATS[name].block[1] or 128) if name in FORMATS and FORMATS[name].dtype == F8 else 0


def activation_code(value: Expr, peak: Expr) -> Expr:
    """`peak` is the largest magnitude in the value's group. bf16 values often tie, so each rounding here is exact."""
    return cast(value * call("quotient", FP8_MAX, maximum(peak, _LEAST_PEAK)), F8)


def activation_scale(peak: Expr) -> Expr:
    return maximum(peak, _LEAST_PEAK) * (1 / FP8_MAX)


def _e4m3(word: Expr, position: Expr) -> Expr:
    return cast(word, F32)


def _e2m1(word: Expr, position: Expr) -> Expr:
    # With its sign at bit 31 and the rest from bit 22, a code reads as its value over 2¹²⁶, subnormals too.
    # One multiplication makes both copies, and codes four apart share the masking before it.
    two = cast(word, I32) >> (position & 2) * 4 & 0x000F000F << (position & 1) * 4
    return bitcast(two * (const(0x10400000) >> (position & 5) * 4) & 0x81C00000 - 2**32, F32) * 2.0**63 * 2.0**63


def _int4(word: Expr, position: Expr, zero: Expr | int = USUAL_ZERO) -> Expr:
    # Masked where it lies, a code is a subnormal, which spares a shift and a conversion. The first product
    # is the code over 2²², wherever it lay.
    half, place = cast(word, I32) >> (position & 4) * 4, (position & 3) * 4
    return (bitcast(half & 15 << place, F32) * bitcast(254 - place << 23, F32) - zero * 2.0**-22) * 2.0**22


def _e8m0(code: Expr) -> Expr:
    # Code 0 is 2⁻¹²⁷, a subnormal, and 255 is NaN.
    code = cast(code, I32)
    return bitcast(where(equal(code, 255), 0x7FC00000, maximum(code << 23, 1 << 22)), F32)


FORMATS = {
    one.name: one
    for one in (
        Format("fp8", F8, 1, (128, 128), _e4m3),
        Format("fp8_64", F8, 1, (64, 64), _e4m3),
        Format("fp8_32", F8, 1, (32, 32), _e4m3),
        Format("fp8_channel", F8, 1, (1, None), _e4m3),
        Format("fp8_tensor", F8, 1, (None, None), _e4m3),
        Format("mxfp4", U8, 2, (1, 32), _e2m1, U8),
        Format("nvfp4", U8, 2, (1, 16), _e2m1, F8, second_scale=True),
        Format("int4", U8, 2, (1, 32), _int4),
        Format("int4_64", U8, 2, (1, 64), _int4),
        Format("int4_128", U8, 2, (1, 128), _int4),
        Format("int4_zp", U8, 2, (1, 32), _int4, zero_points=True),
        Format("int4_64_zp", U8, 2, (1, 64), _int4, zero_points=True),
        Format("int4_128_zp", U8, 2, (1, 128), _int4, zero_points=True),
    )
}
