"""A sum of products keeps one accumulator.

    fold(dot(%a, %b)) + fold(dot(%c, %d))    =>    fold(dot(%a, %b) + dot(%c, %d))

Where the two read the halves of stacked buffers, they become one loop of twice the length, with one product a step.
A product with no loop, such as a low-rank term, is added last, so that it can accumulate onto the others' result.
"""

from __future__ import annotations

from moec.ir.dtype import F32, I32
from moec.ir.expr import ONE, ZERO, Const, Expr, Var, const, is_call, rewrite, substitute, terms
from moec.ir.kernel import Load, Program
from moec.ir.tile import Dot, Fold, Lane, TileKernel, lanes, map_program


def chain_dots(program: Program[TileKernel]) -> Program[TileKernel]:
    return map_program(program, lambda expr: rewrite(expr, _chain))


def chain_halves(program: Program[TileKernel]) -> Program[TileKernel]:
    """Only where that leaves one product a step."""

    def rule(node: Expr) -> Expr | None:
        chained = _chain(node)
        return chained if chained is not None and isinstance(chained.args[0], Dot) else None

    return map_program(program, lambda expr: rewrite(expr, rule))


def _chain(node: Expr) -> Expr | None:
    if not is_call(node, "add") or node.dtype != F32:
        return None
    added = terms(node)
    loops = [term for term in added if isinstance(term, Fold) and is_product_sum(term.args[0]) and term.op == "add"]
    dots = [term for term in added if isinstance(term, Dot)]
    if len(loops) + len(dots) < 2:
        return None
    merged: list[Fold] = []
    for loop in loops:
        alike = next((n for n, one in enumerate(merged) if loop.with_args((one.args[0], *loop.args[1:])) is one), None)
        if alike is None:
            merged.append(loop)
        else:
            merged[alike] = _in_one_loop(merged[alike], loop)
    # An accumulator has one way round, which the main product has chosen.
    main = next((dot for loop in merged for dot in terms(loop.args[0])), None)
    turned = [dot if main is None or _height(dot) == _height(main) else dot.with_args(dot.args[::-1]) for dot in dots]
    ordered: list[Expr] = [*merged, *turned, *(term for term in added if term not in loops and term not in dots)]
    return sum(ordered[1:], ordered[0])


def _height(dot: Expr) -> set[Lane]:
    """The lanes of a product's first operand that its result has too."""
    return set(lanes(dot.args[0])) & set(lanes(dot))


def is_product_sum(value: Expr) -> bool:
    """Whether it only adds up matrix products, and so can lie in one accumulator."""
    products = (term.args[0] if isinstance(term, Fold) else term for term in terms(value))
    return all(isinstance(term, Dot) for product in products for term in terms(product))


def _in_one_loop(a: Fold, b: Fold) -> Fold:
    start, stop = a.args[1:]
    half = Var("half", I32)
    for first, second in ((a, b), (b, a)):
        either = in_half(first.args[0], half)
        if start is ZERO and isinstance(stop, Const) and substitute(either, {half: ONE}) is second.args[0]:
            # The two differ only in which half of their tensors they read, so they are one loop of twice the length.
            steps, step = -(-int(stop.value) // a.step), Var(f"{a.var.name}_step", I32)
            body = substitute(either, {half: step // steps, a.var: step % steps * a.step})
            return a.replace(var=step, step=1, args=(body, ZERO, const(2 * steps)))
    return a.replace(args=(a.args[0] + b.args[0], start, stop))


def in_half(value: Expr, half: Expr) -> Expr:
    """The value, reading that half of each stacked buffer in place of the first."""

    def rule(load: Expr) -> Expr | None:
        if not isinstance(load, Load) or (at := load.buffer.stacked) is None or load.index[at] is not ZERO:
            return None
        return load.with_args((load.guard, *load.index[:at], half, *load.index[at + 1 :]))

    return rewrite(value, rule)
