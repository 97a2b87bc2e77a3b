"""How TIRx spells each scalar operation.

Nodes are built directly, since TIRx's operators fold `x + 0.0` and the like. bf16 and FP8 are held as their bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from tvm import tirx

from moec.backends.tirx.code import Code, Value, type_of
from moec.ir.dtype import BF16, BOOL, F8, F32, DType
from moec.ir.expr import Call

_ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in the low bits
_LN2_HIGH = 0.693359375  # has few bits, so that its multiples are exact
_EXP_RANGE = (-104.0, 89.0)  # beyond these, fp32 has only 0 and infinity
_QUIET_NAN = 0x7FC0
FP8_SHRINK = 256.0


def type_name(dtype: DType) -> str:
    return {BF16: "uint16", F8: "uint8"}.get(dtype, dtype.name)


def _like(value: Value, element: str) -> str:
    """The type that has as many lanes as the value."""
    _, times, width = type_of(value).partition("x")
    return element + times + width


def _float(number: float) -> Value:
    return tirx.const(number, "float32")


def _unsigned(number: int) -> Value:
    return tirx.const(number, "uint32")


def _short(number: int) -> Value:
    return tirx.const(number, "int16")


def shrunk_fp8(value: Value) -> Value:
    """Moved to an fp16's places, the bits read as the value over `FP8_SHRINK`."""
    # The sign is also in the exponent's top bit. Adding one to a NaN alone carries into that bit, so the `xor` leaves
    # it set there and clears it elsewhere.
    moved = tirx.Cast(_like(value, "int16"), tirx.reinterpret(_like(value, "int8"), value)) << _short(7)
    half = tirx.reinterpret(_like(value, "float16"), moved ^ (moved + _short(1 << 7)) & _short(1 << 14))
    return tirx.Cast(_like(value, "float32"), half)


def widen(value: Value, dtype: DType) -> Value:
    """One stored value, or a vector of them, in fp32."""
    if dtype == BF16:
        return tirx.reinterpret(_like(value, "float32"), tirx.Cast(_like(value, "uint32"), value) << _unsigned(16))
    if dtype == F8:
        return shrunk_fp8(value) * _float(FP8_SHRINK)
    return value if dtype == F32 else tirx.Cast(_like(value, "float32"), value)


def convert(code: Code, value: Value, source: DType, dtype: DType) -> Value:
    if source.floating or dtype.floating:
        value = widen(value, source)
    if dtype == BOOL:
        return tirx.Not(tirx.EQ(value, tirx.const(0, type_of(value))))
    if dtype != BF16:
        wanted = _like(value, dtype.name)
        return value if type_of(value) == wanted else tirx.Cast(wanted, value)
    value = code.let("wide", value)
    bits = tirx.reinterpret("uint32", value)
    nearest_even = (bits + _unsigned(0x7FFF) + ((bits >> _unsigned(16)) & _unsigned(1))) >> _unsigned(16)
    return tirx.Cast("uint16", tirx.Select(tirx.EQ(value, value), nearest_even, _unsigned(_QUIET_NAN)))


def multiply_add(a: Value, b: Value, c: Value) -> Value:
    """`a` and `b` are fp32 as `c` is, or hold a pair of bf16 values for each of its lanes."""
    if type_of(a) != type_of(c):
        return tirx.call_pure_extern(type_of(c), "pair_dot", c, a, b)
    return tirx.call_llvm_pure_intrin(type_of(c), "llvm.fmuladd", a, b, c)


def parted(pairs: Value, width: int) -> list[Value]:
    """The even and the odd values of a bf16 vector, in fp32."""
    bits = tirx.reinterpret(f"uint32x{width}", pairs)
    return [
        tirx.reinterpret(f"float32x{width}", half) for half in (bits << _unsigned(16), bits & _unsigned(0xFFFF0000))
    ]


def pair_of(even: Value, odd: Value, has_odd: Value) -> Value:
    """The inverse of `parted`, held as fp32. Where there is no odd value, a zero takes its place."""
    low, high = (tirx.reinterpret(_like(value, "uint32"), value) for value in (even, odd))
    kept = tirx.Select(has_odd, _unsigned(0xFFFF0000), _unsigned(0))
    return tirx.reinterpret(type_of(even), low >> _unsigned(16) | high & kept)


def _exp(code: Code, x: Value) -> Value:
    """Within two roundings of libm's, which would keep a loop from being vectorised."""
    low, high = map(_float, _EXP_RANGE)
    x = code.let("clamped", tirx.Select(x < low, low, tirx.Select(high < x, high, x)))
    shifted = code.let("shifted", multiply_add(x, _float(1 / math.log(2)), _float(_ROUNDER)))
    whole = code.let("whole", tirx.Sub(shifted, _float(_ROUNDER)))
    rest = multiply_add(whole, _float(_LN2_HIGH - math.log(2)), multiply_add(whole, _float(-_LN2_HIGH), x))
    rest, series = code.let("rest", rest), _float(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = multiply_add(series, rest, _float(1 / math.factorial(power)))
    # 2^whole comes as two factors, since one could not reach the subnormal results.
    exponent = code.let("exponent", tirx.reinterpret("uint32", shifted) - tirx.reinterpret("uint32", _float(_ROUNDER)))
    biased = code.let("biased", exponent + _unsigned(2 * 127))
    half = biased >> _unsigned(1)
    for part in (half, biased - half):
        series = tirx.Mul(series, tirx.reinterpret("float32", part << _unsigned(23)))
    return series


def _extreme(a: Value, b: Value, a_wins: Value) -> Value:
    """A NaN on either side wins."""
    return tirx.Select(tirx.Or(a_wins, tirx.Not(tirx.EQ(a, a))), a, b)


def _libm(name: str) -> Callable[[Value], Value]:
    return lambda x: tirx.call_pure_extern("float32", name, x)


_COMMON: dict[str, Callable[..., Value]] = {
    **{"add": tirx.Add, "sub": tirx.Sub, "mul": tirx.Mul, "where": tirx.Select},
    **{"lt": tirx.LT, "le": tirx.LE, "eq": tirx.EQ},
    "ne": lambda a, b: tirx.Not(tirx.EQ(a, b)),  # TIRx's own is false for a NaN
}
_ON_FLOATS: dict[str, Callable[..., Value]] = {
    **_COMMON,
    **{op: _libm(f"{op}f") for op in ("log", "log1p", "tanh", "erf")},
    **dict.fromkeys(("div", "quotient"), tirx.Div),
    "neg": lambda x: tirx.Mul(x, _float(-1.0)),
    "abs": lambda x: tirx.call_llvm_pure_intrin("float32", "llvm.fabs", x),
    "sqrt": lambda x: tirx.call_llvm_pure_intrin("float32", "llvm.sqrt", x),
    "min": lambda a, b: _extreme(a, b, tirx.LT(a, b)),
    "max": lambda a, b: _extreme(a, b, tirx.LT(b, a)),
}
_ON_INTEGERS: dict[str, Callable[..., Value]] = {
    **_COMMON,
    **{"floordiv": tirx.Div, "mod": tirx.Mod, "min": tirx.Min, "max": tirx.Max},
    **{"and": tirx.bitwise_and, "or": tirx.bitwise_or, "xor": tirx.bitwise_xor},
    **{"lshift": tirx.shift_left, "rshift": tirx.shift_right},
    "neg": lambda x: -x,
    "abs": lambda x: tirx.Max(x, -x),
    "not": lambda x: tirx.Cast(type_of(x), tirx.EQ(x, tirx.const(0, type_of(x)))),
}
_ON_BOOLS: dict[str, Callable[..., Value]] = {
    **{"and": tirx.And, "or": tirx.Or, "xor": tirx.NE, "not": tirx.Not, "where": tirx.Select},
}


def apply(code: Code, op: str, dtype: DType, *args: Value) -> Value:
    """`dtype` is that of the last operand."""
    if op == "exp":
        return _exp(code, *args)
    if op == "sigmoid":
        return tirx.Div(_float(1.0), tirx.Add(_float(1.0), _exp(code, code.let("negated", _ON_FLOATS["neg"](*args)))))
    return (_ON_FLOATS if dtype.floating else _ON_BOOLS if dtype == BOOL else _ON_INTEGERS)[op](*args)


def spell(code: Code, node: Call, args: list[Value]) -> Value:
    if node.op == "cast":
        return convert(code, args[0], node.args[0].dtype, node.dtype)
    if node.op == "bitcast":
        return tirx.reinterpret(_like(args[0], type_name(node.dtype)), args[0])
    return apply(code, node.op, node.args[-1].dtype, *args)


def spread(value: Value, width: int) -> Value:
    return value if width == 1 else tirx.Broadcast(value, width)
