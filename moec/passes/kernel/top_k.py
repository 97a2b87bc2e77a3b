"""Top-k in index notation: rounds of arg-max over integer keys.

%ids = top_k(%keys) {k = 2}    =>    %top = reduce max %e: ordered(@keys[%token, %e])
                                     %first = reduce min %e: where(key == %top, %e, INT_MAX)
                                     ... and again, with the key at %first set lowest

Where a block has one token, a reduction across its warps takes two barriers. There the keys are cut into pieces of a
warp's width, so that every warp holds them all and reduces by itself.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from moec.ir.dtype import F32, I32
from moec.ir.expr import FALSE, ZERO, Expr, bitcast, call, cast, const, equal, maximum, where
from moec.ir.kernel import Axis, Role, axis, identity, reduce

_TAKEN, _HIGHEST = identity("max", I32), identity("min", I32)
_MOST_ROUNDS = 16  # a round takes two reductions, and a bisection about 32 however many keys it finds
# A step, of one round on one piece, takes five instructions. More steps cost more than the barriers that they save.
_MOST_PIECES, _MOST_STEPS = 16, 160


class _Piece(NamedTuple):
    """Keys along the axes that a round reduces over, and their positions."""

    keys: Expr
    position: Expr


Key = Callable[[Expr], Expr]
Groups = tuple[int, int, int]  # how many there are, how many are kept, and the best keys that each is scored by


def top_k(key: Key, choice: Axis, k: int, groups: Groups | None, slot: Expr, warp: int = 0) -> Expr:
    """The id in place `slot`, among the keys along `choice`. Given a `warp`'s width, reductions stay within one."""
    groups = None if groups is None or groups[0] == groups[1] else groups
    if 0 < warp < choice.limit and _suits_warp(choice.limit, k, groups, warp):
        pieces, axes = _within_warp(key, choice.limit, groups, warp)
    else:
        pieces, axes = _whole(key, choice, groups)
    return _picked(slot, [winner for _, winner in _rounds(pieces, axes, k)])


def _suits_warp(choices: int, k: int, groups: Groups | None, warp: int) -> bool:
    count, _, best = groups or (1, 1, 0)
    pieces = count * math.ceil(choices / count / warp)
    return pieces <= _MOST_PIECES and k + best <= _MOST_ROUNDS and pieces * (k + best) <= _MOST_STEPS


def _whole(key: Key, choice: Axis, groups: Groups | None) -> tuple[list[_Piece], list[Axis]]:
    if groups is None:
        return [_Piece(_ordered(key(choice)), choice)], [choice]
    count, kept, best = groups
    group, member = axis("group", Role.whole, count), axis("member", Role.whole, choice.limit // count)
    choice_id = group * member.limit + member
    keys = _ordered(key(choice_id))
    inside = _among_best(_ordered(_sum_of_best(keys, member, best)), group, kept)
    return [_Piece(where(inside, keys, _TAKEN), choice_id)], [member, group]


def _within_warp(key: Key, choices: int, groups: Groups | None, warp: int) -> tuple[list[_Piece], list[Axis]]:
    """Each group in pieces of a warp's width. Its last may overlap the one before, since a key may be held twice."""
    width = choices // (groups[0] if groups else 1)
    member = axis("member", Role.whole, min(width, warp))
    starts = [min(start, width - member.limit) for start in range(0, width, warp)]
    positions = [[member + (first + start) for start in starts] for first in range(0, choices, width)]
    parts = [[_Piece(_ordered(key(position)), position) for position in part] for part in positions]
    if groups is None:
        return parts[0], [member]
    count, kept, best = groups
    group = axis("group", Role.whole, count)
    scores = _ordered(_picked(group, [_sum_of_tops(part, member, best) for part in parts]))
    winners = [winner for _, winner in _rounds([_Piece(scores, group)], [group], kept)]
    return [
        _Piece(where(_is_among(const(number), winners), keys, _TAKEN), position)
        for number, part in enumerate(parts)
        for keys, position in part
    ], [member]


def _rounds(pieces: list[_Piece], axes: list[Axis], count: int) -> Iterator[tuple[Expr, Expr]]:
    """The largest keys in turn, each with the lowest position that holds it. Positions rise from piece to piece."""

    def over(op: str, body: Expr) -> Expr:
        for var in axes:
            body = reduce(op, var, body)
        return body

    for _ in range(count):
        top = over("max", functools.reduce(maximum, (piece.keys for piece in pieces)))
        first: Expr = _HIGHEST
        for keys, position in reversed(pieces):
            first = where(equal(keys, top), position, first)
        winner = over("min", first)
        yield top, winner
        pieces = [_Piece(where(equal(position, winner), _TAKEN, keys), position) for keys, position in pieces]


def _picked(index: Expr, values: list[Expr]) -> Expr:
    result, *later = values
    for place, value in enumerate(later, 1):
        result = where(index < place, result, value)
    return result


def _is_among(position: Expr, winners: list[Expr]) -> Expr:
    inside: Expr = FALSE
    for winner in winners:
        inside |= equal(position, winner)
    return inside


def _sum_of_tops(pieces: list[_Piece], over: Axis, count: int) -> Expr:
    first, *rest = (_float(top) for top, _ in _rounds(pieces, [over], count))
    return sum(rest, first)


def _sum_of_best(keys: Expr, over: Axis, count: int) -> Expr:
    """The sum of the floats that the `count` largest keys stand for."""
    if count <= _MOST_ROUNDS:
        return _sum_of_tops([_Piece(keys, over)], over, count)
    least = _nth_largest(keys, over, count)
    above = reduce("add", over, where(keys > least, _float(keys), 0.0))
    return above + (count - _count(keys > least, over)) * _float(least)


def _among_best(keys: Expr, over: Axis, count: int) -> Expr:
    """Whether the key at this point of the axis is one of the `count` largest. Ties go to the lowest position."""
    if count <= _MOST_ROUNDS:
        return _is_among(over, [winner for _, winner in _rounds([_Piece(keys, over)], [over], count)])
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
