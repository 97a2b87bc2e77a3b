"""Enqueues built kernels through the CUDA driver, with neither Triton nor a C compiler."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from ctypes import c_void_p

from cuda.bindings.driver import cuCtxGetCurrent, cuLaunchKernelEx

from moec.backends.cuda import libcuda
from moec.backends.cuda.launch import (
    SCRATCH_POINTERS,
    TENSOR_MAP_BYTES,
    Binary,
    IntParam,
    Launch,
    MapFormat,
    PointerParam,
    Region,
    TensorMap,
    TensorMapParam,
)
from moec.errors import TargetError

ADDRESSES_KEPT = 512  # encodings kept for each tensor map: all of a model's layers may share one launcher

# A parameter is the number of a cell in one of a frame's three tables.
_MAPS, _ADDRESSES, _CONSTANTS = range(3)
_Cell = tuple[int, int]


class Launcher:
    """A sequence of launches on one device, with everything but the addresses and the stream worked out ahead.

    Any thread may call it, whatever its current device. Making or calling one is legal during graph capture.
    """

    def __init__(self, launches: Sequence[Launch], binaries: Sequence[Binary], device: int) -> None:
        self._device = libcuda.open_device(device)
        self._maps: list[tuple[int, int, Callable[[int], bytes]]] = []  # slot, offset, encoder
        self._addresses: dict[tuple[int, int], int] = {}  # the cell of each slot and offset
        self._constants: list[int] = []
        self._kernels = [
            (launch, binary, self._device.function(binary), self._place(launch, binary))
            for launch, binary in zip(launches, binaries, strict=True)
            if launch.blocks
        ]
        self._pack_addresses = struct.Struct(f"{len(self._addresses)}Q").pack_into
        self._idle = [_Frame(self)]

    def __call__(self, pointers: Sequence[int], stream: int) -> None:
        """Enqueue every launch on `stream`, with slot i at `pointers[i]`."""
        try:
            frame = self._idle.pop()
        except IndexError:  # other threads hold them all
            frame = _Frame(self)
        try:
            result, context = cuCtxGetCurrent()
            if result:
                raise libcuda.failure("cuCtxGetCurrent", result)
            if int(context) == self._device.context:
                self._enqueue(frame, pointers, stream)
            else:
                with self._device.current():
                    self._enqueue(frame, pointers, stream)
        finally:
            self._idle.append(frame)  # the driver has copied the parameters by now

    def _enqueue(self, frame: _Frame, pointers: Sequence[int], stream: int) -> None:
        self._pack_addresses(frame.addresses, 0, *[pointers[slot] + offset for slot, offset in self._addresses])
        if self._maps:
            frame.maps.raw = b"".join([encode(pointers[slot] + offset) for slot, offset, encode in self._maps])
        if stream != frame.stream:
            for config in frame.configs:
                config.hStream = stream
            frame.stream = stream
        for name, arguments in frame.calls:
            if result := cuLaunchKernelEx(*arguments)[0]:
                raise libcuda.failure(f"launching {name}", result)

    def _place(self, launch: Launch, binary: Binary) -> list[_Cell]:
        """Give each of the entry point's parameters a cell."""
        cells = []
        formats, triton = iter(binary.maps), binary.backend == "triton"
        for param, argument in zip(launch.source.params, launch.args, strict=True):
            match param, argument:
                case IntParam(), int(value) if -(2**31) <= value < 2**31:
                    cells.append(self._constant(value))
                case PointerParam(), Region(slot, offset):
                    cells.append((_ADDRESSES, self._addresses.setdefault((slot, offset), len(self._addresses))))
                case TensorMapParam(box=box), TensorMap(shape=shape, strides=strides) as view if (
                    len(box) == len(shape) == len(strides) and strides[-1] == 1 and max(shape) < 2**31
                ):
                    cells += [self._map(view, next(formats)), *map(self._constant, (*shape, *strides) * triton)]
                case _:
                    raise TargetError(f"{binary.name}: {argument} does not fit {param}")
        scratch = [self._constant(0)] * SCRATCH_POINTERS * triton
        if len(cells + scratch) != len(binary.param_bytes):
            raise TargetError(f"{binary.name} was not built from the source of launch {launch.source.name}")
        return cells + scratch

    def _constant(self, value: int) -> _Cell:
        """Every cell has 8 bytes. They are little-endian, so the first 4 serve a 32-bit parameter."""
        self._constants.append(value)
        return _CONSTANTS, len(self._constants) - 1

    def _map(self, view: TensorMap, form: MapFormat) -> _Cell:
        encode = functools.partial(self._device.encode_tensor_map, form, view.shape, view.strides)
        offset = view.region.offset + view.start * form.element_bytes
        self._maps.append((view.region.slot, offset, functools.lru_cache(ADDRESSES_KEPT)(encode)))
        return _MAPS, len(self._maps) - 1


class _Frame:
    """The memory that the driver reads during one call. Calls that overlap in time each take their own."""

    def __init__(self, launcher: Launcher) -> None:
        self.maps = libcuda.aligned_buffer(TENSOR_MAP_BYTES * len(launcher._maps))
        self.addresses = (ctypes.c_uint64 * len(launcher._addresses))()
        self.constants = (ctypes.c_int64 * len(launcher._constants))(*launcher._constants)
        starts = [ctypes.addressof(table) for table in (self.maps, self.addresses, self.constants)]
        widths = (TENSOR_MAP_BYTES, 8, 8)

        self.stream = 0
        self.configs, self.params = [], []
        self.calls = []
        for launch, binary, function, cells in launcher._kernels:
            config = libcuda.launch_config(launch.blocks, binary.threads, binary.shared, launch.source.dependent)
            params = (c_void_p * len(cells))(*[starts[table] + widths[table] * cell for table, cell in cells])
            self.configs.append(config)
            self.params.append(params)
            self.calls.append((binary.name, (config, function, ctypes.addressof(params), 0)))
