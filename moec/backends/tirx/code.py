"""Writes the body of a TIRx function one statement at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from tvm import DataType, tirx
from tvm.ir import PointerType, PrimType

type Value = Any  # a TIRx expression
type Memory = Any  # a TIRx buffer with one dimension

LINE_BYTES = 64
_MOST_STACK_BYTES = 4096  # in one array. A thread's stack may be small, and overflows without an error
_UNBOUNDED = 2**62  # TIRx wants a size, and nothing checks it


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def index(value: Value) -> Value:
    return tirx.const(value, "int64") if isinstance(value, int) else tirx.Cast("int64", value)


def type_of(value: Value) -> str:
    return str(value.ty.dtype)


def load(memory: Memory, at: Value, width: int = 1, stride: int = 1) -> Value:
    return tirx.BufferLoad(memory, [_span(at, width, stride)])


def joined(vectors: Sequence[Value]) -> Value:
    return tirx.Shuffle(list(vectors), list(range(sum(DataType(type_of(vector)).lanes for vector in vectors))))


def constants(numbers: Sequence[float], dtype: str) -> Value:
    return joined([tirx.const(number, dtype) for number in numbers])


def _span(at: Value, width: int, stride: int = 1) -> Value:
    at = index(at) if isinstance(at, int) else at
    return at if width == 1 else tirx.Ramp(at, index(stride), width)


class Code:
    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self.statements: list[Any] = []
        self.heap, self.heap_bytes = tirx.Var("heap", "int64"), 0
        self.temporaries: dict[tuple[str, str, int], Memory] = {}

    def finish(self) -> Any:
        body = self.arrays + self.statements
        if self.heap_bytes:
            address = tirx.call_extern("int64", "aligned_alloc", index(LINE_BYTES), index(self.heap_bytes))
            body = [tirx.Bind(self.heap, address), *body, tirx.Evaluate(tirx.call_extern("void", "free", self.heap))]
        return _sequence(body)

    def array(self, name: str, dtype: str, size: int) -> Memory:
        """Each thread has its own. LLVM keeps in registers what only constants index."""
        if size * DataType(dtype).itemsize > _MOST_STACK_BYTES:
            return self._on_heap(name, dtype, size)
        memory = tirx.decl_buffer((size,), dtype, name, layout=None)
        self.arrays.append(tirx.AllocBuffer(memory))
        return memory

    def temporary(self, name: str, dtype: str, size: int) -> Memory:
        """An array that starts a cache line. Equal requests get the same one, which is then still in the cache."""
        if (name, dtype, size) not in self.temporaries:
            self.temporaries[name, dtype, size] = self._on_heap(name, dtype, size)
        return self.temporaries[name, dtype, size]

    def table(self, name: str, numbers: Sequence[float]) -> Memory:
        """An fp32 array, a multiple of 16 long, that is filled once, as the function starts."""
        if (name, "float32", len(numbers)) not in self.temporaries:
            memory = self.temporaries[name, "float32", len(numbers)] = self.array(name, "float32", len(numbers))
            for at in range(0, len(numbers), 16):
                self.arrays.append(
                    tirx.BufferStore(memory, constants(numbers[at : at + 16], "float32"), [_span(at, 16)])
                )
        return self.temporaries[name, "float32", len(numbers)]

    def view(self, name: str, dtype: str, address: Value) -> Memory:
        """The caller's memory. TVM assumes no more than its elements' alignment."""
        self.statements.append(declaration := _declare(name, dtype, _UNBOUNDED, address))
        return declaration.buffer

    def _on_heap(self, name: str, dtype: str, size: int) -> Memory:
        self.arrays.append(declaration := _declare(name, dtype, size, self.heap + self.heap_bytes))
        self.heap_bytes += round_up(size * DataType(dtype).itemsize, LINE_BYTES)
        return declaration.buffer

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


def _declare(name: str, dtype: str, size: int, address: Value) -> Any:
    memory = tirx.decl_buffer((size,), dtype, name, layout=None)
    return tirx.DeclBuffer(memory, data=tirx.reinterpret(PointerType(PrimType(dtype)), address))
