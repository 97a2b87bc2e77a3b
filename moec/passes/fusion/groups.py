"""Stored values that one loop nest computes together.

    %g = grouped_gemm(...)
    %act = map(%g) { silu(%g) }             stored
    %saved = map(%g) { %g }                 stored     =>    one group, which computes %g once
    %total = reduce(%act) {kind = "sum"}    stored

Members of a group run over the same points, and read each other only at the point in hand. No path leaves a group
and comes back to it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import combinations

from moec.ir import graph as g
from moec.ir.graph import Dim, Op
from moec.passes.fusion.materialise import Materialised

MOST_RESIDENT = 16384  # elements of a row that a block can keep in registers
LOW_RANK = 64  # a product at most this wide, or this deep, is small beside an expert's own
_MOST_IN_EPILOGUE = 6  # tensors of the result's size; more would not fit beside the accumulator


@dataclass(eq=False)
class Group:
    members: list[Op]  # in the graph's order
    points: tuple[Dim, ...]  # the dimensions that its nest runs over; a reduction counts with its operand's
    work: set[Op]  # every op that it computes
    local: set[Op]  # stored values and inputs that it reads at the point in hand
    remote: set[Op]  # and those that it reads elsewhere, as a product or a gather does
    recomputed: list[Op] = field(default_factory=list)  # another group's members, computed again in a prologue

    @property
    def reads(self) -> set[Op]:
        return (self.local | self.remote) - {*self.members, *self.recomputed}

    @property
    def wide_reads(self) -> set[Op]:
        return {op for op in self.local - set(self.members) if op.dims == self.points}

    def has(self, *kinds: type[Op]) -> bool:
        return any(isinstance(op, kinds) for op in self.work)


class Grouping:
    """Starts with a group for each stored value, and merges them wherever that saves work or traffic."""

    def __init__(self, values: Materialised) -> None:
        self.values = values
        self.position = {op: n for n, op in enumerate(values.graph.ops)}
        self.groups = [self._alone(op) for op in values.graph.ops if op in values.stored]
        self.owner = {group.members[0]: group for group in self.groups}
        for rule in (self._share_a_product, self._share_a_row, self._is_epilogue, self._read_the_same_rows):
            self._merge_all(rule)

    def products(self, group: Group) -> list[Op]:
        return sorted(self.values.products(group.work), key=self.position.__getitem__)

    def sums(self, group: Group) -> list[Op]:
        return [op for op in group.members if self.values.is_long_reduce(op)]

    def before(self, group: Group, skipped: Group | None = None) -> set[Group]:
        """Every group that has to run first. `skipped` is left out, unless a third one needs it."""
        found: set[Group] = set()
        stack = [other for other in self._owners(group.reads) if other is not skipped]
        while stack:
            if (other := stack.pop()) not in found:
                found.add(other)
                stack += self._owners(other.reads)
        return found

    def absorb(self, producer: Group, joiner: Group) -> None:
        producer.members = sorted((*producer.members, *joiner.members), key=self.position.__getitem__)
        producer.work, producer.local, producer.remote = (
            producer.work | joiner.work,
            producer.local | joiner.local,
            producer.remote | joiner.remote,
        )
        self.owner |= dict.fromkeys(joiner.members, producer)
        self.groups.remove(joiner)

    def _owners(self, values: Iterable[Op]) -> list[Group]:
        return [self.owner[op] for op in values if op in self.owner]

    def _alone(self, root: Op) -> Group:
        reads: dict[bool, set[Op]] = {True: set(), False: set()}
        seen: set[tuple[Op, bool]] = set()
        in_place = (g.Map, g.Broadcast, g.Quantize, g.Reduce)
        stack = [(operand, isinstance(root, in_place)) for operand in root.operands]
        while stack:
            op, local = item = stack.pop()
            if op in self.values.stored or isinstance(op, g.Input):
                reads[local].add(op)
            elif item not in seen:
                seen.add(item)
                stack += [(operand, local and isinstance(op, g.Map | g.Broadcast)) for operand in op.operands]
        points = root.operands[0].dims if self.values.is_long_reduce(root) else root.dims
        return Group([root], points, {root, *self.values.work(*root.operands)}, reads[True], reads[False])

    def _merge_all(self, rule: Callable[[Group, Group], bool]) -> None:
        """`rule` says whether its first group should take in its second."""
        merged = True
        while merged:
            merged = False
            for pair in combinations([group for group in self.groups if self._is_wide(group)], 2):
                if pair[0].points == pair[1].points and all(self.owner[one.members[0]] is one for one in pair):
                    for producer, joiner in (pair, pair[::-1]):
                        if rule(producer, joiner) and self._may_merge(producer, joiner):
                            self.absorb(producer, joiner)
                            merged = True
                            break

    def _is_wide(self, group: Group) -> bool:
        root = group.members[0]
        wide = len(group.points) == 2 and group.points[1] not in self.values.short
        return wide and root.type.per_token and root not in self.values.deep

    def _may_merge(self, a: Group, b: Group) -> bool:
        quantised = {op.group for op in a.work | b.work if isinstance(op, g.Quantize) and op in self.values.stored}
        if len(quantised) > 1 or (quantised and self.sums(a) + self.sums(b)):
            return False  # each cuts the columns into parts of its own
        return not any(
            reader.remote.intersection(writer.members) or writer in self.before(reader, skipped=writer)
            for reader, writer in ((a, b), (b, a))
        )

    def _reads_sum_of(self, reader: Group, writer: Group) -> bool:
        return not reader.local.isdisjoint(self.sums(writer))

    def _share_a_product(self, a: Group, b: Group) -> bool:
        mine, theirs = self.products(a), self.products(b)
        if not mine or not theirs or self._reads_sum_of(a, b) or self._reads_sum_of(b, a):
            return False
        # Low-rank products of one operand cost little more together than each does alone.
        narrow = (a.points[1].size or 0) * len({*mine, *theirs}) <= 2 * LOW_RANK
        return not set(mine).isdisjoint(theirs) or (narrow and len({op.operands[0] for op in mine + theirs}) == 1)

    def _fits_a_row(self, *groups: Group) -> bool:
        plain = not any(self.products(group) or group.has(g.Quantize) for group in groups)
        return plain and (groups[0].points[1].size or 0) <= MOST_RESIDENT

    def _share_a_row(self, reader: Group, writer: Group) -> bool:
        """A value that needs its row's sum keeps the row resident, and does not read it a second time."""
        return self._reads_sum_of(reader, writer) and self._fits_a_row(reader, writer)

    def _is_epilogue(self, producer: Group, joiner: Group) -> bool:
        if not self.products(producer) or self.products(joiner) or joiner.has(g.Combine):
            return False
        sums = self.sums(joiner)
        # A tile holds part of a row, so it can give a partial sum, and cannot use the whole one.
        if sums and not (self.values.sorts and all(isinstance(op, g.Reduce) and op.kind == "sum" for op in sums)):
            return False
        if any(self._reads_sum_of(a, b) for a, b in ((joiner, joiner), (joiner, producer), (producer, joiner))):
            return False
        tensors = {
            op for one in (producer, joiner) for op in (*one.members, *one.wide_reads) if op.dims == producer.points
        }
        return len(tensors) <= _MOST_IN_EPILOGUE and _share_data(producer, joiner)

    def _read_the_same_rows(self, producer: Group, joiner: Group) -> bool:
        return bool(self.sums(producer)) and self._fits_a_row(producer, joiner) and _share_data(producer, joiner)


def _share_data(a: Group, b: Group) -> bool:
    """Whether running together saves reading a tensor."""
    return bool(a.wide_reads & {*b.wide_reads, *b.members} or b.wide_reads.intersection(a.members))
