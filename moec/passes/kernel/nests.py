"""Operations on loop nests that several passes need."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial

from moec.ir.expr import Expr, Var, rewrite, substitute, unique, where
from moec.ir.kernel import Buffer, Load, Nest, Store


class Names:
    """Gives scratch buffers names that nothing else has. Buffers are equal by value, so this keeps them distinct."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.taken = set(taken)

    def __call__(self, hint: str) -> str:
        name = unique(hint, self.taken)
        self.taken.add(name)
        return name


def stores_of(*nests: Nest) -> dict[Buffer, Store]:
    return {store.place.buffer: store for nest in nests for store in nest.stores()}


def inline(nest: Nest, stores: Mapping[Buffer, Store]) -> Nest:
    """Replace each load of these buffers by the value that would have been stored there."""

    def rule(node: Expr) -> Expr | None:
        if not isinstance(node, Load) or node.buffer not in stores:
            return None
        store = stores[node.buffer]
        value = substitute(store.value, _point(store, node.index))
        return value if not node.guard.args else where(node.guard, value, 0)

    return nest.map(lambda expr: rewrite(expr, rule)) if stores else nest


def moved(store: Store, index: tuple[Expr, ...]) -> Store:
    """The store at another index."""
    return store.map(partial(substitute, values=_point(store, index)))


def _point(store: Store, index: tuple[Expr, ...]) -> dict[Var, Expr]:
    return {var: value for var, value in zip(store.place.args[1:], index, strict=True) if isinstance(var, Var)}


def inline_unscheduled(nests: Iterable[Nest]) -> list[Nest]:
    """Substitute each nest that has no problem into its readers, which come after it."""
    inlined: dict[Buffer, Store] = {}
    kept = []
    for nest in nests:
        nest = inline(nest, inlined)
        if nest.problem is None:
            inlined |= stores_of(nest)
        else:
            kept.append(nest)
    return kept


def in_order(nests: Iterable[Nest]) -> list[Nest]:
    """Writers before their readers, and otherwise as given."""
    waiting = [(nest, nest.reads() - nest.writes(), nest.writes()) for nest in nests]
    ordered = []
    while waiting:
        unwritten = set().union(*(writes for _, _, writes in waiting))
        ordered.append(waiting.pop(next(n for n, (_, reads, _) in enumerate(waiting) if not reads & unwritten))[0])
    return ordered


def live(nests: list[Nest]) -> list[Nest]:
    """Without the stores that nothing reads. The nests are in order."""
    kept: list[Nest] = []
    read: set[Buffer] = set()
    for nest in reversed(nests):
        if body := tuple(one for one in nest.stores() if one.place.buffer.kind == "output" or one.place.buffer in read):
            kept.insert(0, Nest(nest.ranges, body, nest.problem))
            read |= kept[0].reads()
    return kept
