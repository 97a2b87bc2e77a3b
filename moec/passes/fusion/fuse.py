"""Fusion by cost: the groups that a graph runs as, and the problem of each.

    %act = map(%g, %u) { ... }                     %act is stored, or else the products behind it would run once for
    %total = reduce(map(%act) { %act * %act })     the sum and again for the quotient. The sum and the quotient are one
    %normed = map(%act, %total) { ... }            group, which keeps its row resident

Invariant: each product and each combine is computed by exactly one group.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from moec.ir import graph as g
from moec.ir.dtype import DType
from moec.ir.graph import Graph, Op
from moec.ir.problem import GROUPED_KINDS, SORT_KINDS, Kind, Problem
from moec.passes.fusion.describe import Describer
from moec.passes.fusion.groups import Group, Grouping
from moec.passes.fusion.materialise import Materialised

_LIGHT = (Kind.row, Kind.sum, Kind.map)


@dataclass(frozen=True, eq=False)
class Fusion:
    values: Materialised
    groups: Mapping[Group, Problem]
    sort: Mapping[Kind, Problem]  # the steps of the counting sort, if there is one
    riders: frozenset[Problem]  # so light that they join a launch that is there anyway, if their dependences allow

    @cached_property
    def problems(self) -> tuple[Problem, ...]:
        return tuple(dict.fromkeys((*self.groups.values(), *self.sort.values())))


def fuse(graph: Graph, sorts: bool, prologues: bool, model: DType, dtypes: Mapping[str, DType]) -> Fusion:
    """Without `sorts`, each slot is its own row. With `prologues`, a product may repeat light work to save a launch."""
    pinned: set[Op] = set()
    while cuts := _cuts(grouping := Grouping(Materialised(graph, sorts, pinned))):
        pinned |= cuts
    describer = Describer(grouping, model, dtypes)
    if not sorts:
        _select_in_place(grouping, describer)
    problems = describer.shared_problems()
    riders = set(problems.values()) - {one for group, one in problems.items() if not _rides(group, one, prologues)}
    if prologues:
        for group in (group for group, problem in problems.items() if problem in riders and problem.kind in _LIGHT):
            _into_prologue(group, grouping, problems)
    steps = SORT_KINDS if sorts and graph.sort else ()
    sort = {kind: Problem(kind, model, describer.routing) for kind in steps}
    return Fusion(grouping.values, problems, sort, frozenset(riders))


def _cuts(grouping: Grouping) -> set[Op]:
    """Values to store, so that a product or a combine that several groups compute is left to one."""
    for op in reversed(grouping.values.graph.ops):
        if isinstance(op, g.Linear | g.GroupedGemm | g.Combine):
            readers = [group for group in grouping.groups if op in group.work]
            if len(readers) > 1:
                return {_cheapest_cut(op, readers, grouping)}
    return set()


def _cheapest_cut(source: Op, readers: list[Group], grouping: Grouping) -> Op:
    """Of the values that every path from the source to the readers goes through: the narrowest, and then the last."""
    users, best = grouping.values.graph.users, source
    shared = set.intersection(*(group.work for group in readers))
    pending = set(users[source])  # the ops that wait for a value that derives from the source
    while pending:
        op = min(pending, key=grouping.position.__getitem__)
        if op not in shared or not isinstance(op, g.Map) or op.dims != source.dims:
            break
        if len(pending) == 1 and (op.element == "model" or best.type.element != "model"):
            best = op
        pending = pending - {op} | set(users[op])
    return best


def _select_in_place(grouping: Grouping, describer: Describer) -> None:
    """Have each block of the first grouped product choose its own expert, and save the launch that would have.

    That product also stores the choice for later launches, so that no rounding can make them disagree with it.
    """
    if (sort := grouping.values.graph.sort) is None:
        return
    slots = sort.operands[0].dims
    selects = [one for one in grouping.groups if describer.kind(one) == Kind.select and one.points == slots]
    for producer in (one for one in grouping.groups if describer.kind(one) == Kind.gather_gemm):
        # Nothing that the product or a choice waits for may itself wait for a choice.
        earlier = set().union(*(grouping.before(one) for one in (producer, *selects))) - set(selects)
        waits = any(not grouping.before(one).isdisjoint(selects) for one in earlier)
        if producer not in earlier and not waits:
            for select in selects:
                grouping.absorb(producer, select)
            return


def _rides(group: Group, problem: Problem, prologues: bool) -> bool:
    if not group.members[0].type.per_token or group.has(g.Combine):
        return False
    of_inputs = group.points[0] == g.TOKEN and all(isinstance(op, g.Input) for op in group.reads)
    return (problem.kind in (Kind.quantize, Kind.sum) and of_inputs) or (problem.kind in _LIGHT and prologues)


def _into_prologue(light: Group, grouping: Grouping, problems: Mapping[Group, Problem]) -> None:
    """Where light work has no launch to ride in, the products that read it first compute it for themselves."""
    readers = [group for group in grouping.groups if not group.reads.isdisjoint(light.members)]
    first = [group for group in readers if grouping.before(group) <= {light, *grouping.before(light)}]
    products = [group for group in first if problems[group].kind in (Kind.router, Kind.gemm, *GROUPED_KINDS)]
    if not products or light.recomputed or grouping.values.deep.intersection(light.members):
        return
    launch = min((problems[group] for group in products), key=lambda problem: problem.kind != Kind.router)
    for group in (group for group in readers if problems[group] is launch):
        group.recomputed += light.members
        group.remote |= light.reads
