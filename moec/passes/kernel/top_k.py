"""Top-k in index notation: rounds of arg-max over integer keys."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from moec.ir.dtype import F32, I32
from moec.ir.expr import FALSE, Expr, bitcast, call, equal, where
from moec.ir.kernel import Axis, Role, axis, identity, reduce

_TAKEN, _HIGHEST = identity("max", I32), identity("min", I32)


def top_k(key: Callable[[Expr], Expr], choices: int, k: int, groups: tuple[int, int, int] | None, slot: Expr) -> Expr:
    """The id in place `slot`, among `key(0)` to `key(choices - 1)`."""
    if groups is None or groups[0] == groups[1]:
        choice = axis("choice", Role.whole, choices)
        rounds = _rounds(_ordered(key(choice)), choice, [choice], k)
    else:
        count, kept, best = groups
        group, member = axis("group", Role.whole, count), axis("member", Role.whole, choices // count)
        choice_id = group * member.limit + member
        keys = _ordered(key(choice_id))
        first, *rest = (bitcast(_flip(top), F32) for top, _ in _rounds(keys, member, [member], best))
        inside: Expr = FALSE
        for _, winner in _rounds(_ordered(sum(rest, first)), group, [group], kept):
            inside |= equal(group, winner)
        rounds = _rounds(where(inside, keys, _TAKEN), choice_id, [member, group], k)
    result, *later = (winner for _, winner in rounds)
    for place, winner in enumerate(later, 1):
        result = where(slot < place, result, winner)
    return result


def _rounds(keys: Expr, position: Expr, axes: list[Axis], count: int) -> Iterator[tuple[Expr, Expr]]:
    """The largest keys in turn, each with the lowest position that holds it."""

    def over(op: str, body: Expr) -> Expr:
        for var in axes:
            body = reduce(op, var, body)
        return body

    for _ in range(count):
        top = over("max", keys)
        winner = over("min", where(equal(keys, top), position, _HIGHEST))
        yield top, winner
        keys = where(equal(position, winner), _TAKEN, keys)


def _ordered(value: Expr) -> Expr:
    """An integer that sorts as the float does, with NaN on top and room below -inf to mark what is taken."""
    # Adding zero turns -0.0 into 0.0, so that the two tie.
    return where(call("ne", value, value), _HIGHEST, _flip(bitcast(value + 0.0, I32)))


def _flip(bits: Expr) -> Expr:
    return where(bits < 0, call("xor", bits, _HIGHEST), bits)
