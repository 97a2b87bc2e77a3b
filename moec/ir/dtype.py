"""Element types."""

from __future__ import annotations

import builtins
from enum import StrEnum
from functools import cache, cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


class DType(StrEnum):
    """An element type. Members are listed in promotion order, and named as torch names them."""

    bool = "i1"
    uint8 = "u8"
    int16 = "i16"
    int32 = "i32"
    int64 = "i64"
    float8_e4m3fn = "f8"
    float16 = "f16"
    bfloat16 = "bf16"
    float32 = "f32"

    @cached_property
    def size(self) -> int:
        """Bytes in one element."""
        return max(1, int(self.value.lstrip("bfiu")) // 8)

    @cached_property
    def floating(self) -> builtins.bool:
        return "f" in self.value

    @property
    def computes(self) -> builtins.bool:
        """Whether a model may run in it."""
        return self.floating and self.size > 1

    def to_torch(self) -> torch.dtype:
        import torch

        return getattr(torch, self.name)

    @staticmethod
    def from_torch(dtype: torch.dtype) -> DType | None:
        return DType.__members__.get(str(dtype).removeprefix("torch."))


BOOL, U8, I16, I32, I64, F8, F16, BF16, F32 = DType


@cache
def promote(a: DType, b: DType) -> DType:
    """The narrowest type that holds both."""
    return F32 if {a, b} == {F16, BF16} else max(a, b, key=list(DType).index)
