"""The dispatch mode that follows traced code, and keeps what each tensor holds."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moec.errors import IRError
from moec.ir.dtype import BOOL, F32, I32, DType
from moec.ir.expr import Expr, const
from moec.torch_private import DispatchMode
from moec.tracing.elementwise import ELEMENTWISE
from moec.tracing.nodes import Axis, Dimension, Memory, Node, Notes, Refusal, Value, converted, roots, size_of
from moec.tracing.views import VIEWS, expanded

_LIBRARIES = tuple(f"{folder}/" for folder in (Path(torch.__file__).parent, Path(__file__).parents[1]))
_PLUMBING = ("contextlib.py", "threading.py", "futures/thread.py")
_FILLED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros"), lambda *_: 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda *_: 1),
    **dict.fromkeys(("full", "full_like", "new_full", "scalar_tensor"), lambda *args: args[-1]),
}
_ADVICE = {
    "_local_scalar_dense": "reads a tensor's value into Python, as `if` and `.item()` do; choose with torch.where",
    **dict.fromkeys(
        ("empty", "empty_like", "new_empty"), "makes a tensor to fill in, as dropout does in training mode"
    ),
    "arange": "is not an operator that the graph has; pass its result as an argument, or register it as a buffer",
    "nonzero": "has a size that depends on the data; route with moec.ops.sort, permute, grouped_gemm and combine",
}

_running = threading.local()

# Takes the tracer, the operator's result on meta tensors, and its arguments. Gives a value for each tensor of the
# result, or else the tensors of an equal computation.
Rule = Callable[..., Any]


class Unsupported(IRError):
    """Traced code that the graph cannot express."""


def active() -> Tracer | None:
    return getattr(_running, "tracer", None)


class Tracer(DispatchMode):
    """`model` is the dtype of the layer's input, and `home` names the traced code where no line of it can be found."""

    def __init__(self, notes: Notes, rules: dict[str, Rule], model: torch.dtype, home: str) -> None:
        super().__init__()
        self.notes, self.rules, self.model, self.home = notes, rules, model, home
        self.steps = 0  # how far the code has got
        self.softmaxes: dict[Expr, Expr] = {}  # each one's logits
        self.parts: dict[tuple[Any, ...], Any] = {}  # the dimensions and nodes that slices have made
        self._values: dict[int, tuple[Tensor, Value]] = {}  # by identity, which holding the tensor keeps unique

    def run(self, function: Callable[[], Any]) -> Any:
        _running.tracer = self
        try:
            with self:
                return function()
        finally:
            _running.tracer = None

    def argument(self, name: str, shape: Sequence[int], dtype: torch.dtype, per_token: bool) -> Tensor:
        """A meta tensor that stands for an input. With `per_token`, the leading dimensions come before `shape`."""
        notes = self.notes
        own = [Dimension(size, f"{name}_{'in' if n == len(shape) - 1 else 'out'}") for n, size in enumerate(shape)]
        node = notes.add("input", (), [notes.token] * per_token + own, scalar_type(dtype), (name, dtype))
        axes = tuple((dim,) for dim in (*notes.leading * per_token, *own))
        return self.holding(Value(node.var, axes, Memory(given=True)), dtype)

    def holding(self, value: Value, dtype: torch.dtype) -> Tensor:
        with self.unseen():
            tensor = torch.empty([size_of(axis) for axis in value.axes], dtype=dtype, device="meta")
        self._values[id(tensor)] = tensor, value
        return tensor

    @contextmanager
    def unseen(self) -> Iterator[None]:
        rules, self.rules = self.rules, {}
        try:
            yield
        finally:
            self.rules = rules

    def value(self, tensor: Tensor) -> Value:
        if id(tensor) not in self._values:
            what = f"a {list(tensor.shape)} tensor"
            raise Refusal(f"reads {what} that is no argument, parameter or buffer of the layer; pass it as one")
        value = self._values[id(tensor)][1]
        if value.version != value.memory.version:
            raise Refusal("reads a view of a tensor that has since been changed in place; write that out of place")
        return value

    @contextmanager
    def at(self, name: str) -> Iterator[None]:
        """Note the user's line, and blame it for a refusal."""
        frame: Any = sys._getframe()
        while frame and ((file := frame.f_code.co_filename).startswith(_LIBRARIES) or file.endswith(_PLUMBING)):
            frame = frame.f_back
        self.notes.site = site = f"{frame.f_code.co_filename}, line {frame.f_lineno}" if frame else self.home
        self.steps += 1
        try:
            yield
        except Refusal as refusal:
            raise Unsupported(f"{site}: `{name}` {refusal}") from None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, full_name = kwargs or {}, func.overloadpacket.__name__
        if not self.rules:
            return func(*args, **kwargs)
        name = full_name.removesuffix("_")
        with self.at(name):
            if "out" in kwargs:
                raise Refusal("cannot take `out`; use its result")
            if name in _FILLED or name == "lift_fresh":
                return self._constant(name, func, args, kwargs)
            known = name in ELEMENTWISE or name in VIEWS or name in self.rules
            if not known or func.namespace != "aten":
                with self:  # autograd would have taken a composite operator apart, and rules run below it
                    if (spelled := func.decompose(*args, **kwargs)) is not NotImplemented:
                        return spelled
                raise Refusal(_ADVICE.get(name, "is not an operator that the graph has"))
            metas = [self._meta(arg) for arg in args]
            result = func(*metas, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
            found: Any
            if name in VIEWS and name not in self.rules:
                source = self.value(args[0])
                found = replace(source, axes=VIEWS[name](result.shape, source.axes, *args[1:], **kwargs))
            elif name in ELEMENTWISE:
                found = self.pointwise(ELEMENTWISE[name], result, *args, **kwargs)
            else:
                found = self.rules[name](self, result, *args, **kwargs)
            if full_name != name:
                return self._overwrite(args[0], found, name in VIEWS)
            pairs = zip(result, found, strict=True) if isinstance(result, tuple | list) else [(result, found)]
            for tensor, value in pairs:
                self._keep(tensor, value)
            return result

    def _meta(self, arg: Any) -> Any:
        if isinstance(arg, list):
            return [self._meta(item) for item in arg]
        if isinstance(arg, Tensor):
            self.value(arg)
            return arg if arg.is_meta else arg.to("meta")
        return arg

    def _keep(self, tensor: Tensor, value: Value | Tensor | None) -> None:
        if value is not None:
            value = self.value(value) if isinstance(value, Tensor) else value
            self._values[id(tensor)] = tensor, value if torch.is_grad_enabled() else self.detached(value)

    def _overwrite(self, tensor: Tensor, value: Value | Tensor, is_view: bool) -> Tensor:
        value, memory = self.value(value) if isinstance(value, Tensor) else value, self.value(tensor).memory
        if not is_view:
            if memory.given:
                raise Refusal("changes an argument, a parameter or a buffer in place, which a layer's kernels never do")
            memory.version += 1
        self._keep(tensor, replace(value, memory=memory, version=memory.version))
        return tensor

    def _constant(self, name: str, func: Any, args: Any, kwargs: Any) -> Tensor:
        if name != "lift_fresh":
            result, number = func(*args, **kwargs | {"device": "meta"}), _FILLED[name](*args)
        elif args[0].numel() == 1 and not args[0].is_meta:
            result, number = args[0], args[0].item()
        else:
            raise Refusal("makes a tensor from data; pass it as an argument, or register it as a buffer")
        self._keep(result, Value(converted(const(number), scalar_type(result.dtype)), expanded(result.shape, ())))
        return result

    def detached(self, value: Value) -> Value:
        """`build` refuses this where a gradient would have to stop at it."""
        if not (value.expr.free and value.expr.dtype.floating):
            return value
        node = self.notes.node(value.expr)
        return replace(value, expr=self.notes.add("detached", [node], node.dims, F32).var)

    def pointwise(self, function: Callable[..., Any], result: Tensor, *args: Any, **kwargs: Any) -> Value:
        """`function` of the arguments' elements, as torch broadcasts them to the result's shape."""
        everything = [*args, *kwargs.values()]
        values = {n: self.value(arg) for n, arg in enumerate(everything) if isinstance(arg, Tensor)}
        axes = tuple(self._shared_axis(values, at - result.dim(), size) for at, size in enumerate(result.shape))
        if len(roots(dims := [dim for axis in axes for dim in axis if dim.size > 1])) < len(dims):
            raise Refusal("would give a tensor that has one dimension twice")
        widest = len(_longer_than_one(dim for value in values.values() for dim in self.notes.dims(value.expr)))
        for n, arg in enumerate(everything):
            if n in values:
                narrower = len(_longer_than_one(self.notes.dims(values[n].expr))) < widest
                everything[n] = self.notes.operand(values[n].expr, narrower)
            elif isinstance(arg, int | float):
                everything[n] = const(arg)
        expr = const(function(*everything[: len(args)], **dict(zip(kwargs, everything[len(args) :], strict=True))))
        return Value(converted(expr, scalar_type(result.dtype)), axes)

    def _shared_axis(self, values: dict[int, Value], at: int, size: int) -> Axis:
        """The result's axis, counted from the end. The operands that vary along it come to agree on its dimensions."""
        spanning = [n for n, value in values.items() if len(value.axes) >= -at and size_of(value.axes[at]) == size]
        varying = [n for n in spanning if self.varies(values[n], values[n].axes[at])]
        first = values[(varying or spanning)[0]].axes[at]
        for n in varying[1:] if size > 1 else ():
            values[n] = self.aligned(values[n], at, first)
        return first

    def varies(self, value: Value, axis: Axis) -> bool:
        dims = self.notes.dims(value.expr)
        return any(dim.root in dims or (dim in self.notes.leading and self.notes.token in dims) for dim in axis)

    def aligned(self, value: Value, at: int, axis: Axis) -> Value:
        """The value, with these dimensions along an axis. One that has to stay different, as after a square matrix, is
        copied to the new dimension."""
        own = value.axes[at]
        if len(own) == len(axis) and all(theirs.unify(mine) for theirs, mine in zip(axis, own, strict=True)):
            return value
        if len(own) != 1 or len(axis) != 1 or own[0].fixed or axis[0].fixed:
            raise Refusal("lines up dimensions that do not belong together, such as tokens with rows")
        axes = list(value.axes)
        axes[at] = axis
        return Value(self.sliced(self.notes.node(value.expr), own[0], 0, 1, axis[0]).var, tuple(axes))

    def sliced(self, node: Node, dim: Dimension, start: int, step: int, into: Dimension) -> Node:
        dims = [into if one.root is dim.root else one for one in node.dims]
        return self.notes.add("slice", [node], dims, node.var.dtype, (dim, start, step, into))


def scalar_type(dtype: torch.dtype) -> DType:
    """What the graph computes a tensor of this dtype in."""
    return F32 if dtype.is_floating_point else BOOL if dtype == torch.bool else I32


def _longer_than_one(dims: Iterable[Dimension]) -> list[Dimension]:
    return [dim for dim in roots(dims) if dim.size > 1]
