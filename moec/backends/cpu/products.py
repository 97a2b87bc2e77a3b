"""Find the sums of products that run straight from memory, so that each gets a micro-kernel for its whole depth.

fold %start: dot(@x[%row<16>, %start + %k], @w[%col<64>, %start + %k])    =>    product(@x[%row, 0], @w[%col, 0])
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from moec.ir.dtype import F32, I32
from moec.ir.expr import ZERO, Const, Expr, Var, all_of, is_call, substitute, terms
from moec.ir.kernel import Load, Packed, Program, Store
from moec.ir.tile import Dot, Fold, InRange, Lane, LaneReduce, TileKernel, lanes, map_exprs, map_stores

DEPTH = Var("depth", I32)


@dataclass(frozen=True, eq=False)
class Product(Expr):
    """The fp32 sum of `depth` products. `args` loads the first pair of factors, and `strides` lead to the next.

    `rows` is a lane of the left factor alone, and `cols` one along which the right factor is evenly spaced. Where
    the depth is only known at run time, it is a third operand, and `gathered` loads uneven factors at `DEPTH`.
    """

    depth: int | None
    chunk: int  # how much of the depth the schedule takes at once
    strides: tuple[int, int]
    rows: Lane | None
    cols: Lane | None
    args: tuple[Expr, ...]
    gathered: tuple[Load | None, Load | None]
    dtype = F32


def find_products(program: Program[TileKernel]) -> Program[TileKernel]:
    # From the top down, or the body of a fold would be taken for a product by itself.
    @functools.cache
    def visit(node: Expr, fastest: frozenset[Var] = frozenset()) -> Expr:
        product = _product(node, fastest) if isinstance(node, LaneReduce | Fold | Dot) else None
        whole = node if product is None else product
        return whole.with_args(tuple(visit(arg, fastest) for arg in whole.args))

    def in_store(store: Store) -> tuple[Store]:
        return (Store(store.place, visit(store.value, frozenset(lanes(store.place.args[-1])))),)

    kernels = tuple(
        replace(kernel, body=map_exprs(map_stores(kernel.body, in_store), visit)) for kernel in program.kernels
    )
    return replace(program, kernels=kernels)


def stride_along(load: Load, index: Expr) -> int | None:
    """The elements between loads as `index` counts up, or None if they are not evenly spaced or not all made."""
    masks = [term for term in terms(load.guard, "and") if term.free & index.free]
    if not all(isinstance(mask, InRange) and _follows(mask.args[0], index) for mask in masks):
        return None
    moving = [(at, stride) for at, stride in zip(load.index, load.buffer.strides, strict=True) if at.free & index.free]
    return sum(stride for _, stride in moving) if all(_follows(at, index) for at, _ in moving) else None


def _follows(position: Expr, index: Expr) -> bool:
    """Whether `position` is `index` plus something that does not depend on it."""
    return [term for term in terms(position) if term.free & index.free] == terms(index)


def _product(node: Expr, fastest: frozenset[Var]) -> Product | None:
    """`fastest` has the lane that the result is contiguous along in memory, if it is stored."""
    binders: list[LaneReduce | Fold | Dot] = []
    for kind in (LaneReduce, Fold):
        if isinstance(node, kind) and node.op == "add":
            binders.append(node)
            node = node.args[0]
    if isinstance(node, Dot):
        binders.append(node)
    elif not (binders and is_call(node, "mul") and node.dtype == F32):
        return None
    fold = next((binder for binder in binders if isinstance(binder, Fold)), None)
    across = [binder.var for binder in binders if isinstance(binder.var, Lane)]
    factors = [arg.args[0] if is_call(arg, "cast") and arg.dtype == F32 else arg for arg in node.args]
    loads = [factor for factor in factors if isinstance(factor, Load) and factor.dtype.floating]
    chunk = across[0].size if across else 1
    if len(loads) != 2 or len(across) > 1 or (fold is not None and fold.step != chunk):
        return None

    counters: list[Var] = [*([] if fold is None else [fold.var]), *across]
    index = sum(counters, ZERO)
    ends = {term.args[1] for term in terms(loads[0].guard, "and") if term.free & index.free}
    stop = fold.args[2] if fold is not None else next(iter(ends), ZERO + chunk)
    if _own_rank(loads[0], loads[1]) > _own_rank(loads[1], loads[0]) >= 0:
        loads.reverse()
    start = {} if fold is None else {fold.var: fold.args[1]}
    ragged = not isinstance(stop, Const) or any(first is not ZERO for first in start.values())
    if ragged and fastest & loads[0].free - loads[1].free:
        loads.reverse()  # either side may be gathered, so spare the store a transposition
    left_stride, right_stride = (stride_along(load, index) for load in loads)
    if isinstance(loads[0].buffer, Packed) or not (across if ragged else None not in (left_stride, right_stride)):
        return None

    left, right = (_at(load, dict.fromkeys(counters, ZERO) | start) for load in loads)
    rows = [lane for lane in lanes(left) if lane not in right.free]
    cols = [lane for lane in lanes(right) if lane not in left.free and stride_along(right, lane) is not None]
    sides = (rows[-1] if rows else None, cols[-1] if cols else None)
    strides = left_stride or 0, right_stride or 0
    if isinstance(stop, Const) and not ragged:
        return Product(int(stop.value), chunk, strides, *sides, (left, right), (None, None))
    positions = {term.args[0] for load in loads for term in terms(load.guard, "and") if term.free & index.free}
    if len(positions) != 1:
        return None
    length = stop - substitute(positions.pop(), dict.fromkeys(counters, ZERO) | start)
    first, second = (_at(load, {across[0]: DEPTH} | start) for load in loads)
    return Product(
        None, chunk, strides, *sides, (left, right, length), (first, second if right_stride is None else None)
    )


def _own_rank(load: Load, other: Load) -> int:
    """The fastest lane that the other factor lacks. Columns outrank rows, which undoes a schedule's `swap`."""
    return max((lane.rank for lane in lanes(load) if lane not in other.free), default=-1)


def _at(load: Load, point: dict[Var, Expr]) -> Load:
    """The load at one point of the depth, which its caller keeps within range."""
    guard = all_of(term for term in terms(load.guard, "and") if term.free.isdisjoint(point))
    return load.buffer.load(*(substitute(at, point) for at in load.index), guard=guard)
