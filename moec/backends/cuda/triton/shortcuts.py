"""Fast paths for the commonest operations of a simulated kernel.

Triton's type checks cost many times as much as numpy's arithmetic on a small block. Where no promotion is
needed, these go straight to numpy. Each returns None to leave a case to Triton. Importing this module imports Triton.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton.language as tl

from moec.backends.cuda.triton import internals

numpy_type = functools.cache(internals.numpy_type)

_INTEGERS = {"int32", "int64"}
_NUMBERS = {*_INTEGERS, "fp32"}
_BITS = {*_INTEGERS, "int1"}
_CASTS = {*_NUMBERS, "int1", "fp16", "bf16"}


def _divide(left: Any, right: Any) -> Any:
    """Rounds towards zero, as a GPU does."""
    return (left - np.fmod(left, right)) // right


_OPERATORS: dict[str, tuple[Callable, set[str]]] = {
    "add": (np.add, _NUMBERS),
    "sub": (np.subtract, _NUMBERS),
    "mul": (np.multiply, _NUMBERS),
    "truediv": (np.divide, {"fp32"}),
    "floordiv": (_divide, _INTEGERS),
    "mod": (np.fmod, _INTEGERS),
    "and": (np.bitwise_and, _BITS),
    "or": (np.bitwise_or, _BITS),
    "xor": (np.bitwise_xor, _BITS),
    "lt": (np.less, _NUMBERS),
    "le": (np.less_equal, _NUMBERS),
    "gt": (np.greater, _NUMBERS),
    "ge": (np.greater_equal, _NUMBERS),
    "eq": (np.equal, _NUMBERS),
    "ne": (np.not_equal, _NUMBERS),
}

_templates: dict[tuple[str, tuple[int, ...]], dict[str, Any]] = {}


def wrap(data: np.ndarray, dtype: tl.dtype, block: bool) -> tl.tensor:
    """A tensor that holds `data`. A scalar's data has shape [1]."""
    key = (dtype.name, data.shape if block else ())
    if key not in _templates:
        _templates[key] = vars(tl.tensor(None, tl.block_type(dtype, list(data.shape)) if block else dtype))
    handle = object.__new__(internals.TensorHandle)
    handle.data, handle.dtype, handle.attr = data, dtype, {}
    tensor = object.__new__(tl.tensor)
    tensor.__dict__.update(_templates[key], handle=handle)
    return tensor


def _is_block(value: Any) -> bool:
    return type(value) is tl.tensor and type(value.type) is tl.block_type


def _has_type(value: Any, names: set[str]) -> bool:
    return type(value) is tl.tensor and value.dtype.name in names


def _operand(value: Any, name: str) -> Any:
    """`value` for numpy, if Triton would take it as it is beside a tensor of the type `name`; else None."""
    if type(value) is tl.tensor:
        return value.handle.data if value.dtype.name == name else None
    if type(value) is int:
        return value if name in _NUMBERS and -(2**31) <= value < 2**31 else None
    return value if type(value) is float and name == "fp32" else None


def _binary(op: Callable, types: set[str], reflected: bool, self: tl.tensor, other: Any) -> tl.tensor | None:
    dtype = self.dtype
    if dtype.name in types and (operand := _operand(other, dtype.name)) is not None:
        data = op(operand, self.handle.data) if reflected else op(self.handle.data, operand)
        return wrap(data, tl.int1 if data.dtype == bool else dtype, _is_block(self) or _is_block(other))
    if op is np.add and dtype.is_ptr() and (type(other) is int or _has_type(other, _INTEGERS)):
        count = other if type(other) is int else other.handle.data
        step = np.multiply(count, max(1, dtype.element_ty.primitive_bitwidth // 8), dtype=np.int64)
        return wrap(self.handle.data + step.view(np.uint64), dtype, _is_block(self) or _is_block(other))
    return None


def _where(condition: Any, x: Any, y: Any) -> tl.tensor | None:
    typed = x if type(x) is tl.tensor else y
    if not _has_type(typed, _NUMBERS):
        return None
    test, yes, no = _operand(condition, "int1"), _operand(x, typed.dtype.name), _operand(y, typed.dtype.name)
    if test is None or yes is None or no is None:
        return None
    return wrap(np.where(test, yes, no), typed.dtype, _is_block(condition) or _is_block(x) or _is_block(y))


def _subscript(value: tl.tensor, axes: Any) -> tl.tensor | None:
    if _is_block(value) and type(axes) is tuple and all(axis is None or axis == slice(None) for axis in axes):
        return wrap(value.handle.data[axes], value.dtype, block=True)
    return None


def _rearrange(op: Callable, value: Any, *numbers: Any) -> tl.tensor | None:
    if _is_block(value) and len(numbers) == 1 and type(numbers[0]) is tuple and numbers[0]:
        return wrap(op(value.handle.data, numbers[0]), value.dtype, block=True)
    return None


def _cast(value: Any, dtype: Any, *options: Any) -> tl.tensor | None:
    if options or not _has_type(value, _CASTS) or dtype.name not in _CASTS or dtype.is_bool():
        return None
    return wrap(internals.current_builder().cast_impl(value.handle, dtype).data, dtype, _is_block(value))


def _spread(value: Any, name: str, pointer: Any) -> internals.TensorHandle | None:
    """A tensor of the type `name`, with one element for each pointer; None if it is anything else."""
    if not _has_type(value, {name}) or (_is_block(value) and not _is_block(pointer)):
        return None
    data, shape = value.handle.data, pointer.handle.data.shape
    if data.shape == shape:
        return value.handle
    fits = data.size == 1 or (data.ndim == len(shape) and all(map(operator.le, data.shape, shape)))
    return internals.TensorHandle(np.broadcast_to(data, shape), value.dtype) if fits else None


def _load(pointer: Any, mask: Any = None, other: Any = None) -> tl.tensor | None:
    dtype = pointer.dtype.element_ty
    lanes = None if mask is None else _spread(mask, "int1", pointer)
    plain = other is None if mask is None else lanes is not None and type(other) in (int, float) and other == 0
    if not plain or dtype.is_bool():
        return None
    zero = None if mask is None else internals.current_builder().get_null_value(dtype)
    loaded = internals.current_builder().create_masked_load(pointer.handle, lanes, zero)
    return wrap(loaded.data, dtype, _is_block(pointer))


def _store(pointer: Any, value: Any, mask: Any = None) -> bool | None:
    dtype = pointer.dtype.element_ty
    values = _spread(value, dtype.name, pointer)
    lanes = None if mask is None else _spread(mask, "int1", pointer)
    if values is None or (lanes is None and mask is not None) or dtype.is_bool():
        return None
    internals.current_builder().create_masked_store(pointer.handle, values, lanes)
    return True


def _patch(owner: Any, name: str, fast: Callable, *keywords: str) -> tuple[Any, str, Callable]:
    """Triton's function runs where `fast` returns None, and for calls with other keywords than these."""
    slow, known = getattr(owner, name), set(keywords)

    def either(*args: Any, **kwargs: Any) -> Any:
        result = fast(*args, **kwargs) if not kwargs or known.issuperset(kwargs) else None
        return slow(*args, **kwargs) if result is None else result

    return owner, name, either


def patches() -> Iterator[tuple[Any, str, Callable]]:
    """Each owner, attribute and replacement. The language must be patched for the interpreter already."""
    for name, (op, types) in _OPERATORS.items():
        for method, reflected in ((f"__{name}__", False), (f"__r{name}__", True)):
            if hasattr(tl.tensor, method):
                yield _patch(tl.tensor, method, functools.partial(_binary, op, types, reflected))
    for name, op in (("reshape", np.reshape), ("permute", np.transpose), ("broadcast_to", np.broadcast_to)):
        yield _patch(tl, name, functools.partial(_rearrange, op))
    yield _patch(tl.tensor, "__getitem__", _subscript)
    yield _patch(tl.tensor, "to", _cast)
    yield _patch(tl, "cast", _cast)
    yield _patch(tl, "where", _where)
    yield _patch(tl, "load", _load, "mask", "other")
    yield _patch(tl, "store", _store, "mask")
    # Tensors are never changed in place, so one range can serve every caller.
    yield tl, "arange", functools.cache(tl.arange)
