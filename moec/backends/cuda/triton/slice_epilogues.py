"""Run a product's epilogue in column slices, so that fewer of its values are live at once.

store @y[%row, %col<128>] = f(%acc)    =>    store @y[%row, %col<64>] = f(half0(%acc))
                                             store @y[%row, 64 + %col<64>] = f(half1(%acc))
"""

from __future__ import annotations

from dataclasses import replace
from itertools import groupby

from moec.ir.expr import Expr, cast, is_call, rewrite, terms, walk, where
from moec.ir.kernel import Load, Program, Store
from moec.ir.schedule import TritonTiling
from moec.ir.tile import (
    BLOCK,
    Body,
    Dot,
    Fold,
    For,
    If,
    Join,
    Lane,
    LaneReduce,
    Let,
    Part,
    Repeat,
    Statement,
    TileKernel,
    lanes,
    map_kernels,
    operands,
)
from moec.passes.tile.chain_dots import is_product_sum

_NARROWEST = 16


def slice_epilogues(program: Program[TileKernel]) -> Program[TileKernel]:
    return map_kernels(program, lambda kernel: _body(kernel.body, kernel.options(TritonTiling).slices))


def _body(body: Body, slices: int) -> Body:
    result: list[Statement] = []
    for are_stores, items in groupby(body, lambda item: isinstance(item, Store)):
        if are_stores:
            result += _epilogue(_anchored([item for item in items if isinstance(item, Store)]), slices)
        else:
            result += (
                replace(one, body=_body(one.body, slices)) if isinstance(one, For | If) else one for one in items
            )
    return tuple(result)


def _anchored(stores: list[Store]) -> list[Store]:
    """Make every block that is stored depend on the accumulator, by a choice that the assembler drops.

    Triton would compute one that does not in a second register layout, and all that leads to it twice.
    """
    nodes = walk(*(store.value for store in stores), into=lambda node: not is_product_sum(node))
    products = [node for node in nodes if is_product_sum(node) and any(isinstance(one, Fold) for one in terms(node))]

    def anchored(store: Store) -> Store:
        alike = [product for product in products if lanes(product) == lanes(store.value)]
        if not alike or any(isinstance(node, Dot) for node in walk(store.value)):
            return store
        value = store.value.args[0] if is_call(store.value, "cast") else store.value
        return Store(store.place, cast(where(BLOCK >= 0, value, alike[0]), store.value.dtype))

    return list(map(anchored, stores))


def _epilogue(stores: list[Store], slices: int) -> list[Statement]:
    nodes = list(walk(*(expr for store in stores for expr in operands(store))))
    shapes = [lanes(store.place) for store in stores if len(lanes(store.place)) == 2]
    if slices == 1 or not shapes or not any(isinstance(node, Dot) for node in nodes):
        return list(stores)
    lane = shapes[0][-1]
    if any(isinstance(node, LaneReduce) and node.var is lane and node.op != "add" for node in nodes):
        return list(stores)  # every slice would need the whole row's maximum
    sums = [node for node in nodes if isinstance(node, LaneReduce) and node.var is lane and node.op == "add"]
    wide = [store for store in stores if lane in store.place.free]
    result: list[Statement] = []
    totals: dict[Expr, Expr] = {}
    for piece in _pieces(
        [*(expr for store in wide for expr in (store.place, store.value)), *(s.args[0] for s in sums)], lane, slices
    ):
        narrow, exprs = piece
        # A slice asks for all that it reads at once, and so waits for memory once.
        result += (
            Let("", node)
            for node in walk(*exprs)
            if isinstance(node, Load)
            and narrow in node.free
            and node not in exprs[: 2 * len(wide) : 2]
            and node not in nodes
        )
        result += (Store(exprs[2 * n], exprs[2 * n + 1]) for n in range(len(wide)))  # type: ignore[arg-type]
        for node, body in zip(sums, exprs[2 * len(wide) :], strict=True):
            part = LaneReduce("add", narrow, (body,))
            totals[node] = totals[node] + part if node in totals else part
            result.append(Let("", totals[node]))  # now, while this slice's values are live
    rest = [store.map(lambda expr: rewrite(expr, totals.get)) for store in stores if store not in wide]
    return [*result, *rest]


def _pieces(exprs: list[Expr], lane: Lane, slices: int) -> list[tuple[Lane, list[Expr]]]:
    """For each slice of the lane: its own lane, and the expressions within it."""
    if slices == 1 or lane.size <= _NARROWEST:
        return [(lane, exprs)]
    narrow = lane.replace(size=lane.size // 2)

    def half(expr: Expr, index: int, memo: dict[Expr, Expr]) -> Expr:
        if lane not in expr.free:
            return expr
        if expr not in memo:
            if isinstance(expr, Fold | Dot | Part | Repeat | Join) or is_product_sum(expr):
                memo[expr] = Part(lane, index, narrow, (expr,))
            elif expr is lane:
                memo[expr] = index * narrow.size + narrow
            else:
                memo[expr] = expr.with_args(tuple(half(arg, index, memo) for arg in expr.args))
        return memo[expr]

    halves = [[half(expr, index, memo) for expr in exprs] for index, memo in ((0, dict[Expr, Expr]()), (1, {}))]
    return [piece for exprs in halves for piece in _pieces(exprs, narrow, slices // 2)]
