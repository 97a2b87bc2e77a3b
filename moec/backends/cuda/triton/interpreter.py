"""Triton's interpreter, mended where it differs from a GPU, and joined to the simulator's memory.

Importing this module imports Triton.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import cuda, libdevice

from moec.backends.cuda.launch import Source
from moec.backends.cuda.model.memory import Buffer, Memory
from moec.backends.cuda.model.tma import Descriptor
from moec.backends.cuda.triton import internals, ptx_model, shortcuts
from moec.backends.cuda.triton.frontend import TYPE_NAMES, load_kernel
from moec.backends.cuda.triton.internals import JITFunction, TensorHandle
from moec.backends.cuda.triton.shortcuts import numpy_type, wrap
from moec.errors import SimulationError
from moec.ir.dtype import DType
from moec.ir.formats import FP8_MAX

# Each buffer sits in the middle of a window of addresses of its own, so a stray pointer still tells whose it is.
WINDOW_BITS = 48

_E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
_REDUCTIONS: dict[str, Any] = {"_sum_combine": np.add, "_elementwise_max": np.fmax, "_elementwise_min": np.fmin}


def _base(position: int) -> int:
    return (2 * position + 1) << (WINDOW_BITS - 1)


def _widen(value: TensorHandle) -> np.ndarray:
    """The numbers in `value`. The interpreter keeps bf16 and FP8 as raw bits."""
    if value.dtype.scalar.is_fp8e4nv():
        return _E4M3[value.data]
    if value.dtype.scalar.is_bf16():
        return (value.data.astype(np.uint32) << 16).view(np.float32)
    return value.data


def _narrow(numbers: np.ndarray, dtype: tl.dtype) -> TensorHandle:
    """`numbers` as `dtype`, rounded to nearest even."""
    if dtype.is_fp8e4nv():  # the GPU saturates, where torch gives NaN
        saturated = torch.tensor(np.clip(numbers, -FP8_MAX, FP8_MAX), dtype=torch.float32)
        return TensorHandle(saturated.to(torch.float8_e4m3fn).view(torch.uint8).numpy(), dtype)
    if not dtype.is_bf16():
        return TensorHandle(numbers.astype(numpy_type(dtype), copy=False), dtype)
    bits = numbers.astype(np.float32, copy=False).view(np.uint32)
    rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return TensorHandle(np.where(np.isnan(numbers), 0x7FFF, rounded).astype(np.uint16), dtype)


def _bits(data: np.ndarray) -> np.ndarray:
    return data.view(f"u{data.itemsize}")


class Builder(internals.InterpreterBuilder):
    """Trailing arguments that are ignored here are cache hints, whose number depends on Triton's version."""

    memory: Memory

    def __init__(self) -> None:
        super().__init__()
        # Integers wrap as on a GPU either way; the checks only feed assertions that are off.
        self.options: Any = dataclasses.replace(self.options, sanitize_overflow=False)

    def get_bf16(self, value: float) -> TensorHandle:
        return _narrow(np.array([value], np.float32), tl.bfloat16)

    def cast_impl(self, source: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        return _narrow(_widen(source), dtype.scalar)

    def create_fp_to_fp(self, source: TensorHandle, dtype: tl.dtype, rounding: Any) -> TensorHandle:
        others = any(one.is_fp8() and not one.is_fp8e4nv() for one in (source.dtype, dtype.scalar))
        if others or rounding == internals.TOWARDS_ZERO:
            raise NotImplementedError("the simulator has no model of FP8 other than e4m3, or of rounding towards zero")
        return self.cast_impl(source, dtype)

    def create_histogram(self, *_: Any) -> TensorHandle:
        raise NotImplementedError("the simulator has no model of tl.histogram")

    def binary_op(self, left: TensorHandle, right: TensorHandle, op: Callable) -> TensorHandle:
        result = op(_widen(left), _widen(right))
        return _narrow(result, tl.int1 if result.dtype == bool else left.dtype.scalar)

    def unary_op(self, value: TensorHandle, op: Callable) -> TensorHandle:
        return _narrow(op(_widen(value)), value.dtype.scalar)

    def create_maxnumf(self, left: TensorHandle, right: TensorHandle) -> TensorHandle:
        return self.binary_op(left, right, np.fmax)

    def create_minnumf(self, left: TensorHandle, right: TensorHandle) -> TensorHandle:
        return self.binary_op(left, right, np.fmin)

    def create_dot(self, a: TensorHandle, b: TensorHandle, total: TensorHandle, precision: Any, _: int) -> TensorHandle:
        left, right = (_widen(x).astype(np.float32, copy=False) if x.dtype.is_floating() else x.data for x in (a, b))
        if a.dtype.is_fp32() and precision == internals.TF32:  # tensor cores ignore the low 13 bits
            left, right = ((_bits(x) & 0xFFFFE000).view(np.float32) for x in (left, right))
        return TensorHandle(np.matmul(left, right, dtype=total.data.dtype) + total.data, total.dtype.scalar)

    def create_barrier(self, *_: Any) -> None:
        self.memory.barrier()

    def create_load(self, pointers: TensorHandle, *_: Any) -> TensorHandle:
        return self.create_masked_load(pointers, None, None)

    def create_store(self, pointers: TensorHandle, value: TensorHandle, *_: Any) -> None:
        self.create_masked_store(pointers, value, None)

    def create_masked_load(
        self, pointers: TensorHandle, mask: TensorHandle | None, other: TensorHandle | None, *_: Any
    ) -> TensorHandle:
        dtype = pointers.get_element_ty()
        result = np.empty(pointers.data.shape, numpy_type(dtype))
        bits = _bits(result)
        if other is not None:
            result[...] = other.data
        elif mask is not None:
            bits.view(np.uint8).fill(0xFF)  # NaN, or -1
        for buffer, lanes, index in self._resolve(pointers, mask, words=dtype.is_int32()):
            if (count := bits.itemsize // buffer.width) > 1:  # a word of narrower elements
                if (index % count).any():
                    raise SimulationError(f"reads a misaligned word of {buffer.name}")
                parts = self.memory.load(buffer, index[..., None] + np.arange(count))
                bits[lanes] = np.ascontiguousarray(parts).view(bits.dtype)[..., 0]
            else:
                bits[lanes] = self.memory.load(buffer, index)
        return TensorHandle(result, dtype)

    def create_masked_store(
        self, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle | None, *_: Any
    ) -> None:
        for buffer, lanes, index in self._resolve(pointers, mask):
            self.memory.store(buffer, index, _bits(value.data)[lanes])

    def _resolve(
        self, pointers: TensorHandle, mask: TensorHandle | None, words: bool = False
    ) -> Iterator[tuple[Buffer, Any, np.ndarray]]:
        """Each buffer that unmasked pointers derive from, with those lanes and their elements' indices.

        With `words`, the buffer's elements may be narrower than the pointers'.
        """
        addresses = pointers.data.view(np.int64)
        active: Any = ... if mask is None or mask.data.all() else mask.data
        used = addresses[active]
        if not used.size:
            return
        first, last = int(used.min()) >> WINDOW_BITS, int(used.max()) >> WINDOW_BITS
        if first < 0 or last >= len(self.memory.buffers):
            raise SimulationError("uses a pointer that is far from every parameter")
        for position in range(first, last + 1):
            lanes = active
            if first != last:  # tl.where chose between parameters
                lanes = (addresses >> WINDOW_BITS == position) & (True if mask is None else mask.data)
                used = addresses[lanes]
            buffer = self.memory.buffers[position]
            width = pointers.get_element_ty().primitive_bitwidth // 8
            if width != buffer.width and not (words and width > buffer.width) and used.size:
                raise NotImplementedError(f"{buffer.name} is used with elements of another width than it declares")
            if used.size:
                yield buffer, lanes, (used - _base(position)) >> (buffer.width.bit_length() - 1)

    def create_descriptor_load(self, handle: Any, corner: Sequence[TensorHandle], *_: Any) -> TensorHandle:
        tile = handle.descriptor.load(self.memory, [at.data.item() for at in corner])
        return TensorHandle(tile.view(numpy_type(handle.dtype)), handle.dtype)

    def create_descriptor_store(self, handle: Any, value: TensorHandle, corner: Sequence[TensorHandle]) -> None:
        handle.descriptor.store(self.memory, [at.data.item() for at in corner], _bits(value.data))


builder = Builder()
_semantic = internals.TritonSemantic(builder)


def _element_type(dtype: DType) -> tl.dtype:
    return tl.str_to_ty(TYPE_NAMES[dtype], None)


def integer(value: int, dtype: tl.dtype = tl.int32) -> tl.tensor:
    return wrap(np.array([value], numpy_type(dtype)), dtype, block=False)


def pointer(position: int, dtype: DType) -> tl.tensor:
    """The start of the launch's buffer at `position`."""
    return wrap(np.array([_base(position)], np.uint64), tl.pointer_type(_element_type(dtype)), block=False)


def tensor_descriptor(descriptor: Descriptor, dtype: DType) -> tl.tensor_descriptor:
    element = _element_type(dtype)
    return tl.tensor_descriptor(
        SimpleNamespace(descriptor=descriptor, dtype=element),
        [integer(extent) for extent in descriptor.view.shape],
        [integer(stride, tl.int64) for stride in descriptor.view.strides],
        tl.block_type(element, list(descriptor.box)),
    )


def _range(*bounds: Any, step: Any = None, **_: Any) -> Iterator[tl.tensor]:
    """A compiled loop counts in a tensor, which wraps and has methods. The interpreter's counts in a Python int."""
    bounds = bounds if step is None else (*bounds, step)
    wide = any(_semantic.to_tensor(bound).dtype.primitive_bitwidth == 64 for bound in bounds)
    return (integer(i, tl.int64 if wide else tl.int32) for i in range(*bounds))


def _reduce(value: Any, axis: Any, combine_fn: JITFunction, keep_dims: bool = False, **_: Any) -> Any:
    """Sums, maxima and minima that know bf16, and skip NaN without a warning."""
    op = _REDUCTIONS.get(combine_fn.__name__)
    if op is None:
        return internals.ReduceOps(axis, combine_fn, keep_dims).apply(value)
    result = op.reduce(_widen(value.handle), axis=None if axis is None else int(axis), keepdims=bool(keep_dims))
    return wrap(_narrow(np.atleast_1d(result), value.dtype).data, value.dtype, block=result.ndim > 0)


def _truth(value: tl.tensor) -> bool:
    """A kernel's `if` tests a scalar. Triton's own code asks only whether a tensor was given, as in `if other`."""
    in_triton = sys._getframe(1).f_globals.get("__package__") == tl.__name__
    return in_triton or bool(value.handle.data.item())


def _elementwise(op: Callable) -> Callable[[tl.tensor], tl.tensor]:
    return lambda value: tl.tensor(builder.unary_op(value.handle, op), value.type)


def _assembly(text: str, constraints: str, args: Sequence[Any], dtype: tl.dtype, is_pure: bool, pack: int) -> tl.tensor:
    """One instruction for each element."""
    operands = [_semantic.to_tensor(arg) for arg in args]
    sizes = [one.primitive_bitwidth for one in (dtype, *(operand.dtype for operand in operands))]
    if pack != 1 or [{"h": 16, "r": 32}.get(letter) for letter in constraints[1:].split(",")] != sizes:
        raise SimulationError(f"`{text}` is given operands that do not fit its registers, {constraints}")
    result = ptx_model.model(text)(
        *np.broadcast_arrays(*(_bits(one.handle.data).astype(np.uint32) for one in operands))
    )
    data = result.astype(f"u{sizes[0] // 8}").view(numpy_type(dtype))
    return wrap(data, dtype, block=any(operand.type.is_block() for operand in operands))


@functools.lru_cache(maxsize=1024)
def load(source: Source) -> Callable[..., None]:
    """The kernel as a Python function that runs one block, inside `interpreting`."""
    tree = ast.fix_missing_locations(internals.ASTTransformer().visit(ast.parse(source.text)))
    return load_kernel(source, tree, interpreter_semantic=_semantic, range=_range).fn


@contextmanager
def interpreting() -> Iterator[None]:
    """Make `triton.language` compute with numpy, for the whole process. The caller holds the language lock."""
    with internals.interpreted_by(builder, _semantic) as patch:
        for function in internals.FUNCTION_TYPES:
            patch(function, "__call__", lambda self, *args, **kwargs: self.fn(*args, **kwargs))
            patch(function, "__get__", lambda self, value, _: self if value is None else MethodType(self, value))
        for owner, name, value in [
            (tl.tensor, "__index__", lambda self: self.handle.data.item()),
            (tl.tensor, "__bool__", _truth),
            (tl, "range", _range),
            (tl, "inline_asm_elementwise", _assembly),
            (tl.core, "reduce", _reduce),
            (libdevice, "tanh", _elementwise(np.tanh)),
            (libdevice, "log1p", _elementwise(np.log1p)),
            (tl, "debug_barrier", lambda: builder.memory.barrier()),  # vLLM's CPU worker blanks Triton's own
            (cuda, "gdc_wait", lambda: builder.memory.wait()),
            (cuda, "gdc_launch_dependents", lambda: builder.memory.release()),
            *shortcuts.patches(),
        ]:
            patch(owner, name, value)
        with np.errstate(all="ignore"):
            yield
