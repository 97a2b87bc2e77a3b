"""Split-K without atomics: several blocks each sum part of the depth, and whoever reads the result adds the parts."""

from __future__ import annotations

import math
from dataclasses import replace

from moec.ir.dtype import F32
from moec.ir.expr import Expr, const, rewrite, substitute, walk
from moec.ir.kernel import Nest, Reduce, Role, Store, axis, dense, reduce, span
from moec.ir.schedule import Schedule


def split_depth(nest: Nest, schedule: Schedule) -> list[Nest]:
    """The nest as its partial sums, and then an unstaged nest that finishes them, for `fuse` to inline."""
    # A matrix product that read such parts would have to finish them on every step of its own loop.
    allowed = {"logits"} if not schedule.fuse_logits else set()
    allowed |= {"up"} if schedule.family == "decode" else set()
    if nest.stage not in allowed:
        return [nest]
    (store,) = nest.stores()
    sums = [node for node in walk(store.value) if isinstance(node, Reduce) and node.var.role == Role.depth]
    parts = math.gcd(schedule.tilings[nest.stage].split, *(node.var.limit for node in sums))
    if parts == 1 or not sums:
        return [nest]
    target, index, part = store.place.buffer, store.place.args[1:], axis("part", Role.unit, parts)
    stores: list[Store] = []
    finished: dict[Expr, Expr] = {}
    for number, node in enumerate(sums):
        buffer = dense(f"{target.name}_part{number}", F32, target.shape[0], parts, *target.shape[1:])
        depth = axis(node.var.name, Role.depth, node.var.limit // parts)
        body = substitute(node.args[0], {node.var: part * depth.limit + depth})
        stores.append(buffer.store((index[0], part, *index[1:]), reduce("add", depth, body)))
        first, *rest = (buffer.load(index[0], const(n), *index[1:]) for n in range(parts))
        finished[node] = sum(rest, first)
    partial = replace(nest, ranges=(*nest.ranges[:-1], span(part), nest.ranges[-1]), body=tuple(stores))
    finish = Store(store.place, rewrite(store.value, finished.get))
    return [partial, Nest(nest.ranges, (finish,), "select" if target.kind == "output" else "")]
