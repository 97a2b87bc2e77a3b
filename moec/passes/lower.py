"""Graph to kernels: each op becomes one nest that writes its own buffer. `fuse` then removes most of them."""

from __future__ import annotations

from collections.abc import Mapping

from moec.ir import graph as g
from moec.ir.dtype import F32, I32, I64, DType
from moec.ir.expr import ONE, TRUE, Expr, cast, maximum, minimum, substitute, where
from moec.ir.graph import ROW, TOKEN, Dim, Graph, Op
from moec.ir.kernel import TOKENS, Axis, Buffer, Kernel, Nest, Program, Range, Role, View, axis, dense, reduce, span
from moec.ir.schedule import Schedule
from moec.passes.place import place
from moec.passes.rows import Rows, sorted_rows, unsorted_rows
from moec.passes.top_k import top_k


def lower(
    graph: Graph, inputs: Mapping[str, View], dtype: DType, max_tokens: int, schedule: Schedule
) -> Program[Kernel]:
    lowering = _Lowering(graph, inputs, dtype, max_tokens, schedule)
    nests = [nest for op in graph.ops for nest in lowering.nests(op)]
    return Program(
        inputs=tuple(dict.fromkeys(view.buffer for view in inputs.values())),
        outputs=tuple(lowering.views[op].buffer for op in graph.results.values()),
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
        self, graph: Graph, inputs: Mapping[str, View], dtype: DType, max_tokens: int, schedule: Schedule
    ) -> None:
        self.graph, self.dtype, self.max_tokens, self.schedule = graph, dtype, max_tokens, schedule
        self.tokens = token_count(max_tokens)
        self.sorts = schedule.family != "decode"
        self.stages = place(graph, self.sorts)
        self.views: dict[Op, View] = {op: inputs[name] for name, op in graph.inputs.items()}

    def read(self, op: Op, *index: Expr, guard: Expr = TRUE) -> Expr:
        value: Expr = self.views[op].load(*index, guard=guard)
        if value.dtype == I64:
            # Saturate, so that a huge id stays out of range instead of wrapping into it.
            value = minimum(maximum(value, -1), 2**31 - 1)
        return cast(value, F32 if value.dtype.floating else I32)

    def nests(self, op: Op) -> tuple[Nest, ...]:
        if isinstance(op, g.Input):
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
                ranges.append(self.range(dim))
                sizes.append(ranges[-1].stop)
                at[dim] = (ranges[-1].axis,)
        buffer = self.allocate(op, sizes)
        store = buffer.store(_index(op, at), cast(self.value(op, at), buffer.dtype))
        return (Nest(tuple(ranges), (store,), self.stages.get(op, "")),)

    def range(self, dim: Dim) -> Range:
        if dim == TOKEN:
            return span(axis("token", Role.rows, self.max_tokens), self.tokens)
        return span(_axis(dim, Role.whole if dim.name == "slot" else Role.cols))

    def allocate(self, op: Op, sizes: list[Expr]) -> Buffer:
        output = op in self.graph.results.values()
        dtype = storage_type(op.type.element, self.dtype, output)
        buffer = dense(self.graph.names[op], dtype, *sizes, kind="output" if output else "scratch")
        self.views[op] = View(buffer)
        return buffer

    def value(self, op: Op, at: Mapping[Dim, tuple[Expr, ...]]) -> Expr:
        """The op's element at the given point."""
        read, point, first = self.read, _index(op, at), op.operands[0]
        match op:
            case g.Linear():
                depth = _axis(first.dims[1], Role.depth)
                return reduce("add", depth, read(first, point[0], depth) * read(op.operands[1], point[1], depth))
            case g.Map():
                values = [read(operand, *_index(operand, at)) for operand in op.operands]
                return substitute(op.body, dict(zip(op.arguments, values, strict=True)))
            case g.Reduce():
                over = _axis(first.dims[1], Role.whole)
                return reduce({"sum": "add"}.get(op.kind, op.kind), over, read(first, *point, over))
            case g.TopK():
                return top_k(lambda e: read(first, point[0], e), _size(first.dims[1]), op.k, op.groups, point[1])
            case g.Take():
                chosen = read(op.operands[1], *_index(op.operands[1], at))
                position, dim = next((n, dim) for n, dim in enumerate(first.dims) if dim.name == op.dim)
                inside = (chosen >= 0) & (chosen < self.views[first].buffer.shape[position])
                taken = read(first, *_index(first, {**at, dim: (where(inside, chosen, 0),)}))
                return where(inside, taken, 0 if taken.dtype.floating else -1)
            case g.Permute():
                per_slot = first.dims == op.operands[1].operands[0].dims
                return read(first, self.rows.token, *([self.rows.slot] if per_slot else point[len(self.rows.index) :]))
            case g.Spread():
                return read(first, self.rows.expert, point[-1])
            case g.GroupedGemm():
                depth = _axis(first.dims[1], Role.depth)
                weight = read(op.operands[1], self.rows.expert, point[-1], depth, guard=self.rows.used)
                return reduce("add", depth, read(first, *self.rows.index, depth) * weight)
            case g.Combine():
                slot = _axis(op.operands[1].operands[0].dims[1], Role.whole)
                row, used = self.rows.locate(point[0], slot)
                term = read(first, *row, point[1], guard=used if self.sorts else TRUE)
                for gates in op.operands[2:]:
                    term *= read(gates, point[0], slot)
                return reduce("add", slot, where(used, term, 0.0))
        raise NotImplementedError(type(op))


def _size(dim: Dim) -> int:
    assert dim.size is not None
    return dim.size


def _axis(dim: Dim, role: Role) -> Axis:
    return axis(dim.name, role, _size(dim))


def _index(op: Op, at: Mapping[Dim, tuple[Expr, ...]]) -> tuple[Expr, ...]:
    return tuple(part for dim in op.dims for part in at[dim])
