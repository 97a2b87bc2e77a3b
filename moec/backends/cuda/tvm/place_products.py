"""For TVM on Hopper: which products `wgmma` takes, and which results leave through shared memory.

place_products     dot(@x[%row<16>, %k], @w[%col<64>, %k])    =>    fold: dot(@w[%col<64>, %k], @x[%row<16>, %k])
stage_epilogues    store @y[%row<64>, %col<128>]              =>    store box(@y)[...], 16 rows to a warp
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from moec.backends.cuda.tma import as_box
from moec.backends.cuda.tvm.map_threads import map_regions
from moec.ir.dtype import BF16, F8, F16, F32, I32
from moec.ir.expr import ONE, ZERO, Expr, Var, cast, const, rewrite, substitute, terms, walk
from moec.ir.kernel import Access, Buffer, Program, Store
from moec.ir.schedule import TvmTiling
from moec.ir.tile import (
    Body,
    Box,
    Dot,
    Fold,
    For,
    If,
    Lane,
    LaneReduce,
    Part,
    TileKernel,
    exprs,
    lanes,
    map_exprs,
    map_kernels,
    map_stores,
    operands,
    statements,
)
from moec.ir.warps import (
    GROUP_THREADS,
    MATRIX_DEPTH_BYTES,
    MATRIX_ROWS,
    MOST_MATRIX_COLUMNS,
    WARP_ROWS,
    Bits,
    Fragment,
    Side,
    Tile,
    extent,
)

_PLAIN_STEP_BYTES, _LEAST_SWIZZLE_BYTES = 16, 32


def dots_of(node: Expr) -> list[Dot]:
    """The products that a fold adds up, if that is all it does. A single one may be scaled at each step."""
    if not isinstance(node, Fold) or node.op != "add":
        return []
    scales = scales_of(node)
    steps = terms(node.args[0], "mul" if scales else "add")
    dots = [step for step in steps if isinstance(step, Dot)]
    return dots if len(dots) + len(scales) == len(steps) else []


def scales_of(node: Expr) -> list[Expr]:
    """What multiplies a fold's one product at each step."""
    factors = terms(node.args[0], "mul")
    scales = [factor for factor in factors if not isinstance(factor, Dot)]
    return scales if len(factors) == len(scales) + 1 else []


def tile_of(operand: Expr, depth: Lane) -> Tile:
    """How an operand lies in shared memory. A box keeps the order that it has in global memory."""
    box = operand if isinstance(operand, Box) else as_box(operand, depth)
    if box is None:
        return Tile(tuple(lane for lane in lanes(operand) if lane is not depth), (depth,), operand.dtype.size)
    return Tile(tuple(lane for span in box.spans[:-1] for lane in span), box.spans[-1], operand.dtype.size)


def sides_of(dot: Dot) -> tuple[Side, Side]:
    a, b = (tile_of(operand, dot.var) for operand in dot.args)
    return a.outer if a.inner == (dot.var,) else a.inner, b.outer if b.inner == (dot.var,) else b.inner


def place_products(program: Program[TileKernel]) -> Program[TileKernel]:
    """Leave each product as a fold of dots whose first operand fills 64 rows, or else as ordinary multiplications."""

    def change(kernel: TileKernel) -> Body:
        # The producer follows the same loops and branches, and runs ahead of whatever the consumers write.
        limits = [one for item in statements(kernel.body) if isinstance(item, For | If) for one in operands(item)]
        followable = _producer_computes(limits, kernel.writes())

        def region(body: Body) -> Body:
            places = [item.place for item in statements(body) if isinstance(item, Store) and lanes(item.place)]
            boxes = [box for place in places if (box := as_box(place, None)) is not None]
            rule = partial(_upright, swap=kernel.tiling.swap, contiguous={box.spans[-1] for box in boxes})
            placed = map_exprs(body, lambda expr: _folded(rewrite(expr, rule)))
            if followable and _fits(list(walk(*exprs(placed))), kernel.writes()):
                return placed
            return map_exprs(body, lambda expr: rewrite(expr, _plain))

        return map_regions(kernel.body, region)

    return map_kernels(program, change)


def _producer_computes(values: list[Expr], written: set[Buffer]) -> bool:
    return not any(
        isinstance(node, LaneReduce | Fold | Dot) or (isinstance(node, Access) and node.buffer in written)
        for node in walk(*values)
    )


def _upright(node: Expr, swap: bool, contiguous: set[Side]) -> Expr | None:
    if not isinstance(node, Dot):
        return None
    first, second = sides_of(node)
    # An FP8 product comes with its rows first whenever they fill 64, whatever the tiling asks for.
    asked = node.args[0].dtype == F8 and first[0].rank < second[0].rank and extent(second) >= MATRIX_ROWS
    # A warp stores rows, so a result that lies transposed is computed so, if that leaves both warpgroups some.
    transposed = contiguous == {first} and extent(second) >= min(extent(first), 2 * MATRIX_ROWS)
    turns = extent(first) < MATRIX_ROWS or (asked if swap else transposed)
    return node.with_args(node.args[::-1]) if turns else None


def _folded(expr: Expr) -> Expr:
    """A depth that fits one tile has no loop. Give it one of a single step."""
    looped = {dot for node in walk(expr) for dot in dots_of(node)}
    once = Var("once", I32)
    return rewrite(
        expr,
        lambda node: (
            Fold("add", once, 1, 1, 1, (node, ZERO, ONE)) if isinstance(node, Dot) and node not in looped else None
        ),
    )


def _fits(nodes: list[Expr], written: set[Buffer]) -> bool:
    """Whether `wgmma` can take all these products, in layouts that agree with each other."""
    layout: dict[Lane, Bits] = {}
    steps = {node.var for node in nodes if isinstance(node, Fold)}
    for node in nodes:
        if isinstance(node, Fold) and not dots_of(node) and any(isinstance(one, Dot) for one in walk(node)):
            return False
        for dot in dots_of(node):
            rows, cols = sides_of(dot)
            tiles = [tile_of(operand, dot.var) for operand in dot.args]
            mine = Fragment("", F32, rows, cols, ()).layout(2 * GROUP_THREADS)
            if (
                not all(_readable(tile, dot.var) for tile in tiles)
                or extent(rows) < MATRIX_ROWS
                or extent(cols) > MOST_MATRIX_COLUMNS
                or node.free & steps
                or any(len(lanes(scale)) > 1 or not {*lanes(scale)} <= {*rows, *cols} for scale in scales_of(node))
                or (scales_of(node) and len(rows + cols) > 2)
                or any(layout.setdefault(lane, bits) != bits for lane, bits in mine.items())
                or not _producer_computes([*dot.args, *scales_of(node), *node.args[1:]], written)
            ):
                return False
    halved = {node.var for node in nodes if isinstance(node, Part)}
    for node in nodes:
        taken = [bit for lane in lanes(node) for bit in layout.get(lane, ()) if bit is not None]
        if len(set(taken)) < len(taken):
            return False
    return all(bit is None for lane in halved for bit in layout.get(lane, ()))


def _readable(tile: Tile, depth: Lane) -> bool:
    """`wgmma` transposes only 16-bit operands."""
    orders = {1: [tile.inner], 2: [tile.inner, tile.outer]}.get(tile.item, [])
    return (depth,) in orders and depth.size * tile.item >= MATRIX_DEPTH_BYTES


def _plain(node: Expr) -> Expr | None:
    if not isinstance(node, Dot):
        return None
    step = _PLAIN_STEP_BYTES // node.args[0].dtype.size
    lane, start = Lane(f"{node.var.name}_few", I32, step, node.var.rank), Var(f"{node.var.name}_few_start", I32)
    a, b = (cast(substitute(operand, {node.var: start + lane}), F32) for operand in node.args)
    return Fold("add", start, step, 1, 1, (LaneReduce("add", lane, (a * b,)), ZERO, const(node.var.size)))


def stage_epilogues(program: Program[TileKernel]) -> Program[TileKernel]:
    """Each warp stores its own rows of a product by TMA, a panel at a time, so that no warp waits for another."""

    def change(kernel: TileKernel) -> Body:
        read = {node.buffer for node in walk(*exprs(kernel.body)) if isinstance(node, Access)}

        def staged(store: Store, sides: list[tuple[Side, Side]]) -> Body:
            dtype = store.place.dtype
            box = as_box(store.place, None) if dtype in (BF16, F16, F8) and store.place.buffer not in read else None
            for rows, cols in sides:
                whole = len(rows) == 1 and cols[-1].size * dtype.size >= _LEAST_SWIZZLE_BYTES
                if box is not None and whole and [span for span in box.spans if span] == [rows, cols[-1:]]:
                    piece = (*box.window.box[:-2], WARP_ROWS, Tile(rows, cols[-1:], dtype.size).row_length)
                    return (Store(box.replace(window=replace(box.window, box=piece)), store.value),)
            return (store,)

        def region(body: Body) -> Body:
            sides = [sides_of(node) for node in walk(*exprs(body)) if isinstance(node, Dot)]
            return map_stores(body, partial(staged, sides=sides))

        return map_regions(kernel.body, region) if kernel.options(TvmTiling).box_store else kernel.body

    return map_kernels(program, change)
