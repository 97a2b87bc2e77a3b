"""A trace's nodes as a graph. This names the dimensions, and decides what is rounded and what is a router."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch

from moec.errors import IRError
from moec.ir import graph as g
from moec.ir.expr import Expr, Var, equal, substitute, unique, walk, where
from moec.ir.graph import ROW, TOKEN, Dim, Element, Graph, Op, elementwise
from moec.ir.types import MAX_WIDTH
from moec.tracing.nodes import Dimension, Node, Notes
from moec.tracing.tracer import Unsupported

# These may take their first operand in the model's dtype.
_ROUNDING = ("linear", "grouped_gemm", "permute", "combine", "inline")
_PAST_TABLE = 2**30  # stands for the ids of a token that a table has no row for


class Builder:
    """`lead` is the layer's input. `results` gives each result's node, and whether it has the model's dtype."""

    def __init__(self, notes: Notes, lead: Node, results: Sequence[tuple[Node, bool]], model: torch.dtype) -> None:
        self.notes, self.lead, self.results, self.model = notes, lead, results, model
        live = _reached([node for node, _ in results], lambda node: node.operands)
        self.nodes = [node for node in notes.nodes.values() if node in live]
        self.users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in node.operands:
                self.users[operand].append(node)
        self.differentiable = _reached([node for node, _ in results if node.var.dtype.floating], self._sloped)
        self.choices = {node.detail.root for node in self.nodes if node.kind == "take"}
        self.choices |= {node.detail[0].root for node in self.nodes if node.kind == "top_k"}
        self.keywords = {lead.detail[0]: "x"}  # the graph's name for each of the traced code's inputs that it reads
        self._dims: dict[Dimension, Dim] = {}
        self._names = {"x", "y"}
        self._ops: dict[Node, Op] = {}
        self._rounded: dict[Node, Op] = {}
        self._past: list[Op] = []  # for each table of ids, whether a token lies past its end

    def graph(self) -> Graph:
        if self.lead not in self.users:
            raise Unsupported(f"{self.results[0][0].site}: the result does not depend on the layer's first argument")
        self._name_dims()
        for node in self.nodes:
            try:
                self._ops[node] = self._op(node)
            except IRError as error:
                raise Unsupported(f"{node.site}: {error}") from None
        ops = [self._result(node, narrow) for node, narrow in self.results]
        return Graph({"y" if not n else self._name(f"y{n}"): op for n, op in enumerate(ops)})

    def steering(self) -> list[str]:
        """The inputs that have an entry for each choice, and only steer it, as a selection bias does."""
        inputs = [node for node in self.nodes if node.kind == "input" and node not in self.differentiable]
        lengths = {node: [dim.root for dim in node.dims if dim.size > 1] for node in inputs if node.var.dtype.floating}
        return [node.detail[0] for node, dims in lengths.items() if len(dims) == 1 and dims[0] in self.choices]

    def _sloped(self, node: Node) -> list[Node]:
        """The operands that a gradient goes on to."""
        if node.kind == "map":
            parts = walk(node.detail, into=lambda part: part.dtype.floating)
            return [self.notes.nodes[part] for part in parts if isinstance(part, Var) and part.dtype.floating]
        return [operand for operand in node.operands if operand.var.dtype.floating]

    def _name_dims(self) -> None:
        """By the part that each plays, or else after the first weight that has it."""
        roles = [(self.lead.dims[-1], "hidden")]
        roles += [(node.detail, "expert") for node in self.nodes if node.kind == "sort"]
        for node in self.nodes:
            roles += [(node.detail[0], "choice"), (node.dims[-1], "slot")] if node.kind == "top_k" else []
        roles += [(dim, dim.name) for node in self.nodes for dim in node.dims]
        for dim, name in roles:
            if dim.fixed:
                self._dims[dim] = TOKEN if dim is self.notes.token else ROW
            elif dim.root not in self._dims:
                taken = {"token", "row", *(known.name for known in self._dims.values())}
                # Only a table that ids look up may be longer, and a graph leaves its length open.
                self._dims[dim.root] = Dim(unique(_plain(name), taken), dim.size if dim.size <= MAX_WIDTH else None)

    def _dim(self, dim: Dimension) -> Dim:
        return self._dims[dim.root]

    def _name(self, wanted: str) -> str:
        self._names.add(name := unique(_plain(wanted), self._names))
        return name

    def _op(self, node: Node) -> Op:
        operands, detail = [self._ops[operand] for operand in node.operands], node.detail
        match node.kind:
            case "input":  # detail: its name in the traced code, and its dtype
                return self._input(node)
            case "half":  # detail: the whole's dimension, 0 or 1, and the half's dimension
                return self._half(node, operands[0], *detail)
            case "slice":  # detail: the whole's dimension, the start, the step, and the part's dimension
                return self._slice(operands[0], *detail)
            case "widened":  # its last dimension has size 1
                return g.Broadcast((_squeezed(operands[0]),), self._dim(node.dims[-1]).name, 1)
            case "detached":
                if node in self.differentiable:
                    raise IRError(
                        "a gradient would stop here (detach, no_grad or a custom Function), and the graph's cannot"
                    )
                return operands[0]
            case "map":  # detail: the body, in its operands' variables
                return _map(detail, [operand.var for operand in node.operands], operands)
            case "linear":  # detail: whether the code asks for an fp32 product in a 16-bit model
                name = f"{operands[1].name[:32]}_out" if operands[1].name else ""
                if self._routes(node):
                    return g.Router((operands[0] if detail else self.rounded(node.operands[0]), operands[1]), name=name)
                product = g.Linear(tuple(map(self.rounded, node.operands)), name=name)
                # What is as wide as the layer's output is stored until the combine, in half the bytes if rounded.
                return _round(product) if product.dims == self._ops[self.lead].dims else product
            case "grouped_gemm":
                name = f"{operands[1].name[:32]}_out" if operands[1].name else ""
                return g.GroupedGemm((*map(self.rounded, node.operands[:2]), operands[2]), name=name)
            case "reduce":  # detail: "sum" or "max", and the dimension
                over = self._dim(detail[1])
                return g.Reduce((operands[0],), detail[0], None if over == operands[0].dims[-1] else over.name)
            case "top_k":  # detail: the dimension of the choices, and the rule for their groups, if any
                slot = self._dim(node.dims[-1]).name
                return g.TopK(
                    (operands[0],), node.dims[-1].size, detail[1], None if slot == "slot" else slot, name="chosen"
                )
            case "grouped" | "kept":
                raise IRError("this splits a dimension in two, which the graph does only to route within groups")
            case "inline":  # detail: the function that gives the op
                return detail(self.rounded(node.operands[0]), operands[1])
            case "take":  # detail: the dimension that is read at the ids
                return self._take(operands[0], operands[1], self._dim(detail))
            case "sort":  # detail: the dimension of the experts
                return g.Sort((operands[0],), detail.size, name="order")
            case "permute":  # detail: whether the values are for each slot
                return _permute(operands[0], operands[1], detail)
            case "spread":
                return g.Spread((_squeezed(operands[0], operands[0].dims[:1]), operands[1]))
            case "combine":
                return _combine(self.rounded(node.operands[0]), *operands[1:])
        raise NotImplementedError(node.kind)

    def _routes(self, node: Node) -> bool:
        """Whether a product's result is narrow and is to stay in fp32: logits, a single gate, or by the code's wish."""
        out = node.dims[-1]
        return (
            node.kind == "linear"
            and out.size <= g.MAX_CHOICES
            and (node.detail or out.size == 1 or out.root in self.choices)
        )

    def _input(self, node: Node) -> Op:
        (source, dtype), readers = node.detail, self._readers(node)
        name = self.keywords[source] = "x" if node is self.lead else self._name(source)
        per_token = self.notes.per_token(node.var)
        loose = not per_token and all(reader.kind == "map" for reader, _ in readers)
        dims = tuple(self._dim(dim) for dim in node.dims if dim.size > 1 or not loose)
        products = [one for one, at in readers if at == 1 and one.kind in ("linear", "grouped_gemm")]
        if not node.var.dtype.floating:
            element = Element.index
        else:
            element = Element.model if node is self.lead or not all(map(self._routes, products)) else Element.f32
        wide = element == "f32" and dtype == torch.float32 != self.model
        return g.Input((), g.Type(dims, element), usual="f32" if wide else None, name=name)

    def _readers(self, node: Node) -> list[tuple[Node, int]]:
        """What reads an input or its parts, and as which operand."""
        parts = _reached([node], lambda one: [u for u in self.users[one] if u.kind in ("half", "slice", "detached")])
        return [
            (u, at)
            for one in parts
            for u in self.users[one]
            if u not in parts
            for at, read in enumerate(u.operands)
            if read is one
        ]

    def _half(self, node: Node, whole: Op, along: Dimension, which: int, into: Dimension) -> Op:
        """Where a weight is read only as its two halves, they are inputs of their own, which come stacked."""
        users = self.users[node.operands[0]]
        if len(users) != 2 or any(user.kind != "half" or user.detail[0].root is not along.root for user in users):
            return self._slice(whole, along, which * into.size, 1, into)
        assert isinstance(whole, g.Input)
        axis = whole.dims.index(self._dim(along))
        declared = replace(whole.type, dims=(*whole.dims[:axis], self._dim(into), *whole.dims[axis + 1 :]))
        name = self._name(f"{whole.name[:34]}_{which}")
        return replace(whole, declared=declared, stack=whole.name, axis=axis, half=which, name=name)

    def _slice(self, whole: Op, along: Dimension, start: int, step: int, into: Dimension) -> Op:
        if along.root is into.root:
            return whole
        return g.Slice((whole,), self._dim(along).name, self._dim(into).name, into.size, start, step)

    def _take(self, values: Op, ids: Op, over: Dim) -> Op:
        if not (isinstance(values, g.Input) and values.type.element == "index" and not values.type.per_token):
            return g.Take((values, ids), over.name)
        # torch would raise for a token past a table of ids. Kernels cannot, so that token's results become NaN.
        listed = g.Take((values, ids), over.name, _PAST_TABLE, name="listed")
        past = elementwise(lambda e: equal(e, _PAST_TABLE) * 1.0, listed)
        self._past.append(g.Reduce((past,), "max") if len(past.dims) > 1 else past)
        return elementwise(lambda e: where(equal(e, _PAST_TABLE), -1, e), listed, element=Element.index)

    def rounded(self, node: Node) -> Op:
        """A node's values in the model's dtype, which matrix units take."""
        if node not in self._rounded:
            op = self._ops[node]
            if op.type.element == "model":
                self._rounded[node] = op
            elif node.kind == "permute" and isinstance(
                op, g.Permute
            ):  # once for each token, and not for each of its rows
                self._rounded[node] = _permute(self.rounded(node.operands[0]), op.operands[1], node.detail)
            elif isinstance(op, g.Map) and all(user.kind in _ROUNDING for user in self.users[node]):
                self._rounded[node] = replace(op, element=Element.model)
            else:
                self._rounded[node] = _round(op)
        return self._rounded[node]

    def _result(self, node: Node, narrow: bool) -> Op:
        op = self._ops[node]
        element = Element.index if not node.var.dtype.floating else Element.model if narrow else Element.f32
        for past in self._past if element != "index" else ():
            op = elementwise(lambda value, past: where(past > 0.0, math.nan, value), op, past)
        if isinstance(op, g.Map) and not self.users[node]:
            return replace(op, element=element, name="")
        return elementwise(lambda value: value, op, element=element)


def _map(body: Expr, variables: Sequence[Var], operands: Sequence[Op]) -> Op:
    """A map's operands broadcast by name, and one of them has to have every dimension."""

    def width(op: Op) -> tuple[int, bool, bool]:
        return sum(dim.size != 1 for dim in op.dims), op.type.per_token, op.type.element == "index"

    widest = max(operands, key=width)
    fitted = [_squeezed(operand, widest.dims) for operand in operands]
    lacking = [dim for operand in fitted for dim in operand.dims if dim not in widest.dims]
    if lacking:  # a number for each token, times a vector
        at = operands.index(widest)
        fitted = [_squeezed(operand) for operand in operands]
        fitted[at] = g.Broadcast((fitted[at],), lacking[0].name, lacking[0].size or 0)
    element = Element.f32 if body.dtype.floating else Element.index
    return elementwise(
        lambda *values: substitute(body, dict(zip(variables, values, strict=True))), *fitted, element=element
    )


def _permute(values: Op, order: Op, per_slot: bool) -> Op:
    def permuted(one: Op) -> Op:
        return g.Permute((one, order), name="rows")

    return permuted(_squeezed(values)) if per_slot else _beside_slots(permuted, _squeezed(values), order)


def _combine(rows: Op, order: Op, gates: Op | None = None) -> Op:
    ids = order.operands[0]
    if gates and gates.dims != ids.dims:
        gates = elementwise(lambda _, gate: gate, ids, _squeezed(gates))
    return _beside_slots(lambda one: g.Combine((one, order, *filter(None, [gates])), name="routed"), rows, order)


def _beside_slots(apply: Callable[[Op], Op], values: Op, order: Op) -> Op:
    """To `permute` and `combine`, the slots' dimension means one value for each row. Values along it get another."""
    slot = order.operands[0].dims[1]
    if values.dims[1:] != (slot,):
        return apply(values)
    other = f"{slot.name}_copy"
    return g.Slice((apply(g.Slice((values,), slot.name, other, slot.size or 0)),), other, slot.name, slot.size or 0)


def _squeezed(op: Op, kept: Sequence[Dim] = ()) -> Op:
    """Without its dimensions of size 1, which torch broadcasts and the graph does not."""
    for dim in [dim for dim in op.dims if dim.size == 1 and dim not in kept]:
        op = g.Reduce((op,), "sum", None if dim == op.dims[-1] else dim.name)
    return op


def _round(op: Op) -> Op:
    return elementwise(lambda value: value, op, element=Element.model)


def _reached(starts: Iterable[Node], following: Callable[[Node], Iterable[Node]]) -> dict[Node, None]:
    found, stack = dict[Node, None](), list(starts)
    while stack:
        if (node := stack.pop()) not in found:
            found[node] = None
            stack += following(node)
    return found


def _plain(name: str) -> str:
    """A Python name or a parameter's path, as a name that a graph may have and that no derivative uses."""
    plain = re.sub(r"[^a-z0-9]+", "_", name.removeprefix("self.").lower()).strip("_")[-32:].lstrip("_")
    return plain if re.match(r"(?!d_|saved_)[a-z]", plain) else f"w_{plain}"
