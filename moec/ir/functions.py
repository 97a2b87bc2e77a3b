"""The named functions that specs, graph text and traced code share, in terms of the scalar operations."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from moec.errors import SpecError
from moec.ir.expr import MATH, Const, Expr, call, maximum, minimum, where


def _unary(op: str, x: Expr, /) -> Expr:
    return call(op, x)


def _clamp(x: Expr, /, min: Expr | None = None, max: Expr | None = None) -> Expr:
    # With `where` rather than min and max, x keeps its whole derivative at an edge, as in torch.
    # A NaN fails both tests, and so passes through.
    if min is None and max is None:
        raise SpecError("clamp needs a bound, as in clamp(x, -7, 7) or clamp(x, max=7)")
    if isinstance(min, Const) and isinstance(max, Const) and min.value > max.value:
        raise SpecError(f"the lower bound of clamp, {min.value}, is above its upper bound, {max.value}")
    if min is not None:
        x = where(x < min, min, x)
    return x if max is None else where(x > max, max, x)


def _softplus(x: Expr, /) -> Expr:
    # The cap lies in the unused branch. It keeps that branch, and its derivative, finite.
    return where(x > 20.0, x, call("log1p", call("exp", minimum(x, 40.0))))


def _gelu_tanh(x: Expr, /) -> Expr:
    # (1 + tanh(z)) / 2 is sigmoid(2z), which does not cancel for negative z.
    return x * call("sigmoid", math.sqrt(8 / math.pi) * (x + 0.044715 * (x * x * x)))


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{op: partial(_unary, op) for op in (*MATH, "abs")},
    "rsqrt": lambda x, /: 1.0 / call("sqrt", x),
    "square": lambda x, /: x * x,
    "min": lambda a, b, /: minimum(a, b),
    "max": lambda a, b, /: maximum(a, b),
    "clamp": _clamp,
    "relu": lambda x, /: where(x <= 0.0, 0.0, x),
    "silu": lambda x, /: x * call("sigmoid", x),
    "gelu": lambda x, /: 0.5 * x * (1.0 + call("erf", x * math.sqrt(0.5))),
    "gelu_tanh": _gelu_tanh,
    "softplus": _softplus,
    "where": lambda condition, a, b, /: where(condition, a, b),
}
