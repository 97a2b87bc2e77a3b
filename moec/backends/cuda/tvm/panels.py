"""For TVM on Hopper: the staged stores of one product run together, a panel at a time.

store box(@y) = f(%product, @z[...])       in panels { store box(@y) = f(%product, @z[...])
store @s = across_add(g(%product))    =>               tally %total add g(%product) }
                                           store @s = %total

So what an epilogue reads is loaded once, and is never held for a whole tile.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby

from moec.ir.expr import TRUE, Call, Expr, rewrite, walk
from moec.ir.kernel import Program, Store
from moec.ir.tile import (
    Body,
    Box,
    Flat,
    Fold,
    For,
    If,
    Lane,
    LaneReduce,
    Let,
    Statement,
    TileKernel,
    lanes,
    map_kernels,
)
from moec.ir.warps import Fragment, Multiply, Panels, Tally


def join_epilogues(program: Program[TileKernel]) -> Program[TileKernel]:
    return map_kernels(program, lambda kernel: _joined(kernel.body))


def _joined(body: Body) -> Body:
    result: list[Statement] = []
    for are_stores, group in groupby(body, lambda item: isinstance(item, Store)):
        items = list(group)
        if not are_stores:
            result += (replace(one, body=_joined(one.body)) if isinstance(one, For | If) else one for one in items)
            continue
        stores = [item for item in items if isinstance(item, Store)]
        rest = [store for store in stores if _panel(store) is None]
        for panel in filter(None, dict.fromkeys(map(_panel, stores))):
            staged = [store for store in stores if _panel(store) == panel]
            shared = list(_shared(staged, panel[1]))
            # A row's own values are read before its products, which hides the wait.
            early = [Let("", node) for node in shared if isinstance(node, Flat) and panel[1] not in node.free]
            if result and isinstance(result[-1], Multiply):
                result[-1:-1] = (item for item in early if not _fragments(item.value))
            tallies = _tallies(rest, shared, *panel[:2])
            result += (*(Let("", node) for node in shared), Panels(TRUE, (*staged, *tallies), *panel))
            totals: dict[Expr, Expr] = {tally.reduction: tally.total for tally in tallies}
            rest = [store.map(partial(rewrite, rule=totals.get)) for store in rest]
        result += rest
    return tuple(result)


def _panel(store: Store) -> tuple[Lane, Lane, int] | None:
    box = store.place
    return (box.spans[-2][0], box.spans[-1][0], box.window.box[-1]) if isinstance(box, Box) else None


def _fragments(value: Expr) -> list[Fragment]:
    return [node for node in walk(value) if isinstance(node, Fragment)]


def _shared(stores: list[Store], col: Lane) -> Iterator[Expr]:
    """What panels have in common, and is costly: it has no columns, or else it loops or reduces."""

    def inside(node: Expr) -> bool:
        return col in node.free and not isinstance(node, LaneReduce | Fold)

    for node in walk(*(store.value for store in stores), into=inside):
        if node.args and not inside(node):
            yield from (one for one in walk(node, into=lambda one: isinstance(one, Call)) if isinstance(one, Flat))
            yield node


def _tallies(stores: list[Store], shared: list[Expr], row: Lane, col: Lane) -> list[Tally]:
    """The other stores' reductions along the panels, where only a store for each row needs them."""
    known = set(walk(*shared, *(store.value for store in stores if lanes(store.place) != (row,))))
    found = [
        node
        for node in walk(*(store.value for store in stores))
        if isinstance(node, LaneReduce) and node.var is col and lanes(node) == (row,) and node not in known
        if _fragments(node) and not any(isinstance(one, LaneReduce | Fold) for one in walk(*node.args))
    ]
    return [
        Tally(_fragments(node)[0].replace(name=f"{col.name}_total{number or ''}", dtype=node.dtype, cols=()), node)
        for number, node in enumerate(found)
    ]
