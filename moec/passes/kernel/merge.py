"""Epilogues with several outputs: nests that run over the same points become one, and compute their product once."""

from __future__ import annotations

from dataclasses import replace

from moec.ir.dtype import F32
from moec.ir.expr import Expr, rewrite, substitute, walk
from moec.ir.kernel import Buffer, Nest, Range, Reduce, Role, Store, axis, dense, in_parts, reduce, span
from moec.ir.schedule import Schedule
from moec.passes.tile.tile import block_size


def merge_epilogues(nests: list[Nest], schedule: Schedule) -> list[Nest]:
    """A merged nest may come before one that it reads. Unstaged nests, for `fuse` to inline, finish row sums."""
    hosts: dict[int, list[Nest]] = {}
    result: list[Nest] = []
    waiting = sorted(nests, key=lambda nest: not _products(nest))  # a nest with no product joins one that has
    for nest in waiting:
        host = next((n for n, members in hosts.items() if _joins(nest, members, nests)), None)
        if host is not None:
            hosts[host].append(nest)
        elif nest.stage in ("up", "down") and _products(nest):
            hosts[id(nest)] = [nest]
    guests = {id(member) for members in hosts.values() for member in members}
    for nest in nests:
        if id(nest) in hosts:
            result += _merged(hosts[id(nest)], schedule)
        elif id(nest) not in guests:
            result.append(nest)
    return result


def _products(nest: Nest) -> set[Expr]:
    return {node for node in walk(*nest.exprs()) if isinstance(node, Reduce) and node.var.role == Role.depth}


def _row_sum(nest: Nest) -> Reduce | None:
    return next((node for node in walk(*nest.exprs()) if isinstance(node, Reduce) and node.var.role == Role.cols), None)


def _points(nest: Nest) -> tuple[Range, ...]:
    summed = _row_sum(nest)
    return nest.ranges if summed is None else (*nest.ranges, span(summed.var))


def _joins(nest: Nest, members: list[Nest], nests: list[Nest]) -> bool:
    if nest.stage not in ("up", "down", "combine") or _points(nest) != _points(members[0]):
        return False
    if not _products(nest) <= _products(members[0]) and not _products(members[0]) <= _products(nest):
        return False
    if not _products(nest) and (nest.stage != "combine" or members[0].stage != "up"):
        return False
    return not any(_after(a, nests) & b.writes() for member in members for a, b in ((nest, member), (member, nest)))


def _after(nest: Nest, nests: list[Nest]) -> set[Buffer]:
    """Every buffer that has to be written before the nest can run."""
    found = nest.reads()
    for other in reversed(nests):
        if other.writes() & found:
            found |= other.reads()
    return found


def _merged(members: list[Nest], schedule: Schedule) -> list[Nest]:
    first = members[0]
    *outer, columns = _points(first)
    if not any(_row_sum(member) is not None for member in members):
        return [replace(first, body=tuple(store for member in members for store in member.stores()))]
    # A row is wider than a block, so each block stores the sum of its own columns, and the reader adds those.
    old = columns.axis
    each_part, within = in_parts(old, block_size(old, schedule.tiling(first.stage)), Role.cols)
    part, column = each_part.axis, within.axis
    stores: list[Store] = []
    finishers = []
    for member in members:
        summed = _row_sum(member)
        for store in member.stores():
            if summed is None:
                stores.append(store.map(lambda expr: substitute(expr, {old: column})))
                continue
            target, index = store.place.buffer, store.place.args[1:]
            parts = dense(f"{target.name}_parts", F32, *target.shape, part.limit)
            body = substitute(summed.args[0], {old: column})
            stores.append(parts.store((*index, part), Reduce("add", column, (body, within.start, within.stop))))
            each = axis("part", Role.whole, part.limit)
            total = reduce("add", each, parts.load(*index, each))
            finish = Store(store.place, rewrite(store.value, {summed: total}.get))  # type: ignore[arg-type]
            finishers.append(Nest(member.ranges, (finish,), "sum" if target.kind == "output" else ""))
    ranges = (*outer, each_part, within)
    return [Nest(ranges, tuple(stores), first.stage), *finishers]
