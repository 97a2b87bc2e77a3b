"""The three levels of IR (graph, kernel, tile) and the scalar expressions that they share.

The names here build a graph from Python. `moec.ir.text` prints any level, and `moec.ir.parse` reads a graph back.
"""

from moec.ir.expr import call, maximum, minimum, where
from moec.ir.graph import (
    TOKEN,
    Combine,
    Dim,
    Element,
    Graph,
    GroupedGemm,
    Linear,
    Permute,
    Reduce,
    Router,
    Sort,
    Spread,
    Take,
    TopK,
    elementwise,
    tensor,
)

__all__ = [
    "TOKEN",
    "Combine",
    "Dim",
    "Element",
    "Graph",
    "GroupedGemm",
    "Linear",
    "Permute",
    "Reduce",
    "Router",
    "Sort",
    "Spread",
    "Take",
    "TopK",
    "call",
    "elementwise",
    "maximum",
    "minimum",
    "tensor",
    "where",
]
