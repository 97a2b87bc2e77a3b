"""The nests of a group's members become one, which computes what they share once.

    forall %row, %col: store @act[%row, %col] = f(product)          forall %row, %part, %col in that part:
    forall %row: store @sum[%row] = reduce %col: f(product)    =>     store @act[%row, %col] = f(product)
                                                                      store @sum_parts[%row, %part] = reduce %col ...

A tile holds only some of a row's columns, so a sum in an epilogue is stored in parts, and its readers add those.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from moec.ir.dtype import F32
from moec.ir.expr import Expr, rewrite, substitute, walk
from moec.ir.kernel import Buffer, Nest, Range, Reduce, Role, Store, axis, dense, in_parts, reduce, span
from moec.ir.schedule import Schedule
from moec.passes.kernel.nests import Names, inline, moved, stores_of
from moec.passes.kernel.split_k import finisher
from moec.passes.tile.tile import block_size


def merge(members: Sequence[Nest], choices: Sequence[Nest], schedule: Schedule, names: Names) -> list[Nest]:
    """The group's nest, and then those that finish its sums. `choices` run over its leading axes alone."""
    known: dict[Buffer, Store] = {}
    inlined = []
    for member in (*choices, *members):
        inlined.append(inline(member, known))
        known |= stores_of(inlined[-1])
    # What needs no product is stored last, so that its values are not live during the products' loops.
    choices, members = inlined[: len(choices)], sorted(inlined[len(choices) :], key=lambda nest: not _multiplies(nest))
    ranges = max(map(_points, members), key=len)
    leading = tuple(item.axis for item in ranges[:2])
    chosen = tuple(moved(store, leading) for nest in choices for store in nest.stores())
    if any(_epilogue_sum(member) is not None for member in members):
        return _with_partial_sums(members, ranges, schedule, names)
    return [Nest(ranges, (*(store for member in members for store in member.stores()), *chosen), members[0].problem)]


def as_prologue(nest: Nest) -> Nest:
    """A row kernel's reductions as loops, which suit a block of any height."""

    def rule(node: Expr) -> Expr | None:
        if not isinstance(node, Reduce) or node.var.role != Role.whole or node.var.limit != nest.problem.cols:  # type: ignore[union-attr]
            return None
        streamed = node.var.replace(role=Role.depth)
        return Reduce(node.op, streamed, (substitute(node.args[0], {node.var: streamed}), *node.args[1:]))

    return nest.map(partial(rewrite, rule=rule))


def _multiplies(nest: Nest) -> bool:
    return any(isinstance(node, Reduce) and node.var.role == Role.depth for node in walk(*nest.exprs()))


def _epilogue_sum(nest: Nest) -> Reduce | None:
    return next((node for node in walk(*nest.exprs()) if isinstance(node, Reduce) and node.var.role == Role.cols), None)


def _points(nest: Nest) -> tuple[Range, ...]:
    summed = _epilogue_sum(nest)
    return nest.ranges if summed is None else (*nest.ranges, span(summed.var))


def _with_partial_sums(
    members: Sequence[Nest], ranges: tuple[Range, ...], schedule: Schedule, names: Names
) -> list[Nest]:
    problem, (*outer, columns) = members[0].problem, ranges
    assert problem is not None
    old = columns.axis
    each_part, within = in_parts(old, block_size(old, schedule.tiling(problem)), Role.cols)
    part, column = each_part.axis, within.axis
    stores: list[Store] = []
    finishers = []
    for member in members:
        summed = _epilogue_sum(member)
        for store in member.stores():
            if summed is None:
                stores.append(store.map(lambda expr: substitute(expr, {old: column})))
                continue
            target, index = store.place.buffer, store.place.args[1:]
            parts = dense(names(f"{target.name}_parts"), F32, *target.shape, part.limit)
            body = substitute(summed.args[0], {old: column})
            stores.append(parts.store((*index, part), Reduce("add", column, (body, within.start, within.stop))))
            each = axis("part", Role.whole, part.limit)
            finishers.append(finisher(member, store, {summed: reduce("add", each, parts.load(*index, each))}))
    return [replace(members[0], ranges=(*outer, each_part, within), body=tuple(stores)), *finishers]
