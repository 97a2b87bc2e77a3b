"""Expressions as lines of SSA text. A node is written inline unless it is shared, long, or holds a region."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

from moec.ir import tile as t
from moec.ir.dtype import BOOL
from moec.ir.expr import TRUE, ZERO, Call, Const, Expr, Var, const, walk
from moec.ir.kernel import Load, Reduce

# Each infix operation's symbol, and how tightly it binds. All group from the left.
INFIX = {
    "or": ("|", 1),
    "and": ("&", 2),
    "lt": ("<", 3),
    "le": ("<=", 3),
    "eq": ("==", 3),
    "ne": ("!=", 3),
    "add": ("+", 4),
    "sub": ("-", 4),
    "mul": ("*", 5),
    "div": ("/", 5),
}
_ATOM = 9
_INLINE_WIDTH = 64

_Text = tuple[str, int]  # and how tightly its outermost operation binds


@dataclass
class _Scope:
    bound: frozenset[Var]
    statement: bool  # nothing is lifted out of a statement's region, since memory may change between statements
    lines: list[str] = field(default_factory=list)
    texts: dict[Expr, _Text] = field(default_factory=dict)


class Writer:
    """Collects one body's lines. `roots` lists the expressions that will be written, once for each use."""

    def __init__(self, roots: Iterable[Expr] = (), names: Mapping[Var, str] | None = None) -> None:
        roots = list(roots)
        self._uses = Counter([*roots, *(arg for node in walk(*roots) for arg in node.args)])
        self._numbers = count()
        self._scopes = [_Scope(frozenset(), True, texts={var: (name, _ATOM) for var, name in (names or {}).items()})]

    @property
    def lines(self) -> list[str]:
        return self._scopes[-1].lines

    @contextmanager
    def region(self, header: str, *bound: Var) -> Iterator[None]:
        with self._nested(bound, True) as lines:
            yield
        self.lines.extend(braced(header, lines))

    @contextmanager
    def _nested(self, bound: Iterable[Var], statement: bool) -> Iterator[list[str]]:
        self._scopes.append(_Scope(frozenset(bound), statement))
        yield self.lines
        self._scopes.pop()

    def value(self, expr: Expr) -> str:
        """How to refer to a value, after any lines that it needs."""
        return self._text(expr)[0]

    def define(self, name: str, expr: Expr) -> None:
        """Write a value here, and refer to it by this name from now on."""
        known = self._known(expr)
        first, *rest = [known[0]] if known else self._spell(expr)[0]
        self.lines.extend([f"%{name} = {first}", *rest])
        self.call_it(name, expr)

    def call_it(self, name: str, expr: Expr) -> None:
        self._scopes[-1].texts[expr] = (f"%{name}", _ATOM)

    def place(self, access: Expr) -> str:
        """A store's destination, which is never a value of its own."""
        return self._spell(access)[0][0]

    def fold_header(self, fold: t.Fold) -> str:
        start, stop = map(self.value, fold.args[1:])
        return f"%{fold.var.name} in [{start}, {stop}) step {fold.step} stages {fold.stages} unroll {fold.unroll}"

    def _known(self, expr: Expr) -> _Text | None:
        for scope in reversed(self._scopes):
            if expr in scope.texts or scope.bound & expr.free:  # further out, the variable is another one
                return scope.texts.get(expr)
        return None

    def _text(self, root: Expr) -> _Text:
        stack = [root]  # chains can be deeper than Python's own stack
        while stack:
            node = stack[-1]
            if self._known(node):
                stack.pop()
                continue
            outside = node.args[1:] if isinstance(node, Reduce | t.Fold) else node.args
            missing = [arg for arg in reversed(outside) if not self._known(arg)]
            stack += missing
            if not missing:
                self._add(node)
        known = self._known(root)
        assert known
        return known

    def _add(self, node: Expr) -> None:
        home = next(n for n, s in reversed(list(enumerate(self._scopes))) if s.statement or s.bound & node.free)
        inner = self._scopes[home + 1 :]
        del self._scopes[home + 1 :]
        (first, *rest), binding = self._spell(node)
        if node.args and (rest or self._uses[node] > 1 or len(first) > _INLINE_WIDTH):
            name = str(next(self._numbers))
            self.lines.extend([f"%{name} = {first}", *rest])
            self.call_it(name, node)
        else:
            self._scopes[-1].texts[node] = (first, binding)
        self._scopes += inner

    def _spell(self, node: Expr) -> tuple[list[str], int]:
        if isinstance(node, Reduce | t.Fold):
            if isinstance(node, t.Fold):
                header = f"fold {node.op} {self.fold_header(node)}"
            else:
                header = f"reduce {node.op} %{node.var.name} in [{', '.join(map(self.value, node.args[1:]))})"
            with self._nested((node.var,), False) as lines:
                lines.append(f"yield {self.value(node.args[0])}")
            return braced(header, lines), _ATOM
        if isinstance(node, Call) and node.op in INFIX:
            symbol, binding = INFIX[node.op]
            (left, left_binding), (right, right_binding) = map(self._text, node.args)
            left = f"({left})" if left_binding < binding else left
            return [f"{left} {symbol} {f'({right})' if right_binding <= binding else right}"], binding
        return [_atom(node, [self.value(arg) for arg in node.args])], _ATOM


def _atom(node: Expr, args: list[str]) -> str:
    listed = ", ".join(args)
    match node:
        case Const(value, dtype):
            if dtype == BOOL:
                return "true" if value else "false"
            return repr(value) if const(value).dtype == dtype else f"{dtype}({value!r})"
        case Var():
            return _variable(node)
        case Call(op="cast"):
            return f"{node.dtype}({listed})"
        case Call(op="bitcast"):
            return f"bitcast_{node.dtype}({listed})"
        case Call():
            return f"{node.op}({listed})"
        case Load():
            return f"@{node.buffer.name}[{', '.join(args[1:])}{_guard(node, args)}]"
        case t.Flat():
            return f"at[{args[1]}{'' if node.args[2] is ZERO else f', step {args[2]}'}{_guard(node, args)}]"
        case t.Pointer():
            return f"pointer(@{node.buffer.name}, {listed})"
        case t.Box():
            spans = ", ".join(" * ".join(map(_variable, span)) or "1" for span in node.spans)
            window = node.window
            shape = ", ".join(map(inline, window.shape))
            view = f"start {window.start}, shape [{shape}], strides {list(window.strides)}"
            return f"box(@{node.buffer.name}, {view})[{listed}; {spans}]"
        case t.InRange():
            return f"in_range({listed})"
        case t.LaneReduce():
            return f"across_{node.op}({listed} over {_variable(node.var)})"
        case t.Dot():
            return f"dot({listed} over {_variable(node.var)})"
        case t.Repeat():
            return f"repeat({listed} over {_variable(node.var)} into {_variable(node.into)})"
        case t.Split():
            return f"split({listed} over {_variable(node.var)} into {', '.join(map(_variable, node.into))})"
        case t.Join():
            over = "" if node.var is None else f" over {_variable(node.var)}"
            return f"join({listed}{over} into {_variable(node.into)})"
        case t.Part():
            into = "" if node.into is None else f" into {_variable(node.into)}"
            return f"half{node.index}({listed} over {_variable(node.var)}{into})"
    return f"{getattr(node, 'opcode', type(node).__name__.lower())}({listed})"  # a back end's own node


def _guard(access: Expr, args: list[str]) -> str:
    return "" if access.args[0] is TRUE else f" if {args[0]}"


def _variable(var: Var) -> str:
    return f"%{var.name}<{var.size}>" if isinstance(var, t.Lane) else f"%{var.name}"


def inline(size: Expr) -> str:
    """A size that the host works out, where no line can come before it."""
    if isinstance(size, Call) and size.op in INFIX:
        a, b = (f"({inline(arg)})" if isinstance(arg, Call) and arg.op in INFIX else inline(arg) for arg in size.args)
        return f"{a} {INFIX[size.op][0]} {b}"
    return _atom(size, [inline(arg) for arg in size.args])


def braced(header: str, lines: Iterable[str]) -> list[str]:
    return [f"{header} {{", *(f"  {line}" for line in lines), "}"]
