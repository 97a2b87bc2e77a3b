"""Run a product's epilogue in column slices, so that fewer of its values are live at once."""

from __future__ import annotations

from dataclasses import replace

from moec.ir.expr import Expr, Var, substitute, walk
from moec.ir.kernel import Program, Store
from moec.ir.tile import Body, Dot, Fold, Part, TileKernel, lanes, map_stores

_NARROWEST = 16


def slice_epilogues(program: Program[TileKernel]) -> Program[TileKernel]:
    kernels = [
        replace(kernel, body=map_stores(kernel.body, lambda store, n=kernel.tiling.slices: _sliced(store, n)))  # type: ignore[misc]
        for kernel in program.kernels
    ]
    return replace(program, kernels=tuple(kernels))


def _sliced(store: Store, slices: int) -> Body:
    shape = lanes(store.place)
    if slices == 1 or len(shape) != 2 or shape[-1].size <= _NARROWEST:
        return (store,)
    if not any(isinstance(node, Dot) for node in walk(store.value)):
        return (store,)
    lane = shape[-1]
    narrow = lane.replace(size=lane.size // 2)

    def half(expr: Expr, index: int, memo: dict[Expr, Expr]) -> Expr:
        if lane not in expr.free:
            return expr
        if expr not in memo:
            if isinstance(expr, Fold | Dot | Part):
                memo[expr] = Part(lane, index, narrow, (expr,))
            elif isinstance(expr, Var) or expr.binds is not None:
                memo[expr] = substitute(expr, {lane: index * narrow.size + narrow})
            else:
                memo[expr] = expr.with_args(tuple(half(arg, index, memo) for arg in expr.args))
        return memo[expr]

    halves = [store.map(lambda expr, index=index: half(expr, index, {})) for index in (0, 1)]  # type: ignore[misc]
    return tuple(item for part in halves for item in _sliced(part, slices // 2))
