"""Which of a graph's values reach memory, and in which stage. The others are computed where they are read."""

from __future__ import annotations

from moec.ir import graph as g
from moec.ir.graph import Graph, Op

_PRODUCTS: set[type[Op]] = {g.Linear, g.GroupedGemm}
_HEAVY = {*_PRODUCTS, g.Combine}
_COSTLY = {*_HEAVY, g.Reduce, g.Take, g.Put, g.Expand}


def place(graph: Graph, sorts: bool) -> dict[Op, str]:
    """The stage of each stored value. Without `sorts`, a block owns its output columns and combines in place."""
    placer = _Placer(graph, sorts)
    for op in graph.ops:
        placer.visit(op)
    return placer.stages


def short_dims(graph: Graph) -> set[g.Dim]:
    """A token's slots and its router's outputs, which one block holds whole."""
    ids = [op.operands[0] for op in graph.ops if isinstance(op, g.Sort)]
    ids += [op.operands[1] for op in graph.ops if isinstance(op, g.Take | g.Put)]
    chosen = [op.operands[0] if isinstance(op, g.TopK) else op for op in graph.ops if isinstance(op, g.TopK | g.Router)]
    return {op.dims[-1] for op in (*ids, *chosen)}


class _Placer:
    def __init__(self, graph: Graph, sorts: bool) -> None:
        self.sorts, self.results, self.short = sorts, set(graph.results.values()), short_dims(graph)
        self.stages: dict[Op, str] = {}

    def work(self, op: Op) -> list[Op]:
        """The ops that reading this value would compute afresh."""
        found, stack = [], [op]
        while stack:
            step = stack.pop()
            if step not in found and step not in self.stages and not isinstance(step, g.Input | g.Sort | g.Decode):
                found.append(step)
                stack += step.operands
        return found

    def kinds(self, op: Op) -> set[type[Op]]:
        return {type(step) for step in self.work(op)}

    def visit(self, op: Op) -> None:
        for position, operand in enumerate(op.operands):
            if self.must_store(op, position, operand):
                self.store(self.rounded_product(operand) if isinstance(op, g.Map) else operand)
        long_sum = isinstance(op, g.Reduce) and op.operands[0].dims[1] not in self.short
        if long_sum or isinstance(op, g.Router | g.TopK | g.Outer | g.GroupedOuter) or op in self.results:
            self.store(op)
        if isinstance(op, g.Quantize):
            # The decode family's stripes are narrower than a group, so there the reader of a product quantises it.
            narrow = not self.sorts and self.kinds(op) & _PRODUCTS
            self.store(op.operands[0] if narrow else op)

    def must_store(self, op: Op, position: int, operand: Op) -> bool:
        kinds = self.kinds(operand)
        if isinstance(op, g.Combine | g.Unpermute) and position == 0:
            return self.sorts
        if isinstance(op, g.Put):
            return True
        if isinstance(op, g.Quantize):
            return g.Combine in kinds
        if isinstance(op, g.Map):
            # A dense product beside the combine runs with the grouped ones, on the matrix units.
            return self.sorts and bool(kinds & _PRODUCTS) and any(g.Combine in self.kinds(one) for one in op.operands)
        if isinstance(op, g.Reduce) and op.kind == "sum" and operand.dims[1] not in self.short:
            return g.Combine in kinds  # a row sum runs in its product's epilogue
        if isinstance(op, g.Reduce | g.TopK | g.Broadcast) or (isinstance(op, g.Take) and position == 0):
            return bool(kinds & _HEAVY)
        if isinstance(op, g.GroupedOuter) and g.Spread in kinds:
            return True
        if isinstance(op, g.Linear | g.GroupedGemm | g.Outer | g.GroupedOuter) and operand.dims[0].size is None:
            # Arithmetic on a product's operand would be repeated for each of its column tiles. A gathered operand
            # bears that, since storing it would copy every token k times.
            work = self.work(operand)
            computes = any(isinstance(step, g.Map) and step.body is not step.arguments[0] for step in work)
            if computes and not any(isinstance(step, g.Permute) and len(step.dims) == 2 for step in work):
                return True
        return bool(kinds & _COSTLY)

    def rounded_product(self, op: Op) -> Op:
        """Where a product's result is rounded to the model's dtype, which halves what is stored; else `op` itself."""
        sources = [operand for operand in op.operands if self.kinds(operand) & _PRODUCTS]
        narrower = op.type.element != "model" and len(sources) == 1 and sources[0].type.element == "model"
        return sources[0] if narrower and isinstance(op, g.Map) else op

    def store(self, op: Op) -> None:
        if op in self.stages or isinstance(op, g.Input | g.Sort | g.Decode):
            return
        work = self.work(op)
        products = [step for step in work if type(step) in _PRODUCTS]
        if isinstance(op, g.Router):
            stage = "logits"
        elif (isinstance(op, g.Outer) and len(op.dims) == 2 and op.dims[0] in self.short) or (
            products and all(step.operands[0].dims[1] in self.short for step in products)
        ):
            stage = "steer"  # a router's gradients, which are too narrow for the experts' tiles
        elif isinstance(op, g.Outer | g.GroupedOuter):
            stage = "outer" if len(op.dims) == 2 + isinstance(op, g.GroupedOuter) else "sum"
        elif products:
            earlier = Graph({str(n): step.operands[0] for n, step in enumerate(products)}).ops
            second = any(type(step) in _PRODUCTS for step in earlier) or g.Combine in self.kinds(op)
            stage = "down" if second else "up"
        elif isinstance(op, g.Quantize):
            stage = "quantize"
        elif isinstance(op, g.Reduce) and op.operands[0].dims[1] not in self.short:
            stage = "sum"
        else:
            stage = "select" if op.dims[0] == g.TOKEN and set(op.dims[1:]) <= self.short else "combine"
        self.stages[op] = stage
