"""Level 2: kernels in index notation.

A nest stores scalar expressions at every point of its axes, in any order. Bounds are expressions and may read
memory, which is how a ragged axis is written. A gather is a load inside an index.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum

from moec.ir.dtype import I32, DType
from moec.ir.expr import ONE, TRUE, ZERO, Const, Expr, Operand, Var, const, evaluate, minimum, substitute, walk
from moec.ir.problem import Problem

TOKENS = Var("tokens", I32)


class Role(StrEnum):
    """Which of a schedule's block sizes an axis takes."""

    rows = "rows"
    cols = "cols"
    depth = "depth"
    whole = "whole"  # one block spans the axis
    unit = "unit"  # one value at a time


@dataclass(frozen=True, eq=False)
class Axis(Var):
    role: Role
    limit: int  # it never takes more values than this
    order: int  # among axes of one role, a lower one varies more slowly. A graph's dimensions count from 1


def axis(name: str, role: Role, limit: int, order: int = 0) -> Axis:
    return Axis(name, I32, role, limit, order)


def token_axis(max_tokens: int, role: Role = Role.rows) -> Axis:
    return axis("token", role, max_tokens)


def token_count(max_tokens: int) -> Expr:
    return ONE if max_tokens == 1 else TOKENS


@dataclass(frozen=True)
class Buffer:
    """Memory. Only the first dimension may depend on the token count."""

    name: str
    dtype: DType
    shape: tuple[Expr, ...]
    strides: tuple[int, ...]
    kind: str = "scratch"  # or "input", or "output"
    aligned: bool = True  # to 16 bytes
    stacked: int | None = None  # the dimension, of size 2, along which it holds two of a graph's values

    def extent(self, tokens: int) -> int:
        """Elements from the first to the last."""
        sizes = [evaluate(size, {TOKENS: tokens}) for size in self.shape]
        return 1 + sum((size - 1) * stride for size, stride in zip(sizes, self.strides, strict=True))

    @property
    def stored(self) -> tuple[Buffer, ...]:
        """The memory that a load of it reads."""
        return (self,)

    def load(self, *index: Operand, guard: Expr = TRUE) -> Load:
        return Load(self, (guard, *map(const, index)))

    def store(self, index: tuple[Operand, ...], value: Expr, guard: Expr = TRUE) -> Store:
        return Store(self.load(*index, guard=guard), value)


def dense(name: str, dtype: DType, *shape: Operand, kind: str = "scratch") -> Buffer:
    sizes, strides = tuple(map(const, shape)), [1]
    for size in reversed(sizes[1:]):
        strides.insert(0, strides[0] * evaluate(size, {}))
    return Buffer(name, dtype, sizes, tuple(strides), kind)


@dataclass(frozen=True, eq=False)
class Access(Expr):
    """A read of memory; as the place of a `Store`, a write."""

    buffer: Buffer
    args: tuple[Expr, ...]

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype


@dataclass(frozen=True, eq=False)
class Load(Access):
    """`args` is a guard and then the index. Where the guard is false, memory is not touched and a read gives 0."""

    @property
    def guard(self) -> Expr:
        return self.args[0]

    @property
    def index(self) -> tuple[Expr, ...]:
        return self.args[1:]


@dataclass(frozen=True, eq=False)
class Reduce(Expr):
    """`op` ("add", "max" or "min") over a body, for `var` in [start, stop). `args` is (body, start, stop)."""

    op: str
    var: Axis
    args: tuple[Expr, ...]

    @property
    def dtype(self) -> DType:
        return self.args[0].dtype

    @property
    def binds(self) -> Var:
        return self.var


def reduce(op: str, var: Axis, body: Expr, start: Operand = ZERO, stop: Operand | None = None) -> Expr:
    if stop is None and var.limit == 1:
        return substitute(body, {var: ZERO})
    return Reduce(op, var, (body, const(start), const(var.limit if stop is None else stop)))


def identity(op: str, dtype: DType) -> Const:
    """What a reduction over nothing gives."""
    if dtype.floating:
        return Const({"add": 0.0, "max": -float("inf"), "min": float("inf")}[op], dtype)
    return Const({"add": 0, "max": -(2**31), "min": 2**31 - 1}[op], dtype)


@dataclass(frozen=True)
class Range:
    axis: Axis
    start: Expr
    stop: Expr
    most: Expr  # a bound on stop - start that the host can work out, to size a grid


def span(var: Axis, stop: Operand | None = None) -> Range:
    size = const(var.limit if stop is None else stop)
    return Range(var, ZERO, size, size)


def in_parts(whole: Axis, width: int, role: Role) -> tuple[Range, Range]:
    """An axis as its parts of `width` values, and the values in one part."""
    part, inner = (
        axis("part", Role.unit, -(-whole.limit // width)),
        whole.replace(role=role, limit=min(width, whole.limit)),
    )
    start = part * width if part.limit > 1 else ZERO
    stop = start + width if whole.limit % width == 0 else minimum(start + width, whole.limit)
    return span(part), Range(inner, start, stop, const(inner.limit))


@dataclass(frozen=True)
class Store:
    place: Access
    value: Expr

    def map(self, function: Callable[[Expr], Expr]) -> Store:
        place = self.place.with_args(tuple(map(function, self.place.args)))
        assert isinstance(place, Access)
        return Store(place, function(self.value))


@dataclass(frozen=True)
class Nest:
    """The points of a kernel's outermost nests are shared among its blocks. Inner nests run in turn, in one block."""

    ranges: tuple[Range, ...]
    body: tuple[Store | Nest, ...]
    problem: Problem | None = None  # whose tiling it takes. A nest with none is substituted into its readers

    def stores(self) -> Iterator[Store]:
        for item in self.body:
            yield from item.stores() if isinstance(item, Nest) else (item,)

    def exprs(self) -> Iterator[Expr]:
        for item in self.ranges:
            yield from (item.start, item.stop)
        for part in self.body:
            yield from part.exprs() if isinstance(part, Nest) else (*part.place.args, part.value)

    def reads(self) -> set[Buffer]:
        return {node.buffer for node in walk(*self.exprs()) if isinstance(node, Access)}

    def writes(self) -> set[Buffer]:
        return {store.place.buffer for store in self.stores()}

    def map(self, function: Callable[[Expr], Expr]) -> Nest:
        ranges = tuple(replace(item, start=function(item.start), stop=function(item.stop)) for item in self.ranges)
        return Nest(ranges, tuple(item.map(function) for item in self.body), self.problem)


@dataclass(frozen=True)
class Kernel:
    """One launch: independent nests, side by side."""

    name: str
    nests: tuple[Nest, ...]

    @property
    def problems(self) -> tuple[Problem, ...]:
        nests = [one for nest in self.nests for one in (nest, *nest.body) if isinstance(one, Nest)]
        return tuple(dict.fromkeys(nest.problem for nest in nests if nest.problem))

    def reads(self) -> set[Buffer]:
        return {buffer for nest in self.nests for buffer in nest.reads()}

    def writes(self) -> set[Buffer]:
        return {buffer for nest in self.nests for buffer in nest.writes()}


def one_each(nests: Iterable[Nest]) -> tuple[Kernel, ...]:
    """A kernel for each nest, named after what it stores."""
    return tuple(Kernel(next(nest.stores()).place.buffer.name, (nest,)) for nest in nests)


@dataclass(frozen=True)
class Program[K]:
    """Kernels that run in order, for any token count up to `max_tokens`."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    kernels: tuple[K, ...]
    max_tokens: int
    invariant: bool = False  # a row's result may not depend, even in rounding, on how many rows share its tile


@dataclass(frozen=True)
class View:
    """Where a graph's value lies: all of a buffer, or one half of a stacked one."""

    buffer: Buffer
    half: int = 0

    def load(self, *index: Expr, guard: Expr = TRUE) -> Load:
        if (at := self.buffer.stacked) is not None:
            index = (*index[:at], const(self.half), *index[at:])
        return self.buffer.load(*index, guard=guard)


@dataclass(frozen=True, kw_only=True)
class Packed(Buffer):
    """Packed weights that read as if they were dense fp32, for a back end that picks its own order of decoding."""

    format: str
    codes: View
    parts: tuple[View, ...]  # the scales, and whatever else the format has

    @property
    def stored(self) -> tuple[Buffer, ...]:
        return tuple(view.buffer for view in (self.codes, *self.parts))
