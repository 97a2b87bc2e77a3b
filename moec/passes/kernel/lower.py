"""Graph to kernels: each op becomes one nest that writes its own buffer. `fuse` then removes most of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from moec.ir import graph as g
from moec.ir.dtype import F8, F32, I32, I64, DType
from moec.ir.expr import ONE, TRUE, ZERO, Expr, cast, const, equal, evaluate, maximum, minimum, substitute, where
from moec.ir.graph import ROW, TOKEN, Dim, Graph, Op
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
    reduce,
    span,
)
from moec.ir.schedule import Schedule
from moec.passes.kernel import dequantise
from moec.passes.kernel.counting_sort import Rows, sorted_rows, unsorted_rows
from moec.passes.kernel.materialise import place, short_dims
from moec.passes.kernel.top_k import top_k


@dataclass(frozen=True)
class Home:
    """The buffer that a value is stored in, which it may share with another: see `View`."""

    name: str
    dtype: DType
    at: int | None = None
    half: int = 0


def lower(
    graph: Graph,
    inputs: Mapping[str, View],
    outputs: Mapping[str, Home],
    dtype: DType,
    max_tokens: int,
    schedule: Schedule,
    keep_packed: bool = False,
) -> Program[Kernel]:
    lowering = _Lowering(graph, inputs, outputs, dtype, max_tokens, schedule)
    for op in graph.ops:
        if keep_packed and isinstance(op, g.Decode):
            stored = (lowering.views[operand] for operand in op.operands)
            lowering.views[op] = View(dequantise.whole(graph.names[op], list(map(_size, op.dims)), op.format, *stored))
    nests = [nest for op in graph.ops for nest in lowering.nests(op)]
    return Program(
        inputs=tuple(dict.fromkeys(view.buffer for view in inputs.values())),
        outputs=tuple(dict.fromkeys(lowering.views[op].buffer for op in graph.results.values())),
        kernels=tuple(Kernel(next(nest.stores()).place.buffer.name, (nest,)) for nest in nests),
        max_tokens=max_tokens,
    )


def token_count(max_tokens: int) -> Expr:
    return ONE if max_tokens == 1 else TOKENS


def storage_type(element: g.Element, model: DType, output: bool) -> DType:
    # Ids leave as int64, which is what torch's own indexing takes.
    return {"model": model, "f32": F32}.get(element, I64 if output else I32)


class _Lowering:
    rows: Rows

    def __init__(
        self,
        graph: Graph,
        inputs: Mapping[str, View],
        outputs: Mapping[str, Home],
        dtype: DType,
        max_tokens: int,
        schedule: Schedule,
    ) -> None:
        self.graph, self.dtype, self.max_tokens, self.schedule = graph, dtype, max_tokens, schedule
        self.tokens = token_count(max_tokens)
        self.sorts = schedule.family != "decode"
        self.stages = place(graph, self.sorts)
        self.views: dict[Op, View] = {op: inputs[name] for name, op in graph.inputs.items()}
        self.short = short_dims(graph)
        # An epilogue that quantises takes a group of columns at a time, and so must those that it may merge with.
        self.groups = {(op.dims, stage): op.group for op, stage in self.stages.items() if isinstance(op, g.Quantize)}
        self.scales: dict[Op, Buffer] = {}
        self.homes = self.paired_rows() | {graph.results[name]: home for name, home in outputs.items()}

    def paired_rows(self) -> dict[Op, Home]:
        """Where two products are added and their weights are one tensor's halves, stack their other operands too."""
        homes: dict[Op, Home] = {}
        for op in self.graph.ops if self.sorts else ():
            if not isinstance(op, g.Map) or list(map(type, op.operands)) not in ([g.Linear] * 2, [g.GroupedGemm] * 2):
                continue
            rows = [product.operands[0] for product in op.operands]
            weights = [product.operands[1] for product in op.operands]
            weights = [weight.operands[0] if isinstance(weight, g.Decode) else weight for weight in weights]
            halves = [self.views[weight] for weight in weights if weight in self.views]
            scratch = all(one in self.stages and one not in self.graph.results.values() for one in rows)
            stacked = len(halves) == 2 and halves[0].buffer == halves[1].buffer and halves[0].half != halves[1].half
            if scratch and stacked and rows[0] is not rows[1] and rows[0].type == rows[1].type:
                name, dtype = self.graph.names[rows[0]], storage_type(rows[0].type.element, self.dtype, False)
                homes |= {one: Home(name, dtype, 1, view.half) for one, view in zip(rows, halves, strict=True)}
        return homes

    def read(self, op: Op, *index: Expr, guard: Expr = TRUE) -> Expr:
        if isinstance(op, g.Decode) and op not in self.views:
            codes, scales = (self.views[operand] for operand in op.operands)
            return dequantise.weight(op.format, codes, scales, index, guard)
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
        if isinstance(op, g.Input | g.Decode) or (isinstance(op, g.Quantize) and op not in self.stages):
            return ()
        if isinstance(op, g.Sort):
            ids = op.operands[0]
            shape = (lambda t, j: self.read(ids, t, j), _size(ids.dims[1]), op.experts, self.tokens, self.max_tokens)
            self.rows = sorted_rows(*shape, self.schedule) if self.sorts else unsorted_rows(*shape)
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
        stage = self.stages.get(op, "")
        if group := op.group if isinstance(op, g.Quantize) else self.groups.get((op.dims, stage)):
            ranges[-1:] = in_parts(ranges[-1].axis, group, Role.whole)
            at[op.dims[-1]] = (ranges[-1].axis,)
        place = self.allocate(op, sizes).load(*_index(op, at))
        if isinstance(op, g.Quantize):
            self.scales[op] = dense(f"{place.buffer.name}_scale", F32, *sizes[:-1], ranges[-2].axis.limit)
            stores = dequantise.quantized(self.read(op.operands[0], *place.index), place, self.scales[op], *ranges[-2:])
        else:
            stores = (Store(place, cast(self.value(op, at), place.dtype)),)
        return (Nest(tuple(ranges), stores, stage),)

    def axis(self, op: Op, dim: Dim) -> Axis:
        if dim == TOKEN:
            return axis("token", Role.rows, self.max_tokens)
        if isinstance(op, g.Outer | g.GroupedOuter):
            factors = _factors(op)
            if dim not in (factor.dims[1] for factor in factors):
                return _axis(dim, Role.unit)
            return _axis(dim, Role.cols if dim == factors[-1].dims[1] else Role.rows)
        return _axis(dim, Role.whole if dim.name == "slot" else Role.cols)

    def allocate(self, op: Op, sizes: list[Expr]) -> View:
        output = op in self.graph.results.values()
        dtype = F8 if isinstance(op, g.Quantize) else storage_type(op.type.element, self.dtype, output)
        home = self.homes.get(op) or Home(self.graph.names[op], dtype)
        shape = sizes if home.at is None else [*sizes[: home.at], 2, *sizes[home.at :]]
        buffer = dense(home.name, home.dtype, *shape, kind="output" if output else "scratch")
        self.views[op] = View(buffer, home.at, home.half)
        return self.views[op]

    def value(self, op: Op, at: Mapping[Dim, tuple[Expr, ...]]) -> Expr:
        """The op's element at the given point."""
        read, point, first = self.read, _index(op, at), op.operands[0]
        match op:
            case g.Linear():
                depth = _axis(first.dims[1], Role.depth)
                weight = read(op.operands[1], *_index(op.operands[1], {**at, first.dims[1]: (depth,)}))
                return reduce("add", depth, read(first, point[0], depth) * weight)
            case g.Map():
                values = [read(operand, *_index(operand, at)) for operand in op.operands]
                return substitute(op.body, dict(zip(op.arguments, values, strict=True)))
            case g.Reduce():
                roles = {"up": Role.cols, "down": Role.cols, "sum": Role.depth}
                short = first.dims[1] in self.short
                over = _axis(first.dims[1], Role.whole if short else roles[self.stages[op]])
                return reduce({"sum": "add"}.get(op.kind, op.kind), over, read(first, *point, over))
            case g.TopK():
                return top_k(lambda e: read(first, point[0], e), _size(first.dims[1]), op.k, op.groups, point[1])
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
                return read(first, self.rows.expert, point[-1])
            case g.GroupedGemm():
                depth = _axis(first.dims[1], Role.depth)
                index = {**at, op.operands[1].dims[0]: (self.rows.expert,), first.dims[1]: (depth,)}
                weight = read(op.operands[1], *_index(op.operands[1], index), guard=self.rows.used)
                return reduce("add", depth, read(first, *self.rows.index, depth) * weight)
            case g.Combine():
                slot = _axis(op.operands[1].operands[0].dims[1], Role.whole)
                row, used = self.rows.locate(point[0], slot)
                term = read(first, *row, point[1], guard=used if self.sorts else TRUE)
                for gates in op.operands[2:]:
                    term *= read(gates, point[0], slot)
                return reduce("add", slot, where(used, term, 0.0))
            case g.Expand():
                e, earlier = _axis(first.dims[0], Role.whole), axis("earlier", Role.unit, _size(first.dims[0]))
                end = reduce("add", earlier, where(earlier <= e, minimum(maximum(read(first, earlier), 0), 2**19), 0))
                return reduce("add", e, cast(end <= point[0], I32))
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
                    depth, start, stop = axis("token", Role.depth, self.max_tokens), ZERO, self.tokens
                else:
                    assert self.rows.first is not None
                    depth = axis("row", Role.depth, evaluate(self.rows.shape[0], {TOKENS: self.max_tokens}))
                    start, stop = self.rows.first(point[0]), self.rows.first(point[0] + 1)
                a, *b = (read(factor, depth, *at[factor.dims[1]]) for factor in _factors(op))
                return reduce("add", depth, a * b[0] if b else a, start, stop)
        raise NotImplementedError(type(op))


def _factors(op: Op) -> list[Op]:
    """An outer product's operands. A gathered one goes first, to the side of the tile that has fewer elements."""
    return sorted(
        (one for one in op.operands if not isinstance(one, g.Sort)), key=lambda one: not isinstance(one, g.Permute)
    )


def _size(dim: Dim) -> int:
    assert dim.size is not None
    return dim.size


def _axis(dim: Dim, role: Role) -> Axis:
    return axis(dim.name, role, _size(dim))


def _index(op: Op, at: Mapping[Dim, tuple[Expr, ...]]) -> tuple[Expr, ...]:
    return tuple(part for dim in op.dims for part in at[dim])
