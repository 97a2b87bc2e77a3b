"""TIRx for TVM's CUDA generator. Whatever C cannot say is a call into `ptx.cuh`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tvm import tirx

from moec.backends.cuda.tvm.build import NARROW
from moec.backends.tirx import scalars
from moec.backends.tirx.code import Code, Memory, Value
from moec.ir.dtype import BOOL, F32, I32, DType
from moec.ir.expr import MATH, Const


def type_name(dtype: DType) -> str:
    """A narrow float is held as its bits, so that the source needs none of CUDA's headers."""
    return f"uint{8 * dtype.size}" if dtype in NARROW else dtype.name


def int32(value: Value) -> Value:
    return tirx.const(value, "int32") if isinstance(value, int) else value


def ptx(dtype: str, name: str, *args: Value) -> Value:
    return tirx.call_extern(dtype, f"ptx::{name}", *map(int32, args))


def read(memory: Memory, at: Value = 0) -> Value:
    return tirx.BufferLoad(memory, [int32(at)])


def address(memory: Memory, at: Value = 0) -> Value:
    return tirx.address_of(read(memory, at))


def equals(a: Value, b: Value) -> Value:
    return tirx.EQ(int32(a), int32(b))


def moved(value: Value, moves: Iterable[tuple[int, int]]) -> Value:
    """The number that has some bits of `value`, each moved from one position to another."""
    masks: dict[int, int] = {}
    for source, destination in moves:
        masks[destination - source] = masks.get(destination - source, 0) | 1 << source
    parts = [
        (value & mask) << by if by > 0 else (value & mask) >> -by if by else value & mask for by, mask in masks.items()
    ]
    return sum(parts[1:], parts[0]) if parts else 0


def deposited(value: Value, places: Sequence[int]) -> Value:
    """A number with as many bits as there are places, each moved to its place."""
    together = places and places[-1] - places[0] == len(places) - 1
    return value * (1 << places[0]) if together else moved(value, enumerate(places))


def literal(number: Const) -> Value:
    value, dtype = number.value, number.dtype
    if dtype.floating:
        wide = ptx("float32", "nan") if math.isnan(value) else tirx.const(float(value), "float32")
        if abs(value) > 3.4028235e38:  # TIRx refuses a finite number that fp32 cannot hold
            wide = tirx.const(math.copysign(math.inf, value), "float32")
        return convert(wide, F32, dtype)
    if dtype == I32 and value == -(2**31):  # C would read it as a long
        return tirx.Sub(int32(-(2**31) + 1), int32(1))
    return tirx.const(value, dtype.name)


def convert(value: Value, source: DType, dtype: DType) -> Value:
    if source == dtype:
        return value
    if source in NARROW:
        return convert(ptx("float32", f"from_{NARROW[source]}", value), F32, dtype)
    if dtype in NARROW:
        return ptx(type_name(dtype), f"to_{NARROW[dtype]}", convert(value, source, F32))
    return tirx.Not(tirx.EQ(value, tirx.const(0, source.name))) if dtype == BOOL else tirx.Cast(dtype.name, value)


def bitcast(value: Value, dtype: DType) -> Value:
    return ptx(type_name(dtype), f"bits_as<{'float' if dtype == F32 else type_name(dtype) + '_t'}>", value)


def packed(low: Value, high: Value, dtype: DType) -> Value:
    """Two fp32 values, rounded side by side."""
    return ptx(f"uint{16 * dtype.size}", f"to_{NARROW[dtype]}x2", low, high)


class CudaCode(Code):
    def array(self, name: str, dtype: str, size: int) -> Memory:
        """In registers, once the loops that index it are unrolled."""
        memory = tirx.decl_buffer((size,), dtype, name, scope="local", layout=None)
        self.statements.append(tirx.AllocBuffer(memory))
        return memory

    def variable(self, name: str, value: Value) -> Memory:
        self.store(memory := self.array(name, "int32", 1), 0, value)
        return memory

    def store(self, memory: Memory, at: Value, value: Value, width: int = 1) -> None:
        self.statements.append(tirx.BufferStore(memory, int32(value), [int32(at)]))

    def do(self, name: str, *args: Value) -> None:
        self.statements.append(tirx.Evaluate(ptx("void", name, *args)))

    def apply(self, op: str, dtype: DType, *args: Value) -> Value:
        """`dtype` is that of the last operand."""
        if dtype.floating and op in (*MATH, "div", "quotient", "abs", "min", "max"):
            return ptx("float32", op, *args)
        return scalars.apply(self, op, dtype, *args)

    @contextmanager
    def unrolled(self, name: str, count: int) -> Iterator[Value]:
        if count == 1:
            yield 0
            return
        var = tirx.Var(name, "int32")
        with self._nested(lambda body: tirx.For(var, int32(0), int32(count), tirx.ForKind.UNROLLED, body)):
            yield var

    @contextmanager
    def strided(self, name: str, start: Value, stop: Value, step: Value, unroll: int = 1) -> Iterator[Value]:
        var = tirx.Var(name, "int32")
        start, notes = int32(start), {"pragma_unroll": unroll} if unroll > 1 else {"disable_unroll": True}

        def loop(body: Any) -> Any:
            return tirx.For(var, start, int32(stop) - start, tirx.ForKind.SERIAL, body, None, notes, int32(step))

        with self._nested(loop):
            yield var

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Follows `when`."""
        branch = self.statements.pop()
        with self._nested(lambda body: tirx.IfThenElse(branch.condition, branch.then_case, body)):
            yield
