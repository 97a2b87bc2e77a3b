"""For TVM on Hopper: spread each lane over threads and registers.

    store @y[%row<4>, %col<256>]    =>    mapped %row<4> as [t5 t6], %col<256> as [r r r t0 t1 t2 t3 t4]: store ...

Lanes that meet in a value get different bits of the thread's number. So a broadcast costs nothing, and only a
reduction moves data between threads.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby, product

from moec.ir.expr import TRUE, Expr, Var, is_call, terms, walk
from moec.ir.kernel import Program, Store
from moec.ir.schedule import TvmTiling
from moec.ir.tile import (
    Body,
    Flat,
    Fold,
    For,
    If,
    InRange,
    Lane,
    LaneReduce,
    Part,
    Statement,
    Sync,
    TileKernel,
    exprs,
    lanes,
    operands,
    statements,
)
from moec.ir.warps import WARP_BITS, Bits, Fill, Mapped, Multiply, Role, Side, Tile, bit_count, extent
from moec.passes.tile.alignment import ANY, alignment

COPY_BYTES = 16  # the most that a thread moves at once
_WORTH_A_BARRIER = 8  # elements in a thread, above which a reduction is shared among warps
_CROWDED = 64  # elements in a thread, above which a value that leaves threads idle takes bits from other lanes


class Alignments:
    """The powers of two that are known to divide a body's indices."""

    def __init__(self, body: Body) -> None:
        self.known: dict[Var, int] = {}
        loops = [(node.var, node.args[1], node.step) for node in walk(*exprs(body)) if isinstance(node, Fold)]
        loops += [
            (item.var, item.start, self.multiple(item.step)) for item in statements(body) if isinstance(item, For)
        ]
        found: dict[Var, int] = {}
        for var, start, step in loops:
            found[var] = min(found.get(var, ANY), self.multiple(start), step & -step)
        self.known = found

    def multiple(self, value: Expr) -> int:
        return alignment(value, self.known)

    def run(self, index: Expr, lane: Lane) -> int:
        """If the index is the lane plus something, a power of two that divides that something. Otherwise 0."""
        moving = [arg for arg in index.args if lane in arg.free]
        if len(moving) == 1 and (is_call(index, "add") or is_call(index, "cast")):
            return min([self.run(moving[0], lane), *(self.multiple(arg) for arg in index.args if arg not in moving)])
        return ANY if index is lane else 0

    def width(self, access: Flat, lane: Lane) -> int:
        """How many neighbours along the lane one instruction may move. 0 if they are not neighbours in memory."""
        guard, pointer, step = access.args
        most = COPY_BYTES // access.dtype.size if access.buffer.aligned else 1
        for mask in (mask for mask in terms(guard, "and") if lane in mask.free):
            ends = isinstance(mask, InRange) and lane not in mask.args[1].free
            most = min(most, self.run(mask.args[0], lane) or 1, self.multiple(mask.args[1])) if ends else 1
        return min(most, lane.size, self.run(pointer.args[0] + step, lane))


def map_regions(body: Body, change: Callable[[Body], Body]) -> Body:
    """Change each part of the body that shares no block of values with the rest."""

    def opens(item: Statement) -> bool:
        if not isinstance(item, For | If) or any(isinstance(one, Fill) for one in item.body):
            return False  # a row's address is worked out once, outside the loop that copies from it
        return not any(isinstance(node, Lane) for node in walk(*operands(item)))

    result: list[Statement] = []
    for are_barriers, group in groupby(body, lambda item: isinstance(item, Sync)):
        items = tuple(group)
        if are_barriers:
            result += items
        elif all(isinstance(item, For | If) for item in items):
            for item in items:
                assert isinstance(item, For | If)
                result += (replace(item, body=map_regions(item.body, change)),) if opens(item) else change((item,))
        else:
            result += change(items)
    return tuple(result)


def map_threads(program: Program[TileKernel]) -> Program[TileKernel]:
    def change(kernel: TileKernel) -> TileKernel:
        alignments = Alignments(kernel.body)

        def mapped(body: Body, threads: int) -> Body:
            return map_regions(body, lambda part: (Mapped(TRUE, part, _Mapper(part, threads, alignments).run()),))

        roles = [item for item in kernel.body if isinstance(item, Role)]
        body = tuple(replace(role, body=mapped(role.body, role.threads // role.teams)) for role in roles)
        return replace(kernel, body=body or mapped(kernel.body, kernel.options(TvmTiling).warps << WARP_BITS))

    return replace(program, kernels=tuple(map(change, program.kernels)))


_Layout = dict[Lane, list[int | None]]


def _held(shape: Side, layout: _Layout) -> int:
    return extent(shape) >> sum(bit is not None for lane in shape for bit in layout[lane])


class _Mapper:
    def __init__(self, body: Body, threads: int, alignments: Alignments) -> None:
        self.threads, self.alignments = threads, alignments
        items = list(statements(body))
        copies = [copy for item in items if isinstance(item, Fill) for copy in item.copies if copy[1] != "tma"]
        places = [item.place for item in items if isinstance(item, Store)]
        self.nodes = list(walk(*exprs(body), *places, *(source for _, _, source in copies)))
        self.reduced = {node.var for node in self.nodes if isinstance(node, LaneReduce)}
        self.copied = {
            tile.inner[-1]: COPY_BYTES // tile.item
            for tile, how, _ in copies
            if isinstance(tile, Tile) and how == "cp.async"
        }
        self.shapes = [shape for shape in dict.fromkeys(map(lanes, self.nodes)) if shape]
        self.layout: _Layout = {node.var: [None] for node in self.nodes if isinstance(node, Part)}
        for fragment in (one for item in items if isinstance(item, Multiply) for one in item.fragments):
            self.layout |= {lane: list(bits) for lane, bits in fragment.layout(threads).items()}

    def run(self) -> tuple[tuple[Lane, Bits], ...]:
        fixed = {*self.layout, *self.copied}
        for shape in sorted(self.shapes, key=lambda shape: -extent(shape)):
            if waiting := [lane for lane in shape if lane not in self.layout]:
                self.spread(shape, waiting)
        while (better := min([self.layout, *self.moves(fixed)], key=self.crowding)) is not self.layout:
            self.layout = better
        return tuple((lane, tuple(bits)) for lane, bits in self.layout.items())

    def spread(self, shape: Side, waiting: list[Lane]) -> None:
        accesses = [node for node in self.nodes if isinstance(node, Flat) and lanes(node) == shape]
        widths = {lane: max((self.alignments.width(one, lane) for one in accesses), default=0) for lane in waiting}
        # Neighbouring threads take neighbouring vectors, where the whole shape is read or written.
        order = sorted(reversed(waiting), key=lambda lane: (-widths[lane], lane in self.reduced))
        share = max(1, extent(shape) // self.threads)
        kept = {lane: self.copied.get(lane, min(max(1, widths[lane]), share)) for lane in order}
        self.layout |= {lane: [None] * bit_count(kept[lane]) for lane in order}
        for bit in range(bit_count(self.threads)):
            takers = order
            if bit >= WARP_BITS:
                held = _held(shape, self.layout)
                takers = [lane for lane in order if lane not in self.reduced] + order * (held > _WORTH_A_BARRIER)
            if (taker := next((lane for lane in takers if self.may_take(lane, bit)), None)) is not None:
                self.layout[taker].append(bit)
        for lane in order:
            self.layout[lane] += [None] * (bit_count(lane.size) - len(self.layout[lane]))

    def met(self, lane: Lane) -> set[Lane]:
        return {other for shape in self.shapes if lane in shape for other in shape}

    def may_take(self, lane: Lane, bit: int) -> bool:
        taken = any(bit in self.layout.get(other, ()) for other in self.met(lane))
        return len(self.layout[lane]) < bit_count(lane.size) and not taken

    def crowding(self, layout: _Layout) -> list[int]:
        return sorted((_held(shape, layout) for shape in self.shapes), reverse=True)

    def moves(self, fixed: set[Lane]) -> Iterator[_Layout]:
        """Where three lanes meet in pairs, the first to be spread may leave the other two too few bits."""
        for shape in (shape for shape in self.shapes if _held(shape, self.layout) > _CROWDED):
            idle = [bit for bit in range(bit_count(self.threads)) if all(bit not in self.layout[one] for one in shape)]
            for lane, bit in product(shape, idle):
                losers = {other for other in self.met(lane) if bit in self.layout[other]}
                if None in self.layout[lane] and not fixed & {lane, *losers}:
                    moved = {other: [None if one == bit else one for one in self.layout[other]] for other in losers}
                    moved[lane] = self.layout[lane][::-1]
                    moved[lane][moved[lane].index(None)] = bit  # its highest in registers, which spares its vectors
                    moved[lane].reverse()
                    yield self.layout | moved
