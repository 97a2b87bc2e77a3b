"""Level 3: one block's program.

Values are still scalar expressions. One that depends on lanes stands for a block, with an element for each
combination of them, so shapes and broadcasting never have to be spelt out: a value's shape is its set of lanes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from moec.ir.dtype import BOOL, F32, I32, I64, DType
from moec.ir.expr import Expr, Var, walk
from moec.ir.kernel import Access, Buffer, Program, Store
from moec.ir.schedule import Tiling

BLOCK, BLOCKS = Var("block", I32), Var("blocks", I32)
RANK_STEP = 10_000  # between the lanes of two roles, which leaves room for every axis's `order`


@dataclass(frozen=True, eq=False)
class Lane(Var):
    """Every value in [0, size) at once."""

    size: int
    rank: int  # lanes of lower rank vary more slowly in a block. Those of one rank come from one axis, or from no graph


def lanes(*exprs: Expr) -> tuple[Lane, ...]:
    """The shape that the values have together, slowest lane first."""
    found = {var for expr in exprs for var in expr.free if isinstance(var, Lane)}
    return tuple(sorted(found, key=lambda lane: (lane.rank, lane.name, lane.size)))


@dataclass(frozen=True, eq=False)
class InRange(Expr):
    """`args[0] < args[1]`, for an axis that ends inside a block. No result is kept from where it is false."""

    args: tuple[Expr, ...]
    dtype = BOOL


class _Binder(Expr):
    var: Var

    @property
    def dtype(self) -> DType:
        return self.args[0].dtype

    @property
    def binds(self) -> Var:
        return self.var


@dataclass(frozen=True, eq=False)
class LaneReduce(_Binder):
    """`op` over one lane of `args[0]`."""

    op: str
    var: Lane
    args: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Dot(_Binder):
    """The fp32 sum over a lane of `args[0] * args[1]`. The operands have one dtype, and share no other lane."""

    var: Lane
    args: tuple[Expr, ...]
    scoped = 2

    @property
    def dtype(self) -> DType:
        return F32


@dataclass(frozen=True, eq=False)
class Fold(_Binder):
    """`op` over a body, elementwise, for `var` in range(start, stop, step). `args` is (body, start, stop)."""

    op: str
    var: Var
    step: int
    stages: int
    unroll: int
    args: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Part(_Binder):
    """The first (0) or second (1) half of `args[0]` along a lane. `into` runs over it, unless it is one element."""

    var: Lane
    index: int
    into: Lane | None
    args: tuple[Expr, ...]

    @cached_property
    def free(self) -> frozenset[Var]:
        return self.args[0].free - {self.var} | (set() if self.into is None else {self.into})


@dataclass(frozen=True, eq=False)
class Repeat(_Binder):
    """`args[0]`, with each element along its lane repeated to fill the longer lane `into`."""

    var: Lane
    into: Lane
    args: tuple[Expr, ...]

    @cached_property
    def free(self) -> frozenset[Var]:
        return self.args[0].free - {self.var} | {self.into}


@dataclass(frozen=True, eq=False)
class Split(_Binder):
    """`args[0]`, with its lane seen as several, the slowest first."""

    var: Lane
    into: tuple[Lane, ...]
    args: tuple[Expr, ...]

    @cached_property
    def free(self) -> frozenset[Var]:
        return self.args[0].free - {self.var} | set(self.into)


@dataclass(frozen=True, eq=False)
class Join(Expr):
    """`args` taken in turn along the lane `into`, for each element of their own lane `var`, if they have one."""

    var: Lane | None
    into: Lane
    args: tuple[Expr, ...]

    @property
    def dtype(self) -> DType:
        return self.args[0].dtype

    @cached_property
    def free(self) -> frozenset[Var]:
        return frozenset().union(*(arg.free for arg in self.args)) - {self.var} | {self.into}


@dataclass(frozen=True, eq=False)
class Pointer(Expr):
    """The address `args[0]` elements into a buffer."""

    buffer: Buffer
    args: tuple[Expr, ...]
    dtype = I64


@dataclass(frozen=True, eq=False)
class Flat(Access):
    """A load whose `args` are its guard, a `Pointer`, and the elements that enclosing folds have stepped past it."""


@dataclass(frozen=True)
class Window:
    """A strided view of a buffer for the copy engine, outermost dimension first. Reads past its shape give 0."""

    start: int
    shape: tuple[Expr, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Box(Access):
    """One box of a window, whose corner is `args`. `spans` gives the lanes along each dimension, slowest first."""

    window: Window
    spans: tuple[tuple[Lane, ...], ...]

    @cached_property
    def free(self) -> frozenset[Var]:
        return frozenset().union(*(arg.free for arg in self.args), *self.spans)


@dataclass(frozen=True)
class For:
    var: Var
    start: Expr
    stop: Expr
    step: Expr
    body: Body
    persistent: bool = False  # the loop over a block's tiles


@dataclass(frozen=True)
class If:
    condition: Expr
    body: Body

    def header(self, condition: str) -> str:
        return f"if {condition}"


@dataclass(frozen=True)
class Sync:
    """`kind` is "barrier" among a block's threads, or "wait" for the previous launch and let the next one start."""

    kind: str


@dataclass(frozen=True)
class Let:
    """Compute a value here. Later statements still hold the whole expression, and refer to it by this name."""

    name: str
    value: Expr


@dataclass(frozen=True)
class Accumulate:
    """Compute folds over the same range in one loop. `body` names what their steps need."""

    results: tuple[Let, ...]
    body: Body

    @property
    def folds(self) -> list[Fold]:
        return [result.value for result in self.results if isinstance(result.value, Fold)]


class Instruction:
    """A statement that a target's own passes add, once no expression is rewritten any more."""

    @property
    def operands(self) -> tuple[Expr, ...]:
        raise NotImplementedError

    @property
    def sources(self) -> tuple[Expr, ...]:
        """What it moves without computing it."""
        return ()

    def lines(self, value: Callable[[Expr], str], place: Callable[[Expr], str]) -> list[str]:
        raise NotImplementedError


type Statement = For | If | Sync | Store | Let | Accumulate | Instruction
type Body = tuple[Statement, ...]


@dataclass(frozen=True)
class TileKernel:
    name: str
    grid: Expr  # of the token count alone
    body: Body
    tiling: Tiling
    dependent: bool = False

    def options[T: Tiling](self, kind: type[T]) -> T:
        """Its tiling, as the back end that builds it knows it."""
        assert isinstance(self.tiling, kind)
        return self.tiling

    def accesses(self) -> list[Access]:
        places: list[Expr] = [item.place for item in statements(self.body) if isinstance(item, Store)]
        places += [one for item in statements(self.body) if isinstance(item, Instruction) for one in item.sources]
        return [node for node in walk(*exprs(self.body), *places) if isinstance(node, Access)]

    def writes(self) -> set[Buffer]:
        return {item.place.buffer for item in statements(self.body) if isinstance(item, Store)}


def statements(body: Body) -> Iterator[Statement]:
    for item in body:
        yield item
        if isinstance(item, For | If | Accumulate):
            yield from statements(item.body)


def operands(item: Statement) -> tuple[Expr, ...]:
    """The expressions that a statement itself evaluates."""
    match item:
        case For():
            return item.start, item.stop, item.step
        case If():
            return (item.condition,)
        case Store():
            return *item.place.args, item.value
        case Let():
            return (item.value,)
        case Accumulate():
            return tuple(item.folds)
        case Instruction():
            return item.operands
    return ()


def exprs(body: Body) -> Iterator[Expr]:
    for item in statements(body):
        yield from operands(item)


def map_stores(body: Body, function: Callable[[Store], Body]) -> Body:
    """Replace each store, in a body whose values are not named yet."""
    result: list[Statement] = []
    for item in body:
        if isinstance(item, For | If):
            result.append(replace(item, body=map_stores(item.body, function)))
        else:
            result += function(item) if isinstance(item, Store) else (item,)
    return tuple(result)


def map_exprs(body: Body, function: Callable[[Expr], Expr]) -> Body:
    """Replace each expression and each store's place, in a body whose values are not named yet."""
    result: list[Statement] = []
    for item in body:
        if isinstance(item, For):
            item = replace(item, start=function(item.start), stop=function(item.stop))
        elif isinstance(item, If):
            item = replace(item, condition=function(item.condition))
        elif isinstance(item, Let):
            item = replace(item, value=function(item.value))
        elif isinstance(item, Store):
            place = function(item.place)
            assert isinstance(place, Access)
            item = Store(place, function(item.value))
        result.append(replace(item, body=map_exprs(item.body, function)) if isinstance(item, For | If) else item)
    return tuple(result)


def map_kernels(program: Program[TileKernel], change: Callable[[TileKernel], Body]) -> Program[TileKernel]:
    """Replace each kernel's body."""
    return replace(program, kernels=tuple(replace(kernel, body=change(kernel)) for kernel in program.kernels))


def map_program(program: Program[TileKernel], function: Callable[[Expr], Expr]) -> Program[TileKernel]:
    """`map_exprs` over every kernel."""
    return map_kernels(program, lambda kernel: map_exprs(kernel.body, function))
