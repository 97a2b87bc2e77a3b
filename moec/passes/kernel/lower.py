"""Graph to kernels: a loop nest for each group.

    %rows = permute(%x, %order)                   forall %tile, %row in that tile, %col:
    %g = grouped_gemm(%rows, %w, %order)    =>      store @act[%row, %col] =
    %act = map(%g) { silu(%g) }                       silu(reduce %k: @x[@slot_of[%row] / k, %k] * @w[expert, %col, %k])

Each op is first written as a nest that stores its own buffer. One that fusion did not store is then substituted into
its readers, which is how a permutation becomes an index and an activation an epilogue.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from moec.ir import graph as g
from moec.ir.dtype import F8, F32, I32, I64, DType
from moec.ir.expr import ONE, TRUE, ZERO, Expr, Var, cast, const, equal, evaluate, maximum, minimum, substitute, where
from moec.ir.graph import ROW, TOKEN, Dim, Op
from moec.ir.kernel import (
    TOKENS,
    Axis,
    Buffer,
    Kernel,
    Nest,
    Program,
    Range,
    Role,
    Store,
    View,
    axis,
    dense,
    in_parts,
    one_each,
    reduce,
    span,
    token_axis,
    token_count,
)
from moec.ir.problem import Kind, Problem
from moec.ir.schedule import Schedule
from moec.passes.fusion.describe import outer_factors
from moec.passes.fusion.fuse import Fusion
from moec.passes.fusion.groups import Group
from moec.passes.kernel import dequantise
from moec.passes.kernel.counting_sort import Rows, chunk_range, sorted_rows, unsorted_rows
from moec.passes.kernel.merge import as_prologue, merge
from moec.passes.kernel.nests import Names, in_order, inline, inline_unscheduled, live, stores_of
from moec.passes.kernel.top_k import top_k


@dataclass(frozen=True)
class Storage:
    """The buffer that a value is stored in. With `stacked`, it is one half of it along that dimension."""

    name: str
    dtype: DType
    stacked: int | None = None
    half: int = 0


def lower(
    fusion: Fusion,
    inputs: Mapping[str, View],
    outputs: Mapping[str, Storage],
    dtype: DType,
    max_tokens: int,
    schedule: Schedule,
    keep_packed: bool = False,
    warp: int = 0,
) -> Program[Kernel]:
    """`outputs`, unless it is empty, says where each result goes, in the order that the program gives them.

    `warp` is how many of a GPU's threads can reduce with no barrier.
    """
    graph, lowering = fusion.values.graph, _Lowering(fusion, inputs, outputs, dtype, max_tokens, schedule, warp)
    for op in graph.ops:
        if keep_packed and isinstance(op, g.Decode):
            stored = (lowering.views[operand] for operand in op.operands)
            lowering.views[op] = View(dequantise.whole(graph.names[op], list(map(_size, op.dims)), op.format, *stored))
    written = [(op, nest) for op in graph.ops for nest in lowering.nests(op)]
    owners = [op for op, nest in written if nest.problem]
    kept = list(zip(owners, inline_unscheduled(nest for _, nest in written), strict=True))
    nests: list[Nest] = []
    for op, nest in kept:
        if (group := lowering.groups.get(op)) is None:
            nests.append(nest)  # a step of the sort
        elif op is group.members[-1]:
            nests += lowering.merged(group, dict(kept))
    return Program(
        inputs=tuple(dict.fromkeys(view.buffer for view in inputs.values())),
        outputs=tuple(dict.fromkeys(lowering.views[graph.results[name]].buffer for name in outputs or graph.results)),
        kernels=one_each(live(inline_unscheduled(in_order(nests)))),
        max_tokens=max_tokens,
    )


def storage_type(element: g.Element, model: DType, output: bool) -> DType:
    # Ids leave as int64, which is what torch's own indexing takes.
    return {"model": model, "f32": F32}.get(element, I64 if output else I32)


class _Lowering:
    rows: Rows

    def __init__(
        self,
        fusion: Fusion,
        inputs: Mapping[str, View],
        outputs: Mapping[str, Storage],
        dtype: DType,
        max_tokens: int,
        schedule: Schedule,
        warp: int,
    ) -> None:
        self.warp = warp
        self.fusion, self.dtype, self.max_tokens, self.schedule = fusion, dtype, max_tokens, schedule
        self.graph = graph = fusion.values.graph
        self.tokens, self.sorts, self.stored = token_count(max_tokens), schedule.sorts, fusion.values.stored
        # A product or a combine has one group, and so has a stored value. Other ops may have several.
        self.groups = {op: group for group in fusion.groups for op in group.work if not isinstance(op, g.Sort)}
        self.order = {dim: n for n, dim in enumerate(dict.fromkeys(dim for op in graph.ops for dim in op.dims), 1)}
        self.views: dict[Op, View] = {op: inputs[name] for name, op in graph.inputs.items()}
        self.names = Names([*graph.names.values(), *(one.name for one in outputs.values())])
        self.scales: dict[Op, Buffer] = {}
        self.storage = self.paired_rows() | {graph.results[name]: where for name, where in outputs.items()}

    def problem(self, op: Op) -> Problem:
        return self.fusion.groups[self.groups[op]]

    def merged(self, group: Group, nests: Mapping[Op, Nest]) -> list[Nest]:
        prologue: dict[Buffer, Store] = {}
        for op in group.recomputed:
            prologue |= stores_of(inline(as_prologue(nests[op]), prologue))
        # An unsorted product may hold the choice of its own expert, which has an element for each of its rows.
        choices = [op for op in group.members if op.dims[:1] != group.points[:1]] if ROW in group.points else []
        parts = [
            [inline(nests[op], prologue) for op in ops]
            for ops in ([*filter(lambda op: op not in choices, group.members)], choices)
        ]
        first, *finishers = merge(parts[0], parts[1], self.schedule, self.names)
        if not self.sorts and ROW in group.points and self.fusion.groups[group].kind == Kind.grouped_gemm:
            first = self.over_all_slots(first)
        return [first, *finishers]

    def over_all_slots(self, nest: Nest) -> Nest:
        """A block takes all of a token's slots for a few columns, as it does where it also combines them."""
        token, slot, *rest = nest.ranges
        axes: dict[Var, Axis] = {token.axis: token_axis(self.max_tokens), slot.axis: slot.axis.replace(role=Role.whole)}
        ranges = (*(replace(item, axis=axes[item.axis]) for item in (token, slot)), *rest)
        return replace(nest.map(partial(substitute, values=dict(axes))), ranges=ranges)

    def paired_rows(self) -> dict[Op, Storage]:
        """Where two products are added and their weights are one tensor's halves, stack their other operands too."""
        paired: dict[Op, Storage] = {}
        for op in self.graph.ops if self.sorts else ():
            if not isinstance(op, g.Map) or list(map(type, op.operands)) not in ([g.Linear] * 2, [g.GroupedGemm] * 2):
                continue
            rows = [product.operands[0] for product in op.operands]
            weights = [product.operands[1] for product in op.operands]
            weights = [weight.operands[0] if isinstance(weight, g.Decode) else weight for weight in weights]
            halves = [self.views[weight] for weight in weights if weight in self.views]
            scratch = all(one in self.stored and one not in self.graph.results.values() for one in rows)
            stacked = len(halves) == 2 and halves[0].buffer == halves[1].buffer and halves[0].half != halves[1].half
            if scratch and stacked and rows[0] is not rows[1] and rows[0].type == rows[1].type:
                name, dtype = self.graph.names[rows[0]], storage_type(rows[0].type.element, self.dtype, False)
                paired |= {one: Storage(name, dtype, 1, view.half) for one, view in zip(rows, halves, strict=True)}
        return paired

    def read(self, op: Op, *index: Expr, guard: Expr = TRUE) -> Expr:
        if isinstance(op, g.Decode) and op not in self.views:
            return dequantise.weight(op.format, [self.views[operand] for operand in op.operands], index, guard)
        if isinstance(op, g.Quantize):
            if op in self.scales:
                return dequantise.stored_activation(self.views[op], self.scales[op], op.group, index, guard)
            return dequantise.activation(partial(self.read, op.operands[0]), op.group, _size(op.dims[1]), index, guard)
        value: Expr = self.views[op].load(*index, guard=guard)
        if value.dtype == I64:
            # Saturate, so that a huge id stays out of range instead of wrapping into it.
            value = minimum(maximum(value, -1), 2**31 - 1)
        return cast(value, F32 if value.dtype.floating else I32)

    def nests(self, op: Op) -> tuple[Nest, ...]:
        if isinstance(op, g.Input | g.Decode) or (isinstance(op, g.Quantize) and op not in self.stored):
            return ()
        if isinstance(op, g.Sort):
            ids = op.operands[0]
            shape = (lambda t, j: self.read(ids, t, j), _size(ids.dims[1]), op.experts, self.tokens, self.max_tokens)
            # Routing has three launches to spend. Where the router takes one, the scatter's blocks scan for themselves.
            spare = self.schedule.fuse_logits or all(one.kind != Kind.router for one in self.fusion.problems)
            scans = spare and chunk_range(self.schedule, self.tokens, self.max_tokens).axis.limit > 1
            sort = self.schedule, self.fusion.sort, scans, self.names
            self.rows = sorted_rows(*shape, *sort) if self.sorts else unsorted_rows(*shape)
            return self.rows.nests
        ranges: list[Range] = []
        sizes: list[Expr] = []
        at: dict[Dim, tuple[Expr, ...]] = {}
        for dim in op.dims:
            if dim == ROW:
                ranges += self.rows.ranges
                sizes += self.rows.shape
                at[dim] = self.rows.index
            else:
                ranges.append(span(self.axis(op, dim), self.tokens if dim == TOKEN else None))
                sizes.append(ranges[-1].stop)
                at[dim] = (ranges[-1].axis,)
        if isinstance(op, g.Outer | g.GroupedOuter):
            ranges.sort(key=lambda item: (Role.unit, Role.rows, Role.cols).index(item.axis.role))
        problem = self.problem(op) if op in self.stored else None
        # An epilogue that quantises takes a group of columns at a time, and so must the values stored beside it.
        for codes in [one for one in self.groups[op].members if isinstance(one, g.Quantize)][:1] if problem else ():
            if op.dims == codes.dims:
                ranges[-1:] = in_parts(ranges[-1].axis, codes.group, Role.whole)
                at[op.dims[-1]] = (ranges[-1].axis,)
        place = self.allocate(op, sizes).load(*_index(op, at))
        if isinstance(op, g.Quantize):
            self.scales[op] = dense(self.names(f"{place.buffer.name}_scale"), F32, *sizes[:-1], ranges[-2].axis.limit)
            stores = dequantise.quantized(self.read(op.operands[0], *place.index), place, self.scales[op], *ranges[-2:])
        else:
            stores = (Store(place, cast(self.value(op, at), place.dtype)),)
        return (Nest(tuple(ranges) or (span(axis("one", Role.unit, 1)),), stores, problem),)

    def axis(self, op: Op, dim: Dim) -> Axis:
        """The axis of one of a value's own dimensions."""
        if dim == TOKEN:
            return token_axis(self.max_tokens)
        if isinstance(op, g.Outer | g.GroupedOuter):
            sides = [side for factor in outer_factors(op) for side in factor.dims[1:]]
            return self.over(dim, Role.unit if dim not in sides else Role.cols if dim == sides[-1] else Role.rows)
        if dim in self.fusion.values.slots or (op in self.stored and self.problem(op).kind == Kind.row):
            return self.over(dim, Role.whole)
        return self.over(dim, Role.cols if dim == op.dims[-1] else Role.unit)

    def over(self, dim: Dim, role: Role) -> Axis:
        return axis(dim.name, role, _size(dim), self.order[dim])

    def allocate(self, op: Op, sizes: list[Expr]) -> View:
        output = op in self.graph.results.values()
        dtype = F8 if isinstance(op, g.Quantize) else storage_type(op.type.element, self.dtype, output)
        where = self.storage.get(op) or Storage(self.graph.names[op], dtype)
        shape = (
            (sizes or [ONE]) if where.stacked is None else [*sizes[: where.stacked], const(2), *sizes[where.stacked :]]
        )
        buffer = dense(where.name, where.dtype, *shape, kind="output" if output else "scratch")
        self.views[op] = View(replace(buffer, stacked=where.stacked), where.half)
        return self.views[op]

    def value(self, op: Op, at: Mapping[Dim, tuple[Expr, ...]]) -> Expr:
        """The op's element at the given point."""
        read, point, first = self.read, _index(op, at), op.operands[0]
        match op:
            case g.Linear():
                depth = self.over(first.dims[1], Role.depth)
                weight = read(op.operands[1], *_index(op.operands[1], {**at, first.dims[1]: (depth,)}))
                return reduce("add", depth, read(first, point[0], depth) * weight)
            case g.Map():
                values = [read(operand, *_index(operand, at)) for operand in op.operands]
                return substitute(op.body, dict(zip(op.arguments, values, strict=True)))
            case g.Reduce():
                roles = {Kind.row: Role.whole, Kind.sum: Role.depth}  # elsewhere, it is in a product's epilogue
                long = self.fusion.values.is_long_reduce(op)
                over = self.over(op.over, roles.get(self.problem(op).kind, Role.cols) if long else Role.whole)
                return reduce(
                    {"sum": "add"}.get(op.kind, op.kind), over, read(first, *_index(first, {**at, op.over: (over,)}))
                )
            case g.TopK():
                # A product's block chooses for one token, and its weights wait for the result.
                warp = self.warp if self.problem(op).kind == Kind.gather_gemm else 0
                choice = self.over(first.dims[1], Role.whole)
                return top_k(lambda e: read(first, point[0], e), choice, op.k, op.groups, point[1], warp)
            case g.Take():
                chosen = read(op.operands[1], *_index(op.operands[1], at))
                position, dim = next((n, dim) for n, dim in enumerate(first.dims) if dim.name == op.dim)
                inside = (chosen >= 0) & (chosen < self.views[first].buffer.shape[position])
                taken = read(first, *_index(first, {**at, dim: (where(inside, chosen, 0),)}))
                missing = 0 if taken.dtype.floating else -1
                return where(inside, taken, missing if op.past is None else where(chosen < 0, missing, op.past))
            case g.Permute():
                per_slot = first.dims == op.operands[1].operands[0].dims
                return read(first, self.rows.token, *([self.rows.slot] if per_slot else point[len(self.rows.index) :]))
            case g.Spread():
                return read(first, self.rows.expert, *point[len(self.rows.index) :])
            case g.GroupedGemm():
                depth = self.over(first.dims[1], Role.depth)
                index = {**at, op.operands[1].dims[0]: (self.rows.expert,), first.dims[1]: (depth,)}
                weight = read(op.operands[1], *_index(op.operands[1], index), guard=self.rows.used)
                return reduce("add", depth, read(first, *self.rows.index, depth) * weight)
            case g.Combine():
                # A resident row leaves no room for all of its slots at once.
                slot = self.over(
                    op.operands[1].operands[0].dims[1], Role.unit if self.problem(op).kind == Kind.row else Role.whole
                )
                row, used = self.rows.locate(point[0], slot)
                if self.sorts and first.operands and first not in self.stored:  # inlined, it has no one load to guard
                    row = tuple(where(used, part, 0) for part in row)
                term = read(first, *row, point[1], guard=used if self.sorts else TRUE)
                for gates in op.operands[2:]:
                    term *= read(gates, point[0], slot)
                return reduce("add", slot, where(used, term, 0.0))
            case g.Expand():
                e, earlier = self.over(first.dims[0], Role.whole), axis("earlier", Role.unit, _size(first.dims[0]))
                end = reduce("add", earlier, where(earlier <= e, minimum(maximum(read(first, earlier), 0), 2**19), 0))
                return reduce("add", e, cast(end <= point[0], I32))
            case g.Slice():
                source = at[Dim(op.into, op.size)][0] * op.step + op.start
                return read(first, *_index(first, {**at, op.over: (source,)}))
            case g.Pad():
                offset = at[Dim(op.into, op.size)][0] - op.start
                source = minimum(maximum(offset, 0) // op.step, _size(op.over) - 1)
                element = read(first, *_index(first, {**at, op.over: (source,)}))
                return where(equal(source * op.step, offset), element, 0.0)
            case g.Broadcast():
                return read(first, *point[:-1])
            case g.Put():
                slots = [const(slot) for slot in range(_size(first.dims[1]))]
                hits = [(equal(read(op.operands[1], point[0], j), point[1]), read(first, point[0], j)) for j in slots]
                head, *rest = (where(hit, value, 0.0) for hit, value in hits)
                return sum(rest, head)
            case g.Unpermute():
                row, used = self.rows.locate(*point)
                return where(used, read(first, *(where(used, part, 0) for part in row)), 0.0)
            case g.Outer() | g.GroupedOuter():
                if isinstance(op, g.Outer):
                    depth, start, stop = token_axis(self.max_tokens, Role.depth), ZERO, self.tokens
                else:
                    assert self.rows.first is not None
                    depth = axis("row", Role.depth, evaluate(self.rows.shape[0], {TOKENS: self.max_tokens}))
                    start, stop = self.rows.first(point[0]), self.rows.first(point[0] + 1)
                a, *b = (
                    read(factor, depth, *(at[side][0] for side in factor.dims[1:])) for factor in outer_factors(op)
                )
                return reduce("add", depth, a * b[0] if b else a, start, stop)
        raise NotImplementedError(type(op))


def _size(dim: Dim) -> int:
    assert dim.size is not None
    return dim.size


def _index(op: Op, at: Mapping[Dim, tuple[Expr, ...]]) -> tuple[Expr, ...]:
    """In memory, a scalar is a vector of one element."""
    return tuple(part for dim in op.dims for part in at[dim]) or (ZERO,)
