"""What a GPU launch consists of. The driver and the simulator run the same description."""

from __future__ import annotations

from dataclasses import dataclass

from moec.ir.dtype import DType


@dataclass(frozen=True)
class PointerParam:
    name: str
    dtype: DType
    aligned: bool  # every address passed is a multiple of 16 bytes


@dataclass(frozen=True)
class IntParam:
    """A 32-bit integer that the kernel is never specialised on."""

    name: str


@dataclass(frozen=True)
class TensorMapParam:
    """A TMA descriptor, encoded on the host."""

    name: str
    dtype: DType
    box: tuple[int, ...]


Param = PointerParam | IntParam | TensorMapParam


@dataclass(frozen=True)
class Source:
    """A generated module that defines one `@triton.jit` function, and the options to build it with."""

    name: str
    text: str
    params: tuple[Param, ...]
    warps: int
    stages: int
    dependent: bool = False  # launched with programmatic stream serialisation; the kernel calls `gdc_wait`
    registers: int | None = None  # the most that a thread may have


@dataclass(frozen=True)
class Region:
    """The bytes of one buffer: `size` of them, from `offset` past the data pointer of the call's tensor `slot`."""

    slot: int
    offset: int
    size: int


@dataclass(frozen=True)
class TensorMap:
    """A strided view for TMA, in elements, outermost dimension first. Reads past `shape` give 0; writes are dropped.

    The view starts `start` elements into the region. That may be negative, and strides may overlap: only the
    elements that a kernel really touches have to lie within the region.
    """

    region: Region
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


Argument = Region | int | TensorMap


@dataclass(frozen=True)
class Launch:
    source: Source
    blocks: int
    args: tuple[Argument, ...]  # one for each of the source's params
