"""The rules of each level, beyond what its nodes check as they are built."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from moec.errors import IRError
from moec.ir import graph as g
from moec.ir import tile as t
from moec.ir.dtype import BOOL
from moec.ir.exchange import visiting
from moec.ir.expr import Expr, Var, walk
from moec.ir.kernel import TOKENS, Axis, Buffer, Kernel, Load, Nest, Program, Reduce, Store

MAX_OPS = 500


def verify(ir: g.Graph | Program[Any], when: str = "", bounded: bool = True) -> None:
    """Raise IRError at the first broken rule. The limit on ops is for graphs that users give, and not derived ones."""
    try:
        _check(
            not (bounded and isinstance(ir, g.Graph) and len(ir.ops) > MAX_OPS), f"a graph has at most {MAX_OPS} ops"
        )
        _graph(ir) if isinstance(ir, g.Graph) else _program(ir)
    except IRError as error:
        raise IRError(f"{when}: {error}" if when else str(error)) from None


def _check(condition: object, problem: str) -> None:
    if not condition:
        raise IRError(problem)


def _graph(graph: g.Graph) -> None:
    declared = [op.name for op in graph.ops if isinstance(op, g.Input)]
    _check(len(set(declared)) == len(declared), "two inputs share a name")
    _check(graph.lead, "a graph needs %x: [token, a], of the kind `model`")
    _check(graph.sort or all(g.ROW not in op.dims for op in graph.ops), "a graph with rows needs a `sort`")
    _check(sum(isinstance(op, g.Sort) for op in graph.ops) <= 1, "a graph sorts at most once")
    _check(len(set(graph.results.values())) == len(graph.results) > 0, "a graph needs results, each given once")
    sizes: dict[str, g.Dim] = {}
    for op in graph.ops:
        for dim in op.dims:
            known = sizes.setdefault(dim.name, dim)
            _check(known == dim, f"%{graph.names[op]} has {dim}, but elsewhere it is {known}")
            free = dim.size or dim in (g.TOKEN, g.ROW) or isinstance(op, g.Input)
            _check(free, f"%{graph.names[op]} needs a size for `{dim}`: only `take` reads a dimension without one")
    for name, op in graph.results.items():
        g.check_name(name)
        _check(name not in graph.inputs and not isinstance(op, g.Input), f"the result `{name}` is also an input")
        _check(op.type.element != "order", f"the result `{name}` is an order, which is no tensor")
        _check(not isinstance(op, g.Decode | g.Quantize), f"the result `{name}` is packed; pass it through a `map`")
    visiting(graph)


def _program(program: Program[Any]) -> None:
    """Each buffer is written by one kernel, before any other reads it; a stacked one, by one kernel for each half."""
    ready = set(program.inputs)
    halves: dict[tuple[Buffer, Expr], str] = {}
    for kernel in program.kernels:
        try:
            written = _kernel(kernel, ready) if isinstance(kernel, Kernel) else _tile_kernel(kernel, frozenset(ready))
            again = {one for one in written & ready if one.kind == "input" or one.stacked is None}
            for place in _places(kernel):
                if (at := place.buffer.stacked) is not None:
                    writer = halves.setdefault((place.buffer, place.index[at]), kernel.name)
                    again |= {place.buffer} if writer != kernel.name else set()
            _check(not again, f"it overwrites {_names(again)}")
        except IRError as error:
            raise IRError(f"kernel {kernel.name}: {error}") from None
        ready |= written
    _check(set(program.outputs) <= ready, f"nothing writes {_names(set(program.outputs) - ready)}")


def _places(kernel: Kernel | t.TileKernel) -> list[Load]:
    """Where it stores, as far as that is still written as an index."""
    stores = (
        [one for nest in kernel.nests for one in nest.stores()]
        if isinstance(kernel, Kernel)
        else t.statements(kernel.body)
    )
    return [store.place for store in stores if isinstance(store, Store) and isinstance(store.place, Load)]


def _names(items: Iterable[Buffer | Var]) -> str:
    return ", ".join(sorted(item.name for item in items))


def _kernel(kernel: Kernel, ready: set[Buffer]) -> set[Buffer]:
    for nest in kernel.nests:
        _nest(nest, {TOKENS}, ready)
    return {buffer for nest in kernel.nests for buffer in nest.writes()}


def _nest(nest: Nest, bound: set[Var], ready: set[Buffer]) -> None:
    for item in nest.ranges:
        _scoped((item.start, item.stop), bound)
        _scoped((item.most,), {TOKENS})
        bound = bound | {item.axis}
    for part in nest.body:
        if isinstance(part, Nest):
            _nest(part, bound, ready)
            ready = ready | part.writes()
            continue
        _scoped((part.place, part.value), bound)
        _store(part)
        for node in walk(part.value, *part.place.args):
            if isinstance(node, Load):
                _check(ready.issuperset(node.buffer.stored), f"{node.buffer.name} is read before it is written")
                _index(node)


def _scoped(exprs: Iterable[Expr], bound: set[Var]) -> None:
    for expr in exprs:
        loose = {var for var in expr.free - bound if not isinstance(var, t.Lane)}
        _check(not loose, f"nothing binds {_names(loose)}")


def _store(store: Store) -> None:
    name, wanted = store.place.buffer.name, store.place.dtype
    _check(store.value.dtype == wanted, f"{name} holds {wanted}, and is given {store.value.dtype}")
    if isinstance(store.place, Load):
        _index(store.place)


def _index(load: Load) -> None:
    name = load.buffer.name
    _check(len(load.index) == len(load.buffer.shape), f"{name} has {len(load.buffer.shape)} dimensions")
    _check(load.guard.dtype == BOOL and not any(i.dtype.floating for i in load.index), f"{name} has a mistyped index")


@lru_cache(64)  # most passes leave most kernels as they were
def _tile_kernel(kernel: t.TileKernel, ready: frozenset[Buffer]) -> set[Buffer]:
    _scoped((kernel.grid,), {TOKENS})
    _body(kernel.body, {TOKENS, t.BLOCK, t.BLOCKS})
    written = kernel.writes()
    unwritten = {buffer for access in kernel.accesses() for buffer in access.buffer.stored} - ready - written
    _check(not unwritten, f"{_names(unwritten)} is read before it is written")
    for node in walk(*t.exprs(kernel.body)):
        _check(not isinstance(node, Axis | Reduce), "an axis was left untiled")
        if isinstance(node, t.Lane):
            _check(node.size > 1 and node.size & (node.size - 1) == 0, f"the lane {node.name} has size {node.size}")
        if isinstance(node, t.LaneReduce | t.Part | t.Repeat | t.Split):
            _check(node.var in node.args[0].free, f"a value lacks the lane {node.var.name} that is reduced or split")
        if isinstance(node, t.Dot):
            a, b = node.args
            _check(a.dtype == b.dtype, f"a dot mixes {a.dtype} and {b.dtype}")
            _check(set(t.lanes(a)) & set(t.lanes(b)) == {node.var}, "a dot's operands must share just its lane")
    return written


def _body(body: t.Body, bound: set[Var]) -> None:
    for item in body:
        _scoped(t.operands(item), bound)
        if isinstance(item, t.For | t.If):
            _check(not t.lanes(*t.operands(item)), "control flow depends on a lane")
            _body(item.body, bound | {item.var} if isinstance(item, t.For) else bound)
        elif isinstance(item, t.Accumulate):
            _body(item.body, bound | {item.folds[0].var})
        elif isinstance(item, Store):
            _store(item)
            extra = set(t.lanes(item.value)) - set(t.lanes(item.place))
            _check(not extra, f"{item.place.buffer.name} is given a value that still varies along {_names(extra)}")
