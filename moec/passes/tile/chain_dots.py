"""A sum of two products over the same depth keeps one accumulator.

    fold(dot(%a, %b)) + fold(dot(%c, %d))    =>    fold(dot(%a, %b) + dot(%c, %d))

Where the two read the halves of stacked buffers, they become one loop of twice the length, with one product a step.
"""

from __future__ import annotations

from moec.ir.dtype import I32
from moec.ir.expr import ONE, ZERO, Const, Expr, Var, const, is_call, rewrite, substitute
from moec.ir.kernel import Load, Program
from moec.ir.tile import Dot, Fold, TileKernel, map_program


def chain_dots(program: Program[TileKernel]) -> Program[TileKernel]:
    return map_program(program, lambda expr: rewrite(expr, _chain))


def chain_halves(program: Program[TileKernel]) -> Program[TileKernel]:
    """Only where that leaves one product a step."""

    def rule(node: Expr) -> Expr | None:
        chained = _chain(node)
        return chained if chained is not None and isinstance(chained.args[0], Dot) else None

    return map_program(program, lambda expr: rewrite(expr, rule))


def _chain(node: Expr) -> Expr | None:
    if not is_call(node, "add"):
        return None
    a, b = node.args
    if not (isinstance(a, Fold) and isinstance(b, Fold) and isinstance(a.args[0], Dot) and isinstance(b.args[0], Dot)):
        return None
    if b.with_args((a.args[0], *b.args[1:])) is not a:
        return None
    start, stop = a.args[1:]
    half = Var("half", I32)
    for first, second in ((a, b), (b, a)):
        either = _in_half(first.args[0], half)
        if start is ZERO and isinstance(stop, Const) and substitute(either, {half: ONE}) is second.args[0]:
            # The two differ only in which half of their tensors they read, so they are one loop of twice the length.
            steps, step = -(-int(stop.value) // a.step), Var(f"{a.var.name}_step", I32)
            body = substitute(either, {half: step // steps, a.var: step % steps * a.step})
            return a.replace(var=step, step=1, args=(body, ZERO, const(2 * steps)))
    return a.with_args((a.args[0] + b.args[0], start, stop))


def _in_half(dot: Expr, half: Expr) -> Expr:
    def rule(load: Expr) -> Expr | None:
        if not isinstance(load, Load) or (at := load.buffer.stacked) is None or load.index[at] is not ZERO:
            return None
        return load.with_args((load.guard, *load.index[:at], half, *load.index[at + 1 :]))

    return rewrite(dot, rule)
