"""The ops of a forward graph. Each checks its operands when it is built; `moec.ir.interpret` defines its meaning."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from moec.errors import IRError
from moec.ir.conventions import DEFAULT_ATTRIBUTES
from moec.ir.dtype import F8, F32, I32, U8
from moec.ir.expr import Expr, Operand, Var, const
from moec.ir.formats import FORMATS, ZERO_POINT, Format
from moec.ir.types import MAX_CHOICES, MAX_TOP_K, ROW, TOKEN, Dim, Element, Type, check_name, require


@dataclass(frozen=True, eq=False)
class Op:
    """An op and the one value that it gives. Fields after `operands` and `name` are its attributes."""

    operands: tuple[Op, ...]
    name: str = field(default="", kw_only=True)

    def __post_init__(self) -> None:
        if self.name:
            check_name(self.name)
        _ = self.type

    @cached_property
    def type(self) -> Type:
        return self.infer()

    @property
    def dims(self) -> tuple[Dim, ...]:
        return self.type.dims

    def infer(self) -> Type:
        raise NotImplementedError

    def expect(self, *kinds: str) -> None:
        """Check the operands: each kind is `float`, `index`, `order` or `any`, and ends in `?` if optional."""
        least = sum(not kind.endswith("?") for kind in kinds)
        require(least <= len(self.operands) <= len(kinds), f"{mnemonic(type(self))} takes ({', '.join(kinds)})")
        allowed = {"float": ("model", "f32"), "any": ("model", "f32", "index")}
        for operand, kind in zip(self.operands, (kind.rstrip("?") for kind in kinds), strict=False):
            self.need(operand.type.element in allowed.get(kind, (kind,)), f"an operand of kind `{kind}`")

    def need(self, condition: bool, what: str) -> None:
        if not condition:
            given = ", ".join(str(operand.type) for operand in self.operands)
            raise IRError(f"{mnemonic(type(self))} needs {what}, and got ({given})")


def mnemonic(kind: type[Op]) -> str:
    return re.sub(r"(?<!^)([A-Z])", r"_\1", kind.__name__).lower()


@dataclass(frozen=True, eq=False)
class Input(Op):
    """A tensor that the caller passes under the keyword `name`. With no dimensions, it is a scalar.

    Two inputs may also come as one tensor, under the keyword `stack`: they are its halves 0 and 1 along `axis`.
    `usual` is "f32" if kernels that are built before any call should expect that, and not the model's dtype.
    """

    declared: Type
    stack: str | None = None
    axis: int | None = None
    half: int | None = None
    usual: str | None = None

    def infer(self) -> Type:
        require(bool(self.name), "an input needs a name")
        require(self.declared.element != "order", f"%{self.name} cannot be an order; only `sort` gives one")
        require(self.usual in (None, "f32"), f'%{self.name}: `usual` can only be "f32"')
        if (self.stack, self.axis, self.half) != (None, None, None):
            check_name(self.stack or "")
            fixed = [n for n, dim in enumerate(self.declared.dims) if dim.size and not self.declared.per_token]
            fits = self.half in (0, 1) and self.axis in fixed
            require(fits, f"%{self.name} must be a weight, and `half` 0 or 1 of its stack along one `axis`")
        return self.declared


@dataclass(frozen=True, eq=False)
class Linear(Op):
    """(x [token, a], weight [b, a] or [a, b]) -> [token, b]."""

    def infer(self) -> Type:
        self.expect("float", "float")
        x, weight = (operand.dims for operand in self.operands)
        self.need(len(x) == len(weight) == 2 and x[0] == TOKEN and x[1] in weight, "[token, a] and [b, a]")
        return Type((TOKEN, weight[x[1] == weight[0]]), Element.f32)


@dataclass(frozen=True, eq=False)
class Router(Linear):
    """A narrow `linear` whose result steers the layer, and is kept in fp32."""

    def infer(self) -> Type:
        result = super().infer()
        self.need((result.dims[1].size or 0) <= MAX_CHOICES, f"at most {MAX_CHOICES} outputs")
        return result


@dataclass(frozen=True, eq=False)
class Map(Op):
    """An expression at each element. Operands broadcast by dimension name; operand n is `argument(n, ...)`."""

    body: Expr
    element: Element

    def infer(self) -> Type:
        self.expect(*["any"] * max(1, len(self.operands)))
        widest = max((operand.dims for operand in self.operands), key=len)
        self.need(
            all(set(operand.dims) <= set(widest) for operand in self.operands), "one operand with every dimension"
        )
        self.need(self.body.free <= set(self.arguments), "a body that reads only its operands")
        whole = self.element == "index" and not self.body.dtype.floating
        self.need(whole or self.element in ("model", "f32"), "a float result")
        return Type(widest, self.element)

    @property
    def arguments(self) -> list[Var]:
        return [argument(n, operand) for n, operand in enumerate(self.operands)]


def argument(position: int, operand: Op) -> Var:
    return Var(f"a{position}", I32 if operand.type.element == "index" else F32)


@dataclass(frozen=True, eq=False)
class Reduce(Op):
    """The sum or the maximum along `dim`, by default the last: [token, a] -> [token], or [a, b] -> [b]."""

    kind: str
    dim: str | None = None

    @property
    def over(self) -> Dim:
        dims = self.operands[0].dims
        return next((dim for dim in dims if dim.name == self.dim), dims[-1])

    def infer(self) -> Type:
        self.expect("float")
        values = self.operands[0].type
        self.need(self.kind in ("sum", "max"), 'the kind "sum" or "max"')
        self.need(len(values.dims) == 2 if values.per_token else bool(values.dims), "[token, a], [row, a] or a weight")
        self.need(self.dim in (None, self.over.name) and bool(self.over.size), "a dimension of fixed size to reduce")
        return Type(tuple(dim for dim in values.dims if dim != self.over), Element.f32)


@dataclass(frozen=True, eq=False)
class TopK(Op):
    """keys [token, choice] -> ids [token, slot], best first. Ties go to the lowest id, and NaN beats any number.

    With `groups` (count, kept, best), only the kept groups take part; a group ranks by the sum of its best keys.
    """

    k: int
    groups: tuple[int, int, int] | None = None
    dim: str | None = None  # the name of the result's last dimension, if not `slot`

    def infer(self) -> Type:
        self.expect("float")
        dims = self.operands[0].dims
        self.need(len(dims) == 2 and dims[0] == TOKEN, "[token, choice]")
        choices = dims[1].size or 0
        count, kept, best = self.groups or (1, 1, 1)
        self.need(choices <= MAX_CHOICES and 1 <= self.k <= MAX_TOP_K, f"k <= {MAX_TOP_K} of at most {MAX_CHOICES}")
        self.need(1 <= kept <= count and choices % count == 0, "groups that divide the choices")
        self.need(
            1 <= best <= choices // count and self.k <= kept * choices // count, "groups that hold enough choices"
        )
        return Type((TOKEN, Dim(self.dim or "slot", self.k)), Element.index)


@dataclass(frozen=True, eq=False)
class Take(Op):
    """(values, ids) -> values, with the dimension `dim` read at `ids`. Out of range gives 0, or -1 for an index.

    With `past`, an id past the end gives that instead, and so can be told from a negative one.
    """

    dim: str
    past: int | None = None

    def infer(self) -> Type:
        self.expect("any", "index")
        values, ids = self.operands
        names = [dim.name for dim in values.dims]
        self.need(self.dim in names and self.dim not in ("token", "row"), f"values with a fixed dimension `{self.dim}`")
        self.need(ids.dims[:1] == (TOKEN,) and ROW not in values.dims, "ids for each token")
        rest = tuple(dim for dim in values.dims if dim.name != self.dim and dim not in ids.dims)
        return Type(ids.dims + rest, Element.index if values.type.element == "index" else Element.f32)


@dataclass(frozen=True, eq=False)
class Slice(Op):
    """`size` elements along `dim`, from `start` and `step` apart, as the dimension `into`.

    A slice of all of them renames the dimension, as the result of a square matrix needs to be added to its operand.
    """

    dim: str
    into: str
    size: int
    start: int = 0
    step: int = 1

    @property
    def over(self) -> Dim:
        return next(dim for dim in self.operands[0].dims if dim.name == self.dim)

    def infer(self) -> Type:
        self.expect("any")
        values = self.operands[0].type
        self.need(any(dim.name == self.dim and dim.size for dim in values.dims), f"a fixed dimension `{self.dim}`")
        last = self.start + self.step * (self.size - 1)
        self.need(self.step > 0 and 0 <= self.start <= last < (self.over.size or 0), "elements within the dimension")
        dims = tuple(Dim(self.into, self.size) if dim == self.over else dim for dim in values.dims)
        return Type(dims, values.element)


@dataclass(frozen=True, eq=False)
class Sort(Op):
    """ids [token, slot] -> one row for each slot, grouped by expert. An id outside [0, experts) gets no row.

    `among`, if the ids were chosen among more experts than these, says how many. It only guides the schedule.
    """

    experts: int
    among: int | None = None

    def infer(self) -> Type:
        self.expect("index")
        dims = self.operands[0].dims
        self.need(len(dims) == 2 and dims[0] == TOKEN and (dims[1].size or 0) <= MAX_TOP_K, "[token, slot]")
        self.need(1 <= self.experts <= MAX_CHOICES, f"1 to {MAX_CHOICES} experts")
        self.need(self.among is None or self.experts <= self.among <= MAX_CHOICES, f"`among` up to {MAX_CHOICES}")
        return Type((ROW,), Element.order)


@dataclass(frozen=True, eq=False)
class Permute(Op):
    """(values [token, ...] or [token, slot], order) -> [row, ...]: what each row's token, or slot, holds."""

    def infer(self) -> Type:
        self.expect("float", "order")
        values, order = self.operands
        self.need(values.dims[:1] == (TOKEN,) and len(values.dims) <= 2, "[token], [token, a] or [token, slot]")
        return Type((ROW, *(dim for dim in values.dims if dim not in order.operands[0].dims)), values.type.element)


@dataclass(frozen=True, eq=False)
class Spread(Op):
    """(values [expert, a] or [expert], order) -> [row, a] or [row]: what each row's expert holds."""

    def infer(self) -> Type:
        self.expect("float", "order")
        values, order = self.operands
        assert isinstance(order, Sort)
        fits = len(values.dims) in (1, 2) and values.dims[0].size == order.experts
        self.need(fits, f"[expert:{order.experts}, a] or [expert:{order.experts}]")
        return Type((ROW, *values.dims[1:]), values.type.element)


@dataclass(frozen=True, eq=False)
class GroupedGemm(Op):
    """(rows [row, a], weight [expert, b, a] or [expert, a, b], order) -> [row, b], by each row's expert."""

    def infer(self) -> Type:
        self.expect("float", "float", "order")
        rows, weight, order = self.operands
        assert isinstance(order, Sort)
        fits = len(weight.dims) == 3 and rows.dims in ((ROW, weight.dims[1]), (ROW, weight.dims[2]))
        self.need(fits, "[row, a] and [expert, b, a]")
        self.need(weight.dims[0].size == order.experts, f"weights for {order.experts} experts")
        return Type((ROW, weight.dims[1 + (rows.dims[1] == weight.dims[1])]), Element.f32)


@dataclass(frozen=True, eq=False)
class Combine(Op):
    """(rows [row, a], order, gates [token, slot] if any) -> [token, a]: the weighted sum of each token's rows."""

    def infer(self) -> Type:
        self.expect("float", "order", "float?")
        rows, order, *gates = self.operands
        self.need(len(rows.dims) == 2 and rows.dims[0] == ROW, "[row, a]")
        self.need(rows.dims[1] not in order.operands[0].dims, "rows along another dimension than the slots")
        self.need(all(value.dims == order.operands[0].dims for value in gates), "one gate for each slot")
        return Type((TOKEN, rows.dims[1]), Element.f32)


@dataclass(frozen=True, eq=False)
class Expand(Op):
    """counts [expert] -> ids [token, slot:1], for tokens that are sorted by expert. Later ones get no expert's id."""

    def infer(self) -> Type:
        self.expect("index")
        dims = self.operands[0].dims
        self.need(len(dims) == 1 and 1 <= (dims[0].size or 0) <= MAX_CHOICES, "[expert]")
        return Type((TOKEN, Dim("slot", 1)), Element.index)


@dataclass(frozen=True, eq=False)
class Decode(Op):
    """(codes [..., b, a], their format's parts) -> the weight, which is never stored, and takes no gradient."""

    @property
    def format(self) -> Format:
        return FORMATS[self.operands[0].type.element]

    def infer(self) -> Type:
        self.need(bool(self.operands) and all(isinstance(one, Input) for one in self.operands), "inputs")
        codes, *parts = (operand.type for operand in self.operands)
        self.need(codes.element in FORMATS and len(codes.dims) >= 2 and all(d.size for d in codes.dims), "packed codes")
        wanted, group = part_types(codes).values(), self.format.block[1] or 1
        found, needed = ([([dim.size for dim in one.dims], one.element) for one in types] for types in (parts, wanted))
        self.need(found == needed, f"scales like {' and '.join(map(str, wanted))}")
        self.need(self.format.per_byte == 1 or (codes.dims[-1].size or 0) % group == 0, f"whole groups of {group}")
        return Type(codes.dims, Element.model)


def part_types(codes: Type) -> dict[str, Type]:
    """The types of the scales and whatever else goes with packed codes, by the suffixes of their names."""
    (*outer, rows, columns), types = codes.dims, {}
    for part in FORMATS[codes.element].parts:
        height, width = part.shape(rows.size or 0, columns.size or 0)
        across = Dim(f"{columns.name}_by{part.block[1]}", width) if part.block[1] else Dim("one", 1)
        down = rows if part.block[0] == 1 else Dim(f"{rows.name}_by{part.block[0] or 'all'}", height)
        scales = {None: Element.f32, U8: Element.e8m0, F8: Element.e4m3}
        types[part.suffix] = Type(
            (*outer, down, across), Element.u8 if part.suffix == ZERO_POINT else scales[part.dtype]
        )
    return types


@dataclass(frozen=True, eq=False)
class Quantize(Op):
    """[token, a] or [row, a], rounded to FP8 with a scale for each `group` along a. Its derivative is taken as 1."""

    group: int

    def infer(self) -> Type:
        self.expect("float")
        dims = self.operands[0].dims
        self.need(len(dims) == 2 and dims[0] in (TOKEN, ROW), "[token, a] or [row, a]")
        self.need(self.group in (32, 64, 128), "a group of 32, 64 or 128")
        return Type(dims, Element.f32)


def tensor(name: str, *dims: Dim, element: Element = Element.model, **attributes: Any) -> Input:
    """Declare an input. With no attributes given, one that has a spec's name for it gets the spec's."""
    declared, default = Type(dims, element), DEFAULT_ATTRIBUTES.get(name, {})
    if "stack" in default and not (len(dims) > default["axis"] and all(dim.size for dim in dims)):
        default = {}
    return Input((), declared, name=name, **(attributes or default))


def elementwise(function: Callable[..., Operand], *operands: Op, element: Element = Element.f32, name: str = "") -> Map:
    """A `map` whose body is `function` applied to one expression for each operand."""
    body = const(function(*(argument(n, operand) for n, operand in enumerate(operands))))
    return Map(operands, body, element, name=name)
