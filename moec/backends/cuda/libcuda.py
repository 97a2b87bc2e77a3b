"""The part of the CUDA driver that moec calls, through `cuda-bindings`."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_int, c_uint, c_uint64, c_void_p
from typing import Any

from cuda.bindings import driver

from moec.backends.cuda.launch import TENSOR_MAP_BYTES, Binary, MapFormat
from moec.errors import TargetError

DEFAULT_SHARED_BYTES = 48 * 1024  # a kernel has to opt in to more
_TENSOR_MAPS_SINCE = 12000


def aligned_buffer(size: int) -> ctypes.Array:
    """Zeroed bytes, aligned for a tensor map."""
    raw = ctypes.create_string_buffer(size + TENSOR_MAP_BYTES)
    return (ctypes.c_char * size).from_buffer(raw, -ctypes.addressof(raw) % TENSOR_MAP_BYTES)


def failure(what: str, result: int) -> TargetError:
    _, text = driver.cuGetErrorString(driver.CUresult(result))
    return TargetError(f"{what} failed with CUDA error {int(result)}: {(text or b'unknown error').decode()}")


def call(function: Callable[..., tuple], *args: Any) -> Any:
    """The function's first answer, if it has one."""
    result, *answers = function(*args)
    if result:
        raise failure(function.__name__, result)
    return answers[0] if answers else None


def launch_config(blocks: int, threads: int, shared: int, dependent: bool) -> driver.CUlaunchConfig:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared
    if dependent:
        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [early], 1
    return config


class Device:
    """One GPU's primary context, which is the one that torch uses, and the kernels loaded into it."""

    def __init__(self, ordinal: int) -> None:
        try:
            call(driver.cuInit, 0)
        except RuntimeError as error:
            raise TargetError(f"cannot start the CUDA driver: {error}") from error
        handle = call(driver.cuDeviceGet, ordinal)
        self.context = int(call(driver.cuDevicePrimaryCtxRetain, handle))
        most = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        self.max_shared = call(driver.cuDeviceGetAttribute, most, handle)
        self._driver_version = call(driver.cuDriverGetVersion)
        self._functions: dict[bytes, driver.CUfunction] = {}
        self._loading = threading.Lock()

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this the thread's context for a while."""
        call(driver.cuCtxPushCurrent, self.context)
        try:
            yield
        finally:
            call(driver.cuCtxPopCurrent)

    @contextmanager
    def _outside_capture(self) -> Iterator[None]:
        """Allow calls that a graph capture, on any thread, would otherwise refuse."""
        exchange = driver.cuThreadExchangeStreamCaptureMode
        before = call(exchange, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            yield
        finally:
            call(exchange, before)

    def function(self, binary: Binary) -> driver.CUfunction:
        """The kernel's handle. It is loaded once and for good, since a captured graph may outlive its launcher."""
        with self._loading:
            if binary.cubin not in self._functions:
                with self.current(), self._outside_capture():
                    self._functions[binary.cubin] = self._load(binary)
            return self._functions[binary.cubin]

    def _load(self, binary: Binary) -> driver.CUfunction:
        if binary.suspect:
            raise TargetError(f"{binary.name} has not passed the checks of its machine code, so it is not loaded")
        if binary.shared > self.max_shared:
            raise TargetError(
                f"{binary.name} needs {binary.shared} bytes of shared memory, and the device has {self.max_shared}"
            )
        function = call(driver.cuModuleGetFunction, call(driver.cuModuleLoadData, binary.cubin), binary.name.encode())
        attributes = driver.CUfunction_attribute
        static = call(driver.cuFuncGetAttribute, attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
        if binary.shared + static > DEFAULT_SHARED_BYTES:
            call(driver.cuFuncSetCacheConfig, function, driver.CUfunc_cache.CU_FUNC_CACHE_PREFER_SHARED)
            limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(driver.cuFuncSetAttribute, function, limit, self.max_shared - static)
        return function

    @functools.cached_property
    def _encode_tiled(self) -> Callable[..., int]:
        """The driver's own function. The bindings' has it write to a map that lacks the alignment it asks for."""
        address = call(driver.cuGetProcAddress, b"cuTensorMapEncodeTiled", _TENSOR_MAPS_SINCE, 0)
        return ctypes.CFUNCTYPE(c_int, c_void_p, c_int, c_uint, *[c_void_p] * 5, *[c_int] * 4)(address)

    def encode_tensor_map(self, form: MapFormat, shape: Sequence[int], strides: Sequence[int], address: int) -> bytes:
        """`shape` and `strides` are in elements, outermost first. This device's context has to be current."""
        byte_strides = [stride * form.element_bytes for stride in strides]
        encoded = aligned_buffer(TENSOR_MAP_BYTES)
        result = self._encode_tiled(
            encoded,
            form.element_type,
            len(shape),
            address,
            (c_uint64 * 5)(*reversed(shape)),
            (c_uint64 * 5)(*reversed(byte_strides[:-1])),
            (c_uint * 5)(*reversed(form.box)),
            (c_uint * 5)(1, 1, 1, 1, 1),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            form.swizzle,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        if result:
            raise failure(f"encoding a tensor map at {address:#x}, shape {shape}, strides {strides}, {form}", result)
        # Drivers up to 13.1 may set a flag that is wrong for a tensor under 128 KiB. CUTLASS and Triton 3.9 clear it.
        last_byte = sum((extent - 1) * stride for extent, stride in zip(shape, byte_strides, strict=True))
        if self._driver_version <= 13010 and last_byte + 1 < 128 * 1024:
            (c_uint64 * 2).from_buffer(encoded)[1] &= ~(1 << 21)
        return encoded.raw


def driver_release() -> int | None:
    """The major number of the newest CUDA that the driver serves, if there is one. This does not start CUDA."""
    try:
        result, version = driver.cuDriverGetVersion()
    except RuntimeError:  # no library
        return None
    return None if result else version // 1000


_open = functools.cache(Device)
_opening = threading.Lock()


def open_device(ordinal: int) -> Device:
    with _opening:
        return _open(ordinal)
