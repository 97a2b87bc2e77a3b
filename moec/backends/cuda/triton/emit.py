"""Tile programs as Triton source."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from moec.backends.cuda.launch import Source
from moec.backends.cuda.params import Operand, Params
from moec.backends.cuda.triton.registers import QUOTIENT, Ptx
from moec.ir import tile as t
from moec.ir.dtype import BF16, BOOL, F8, F32, DType
from moec.ir.expr import TRUE, ZERO, Call, Const, Expr, Var, is_call, terms, walk
from moec.ir.kernel import Access, Store, identity
from moec.ir.schedule import TritonTiling
from moec.ir.target import Target
from moec.ir.tile import Lane, lanes

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%"},
    **{"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "&", "or": "|", "xor": "^"},
    **{"lshift": "<<", "rshift": ">>"},
}
_FUNCTIONS = {
    **{op: f"tl.{op}({{}})" for op in ("exp", "log", "erf", "sigmoid", "abs")},
    **{op: f"libdevice.{op}({{}})" for op in ("tanh", "log1p")},
    "sqrt": "tl.sqrt_rn({})",
    "min": "tl.minimum({}, {})",
    "max": "tl.maximum({}, {})",
    "where": "tl.where({}, {}, {})",
}
_REDUCTIONS = {"add": "tl.sum", "max": "tl.max", "min": "tl.min"}

Shape = tuple[tuple[Lane, ...], ...]  # the lanes that each dimension of a Triton tensor runs over, slowest first


@dataclass(frozen=True)
class _Tensor:
    text: str
    shape: Shape

    @property
    def lanes(self) -> list[Lane]:
        return [lane for side in self.shape for lane in side]

    def arranged(self, shape: Shape) -> str:
        """The same elements with their lanes regrouped and reordered."""
        if shape == self.shape:
            return self.text
        wanted = [lane for side in shape for lane in side]
        if wanted == self.lanes:
            return f"tl.reshape({self.text}, {_sizes(shape)})"
        order = tuple(self.lanes.index(lane) for lane in wanted)
        text = self.arranged(_apart(self.lanes))
        return _Tensor(f"{text}.T" if order == (1, 0) else f"tl.permute({text}, {order})", _apart(wanted)).arranged(
            shape
        )


def _apart(order: Sequence[Lane]) -> Shape:
    return tuple((lane,) for lane in order)


def _sizes(shape: Shape) -> tuple[int, ...]:
    return tuple(math.prod(lane.size for lane in side) for side in shape)


def _type(dtype: DType) -> str:
    return f"tl.{ {BOOL: 'int1', F8: 'float8e4nv'}.get(dtype, dtype.name) }"


def emit(kernel: t.TileKernel, target: Target, tf32: bool = False) -> tuple[Source, list[Operand]]:
    """The kernel's source, and what to pass for each of its parameters."""
    emitter = _Emitter(kernel, "tf32" if tf32 else "ieee")
    used = {var for expr in t.exprs(kernel.body) for var in expr.free}
    for var, call in ((t.BLOCK, "program_id"), (t.BLOCKS, "num_programs")):
        if var in used:
            emitter.line(f"{var.name} = tl.{call}(0)")
    emitter.body(kernel.body)
    name, body = f"moec_{kernel.name}", "\n".join(emitter.lines)
    imports = "import triton\nimport triton.language as tl\n"
    imports += "from triton.language.extra import libdevice\n" if "libdevice." in body else ""
    params = emitter.params.close(kernel)
    text = f"{imports}\n\n@triton.jit\ndef {name}({', '.join(param.name for param in params)}):\n{body}\n"
    tiling = kernel.options(TritonTiling)
    # Left alone, the assembler may take more registers than the resident blocks can have. In a kernel of several
    # steps it may take too few, and spill for the sake of blocks that there is no work for.
    share = min(255, 65536 // (32 * tiling.warps * max(1, tiling.resident)) // 8 * 8)
    chained = t.Sync("barrier") in t.statements(kernel.body)
    registers = max(32, share) if chained or (tiling.resident > 1 and share < 255) else None
    major, minor = target.capability
    options = tiling.warps, tiling.stages, kernel.dependent, registers
    return Source(name, text, params, *options, capability=10 * major + minor), list(emitter.params)


class _Emitter:
    def __init__(self, kernel: t.TileKernel, precision: str) -> None:
        self.kernel, self.precision = kernel, precision
        self.lines: list[str] = []
        self.indent = 1
        self.params = Params()
        self.named: dict[Expr, _Tensor] = {}
        self.splits: dict[tuple[Expr, Lane], _Tensor] = {}

    def line(self, text: str) -> None:
        self.lines.append("    " * self.indent + text)

    def nested(self, header: str, body: t.Body, folds: Sequence[tuple[str, t.Fold]] = ()) -> list[Shape]:
        """Emit a block, whose names end with it. Each fold takes one step at the end, and gives its shape."""
        named, splits = dict(self.named), dict(self.splits)
        self.line(header)
        self.indent += 1
        self.body(body)
        shapes = [self.step(name, fold) for name, fold in folds]
        self.indent -= 1
        self.named, self.splits = named, splits
        return shapes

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
                    self.nested(f"if {self.text(item.condition, ())}:", item.body)
                case t.For():
                    # Triton serialises the products of a flattened loop that holds more than one.
                    single = sum(isinstance(node, t.Dot) for node in walk(*t.exprs(item.body))) == 1
                    options = (
                        ", flatten=True"
                        if item.persistent and self.kernel.options(TritonTiling).flatten and single
                        else ""
                    )
                    limits = ", ".join(self.text(limit, ()) for limit in (item.start, item.stop, item.step))
                    self.nested(f"for {item.var.name} in tl.range({limits}{options}):", item.body)
                case t.Sync("barrier"):
                    self.line("tl.debug_barrier()")
                case t.Sync("wait"):
                    self.line("tl.extra.cuda.gdc_wait()")
                    self.line("tl.extra.cuda.gdc_launch_dependents()")

    def let(self, name: str, value: Expr) -> None:
        self.named.pop(value, None)
        tensor = self.define(value, name)
        self.line(f"{name} = {tensor.text}")
        self.named[value] = _Tensor(name, tensor.shape)

    def accumulate(self, item: t.Accumulate) -> None:
        folds = list(zip((result.name for result in item.results), item.folds, strict=True))
        first, start = item.folds[0], len(self.lines)
        options = f", loop_unroll_factor={first.unroll}" if first.unroll > 1 else ""
        stages = min(first.stages, self.kernel.tiling.stages)
        loads = [node for node in walk(*item.folds) if isinstance(node, t.Flat) and first.var in node.free]
        if stages > 1 and any(
            isinstance(node, t.Flat) and node in loads for load in loads for node in walk(*load.args)
        ):
            # Triton shares the stages between an index and the load that it steers.
            options += f", num_stages={2 * stages - 1}"
        elif stages > 1 and not isinstance(terms(first.args[0])[0], t.Dot):
            options += f", num_stages={stages}"
        limits = f"{self.text(first.args[1], ())}, {self.text(first.args[2], ())}, {first.step}"
        shapes = self.nested(f"for {first.var.name} in tl.range({limits}{options}):", item.body, folds)
        for (name, fold), shape in zip(folds, shapes, strict=True):
            initial = f"tl.full({_sizes(shape)}, {_literal(identity(fold.op, fold.dtype))}, {_type(fold.dtype)})"
            self.lines.insert(start, "    " * self.indent + f"{name} = {initial}")
            self.named[fold] = _Tensor(name, shape)

    def step(self, name: str, fold: t.Fold) -> Shape:
        term = fold.args[0]
        dots = [dot for dot in terms(term) if isinstance(dot, t.Dot) and dot not in self.named]
        if dots == terms(term):
            for dot in dots:
                tensor = self.dot(dot, f", {name}")
                self.line(f"{name} = {tensor.text}")
            return tensor.shape
        # A scaled product is summed the way round that the matrix unit gives it.
        order = lanes(term)
        for dot in (factor for factor in terms(term, "mul") if isinstance(factor, t.Dot)):
            self.let(f"{name}_step", dot)
            order = tuple(self.named[dot].lanes)
        text = self.text(term, order)
        self.line(f"{name} += {text}" if fold.op == "add" else f"{name} = {_FUNCTIONS[fold.op].format(name, text)}")
        return _apart(order)

    def store(self, store: Store) -> None:
        place, order = store.place, lanes(store.place)
        value = self.text(store.value, order)
        if isinstance(place, t.Box):
            block = _Tensor(self.filled(value, store.value, order), _apart(order)).arranged(place.spans)
            self.line(f"{self.params.of(place).name}.store({self.corner(place)}, {block})")
        else:
            self.line(f"tl.store({self.pointer(place, order)}, {value}{self.mask(place, order)})")

    def corner(self, box: t.Box) -> str:
        return f"[{', '.join(self.text(arg, ()) for arg in box.args)}]"

    def pointer(self, access: Access, order: tuple[Lane, ...]) -> str:
        _, start, step = access.args
        text = self.text(start, order) + ("" if step is ZERO else f" + {self.operand(step, order)}")
        return self.filled(text, start + step, order)

    def filled(self, text: str, value: Expr, order: tuple[Lane, ...]) -> str:
        return text if lanes(value) == order else f"tl.broadcast_to({text}, {_sizes(_apart(order))})"

    def mask(self, access: Access, order: tuple[Lane, ...], other: str = "") -> str:
        return "" if access.args[0] is TRUE else f", mask={self.text(access.args[0], order)}{other}"

    def tensor(self, value: Expr) -> _Tensor:
        return self.named.get(value) or self.define(value, "")

    def define(self, value: Expr, name: str) -> _Tensor:
        """How to compute a value from its operands, in whatever shape comes naturally."""
        order = lanes(value)
        match value:
            case Lane():
                return _Tensor(f"tl.arange(0, {value.size})", ((value,),))
            case t.Flat():
                other = ", other=0.0" if value.dtype == F8 else ", other=0"
                text = f"tl.load({self.pointer(value, order)}{self.mask(value, order, other)})"
            case t.Box():
                return _Tensor(f"{self.params.of(value).name}.load({self.corner(value)})", value.spans)
            case t.Dot():
                return self.dot(value, "")
            case t.LaneReduce():
                inner = lanes(value.args[0])
                text = f"{_REDUCTIONS[value.op]}({self.text(value.args[0], inner)}, {inner.index(value.var)})"
            case t.Part():
                return self.part(value, name)
            case t.Join():
                return self.join(value)
            case t.Repeat():
                return self.repeat(value)
            case t.Split():
                whole = _Tensor(self.text(value.args[0], lanes(value.args[0])), _apart(lanes(value.args[0])))
                shape = tuple(value.into if side == (value.var,) else side for side in whole.shape)
                text = _Tensor(f"({whole.text})", shape).arranged(_apart(order))
            case Ptx():
                args = ", ".join(self.text(arg, order) for arg in value.args)
                options = f"{_type(value.dtype)}, True, 1"
                text = f'tl.inline_asm_elementwise("{value.text}", "{value.constraints}", [{args}], {options})'
            case _:
                text = self.compute(value, order)
        return _Tensor(text, _apart(order))

    def dot(self, dot: t.Dot, accumulator: str) -> _Tensor:
        depth, texts, sides = (dot.var,), [], []
        for position, arg in enumerate(dot.args):
            tensor = self.tensor(arg)
            sides.append(tuple(lane for lane in tensor.lanes if lane is not dot.var))
            # Flatten in memory order and then transpose, which the matrix unit does for nothing.
            stored = (depth, sides[-1]) if tensor.lanes[0] is dot.var else (sides[-1], depth)
            text = tensor.arranged(stored) if arg in self.named else f"({tensor.arranged(stored)})"
            texts.append(text if stored[1 - position] == depth else f"{text}.T")
        precision = f', input_precision="{self.precision}"' if dot.args[0].dtype == F32 else ""
        return _Tensor(f"tl.dot({', '.join(texts)}{accumulator}{precision})", tuple(sides))

    def part(self, part: t.Part, name: str) -> _Tensor:
        key = (part.args[0], part.var)
        if key not in self.splits:
            source, pair = self.tensor(part.args[0]), part.var
            if part.into is not None:
                pair = Lane("halves", pair.dtype, 2, -1)
                shape = [
                    [new for lane in side for new in ((pair, part.into) if lane is part.var else (lane,))]
                    for side in source.shape
                ]
                source = _Tensor(source.text, tuple(map(tuple, shape)))
            rest = _apart([lane for lane in source.lanes if lane is not pair])
            self.line(f"{name}_split = tl.split({source.arranged((*rest, (pair,)))})")
            self.splits[key] = _Tensor(f"{name}_split", rest)
        return _Tensor(f"{self.splits[key].text}[{part.index}]", self.splits[key].shape)

    def join(self, join: t.Join) -> _Tensor:
        order, turn = lanes(*join.args), join.into.replace(name="turn", size=len(join.args))
        texts = [self.text(arg, order) for arg in join.args]
        while len(texts) > 1:
            texts = [f"tl.join({a}, {b})" for a, b in zip(texts, texts[len(texts) // 2 :], strict=False)]
        apart = _apart((*order, turn))
        own = (turn,) if join.var is None else (join.var, turn)
        shape = tuple(own if lane is join.into else (lane,) for lane in lanes(join))
        whole = _Tensor(f"tl.reshape({texts[0]}, {_sizes(apart)})", apart)
        return _Tensor(whole.arranged(shape), _apart(lanes(join)))

    def repeat(self, repeat: t.Repeat) -> _Tensor:
        order, copies = lanes(repeat), Lane("copies", repeat.var.dtype, repeat.into.size // repeat.var.size, 0)
        shape = tuple((repeat.var, copies) if lane is repeat.into else (lane,) for lane in order)
        apart = tuple(lane for side in shape for lane in side)
        filled = _Tensor(self.filled(self.text(repeat.args[0], apart), repeat.args[0], apart), _apart(apart))
        return _Tensor(filled.arranged(shape), _apart(order))

    def text(self, value: Expr, order: tuple[Lane, ...]) -> str:
        """The value, ready to broadcast against a block whose lanes are `order`."""
        if isinstance(value, Const):
            return _literal(value)
        if isinstance(value, Var) and not isinstance(value, Lane):
            return value.name
        if value not in self.named and isinstance(value, Call | t.InRange | t.Pointer):
            return self.compute(value, order)
        own = tuple(lane for lane in order if lane in value.free)
        text = self.tensor(value).arranged(_apart(own))
        return text if own in ((), order) else f"{text}[{', '.join(':' if lane in own else 'None' for lane in order)}]"

    def operand(self, value: Expr, order: tuple[Lane, ...]) -> str:
        text = self.text(value, order)
        compound = isinstance(value, t.InRange) or (isinstance(value, Call) and value.op in (*_INFIX, "neg", "not"))
        return f"({text})" if compound and value not in self.named else text

    def compute(self, value: Expr, order: tuple[Lane, ...]) -> str:
        if isinstance(value, t.Pointer):
            (memory,) = value.buffer.stored
            base = self.params.of(value.replace(buffer=memory)).name
            if memory.dtype != value.buffer.dtype:
                base = f"tl.cast({base}, tl.pointer_type({_type(value.buffer.dtype)}))"
            return base + ("" if value.args[0] is ZERO else f" + {self.operand(value.args[0], order)}")
        op = value.op if isinstance(value, Call) else "lt"
        spell = self.operand if op in (*_INFIX, "neg", "not") else self.text
        args = [spell(arg, order) for arg in value.args]
        if op in ("add", "sub") and value.args[0] not in self.named and is_call(value.args[0], "add"):
            args[0] = args[0][1:-1]
        if all(isinstance(arg, Const) for arg in value.args):
            # Python would compute this itself, in double precision, and raise where the GPU gives infinity.
            args[0] = f"tl.full((), {args[0]}, {_type(value.args[0].dtype)})"
        if op in _INFIX:
            return f" {_INFIX[op]} ".join(args)
        if op in ("neg", "not"):
            return f"-{args[0]}" if op == "neg" else f"{args[0]} == 0"
        if op == "cast" and (value.args[0].dtype, value.dtype) == (F8, BF16):
            args[0] = f"tl.cast({args[0]}, tl.float32)"  # the direct way takes an instruction of a quarter the rate
        if op == "quotient":
            return f'tl.inline_asm_elementwise("{QUOTIENT}", "=r,r,r", [{", ".join(args)}], tl.float32, True, 1)'
        if op in ("cast", "bitcast"):
            return f"tl.cast({args[0]}, {_type(value.dtype)}{', bitcast=True' if op == 'bitcast' else ''})"
        if op in ("min", "max") and value.dtype.floating:
            args[1] += ", propagate_nan=tl.PropagateNan.ALL"
        return _FUNCTIONS[op].format(*args)


def _literal(number: Const) -> str:
    value = number.value
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, float) and value and not 1.2e-38 < abs(value) < 3.4e38:
        return f"tl.full((), {value!r}, tl.float32)"  # Triton would take it for a double
    return repr(value)
