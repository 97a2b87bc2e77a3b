"""PTX instructions on the bytes and halves of a 32-bit register, which Triton has no words for."""

from __future__ import annotations

import struct
from dataclasses import dataclass

from moec.ir.dtype import F16, I32, DType
from moec.ir.expr import Expr, Operand, cast, const

PERMUTE = "prmt.b32 $0, $1, $2, $3;"
TWICE = "mov.b32 $0, {$1, $1};"
HALVES = ("mov.b32 {$0, _}, $1;", "mov.b32 {_, $0}, $1;")
# `div.rn` calls a routine for extreme operands, and every load in flight is awaited before a call. This is its usual
# path alone: a reciprocal, refined once, and the quotient, corrected by its remainder. Both operands are first scaled
# by 2⁻¹⁶, so that the reciprocal of any finite divisor from 2⁻¹¹⁰ up is a normal number.
QUOTIENT = (
    "{ .reg .f32 a, b, r, e, q; mul.rn.f32 a, $1, 0f37800000; mul.rn.f32 b, $2, 0f37800000; rcp.approx.ftz.f32 r, b;"
    " neg.f32 b, b; fma.rn.f32 e, b, r, 0f3F800000; fma.rn.f32 r, r, e, r; mul.rn.f32 q, a, r;"
    " fma.rn.f32 e, b, q, a; fma.rn.f32 $0, e, r, q; }"
)


@dataclass(frozen=True, eq=False)
class Ptx(Expr):
    """One instruction for each element. In its text, $0 is the result and the others are `args`."""

    text: str
    args: tuple[Expr, ...]
    dtype: DType

    @property
    def opcode(self) -> str:
        """Its name in the printed IR."""
        return ("low", "high")[HALVES.index(self.text)] if self.text in HALVES else self.text.split()[0]

    @property
    def constraints(self) -> str:
        return "=" + ",".join("h" if value.dtype.size == 2 else "r" for value in (self, *self.args))


def word(bits: int) -> Expr:
    """A register's bits as a constant."""
    return const((bits + 2**31) % 2**32 - 2**31)


def permute(first: Expr, second: Operand, selector: Expr) -> Expr:
    """Each of the selector's four low nibbles picks one of eight bytes, or with 8 added, that byte's sign."""
    return Ptx(PERMUTE, (first, const(second), selector), I32)


def exponent_twice(byte: Expr) -> Expr:
    """The bf16 number with this exponent field and no fraction, in both halves."""
    return cast(byte, I32) * 0x00800080


@dataclass(frozen=True)
class Pairs:
    """Arithmetic on two numbers of a 16-bit dtype at once. It rounds once, to nearest even, and keeps subnormals."""

    dtype: DType

    def constant(self, low: float, high: float | None = None) -> Expr:
        """The dtype has to hold both exactly."""
        numbers = (low, low if high is None else high)
        halves = (struct.pack("<e", one) if self.dtype == F16 else struct.pack("<f", one)[2:] for one in numbers)
        return word(int.from_bytes(b"".join(halves), "little"))

    def twice(self, value: Expr) -> Expr:
        return Ptx(TWICE, (value,), I32)

    def halves(self, pair: Expr) -> tuple[Expr, ...]:
        return tuple(Ptx(text, (pair,), self.dtype) for text in HALVES)

    def mul(self, a: Expr, b: Expr) -> Expr:
        return Ptx(f"mul.rn.{self.dtype}x2 $0, $1, $2;", (a, b), I32)

    def fma(self, a: Expr, b: Expr, c: Expr) -> Expr:
        return Ptx(f"fma.rn.{self.dtype}x2 $0, $1, $2, $3;", (a, b, c), I32)
