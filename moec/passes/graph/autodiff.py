"""Reverse-mode differentiation of a graph. The result is another graph, which the usual passes fuse."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from moec.errors import IRError
from moec.ir import graph as g
from moec.ir.derivative import pull_back
from moec.ir.dtype import F32
from moec.ir.expr import Var, const, is_call, substitute
from moec.ir.graph import TOKEN, Element, Graph, Op, elementwise
from moec.passes.graph.sink_scales import sink_scales


@dataclass(frozen=True)
class Derivative:
    saved: dict[str, Op]  # forward values that the backward graph takes as inputs of these names
    gradients: dict[
        str, Op
    ]  # by input name; `d_r` is the gradient of the result `r`. An input that only steers has none


def differentiate(graph: Graph) -> Derivative:
    """Routing decisions and the results of expert products are saved. Everything else is computed again."""
    forward = sink_scales(graph)
    needed: set[Op] = set()
    for op in forward.ops:
        depends = isinstance(op, g.Input) or any(operand in needed for operand in op.operands)
        if depends and op.type.element in ("model", "f32") and not isinstance(op, g.Decode):
            needed.add(op)
    parts: dict[Op, list[Op]] = {op: [] for op in needed}
    for name, op in forward.results.items():
        if op in needed:
            parts[op].append(g.Input((), op.type, name=f"d_{name}"))
    gradients = {}
    for op in reversed(forward.ops):
        if not parts.get(op):
            continue
        gradient = _total(parts[op])
        if isinstance(op, g.Input):
            gradients[op.name] = gradient
            continue
        for position, operand in enumerate(op.operands):
            if operand in needed:
                parts[operand].append(_operand_gradient(op, position, gradient))
    return _cut(graph, gradients)


def _operand_gradient(op: Op, position: int, gradient: Op) -> Op:
    operand, others = op.operands[position], op.operands[1:]
    match op:
        case g.Map():
            return _map_gradient(op, position, gradient)
        case g.Quantize():
            return gradient
        case g.Linear() if position == 0:
            return g.Linear((_rounded(gradient), _rounded(others[0])), name="back")
        case g.Linear() if isinstance(operand, g.Input):
            return g.Outer(_in_order(operand, _rounded(gradient), op.operands[0]))
        case g.GroupedGemm() if position == 0:
            return g.GroupedGemm((_rounded(gradient), *others), name="back")
        case g.GroupedGemm() if isinstance(operand, g.Input):
            return g.GroupedOuter(
                (others[1], *_in_order(operand, _rounded(gradient), op.operands[0])), operand.dims[0].name
            )
        case g.Spread() if isinstance(operand, g.Input):
            return g.GroupedOuter((others[0], gradient), operand.dims[0].name)
        case g.Combine():  # `sink_scales` has left it no gates
            return g.Permute((gradient, others[0]))
        case g.Permute() if len(op.dims) == 2:
            return g.Combine((_rounded(gradient), others[0]), name="gathered")
        case g.Permute():
            per_slot = g.Unpermute((gradient, others[0]))
            return per_slot if len(operand.dims) == 2 else g.Reduce((per_slot,), "sum")
        case g.Reduce() if op.kind == "sum":
            return g.Broadcast((gradient,), operand.dims[1].name, operand.dims[1].size or 0)
        case g.Reduce():
            tied = elementwise(lambda value, top: (value >= top) * 1.0, operand, op)
            return elementwise(lambda t, n, seed: t * seed / n, tied, g.Reduce((tied,), "sum"), gradient)
        case g.Take() if op.dims == others[0].dims and len(op.dims) == 2 and operand.dims[-1].name == op.dim:
            spread = g.Put((gradient, others[0]), op.dim, operand.dims[-1].size or 0)
            return _narrowed(spread, operand)
    raise IRError(f"moec cannot differentiate this {g.mnemonic(type(op))} by its operand {operand.type}")


def _map_gradient(op: g.Map, position: int, gradient: Op) -> Op:
    seed = Var("seed", F32)
    body = pull_back(op.body, seed).get(op.arguments[position], const(0.0))
    if body is not seed:
        # An operand that the derivative does not read must not stay alive for it.
        read = {var: operand for var, operand in zip(op.arguments, op.operands, strict=True) if var in body.free}
        variables = (seed, *read)
        gradient = elementwise(
            lambda *values: substitute(body, dict(zip(variables, values, strict=True))),
            gradient,
            *read.values(),
            name=f"d_{op.operands[position].name}"[:36].rstrip("_"),
        )
    return _narrowed(gradient, op.operands[position])


def _narrowed(gradient: Op, operand: Op) -> Op:
    """Sum over the dimensions that the operand was broadcast along."""
    if set(gradient.dims) == set(operand.dims):
        return gradient
    if len(gradient.dims) == 2 and operand.dims == gradient.dims[:1]:
        return g.Reduce((gradient,), "sum", name="row_sum")
    if gradient.dims == (TOKEN, *operand.dims):
        return g.Outer((gradient,))
    raise IRError(f"moec cannot differentiate the broadcast of {operand.type} to {gradient.type}")


def _in_order(weight: Op, a: Op, b: Op) -> tuple[Op, Op]:
    return (a, b) if a.dims[1] == weight.dims[-2] else (b, a)


def _rounded(value: Op) -> Op:
    """Matrix units take the model's dtype."""
    if value.type.element == "model":
        return value
    if isinstance(value, g.Map):
        return replace(value, element=Element.model)
    return elementwise(lambda z: z, value, element=Element.model, name=value.name)


def _total(parts: list[Op]) -> Op:
    def add(values: list[Op]) -> Op:
        return (
            values[0] if len(values) == 1 else elementwise(lambda first, *rest: sum(rest, first), *values, name="sum")
        )

    # Products over the same depth are added first, so that they can share one loop and one accumulator.
    groups: dict[object, list[Op]] = {}
    for part in parts:
        groups.setdefault(part.operands[0].dims if isinstance(part, g.Linear) else part, []).append(part)
    sums = [add(group) for group in groups.values()]
    dense = [isinstance(group[0], g.Linear) and len(groups) > 1 for group in groups.values()]
    return add([_rounded(value) if rounds else value for value, rounds in zip(sums, dense, strict=True)])


def _cut(graph: Graph, gradients: dict[str, Op]) -> Derivative:
    """Replace what is too costly to compute again by inputs."""
    saved: dict[str, Op] = {}

    def stand_in(op: Op) -> Op | None:
        if op not in graph.names or not (isinstance(op, g.TopK) or _is_product(op)):
            return None
        name = f"saved_{graph.names[op]}"[:40]
        saved[name] = elementwise(lambda z: z, op, element=Element.index if isinstance(op, g.TopK) else Element.model)
        return g.Input((), saved[name].type, name=name)

    return Derivative(saved, unquantized(rebuilt(gradients, stand_in)))


def _is_product(op: Op) -> bool:
    """An expert's product, with its bias if it has one: the value at which an activation is differentiated."""
    if isinstance(op, g.Map):
        return is_call(op.body, "add") and op.body.args == tuple(op.arguments) and _is_product(op.operands[0])
    return type(op) in (g.Linear, g.GroupedGemm)


def unquantized(results: dict[str, Op]) -> dict[str, Op]:
    """The results with no activation rounded to FP8."""
    new: dict[Op, Op] = {}
    for op in Graph(results).ops:
        operands = tuple(new[operand] for operand in op.operands)
        same = op if operands == op.operands else replace(op, operands=operands)
        new[op] = operands[0] if isinstance(op, g.Quantize) else same
    return {name: new[op] for name, op in results.items()}


def rebuilt(results: dict[str, Op], stand_in: Callable[[Op], Op | None]) -> dict[str, Op]:
    """The results with some of the ops before them replaced, latest first."""
    new: dict[Op, Op] = {}

    def visit(op: Op) -> Op:
        if op not in new:
            operands = () if (other := stand_in(op)) else tuple(map(visit, op.operands))
            new[op] = other or (op if operands == op.operands else replace(op, operands=operands))
        return new[op]

    return {name: visit(op) for name, op in results.items()}
