"""Kernels to tile programs: cut each axis into blocks and lanes, and derive the masks."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from moec.ir.dtype import F32, I32
from moec.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Const,
    Expr,
    Var,
    all_of,
    cast,
    cdiv,
    equal,
    is_call,
    minimum,
    terms,
    where,
)
from moec.ir.kernel import TOKENS, Axis, Buffer, Kernel, Load, Nest, Program, Range, Reduce, Role, Store, identity
from moec.ir.schedule import Schedule, Tiling, power_of_two
from moec.ir.target import Target
from moec.ir.tile import (
    BLOCK,
    BLOCKS,
    Across,
    Body,
    Dot,
    Fold,
    For,
    If,
    InRange,
    Lane,
    Statement,
    Sync,
    TileKernel,
    lanes,
)

MATRIX_SIDE = 16  # the least that a matrix unit takes
RANKS = {Role.rows: 0, Role.whole: 1, Role.cols: 3, Role.depth: 4}


def tile(program: Program[Kernel], schedule: Schedule, target: Target) -> Program[TileKernel]:
    kernels = tuple(_tile_kernel(kernel, schedule, target) for kernel in program.kernels)
    return Program(program.inputs, program.outputs, kernels, program.max_tokens)


def block_size(axis: Axis, tiling: Tiling) -> int:
    if axis.role in (Role.unit, Role.whole):
        return 1 if axis.role == Role.unit else power_of_two(axis.limit)
    wanted = getattr(tiling, axis.role)
    return min(wanted, max(power_of_two(axis.limit), MATRIX_SIDE if wanted >= MATRIX_SIDE else 1))


@dataclass(frozen=True)
class _Cut:
    """An axis within one block."""

    index: Expr
    mask: Expr
    first: Expr = TRUE  # whether this is the axis's first block
    after: frozenset[Var] = frozenset()  # the axes that its bounds depend on


def _tile_kernel(kernel: Kernel, schedule: Schedule, target: Target) -> TileKernel:
    tiling = schedule.tiling(kernel.nests[0].stage)
    persistent = tiling.resident > 0 and not any(isinstance(item, Nest) for nest in kernel.nests for item in nest.body)
    body: list[Statement] = []
    most: Expr = ZERO
    # Nests whose size is read from memory go last, so that the others know where their tiles begin.
    for nest in sorted(kernel.nests, key=lambda nest: any(isinstance(item.stop, Load) for item in nest.ranges)):
        scope = _Scope(schedule, tiling, {})
        counts, bounds = zip(*(scope.blocks(item) for item in nest.ranges), strict=True)
        count, bound = math.prod(counts, start=ONE), math.prod(bounds, start=ONE)
        number = Var("tile", I32) if persistent else BLOCK - most
        for item, block in zip(nest.ranges, _coordinates(number, nest, counts, tiling.group), strict=True):
            scope = scope.enter(item, block)
        inner = scope.body(nest)
        if persistent:
            assert isinstance(number, Var)
            start = BLOCK if most is ZERO else (BLOCK + BLOCKS - most % BLOCKS) % BLOCKS
            body.append(For(number, start, count, BLOCKS, inner, persistent=True))
        elif len(kernel.nests) == 1 and count is bound:
            body += inner
        else:
            body.append(If(all_of([number < count] if most is ZERO else [number >= 0, number < count]), inner))
        most += bound
    grid = minimum(most, target.processors * tiling.resident) if persistent else most
    return TileKernel(kernel.name, grid, tuple(body), tiling, schedule.dependent)


def _coordinates(number: Expr, nest: Nest, counts: tuple[Expr, ...], group: int) -> list[Expr]:
    """Split a tile's number among the axes, last axis fastest, in bands of `group` row tiles."""
    if group > 1 and len(counts) > 1 and nest.ranges[-1].axis.role == Role.cols and counts[-1] is not ONE:
        rows, band = math.prod(counts[:-1], start=ONE), counts[-1] * group
        if rows is not ONE:
            top = number // band * group
            height = minimum(rows - top, group)
            return [*_coordinates(top + number % band % height, nest, counts[:-1], 1), number % band // height]
    blocks: list[Expr] = []
    for position in reversed(range(len(counts))):
        outermost = all(count is ONE for count in counts[:position]) and counts[position] is not ONE
        blocks.insert(0, number if outermost else number % counts[position])
        number = number // counts[position]
    return blocks


class _Scope:
    """Translates expressions, given the block of each enclosing axis."""

    def __init__(self, schedule: Schedule, tiling: Tiling, cuts: Mapping[Var, _Cut]) -> None:
        self.schedule, self.tiling, self.cuts = schedule, tiling, cuts
        self.memo: dict[tuple[Expr, frozenset[tuple[Var, _Cut]]], Expr] = {}

    def with_cut(self, axis: Axis, cut: _Cut) -> _Scope:
        scope = _Scope(self.schedule, self.tiling, {**self.cuts, axis: cut})
        scope.memo = self.memo
        return scope

    def size(self, axis: Axis) -> int:
        return block_size(axis, self.tiling)

    def lane(self, axis: Axis, counted: bool) -> Lane:
        # A count varies slowest, so that each thread keeps its own tally. Other sums follow their operands' rows.
        return Lane(axis.name, I32, self.size(axis), -1 if counted else RANKS[axis.role])

    def blocks(self, item: Range) -> tuple[Expr, Expr]:
        """How many blocks a range has, and the host's bound on that."""
        size = self.size(item.axis)
        bound = ONE if item.axis.limit <= size else cdiv(item.most, size)
        return cdiv(item.stop, size) if isinstance(item.stop, Load) and not _dependent(item) else bound, bound

    def enter(self, item: Range, block: Expr) -> _Scope:
        start, stop = self.value(item.start), self.value(item.stop)
        cut = self.cut(item.axis, start + block * self.size(item.axis), start, stop, exact=not _dependent(item))
        return self.with_cut(item.axis, replace(cut, first=equal(block, 0), after=item.start.free | item.stop.free))

    def cut(self, axis: Axis, corner: Expr, start: Expr, stop: Expr, exact: bool, counted: bool = False) -> _Cut:
        """The block that begins at `corner`. With `exact`, it is known to begin before `stop`."""
        size = self.size(axis)
        index = corner if size == 1 else corner + self.lane(axis, counted)
        length = stop - start
        divides = isinstance(length, Const) and length.value % size == 0
        return _Cut(index, TRUE if divides or (exact and size == 1) else InRange((index, stop)))

    def body(self, nest: Nest) -> Body:
        result: list[Statement] = []
        written: set[Buffer] = set()
        for item in nest.body:
            if isinstance(item, Store):
                result.append(self.store(item))
                continue
            if item.reads() & written:
                result.append(Sync("barrier"))
            written |= item.writes()
            result += _Scope(self.schedule, self.schedule.tiling(item.stage), self.cuts).loops(item, item.ranges)
        return tuple(result)

    def loops(self, nest: Nest, ranges: tuple[Range, ...]) -> Body:
        if not ranges:
            return self.body(nest)
        item, size = ranges[0], self.size(ranges[0].axis)
        if item.axis.limit <= size:
            return self.enter(item, ZERO).loops(nest, ranges[1:])
        step = Var(f"{item.axis.name}_block", I32)
        count = cdiv(self.value(item.stop) - self.value(item.start), size)
        return (For(step, ZERO, count, ONE, self.enter(item, step).loops(nest, ranges[1:])),)

    def store(self, store: Store) -> Statement:
        place = self.value(store.place)
        assert isinstance(place, Load)
        result = Store(place, self.value(store.value))
        # Blocks that differ only along axes that the place ignores would all write it, so the first one does.
        used = set(store.place.free)
        for axis in reversed(list(self.cuts)):
            used |= self.cuts[axis].after if axis in used else set()
        first = all_of(cut.first for axis, cut in self.cuts.items() if axis not in used)
        return result if first is TRUE else If(first, (result,))

    def value(self, expr: Expr) -> Expr:
        if isinstance(expr, Axis):
            return self.cuts[expr].index
        if not expr.args:
            return expr
        key = (expr, frozenset((var, self.cuts[var]) for var in expr.free if isinstance(var, Axis)))
        if key not in self.memo:
            if isinstance(expr, Reduce):
                self.memo[key] = self.reduction(expr)
            else:
                args = [self.value(arg) for arg in expr.args]
                if isinstance(expr, Load):
                    masks = [cut.mask for var, cut in self.cuts.items() if var in expr.free]
                    args[0] = all_of([*masks, args[0]])
                self.memo[key] = expr.with_args(tuple(args))
        return self.memo[key]

    def reduction(self, node: Reduce) -> Expr:
        axis, size, tiling = node.var, self.size(node.var), self.tiling
        start, stop = self.value(node.args[1]), self.value(node.args[2])
        step = Var(f"{axis.name}_start", I32) if axis.limit > size else None
        counted = not node.dtype.floating and axis.role != Role.whole
        exact = step is not None or not any(isinstance(var, Axis) for var in node.args[2].free)
        cut = self.cut(axis, start if step is None else step, start, stop, exact, counted)
        body = self.with_cut(axis, cut).value(node.args[0])

        def loop(term: Expr) -> Expr:
            return (
                term if step is None else Fold(node.op, step, size, tiling.stages, tiling.unroll, (term, start, stop))
            )

        if size == 1:
            return loop(_masked(body, cut.mask, node.op))
        lane = self.lane(axis, counted)
        if node.op == "add" and (product := self.dot(body, lane, cut.mask)) is not None:
            return loop(product)
        mask = cut.mask if lane in body.free else InRange((cut.index, stop))
        return Across(node.op, lane, (loop(_masked(body, mask, node.op)),))

    def dot(self, body: Expr, lane: Lane, mask: Expr) -> Expr | None:
        """The sum of `body` over the lane as a matrix product, if it is one that fills a matrix unit."""
        if not is_call(body, "mul") or body.dtype != F32:
            return None
        shapes = [lanes(factor) for factor in body.args]
        if any(len(shape) != 2 or lane not in shape for shape in shapes) or shapes[0] == shapes[1]:
            return None
        if min(side.size for side in lanes(body)) < MATRIX_SIDE:
            return None
        narrow = {_narrow(factor).dtype for factor in body.args}
        dtype = narrow.pop() if len(narrow) == 1 else F32
        a, b = (cast(_masked(factor, mask, "add"), dtype if dtype.floating else F32) for factor in body.args)
        return Dot(lane, (b, a) if self.tiling.swap else (a, b))


def _dependent(item: Range) -> bool:
    return bool((item.start.free | item.stop.free) - {TOKENS})


def _narrow(value: Expr) -> Expr:
    return value.args[0] if is_call(value, "cast") else value


def _masked(value: Expr, mask: Expr, op: str) -> Expr:
    """The value where the mask holds, and elsewhere what leaves the reduction unchanged."""
    factors = [_narrow(factor) for factor in terms(value, "mul")]
    if op == "add" and all(isinstance(load, Load) and mask in terms(load.guard, "and") for load in factors):
        return value
    return where(mask, value, identity(op, value.dtype))
