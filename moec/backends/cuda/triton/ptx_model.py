"""What the instructions of `registers` compute, by the PTX manual. Every operand and result is raw bits."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from moec.backends.cuda.triton.registers import HALVES, PERMUTE, QUOTIENT, TWICE

Bits = np.ndarray

# The bits of the significand, and the exponent of the least subnormal.
_FLOATS = {"f16": (11, -24), "bf16": (8, -133)}
_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "mul.rn": np.multiply,
    "fma.rn": lambda a, b, c: a * b + c,  # a double holds the product exactly
}


@cache
def model(text: str) -> Callable[..., Bits]:
    """It takes and gives arrays of `uint32`. A 16-bit value lies in the low half."""
    if text == PERMUTE:
        return _permute
    if text == QUOTIENT:
        return quotient
    if text == TWICE:
        return lambda half: half << 16 | half
    if text in HALVES:
        return lambda pair: pair >> 16 * HALVES.index(text) & 0xFFFF
    found = re.fullmatch(r"([\w.]+)\.(b?f16)x2 \$0(, \$\d)+;", text)
    if not found or found[1] not in _ARITHMETIC:
        raise NotImplementedError(f"the simulator has no model of `{text}`")
    return partial(_on_pairs, _ARITHMETIC[found[1]], found[2])


def _permute(first: Bits, second: Bits, selector: Bits) -> Bits:
    def chosen(nibble: Bits) -> Bits:
        byte = np.where(nibble & 4, second, first) >> (nibble & 3) * 8 & 0xFF
        return np.where(nibble & 8, (byte >> 7) * 0xFF, byte)

    return np.bitwise_or.reduce([chosen(selector >> 4 * n) << 8 * n for n in range(4)])


def quotient(dividend: Bits, divisor: Bits, reciprocal_error: int = 1) -> Bits:
    """`rcp.approx` may be off by one in its last place."""

    def fma(x: np.ndarray, y: np.ndarray, z: np.ndarray | float) -> np.ndarray:
        return (x.astype(np.longdouble) * y + z).astype(np.float32)

    a, b = (np.atleast_1d(bits).view(np.float32) * np.float32(2.0**-16) for bits in (dividend, divisor))
    r = ((1 / b).view(np.int32) + reciprocal_error).view(np.float32)
    r = fma(r, fma(-b, r, 1.0), r)
    return fma(fma(-b, a * r, a), r, a * r).view(np.uint32).reshape(divisor.shape)


def _on_pairs(op: Callable[..., np.ndarray], kind: str, *operands: Bits) -> Bits:
    low, high = (_rounded(op(*(_number(one >> shift, kind) for one in operands)), kind) for shift in (0, 16))
    return high << 16 | low


def _number(bits: Bits, kind: str) -> np.ndarray:
    narrow = bits.astype(np.uint16).view(np.float16) if kind == "f16" else (bits << 16).view(np.float32)
    return narrow.astype(np.float64)


def _rounded(number: np.ndarray, kind: str) -> Bits:
    """To nearest even in one step, with subnormals."""
    digits, least = _FLOATS[kind]
    unit = np.maximum(np.frexp(number)[1] - digits, least)
    exact = np.ldexp(np.rint(np.ldexp(number, -unit)), unit)
    bits = exact.astype(np.float16).view(np.uint16) if kind == "f16" else exact.astype(np.float32).view(np.uint32) >> 16
    return np.where(np.isnan(number), 0x7FFF, bits).astype(np.uint32)
