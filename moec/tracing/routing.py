"""The ops of `moec.ops`, as a trace notes them. `moec.ops` has checked their arguments' shapes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moec.ir.dtype import F32, I32
from moec.ir.graph import Op
from moec.tracing.nodes import Axis, Dimension, Node, Refusal, Value
from moec.tracing.rules import along, dimension, per_expert, spread
from moec.tracing.tracer import Tracer


@dataclass(frozen=True)
class TracedOrder:
    tracer: Tracer
    node: Node
    slot: Dimension
    row: Dimension
    leading: tuple[Axis, ...]  # the ids' axes before their slots

    @staticmethod
    def of(tracer: Tracer, ids: Tensor, experts: int) -> TracedOrder:
        notes, value = tracer.notes, tracer.value(ids)
        if any(node.kind == "sort" for node in notes.nodes.values()):
            raise Refusal("runs a second time, and a layer sorts once")
        _check_tokens(tracer, value, 1)
        slot, row = dimension(tracer, value, -1), Dimension(ids.numel(), "row", True)
        node = notes.add("sort", [notes.node(value.expr)], [row], I32, Dimension(experts, "expert"))
        return TracedOrder(tracer, node, slot, row, value.axes[:-1])

    def permute(self, values: Tensor, trailing: int) -> Tensor:
        value = self.tracer.value(values)
        _check_tokens(self.tracer, value, trailing)
        if trailing and values.shape[-1] > 1:
            dimension(self.tracer, value, -1)
        node = self.tracer.notes.node(value.expr)
        rows = self._add("permute", [node], [self.row, *(dim for dim in node.dims if not dim.fixed)], False)
        return self.tracer.holding(
            Value(rows.var, ((self.row,), *value.axes[len(value.axes) - trailing :])), values.dtype
        )

    def permute_slots(self, values: Tensor) -> Tensor:
        rows = self._add("permute", [self._per_slot(values)], [self.row], True)
        return self.tracer.holding(Value(rows.var, ((self.row,), ())), values.dtype)

    def spread(self, values: Tensor) -> Tensor:
        return self.tracer.holding(spread(self.tracer, self.tracer.value(values), self.node), values.dtype)

    def experts(self) -> Tensor:
        """Each row's expert. All that can be done with these ids is `weight[ids]`, which is `spread`."""
        return self.tracer.holding(Value(self.node.var, ((self.row,),)), torch.int64)

    def inline(self, build: Callable[[Op, Op], Op], x: Tensor) -> Tensor:
        """Rows as wide as x [..., a], by ops that are not traced. `build` takes the ops of `x` and of the order."""
        tracer, value = self.tracer, self.tracer.value(x)
        _check_tokens(tracer, value, 1)
        width = dimension(tracer, value, -1)
        rows = self._add("inline", [tracer.notes.node(value.expr)], [self.row, width], build)
        return tracer.holding(Value(rows.var, ((self.row,), (width,))), x.dtype)

    def grouped_gemm(self, rows: Tensor, weight: Tensor) -> Tensor:
        tracer, matrices = self.tracer, per_expert(self.tracer, self.tracer.value(weight), self.node)
        out, depth = dimension(tracer, matrices, 1), dimension(tracer, matrices, 2)
        nodes = [along(tracer, self._rows(rows), 1, depth), tracer.notes.node(matrices.expr), self.node]
        product = tracer.notes.add("grouped_gemm", nodes, [self.row, out], F32)
        return tracer.holding(Value(product.var, ((self.row,), (out,))), rows.dtype)

    def combine(self, rows: Tensor, gates: Tensor | None) -> Tensor:
        notes, value = self.tracer.notes, self._rows(rows)
        width = dimension(self.tracer, value, 1) if rows.shape[1] > 1 else Dimension(1, "one")
        operands = [along(self.tracer, value, 1, width), self.node, *([] if gates is None else [self._per_slot(gates)])]
        total = notes.add("combine", operands, [notes.token, width], F32)
        return self.tracer.holding(Value(total.var, (*self.leading, (width,))), rows.dtype)

    def _add(self, kind: str, operands: list[Node], dims: list[Dimension], detail: object = None) -> Node:
        if operands[0].var.dtype != F32:
            raise Refusal("takes floats")
        return self.tracer.notes.add(kind, [*operands, self.node], dims, F32, detail)

    def _rows(self, rows: Tensor) -> Value:
        value = self.tracer.value(rows)
        if value.axes[0] != (self.row,) or self.row not in self.tracer.notes.dims(value.expr):
            raise Refusal("takes sorted rows, as moec.ops.permute gives them")
        return value

    def _per_slot(self, values: Tensor) -> Node:
        tracer, value = self.tracer, self.tracer.value(values)
        if value.expr.free and tracer.notes.per_token(value.expr):
            _check_tokens(tracer, value, 1)
        if self.slot.size > 1 and tracer.varies(value, value.axes[-1]):
            value = tracer.aligned(value, -1, (self.slot,))
        notes, ids = tracer.notes, self.node.operands[0]
        if set(notes.dims(value.expr)) == set(notes.dims(ids.var)):
            return notes.node(value.expr * 1.0)
        # The ids lend their dimensions to a value that lacks some.
        return notes.add("map", dict.fromkeys([ids, *notes.leaves(value.expr)]), ids.dims, F32, value.expr * 1.0)


def _check_tokens(tracer: Tracer, value: Value, trailing: int) -> None:
    leading = [dim for axis in value.axes[: len(value.axes) - trailing] for dim in axis if dim.size > 1]
    if leading != list(tracer.notes.leading) or tracer.notes.token not in tracer.notes.dims(value.expr):
        raise Refusal("takes a row for each token, in the order of the layer's input")
