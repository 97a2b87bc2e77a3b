"""Kernels to tile programs: cut each axis into blocks and lanes, and derive the masks.

forall %t in [0, %tokens) as rows, %c in [0, 96) as cols:        %t = %block / 2 * 16 + %t<16>
  store @z[%t, %c] = reduce add %k: @x[%t, %k] * @w[%c, %k]  =>  %c = %block % 2 * 64 + %c<64>
                                                                 store @z[%t, %c if both in range] =
                                                                   fold add %start step 32: dot(@x[...], @w[...])
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from moec.ir.dtype import I32
from moec.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Const,
    Expr,
    Var,
    all_of,
    cdiv,
    const,
    equal,
    is_call,
    minimum,
    rewrite,
    terms,
    where,
)
from moec.ir.kernel import TOKENS, Axis, Buffer, Kernel, Load, Nest, Program, Range, Reduce, Role, Store
from moec.ir.problem import Kind, Problem
from moec.ir.schedule import Schedule, Tiling, power_of_two
from moec.ir.target import Target
from moec.ir.tile import (
    BLOCK,
    BLOCKS,
    RANK_STEP,
    Body,
    Fold,
    For,
    If,
    InRange,
    Lane,
    LaneReduce,
    Statement,
    Sync,
    TileKernel,
    lanes,
)
from moec.ir.warps import MATRIX_ROWS
from moec.passes.tile.batch_dots import Batch, Runs, in_runs
from moec.passes.tile.broadcast_scales import separated, shifts
from moec.passes.tile.match_dots import MATRIX_SIDE, masked, matrix_product, quantized_run, regrouped

RANKS = {Role.rows: 0, Role.whole: 1, Role.cols: 3, Role.depth: 4}
_COLUMNS_FIRST = {**RANKS, Role.cols: -1}


def tile(
    program: Program[Kernel], schedule: Schedule, target: Target, keeps_slowest: bool = False
) -> Program[TileKernel]:
    """With `keeps_slowest`, the back end's threads each keep a load's slowest lane in registers.

    Where a block multiplies all of a token's slots, the columns then go slowest, so that a thread converts an
    activation once for several weights. Loads straight into registers are left alone: fewer would be in flight.
    """
    kernels = tuple(_tile_kernel(kernel, schedule, target, keeps_slowest) for kernel in program.kernels)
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

    def mask_for(self, *index: Expr) -> Expr:
        """The mask of a load at this index, which may take the axis in runs, or be the same for the whole block."""
        if not isinstance(self.mask, InRange) or not (own := [t for t in terms(self.index) if isinstance(t, Lane)]):
            return self.mask
        amounts = shifts(own[0], *index)
        if len(amounts) != 1 or 0 in amounts:
            return self.mask if amounts else TRUE
        corner, amount = sum((term for term in terms(self.index) if term is not own[0]), ZERO), amounts.pop()
        return InRange(((corner >> amount) + (own[0] >> amount), cdiv(self.mask.args[1], 1 << amount)))


def _problem(nest: Nest) -> Problem:
    assert nest.problem is not None
    return nest.problem


def _tiling(schedule: Schedule, nest: Nest) -> Tiling:
    return schedule.tiling(_problem(nest))


def _tile_kernel(kernel: Kernel, schedule: Schedule, target: Target, keeps_slowest: bool) -> TileKernel:
    tiling = _tiling(schedule, kernel.nests[0])
    persistent = tiling.resident > 0 and not any(isinstance(item, Nest) for nest in kernel.nests for item in nest.body)
    body: list[Statement] = []
    most: Expr = ZERO
    # Nests whose size is read from memory go last, so that the others know where their tiles begin.
    for nest in sorted(kernel.nests, key=lambda nest: any(isinstance(item.stop, Load) for item in nest.ranges)):
        by_slot = keeps_slowest and not schedule.sorts and _problem(nest).kind == Kind.grouped_gemm
        own = _tiling(schedule, nest)
        scope = _Scope(schedule, own, {}, _COLUMNS_FIRST if by_slot and own.stages > 1 else RANKS)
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
    columns = nest.ranges[-1].axis.role == Role.cols
    if group > 1 and len(counts) > 2 and nest.ranges[-1].axis.role == Role.whole and counts[-1] is ONE:
        # Groups of columns are tiles like any others.
        parts = replace(nest.ranges[-2], axis=nest.ranges[-2].axis.replace(role=Role.cols))
        return [*_coordinates(number, replace(nest, ranges=(*nest.ranges[:-2], parts)), counts[:-1], group), ZERO]
    if group > 1 and len(counts) > 1 and columns and counts[-1] is not ONE:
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

    def __init__(self, schedule: Schedule, tiling: Tiling, cuts: Mapping[Var, _Cut], ranks: Mapping[Role, int]) -> None:
        self.schedule, self.tiling, self.cuts, self.ranks = schedule, tiling, cuts, ranks
        self.steps: dict[Var, int] = {}  # what the enclosing folds' variables are multiples of
        self.memo: dict[tuple[Expr, frozenset[tuple[Var, _Cut]]], Expr] = {}

    def with_cut(self, axis: Axis, cut: _Cut, step: Var | None = None) -> _Scope:
        scope = _Scope(self.schedule, self.tiling, {**self.cuts, axis: cut}, self.ranks)
        scope.memo, scope.steps = self.memo, self.steps | ({} if step is None else {step: self.size(axis)})
        return scope

    def size(self, axis: Axis) -> int:
        return block_size(axis, self.tiling)

    def lane(self, axis: Axis, counted: bool) -> Lane:
        # A count varies slowest, so that each thread keeps its own tally. Other sums follow their operands' rows.
        return Lane(axis.name, I32, self.size(axis), -1 if counted else self.ranks[axis.role] * RANK_STEP + axis.order)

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
            result += _Scope(self.schedule, _tiling(self.schedule, item), self.cuts, self.ranks).loops(
                item, item.ranges
            )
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
                    masks = [cut.mask_for(*args) for var, cut in self.cuts.items() if var in expr.free]
                    args[0] = all_of([*masks, args[0]])
                self.memo[key] = separated(expr.with_args(tuple(args)), self.steps)
        return self.memo[key]

    def reduction(self, node: Reduce) -> Expr:
        run = quantized_run(node) if min(self.tiling.rows, self.tiling.cols) >= MATRIX_SIDE else None
        if run and run != self.tiling.depth:  # an FP8 product takes one block of scales a step
            return _Scope(self.schedule, replace(self.tiling, depth=run), self.cuts, self.ranks).reduction(node)
        batches = self.tiling.swap and self.tiling.rows < MATRIX_SIDE
        if batches and (runs := in_runs(node)) and (batched := self.batched(runs)) is not None:
            return batched
        axis, size, tiling = node.var, self.size(node.var), self.tiling
        start, stop = self.value(node.args[1]), self.value(node.args[2])
        step = Var(f"{axis.name}_start", I32) if axis.limit > size else None
        counted = not node.dtype.floating and axis.role != Role.whole
        exact = step is not None or not any(isinstance(var, Axis) for var in node.args[2].free)
        cut = self.cut(axis, start if step is None else step, start, stop, exact, counted)
        body = self.with_cut(axis, cut, step if start is ZERO else None).value(node.args[0])

        def loop(term: Expr) -> Expr:
            return (
                term if step is None else Fold(node.op, step, size, tiling.stages, tiling.unroll, (term, start, stop))
            )

        if size == 1:
            return loop(masked(body, cut.mask, node.op))
        lane = self.lane(axis, counted)
        if node.op == "add" and (product := matrix_product(body, lane, step, cut.mask, tiling.swap)) is not None:
            return loop(product[0]) * product[1]
        if node.op == "add" and (product := regrouped(body, lane, step, cut.mask)) is not None:
            return LaneReduce("add", lane, (loop(product[0]),)) * product[1]
        mask = cut.mask if lane in body.free else InRange((cut.index, stop))
        return LaneReduce(node.op, lane, (loop(masked(body, mask, node.op)),))

    def batched(self, runs: Runs) -> Expr | None:
        """A product of a few rows on the matrix units. A step takes more runs where that fills their tall side."""
        axis, tiling, within = runs.run, self.tiling, self.lane(runs.within, False)
        others = lanes(*(cut.index for var, cut in self.cuts.items() if var in runs.term.args[1].free))
        filling = MATRIX_ROWS // math.prod(lane.size for lane in others)
        count = min(max(1, tiling.depth // within.size, filling), MATRIX_SIDE)
        step = Var(f"{axis.name}_start", I32) if axis.limit > count else None
        lane = Lane(axis.name, I32, count, within.rank - 1)
        index = (ZERO if step is None else step) + (lane if count > 1 else 0)
        cut = _Cut(index, TRUE if axis.limit % count == 0 else InRange((index, const(axis.limit))))
        term = self.with_cut(axis, cut).with_cut(runs.within, _Cut(within, TRUE)).value(runs.term)

        def distributed(node: Expr) -> Expr | None:
            """So that a pointer is fixed, and only a scalar moves."""
            scaled = is_call(node, "mul") and node.args[0] is index
            return sum((part * node.args[1] for part in terms(index)), ZERO) if scaled else None

        batch = Batch.of(term, within)
        if not batch.of_weights:
            return None
        if (product := matrix_product(batch.flattened(rewrite(term, distributed)), within, step, TRUE, True)) is None:
            return None
        total = product[0]
        if masked(term.args[0], cut.mask, "add") is not term.args[0]:  # past the last run, it need not be finite
            total = where(batch.on_wide(cut.mask), total, 0.0)
        if step is not None:
            total = Fold("add", step, count, tiling.stages, tiling.unroll, (total, ZERO, const(axis.limit)))
        total = batch.diagonal(total * product[1])
        return LaneReduce("add", lane, (total,)) if count > 1 else total


def _dependent(item: Range) -> bool:
    return bool((item.start.free | item.stop.free) - {TOKENS})
