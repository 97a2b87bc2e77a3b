"""Fast paths for the commonest operations of a simulated kernel.

Triton's type checks cost some twenty times as much as numpy's arithmetic on a small block. Where no promotion is
needed, these go straight to numpy. Everything else goes to Triton. Importing this module imports Triton.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock

numpy_type = functools.cache(stock._get_np_dtype)

_INTEGERS = {"int32", "int64"}
_NUMBERS = {*_INTEGERS, "fp32"}
_BITS = {*_INTEGERS, "int1"}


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
    handle = object.__new__(stock.TensorHandle)
    handle.data, handle.dtype, handle.attr = data, dtype, {}
    tensor = object.__new__(tl.tensor)
    tensor.__dict__.update(_templates[key], handle=handle)
    return tensor


def _is_block(value: Any) -> bool:
    return type(value) is tl.tensor and type(value.type) is tl.block_type


def _operand(value: Any, name: str) -> Any:
    """`value` for numpy, if Triton would take it as it is beside a tensor of the type `name`; else None."""
    if type(value) is tl.tensor:
        return value.handle.data if value.dtype.name == name else None
    if type(value) is int:
        return value if name in _NUMBERS and -(2**31) <= value < 2**31 else None
    return value if type(value) is float and name == "fp32" else None


def _binary(slow: Callable, op: Callable, types: set[str], reflected: bool = False) -> Callable:
    def method(self: tl.tensor, other: Any) -> tl.tensor:
        dtype = self.dtype
        if dtype.name in types and (operand := _operand(other, dtype.name)) is not None:
            data = op(operand, self.handle.data) if reflected else op(self.handle.data, operand)
            return wrap(data, tl.int1 if data.dtype == bool else dtype, _is_block(self) or _is_block(other))
        if op is np.add and dtype.is_ptr() and type(other) is tl.tensor and other.dtype.name in _INTEGERS:
            step = np.multiply(other.handle.data, max(1, dtype.element_ty.primitive_bitwidth // 8), dtype=np.int64)
            return wrap(self.handle.data + step.view(np.uint64), dtype, _is_block(self) or _is_block(other))
        return slow(self, other)

    return method


def _subscript(slow: Callable) -> Callable:
    def method(self: tl.tensor, axes: Any) -> tl.tensor:
        if _is_block(self) and type(axes) is tuple and all(axis is None or axis == slice(None) for axis in axes):
            return wrap(self.handle.data[axes], self.dtype, block=True)
        return slow(self, axes)

    return method


def _where(slow: Callable) -> Callable:
    def where(condition: Any, x: Any, y: Any) -> tl.tensor:
        typed = x if type(x) is tl.tensor else y
        if type(typed) is tl.tensor and typed.dtype.name in _NUMBERS:
            operands = [_operand(condition, "int1"), _operand(x, typed.dtype.name), _operand(y, typed.dtype.name)]
            if all(operand is not None for operand in operands):
                return wrap(np.where(*operands), typed.dtype, _is_block(condition) or _is_block(x) or _is_block(y))
        return slow(condition, x, y)

    return where


def patches() -> Iterator[tuple[Any, str, Callable]]:
    """Each owner, attribute and replacement. The language must be patched for the interpreter already."""
    for name, (op, types) in _OPERATORS.items():
        for method, reflected in ((f"__{name}__", False), (f"__r{name}__", True)):
            if hasattr(tl.tensor, method):
                yield tl.tensor, method, _binary(getattr(tl.tensor, method), op, types, reflected)
    yield tl.tensor, "__getitem__", _subscript(tl.tensor.__getitem__)
    yield tl, "where", _where(tl.where)
    # Tensors are never changed in place, so one range can serve every caller.
    yield tl, "arange", functools.cache(tl.arange)
