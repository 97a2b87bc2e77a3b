"""Problems: what a kernel computes, with no names in it. Tilings, costs, records and kernel names go by these."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

from moec.ir.dtype import DType
from moec.ir.formats import FORMATS


class Kind(StrEnum):
    router = "router"  # a dense product whose few outputs steer the layer
    select = "select"  # work on a token's scores and slots, such as top-k
    count = "count"  # type: ignore[assignment]  # the three steps of the counting sort
    scan = "scan"
    scatter = "scatter"
    gemm = "gemm"  # a dense product
    gather_gemm = "gather_gemm"  # a product for each expert, of rows that are gathered from tokens
    grouped_gemm = "grouped_gemm"  # the same, of rows that already lie in order
    outer = "outer"  # a product whose depth is the tokens or rows: a weight's gradient
    narrow = "narrow"  # a `gemm` or an `outer` with a side too short for large tiles
    combine = "combine"  # each token's sum over its rows
    map = "map"  # elementwise
    row = "row"  # a whole row stays in registers while it is reduced and then used, as in a norm
    sum = "sum"  # a reduction whose input is streamed
    quantize = "quantize"


SORT_KINDS = (Kind.count, Kind.scan, Kind.scatter)
ROUTING_KINDS = (Kind.router, Kind.select, *SORT_KINDS)
GROUPED_KINDS = (Kind.gather_gemm, Kind.grouped_gemm)


@dataclass(frozen=True)
class Routing:
    """Each token takes `top_k` of `choices`. Those below `experts` get a row."""

    experts: int = 1
    top_k: int = 1
    choices: int = 1

    def experts_hit(self, tokens: int) -> float:
        """How many experts get a row, on average, under uniform routing."""
        return self.experts * (1 - (1 - self.top_k / max(self.choices, self.top_k)) ** tokens)


@dataclass(frozen=True)
class Product:
    """Matrix products that one tile computes side by side: each is `cols` wide and `depth` deep.

    Products that are added up share an accumulator, and their depths add. For an `outer`, `depth` is the height of
    the result, since the sum runs over tokens or rows.
    """

    grouped: bool  # each expert has its own matrix
    cols: int
    depth: int
    accumulators: int = 1
    weights: str = "model"  # or a packed format
    fp8_depth: int = 0  # if the other operand is FP8 too, how deep a sum runs between scales
    terms: int = 1  # the products that add up in one accumulator
    transposed: bool = False  # the depth runs down its matrix's columns, as in a backward pass

    def weight_bytes(self, dtype: DType) -> float:
        """For each weight."""
        return FORMATS[self.weights].bytes if self.weights in FORMATS else dtype.size


@dataclass(frozen=True)
class Problem:
    """The work of a launch that one tiling cuts into blocks. It holds for any token count."""

    kind: Kind
    dtype: DType  # of the products' operands, or of the model if there are none
    routing: Routing
    cols: int = 1  # of the widest result
    products: tuple[Product, ...] = ()  # the first is the largest; the others take the tiles that suit it
    per_row: bool = False  # results have a row for each slot, and not for each token
    combines: bool = False  # it sums each token's slots
    reads: int = 0  # tensors of the result's size that it reads, apart from the products' operands
    writes: int = 1  # and that it stores
    biased: bool = False  # the epilogue reads a vector of each expert's
    quantises: int = 0  # the group in which the epilogue rounds to FP8, if it does
    quantises_input: bool = False  # the product's input is rounded to FP8 as it is read
    minor_weights: int = 0  # of each expert, in low-rank products that only add to an accumulator

    @property
    def packed(self) -> bool:
        return any(product.weights != "model" for product in self.products)

    @cached_property
    def key(self) -> str:
        """Such as `gather_gemm-768x2-k2048-bf16`. Problems with one key can take one tiling.

        It leaves out what varies between the entry points of one layer, such as a shared expert and saved values.
        """
        if not self.products:
            return f"{self.kind}-{self.cols}" if self.kind in (Kind.row, Kind.map, Kind.combine) else str(self.kind)
        main = self.products[0]
        width = f"{main.cols}x{main.accumulators}" if main.accumulators > 1 else str(main.cols)
        notes = [
            main.weights if main.weights != "model" else "",
            "fp8_products" if main.fp8_depth else "",
            f"quantises{self.quantises}" if self.quantises else "",
            "reads" if self.reads else "",
        ]
        return "-".join([self.kind, width, f"k{main.depth}", self.dtype, *filter(None, notes)])


def selection(beside: Problem) -> Problem:
    """The problem of adding up a few partial sums that the caller is to get. Every schedule has a tiling for it."""
    return Problem(Kind.select, beside.dtype, beside.routing)
