"""Values that change once in a run of a lane's elements, such as a word of eight codes or a group's scale.

@scale[%row<64>, %k<128> >> 5]    =>    repeat(@scale[%row<64>, %k_by32<4>] over %k_by32<4> into %k<128>)
"""

from __future__ import annotations

from collections.abc import Mapping

from moec.ir.expr import ZERO, Const, Expr, Var, is_call, rewrite, terms, walk
from moec.ir.kernel import Load, Program
from moec.ir.tile import Join, Lane, Repeat, Split, TileKernel, lanes, map_program
from moec.passes.tile.alignment import alignment


def separated(node: Expr, steps: Mapping[Var, int]) -> Expr:
    """A shift or a mask of `corner + lane`, taken of each apart, where the corner is known to be aligned.

    Each variable in `steps` is a multiple of its value there.
    """
    if not (is_call(node, "rshift") or is_call(node, "and")) or not isinstance(amount := node.args[1], Const):
        return node
    found = [term for term in terms(node.args[0]) if isinstance(term, Lane)]
    corner = sum((term for term in terms(node.args[0]) if term not in found), ZERO)
    if len(found) != 1 or lanes(corner) or alignment(corner, steps) % found[0].size:
        return node
    lane, number = found[0], int(amount.value)
    if is_call(node, "rshift"):
        return (corner >> number) + (lane >> number if lane.size > 1 << number else 0)
    return lane & number if number < lane.size else node


def shifts(lane: Lane, *exprs: Expr) -> set[int]:
    """By how much the expressions shift the lane where they use it; 0 stands for any other use."""
    found = {0} if lane in exprs else set()
    for node in walk(*exprs):
        if isinstance(node, Split) and lane in node.into:
            found.add(0)
        elif lane in node.args or (isinstance(node, Repeat | Join) and node.into is lane):
            amount = node.args[-1]
            found.add(int(amount.value) if is_call(node, "rshift") and isinstance(amount, Const) else 0)
    return found


def broadcast_scales(program: Program[TileKernel]) -> Program[TileKernel]:
    """Load and compute each such value once for its run, and then repeat it."""
    return map_program(program, _repeated)


def _repeated(root: Expr) -> Expr:
    if not any(is_call(node, "rshift") for node in walk(root)):
        return root
    memo: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if node not in memo:
            runs = [(lane, shifts(lane, node)) for lane in lanes(node)]
            runs = [(lane, amounts) for lane, amounts in runs if len(amounts) == 1 and 0 not in amounts]
            if runs and any(isinstance(inner, Load) and runs[0][0] in inner.free for inner in walk(node)):
                lane, (amount,) = runs[0]
                short = lane.replace(name=f"{lane.name}_by{1 << amount}", size=lane.size >> amount)
                memo[node] = Repeat(short, lane, (visit(rewrite(node, {lane >> amount: short}.get)),))  # type: ignore[arg-type]
            else:
                memo[node] = node.with_args(tuple(map(visit, node.args)))
        return memo[node]

    return visit(root)
