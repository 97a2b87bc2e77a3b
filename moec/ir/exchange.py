"""The graph ops that move tokens between ranks.

A sharded graph describes all ranks at once. Between `dispatch` and `return`, its tokens are visitors: one copy of a
token for each rank that holds one of its experts. `moec.passes.graph.shard` places these ops, and cuts a graph at them.
"""

from __future__ import annotations

from dataclasses import dataclass

from moec.errors import IRError
from moec.ir.graph import MAX_CHOICES, TOKEN, Element, Graph, Op, Type


@dataclass(frozen=True, eq=False)
class Assign(Op):
    """ids [token, slot] -> the rank that serves each slot, or -1 for an id outside [0, experts).

    Which rank that is depends on the placement, and changes no result.
    """

    experts: int
    ranks: int

    def infer(self) -> Type:
        self.expect("index")
        dims = self.operands[0].dims
        self.need(len(dims) == 2 and dims[0] == TOKEN, "[token, slot]")
        self.need(1 <= self.experts <= MAX_CHOICES and self.ranks >= 1, f"1 to {MAX_CHOICES} experts, and a rank")
        return Type(dims, Element.index)


@dataclass(frozen=True, eq=False)
class Dispatch(Op):
    """(values [token, a], owners) -> what each visitor's token holds. Of the ids, other ranks' slots become -1."""

    def infer(self) -> Type:
        self.expect("any", "index")
        values, owners = self.operands
        self.need(isinstance(owners, Assign), "the result of `assign`")
        self.need(len(values.dims) == 2 and values.dims[0] == TOKEN, "[token, a]")
        self.need(values.type.element != "index" or values is owners.operands[0], "floats, or the assigned ids")
        return values.type


@dataclass(frozen=True, eq=False)
class Return(Op):
    """(values [token, a], owners) -> [token, a]: the sum over each token's visitors."""

    def infer(self) -> Type:
        self.expect("model", "index")
        values, owners = self.operands
        self.need(isinstance(owners, Assign), "the result of `assign`")
        self.need(len(values.dims) == 2 and values.dims[0] == TOKEN, "[token, a]")
        return values.type


EXCHANGE_OPS = (Assign, Dispatch, Return)


def visiting(graph: Graph) -> set[Op]:
    """The values that belong to visitors. Raises IRError where they meet a rank's own tokens."""
    away: set[Op] = set()
    for op in graph.ops:
        sides = [operand in away for operand in op.operands if operand.type.per_token]
        if isinstance(op, EXCHANGE_OPS):
            fits = sides == ([True, False] if isinstance(op, Return) else [False] * len(sides))
        else:
            fits = len(set(sides)) <= 1
        if not fits:
            raise IRError(f"%{graph.names[op]} confuses a rank's own tokens with those dispatched to it")
        if isinstance(op, Dispatch) or (any(sides) and not isinstance(op, Return)):
            away.add(op)
    for name, op in graph.results.items():
        if op in away:
            raise IRError(f"the result `{name}` was dispatched, and needs a `return`")
    if sum(isinstance(op, Assign) for op in graph.ops) > 1:
        raise IRError("a graph assigns at most once")
    return away
