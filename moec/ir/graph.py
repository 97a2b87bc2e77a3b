"""Level 1: a layer as SSA over whole tensors.

Types name their dimensions, and an op checks its operands when it is built, so mixing tokens with slots or with
sorted rows is a type error. `moec.ir.interpret` defines what each op means.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property

from moec.errors import IRError
from moec.ir.dtype import F32, I32
from moec.ir.expr import Expr, Operand, Var, const, unique
from moec.ir.formats import FORMATS, Format

MAX_CHOICES, MAX_TOP_K, MAX_WIDTH = 2048, 32, 2**17
_NAME = re.compile(r"[a-z][a-z0-9_]{0,39}")


class Element(StrEnum):
    """What a tensor holds. One graph serves every dtype."""

    model = "model"  # the dtype of the layer's input; a value of this kind is rounded to it
    f32 = "f32"  # computed in fp32; an input may arrive in any floating-point dtype
    index = "index"  # type: ignore[assignment]  # an input may arrive as int32 or int64
    order = "order"  # the result of `sort`
    # The codes of packed weights, by format. Dimensions count codes, however many share a byte.
    fp8 = "fp8"
    fp8_64 = "fp8_64"
    fp8_32 = "fp8_32"
    fp8_channel = "fp8_channel"
    mxfp4 = "mxfp4"
    int4 = "int4"
    e8m0 = "e8m0"  # a power of two, as a byte


@dataclass(frozen=True)
class Dim:
    name: str
    size: int | None = None  # None: known when the op is called

    def __post_init__(self) -> None:
        check_name(self.name)
        _require(self.size is None or 1 <= self.size <= MAX_WIDTH, f"{self} is outside 1 to {MAX_WIDTH}")
        _require(self.size is None or self.name not in ("token", "row"), f"`{self.name}` cannot have a fixed size")

    def __str__(self) -> str:
        return self.name if self.size is None else f"{self.name}:{self.size}"


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise IRError(problem)


def check_name(name: str) -> None:
    """Names reach generated source, so they are held to a plain form."""
    _require(bool(_NAME.fullmatch(name)), f"{name[:50]!r} is not a name: use up to 40 of a-z, 0-9 and _")


TOKEN, ROW = Dim("token"), Dim("row")


@dataclass(frozen=True)
class Type:
    dims: tuple[Dim, ...]
    element: Element

    def __post_init__(self) -> None:
        _require(len({dim.name for dim in self.dims}) == len(self.dims), f"{self} repeats a dimension")
        _require(all(dim.size for dim in self.dims[1:]), f"in {self}, only the first dimension may have no size")

    def __str__(self) -> str:
        return f"tensor<{' x '.join([*map(str, self.dims), self.element])}>"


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
        _require(least <= len(self.operands) <= len(kinds), f"{mnemonic(type(self))} takes ({', '.join(kinds)})")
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
    """A tensor that the caller passes under the keyword `name`."""

    declared: Type

    def infer(self) -> Type:
        _require(bool(self.name), "an input needs a name")
        _require(self.declared.element != "order", f"%{self.name} cannot be an order; only `sort` gives one")
        _require(bool(self.declared.dims), f"%{self.name} needs a dimension")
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
    """[token, a] -> [token], or [row, a] -> [row]: the sum or the maximum."""

    kind: str

    def infer(self) -> Type:
        self.expect("float")
        dims = self.operands[0].dims
        self.need(self.kind in ("sum", "max"), 'the kind "sum" or "max"')
        self.need(len(dims) == 2 and dims[0] in (TOKEN, ROW), "[token, a]")
        return Type(dims[:-1], Element.f32)


@dataclass(frozen=True, eq=False)
class TopK(Op):
    """keys [token, choice] -> ids [token, slot], best first. Ties go to the lowest id, and NaN beats any number.

    With `groups` (count, kept, best), only the kept groups take part; a group ranks by the sum of its best keys.
    """

    k: int
    groups: tuple[int, int, int] | None = None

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
        return Type((TOKEN, Dim("slot", self.k)), Element.index)


@dataclass(frozen=True, eq=False)
class Take(Op):
    """(values, ids) -> values, with the dimension `dim` read at `ids`. Out of range gives 0, or -1 for an index."""

    dim: str

    def infer(self) -> Type:
        self.expect("any", "index")
        values, ids = self.operands
        names = [dim.name for dim in values.dims]
        self.need(self.dim in names and self.dim not in ("token", "row"), f"values with a fixed dimension `{self.dim}`")
        self.need(ids.dims[0] == TOKEN and ROW not in values.dims, "ids for each token")
        rest = tuple(dim for dim in values.dims if dim.name != self.dim and dim not in ids.dims)
        return Type(ids.dims + rest, Element.index if values.type.element == "index" else Element.f32)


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
        self.need(values.dims[0] == TOKEN and len(values.dims) <= 2, "[token], [token, a] or [token, slot]")
        return Type((ROW, *(dim for dim in values.dims if dim not in order.operands[0].dims)), values.type.element)


@dataclass(frozen=True, eq=False)
class Spread(Op):
    """(values [expert, a], order) -> [row, a]: what each row's expert holds."""

    def infer(self) -> Type:
        self.expect("float", "order")
        values, order = self.operands
        assert isinstance(order, Sort)
        self.need(len(values.dims) == 2 and values.dims[0].size == order.experts, f"[expert:{order.experts}, a]")
        return Type((ROW, values.dims[1]), values.type.element)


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
    """(codes [..., b, a], scales) -> the weight that they stand for. It is never stored, and takes no gradient."""

    @property
    def format(self) -> Format:
        return FORMATS[self.operands[0].type.element]

    def infer(self) -> Type:
        self.need(len(self.operands) == 2 and all(isinstance(one, Input) for one in self.operands), "two inputs")
        codes, scales = (operand.type for operand in self.operands)
        self.need(codes.element in FORMATS and len(codes.dims) >= 2 and all(d.size for d in codes.dims), "packed codes")
        wanted, group = scale_type(codes), self.format.block[1] or 1
        sizes = [[dim.size for dim in one.dims] for one in (scales, wanted)]
        self.need(sizes[0] == sizes[1] and scales.element == wanted.element, f"scales like {wanted}")
        self.need(self.format.per_byte == 1 or (codes.dims[-1].size or 0) % group == 0, f"whole groups of {group}")
        return Type(codes.dims, Element.model)


def scale_type(codes: Type) -> Type:
    form, (*outer, rows, columns) = FORMATS[codes.element], codes.dims
    height, width = form.scale_shape(rows.size or 0, columns.size or 0)
    across = Dim(f"{columns.name}_by{form.block[1]}", width) if form.block[1] else Dim("one", 1)
    down = Dim(f"{rows.name}_by{form.block[0]}", height) if form.block[0] > 1 else rows
    return Type((*outer, down, across), Element.e8m0 if form.scale_dtype else Element.f32)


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


# The ops below are the transposes of those above, which derivatives need.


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
class Unpermute(Op):
    """(values [row], order) -> [token, slot]. A slot with no row gets 0."""

    def infer(self) -> Type:
        self.expect("float", "order")
        self.need(self.operands[0].dims == (ROW,), "[row]")
        return Type(self.operands[1].operands[0].dims, Element.f32)


@dataclass(frozen=True, eq=False)
class Outer(Op):
    """(a [token, m], b [token, n] if any) -> [m, n] or [m]: the sum over tokens of a, or of its product with b."""

    def infer(self) -> Type:
        self.expect("float", "float?")
        self.need(
            all(len(one.dims) == 2 and one.dims[0] == TOKEN for one in self.operands), "[token, m] and [token, n]"
        )
        return Type(tuple(one.dims[1] for one in self.operands), Element.f32)


@dataclass(frozen=True, eq=False)
class GroupedOuter(Op):
    """(order, a [row, m], b [row, n] if any) -> [dim, m, n] or [dim, m]: `outer` over each expert's rows."""

    dim: str

    def infer(self) -> Type:
        self.expect("order", "float", "float?")
        order, *factors = self.operands
        assert isinstance(order, Sort)
        self.need(all(len(one.dims) == 2 and one.dims[0] == ROW for one in factors), "[row, m] and [row, n]")
        return Type((Dim(self.dim, order.experts), *(one.dims[1] for one in factors)), Element.f32)


OPS = (
    *(Linear, Router, Map, Reduce, TopK, Take, Sort, Permute, Spread, GroupedGemm, Combine, Expand),
    *(Decode, Quantize),
    *(Broadcast, Put, Unpermute, Outer, GroupedOuter),
)


@dataclass(frozen=True, eq=False)
class Graph:
    """A function from the inputs that its results depend on to those named results."""

    results: Mapping[str, Op]

    @cached_property
    def ops(self) -> tuple[Op, ...]:
        """Every live op, operands first."""
        done: dict[Op, None] = {}
        stack: list[tuple[Op, Iterator[Op]]] = [(op, iter(op.operands)) for op in reversed(list(self.results.values()))]
        while stack:
            pending = stack[-1][1]
            operand = next((candidate for candidate in pending if candidate not in done), None)
            if operand is None:
                done[stack.pop()[0]] = None
            else:
                stack.append((operand, iter(operand.operands)))
        return tuple(done)

    @cached_property
    def inputs(self) -> dict[str, Input]:
        return {op.name: op for op in self.ops if isinstance(op, Input)}

    @cached_property
    def lead(self) -> Input | None:
        """The input that gives a call its token count and dtype: `x`, if the results depend on it."""
        found = [op for op in self.inputs.values() if op.type.element == "model" and op.dims[:-1] == (TOKEN,)]
        return min(found, key=lambda op: op.name != "x", default=None)

    @cached_property
    def sort(self) -> Sort | None:
        return next((op for op in self.ops if isinstance(op, Sort)), None)

    @cached_property
    def names(self) -> dict[Op, str]:
        """A distinct name for each op."""
        names: dict[Op, str] = {op: name for name, op in self.inputs.items()}
        for name, op in self.results.items():
            names.setdefault(op, name)
        for op in self.ops:
            if op not in names:
                names[op] = unique(op.name or mnemonic(type(op)), {*names.values(), *self.results})
        return names


def tensor(name: str, *dims: Dim, element: Element = Element.model) -> Input:
    """Declare an input."""
    return Input((), Type(dims, element), name=name)


def elementwise(function: Callable[..., Operand], *operands: Op, element: Element = Element.f32, name: str = "") -> Map:
    """A `map` whose body is `function` applied to one expression for each operand."""
    body = const(function(*(argument(n, operand) for n, operand in enumerate(operands))))
    return Map(operands, body, element, name=name)
