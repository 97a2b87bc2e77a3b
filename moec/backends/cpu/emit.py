"""Tile programs as TIRx.

A lane is a loop, which LLVM vectorises, and a named block is an array. A lane's loop ends where its axis does, so
nothing is computed for masked rows and no mask is left inside it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from tvm import tirx

from moec.backends.cpu.blocked import Left, Lines, Right, padded_columns
from moec.backends.cpu.decode import Matrix
from moec.backends.cpu.instruction_sets import InstructionSet
from moec.backends.cpu.multiply import multiply
from moec.backends.cpu.multiply_packed import multiply_packed
from moec.backends.cpu.products import DEPTH, Product, stride_along
from moec.backends.tirx.code import Code, Memory, Value, index, load
from moec.backends.tirx.scalars import apply, spell, type_name, widen
from moec.ir import tile as t
from moec.ir.dtype import BOOL, F32, I32, U8, DType
from moec.ir.expr import MATH, TRUE, ZERO, Call, Const, Expr, Var, cast, substitute, terms, walk
from moec.ir.kernel import TOKENS, Buffer, Load, Packed, Store, identity
from moec.ir.tile import Lane, lanes

_CHEAP = ("add", "sub", "mul", "cast", "lt", "le", "eq", "and")


@dataclass(frozen=True)
class _Array:
    memory: Memory
    strides: Mapping[Lane, int]


def emit(kernel: t.TileKernel, name: str, buffers: Sequence[Buffer], isa: InstructionSet) -> Any:
    """A function for each thread of an OpenMP loop over the blocks to run.

    It takes the address of some 64-bit words: the token count, the block count, and then each buffer's address.
    """
    frame = tirx.Var("frame", "int64")
    code = Code()
    words = code.view("words", "int64", frame)
    emitter = _Emitter(code, isa)
    for position, var in enumerate((TOKENS, t.BLOCKS)):
        emitter.values[var] = code.let(var.name, tirx.Cast("int32", load(words, position)))
    codes = {access.buffer.codes.buffer for access in kernel.accesses() if isinstance(access.buffer, Packed)}
    for position, buffer in enumerate(buffers, 2):
        dtype = U8 if buffer in codes else buffer.dtype
        emitter.memories[buffer] = code.view(buffer.name, type_name(dtype), load(words, position))
    claim = code.array("claim", "int64", 2)
    claimed = tirx.call_extern("int8", "GOMP_loop_dynamic_next", *(tirx.address_of(load(claim, n)) for n in (0, 1)))
    with code.repeat_while(claimed != tirx.const(0, "int8")):
        # A claim is one block, except that LLVM's OpenMP gives a lone thread all of them at once.
        first = code.let("first", load(claim, 0))
        with code.loop("claimed", code.let("count", load(claim, 1) - first)) as number:
            emitter.bind(t.BLOCK, first + number)
            emitter.body(kernel.body)
    body = code.finish()
    if functions := isa.pair_dot + isa.look_up:
        body = tirx.AttrStmt(0, "pragma_import_llvm", functions, body)
    return tirx.PrimFunc([frame], body).with_attr("global_symbol", name)


def _recomputed(value: Expr) -> bool:
    """Loads and index arithmetic stay inside the loops that use them, where LLVM can see that they are contiguous."""
    if isinstance(value, Call):
        return value.op == "cast" or (value.op in _CHEAP and not value.dtype.floating)
    return isinstance(value, Lane | Load | t.InRange)


def _held_as(dtype: DType) -> str:
    return "int32" if dtype == BOOL else type_name(dtype)


class _Emitter:
    def __init__(self, code: Code, isa: InstructionSet) -> None:
        self.code, self.isa = code, isa
        self.memories: dict[Buffer, Memory] = {}
        self.arrays: dict[Expr, _Array] = {}
        self.values: dict[Expr, Value] = {}  # at the current point of every open loop
        self.masks: dict[Expr, dict[t.InRange, None]] = {}

    @contextmanager
    def scope(self) -> Iterator[None]:
        arrays, values = dict(self.arrays), dict(self.values)
        yield
        self.arrays, self.values = arrays, values

    def bind(self, var: Var, value: Value) -> None:
        self.values = {known: held for known, held in self.values.items() if var not in known.free}
        self.values[var] = self.code.let(var.name, tirx.Cast("int32", value))

    def body(self, body: t.Body) -> None:
        for item in body:
            match item:
                case t.Let():
                    self.let(item.name, item.value)
                case t.Accumulate():
                    self.accumulate(item)
                case Store():
                    self.store(item)
                case t.If():
                    with self.code.when(self.value(item.condition)), self.scope():
                        self.body(item.body)
                case t.For():
                    with self.counting(item.var, item.start, item.stop, item.step):
                        self.body(item.body)

    @contextmanager
    def counting(self, var: Var, start: Expr, stop: Expr, step: Expr) -> Iterator[None]:
        first, last, stride = (index(self.value(limit)) for limit in (start, stop, step))
        with self.code.loop("trip", tirx.truncdiv(last - first + stride - 1, stride)) as trip, self.scope():
            self.bind(var, first + trip * stride)
            yield

    def ends(self, value: Expr) -> dict[t.InRange, None]:
        """The masks in a value that each cut off the end of one lane, in a fixed order."""
        if value not in self.masks:
            found = {mask: None for arg in value.args for mask in self.ends(arg) if value.binds not in mask.free}
            if isinstance(value, t.InRange) and len(shape := lanes(value)) == 1:
                moving = [term for term in terms(value.args[0]) if lanes(term)]
                found |= {value: None} if moving == list(shape) and not lanes(value.args[1]) else {}
            self.masks[value] = found
        return self.masks[value]

    def extent(self, lane: Lane | None, *users: Expr) -> Value:
        """How much of a lane these values need. From here on, the masks that say so are taken to hold."""
        count = index(1 if lane is None else lane.size)
        for mask in {mask: None for user in users for mask in self.ends(user) if lane in mask.free}:
            assert lane is not None
            count = tirx.min(count, index(self.value(mask.args[1] - substitute(mask.args[0], {lane: ZERO}))))
        return self.code.let("count", count)

    def enter(self, lane: Lane | None, at: Value, *users: Expr) -> None:
        if lane is not None:
            self.bind(lane, at)
            self.values |= {mask: self.value(TRUE) for user in users for mask in self.ends(user) if lane in mask.free}

    @contextmanager
    def over(self, shape: Sequence[Lane], *users: Expr) -> Iterator[None]:
        with ExitStack() as loops:
            loops.enter_context(self.scope())
            for lane in shape:
                self.enter(lane, loops.enter_context(self.code.loop(lane.name, self.extent(lane, *users))), *users)
            yield

    def allocate(self, name: str, dtype: DType, shape: Sequence[Lane], size: int = 1) -> _Array:
        """Room for `size` elements at each point of the shape."""
        strides = {}
        for lane in reversed(shape):
            strides[lane], size = size, size * lane.size
        return _Array(self.code.array(name, _held_as(dtype), size), strides)

    def position(self, array: _Array) -> Value:
        return sum((index(self.values[lane]) * stride for lane, stride in array.strides.items()), index(0))

    def write(self, array: _Array, value: Value, dtype: DType) -> None:
        self.code.store(array.memory, self.position(array), tirx.Cast("int32", value) if dtype == BOOL else value)

    def read(self, array: _Array, dtype: DType) -> Value:
        held = load(array.memory, self.position(array))
        return held != 0 if dtype == BOOL else held

    def let(self, name: str, value: Expr) -> None:
        if isinstance(value, Product):
            self.arrays[value] = self.product(name, value)
        elif isinstance(value, t.LaneReduce | t.Dot):
            op, term = (value.op, value.args[0]) if isinstance(value, t.LaneReduce) else ("add", _multiplied(value))
            array = self.start_reduction(name, op, value)
            self.reduce_into(array, op, term)
            self.arrays[value] = array
        elif not lanes(value):
            self.value(value, name)
        elif not _recomputed(value):
            array = self.allocate(name, value.dtype, lanes(value))
            with self.over(lanes(value), value):
                self.write(array, self.value(value), value.dtype)
            self.arrays[value] = array

    def start_reduction(self, name: str, op: str, result: Expr) -> _Array:
        array = self.allocate(name, result.dtype, lanes(result))
        with self.over(lanes(result), result):
            self.write(array, self.value(identity(op, result.dtype)), result.dtype)
        return array

    def reduce_into(self, array: _Array, op: str, term: Expr) -> None:
        with self.over(lanes(term), term):
            so_far = self.code.let("so_far", self.read(array, term.dtype))
            self.write(array, apply(self.code, op, term.dtype, so_far, self.value(term)), term.dtype)

    def accumulate(self, item: t.Accumulate) -> None:
        first, names = item.folds[0], [result.name for result in item.results]
        arrays = {fold: self.start_reduction(name, fold.op, fold) for name, fold in zip(names, item.folds, strict=True)}
        with self.counting(first.var, first.args[1], first.args[2], ZERO + first.step):
            self.body(item.body)
            for fold, array in arrays.items():
                term = fold.args[0]
                inline = isinstance(term, t.Dot) and term not in self.arrays
                self.reduce_into(array, fold.op, _multiplied(term) if inline else term)
        self.arrays |= arrays  # type: ignore[arg-type]

    def product(self, name: str, product: Product) -> _Array:
        code, (left, right, *length), rows, cols = self.code, product.args, product.rows, product.cols
        assert isinstance(left, Load) and isinstance(right, Load)
        height, width = (1 if lane is None else lane.size for lane in (rows, cols))
        row_length = padded_columns(width, self.isa)
        batch = [lane for lane in lanes(product) if lane not in (rows, cols)]
        outer = self.allocate(name, F32, batch, height * row_length)
        with self.over(batch, product):
            at = code.let("at", self.position(outer))
            row_count, column_count = self.extent(rows, product), self.extent(cols, product)
            with code.loop("element", row_count * row_length) as element:
                code.store(outer.memory, at + element, tirx.const(0, "float32"))

            def locate(row: Value) -> tuple[Value, Value]:
                with self.scope():
                    self.enter(rows, row, product)
                    return self.value(left.guard), self.offset(left)

            gathers = [
                None if factor is None else partial(self.gather, factor, lane, product)
                for factor, lane in zip(product.gathered, (rows, cols), strict=True)
            ]
            depth = code.let("length", index(self.value(length[0]))) if length else product.depth
            self.enter(cols, 0, product)
            spacing = 0 if cols is None else stride_along(right, cols) or 0
            lines = self.memories[left.buffer], left.dtype, product.strides[0], height, row_count
            memory = self.memories[right.buffer.stored[0]]
            factors = (
                Left(*lines, gathers[0], locate),
                Right(
                    memory,
                    right.dtype,
                    product.strides[1],
                    width,
                    column_count,
                    gathers[1],
                    self.offset(right),
                    spacing,
                ),
            )
            run = partial(multiply_packed, self.matrix(right)) if isinstance(right.buffer, Packed) else multiply
            with code.when(self.value(right.guard)):
                run(code, self.isa, *factors, depth, product.chunk, outer.memory, at)
        inner = {lane: stride for lane, stride in ((rows, row_length), (cols, 1)) if lane is not None}
        return _Array(outer.memory, {**outer.strides, **inner})

    def gather(self, factor: Load, lane: Lane | None, product: Product, depth: Value) -> Lines:
        """Finds the depth here, so that the loop over the lane reads nothing else, and can be vectorised."""
        with self.scope():
            self.bind(DEPTH, depth)
            for node in walk(factor):
                if isinstance(node, Load) and lane not in node.free:
                    self.value(node)
            found = self.values

        def read(line: Value) -> Value:
            with self.scope():
                self.values = dict(found)
                self.enter(lane, line, product)
                return widen(self.value(factor), factor.dtype)

        return read

    def store(self, store: Store) -> None:
        place = store.place
        assert isinstance(place, Load)
        # Memory is written in its own order, even where the block is held transposed.
        strides = dict(zip(place.index, place.buffer.strides, strict=True))
        order = sorted(
            lanes(place), key=lambda lane: -max((n for at, n in strides.items() if lane in at.free), default=0)
        )
        with self.over(order, place, store.value), self.code.when(self.value(place.guard)):
            self.code.store(self.memories[place.buffer], self.offset(place), self.value(store.value))

    def offset(self, access: Load) -> Value:
        parts = (index(self.value(at)) * stride for at, stride in zip(access.index, access.buffer.strides, strict=True))
        return self.code.let(f"{access.buffer.name}_at", sum(parts, index(0)))

    def matrix(self, corner: Load) -> Matrix:
        packed, (*outer, row, column) = corner.buffer, corner.index
        assert isinstance(packed, Packed)
        starts = [self.offset(view.load(*outer, ZERO, ZERO)) for view in (packed.codes, *packed.parts)]
        place = (index(self.value(at)) for at in (row, column))
        return Matrix(self.code, self.isa, packed, self.memories, starts, *place)

    def value(self, value: Expr, name: str = "value") -> Value:
        if isinstance(value, Const):
            return tirx.const(value.value, type_name(value.dtype))
        if value not in self.values:
            self.values[value] = self.code.let(name, self.compute(value))
        return self.values[value]

    def compute(self, value: Expr) -> Value:
        if value in self.arrays:
            return self.read(self.arrays[value], value.dtype)
        if isinstance(value, Load) and isinstance(value.buffer, Packed):
            weight = self.code.array("weight", "float32", 1)
            self.code.store(weight, 0, tirx.const(0, "float32"))
            with self.code.when(self.value(value.guard)), self.scope():
                self.code.store(weight, 0, self.matrix(value).weight(index(0), index(0)))
            return load(weight, 0)
        if isinstance(value, Load):
            stored = load(self.memories[value.buffer], self.offset(value))
            return tirx.if_then_else(self.value(value.guard), stored, tirx.const(0, type_name(value.dtype)))
        args = [self.value(arg) for arg in value.args]
        if isinstance(value, t.InRange):
            return tirx.LT(*args)
        assert isinstance(value, Call), type(value)
        result = spell(self.code, value, args)
        selects = value.op in ("where", "min", "max", *MATH) if value.dtype == F32 else value.op == "where"
        return self.code.opaque("selected", result) if selects and value.dtype in (F32, I32) else result


def _multiplied(dot: Expr) -> Expr:
    return cast(dot.args[0], F32) * cast(dot.args[1], F32)
