"""The op of a layer that is written in torch."""

from __future__ import annotations

import threading
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from moec import torch_private
from moec.errors import InputError, IRError
from moec.ir.formats import FORMATS, SCALE, weight_of
from moec.passes.graph.pack import packed
from moec.runtime import ops, summary
from moec.runtime.compiled import CompiledLayer, autocast, autocast_dtype
from moec.runtime.definition import Definition
from moec.runtime.source import OWN, Source
from moec.tracing.layer import Argument, Traced, trace

_TRACES_KEPT = 256
_EXAMPLE_TOKENS = 2

# What a trace depends on: the number of leading dimensions or their sizes, an `Argument` for each tensor, and the name
# and value of everything else. `torch.compile` takes only plain tuples as constants.
Key = tuple[Any, tuple[Any, ...], tuple[tuple[str, Any], ...]]


@dataclass(frozen=True)
class Specialised:
    """The layer for one set of sizes, dtypes and Python values."""

    traced: Traced
    op: CompiledLayer
    recipe: tuple[Any, ...]  # what `TracedLayer.run` needs of these, as constants

    @staticmethod
    def of(traced: Traced, op: CompiledLayer) -> Specialised:
        reads = tuple((name, op.is_cast(keyword)) for name, keyword in traced.keywords.items())
        keywords, container = " ".join(traced.keywords.values()), traced.packed_in and traced.packed_in.__name__
        text, phase = op.definition.encode(), ops.training_phase(op.definition)
        return Specialised(
            traced, op, (text, phase, keywords, reads, traced.shapes, container, bool(traced.graph.sort))
        )


class TracedLayer:
    """Takes the arguments that the code takes. It traces the code at the first call of each kind."""

    def __init__(
        self,
        code: Callable[..., Any],
        build: Callable[..., CompiledLayer],
        example: Any = None,
        weights: str | None = None,
    ) -> None:
        """`build` compiles a graph. `example` is the input of a call, or all of its arguments by name.

        With `weights`, a tensor of bytes is codes in that format, and has its scales beside it.
        """
        self.source, self.build, self.weights = Source(code), build, weights
        self._known: dict[Key, Specialised | None] = {}
        self._latest: Key | None = None
        self._tracing = threading.RLock()  # a module holds meta tensors while it is traced
        self._name = uuid.uuid4().hex
        _layers[self._name] = self
        if example is not None:
            self.specialised(example if isinstance(example, Mapping) else {"x": example})

    def __reduce__(self) -> tuple[Any, ...]:
        return TracedLayer, (self.source.code, self.build, None, self.weights)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(args, kwargs, False)[0]

    def with_routing(self, *args: Any, **kwargs: Any) -> tuple[Any, Tensor]:
        """What the code returns, and the ids that it sorted."""
        returned, ids = self.run(args, kwargs, True)
        if ids is None:
            raise InputError(f"{self.source.place}: it never calls moec.ops.sort, so it has no routing")
        return returned, ids

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any], with_ids: bool) -> tuple[Any, Tensor | None]:
        if torch.compiler.is_dynamo_compiling():
            _static(getattr(self, _pinned_watch(self._name)).read())
            given = self.source.named(args, kwargs)
        else:
            with self._tracing:
                self.refresh()
                given = self.source.named(args, kwargs)
        recipe = _recipe(self._name, self._key(given, False)) or _recipe(self._name, self._key(given, True))
        text, phase, keywords, reads, shapes, container, sorts = recipe
        casting, with_ids = torch_private.any_autocast(), with_ids and sorts
        tensors = [autocast(given[name]) if casting and cast else given[name] for name, cast in reads]
        entry = "forward_with_ids " if with_ids else "forward "
        results = ops.apply(text, entry + keywords, tensors, phase, len(shapes) + with_ids)
        leading = tensors[0].shape[:-1]
        shaped = [
            y if y.shape[len(leading) :] == shape else y.view((*leading, *shape))
            for y, shape in zip(results, shapes, strict=False)
        ]
        returned = shaped[0] if container is None else tuple(shaped) if container == "tuple" else shaped
        return returned, results[-1] if with_ids else None

    def _key(self, given: Mapping[str, Any], sized: bool) -> Key:
        """A tensor that begins with the input's leading sizes is taken to have a row for each token. If the code does
        not trace so, the key is made again, `sized`, and the trace finds out which of them are weights."""
        lead = self.source.positional[0]
        if not isinstance(x := given[lead], Tensor) or not x.is_floating_point() or not x.dim():
            found = f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
            raise InputError(f"`{lead}` is the layer's input, and must be floats [..., hidden], not {found}")
        rank, casting, tensors, others = x.dim() - 1, torch_private.any_autocast(), [], []
        for name, value in given.items():
            if not isinstance(value, Tensor):
                others.append(_static((name, value)))
                continue
            if value.dtype == torch.bool:
                raise InputError(f"`{name}` is torch.bool, and kernels take floats and ids; pass it as either")
            shape = value.shape
            fits = rank and rank <= len(shape) <= rank + 1 and not name.startswith(OWN) and value.itemsize > 1
            per_token = name == lead or bool(fits and shape[:rank] == x.shape[:rank])
            dtype = autocast_dtype(value) if casting else value.dtype
            tensors.append((name, dtype, _static(shape[rank:] if per_token else shape), per_token))
        return _static(x.shape[:rank]) if sized else rank, tuple(tensors), tuple(others)

    def _specialised(self, key: Key) -> Specialised | None:
        """None if the key has to be `sized`."""
        try:
            found = self._known.get(key, False)
        except TypeError:
            kinds = ", ".join(f"`{name}` is {type(value).__name__}" for name, value in key[2])
            raise InputError(f"a layer takes tensors, and constants that can be hashed; {kinds}") from None
        if found is False:
            leading, tensors, others = key
            arguments, found = [Argument(*one) for one in tensors], None
            in_doubt = isinstance(leading, int) and any(one.per_token for one in arguments[1:])
            with self._tracing, suppress(Exception) if in_doubt else nullcontext():
                traced = self._trace(arguments, leading, dict(others))
                found = Specialised.of(traced, self.build(traced.graph))
                self.source.remember(value for _, value in others)
            if len(self._known) >= _TRACES_KEPT:
                self._known.clear()
            self._known[key] = found
        assert not isinstance(found, bool)
        self._latest = key if found else self._latest
        return found

    def _trace(self, arguments: Sequence[Argument], leading: Any, others: dict[str, Any]) -> Traced:
        """The code sees packed weights as plain ones, and none of their scales."""
        names, form = {one.name for one in arguments}, FORMATS.get(self.weights or "")
        codes = {
            one.name
            for one in arguments
            if form and one.name + SCALE in names and (one.dtype.itemsize == 1 or len(one.shape) > 2)
        }
        plain = []
        for one in arguments:
            if form and one.name in codes:
                if one.dtype != form.dtype.to_torch():
                    raise InputError(f"`{one.name}` has scales, but is {one.dtype}; {form.name} is {form.dtype.name}")
                plain.append(Argument(one.name, arguments[0].dtype, (*one.shape[:-1], one.shape[-1] * form.per_byte)))
            elif weight_of(one.name) not in codes:
                plain.append(one)
        traced = trace(lambda given: self.source(given | others), plain, leading, self.source.place)
        if not form:
            return traced
        read = {name: keyword for name, keyword in traced.keywords.items() if name in codes}
        parts = {name + part.suffix: read[name] + part.suffix for name in read for part in form.parts}
        if missing := sorted(parts.keys() - names):
            raise InputError(f"{form.name} also needs `{missing[0]}`")
        return replace(traced, graph=packed(traced.graph, read.values(), form.name), keywords=traced.keywords | parts)

    def refresh(self) -> None:
        if self.source.changed():
            self._known.clear()

    def specialised(self, arguments: Mapping[str, Any]) -> tuple[Specialised, dict[str, Tensor]]:
        """For a call with these arguments; and that call's tensors, by the graph's names. `x` is the first argument."""
        self.refresh()
        lead = self.source.positional[0]
        given = self.source.named(
            (), {lead if name == "x" and lead not in arguments else name: value for name, value in arguments.items()}
        )
        found = self._specialised(self._key(given, False)) or self._specialised(self._key(given, True))
        assert found is not None
        return found, {keyword: given[name] for name, keyword in found.traced.keywords.items()}

    def usual(self) -> Specialised:
        """For the sizes of the latest call, or else for what can be known without one."""
        return self.specialised(self.example())[0]

    def example(self, dtype: torch.dtype | None = None) -> dict[str, Any]:
        """Arguments like those of the latest call, on the meta device, and without a module's own tensors.

        `dtype` replaces that of the input, wherever it occurs. By default, a module's input has its weights' dtype.
        """
        if self._latest is None and self.source.positional[0] in self.source.defaults:
            self.specialised({})
        leading, tensors, others = self._latest or self._guess()
        sizes = (_EXAMPLE_TOKENS,) * max(leading, 1) if isinstance(leading, int) else leading
        old, weights = tensors[0][1], self.source.weights()
        new = dtype or (weights[-1].dtype if weights else old)
        made = {
            name: torch.empty((*sizes * per_token, *shape), dtype=new if own == old else own, device="meta")
            for name, own, shape, per_token in tensors
            if not name.startswith(OWN)
        }
        return made | dict(others)

    def _guess(self) -> Key:
        """Of a call that a module traces with. Its input's width is one of its weights' sizes."""
        weights, refusal = self.source.weights(), None
        widths = dict.fromkeys(one.shape[at] for at in (-1, 0) for one in weights if one.dim())
        for shape in [(*leading, width) for leading in ((2,), (1, 2)) for width in widths]:
            try:
                self.specialised({"x": torch.empty(shape, dtype=weights[-1].dtype, device="meta")})
            except IRError as error:
                refusal = refusal or error
            except Exception:  # that is not its width, as the code may say in any way
                continue
            if self._latest:
                return self._latest
        raise refusal or InputError(
            f"{self.source.place}: this layer's sizes come from a call, and it has had none; call it once, or pass "
            "that call's arguments as in moec.compile(layer, example=dict(x=x, router=router, ...))"
        )

    @property
    def definition(self) -> Definition:
        return self.usual().op.definition

    @property
    def summary(self) -> str:
        """Of the latest call's layer. This traces nothing."""
        found = self._known.get(self._latest) if self._latest else None
        parts = [summary.sizes(found.op.definition) if found else "not traced yet"]
        parts += [f"{self.weights} weights"] if self.weights else []
        return ", ".join(parts + (summary.options(found.op.definition) if found else []))

    def __repr__(self) -> str:
        return f"TracedLayer({getattr(self.source.code, '__name__', type(self.source.code).__name__)}: {self.summary})"


def _static(values: Sequence[Any]) -> tuple[Any, ...]:
    """`torch.compile` may have made numbers symbolic. This fixes them, and has it check them at each call."""
    if not torch.compiler.is_compiling():
        return tuple(values)
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return tuple([guard_scalar(one) if isinstance(one, int | float | torch.SymInt) else one for one in values])


_layers: weakref.WeakValueDictionary[str, TracedLayer] = weakref.WeakValueDictionary()


@torch_private.constant_when_compiled
def _pinned_watch(name: str) -> str:
    """Compiled code runs none of the layer's own checks, and reads its watch instead. That watch has to stay as it is
    for as long as the code does, so it gets an attribute of its own, whose name this gives."""
    layer = _layers[name]
    layer.refresh()
    setattr(layer, attribute := f"_watch{id(layer.source.watch)}", layer.source.watch)
    return attribute


@torch_private.constant_when_compiled
def _recipe(layer: str, key: Key) -> Any:
    found = _layers[layer]._specialised(key)
    return found and found.recipe
