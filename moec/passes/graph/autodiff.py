"""Reverse-mode differentiation of a graph. The result is another graph, which the usual passes fuse.

%z = linear(%x, %w)                          %d_z = map(%d_y, %saved_z) { %d_y * (1 - tanh(%saved_z) ** 2) }
%y = map(%z) { tanh(%z) }            =>      %d_x = linear(%d_z, %w)
return %y                                    %d_w = outer(%d_z, %x)
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from moec.errors import IRError
from moec.ir import graph as g
from moec.ir.derivative import pull_back
from moec.ir.dtype import F32
from moec.ir.expr import Var, const, substitute, unique
from moec.ir.graph import TOKEN, Element, Graph, Op, elementwise
from moec.passes.graph.sink_scales import sink_scales


@dataclass(frozen=True)
class Derivative:
    saved: dict[str, Op]  # forward values that the backward graph takes as inputs of these names
    # By input name; an input that only steers has none. They read `d_r`, the gradient of the result `r`.
    gradients: dict[str, Op]


def differentiate(graph: Graph) -> Derivative:
    """Routing decisions and the results of products and combines are saved. Everything else is computed again."""
    sunk = sink_scales(graph)
    forward = Graph({name: sunk[op] for name, op in graph.results.items()})
    needed: set[Op] = set()
    for op in forward.ops:
        depends = isinstance(op, g.Input) or any(operand in needed for operand in op.operands)
        if depends and op.type.element in ("model", "f32") and not isinstance(op, g.Decode):
            needed.add(op)
    parts: dict[Op, list[Op]] = {op: [] for op in needed}
    for name, op in forward.results.items():
        if op in needed:
            usual = "f32" if op.type.element == "f32" else None
            parts[op].append(g.Input((), op.type, usual=usual, name=f"d_{name}"))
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
                parts[operand].append(_operand_gradient(forward, op, position, gradient))
    return _cut(graph, {new: op for op, new in sunk.items()}, gradients)


def _operand_gradient(graph: Graph, op: Op, position: int, gradient: Op) -> Op:
    operand, others = op.operands[position], op.operands[1:]
    match op:
        case g.Map():
            return _narrowed(graph, _map_gradient(op, position, gradient), operand)
        case g.Quantize():
            return gradient
        case g.Broadcast():
            return _narrowed(graph, gradient, operand)
        case g.Slice() if op.size == op.over.size:
            return g.Slice((gradient,), op.into, op.dim, op.size)
        case g.Slice():
            return g.Pad((gradient,), op.into, op.dim, op.over.size or 0, op.start, op.step)
        case g.Linear() if position == 0:
            return g.Linear((_rounded(gradient), _rounded(others[0])), name="back")
        case g.Linear():
            return g.Outer(_in_order(operand, _rounded(gradient), op.operands[0]))
        case g.GroupedGemm() if position == 0:
            return g.GroupedGemm((_rounded(gradient), *others), name="back")
        case g.GroupedGemm():
            return g.GroupedOuter(
                (others[1], *_in_order(operand, _rounded(gradient), op.operands[0])), operand.dims[0].name
            )
        case g.Spread():
            # A bias shares its gradient with the product beside it, which has it rounded.
            return g.GroupedOuter(
                (others[0], _rounded(gradient) if len(op.dims) == 2 else gradient), operand.dims[0].name
            )
        case g.Combine():  # `sink_scales` has left it no gates
            return g.Permute((gradient, others[0]))
        case g.Permute() if len(op.dims) == 2:
            return g.Combine((_rounded(gradient), others[0]), name="gathered")
        case g.Permute():
            per_slot = g.Unpermute((gradient, others[0]))
            return per_slot if len(operand.dims) == 2 else g.Reduce((per_slot,), "sum")
        case g.Reduce() if op.kind == "sum" and op.type.per_token:
            return g.Broadcast((gradient,), op.over.name, op.over.size or 0)
        case g.Reduce() if op.kind == "sum":
            return elementwise(lambda _, seed: seed, operand, gradient)
        case g.Reduce():
            tied = elementwise(lambda value, top: (value >= top) * 1.0, operand, op)
            return elementwise(lambda t, n, seed: t * seed / n, tied, g.Reduce((tied,), "sum", op.dim), gradient)
        case g.Take() if op.dims == others[0].dims and len(op.dims) == 2 and operand.dims[-1].name == op.dim:
            spread = g.Put((gradient, others[0]), op.dim, operand.dims[-1].size or 0)
            return _narrowed(graph, spread, operand)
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
    return gradient


def _narrowed(graph: Graph, gradient: Op, operand: Op) -> Op:
    """Sum over the dimensions that the operand was broadcast along, and put the others in its order."""
    if gradient.type.per_token and len(gradient.dims) > 2 and gradient.dims != operand.dims:
        raise IRError(f"moec cannot differentiate the broadcast of {operand.type} to {gradient.type}")
    for dim in gradient.dims:
        if dim.size and dim not in operand.dims:
            gradient = g.Reduce((gradient,), "sum", dim.name, name="row_sum")
    if gradient.type.per_token and not operand.type.per_token:
        gradient = g.Outer((gradient,)) if gradient.dims[0] == TOKEN else _over_rows(graph, gradient)
    return gradient if gradient.dims == operand.dims else elementwise(lambda _, seed: seed, operand, gradient)


def _over_rows(graph: Graph, values: Op) -> Op:
    """The sum over all rows, by way of each expert's, which spreads the work over many blocks."""
    assert graph.sort is not None
    experts = unique("by_expert", {dim.name for op in graph.ops for dim in op.dims})
    return g.Reduce((g.GroupedOuter((graph.sort, values), experts, name="expert_sums"),), "sum", experts)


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
        groups.setdefault(part.operands[0].dims if isinstance(part, g.Linear | g.GroupedGemm) else part, []).append(
            part
        )
    sums = [add(group) for group in groups.values()]
    dense = [isinstance(group[0], g.Linear) and len(groups) > 1 for group in groups.values()]
    return add([_rounded(value) if rounds else value for value, rounds in zip(sums, dense, strict=True)])


def _cut(graph: Graph, originals: dict[Op, Op], gradients: dict[str, Op]) -> Derivative:
    """Replace what is too costly to compute again by inputs. `originals` gives the forward graph's op for a value."""
    saved: dict[str, Op] = {}
    costly: set[Op] = set()
    for op in graph.ops:
        # A product with its bias, or a sum of products, is saved whole: an activation is differentiated there.
        summed = _is_weighted_sum(op) and any(_unrounded(one) in costly for one in op.operands if one.dims == op.dims)
        if summed or type(op) in (g.Linear, g.GroupedGemm, g.Combine):
            costly.add(op)

    # Ids that were computed again, from values that were rounded another way, could move the saved rows.
    costly |= {op for op in graph.ops if isinstance(op, g.TopK)}
    costly |= {ids for ids in (graph.sort.operands if graph.sort else ()) if _depends_on_floats(ids)}

    def stand_in(value: Op) -> Op | None:
        op = originals.get(value)
        if op is None or op not in costly:
            return None
        name = unique(f"saved_{graph.names[op]}"[:36], {*saved, *graph.inputs, *graph.results})
        saved[name] = elementwise(
            lambda z: z, op, element=Element.index if op.type.element == "index" else Element.model
        )
        return g.Input((), saved[name].type, name=name)

    return Derivative(saved, unquantized(rebuilt(gradients, stand_in)))


def _depends_on_floats(ids: Op) -> bool:
    """Other than by way of a top-k, which is saved itself."""
    found = [ids]
    for op in found:
        found += [operand for operand in op.operands if operand not in found and not isinstance(op, g.TopK)]
    return any(op.type.element != "index" for op in found)


def _is_weighted_sum(op: Op) -> bool:
    """Whether it adds up several operands with constant factors, so that its derivative reads none of them."""
    if not isinstance(op, g.Map) or len(op.operands) < 2:
        return False
    seed = Var("seed", F32)
    slopes = pull_back(op.body, seed)
    return len(slopes) == len(op.operands) and all(slope.free == {seed} for slope in slopes.values())


def _unrounded(op: Op) -> Op:
    return op.operands[0] if isinstance(op, g.Map) and op.body is op.arguments[0] else op


def unquantized(results: dict[str, Op]) -> dict[str, Op]:
    """The results with no activation rounded to FP8."""
    return rewritten(results, lambda op: op.operands[0] if isinstance(op, g.Quantize) else op)


def rewritten(results: Mapping[str, Op], rule: Callable[[Op], Op]) -> dict[str, Op]:
    """The results with `rule` applied to each op, once it has been to the op's operands."""
    new: dict[Op, Op] = {}
    for op in Graph(results).ops:
        operands = tuple(new[operand] for operand in op.operands)
        new[op] = rule(op if operands == op.operands else replace(op, operands=operands))
    return {name: new[op] for name, op in results.items()}


def rebuilt(results: dict[str, Op], stand_in: Callable[[Op], Op | None]) -> dict[str, Op]:
    """The results with some of the ops before them replaced, latest first."""
    new: dict[Op, Op] = {}
    asked: set[Op] = set()
    stack = list(reversed(results.values()))
    while stack:
        op = stack[-1]
        if op not in asked:
            asked.add(op)
            if other := stand_in(op):
                new[op] = other
            else:
                stack += reversed(op.operands)
            continue
        if stack.pop() not in new:
            operands = tuple(new[operand] for operand in op.operands)
            new[op] = op if operands == op.operands else replace(op, operands=operands)
    return {name: new[op] for name, op in results.items()}
