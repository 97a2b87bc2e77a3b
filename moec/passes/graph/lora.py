"""Add LoRA to the routed experts, as two narrow products beside each of theirs.

%out = grouped_gemm(%rows, %down, %order)    =>    %low = grouped_gemm(%rows, %down_lora_a, %order)
                                                   %out = grouped_gemm(%rows, %down, %order)
                                                        + grouped_gemm(%low, %down_lora_b, %order)
"""

from __future__ import annotations

from functools import cache

from moec.errors import InputError
from moec.ir import graph as g
from moec.ir.expr import Expr
from moec.ir.graph import Dim, Element, Graph, Op, elementwise, tensor
from moec.passes.graph.autodiff import rewritten


def with_lora(graph: Graph, first: int, down: int) -> Graph:
    """The ranks are for the weights that have a spec's names: `gate` and `up`, which share their A, and `down`."""
    if not (first or down) or "y" not in graph.results:  # the latter only routes
        return graph
    ranks = {"gate": first, "up": first, "down": down}
    weights = {_weight_name(op) for op in graph.ops}
    if not {"up", "down"} <= weights:
        raise InputError("with_lora needs experts' weights with a spec's names; write any other LoRA in the layer")

    @cache
    def low_rank(rows: Op, order: Op, expert: Dim, name: str, rank: int) -> Op:
        factor = tensor(f"{name}_lora_a", expert, Dim(f"{name}_rank", rank), rows.dims[1])
        product = g.GroupedGemm((rows, factor, order), name=f"{name}_low_out")
        return elementwise(lambda z: z, product, element=Element.model, name=f"{name}_low")

    def adapted(op: Op) -> Op:
        if not ranks.get(name := _weight_name(op)):
            return op
        rows, weight, order = op.operands
        owner = "gate_up" if name != "down" and "gate" in weights else name
        low = low_rank(rows, order, weight.dims[0], owner, ranks[name])
        update = g.GroupedGemm((low, tensor(f"{name}_lora_b", weight.dims[0], op.dims[1], low.dims[1]), order))
        return elementwise(Expr.__add__, op, update, name=f"{name}_adapted")

    return Graph(rewritten(graph.results, adapted))


def _weight_name(op: Op) -> str:
    """Of a grouped product's weight, packed or not. Any other op has none."""
    if not isinstance(op, g.GroupedGemm):
        return ""
    weight = op.operands[1]
    return (weight.operands[0] if isinstance(weight, g.Decode) else weight).name
