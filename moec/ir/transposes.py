"""The transposes of the ops in `moec.ir.ops`, which derivatives need."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from moec.ir.ops import Op, Sort
from moec.ir.types import ROW, TOKEN, Dim, Element, Type


@dataclass(frozen=True, eq=False)
class Broadcast(Op):
    """[token] -> [token, dim:size], or the same for rows."""

    dim: str
    size: int

    def infer(self) -> Type:
        self.expect("float")
        self.need(self.operands[0].dims in ((TOKEN,), (ROW,)), "[token] or [row]")
        return Type((*self.operands[0].dims, Dim(self.dim, self.size)), Element.f32)


@dataclass(frozen=True, eq=False)
class Put(Op):
    """(values [token, slot], ids [token, slot]) -> [token, dim:size]: the sum of the values with each id."""

    dim: str
    size: int

    def infer(self) -> Type:
        self.expect("float", "index")
        values, ids = self.operands
        self.need(values.dims == ids.dims and len(ids.dims) == 2 and ids.dims[0] == TOKEN, "[token, slot] twice")
        return Type((TOKEN, Dim(self.dim, self.size)), Element.f32)


@dataclass(frozen=True, eq=False)
class Pad(Op):
    """The elements along `dim` as those of `into`:`size` from `start` and `step` apart. The others are 0."""

    dim: str
    into: str
    size: int
    start: int = 0
    step: int = 1

    @property
    def over(self) -> Dim:
        return next(dim for dim in self.operands[0].dims if dim.name == self.dim)

    def infer(self) -> Type:
        self.expect("float")
        dims = self.operands[0].dims
        self.need(any(dim.name == self.dim and dim.size for dim in dims), f"a fixed dimension `{self.dim}`")
        last = self.start + self.step * ((self.over.size or 0) - 1)
        self.need(self.step > 0 and 0 <= self.start <= last < self.size, "room for its elements")
        return Type(tuple(Dim(self.into, self.size) if dim == self.over else dim for dim in dims), Element.f32)


@dataclass(frozen=True, eq=False)
class Unpermute(Op):
    """(values [row], order) -> [token, slot]. A slot with no row gets 0."""

    def infer(self) -> Type:
        self.expect("float", "order")
        self.need(self.operands[0].dims == (ROW,), "[row]")
        return Type(self.operands[1].operands[0].dims, Element.f32)


@dataclass(frozen=True, eq=False)
class Outer(Op):
    """(a [token, m], b [token, n] if any) -> [m, n] or [m]: the sum over tokens of a, or of its product with b.

    A lone [token] gives a scalar.
    """

    def infer(self) -> Type:
        self.expect("float", "float?")
        self.need(_summable(self.operands, TOKEN), "[token, m] and [token, n]")
        return Type(tuple(dim for one in self.operands for dim in one.dims[1:]), Element.f32)


@dataclass(frozen=True, eq=False)
class GroupedOuter(Op):
    """(order, a [row, m], b [row, n] if any) -> [dim, m, n] or [dim, m]: `outer` over each expert's rows."""

    dim: str

    def infer(self) -> Type:
        self.expect("order", "float", "float?")
        order, *factors = self.operands
        assert isinstance(order, Sort)
        self.need(_summable(factors, ROW), "[row, m] and [row, n]")
        return Type((Dim(self.dim, order.experts), *(dim for one in factors for dim in one.dims[1:])), Element.f32)


def _summable(factors: Sequence[Op], over: Dim) -> bool:
    ranks = (1, 2) if len(factors) == 1 else (2,)
    return all(len(one.dims) in ranks and one.dims[0] == over for one in factors)
