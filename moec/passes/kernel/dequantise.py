"""Packed values in index notation: where a code and its scale lie, and how an activation is quantised.

A position in a block is found by shifting, which `broadcast_scales` recognises.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from moec.ir.dtype import F32
from moec.ir.expr import TRUE, ZERO, Expr, call, cast
from moec.ir.formats import Format, activation_code, activation_scale
from moec.ir.kernel import Buffer, Load, Packed, Range, Reduce, Role, Store, View, axis, dense, reduce
from moec.ir.tile import RANK_STEP

Index = tuple[Expr, ...]


def _block(index: Expr, size: int | None) -> Expr:
    return ZERO if size is None else index >> size.bit_length() - 1


def weight(form: Format, stored: Sequence[View], index: Index, guard: Expr) -> Expr:
    """`stored` holds the codes, and then each of the format's parts."""
    (*outer, row, column), (codes, *parts) = index, stored
    per_word = form.per_byte * codes.buffer.dtype.size
    word = codes.load(*outer, row, _block(column, per_word), guard=guard)
    values = (
        view.load(*outer, _block(row, part.block[0]), _block(column, part.block[1]), guard=guard)
        for view, part in zip(parts, form.parts, strict=True)
    )
    return form.decode(word, column & per_word - 1, *values)


def whole(name: str, sizes: list[int], form: Format, codes: View, *parts: View) -> Packed:
    like = dense(name, F32, *sizes)
    return Packed(name, F32, like.shape, like.strides, "packed", format=form.name, codes=codes, parts=parts)


def quantized(value: Expr, place: Load, scales: Buffer, parts: Range, columns: Range) -> tuple[Store, ...]:
    peak = Reduce("max", columns.axis, (call("abs", value), columns.start, columns.stop))
    scale = scales.store((*place.index[:-1], parts.axis), activation_scale(peak))
    return Store(place, activation_code(value, peak)), scale


def stored_activation(codes: View, scales: Buffer, group: int, index: Index, guard: Expr) -> Expr:
    return codes.load(*index, guard=guard) * scales.load(*index[:-1], _block(index[-1], group), guard=guard)


def activation(read: Callable[..., Expr], group: int, width: int, index: Index, guard: Expr) -> Expr:
    """A value that is quantised as it is read."""
    within = axis("within", Role.whole, group, order=RANK_STEP - 1)
    other = _block(index[-1], group) * group + within
    inside = guard & (TRUE if width % group == 0 else other < width)
    peak = reduce("max", within, call("abs", read(*index[:-1], other, guard=inside)))
    return cast(activation_code(read(*index, guard=guard), peak), F32) * activation_scale(peak)
