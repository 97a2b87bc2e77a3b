"""What a trace notes: dimensions that may turn out to be the same, and the ops-to-be over them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from moec.ir.dtype import BOOL, F32, I32, DType
from moec.ir.expr import Const, Expr, Var, call, cast, const, is_call, walk

_MOST_DEPTH = 40  # of one map's body


class Refusal(Exception):
    """The graph has no way to say what the traced code does. The tracer adds the place."""


class Dimension:
    """One of a set of dimensions that are known to be the same (union-find). A `fixed` one is only ever itself."""

    def __init__(self, size: int, name: str, fixed: bool = False) -> None:
        self.size, self.name, self.fixed = size, name, fixed
        self._parent: Dimension | None = None
        self._apart: list[Dimension] = []  # those that share a value with it, and so must stay different

    @property
    def root(self) -> Dimension:
        found = self
        while found._parent:
            found = found._parent
        return found

    def unify(self, other: Dimension) -> bool:
        """Make the two the same, if they can be."""
        mine, theirs = self.root, other.root
        if mine is theirs:
            return True
        if mine.fixed or theirs.fixed or mine.size != theirs.size or any(one.root is theirs for one in mine._apart):
            return False
        theirs._parent = mine
        mine._apart += theirs._apart
        return True


def keep_apart(dims: Iterable[Dimension]) -> None:
    for one, other in itertools.permutations(dims, 2):
        one.root._apart.append(other)


def roots(dims: Iterable[Dimension]) -> list[Dimension]:
    return list(dict.fromkeys(dim.root for dim in dims))


# A tensor's axis is the product of some dimensions, the slowest first. One of size 1 may have none.
Axis = tuple[Dimension, ...]


def size_of(axis: Axis) -> int:
    return math.prod(dim.size for dim in axis)


@dataclass(eq=False)
class Node:
    """An op of the graph. `kind` selects a case of `build`, which says what `detail` is."""

    kind: str
    operands: tuple[Node, ...]
    dims: tuple[Dimension, ...]
    var: Var  # stands for its element in expressions
    site: str  # the user's file and line
    detail: Any = None


@dataclass(eq=False)
class Memory:
    """What a tensor shares with its views. Each write in place raises the version."""

    given: bool = False  # by the caller
    version: int = 0


@dataclass(frozen=True, eq=False)
class Value:
    """What a tensor holds: an expression in nodes, so that a run of elementwise operators becomes one map.

    An axis may have a dimension that no node has, as after `expand`. A node may have one of size 1 that no axis has.
    """

    expr: Expr
    axes: tuple[Axis, ...]
    memory: Memory = field(default_factory=Memory)
    version: int = 0


class Notes:
    """One trace's nodes. A layer's leading dimensions are `leading`, and to nodes they are all one, `token`.

    With `merges`, a run of elementwise operators stays one expression however deep it grows.
    """

    def __init__(self, leading: Iterable[int], merges: bool = False) -> None:
        self.merges = merges
        self.leading = tuple(Dimension(size, "token", True) for size in leading)
        self.token = Dimension(size_of(self.leading), "token", True)
        self.nodes: dict[Var, Node] = {}  # operands first
        self.site = ""
        self._maps: dict[Expr, Node] = {}

    def add(
        self, kind: str, operands: Iterable[Node], dims: Iterable[Dimension], dtype: DType, detail: Any = None
    ) -> Node:
        var = Var(f"v{len(self.nodes)}", dtype)
        node = self.nodes[var] = Node(kind, tuple(operands), tuple(dims), var, self.site, detail)
        keep_apart(node.dims)
        return node

    def leaves(self, expr: Expr) -> list[Node]:
        return [self.nodes[part] for part in walk(expr) if isinstance(part, Var)]

    def dims(self, expr: Expr) -> list[Dimension]:
        return roots(dim for leaf in self.leaves(expr) for dim in leaf.dims)

    def per_token(self, expr: Expr) -> bool:
        """Whether it has a row for each token, or for each slot."""
        return any(dim.fixed for dim in self.dims(expr))

    def node(self, expr: Expr) -> Node:
        """The node that gives an expression's values. A truth value becomes 0 or 1."""
        if isinstance(expr, Var):
            return self.nodes[expr]
        if not expr.free:
            raise Refusal("is given a constant, where the graph needs a tensor that depends on an argument")
        if expr not in self._maps:
            body = cast(expr, I32) if expr.dtype == BOOL else expr
            self._maps[expr] = self.add("map", self.leaves(expr), self.dims(expr), body.dtype, body)
        return self._maps[expr]

    def operand(self, expr: Expr, broadcast: bool) -> Expr:
        """How a larger expression reads this one: by its node if it has one, or is deep, or is to be repeated."""
        if self.merges or not expr.free or not expr.args or expr.dtype == BOOL:
            return expr
        return self.node(expr).var if expr in self._maps or broadcast or _depth(expr) > _MOST_DEPTH else expr


def converted(expr: Expr, dtype: DType) -> Expr:
    if dtype == BOOL and expr.dtype != BOOL:
        if isinstance(expr, Const):
            return const(bool(expr.value))
        return call("ne", expr.args[0] if is_call(expr, "cast") and expr.args[0].dtype == I32 else expr, 0)
    if dtype != F32 and expr.dtype.floating:
        raise Refusal("turns a float into an integer, which the graph cannot")
    return cast(expr, dtype)


def is_number(value: Expr | None, number: float) -> bool:
    return isinstance(value, Const) and value.value == number


def _depth(expr: Expr) -> int:
    depths: dict[Expr, int] = {}
    for node in walk(expr):
        depths[node] = max((depths[arg] + 1 for arg in node.args), default=0)
    return depths[expr]
