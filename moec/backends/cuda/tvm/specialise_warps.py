"""For TVM on Hopper: one warpgroup loads operands into a ring, and the others multiply them and run the epilogue.

store @y[...] = f(fold %start: dot(%a, %b))    =>    producer: for %start: ring acquire; copy %a, %b; ring publish
                                                     consumer: ring consume: %product += wgmma(slot, slot)
                                                               store @y[...] = f(%product)
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce
from itertools import count, takewhile

from moec.backends.cuda.tvm.map_threads import COPY_BYTES, Alignments
from moec.backends.cuda.tvm.place_products import dots_of, scales_of, sides_of, tile_of
from moec.ir.dtype import F32, I32
from moec.ir.expr import TRUE, ZERO, Const, Expr, Var, cdiv, const, maximum, rewrite, terms, walk
from moec.ir.kernel import Access, Program, Store
from moec.ir.schedule import TvmTiling
from moec.ir.tile import (
    Body,
    Box,
    Flat,
    Fold,
    For,
    If,
    InRange,
    Lane,
    Let,
    Statement,
    Sync,
    TileKernel,
    exprs,
    lanes,
    map_kernels,
    statements,
)
from moec.ir.warps import (
    GROUP_THREADS,
    SWIZZLE_PERIOD,
    Fill,
    Fragment,
    Multiply,
    Role,
    Scales,
    Side,
    Tile,
    Turns,
    bit_count,
)
from moec.passes.tile.broadcast_scales import shifts

_REGISTERS, _MOST_REGISTERS = 65536, 240  # of an SM, and that `setmaxnreg` gives a thread
_PRODUCER_REGISTERS = {False: 40, True: 56}  # by whether its threads copy tiles


def specialise_warps(program: Program[TileKernel]) -> Program[TileKernel]:
    def change(kernel: TileKernel) -> Body:
        producer, consumer = _Splitter(kernel).split(kernel.body, {}, ())
        threads = GROUP_THREADS * (2 if kernel.options(TvmTiling).warps > 4 else 1)
        roles = (
            Role(TRUE, producer, "producer", 0, GROUP_THREADS),
            Role(TRUE, consumer, "consumer", GROUP_THREADS, threads),
        )
        return roles if producer else kernel.body

    return map_kernels(program, change)


class _Splitter:
    def __init__(self, kernel: TileKernel) -> None:
        self.alignments = Alignments(kernel.body)
        self.names: Iterator[str] = (f"product{number or ''}" for number in count())

    def split(self, body: Body, done: dict[Expr, Expr], loops: tuple[Var, ...]) -> tuple[Body, Body]:
        """The producer's statements and the consumers'. `done` has the fragment of each product so far."""
        producer: list[Statement] = []
        consumer: list[Statement] = []
        for position, item in enumerate(body):
            if isinstance(item, For | If):
                ahead, behind = self.split(
                    item.body, dict(done), (*loops, item.var) if isinstance(item, For) else loops
                )
                producer += [replace(item, body=ahead)] if ahead else []
                item = replace(item, body=behind)
            elif isinstance(item, Store):
                nodes = list(walk(*exprs(tuple(takewhile(lambda one: isinstance(one, Store), body[position:])))))
                alike: dict[object, list[Fold]] = {}
                for node in nodes:
                    if isinstance(node, Fold) and dots_of(node) and node not in done:
                        key = (node.var, node.step, node.args[1:], dots_of(node)[0].args[0].dtype, not scales_of(node))
                        alike.setdefault(key, []).append(node)
                for folds in alike.values():
                    fill, multiply = self.pipeline(folds, done, loops, _rows_kept(folds, body[position:]))
                    producer.append(fill)
                    # Where a tile goes is read before its products and used after them, which hides the wait.
                    early = [node for node in walk(*item.place.args) if isinstance(node, Flat) and not lanes(node)]
                    unready = self.alignments.known.keys() - set(loops)
                    consumer += [*(Let("", node) for node in early if not node.free & unready), multiply]
                item = item.map(partial(rewrite, rule=done.get))
            elif isinstance(item, Sync):
                done = {}
            consumer.append(item)
        return tuple(producer), tuple(consumer)

    def pipeline(
        self, folds: list[Fold], done: dict[Expr, Expr], loops: tuple[Var, ...], rows: Expr | None
    ) -> tuple[For, Multiply]:
        copies: dict[Expr, tuple[Tile, str, Expr]] = {}
        products, offset = [], 0
        for fold in folds:
            fragment = done[fold] = Fragment(next(self.names), F32, *sides_of(dots_of(fold)[0]), loops)
            for dot in dots_of(fold):
                for operand in (operand for operand in dot.args if operand not in copies):
                    copies[operand] = self.copy(operand, dot.var, offset)
                    offset += -(-copies[operand][0].size // SWIZZLE_PERIOD) * SWIZZLE_PERIOD
                products.append((fragment, copies[dot.args[0]][0], copies[dot.args[1]][0]))
        scales: dict[Expr, tuple[Scales, str, Expr]] = {}
        for scale in dict.fromkeys(scale for fold in folds for scale in scales_of(fold)):
            scales[scale] = _scale_copy(scale, sum(place.size for place, _, _ in scales.values()))
        factors = tuple(tuple(scales[scale][0] for scale in scales_of(fold)) for fold in folds if scales)
        first, (start, stop) = folds[0], folds[0].args[1:]
        fenced = any(how == "cp.async" for _, how, _ in copies.values())
        steps = cdiv(maximum(stop - start, 0), first.step)
        return (
            For(first.var, start, stop, const(first.step), (Fill((*copies.values(), *scales.values())),)),
            Multiply(steps, tuple(products), dots_of(first)[0].args[0].dtype, fenced, rows, factors),
        )

    def copy(self, operand: Expr, depth: Lane, offset: int) -> tuple[Tile, str, Expr]:
        tile = replace(tile_of(operand, depth), offset=offset)
        if isinstance(operand, Box):
            panel = (*operand.window.box[:-1], tile.row_length)
            return tile, "tma", operand.replace(window=replace(operand.window, box=panel))
        # Where the depth is what is gathered, as in a weight's gradient, the tile lies on its side.
        orders = [tile, replace(tile, outer=tile.inner, inner=tile.outer)][: tile.item]
        for order in orders:
            if isinstance(operand, Flat) and self.alignments.width(operand, order.inner[-1]) * tile.item == COPY_BYTES:
                return order, "cp.async", operand
        return tile, "store", operand


def _scale_copy(scale: Expr, offset: int) -> tuple[Scales, str, Expr]:
    """The producer fetches scales along a lane of their own, so that each of its threads fetches one."""
    place = Scales(None, 1, offset)
    for lane in lanes(scale):
        amounts = shifts(lane, scale)
        place = Scales(lane, 1 << amounts.pop() if len(amounts) == 1 else 1, offset)
        own = Lane(f"{lane.name}_scale", I32, lane.size // place.run, lane.rank)
        scale = rewrite(scale, {lane >> bit_count(place.run) if place.run > 1 else lane: own}.get)
    return place, "cp.async" if isinstance(scale, Flat) else "store", scale


def _rows_kept(folds: list[Fold], body: Body) -> Expr | None:
    """Where only stores of these products follow, and one is staged, the rows that they do not cut off."""
    sides = {sides_of(dots_of(fold)[0])[0] for fold in folds}
    places = [item.place for item in body if isinstance(item, Store)]
    if len(sides) > 1 or len(places) < len(body) or not any(isinstance(place, Box) for place in places):
        return None
    counts = [count for place in places if (count := _rows_stored(place, *sides)) is not None]
    return reduce(maximum, counts) if len(counts) == len(places) else None


def _rows_stored(place: Access, rows: Side) -> Expr | None:
    if isinstance(place, Box):
        return place.window.shape[-2] - place.args[-2] if place.spans[-2] == rows else None
    for mask in terms(place.args[0], "and"):
        if isinstance(mask, InRange) and lanes(mask) == rows:
            corner = sum((term for term in terms(mask.args[0]) if term is not rows[0]), ZERO)
            return None if lanes(corner, mask.args[1]) else mask.args[1] - corner
    return None


def alternate_tiles(program: Program[TileKernel]) -> Program[TileKernel]:
    """Run one consumer warpgroup's epilogue beside the other's products: by whole tiles in turn, or by a lead."""

    def turns(loop: Statement) -> For | None:
        if not isinstance(loop, For) or not loop.persistent:
            return None
        products = [item for item in statements(loop.body) if isinstance(item, Multiply)]
        if len(products) != 1 or products[0] not in loop.body or not isinstance(products[0].steps, Const):
            return None
        return replace(loop, body=(Turns(TRUE, loop.body, int(products[0].steps.value)),))

    def change(kernel: TileKernel) -> Body:
        consumer = kernel.body[-1]
        if not (isinstance(consumer, Role) and consumer.threads > GROUP_THREADS):
            return kernel.body
        loops = tuple(filter(None, map(turns, consumer.body)))
        if kernel.options(TvmTiling).pingpong and len(loops) == len(consumer.body):
            return kernel.body[0], replace(consumer, body=loops, teams=2)
        return kernel.body[0], replace(consumer, lead=kernel.options(TvmTiling).stagger)

    return map_kernels(program, change)


def resident_blocks(kernel: TileKernel) -> int:
    """How many blocks an SM must have the registers for; 0 leaves that to the assembler."""
    roles = [item for item in kernel.body if isinstance(item, Role)]
    return kernel.tiling.resident or (0 if not roles else 2 if roles[-1].threads == GROUP_THREADS else 1)


def registers_at_launch(kernel: TileKernel) -> int:
    threads = sum(item.threads for item in kernel.body if isinstance(item, Role))
    return _REGISTERS // (threads * resident_blocks(kernel)) // 8 * 8


def share_registers(program: Program[TileKernel]) -> Program[TileKernel]:
    """Where an even share is tight, the producer gives most of its registers to the consumers."""

    def change(kernel: TileKernel) -> Body:
        producer, consumer = kernel.body[0], kernel.body[-1]
        if not (isinstance(producer, Role) and isinstance(consumer, Role)):
            return kernel.body
        threads = producer.threads + consumer.threads
        even = registers_at_launch(kernel)
        copies = [copy for one in statements(producer.body) if isinstance(one, Fill) for copy in one.copies]
        few = _PRODUCER_REGISTERS[any(isinstance(tile, Tile) and how != "tma" for tile, how, _ in copies)]
        many = min(_MOST_REGISTERS, (even * threads - few * producer.threads) // consumer.threads // 8 * 8)
        return (
            (replace(producer, registers=few), replace(consumer, registers=many)) if few < even < many else kernel.body
        )

    return map_kernels(program, change)
