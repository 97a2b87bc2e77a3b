"""Split-K without atomics: several blocks each sum part of the depth, and whoever reads the result adds the parts.

store @z[%t, %c] = reduce %k in [0, 512)     =>    store @z_part[%t, %part, %c] = reduce %k in [0, 256)
... = @z[%t, %c]                                   ... = @z_part[%t, 0, %c] + @z_part[%t, 1, %c]
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from moec.ir.dtype import F32
from moec.ir.expr import Expr, const, rewrite, substitute, walk
from moec.ir.kernel import Kernel, Nest, Program, Reduce, Role, Store, axis, dense, one_each, reduce, span
from moec.ir.problem import Kind, Problem, selection
from moec.ir.schedule import Schedule
from moec.passes.kernel.nests import Names, inline_unscheduled


def split_k(program: Program[Kernel], schedule: Schedule) -> Program[Kernel]:
    nests = [nest for kernel in program.kernels for nest in kernel.nests]
    names = Names(buffer.name for nest in nests for buffer in nest.reads() | nest.writes())
    parts = [part for nest in nests for part in _split(nest, schedule, names)]
    return program if len(parts) == len(nests) else replace(program, kernels=one_each(inline_unscheduled(parts)))


def finisher(nest: Nest, store: Store, totals: Mapping[Expr, Expr]) -> Nest:
    """The store, with sums replaced by the totals of their parts. Readers inline it, unless the caller gets it."""
    assert nest.problem is not None
    own = selection(nest.problem) if store.place.buffer.kind == "output" else None
    return Nest(nest.ranges, (Store(store.place, rewrite(store.value, totals.get)),), own)


def _may_split(problem: Problem, schedule: Schedule) -> bool:
    # A matrix product that read such parts would have to finish them on every step of its own loop.
    if problem.kind == Kind.router:
        return not (schedule.fuse_logits and schedule.sorts)
    return problem.kind == Kind.gather_gemm and not schedule.sorts


def _outermost_sums(store: Store) -> list[Reduce]:
    nodes = walk(store.value, into=lambda node: not isinstance(node, Reduce))
    return [node for node in nodes if isinstance(node, Reduce) and node.var.role == Role.depth and node.op == "add"]


def _split(nest: Nest, schedule: Schedule, names: Names) -> list[Nest]:
    assert nest.problem is not None
    if not _may_split(nest.problem, schedule):
        return [nest]
    wide = [store for store in nest.stores() if nest.ranges[-1].axis in store.place.free]
    sums = list(dict.fromkeys(node for store in wide for node in _outermost_sums(store)))
    parts = math.gcd(schedule.tiling(nest.problem).split, *(node.var.limit for node in sums))
    if parts == 1 or not sums or len({store.place.args for store in wide}) > 1:
        return [nest]
    target, index, part = wide[0].place.buffer, wide[0].place.args[1:], axis("part", Role.unit, parts)
    stores: list[Store] = []
    totals: dict[Expr, Expr] = {}
    for number, node in enumerate(sums):
        buffer = dense(names(f"{target.name}_part{number}"), F32, target.shape[0], parts, *target.shape[1:])
        depth = node.var.replace(limit=node.var.limit // parts)
        body = substitute(node.args[0], {node.var: part * depth.limit + depth})
        stores.append(buffer.store((index[0], part, *index[1:]), reduce("add", depth, body)))
        first, *rest = (buffer.load(index[0], const(n), *index[1:]) for n in range(parts))
        totals[node] = sum(rest, first)
    stores += (store for store in nest.stores() if store not in wide)
    partial = replace(nest, ranges=(*nest.ranges[:-1], span(part), nest.ranges[-1]), body=tuple(stores))
    return [partial, *(finisher(nest, store, totals) for store in wide)]
