"""aten's elementwise operators as scalar expressions, with aten's names for their arguments."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from moec.ir.dtype import BOOL, F32
from moec.ir.expr import COMPARISONS, MATH, Const, Expr, Operand, call, cast, const, equal, maximum, minimum, where
from moec.ir.functions import FUNCTIONS
from moec.tracing.nodes import Refusal, converted, is_number

_MOST_POWER = 64


def _clamp(x: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    # An infinite bound is how some models switch the clamp off.
    min, max = (None if is_number(bound, off) else bound for bound, off in ((min, -math.inf), (max, math.inf)))
    if isinstance(min, Const) and isinstance(max, Const) and min.value > max.value:
        return max
    return x if min is None and max is None else FUNCTIONS["clamp"](x, min, max)


def _hardtanh(x: Expr, min_val: Operand = -1.0, max_val: Operand = 1.0) -> Expr:
    """Unlike `clamp`, it has no slope at its edges."""
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


def _power(base: Expr, exponent: Expr) -> Expr:
    if isinstance(base, Const) and base.value > 0:
        return call("exp", exponent * math.log(base.value))
    if not isinstance(exponent, Const):
        raise Refusal("needs a constant exponent, or a constant base above 0")
    size = abs(exponent.value)
    if size == 0.5:
        result = call("sqrt", base)
    elif size % 1:
        # The unused branch takes the log of 1, so that its derivative is finite.
        result = where(equal(base, 0.0), 0.0, call("exp", size * call("log", where(equal(base, 0.0), 1.0, base))))
    elif size <= _MOST_POWER:
        result = math.prod([base] * int(size), start=const(1))
    else:
        raise Refusal(f"takes whole exponents up to {_MOST_POWER}")
    return result if exponent.value >= 0 else 1.0 / result


def _expm1(x: Expr) -> Expr:
    half = call("tanh", minimum(x, 1.0) * 0.5)  # near 0, exp(x) − 1 would cancel
    return where(x < 0.5, 2.0 * half / (1.0 - half), call("exp", x) - 1.0)


def _elu(x: Expr, alpha: Operand = 1.0, scale: Operand = 1.0, input_scale: Operand = 1.0) -> Expr:
    return scale * where(x > 0.0, x, alpha * _expm1(where(x > 0.0, 0.0, x) * input_scale))


def _softplus(x: Expr, beta: Operand = 1.0, threshold: Expr | None = None) -> Expr:
    smooth = FUNCTIONS["softplus"](x * beta) / beta
    return smooth if threshold is None or is_number(threshold, 20) else where(x * beta > threshold, x, smooth)


def _divide(a: Expr, b: Expr, rounding_mode: str | None = None) -> Expr:
    if rounding_mode:
        raise Refusal("rounds its quotient, which the graph cannot")
    return a / b


def _logical(op: str, *operands: Expr) -> Expr:
    return call(op, *(converted(operand, BOOL) for operand in operands))


def _bitwise(op: str, *operands: Expr) -> Expr:
    if any(operand.dtype != BOOL for operand in operands):
        raise Refusal("takes only truth values")
    return call(op, *operands)


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{op: partial(call, op) for op in (*MATH, *COMPARISONS, "neg", "abs", "mul")},
    **{name: FUNCTIONS[name] for name in ("rsqrt", "relu", "silu")},
    **{f"logical_{op}": partial(_logical, op) for op in ("and", "or", "xor", "not")},
    **{f"bitwise_{op}": partial(_bitwise, op) for op in ("and", "or", "xor", "not")},
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "div": _divide,
    "addcmul": lambda x, a, b, value=1: x + value * a * b,
    "addcdiv": lambda x, a, b, value=1: x + value * a / b,
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "reciprocal": lambda x: 1.0 / x,
    "pow": _power,
    "exp2": lambda x: call("exp", x * math.log(2)),
    "expm1": _expm1,
    "log2": lambda x: call("log", x) / math.log(2),
    "log10": lambda x: call("log", x) / math.log(10),
    "sign": lambda x: cast(x > 0, F32) - cast(x < 0, F32) if x.dtype.floating else (x > 0) - (x < 0),
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "isnan": lambda x: call("ne", x, x),
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "minimum": minimum,
    "maximum": maximum,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda x: _hardtanh(x + 3.0, 0.0, 6.0) / 6.0,
    "hardswish": lambda x: x * _hardtanh(x + 3.0, 0.0, 6.0) / 6.0,
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "leaky_relu": lambda x, negative_slope=0.01: where(x > 0.0, x, negative_slope * x),
    "_prelu_kernel": lambda x, weight: where(x > 0.0, x, weight * x),
    "elu": _elu,
    "celu": lambda x, alpha=1.0: _elu(x, alpha, 1.0, 1.0 / alpha),
    "gelu": lambda x, approximate="none": FUNCTIONS["gelu" if approximate == "none" else "gelu_tanh"](x),
    "softplus": _softplus,
    "mish": lambda x: x * call("tanh", FUNCTIONS["softplus"](x)),
}
