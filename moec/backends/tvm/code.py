"""Writes the body of a TIRx function one statement at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

from tvm import tirx
from tvm.ir import PointerType, PrimType

Value: TypeAlias = Any  # a TIRx expression
Memory: TypeAlias = Any  # a TIRx buffer with one dimension

LINE_BYTES = 64
_UNBOUNDED = 2**62  # TIRx wants a size, and nothing checks it


def index(value: Value) -> Value:
    return tirx.const(value, "int64") if isinstance(value, int) else tirx.Cast("int64", value)


def type_of(value: Value) -> str:
    return str(value.ty.dtype)


def load(memory: Memory, at: Value, width: int = 1, stride: int = 1) -> Value:
    return tirx.BufferLoad(memory, [_span(at, width, stride)])


def _span(at: Value, width: int, stride: int = 1) -> Value:
    at = index(at) if isinstance(at, int) else at
    return at if width == 1 else tirx.Ramp(at, index(stride), width)


class Code:
    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self.statements: list[Any] = []

    def finish(self) -> Any:
        return _sequence(self.arrays + self.statements)

    def array(self, name: str, dtype: str, size: int) -> Memory:
        """On the stack, so each thread has its own. LLVM keeps in registers what only constants index."""
        memory = tirx.decl_buffer((size,), dtype, name, layout=None)
        self.arrays.append(tirx.AllocBuffer(memory))
        return memory

    def aligned_array(self, name: str, dtype: str, size: int) -> Memory:
        """One that starts a cache line. TVM aligns the stack to 16 bytes at most."""
        room = self.array(f"{name}_room", dtype, size + LINE_BYTES)
        address = tirx.reinterpret("int64", tirx.address_of(load(room, 0)))
        return self.view(name, dtype, (address + (LINE_BYTES - 1)) & index(-LINE_BYTES))

    def view(self, name: str, dtype: str, address: Value) -> Memory:
        """The caller's memory. TVM assumes no more than its elements' alignment."""
        memory = tirx.decl_buffer((_UNBOUNDED,), dtype, name, layout=None)
        self.statements.append(tirx.DeclBuffer(memory, data=tirx.reinterpret(PointerType(PrimType(dtype)), address)))
        return memory

    def let(self, name: str, value: Value) -> Value:
        if isinstance(value, int | tirx.Var | tirx.IntImm):
            return value
        var = tirx.Var(name, value.ty)
        self.statements.append(tirx.Bind(var, value))
        return var

    def opaque(self, name: str, value: Value) -> Value:
        """TVM's analyser expands a name into its definition, in time that is exponential in a chain of selections."""
        cell = self.array(name, type_of(value), 1)
        self.store(cell, 0, value)
        return load(cell, 0)

    def store(self, memory: Memory, at: Value, value: Value, width: int = 1) -> None:
        self.statements.append(tirx.BufferStore(memory, value, [_span(at, width)]))

    def prefetch(self, memory: Memory, at: Value) -> None:
        """Never faults, so it may run past the end."""
        read, every_level, data = 0, 3, 1
        address = tirx.address_of(load(memory, at))
        self.statements.append(
            tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, read, every_level, data))
        )

    @contextmanager
    def loop(self, name: str, count: Value) -> Iterator[Value]:
        var = tirx.Var(name, "int64")
        extent = count if not isinstance(count, int) and type_of(count) == "int64" else index(count)
        with self._nested(lambda body: tirx.For(var, index(0), extent, tirx.ForKind.SERIAL, body)):
            yield var

    def when(self, condition: Value) -> AbstractContextManager[None]:
        return self._nested(lambda body: tirx.IfThenElse(condition, body, None))

    def repeat_while(self, condition: Value) -> AbstractContextManager[None]:
        return self._nested(lambda body: tirx.While(condition, body))

    @contextmanager
    def _nested(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        outer, self.statements = self.statements, []
        yield
        outer.append(wrap(_sequence(self.statements)))
        self.statements = outer


def _sequence(statements: list[Any]) -> Any:
    return tirx.SeqStmt(statements) if len(statements) > 1 else statements[0] if statements else tirx.Evaluate(0)
