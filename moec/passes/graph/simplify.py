"""Graph clean-up: drop maps that do nothing, and compute equal ops once.

%a = map(%x) { %x } : model
%b = linear(%a, %w)              =>    %b = linear(%x, %w)
%c = linear(%x, %w)                    %y = map(%b, %b) { ... }
%y = map(%b, %c) { ... }
"""

from __future__ import annotations

from dataclasses import fields, replace
from typing import Any

from moec.ir.graph import Graph, Input, Map, Op


def simplify(graph: Graph) -> Graph:
    new: dict[Op, Op] = {}
    seen: dict[tuple[Any, ...], Op] = {}
    results = set(graph.results.values())
    for op in graph.ops:
        rebuilt = replace(op, operands=tuple(new[operand] for operand in op.operands))
        if op in results:
            new[op] = rebuilt
        elif isinstance(rebuilt, Map) and rebuilt.body is rebuilt.arguments[0] and rebuilt.type == op.operands[0].type:
            new[op] = rebuilt.operands[0]
        else:
            meaning = [getattr(rebuilt, f.name) for f in fields(op) if f.name != "name" or isinstance(op, Input)]
            new[op] = seen.setdefault((type(op), *meaning), rebuilt)
    return Graph({name: new[op] for name, op in graph.results.items()})
