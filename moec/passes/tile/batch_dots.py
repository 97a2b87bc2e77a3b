"""Products of one row each on the matrix units: a batch of them is the diagonal of one matrix product.

sum over %k<256> of @act[%slot<8>, %k] * @w[@ids[%slot], %col<4>, %k]
=>    %all = dot(@w[@ids[slot(%m)], col(%m), run(%m) * 128 + %k], @act[slot(%n), run(%n) * 128 + %k] over %k<128>)
      sum over %n<16>, and over the runs of %m<64>, of %all where slot and run agree

The batch is made of the lanes that both factors have, and of the runs that the depth is cut into. Most of the product
is thrown away, but a packed weight then costs a fraction of the instructions that the ordinary units would take.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from moec.ir.dtype import F8, I32, I64
from moec.ir.expr import ZERO, Const, Expr, Var, const, equal, is_call, rewrite, substitute, walk, where
from moec.ir.kernel import Axis, Load, Reduce, Role, axis
from moec.ir.tile import RANK_STEP, InRange, Lane, LaneReduce, Split, lanes
from moec.passes.tile.match_dots import MATRIX_SIDE

LONGEST_RUN, SHORTEST_RUN = 128, 32


@dataclass(frozen=True)
class Runs:
    """A sum's term, with its depth as the number of a run and a position within that."""

    run: Axis
    within: Axis
    term: Expr


def run_length(depth: int, group: int = 0) -> int:
    """0 if no length suits. `group` is how far an FP8 product's scales reach."""
    length = group or math.gcd(depth, LONGEST_RUN)
    return length if length >= SHORTEST_RUN and depth % length == 0 else 0


def in_runs(total: Reduce) -> Runs | None:
    """None unless the sum is a product whose depth is a whole number of runs."""
    term, depth = total.args[0], total.var
    if total.op != "add" or depth.role != Role.depth or not is_call(term, "mul"):
        return None

    def shift(node: Expr) -> int | None:
        shifted = is_call(node, "rshift") and node.args[0] is depth and isinstance(node.args[1], Const)
        return int(node.args[1].value) if shifted else None  # type: ignore[attr-defined]

    quantised = any(node.dtype == F8 for node in walk(term.args[0]))
    groups = [1 << amount for node in walk(term.args[0]) if quantised and (amount := shift(node))]
    if not (length := run_length(depth.limit, min(groups, default=0))):
        return None
    # An activation that is quantised as it is read has its peak over this same axis, and so is loaded once.
    run = axis(f"{depth.name}_run", Role.depth, depth.limit // length, depth.order)
    within = axis("within", Role.whole, length, order=RANK_STEP - 1)

    def apart(node: Expr) -> Expr | None:
        if (amount := shift(node)) is not None:
            each = length >> amount
            return run * each + (within >> amount) if each > 1 else run >> amount - (length.bit_length() - 1)
        return within & node.args[1] if is_call(node, "and") and node.args[0] is depth else None

    return Runs(run, within, rewrite(rewrite(term, apart), {depth: run * length + within}.get))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Batch:
    """The lanes of a term `a * w`, apart from its depth, and the two that stand for them in a matrix product."""

    shared: tuple[Lane, ...]
    of_rows: tuple[Lane, ...]  # which `a` alone has
    of_weights: tuple[Lane, ...]

    @staticmethod
    def of(term: Expr, depth: Lane) -> Batch:
        a, w = ([lane for lane in lanes(factor) if lane is not depth] for factor in term.args)
        shared = tuple(lane for lane in a if lane in w)
        return Batch(shared, *(tuple(lane for lane in own if lane not in shared) for own in (a, w)))

    @property
    def tall(self) -> Lane:
        return Lane("weight", I32, _size(*self.of_weights, *self.shared), -3)

    @property
    def wide(self) -> Lane:
        return Lane("input", I32, max(MATRIX_SIDE, _size(*self.of_rows, *self.shared)), -2)

    @property
    def _used(self) -> Expr:
        return InRange((self.wide, ZERO + _size(*self.of_rows, *self.shared)))

    def on_wide(self, value: Expr) -> Expr:
        return substitute(value, _digits(self.wide, (*self.of_rows, *self.shared)))

    def flattened(self, term: Expr) -> Expr:
        """The term over the two lanes. Where `wide` is only padding, nothing is loaded."""
        a = self.on_wide(term.args[0])
        w = rewrite(term.args[1], lambda node: _one_by_one(node) if set(lanes(node)) <= set(self.shared) else None)
        w = substitute(w, _digits(self.tall, (*self.of_weights, *self.shared)))

        def guarded(node: Expr) -> Expr | None:
            if not isinstance(node, Load) or self.wide not in node.free:
                return None
            return node.with_args((node.guard & self._used, *node.index))

        padded = self.wide.size > _size(*self.of_rows, *self.shared)
        return (rewrite(a, guarded) if padded else a) * w

    def diagonal(self, product: Expr) -> Expr:
        """From the product over the two lanes, the sums over the term's own."""
        count, own = _size(*self.shared), _size(*self.of_rows)
        if not self.of_rows:
            total: Expr = LaneReduce("add", self.wide, (where(equal(self.wide, self.tall % count), product, 0.0),))
            return Split(self.tall, (*self.of_weights, *self.shared), (total,))
        kept = where(equal(self.wide % count, self.tall % count) & self._used, product, 0.0)
        sizes = {"padding": self.wide.size // (own * count), "partner": count}
        padding, partner = ([Lane(name, I32, size, -1)] * (size > 1) for name, size in sizes.items())
        total = Split(self.wide, (*padding, *self.of_rows, *partner), (kept,))
        for lane in (*partner, *padding):
            total = LaneReduce("add", lane, (total,))
        return Split(self.tall, (*self.of_weights, *self.shared), (total,))


def _one_by_one(node: Expr) -> Expr | None:
    """A few indices, such as a token's experts, loaded as scalars and chosen among.

    Triton would load them along the tall side in one layout, and pass them to the others through shared memory.
    """
    if not isinstance(node, Load) or node.dtype not in (I32, I64) or len(own := lanes(node)) != 1:
        return None
    found = substitute(node, {own[0]: ZERO})
    for n in range(1, own[0].size):
        found = where(equal(own[0], n), substitute(node, {own[0]: const(n)}), found)
    return found


def _size(*some: Lane) -> int:
    return math.prod(lane.size for lane in some)


def _digits(flat: Lane, parts: Sequence[Lane]) -> dict[Var, Expr]:
    """Each part, the slowest first, from a position along the flat lane."""
    digits = [flat // _size(*parts[n + 1 :]) for n in range(len(parts))]
    return {lane: digit % lane.size if n else digit for n, (lane, digit) in enumerate(zip(parts, digits, strict=True))}
