"""Scalar expressions, shared by every level.

Nodes are interned, so equal expressions are the same object: comparing and hashing cost nothing, and a repeated
subexpression is a shared node. The kernel and tile levels add their own node types.
"""

from __future__ import annotations

import dataclasses
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakValueDictionary

from moec.errors import IRError
from moec.ir.dtype import BOOL, F32, I32, I64, DType, promote

type Operand = Expr | int | float

# The closed set of scalar operations. Each back end, and the interpreter, has one table that spells them.
# `min` and `max` pass a NaN on. `floordiv` and `mod` are only given operands that are not negative.
# `rshift` keeps the sign. `quotient` is a `div` that is correctly rounded, where a GPU's may be a bit or two off.
# Its divisor is finite and at least 2⁻¹¹⁰.
MATH = ("exp", "log", "log1p", "sqrt", "tanh", "erf", "sigmoid")
COMPARISONS = ("lt", "le", "eq", "ne")
ARITY = {
    **dict.fromkeys((*MATH, "neg", "abs", "not", "cast", "bitcast"), 1),
    **dict.fromkeys((*COMPARISONS, "add", "sub", "mul", "div", "floordiv", "mod", "min", "max", "and", "or", "xor"), 2),
    **dict.fromkeys(("lshift", "rshift", "quotient"), 2),
    "where": 3,
}
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in (*COMPARISONS, "add", "sub", "mul", "floordiv", "mod", "neg")},
    **{op: getattr(operator, op) for op in ("lshift", "rshift")},
    "and": operator.and_,
    "or": operator.or_,
    "min": min,
    "max": max,
}


class _Interned(type):
    nodes: ClassVar[WeakValueDictionary[tuple[Any, ...], Any]] = WeakValueDictionary()
    lock = threading.Lock()

    def __call__(cls, *fields: Any) -> Any:
        # repr keeps -0.0 apart from 0.0.
        key = (cls, *(repr(field) if isinstance(field, float) else field for field in fields))
        with _Interned.lock:
            node = _Interned.nodes.get(key)
            if node is None:
                node = _Interned.nodes[key] = super().__call__(*fields)
                _ = node.free  # while its operands' are known; asked for later, it would recurse down a whole chain
        return node


class Expr(metaclass=_Interned):
    """A node. Subclasses are frozen dataclasses, built positionally, that keep their operands in `args`."""

    if TYPE_CHECKING:

        @property
        def dtype(self) -> DType: ...
        @property
        def args(self) -> tuple[Expr, ...]: ...

    scoped = 1  # how many leading operands see the bound variable

    @property
    def binds(self) -> Var | None:
        """The variable that this node binds, which it keeps in a field named `var`."""
        return None

    @cached_property
    def free(self) -> frozenset[Var]:
        """The variables that the value depends on."""
        sets = [arg.free for arg in self.args]
        if self.binds is not None:
            sets[: self.scoped] = [inner - {self.binds} for inner in sets[: self.scoped]]
        return frozenset().union(*sets)

    def replace(self, **changes: Any) -> Any:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return type(self)(*(changes.get(field.name, getattr(self, field.name)) for field in fields))

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return self if args == self.args else self.replace(args=args)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in dataclasses.fields(self))  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value while compiling")

    def __add__(self, other: Operand) -> Expr:
        return call("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return call("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return call("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return call("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return call("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return call("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return call("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return call("div", other, self)

    def __floordiv__(self, other: Operand) -> Expr:
        return call("floordiv", self, other)

    def __mod__(self, other: Operand) -> Expr:
        return call("mod", self, other)

    def __neg__(self) -> Expr:
        return call("neg", self)

    def __lt__(self, other: Operand) -> Expr:
        return call("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return call("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return call("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return call("le", other, self)

    def __lshift__(self, other: Operand) -> Expr:
        return call("lshift", self, other)

    def __rlshift__(self, other: Operand) -> Expr:
        return call("lshift", other, self)

    def __rshift__(self, other: Operand) -> Expr:
        return call("rshift", self, other)

    def __and__(self, other: Operand) -> Expr:
        return call("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return call("or", self, other)

    def __invert__(self) -> Expr:
        return call("not", self)


@dataclass(frozen=True, eq=False)
class Const(Expr):
    value: int | float
    dtype: DType
    args = ()


@dataclass(frozen=True, eq=False)
class Var(Expr):
    name: str
    dtype: DType
    args = ()

    @property
    def free(self) -> frozenset[Var]:  # type: ignore[override]
        return frozenset((self,))


@dataclass(frozen=True, eq=False)
class Call(Expr):
    """A scalar operation. Build one with `call`, which types and folds it."""

    op: str
    args: tuple[Expr, ...]
    dtype: DType

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        if args == self.args:
            return self
        if self.op == "cast":
            return cast(args[0], self.dtype)
        return bitcast(args[0], self.dtype) if self.op == "bitcast" else call(self.op, *args)


def const(value: Operand) -> Expr:
    """A number as an expression; an expression as it is."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, float):
        return Const(value, F32)
    return Const(value, BOOL if isinstance(value, bool) else I32 if -(2**31) <= value < 2**31 else I64)


TRUE, FALSE, ZERO, ONE = const(True), const(False), const(0), const(1)


def cast(value: Operand, dtype: DType) -> Expr:
    value = const(value)
    if value.dtype == dtype:
        return value
    if isinstance(value, Const) and (dtype == F32 or not (dtype.floating or value.dtype.floating)):
        return Const({F32: float, BOOL: bool}.get(dtype, int)(value.value), dtype)
    # Widening to fp32 loses nothing, so a cast of it may start from the narrow value.
    if is_call(value, "cast") and value.dtype == F32 and value.args[0].dtype.floating:
        return cast(value.args[0], dtype)
    return Call("cast", (value,), dtype)


def bitcast(value: Expr, dtype: DType) -> Expr:
    return Call("bitcast", (value,), dtype)


def call(op: str, *operands: Operand) -> Expr:
    """Apply an operation. Operands are promoted to one type, and floating-point arithmetic is always fp32."""
    if ARITY.get(op) != len(operands):
        raise IRError(f"no scalar operation {op!r} takes {len(operands)} operands")
    args = [const(operand) for operand in operands]
    condition = [args.pop(0)] if op == "where" else []
    if condition and condition[0].dtype != BOOL:
        raise IRError("the condition of `where` must be a comparison")
    dtype = reduce(promote, (arg.dtype for arg in args))
    if dtype.floating and op in ("and", "or", "xor", "not", "floordiv", "mod", "lshift", "rshift"):
        raise IRError(f"`{op}` does not take floating-point operands")
    if dtype.floating or op in MATH or op in ("div", "quotient"):
        dtype = F32
    elif dtype == BOOL and op not in ("and", "or", "xor", "not", "where"):
        dtype = I32
    typed = (*condition, *(cast(arg, dtype) for arg in args))
    folded = _fold(op, typed, dtype)
    return Call(op, typed, BOOL if op in COMPARISONS else dtype) if folded is None else folded


def _fold(op: str, args: tuple[Expr, ...], dtype: DType) -> Expr | None:
    """Identities that hold for every value, NaN included."""
    values = [arg.value if isinstance(arg, Const) else None for arg in args]
    a, b = args[0], args[-1]
    if op == "where":
        return None if values[0] is None else args[1 if values[0] else 2]
    if op in ("and", "or") and dtype == BOOL:
        neutral = TRUE if op == "and" else FALSE
        return b if a is neutral or a is b else a if b is neutral else None
    if op == "not" and dtype == BOOL and values[0] is not None:
        return const(not values[0])
    if op == "neg" and values[0] is not None:
        return Const(-values[0], dtype)
    if op in ("mul", "div", "floordiv") and values[1] == 1:
        return a
    if op == "mul" and values[0] == 1:
        return b
    if dtype.floating:
        return None
    if None not in values and op in _ON_INTEGERS:
        result = const(_ON_INTEGERS[op](*values))
        return cast(result, I64) if dtype == I64 and op not in COMPARISONS else result
    if op in ("add", "sub", "lshift", "rshift") and values[1] == 0:
        return a
    if op == "add" and values[0] == 0:
        return b
    if op == "sub" and is_call(a, "add") and a.args[0] is b:
        return a.args[1]
    if (op == "mul" and 0 in values) or (op == "mod" and values[1] == 1) or (op == "sub" and a is b):
        return Const(0, dtype)
    return None


def unique(name: str, taken: set[str]) -> str:
    return next(candidate for n in range(1, 2**31) if (candidate := f"{name}{n}" if n > 1 else name) not in taken)


def is_call(expr: Expr, op: str) -> bool:
    return isinstance(expr, Call) and expr.op == op


def where(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    return call("where", condition, then, otherwise)


def equal(a: Operand, b: Operand) -> Expr:
    return call("eq", a, b)


def minimum(a: Operand, b: Operand) -> Expr:
    return call("min", a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    return call("max", a, b)


def cdiv(a: Operand, b: int) -> Expr:
    return (const(a) + (b - 1)) // b


def all_of(conditions: Iterable[Expr]) -> Expr:
    return reduce(operator.and_, conditions, TRUE)


def terms(expr: Expr, op: str = "add") -> list[Expr]:
    """The operands of a chain of one associative operation.

    A link that the chain uses twice is opened once, and is an operand after that: n squarings have 2ⁿ factors.
    """
    found, opened, stack = [], set(), [expr]
    while stack:
        node = stack.pop()
        if is_call(node, op) and node not in opened:
            opened.add(node)
            stack += reversed(node.args)
        else:
            found.append(node)
    return found


def walk(*roots: Expr, into: Callable[[Expr], bool] | None = None) -> Iterator[Expr]:
    """Every distinct node, operands before their users. A node for which `into` is false counts as a leaf."""
    seen: set[Expr] = set()
    users: list[Expr] = []
    unvisited = [iter(roots)]  # of the roots, and then of each user's operands
    while unvisited:
        for node in unvisited[-1]:
            if node not in seen:
                seen.add(node)
                users.append(node)
                unvisited.append(iter(node.args if into is None or into(node) else ()))
                break
        else:
            unvisited.pop()
            if users:
                yield users.pop()


def rewrite(root: Expr, rule: Callable[[Expr], Expr | None]) -> Expr:
    """Rebuild bottom-up, replacing each node for which `rule` gives an expression."""
    new: dict[Expr, Expr] = {}
    for node in walk(root):
        rebuilt = node.with_args(tuple([new[arg] for arg in node.args]))
        replacement = rule(rebuilt)
        new[node] = rebuilt if replacement is None else replacement
    return new[root]


def substitute(root: Expr, values: Mapping[Var, Expr]) -> Expr:
    """Replace free variables. A bound variable that would capture part of a replacement gains a trailing `_`."""
    first = _task(root, frozenset(pair for pair in values.items() if pair[0] is not pair[1]))
    done: dict[_Task, Expr] = {}
    # An entry gains the node's new shell and its operands' tasks when those are pushed, and is finished after them.
    stack: list[tuple[_Task, tuple[Expr, list[_Task]] | None]] = [(first, None)]
    while stack:
        task, opened = stack.pop()
        node, pairs = task
        if opened:
            done[task] = opened[0].with_args(tuple([done[operand] for operand in opened[1]]))
        elif not pairs or isinstance(node, Var):
            done[task] = dict(pairs).get(node, node)  # type: ignore[call-overload]
        elif task not in done:
            opened = _open(node, pairs)
            stack += [(task, opened), *((operand, None) for operand in opened[1])]
    return done[first]


type _Pairs = frozenset[tuple[Var, Expr]]
type _Task = tuple[Expr, _Pairs]  # a node, and the replacements of those variables that it reads


def _task(node: Expr, pairs: _Pairs) -> _Task:
    return node, frozenset([pair for pair in pairs if pair[0] in node.free])


def _open(node: Expr, pairs: _Pairs) -> tuple[Expr, list[_Task]]:
    """The node, with its bound variable renamed if need be, and what to replace in each operand."""
    scopes, bound = [pairs] * len(node.args), node.binds
    if bound is not None:
        inner = frozenset().union(*(arg.free for arg in node.args[: node.scoped])) - {bound}
        kept = frozenset(pair for pair in pairs if pair[0] in inner)
        taken, fresh = inner.union(*(value.free for _, value in kept)), bound
        while fresh in taken:
            fresh = fresh.replace(name=fresh.name + "_")
        scopes[: node.scoped] = [kept if fresh is bound else kept | {(bound, fresh)}] * node.scoped
        node = node.replace(var=fresh)
    return node, list(map(_task, node.args, scopes))


def evaluate(expr: Expr, values: Mapping[Var, int]) -> int:
    """The value of an integer expression on the host."""
    if isinstance(expr, Const):
        return int(expr.value)
    if isinstance(expr, Var):
        return values[expr]
    assert isinstance(expr, Call)
    args = [evaluate(arg, values) for arg in expr.args]
    return args[0] if expr.op == "cast" else _ON_INTEGERS[expr.op](*args)
