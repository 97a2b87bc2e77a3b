"""Turn each index into a pointer that is fixed during a fold and an offset that is not, as wide as the buffer needs.

@x[%row, %start + %k<64>]    =>    at[pointer(@x, %row * 2048 + %k<64>), step %start]
"""

from __future__ import annotations

from dataclasses import replace

from moec.ir.dtype import I32, I64
from moec.ir.expr import ZERO, Const, Expr, cast, const, is_call, rewrite, terms, walk
from moec.ir.kernel import Load, Program
from moec.ir.tile import Flat, Fold, Pointer, TileKernel, exprs, lanes, map_exprs


def linearise(program: Program[TileKernel]) -> Program[TileKernel]:
    return replace(program, kernels=tuple(_linearised(kernel, program.max_tokens) for kernel in program.kernels))


def _linearised(kernel: TileKernel, max_tokens: int) -> TileKernel:
    steps = {node.var for node in walk(*exprs(kernel.body)) if isinstance(node, Fold)}

    def rule(node: Expr) -> Expr | None:
        if not isinstance(node, Load):
            return None
        width = I64 if node.buffer.extent(max_tokens) >= 2**31 else I32
        fixed: list[Expr] = []
        moving: list[Expr] = []
        for index, stride in _merged(list(zip(node.index, node.buffer.strides, strict=True))):
            # Constants count as steps too, so that the slices of an epilogue share one pointer.
            steppers = [term for term in terms(index) if term.free & steps or isinstance(term, Const)]
            rest = sum((term for term in terms(index) if term not in steppers), ZERO) if steppers else index
            fixed.append(cast(rest, width) * stride)
            moving += [cast(term, width) * stride for term in steppers]
        start = Pointer(node.buffer, (sum(sorted(fixed, key=lambda part: len(lanes(part))), ZERO),))
        return Flat(node.buffer, (node.guard, start, sum(moving, ZERO)))

    return replace(kernel, body=map_exprs(kernel.body, lambda expr: rewrite(expr, rule)))


def _merged(dims: list[tuple[Expr, int]]) -> list[tuple[Expr, int]]:
    """Undo a split of one position into quotient and remainder, where the strides put it together again."""
    if len(dims) == 2 and is_call(dims[0][0], "floordiv") and is_call(dims[1][0], "mod"):
        (quotient, outer), (remainder, inner) = dims
        if quotient.args == remainder.args and const(outer) is quotient.args[1] * inner:
            return [(quotient.args[0], inner)]
    return dims
