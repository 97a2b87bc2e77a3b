"""The types of a graph's values. They name their dimensions, so mixing tokens with slots or rows is a type error."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import StrEnum

from moec.errors import IRError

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
    fp8_tensor = "fp8_tensor"
    mxfp4 = "mxfp4"
    nvfp4 = "nvfp4"
    int4 = "int4"
    int4_64 = "int4_64"
    int4_128 = "int4_128"
    int4_zp = "int4_zp"
    int4_64_zp = "int4_64_zp"
    int4_128_zp = "int4_128_zp"
    # What goes with such codes, in a byte each.
    e8m0 = "e8m0"  # a power of two
    e4m3 = "e4m3"
    u8 = "u8"


@dataclass(frozen=True)
class Dim:
    name: str
    size: int | None = None  # None: known when the op is called

    def __post_init__(self) -> None:
        check_name(self.name)
        require(self.size is None or 1 <= self.size <= MAX_WIDTH, f"{self} is outside 1 to {MAX_WIDTH}")
        require(self.size is None or self.name not in ("token", "row"), f"`{self.name}` cannot have a fixed size")

    def __str__(self) -> str:
        return self.name if self.size is None else f"{self.name}:{self.size}"


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise IRError(problem)


def check_name(name: str) -> None:
    """Names reach generated source, so they are held to a plain form."""
    require(bool(_NAME.fullmatch(name)), f"{name[:50]!r} is not a name: use up to 40 of a-z, 0-9 and _")


TOKEN, ROW = Dim("token"), Dim("row")


@dataclass(frozen=True)
class Type:
    dims: tuple[Dim, ...]
    element: Element

    def __post_init__(self) -> None:
        require(len({dim.name for dim in self.dims}) == len(self.dims), f"{self} repeats a dimension")
        require(all(dim.size for dim in self.dims[1:]), f"in {self}, only the first dimension may have no size")

    @property
    def per_token(self) -> bool:
        """Whether it has a row for each token, or for each slot."""
        return self.dims[:1] in ((TOKEN,), (ROW,))

    def __str__(self) -> str:
        return f"tensor<{' x '.join([*map(str, self.dims), self.element])}>"
