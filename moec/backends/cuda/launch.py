"""What a GPU launch consists of. The driver and the simulator run the same description."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from moec.ir.dtype import DType

WARP_THREADS = 32
TENSOR_MAP_BYTES = 128
SCRATCH_POINTERS = 2  # Triton appends these to every kernel, for device-made descriptors and for its profiler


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
    """One generated kernel, as a Triton module or as TVM's CUDA C, and the options to build it with."""

    name: str
    text: str
    params: tuple[Param, ...]
    warps: int
    stages: int
    dependent: bool = False  # launched with programmatic stream serialisation; the kernel calls `gdc_wait`
    registers: int | None = None  # the most that a thread may have
    backend: str = "triton"
    shared: int = 0  # bytes of dynamic shared memory, where the source lays it out itself
    capability: int = 90  # of the GPUs that it is for: 90 is sm_90a


@dataclass(frozen=True)
class MapFormat:
    """The part of a tensor map that the compiler chose."""

    element_type: int  # a CUtensorMapDataType
    element_bytes: int
    swizzle: int  # a CUtensorMapSwizzle
    box: tuple[int, ...]  # of one copy, outermost first; smaller than the kernel's box if that takes several


@dataclass(frozen=True)
class Binary:
    """A built kernel. It takes a pointer as 8 bytes, an integer as 4, and a tensor map as its 128 bytes.

    Triton's also take 4 bytes for each extent and 8 for each stride after a map, and `SCRATCH_POINTERS` nulls last.
    """

    name: str  # of the entry point
    cubin: bytes = field(repr=False)
    shared: int  # bytes of dynamic shared memory
    threads: int
    maps: tuple[MapFormat, ...]  # one for each tensor map parameter
    param_bytes: tuple[int, ...]  # the size of each of the entry point's parameters
    ttgir: str = field(default="", repr=False)
    backend: str = "triton"
    ring: int = 0  # slots in a TVM kernel's ring of operands
    log: str = field(default="", repr=False)  # the assembler's warnings about a TVM kernel
    vetted: bool = False  # it keeps the rules of `hazards`

    @property
    def suspect(self) -> bool:
        """It is from before the rules, and has a wgmma whose A is in registers. Telling so takes no disassembler."""
        return not self.vetted and bool(re.search(r"ttng\.warp_group_dot .*#ttg\.dot_op", self.ttgir))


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
    elements that a kernel really touches have to lie within the region. But a load faults if the view's own start is
    not mapped, so that has to lie within the tensor's storage.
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
