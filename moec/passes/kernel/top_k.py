"""Top-k in index notation: rounds of arg-max over integer keys.

%ids = top_k(%keys) {k = 2}    =>    %top = reduce max %e: ordered(@keys[%token, %e])
                                     %first = reduce min %e: where(key == %top, %e, INT_MAX)
                                     ... and again, with the key at %first set lowest
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from moec.ir.dtype import F32, I32
from moec.ir.expr import FALSE, ZERO, Expr, bitcast, call, cast, equal, where
from moec.ir.kernel import Axis, Role, axis, identity, reduce

_TAKEN, _HIGHEST = identity("max", I32), identity("min", I32)
_MOST_ROUNDS = 16  # a round takes two reductions, and a bisection about 32 however many keys it finds


def top_k(key: Callable[[Expr], Expr], choice: Axis, k: int, groups: tuple[int, int, int] | None, slot: Expr) -> Expr:
    """The id in place `slot`, among the keys along `choice`."""
    if groups is None or groups[0] == groups[1]:
        rounds = _rounds(_ordered(key(choice)), choice, [choice], k)
    else:
        count, kept, best = groups
        group, member = axis("group", Role.whole, count), axis("member", Role.whole, choice.limit // count)
        choice_id = group * member.limit + member
        keys = _ordered(key(choice_id))
        inside = _among_best(_ordered(_sum_of_best(keys, member, best)), group, kept)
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


def _sum_of_best(keys: Expr, over: Axis, count: int) -> Expr:
    """The sum of the floats that the `count` largest keys stand for."""
    if count <= _MOST_ROUNDS:
        first, *rest = (_float(top) for top, _ in _rounds(keys, over, [over], count))
        return sum(rest, first)
    least = _nth_largest(keys, over, count)
    above = reduce("add", over, where(keys > least, _float(keys), 0.0))
    return above + (count - _count(keys > least, over)) * _float(least)


def _among_best(keys: Expr, over: Axis, count: int) -> Expr:
    """Whether the key at this point of the axis is one of the `count` largest. Ties go to the lowest position."""
    if count <= _MOST_ROUNDS:
        inside: Expr = FALSE
        for _, winner in _rounds(keys, over, [over], count):
            inside |= equal(over, winner)
        return inside
    least = _nth_largest(keys, over, count)
    tied, places = equal(keys, least), count - _count(keys > least, over)
    last = _bisect(ZERO, (over.limit - 1).bit_length(), lambda end: _count(tied & (over < end), over) < places)
    return (keys > least) | (tied & (over <= last))


def _nth_largest(keys: Expr, over: Axis, n: int) -> Expr:
    def enough_reach(bound: Expr) -> Expr:
        return _count(keys >= bound, over) >= n

    return _bisect(where(enough_reach(ZERO), 0, _TAKEN), 31, enough_reach)


def _bisect(start: Expr, bits: int, holds: Callable[[Expr], Expr]) -> Expr:
    """The largest value in [start, start + 2**bits) at which a condition holds. It holds up to there, and not after."""
    for bit in reversed(range(bits)):
        start = where(holds(start + 2**bit), start + 2**bit, start)
    return start


def _count(condition: Expr, over: Axis) -> Expr:
    return reduce("add", over, cast(condition, I32))


def _float(key: Expr) -> Expr:
    return bitcast(_flip(key), F32)


def _ordered(value: Expr) -> Expr:
    """An integer that sorts as the float does, with NaN on top and room below -inf to mark what is taken."""
    # Adding zero turns -0.0 into 0.0, so that the two tie.
    return where(call("ne", value, value), _HIGHEST, _flip(bitcast(value + 0.0, I32)))


def _flip(bits: Expr) -> Expr:
    return where(bits < 0, call("xor", bits, _HIGHEST), bits)
