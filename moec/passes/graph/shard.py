"""Expert parallelism: `shard` puts the exchanges into a graph, and `cut` gives the local graphs between them.

%order = sort(%ids)                        %owners = assign(%ids)
%rows = permute(%x, %order)                %order = sort(dispatch(%ids, %owners))
...                                  =>    %rows = permute(dispatch(%x, %owners), %order)
%y = combine(%out, %order)                 ...
                                           %y = return(combine(%out, %order), %owners)
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache

from moec.errors import IRError
from moec.ir import graph as g
from moec.ir.exchange import Assign, Dispatch, Return, visiting
from moec.ir.graph import ROW, TOKEN, Element, Graph, Op, elementwise
from moec.ir.verify import verify
from moec.passes.graph.autodiff import rebuilt


def shard(graph: Graph, ranks: int) -> Graph:
    """Everything from the sort to the combine runs where its experts are, and so a rank sums before it returns."""
    sort = graph.sort
    if sort is None or isinstance(sort.operands[0], g.Expand):
        raise IRError("only a graph that sorts its own tokens by expert can be sharded")
    owners = Assign(sort.operands[:1], sort.experts, ranks, name="owners")
    new: dict[Op, Op] = {}

    @cache
    def sent(op: Op) -> Op:
        if isinstance(op, g.Quantize):  # where its product is, which takes the codes as they are made
            return replace(op, operands=(sent(op.operands[0]),))
        return Dispatch((new[op], owners), name=f"sent_{graph.names[op]}"[:40])

    for op in graph.ops:
        remote = ROW in op.dims or isinstance(op, g.Combine)
        operands = tuple(sent(one) if remote and TOKEN in one.dims else new[one] for one in op.operands)
        new[op] = op if operands == op.operands else replace(op, operands=operands)
        if isinstance(op, g.Combine):
            partial = elementwise(lambda z: z, new[op], element=Element.model, name="partial")
            new[op] = Return((partial, owners), name="returned")
    sharded = Graph({name: new[op] for name, op in graph.results.items()})
    verify(sharded, "after shard")
    return sharded


@dataclass(frozen=True)
class Parts:
    """One rank's work, in order. Inputs and results are named as the values of the sharded graph are.

    A part with nothing to compute is None.
    """

    before: Graph | None  # what the dispatch waits for
    ids: tuple[str, str]  # the assigned ids, at home and away
    sent: Mapping[str, str]  # the floats that are dispatched, by their names away
    beside: Graph | None  # what needs no other rank, and so runs while tokens travel
    experts: Graph  # on the visitors
    partial: str  # its one result
    returned: str
    after: Graph | None
    results: Mapping[str, str]  # the value that gives each of the graph's results


def cut(graph: Graph, held: int, everyone: bool = False) -> Parts:
    """The parts for a rank that holds `held` experts, whose ids count from 0 there.

    `everyone` says that it gets every token, and not just those that need it, which bears on its schedule.
    """
    away, names = visiting(graph), graph.names
    returns = [op for op in graph.ops if isinstance(op, Return)]
    if len(returns) != 1:
        raise IRError(f"moec runs a sharded graph with one `return`, and this has {len(returns)}")
    partial, owners = returns[0].operands
    dispatches = {op: op.operands[0] for op in graph.ops if isinstance(op, Dispatch)}
    late = _descendants(graph, returns[0])
    # An identity of the returned rows would only copy them.
    finals = {
        name: op.operands[0] if _copies(op) and op.operands[0] in late else op for name, op in graph.results.items()
    }
    # A value of weights alone, such as a decoded one, belongs to whichever part reads it.
    computed = dict.fromkeys(op for op in graph.ops if op.operands and op.type.per_token)
    home = [op for op in computed if not (op in away or op in late or op is owners)]
    early = set(Graph({names[op]: op for op in dispatches.values()}).ops)
    # Results that only steer, such as scores, follow from the router's product at no cost.
    early |= {step for op in finals.values() if op not in late for step in Graph({"": op}).ops}
    before, beside = [op for op in home if op in early], [op for op in home if op not in early]
    after = [op for op in Graph(finals).ops if op in late and op is not returns[0]]

    def part(ops: Iterable[Op]) -> Graph | None:
        inside = dict.fromkeys(ops)
        read = {*finals.values(), *(operand for op in graph.ops if op not in inside for operand in op.operands)}
        given = {op: g.Input((), op.type, name=names[op]) for op in computed if op not in {*inside, graph.sort}}
        results = {names[op]: op for op in inside if op in read}
        return Graph(rebuilt(results, given.get)) if results else None

    experts = part(op for op in graph.ops if op in away and op not in dispatches)
    assert experts is not None and list(experts.results) == [names[partial]]
    return Parts(
        before=part(before),
        ids=next((names[value], names[op]) for op, value in dispatches.items() if value is owners.operands[0]),
        sent={names[op]: names[value] for op, value in dispatches.items() if value.type.element != "index"},
        beside=part(beside),
        experts=_narrowed(experts, held, everyone),
        partial=names[partial],
        returned=names[returns[0]],
        after=part(after),
        results={name: names[op] for name, op in finals.items()},
    )


def _descendants(graph: Graph, first: Op) -> set[Op]:
    found = {first}
    for op in graph.ops:
        if found.intersection(op.operands):
            found.add(op)
    return found


def _copies(op: Op) -> bool:
    return isinstance(op, g.Map) and op.body is op.arguments[0] and op.type == op.operands[0].type


def per_expert(graph: Graph) -> set[str]:
    """The inputs whose first dimension is the experts, which ranks divide among themselves."""
    weights = (operand for op in graph.ops if ROW in op.dims for operand in op.operands if not operand.type.per_token)
    sources = Graph({graph.names[op]: op for op in weights}).inputs
    experts = {
        op.operands[isinstance(op, g.GroupedGemm)].dims[:1]
        for op in graph.ops
        if isinstance(op, g.GroupedGemm | g.Spread)
    }
    return {name for name, op in sources.items() if op.dims[:1] in experts}


def _narrowed(graph: Graph, held: int, everyone: bool) -> Graph:
    assert graph.sort is not None
    divided, experts, k = per_expert(graph), graph.sort.experts, graph.sort.operands[0].dims[1].size or 1
    visiting_share = 1 if everyone else 1 - (1 - held / experts) ** k
    among = max(held, round(experts * visiting_share))
    new: dict[Op, Op] = {}
    for op in graph.ops:
        operands = tuple(new[operand] for operand in op.operands)
        if isinstance(op, g.Input) and op.name in divided:
            dims = (replace(op.dims[0], size=held), *op.dims[1:])
            new[op] = replace(op, declared=replace(op.declared, dims=dims))
        elif isinstance(op, g.Sort):
            new[op] = replace(op, operands=operands, experts=held, among=among)
        else:
            new[op] = replace(op, operands=operands)
    return Graph({name: new[op] for name, op in graph.results.items()})
