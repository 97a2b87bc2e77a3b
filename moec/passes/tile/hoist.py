"""Give values names and places: each is computed once, outside every loop that it does not depend on.

store ... = fold %start: dot(at[pointer(@x, ...), step %start], ...)    =>    %x_at = pointer(@x, ...)
                                                                              %acc = fold %start:
                                                                                %x_value = at[%x_at, step %start]
                                                                                yield dot(%x_value, ...)
"""

from __future__ import annotations

import keyword
import math
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import takewhile

from moec.ir.dtype import BOOL
from moec.ir.expr import Call, Expr, Var, is_call, terms, unique, walk
from moec.ir.kernel import Access, Program, Store
from moec.ir.tile import (
    Accumulate,
    Body,
    Dot,
    Fold,
    For,
    If,
    InRange,
    Join,
    Lane,
    LaneReduce,
    Let,
    Part,
    Pointer,
    Repeat,
    Statement,
    TileKernel,
    exprs,
    lanes,
    operands,
    statements,
)

_RESERVED = {*keyword.kwlist, "range", "float", "tl", "triton", "libdevice", "tokens", "block", "blocks"}


def hoist(program: Program[TileKernel]) -> Program[TileKernel]:
    kernels = tuple(replace(kernel, body=_Hoister(kernel.body).run()) for kernel in program.kernels)
    return replace(program, kernels=kernels)


@dataclass
class _Scope:
    var: Var | None = None  # None for a branch, out of which nothing is hoisted
    body: list[Statement] = field(default_factory=list)
    named: set[Expr] = field(default_factory=set)


class _Hoister:
    def __init__(self, body: Body) -> None:
        self.source = body
        roots = list(exprs(body))
        nodes = list(walk(*roots))
        self.uses = Counter([*roots, *(arg for node in nodes for arg in node.args)])
        self.loop_vars = {item.var for item in [*nodes, *statements(body)] if isinstance(item, Fold | For)}
        self.taken = _RESERVED | {var.name for var in self.loop_vars}
        self.purposes = _purposes(body, nodes)
        self.scopes = [_Scope()]
        self.nearby: list[Fold] = []  # folds that may share a loop with the one being placed

    def run(self) -> Body:
        self.statements(self.source)
        return tuple(self.scopes[0].body)

    def statements(self, body: Body) -> None:
        for position, item in enumerate(body):
            stores = tuple(takewhile(lambda later: isinstance(later, Store | Let), body[position:]))
            self.nearby = [node for node in walk(*exprs(stores)) if isinstance(node, Fold)]
            for expr in operands(item):
                self.place(expr, len(self.scopes) - 1)
            if isinstance(item, For | If):
                self.scopes.append(_Scope(item.var if isinstance(item, For) else None))
                self.statements(item.body)
                item = replace(item, body=tuple(self.scopes.pop().body))
            if not isinstance(item, Let):  # one that comes in only asks for its value now
                self.scopes[-1].body.append(item)

    def depth(self, expr: Expr) -> int:
        """The outermost open scope that may compute the value."""
        return max(n for n, scope in enumerate(self.scopes) if scope.var is None or scope.var in expr.free)

    def known(self, expr: Expr) -> bool:
        # A name from outside a loop is stale inside it, if that loop binds one of the value's variables again.
        rebound = max((n for n, scope in enumerate(self.scopes) if scope.var in expr.free), default=0)
        return any(expr in scope.named for scope in self.scopes[rebound:])

    def place(self, expr: Expr, user: int, inline: bool = False) -> None:
        """Name what the expression needs, and itself if that saves work. `user` is the depth that reads it."""
        if (not expr.args and not isinstance(expr, Lane)) or self.known(expr):
            return
        depth = self.depth(expr)
        if isinstance(expr, Fold):
            self.accumulate(expr, depth)
            return
        # A product's second operand goes first, so that no wait for it comes between decoding the other and its use.
        for arg in expr.args[:: -1 if isinstance(expr, Dot) and isinstance(expr.args[0], Join) else 1]:
            self.place(arg, depth)
        if depth < user or not (inline or (isinstance(expr, Call | InRange | Pointer) and self.uses[expr] == 1)):
            self.scopes[depth].body.append(self.name(expr, depth))

    def accumulate(self, fold: Fold, depth: int) -> None:
        bound = {scope.var for scope in self.scopes}
        folds = [fold]
        for other in self.nearby if not _crowded(fold) else ():
            alike = (other.var, other.step, other.args[1:]) == (fold.var, fold.step, fold.args[1:])
            ready = alike and other.free & self.loop_vars <= bound and not self.known(other)
            if (
                ready
                and self.depth(other) == depth
                and not any(other in walk(one) or one in walk(other) for one in folds)
            ):
                folds.append(other)
        inner, self.scopes = self.scopes[depth + 1 :], self.scopes[: depth + 1]
        for limit in fold.args[1:]:
            self.place(limit, depth)
        self.scopes.append(_Scope(fold.var))
        for member in folds:
            step = member.args[0]
            if dots := [factor for factor in terms(step, "mul") if isinstance(factor, Dot) and factor is not step]:
                # A scaled product is computed just before it is added, so that two are never live at once.
                for factor in terms(step, "mul"):
                    self.place(factor, depth + 1, inline=factor is dots[0])
                continue
            for term in terms(step) if all(isinstance(term, Dot) for term in terms(step)) else [step]:
                self.place(term, depth + 1, inline=self.uses[term] == 1)
        body = tuple(self.scopes.pop().body)
        self.scopes[depth].body.append(Accumulate(tuple(self.name(member, depth) for member in folds), body))
        self.scopes += inner

    def name(self, expr: Expr, depth: int) -> Let:
        name = unique(_hint(expr, self.purposes.get(expr, "tile")), self.taken)
        self.taken.add(name)
        self.scopes[depth].named.add(expr)
        return Let(name, expr)


def _crowded(fold: Fold) -> bool:
    """A scaled product needs registers for each step's sum too, so two large ones do not fit in one loop."""
    step = fold.args[0]
    scaled = any(isinstance(factor, Dot) and factor is not step for factor in terms(step, "mul"))
    return scaled and math.prod(lane.size for lane in lanes(step)) >= 128 * 128


def _purposes(body: Body, nodes: list[Expr]) -> dict[Expr, str]:
    """For each value, a buffer that it helps to address, or else one that it is stored in."""
    stores = [item for item in statements(body) if isinstance(item, Store)]
    found = {expr: store.place.buffer.name for store in reversed(stores) for expr in operands(store)}
    for node in reversed(nodes):
        if purpose := node.buffer.name if isinstance(node, Access | Pointer) else found.get(node):
            for arg in node.args:
                found.setdefault(arg, purpose)
    return found


def _hint(expr: Expr, purpose: str) -> str:
    """What to call a value. No hint ends in `_ptr` or `_map`, which emitters keep for parameters."""
    shape = lanes(expr)
    match expr:
        case Lane():
            return f"{expr.name}_lane"
        case Access():
            return f"{expr.buffer.name}_value"
        case Pointer():
            return f"{expr.buffer.name}_at"
        case InRange():
            return f"{shape[-1].name}_ok" if shape else "ok"
        case LaneReduce():
            return f"{expr.var.name}_{'sum' if expr.op == 'add' else expr.op}"
        case Fold() | Dot():
            return f"{purpose}_acc"
        case Repeat():
            return f"{purpose}_repeated"
        case Part():
            return f"{purpose}_half"
    if is_call(expr, "add") and isinstance(expr.args[1], Lane) and len(shape) == 1:
        return f"{shape[0].name}_index"
    return f"{purpose}_{'term' if expr.dtype.floating else 'if' if expr.dtype == BOOL else 'index'}"
