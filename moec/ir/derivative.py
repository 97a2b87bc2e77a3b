"""Derivatives of scalar expressions. At kinks they are torch's."""

from __future__ import annotations

import math
from collections.abc import Callable

from moec.ir.expr import Call, Expr, Var, call, equal, walk, where


def _extreme(seed: Expr, a: Expr, b: Expr, first_loses: Expr, second_loses: Expr) -> tuple[Expr, Expr]:
    share = where(equal(a, b), seed * 0.5, seed)
    return where(first_loses, 0.0, share), where(second_loses, 0.0, share)


# Each takes the gradient of the result, the result, and the operands; and gives each operand's gradient.
_RULES: dict[str, Callable[..., tuple[Expr | None, ...]]] = {
    "add": lambda seed, y, a, b: (seed, seed),
    "sub": lambda seed, y, a, b: (seed, -seed),
    "mul": lambda seed, y, a, b: (seed * b, seed * a),
    "div": lambda seed, y, a, b: (seed / b, -(seed / b * y)),
    "neg": lambda seed, y, a: (-seed,),
    "abs": lambda seed, y, a: (where(a < 0.0, -seed, where(a > 0.0, seed, 0.0)),),
    "exp": lambda seed, y, a: (seed * y,),
    "log": lambda seed, y, a: (seed / a,),
    "log1p": lambda seed, y, a: (seed / (1.0 + a),),
    "sqrt": lambda seed, y, a: (where(equal(seed, 0.0), 0.0, seed * 0.5 / y),),
    "tanh": lambda seed, y, a: (seed * (1.0 - y * y),),
    "erf": lambda seed, y, a: (seed * (2 / math.sqrt(math.pi)) * call("exp", -(a * a)),),
    "sigmoid": lambda seed, y, a: (seed * (y * (1.0 - y)),),
    "min": lambda seed, y, a, b: _extreme(seed, a, b, a > b, a < b),
    "max": lambda seed, y, a, b: _extreme(seed, a, b, a < b, a > b),
    "where": lambda seed, y, c, a, b: (None, where(c, seed, 0.0), where(c, 0.0, seed)),
    "cast": lambda seed, y, a: (seed,),
}


def pull_back(body: Expr, seed: Expr) -> dict[Var, Expr]:
    """The gradient of each floating-point variable that the body's value depends on, given the body's."""
    gradients: dict[Expr, Expr] = {body: seed}
    for node in reversed(list(walk(body))):
        if node in gradients and isinstance(node, Call) and node.dtype.floating:
            for arg, gradient in zip(node.args, _RULES[node.op](gradients[node], node, *node.args), strict=True):
                if gradient is not None and arg.dtype.floating and arg.free:
                    gradients[arg] = gradients[arg] + gradient if arg in gradients else gradient
    return {node: gradient for node, gradient in gradients.items() if isinstance(node, Var)}
