"""How a caller's tensor lies in memory."""

from __future__ import annotations

from dataclasses import dataclass

from moec.ir.dtype import DType


@dataclass(frozen=True)
class Layout:
    """What kernels are specialised on. A tensor with a row for each token has None for its first size."""

    dtype: DType
    shape: tuple[int | None, ...]
    strides: tuple[int, ...]
    aligned: bool = True
    twin: int = 0  # if not 0, the other input of a stacked pair lies this many elements on, in the same storage
