"""The sizes of a layer that its best schedule depends on."""

from __future__ import annotations

from dataclasses import dataclass

from moec.ir import graph as g
from moec.ir.dtype import DType
from moec.ir.formats import FORMATS, activation_group
from moec.ir.schedule import power_of_two

MAX_TOKENS = 65536  # a longer call runs in slices, which bounds its scratch


def bucket(tokens: int, stretch: int = 1) -> int:
    """Token counts share kernels up to the next power of two."""
    return min(power_of_two(tokens), MAX_TOKENS * stretch)


@dataclass(frozen=True)
class Shape:
    hidden: int
    inner: int
    experts: int
    top_k: int
    choices: int
    halves: int  # first products of an expert: 2 if it is gated
    shared: int
    dtype: DType
    biased: bool = False
    backward: bool = False
    weights: str = "model"  # the routed experts' format
    shared_weights: str = "model"
    fp8_products: bool = False

    def __str__(self) -> str:
        sizes = f"h{self.hidden}-i{self.inner}x{self.halves}-e{self.experts}-k{self.top_k}"
        flags = ["biased"] * self.biased + ["backward"] * self.backward
        if self.packed:
            flags += [self.weights, *[self.shared_weights] * bool(self.shared), *["products"] * self.fp8_products]
        return "-".join([sizes, f"c{self.choices}", f"s{self.shared}", self.dtype, *flags])

    @property
    def packed(self) -> bool:
        return self.weights != "model" or self.shared_weights != "model"

    @property
    def weight_bytes(self) -> float:
        """For each of a routed expert's weights."""
        return self._bytes(self.weights)

    @property
    def shared_weight_bytes(self) -> float:
        return self._bytes(self.shared_weights if self.shared else self.weights)

    @property
    def product_depth(self) -> int:
        """How deep the routed experts' FP8 products run between scales; 0 if they have none."""
        return activation_group(self.weights) if self.fp8_products else 0

    def _bytes(self, form: str) -> float:
        return FORMATS[form].bytes if form in FORMATS else self.dtype.size

    def experts_hit(self, tokens: int) -> float:
        """How many experts get a row, on average, under uniform routing."""
        return self.experts * (1 - (1 - self.top_k / max(self.choices, self.top_k)) ** tokens)

    @staticmethod
    def of(graph: g.Graph, dtype: DType) -> Shape:
        def widths(kind: type[g.Op]) -> list[int]:
            return [op.dims[-1].size or 1 for op in graph.ops if type(op) is kind]

        def form(kind: type[g.Op]) -> str:
            weights = [op.operands[1] for op in graph.ops if type(op) is kind]
            return next((op.format.name for op in weights if isinstance(op, g.Decode)), "model")

        hidden, sort = (graph.lead and graph.lead.dims[1].size) or 1, graph.sort
        experts, top_k = (sort.experts, sort.operands[0].dims[1].size or 1) if sort else (1, 1)
        grouped, shared = widths(g.GroupedGemm), widths(g.Linear)
        halves = 2 if len(grouped) > 2 else 1
        choices = max(widths(g.Router), default=(sort and sort.among) or experts)
        biased = any(isinstance(op, g.Spread) for op in graph.ops)
        sizes = hidden, (grouped or [hidden])[0], experts, top_k, choices, halves, (shared or [0])[0]
        products = any(isinstance(op, g.Quantize) for op in graph.ops)
        return Shape(*sizes, dtype, biased, False, form(g.GroupedGemm), form(g.Linear), products)
