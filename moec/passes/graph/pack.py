"""Give some of a graph's weights a packed format.

%w: tensor<expert x b x a x model>       =>    %w: tensor<expert x b x a x int4>, %w_scale: tensor<...>
%out = grouped_gemm(%rows, %w, %order)         %out = grouped_gemm(%rows, decode(%w, %w_scale), %order)
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

from moec.errors import InputError, IRError
from moec.ir import graph as g
from moec.ir.graph import Element, Graph, Op
from moec.passes.graph.autodiff import rebuilt, rewritten

_LOW_RANK = 4  # times smaller than the largest


def expert_weights(graph: Graph) -> list[str]:
    """The keywords of the routed experts' matrices. Far smaller ones, such as LoRA's, are there to be trained."""
    weights = [op.operands[1] for op in graph.ops if isinstance(op, g.GroupedGemm)]
    if any(isinstance(op, g.Decode) for op in weights):
        raise InputError("this layer's experts are packed already")
    sizes = {op: math.prod(dim.size or 0 for dim in op.dims) for op in weights if isinstance(op, g.Input)}
    if not sizes:
        raise InputError("this layer has no weight that goes straight into a grouped_gemm, and so nothing to pack")
    return list(dict.fromkeys(op.stack or op.name for op in sizes if sizes[op] * _LOW_RANK > max(sizes.values())))


def packed(graph: Graph, keywords: Collection[str], form: str) -> Graph:
    """Each of these keywords then takes codes, and has its scales beside it."""

    def decoded(op: Op) -> Op | None:
        if not isinstance(op, g.Input) or (keyword := op.stack or op.name) not in keywords:
            return None
        products = all(isinstance(one, g.Linear | g.GroupedGemm) for one in graph.users[op])
        upright = products and all(one.operands[0].dims[1:] == op.dims[-1:] for one in graph.users[op])
        if not upright or op.type.per_token or op.axis not in (None, len(op.dims) - 2):
            raise InputError(f"`{keyword}` cannot be packed: it must be [..., out, in], and only products may read it")
        codes = replace(op, declared=g.Type(op.dims, Element(form)), usual=None)
        parts = (
            replace(codes, declared=declared, name=op.name + suffix, stack=op.stack and op.stack + suffix)
            for suffix, declared in g.part_types(codes.type).items()
        )
        try:
            return g.Decode((codes, *parts), name=f"{op.name[:33]}_weight")
        except IRError as error:
            raise InputError(f"`{keyword}` cannot be packed as {form}: {error}") from None

    return Graph(rebuilt(dict(graph.results), decoded))


def weight_only(graph: Graph) -> Graph:
    """With activations in the model's dtype wherever they were rounded to FP8."""

    def unquantised(op: Op) -> Op:
        if not isinstance(op, g.Quantize):
            return op
        value = op.operands[0]
        if value.type.element == "model":
            return value
        if isinstance(value, g.Map):
            return replace(value, element=Element.model)
        return g.elementwise(lambda z: z, value, element=Element.model)

    quantises = any(isinstance(op, g.Quantize) for op in graph.ops)
    return Graph(rewritten(graph.results, unquantised)) if quantises else graph
