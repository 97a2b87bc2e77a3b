"""The term of a sum as a matrix product, and where the scales of packed operands go.

sum over %k<64> of @x[%row<16>, %k] * (@codes[%col<64>, %k] * @scale[%col])
=>    dot(@x[%row<16>, %k], @codes[%col<64>, %k] over %k<64>) * @scale[%col]
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from moec.ir.dtype import BF16, F8, F32
from moec.ir.expr import Const, Expr, Var, cast, const, is_call, terms, walk, where
from moec.ir.kernel import Access, Load, Reduce, identity
from moec.ir.tile import Dot, Lane, Repeat, lanes

MATRIX_SIDE = 16  # the least that a matrix unit takes
_TALL_SIDE, _FP8_DEPTH = 64, 32

Scaled = tuple[Expr, Expr]  # one step's term, and what multiplies the finished sum


def matrix_product(body: Expr, lane: Lane, step: Var | None, mask: Expr, swap: bool) -> Scaled | None:
    """The sum of `body` over the lane, if it is a product that fills a matrix unit."""
    if not is_call(body, "mul") or body.dtype != F32:
        return None
    shapes = [lanes(factor) for factor in body.args]
    if any(len(shape) != 2 or lane not in shape for shape in shapes) or shapes[0] == shapes[1]:
        return None
    if min(side.size for side in lanes(body)) < MATRIX_SIDE:
        return None
    rows, weight = body.args
    each: list[Expr] = []
    after: list[Expr] = []
    if is_packed(weight):
        (rows, row_scales), (codes, scales) = (
            _without_scales(terms(rows, "mul"), lane),
            _without_scales(weight.args, lane),
        )
        after = [scale for scale in row_scales + scales if step not in scale.free]
        fp8 = _narrow(rows).dtype == _narrow(codes).dtype == F8
        if isinstance(load := _narrow(codes), Load) and lane not in load.index[-1].free and not fp8:
            # A gradient adds the products of `g`'s and `u`'s weights, which share an accumulator only if unscaled.
            after = [scale for scale in after if scale not in scales]
        # Scaling each step's sum needs a second accumulator, which only FP8's short sums make worth while.
        each = [scale for scale in row_scales + scales * fp8 if scale not in after]
        weight = _product([codes, *(scale for scale in scales if scale not in each + after)])
        dtype = _narrow(rows).dtype
        # Decoded weights are in registers, which only the 64-row side reads from.
        height = next(side.size for side in lanes(rows) if side is not lane)
        swap = height < _TALL_SIDE or not fp8
        dtype = dtype if dtype != F8 or (fp8 and lane.size >= _FP8_DEPTH) else BF16
    else:
        narrow = {_narrow(factor).dtype for factor in body.args}
        dtype = narrow.pop() if len(narrow) == 1 else F32
        weight = masked(weight, mask, "add")
    a, b = (cast(factor, dtype if dtype.floating else F32) for factor in (masked(rows, mask, "add"), weight))
    return Dot(lane, (b, a) if swap else (a, b)) * _product(each), _product(after)


def quantized_run(total: Reduce) -> int | None:
    """If the sum multiplies stored FP8 activations, how far along it they keep one scale."""
    factors = terms(total.args[0], "mul")
    if len(factors) > 2 and _narrow(factors[0]).dtype == F8 and isinstance(scale := factors[1], Load):
        shift = scale.index[-1]
        if is_call(shift, "rshift") and shift.args[0] is total.var and isinstance(shift.args[1], Const):
            return 1 << int(shift.args[1].value)
    return None


def regrouped(body: Expr, lane: Lane, step: Var | None, mask: Expr) -> Scaled | None:
    """A term with a packed weight, ordered so that each scale multiplies the fewest values."""
    if not is_call(body, "mul") or not is_packed(body.args[1]):
        return None
    factors = [masked(body.args[0], mask, "add"), *body.args[1].args]
    after = [factor for factor in factors if not {lane, step} & factor.free]
    return _product(factor for factor in factors if factor not in after), _product(after)


def masked(value: Expr, mask: Expr, op: str) -> Expr:
    """The value where the mask holds, and elsewhere what leaves the reduction unchanged."""
    factors = [_narrow(factor) for factor in terms(value, "mul")]
    if op == "add" and all(isinstance(load, Load) and mask in terms(load.guard, "and") for load in factors):
        return value
    return where(mask, value, identity(op, value.dtype))


def is_packed(weight: Expr) -> bool:
    """Its codes are finite where they are masked, so the other factor's mask is enough."""
    return is_call(weight, "mul") and reads_codes(weight)


def reads_codes(value: Expr) -> bool:
    nodes = walk(
        value, into=lambda node: not isinstance(node, Access) and (node.binds is None or isinstance(node, Repeat))
    )
    return any(isinstance(node, Load) and node.buffer.kind == "input" and not node.dtype.computes for node in nodes)


def _without_scales(factors: Sequence[Expr], lane: Lane) -> tuple[Expr, list[Expr]]:
    """An operand without those of its factors that are the same all along the lane, and those factors."""
    scales = [factor for factor in factors if lane not in factor.free]
    return _product(factor for factor in factors if factor not in scales), scales


def _product(factors: Iterable[Expr]) -> Expr:
    """The smallest blocks first, and scales before the codes that they are listed after."""
    return math.prod(sorted(reversed(list(factors)), key=lambda factor: len(lanes(factor))), start=const(1.0))


def _narrow(value: Expr) -> Expr:
    return value.args[0] if is_call(value, "cast") else value
