"""Which of a graph's values reach memory. The others are computed where they are read.

    %g = grouped_gemm(%rows, %gate, %order)
    %act = map(%g) { silu(%g) }                 =>    stored: %act, since the next product would compute it again
    %out = grouped_gemm(%act, %down, %order)          for each of its column tiles

A value is stored where its reader would repeat costly work, or could not do it in its own loops. That judges one
reader at a time; `fuse` pins the further values that several readers would each compute.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from moec.ir import graph as g
from moec.ir.expr import Expr, walk
from moec.ir.graph import Graph, Op

# An expression that is inlined grows with each op. This bound keeps every later pass, and the emitted lines, short.
MOST_INLINED_DEPTH = 96

_GIVEN = (g.Input, g.Sort, g.Decode)  # never stored, and free to read
_COSTLY = (g.Linear, g.GroupedGemm, g.Combine, g.Reduce, g.Take, g.Put, g.Expand)


class Materialised:
    """`stored` holds the values that reach memory. Without `sorts`, a block owns its columns and combines in place."""

    def __init__(self, graph: Graph, sorts: bool, pinned: Collection[Op] = ()) -> None:
        self.graph, self.sorts = graph, sorts
        self.slots, self.short = _short_dims(graph)
        self.stored: set[Op] = set()
        self.deep: set[Op] = set()  # stored only to end a long chain, so never to be inlined again
        results, depths = set(graph.results.values()), dict[Op, int]()
        for op in graph.ops:
            for position, operand in enumerate(op.operands):
                if self._must_store(op, position, operand):
                    self._store(self._rounded_product(operand) if isinstance(op, g.Map) else operand)
            whole = self.is_router(op) or self.is_long_reduce(op) or isinstance(op, g.TopK | g.Outer | g.GroupedOuter)
            if whole or op in results or op in pinned:
                self._store(op)
            if isinstance(op, g.Quantize):
                # Unsorted stripes are narrower than a group, so there the reader of a product quantises it.
                self._store(op.operands[0] if not sorts and self.products(self.work(op)) else op)
            inherited = max((depths[one] for one in op.operands if one not in self.deep), default=0)
            depths[op] = inherited + (_depth(op.body) if isinstance(op, g.Map) else 0)
            if depths[op] > MOST_INLINED_DEPTH and isinstance(op, g.Map):
                self._store(op)
                self.deep.add(op)

    def is_router(self, op: Op) -> bool:
        return isinstance(op, g.Router) or (isinstance(op, g.Linear) and op.dims[1] in self.short)

    def is_long_reduce(self, op: Op) -> bool:
        return isinstance(op, g.Reduce) and not (op.type.per_token and op.over in self.short)

    def products(self, ops: Iterable[Op]) -> list[Op]:
        """Those that multiply rows by weights, apart from routers."""
        return [op for op in ops if isinstance(op, g.Linear | g.GroupedGemm) and not self.is_router(op)]

    def work(self, *values: Op) -> list[Op]:
        """The ops that reading these values would compute afresh."""
        found: dict[Op, None] = {}
        stack = list(values)
        while stack:
            op = stack.pop()
            if op not in found and op not in self.stored and not isinstance(op, _GIVEN):
                found[op] = None
                stack += op.operands
        return list(found)

    def _store(self, op: Op) -> None:
        if not isinstance(op, _GIVEN):
            self.stored.add(op)

    def _must_store(self, reader: Op, position: int, operand: Op) -> bool:
        work = self.work(operand)

        def has(*kinds: type[Op]) -> bool:
            return any(isinstance(op, kinds) for op in work)

        multiplies = has(g.Linear, g.GroupedGemm)
        match reader:
            case g.Combine() | g.Unpermute() if position == 0:
                # A token's rows lie in different tiles, and only a row's own tile knows its expert and its token.
                return self.sorts and has(g.Permute, g.Spread, *_COSTLY)
            case g.Put() | g.Pad():
                return True
            case g.Quantize():
                return has(g.Combine)
            case g.Map():
                # A dense product beside the combine runs with the grouped ones, on the matrix units.
                combines = any(isinstance(op, g.Combine) for op in self.work(*reader.operands))
                return self.sorts and multiplies and combines
            case g.Reduce() if reader.kind == "sum" and self.is_long_reduce(reader) and self.sorts:
                return has(g.Combine)  # a row's sum can run in its product's epilogue
            case g.Reduce() | g.TopK() | g.Broadcast():
                return multiplies or has(g.Combine)
            case g.Take() if position == 0:
                return multiplies or has(g.Combine)
            case g.GroupedOuter() if has(g.Spread):
                return True
        computes = any(isinstance(op, g.Map) and op.body is not op.arguments[0] for op in work)
        if computes and _is_matrix_product(reader) and operand.type.per_token:
            # Arithmetic on a product's operand would be repeated for each of its column tiles. One that only gathers
            # tokens bears that, since storing it would copy every token k times.
            rows = {one for op in work for one in op.operands if one.dims == operand.dims}
            if not (has(g.Permute) and rows and all(one in work for one in rows)):
                return True
        if computes and isinstance(reader, g.Permute) and len(operand.dims) == 2 and operand.dims[1] not in self.short:
            return True  # before it is gathered, a token's row costs a k-th as much to compute and to store
        return has(*_COSTLY)

    def _rounded_product(self, op: Op) -> Op:
        """Where a product's result is rounded to the model's dtype, which halves what is stored; else `op` itself."""
        sources = [operand for operand in op.operands if self.products(self.work(operand))]
        narrower = op.type.element != "model" and len(sources) == 1 and sources[0].type.element == "model"
        return sources[0] if narrower and isinstance(op, g.Map) else op


def _is_matrix_product(op: Op) -> bool:
    if isinstance(op, g.Outer | g.GroupedOuter):
        return sum(not isinstance(operand, g.Sort) for operand in op.operands) == 2
    return isinstance(op, g.Linear | g.GroupedGemm)


def _short_dims(graph: Graph) -> tuple[set[g.Dim], set[g.Dim]]:
    """A token's slots; and those with its router's outputs. One block holds either whole."""
    ids = [op.operands[0] for op in graph.ops if isinstance(op, g.Sort)]
    ids += [op.operands[1] for op in graph.ops if isinstance(op, g.Take | g.Put)]
    ids += [op for op in graph.ops if isinstance(op, g.TopK | g.Expand)]
    slots = {dim for op in ids for dim in op.dims[1:]}
    scores = [op.operands[0] if isinstance(op, g.TopK) else op for op in graph.ops if isinstance(op, g.TopK | g.Router)]
    return slots, slots | {op.dims[-1] for op in scores}


def _depth(body: Expr) -> int:
    depths: dict[Expr, int] = {}
    for node in walk(body):
        depths[node] = max((depths[arg] + 1 for arg in node.args), default=0)
    return depths[body]
