"""The powers of two that are known to divide an index."""

from __future__ import annotations

from collections.abc import Mapping

from moec.ir.expr import Call, Const, Expr, Var

ANY = 1 << 30  # what divides zero


def alignment(value: Expr, known: Mapping[Var, int]) -> int:
    """Each variable in `known` is a multiple of its value there."""
    if isinstance(value, Const):
        return int(value.value) & -int(value.value) or ANY
    if isinstance(value, Call) and not value.args[0].dtype.floating:
        if value.op == "mul":
            return min(ANY, alignment(value.args[0], known) * alignment(value.args[1], known))
        if value.op == "rshift" and isinstance(amount := value.args[1], Const):
            return max(1, alignment(value.args[0], known) >> int(amount.value))
        if value.op in ("add", "sub", "min", "max", "cast"):
            return min(alignment(arg, known) for arg in value.args)
    return known.get(value, 1) if isinstance(value, Var) else 1
