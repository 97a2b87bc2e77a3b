"""Take packed codes a word at a time, so that each code's shifts and masks are constants.

decode(@codes[%row, %k<64> >> 3], %k<64> & 7)    =>    %word = @codes[%row, %k_by8<8>]
                                                       join(decode(%word, 0), ..., decode(%word, 7) into %k<64>)
"""

from __future__ import annotations

import math

from moec.ir.dtype import F8, F16, F32
from moec.ir.expr import Call, Const, Expr, cast, const, is_call, rewrite, substitute, terms, walk
from moec.ir.kernel import Load, Program
from moec.ir.tile import Dot, Fold, Join, Lane, LaneReduce, Split, TileKernel, map_program
from moec.passes.tile.match_dots import reads_codes

_FP8_RUN = 16


def unpack_words(program: Program[TileKernel]) -> Program[TileKernel]:
    return map_program(program, lambda expr: rewrite(expr, _rule))


def _rule(node: Expr) -> Expr | None:
    if isinstance(node, Dot) and any(map(reads_codes, node.args)):
        (a, first), (b, second) = map(_operand, node.args)
        return node.with_args((a, b)) * first * second
    if isinstance(node, Fold) and node.op == "add" and is_call(node.args[0], "mul"):
        term, gain = node.args[0].args
        if isinstance(gain, Const) or (node.var not in gain.free and any(isinstance(one, Dot) for one in walk(term))):
            inner = node.with_args((term, *node.args[1:]))
            return rewrite(inner, lambda one: _rule(one) if one is inner else None) * gain
    if isinstance(node, LaneReduce) and node.op == "add":
        return _streamed(node)
    return None


class _Words:
    """A lane of codes as a lane of words, each with `count` positions."""

    def __init__(self, lane: Lane, count: int) -> None:
        self.lane, self.count, self.bits = lane, count, count.bit_length() - 1
        self.words = lane.replace(name=f"{lane.name}_word", size=lane.size // count)

    @staticmethod
    def of(value: Expr) -> _Words | None:
        for node in walk(value) if reads_codes(value) else ():
            if is_call(node, "and") and isinstance(lane := node.args[0], Lane) and isinstance(node.args[1], Const):
                count = int(node.args[1].value) + 1
                return _Words(lane, count) if lane.size > count else None
        return None

    def at(self, value: Expr, position: Expr) -> Expr:
        def rule(node: Expr) -> Expr | None:
            if isinstance(node, Call) and node.args[0] is self.lane and isinstance(amount := node.args[-1], Const):
                if node.op == "rshift" and amount.value >= self.bits:
                    return self.words >> int(amount.value) - self.bits
                return position if node.op == "and" and amount.value == self.count - 1 else None
            return None

        return substitute(rewrite(value, rule), {self.lane: self.words * self.count + position})

    def planes(self, value: Expr) -> tuple[Expr, ...]:
        return tuple(self.at(value, const(position)) for position in range(self.count))


def _gains(factors: list[Expr]) -> tuple[list[Expr], Expr, Expr]:
    """The factors that vary, and then the product of all constants but the last, and the last.

    A code may be decoded as a tiny number and then multiplied up, in two steps since one would overflow. Its scale
    and the other side of the product can each take a step, for far fewer multiplications.
    """
    *rest, last = [factor for factor in factors if isinstance(factor, Const)] or [Const(1.0, F32)]
    return [factor for factor in factors if not isinstance(factor, Const)], math.prod(rest, start=const(1.0)), last


def _operand(operand: Expr) -> tuple[Expr, Expr]:
    """A product's operand, and what the product then has to be multiplied by."""
    if isinstance(operand, Join) or (words := _Words.of(operand)) is None:
        return operand, const(1.0)
    factors, outer, inner = _gains(terms(operand.args[0] if is_call(operand, "cast") else operand, "mul"))
    codes = [factor for factor in factors if _Words.of(factor)]
    scale = math.prod((factor for factor in factors if factor not in codes), start=inner)
    if operand.dtype == F16:  # which has no room for a tiny number
        codes, outer = [*codes, outer], const(1.0)
    return Join(words.words, words.lane, words.planes(cast(math.prod(codes) * scale, operand.dtype))), outer  # type: ignore[operator]


def _run(term: Expr, lane: Lane) -> _Words | None:
    """FP8 weights that lie along the lane, in the runs that a thread loads at once."""
    loads = [factor.args[0] for factor in terms(term, "mul") if is_call(factor, "cast")]
    weights = [load for load in loads if isinstance(load, Load) and load.dtype == F8 and load.buffer.kind == "input"]
    along = any(lane in terms(load.index[-1]) and load.buffer.strides[-1] == 1 for load in weights)
    return _Words(lane, _FP8_RUN) if along and lane.size > _FP8_RUN else None


def _streamed(total: LaneReduce) -> Expr | None:
    """A sum on the ordinary units: each thread adds up the products of a word or a run, and then scales them once."""
    fold = total.args[0] if isinstance(total.args[0], Fold) else None
    term = total.args[0] if fold is None else fold.args[0]
    if (words := _Words.of(term) or _run(term, total.var)) is None or words.lane is not total.var:
        return None
    position = Lane(f"{words.lane.name}_position", words.lane.dtype, words.count, words.lane.rank + 1)
    factors, outer, inner = _gains(terms(term, "mul"))
    codes = [Join(None, position, words.planes(factor)) for factor in factors if _Words.of(factor)]
    others = [(factor, words.at(factor, position)) for factor in factors if not _Words.of(factor)]
    scale = math.prod((split for _, split in others if position not in split.free), start=inner)
    varying = [(whole, split) for whole, split in others if position in split.free]
    if codes:
        inputs = math.prod((split for _, split in varying), start=outer)
        term = LaneReduce("add", position, (math.prod(codes, start=inputs),)) * scale
    else:  # loads keep their lane whole, so that neighbouring threads take neighbouring runs
        products = math.prod((whole for whole, _ in varying), start=outer)
        term = LaneReduce("add", position, (Split(words.lane, (words.words, position), (products,)),)) * scale
    return LaneReduce("add", words.words, (term if fold is None else fold.with_args((term, *fold.args[1:])),))
