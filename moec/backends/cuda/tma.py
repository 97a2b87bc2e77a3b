"""Hopper's copy engine: move the blocks of matrix products as boxes, wherever their strides allow.

pair_dots        dot(%x, @w[0, %col, %k]), dot(%x, @w[1, %col, %k])   =>   halves of dot(%x, @w[%pair<2>, %col, %k])
box_loads        dot(%x, @w[%col<64>, %start + %k<32>])               =>   dot(%x, box(@w)[0, %start; %col, %k])
box_epilogues    store @y[%first + %row<64>, %col<64> if in range]    =>   store box(@y)[..., 0; 1, %row, %col]
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from moec.ir.dtype import I32
from moec.ir.expr import ONE, TRUE, ZERO, Const, Expr, const, maximum, minimum, rewrite, terms, walk
from moec.ir.kernel import Access, Load, Program, Store
from moec.ir.schedule import GpuTiling
from moec.ir.tile import (
    RANK_STEP,
    Body,
    Box,
    Dot,
    Fold,
    InRange,
    Join,
    Lane,
    Part,
    Repeat,
    TileKernel,
    Window,
    exprs,
    lanes,
    map_exprs,
    map_kernels,
    map_stores,
)
from moec.passes.tile.chain_dots import in_half
from moec.passes.tile.match_dots import reads_codes

_ALIGNMENT, _LONGEST_SIDE, _MOST_DIMS = 16, 256, 5
_PAIR = Lane("pair", I32, 2, 2 * RANK_STEP)


def pair_dots(program: Program[TileKernel]) -> Program[TileKernel]:
    """Two products with one operand in common, whose others are the halves of one tensor, become one wide product."""
    return _paired(program, _pair)


def pair_packed_dots(program: Program[TileKernel]) -> Program[TileKernel]:
    """The same where the halves are decoded in registers, which then share their copies and their waits."""
    return _paired(program, _pair_packed)


def _paired(
    program: Program[TileKernel], pair: Callable[[Fold, Dot, set[Expr]], dict[Expr, Expr]]
) -> Program[TileKernel]:
    def change(kernel: TileKernel) -> Body:
        nodes = set(walk(*exprs(kernel.body)))
        parts: dict[Expr, Expr] = {}
        for node in nodes:
            if isinstance(node, Fold) and isinstance(node.args[0], Dot):
                parts |= pair(node, node.args[0], nodes)
        return map_exprs(kernel.body, lambda expr: rewrite(expr, parts.get))

    return map_kernels(program, change)


def _pair(fold: Fold, dot: Dot, nodes: set[Expr]) -> dict[Expr, Expr]:
    for load in dot.args:
        if not isinstance(load, Load) or in_half(load, ONE) is load:
            continue
        second, both = (in_half(load, half) for half in (ONE, _PAIR))
        twin, wide = (rewrite(fold, {load: operand}.get) for operand in (second, both))  # type: ignore[arg-type]
        box = as_box(both, dot.var)
        if load is dot.args[0] and min(lane.size for lane in lanes(load)) >= 64 and as_box(load, dot.var) is not None:
            return {}  # each half fills the 64-row side alone; a wide operand there would pass through registers
        # Triton only pipelines the wide operand if its two halves are not split by the depth's own dimension.
        if twin in nodes and box is not None and (box.spans[-1] == (dot.var,) or len(box.spans[-1]) == 2):
            return {fold: Part(_PAIR, 0, None, (wide,)), twin: Part(_PAIR, 1, None, (wide,))}
    return {}


def _pair_packed(fold: Fold, dot: Dot, nodes: set[Expr]) -> dict[Expr, Expr]:
    weight, rows = dot.args
    if isinstance(weight, Load) or not reads_codes(weight):
        return {}
    twin, wide = (
        fold.with_args((dot.with_args((in_half(weight, half), rows)), *fold.args[1:])) for half in (ONE, _PAIR)
    )
    return {fold: Part(_PAIR, 0, None, (wide,)), twin: Part(_PAIR, 1, None, (wide,))} if twin in nodes - {fold} else {}


def box_loads(program: Program[TileKernel]) -> Program[TileKernel]:
    def rule(node: Expr) -> Expr | None:
        if not isinstance(node, Dot) or node.args[0].dtype.size > 2:
            return None
        return node.with_args(tuple(_boxed(arg, node.var) for arg in node.args))

    return map_kernels(program, lambda kernel: map_exprs(kernel.body, lambda expr: rewrite(expr, rule)))


def _boxed(operand: Expr, depth: Lane) -> Expr:
    """The operand as a box, or with its packed codes as one."""
    if (box := as_box(operand, depth)) is not None:
        return box
    if isinstance(operand, Load) or not reads_codes(operand):
        return operand
    if isinstance(operand, Repeat | Join) and operand.into is depth and operand.var is not None:
        depth = operand.var
    return operand.with_args(tuple(_boxed(arg, depth) if reads_codes(arg) else arg for arg in operand.args))


def box_epilogues(program: Program[TileKernel]) -> Program[TileKernel]:
    def change(kernel: TileKernel) -> Body:
        nodes = list(walk(*exprs(kernel.body)))
        # A barrier does not order the copy engine's writes before the block's own reads.
        read = {node.buffer for node in nodes if isinstance(node, Access)}

        # What an epilogue reads comes as boxes too, so that Triton leaves its values in the accumulator's layout.
        operands = set(walk(*(node for node in nodes if isinstance(node, Dot))))
        blocks = [node for node in nodes if node not in operands and len(lanes(node)) == 2 and node.dtype.size == 2]
        boxes: dict[Expr, Expr] = {
            node: box
            for node in blocks
            if isinstance(node, Load)
            and node.buffer not in kernel.writes()
            and (box := as_box(node, _PAIR)) is not None
        }

        def boxed(store: Store) -> Body:
            box = None if store.place.buffer in read else as_box(store.place, None)
            return (store if box is None else Store(box, store.value),)

        wanted = kernel.options(GpuTiling).box_store and any(isinstance(node, Dot) for node in nodes)
        return (
            map_stores(map_exprs(kernel.body, lambda expr: rewrite(expr, boxes.get)), boxed) if wanted else kernel.body
        )

    return map_kernels(program, change)


@dataclass(frozen=True)
class _Side:
    size: Expr
    stride: int
    corner: Expr
    span: tuple[Lane, ...]
    stop: Expr | None  # where the access has to end, if that is before `size`

    @property
    def length(self) -> int:
        return 1 if not self.span else self.span[0].size * (self.span[1].size if self.span[1:] else 1)


def as_box(load: Expr, depth: Lane | None) -> Box | None:
    """The access as a box: a store if `depth` is None, else a load for a product over that lane."""
    if not isinstance(load, Load) or not load.buffer.aligned or (sides := _sides(load, depth)) is None:
        return None
    item = load.dtype.size
    sides.sort(key=lambda side: -side.stride)
    if len(sides) > 2 and sides[-1].span == (_PAIR,) and sides[-2].stride == 2:
        # Interleaved halves are too short a run to copy, until they are seen as part of the next dimension.
        outer = sides[-2]
        sides[-2:] = [_Side(outer.size * 2, sides[-1].stride, outer.corner * 2, (*outer.span, _PAIR), outer.stop)]
    start = 0
    if sides[0].stop is not None and sides[0].span:
        # Rows that end inside the buffer: slide the box along a second view of the same rows, until the ones to
        # drop hang over that view's edge.
        if depth is not None and load.buffer.kind != "scratch":
            return None  # the view starts before the buffer, which a load may do only within the scratch's margin
        rows = sides[0]
        kept = maximum(minimum(sides[0].stop - rows.corner, rows.length), 0)
        start = -rows.length * rows.stride
        sides[:1] = [
            _Side(rows.size + 1, rows.stride, rows.corner + kept, (), None),
            _Side(const(rows.length), rows.stride, rows.length - kept, rows.span, None),
        ]
    # Triton drops leading dimensions of length 1 for nothing, and any other by a trip through registers.
    sides.sort(key=lambda side: bool(side.span) or side.stride == 1)
    inner = sides[-1]
    if not 2 <= len(sides) <= _MOST_DIMS or inner.stride != 1 or inner.length * item % _ALIGNMENT:
        return None
    if any(side.stop is not None or side.length > _LONGEST_SIDE for side in sides):
        return None
    if any(side.stride == 0 or side.stride * item % _ALIGNMENT for side in sides[:-1]):
        return None
    shape, strides = tuple(side.size for side in sides), tuple(side.stride for side in sides)
    window = Window(start, shape, strides, tuple(side.length for side in sides))
    return Box(load.buffer, tuple(side.corner for side in sides), window, tuple(side.span for side in sides))


def _sides(load: Access, depth: Lane | None) -> list[_Side] | None:
    masks = [mask for mask in terms(load.args[0], "and") if mask is not TRUE]
    stops = {mask.args[0]: mask.args[1] for mask in masks if isinstance(mask, InRange)}
    if len(stops) != len(masks) or not set(stops) <= set(load.args[1:]):
        return None
    sides = []
    for index, size, stride in zip(load.args[1:], load.buffer.shape, load.buffer.strides, strict=True):
        span = tuple(term for term in terms(index) if isinstance(term, Lane))
        corner = sum((term for term in terms(index) if not isinstance(term, Lane)), ZERO)
        if lanes(corner) or len(span) > 1:
            return None
        # A load may run on past its rows, since nothing is kept of what they give; along the depth it may not.
        stop = stops.get(index, size) if depth is None or depth in span else size
        if span or not (isinstance(size, Const) and size.value == 1):
            sides.append(_Side(size, stride, corner, span, None if stop is size else stop))
    return sides
