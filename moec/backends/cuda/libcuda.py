"""The part of the CUDA driver that moec calls, through ctypes. Names and numbers are those of cuda.h."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_uint, c_uint64, c_void_p
from typing import Any

from moec.backends.cuda.launch import TENSOR_MAP_BYTES, Binary, MapFormat
from moec.errors import TargetError

LIBRARY = "libcuda.so.1"  # read whenever a device is opened, so that a test can name a mock

DEFAULT_SHARED_BYTES = 48 * 1024  # a kernel has to opt in to more

DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
FUNC_ATTRIBUTE_SHARED_SIZE_BYTES = 1
FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
FUNC_CACHE_PREFER_SHARED = 1
LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6
STREAM_CAPTURE_MODE_RELAXED = 2
TENSOR_MAP_INTERLEAVE_NONE = 0
TENSOR_MAP_L2_PROMOTION_L2_128B = 2
TENSOR_MAP_FLOAT_OOB_FILL_NONE = 0


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int), ("rest_of_union", c_int * 15))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


def aligned_buffer(size: int) -> ctypes.Array:
    """Zeroed bytes, aligned for a tensor map."""
    raw = ctypes.create_string_buffer(size + TENSOR_MAP_BYTES)
    return (ctypes.c_char * size).from_buffer(raw, -ctypes.addressof(raw) % TENSOR_MAP_BYTES)


class Device:
    """One GPU's primary context, which is the one that torch uses, and the kernels loaded into it.

    No prototypes are declared, as checking them doubles a call's cost. So a Python int is passed as a C int, and
    anything wider has to be wrapped.
    """

    def __init__(self, library: str, ordinal: int) -> None:
        try:
            self.driver = ctypes.CDLL(library)
        except OSError as error:
            raise TargetError(f"cannot load the CUDA driver: {error}") from error
        self.call("cuInit", 0)
        handle = self._get(c_int, "cuDeviceGet", ordinal)
        self.context = self._get(c_void_p, "cuDevicePrimaryCtxRetain", handle)
        self.max_shared = self._get(
            c_int, "cuDeviceGetAttribute", DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, handle
        )
        self._driver_version = self._get(c_int, "cuDriverGetVersion")
        self._functions: dict[bytes, c_void_p] = {}
        self._loading = threading.Lock()

    def call(self, name: str, *args: Any) -> None:
        if result := getattr(self.driver, name)(*args):
            raise self.error(name, result)

    def error(self, what: str, result: int) -> TargetError:
        text = c_char_p()
        self.driver.cuGetErrorString(result, byref(text))
        return TargetError(f"{what} failed with CUDA error {result}: {(text.value or b'unknown error').decode()}")

    def _get(self, kind: type, name: str, *args: Any) -> Any:
        """Call a function whose first parameter receives its answer."""
        answer = kind()
        self.call(name, byref(answer), *args)
        return answer.value

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this the thread's context for a while."""
        self.call("cuCtxPushCurrent_v2", c_void_p(self.context))
        try:
            yield
        finally:
            self._get(c_void_p, "cuCtxPopCurrent_v2")

    @contextmanager
    def _outside_capture(self) -> Iterator[None]:
        """Allow calls that a graph capture, on any thread, would otherwise refuse."""
        mode = c_int(STREAM_CAPTURE_MODE_RELAXED)
        self.call("cuThreadExchangeStreamCaptureMode", byref(mode))
        try:
            yield
        finally:
            self.call("cuThreadExchangeStreamCaptureMode", byref(mode))

    def function(self, binary: Binary) -> c_void_p:
        """The kernel's handle. It is loaded once and for good, since a captured graph may outlive its launcher."""
        with self._loading:
            if binary.cubin not in self._functions:
                with self.current(), self._outside_capture():
                    self._functions[binary.cubin] = self._load(binary)
            return self._functions[binary.cubin]

    def _load(self, binary: Binary) -> c_void_p:
        if binary.suspect:
            raise TargetError(f"{binary.name} has not passed the checks of its machine code, so it is not loaded")
        if binary.shared > self.max_shared:
            raise TargetError(
                f"{binary.name} needs {binary.shared} bytes of shared memory, and the device has {self.max_shared}"
            )
        module = c_void_p(self._get(c_void_p, "cuModuleLoadData", binary.cubin))
        function = c_void_p(self._get(c_void_p, "cuModuleGetFunction", module, binary.name.encode()))
        static = self._get(c_int, "cuFuncGetAttribute", FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
        if binary.shared + static > DEFAULT_SHARED_BYTES:
            self.call("cuFuncSetCacheConfig", function, FUNC_CACHE_PREFER_SHARED)
            limit = self.max_shared - static
            self.call("cuFuncSetAttribute", function, FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, limit)
        return function

    def encode_tensor_map(self, form: MapFormat, shape: Sequence[int], strides: Sequence[int], address: int) -> bytes:
        """`shape` and `strides` are in elements, outermost first. This device's context has to be current."""
        rank = len(shape)
        byte_strides = [stride * form.element_bytes for stride in strides]
        encoded = aligned_buffer(TENSOR_MAP_BYTES)
        result = self.driver.cuTensorMapEncodeTiled(
            encoded,
            form.element_type,
            rank,
            c_void_p(address),
            (c_uint64 * 5)(*reversed(shape)),
            (c_uint64 * 5)(*reversed(byte_strides[:-1])),
            (c_uint * 5)(*reversed(form.box)),
            (c_uint * 5)(1, 1, 1, 1, 1),
            TENSOR_MAP_INTERLEAVE_NONE,
            form.swizzle,
            TENSOR_MAP_L2_PROMOTION_L2_128B,
            TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        if result:
            raise self.error(f"encoding a tensor map at {address:#x}, shape {shape}, strides {strides}, {form}", result)
        # Drivers up to 13.1 may set a flag that is wrong for a tensor under 128 KiB. CUTLASS and Triton 3.9 clear it.
        last_byte = sum((extent - 1) * stride for extent, stride in zip(shape, byte_strides, strict=True))
        if self._driver_version <= 13010 and last_byte + 1 < 128 * 1024:
            (c_uint64 * 2).from_buffer(encoded)[1] &= ~(1 << 21)
        return encoded.raw


def driver_release() -> int | None:
    """The major number of the newest CUDA that the driver serves, if there is one. This does not start CUDA."""
    try:
        driver, version = ctypes.CDLL(LIBRARY), c_int()
    except OSError:
        return None
    return None if driver.cuDriverGetVersion(byref(version)) else version.value // 1000


_open = functools.cache(Device)
_opening = threading.Lock()


def open_device(ordinal: int) -> Device:
    with _opening:
        return _open(LIBRARY, ordinal)
