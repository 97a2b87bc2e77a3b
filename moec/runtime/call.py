"""Running one call. Whatever depends only on shapes, strides and dtypes is worked out once and kept."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate
from operator import itemgetter, mul
from typing import Any

import torch
from torch import Tensor

from moec.backends.base import Built, require_compiler
from moec.bundles.bundle import Variant
from moec.errors import BundleError, InputError, TargetError
from moec.ir.dtype import DType
from moec.ir.graph import ROW, Graph
from moec.ir.layout import Layout
from moec.ir.target import Target
from moec.passes.kernel.lower import storage_type
from moec.runtime import layout, loaded
from moec.runtime.definition import Plan, decode
from moec.runtime.devices import resolve_target
from moec.runtime.entry import Entry

_CALLS_KEPT = 4096
_POISON = 0xFF  # NaN in every floating-point type, and -1 in every integer one

Results = list[tuple[tuple[int, ...], torch.dtype]]  # each one's shape and dtype
Prepared = Callable[[Sequence[Tensor]], list[Tensor]]
_calls: dict[tuple[Any, ...], tuple[Prepared, list[int]]] = {}  # each with its tensors' spans


def run(definition: str, signature: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """`signature` is the entry point and then each tensor's keyword, with spaces between."""
    facts = [(t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15) for t in tensors]
    key = (definition, signature, facts[0][2] is torch.float32 and allows_tf32(), *facts)
    for a, b in _pairs(definition, signature):
        key += (tensors[b].data_ptr() - tensors[a].data_ptr(),)
    known = _calls.get(key)
    if known is None:
        _check_storages(signature, tensors, spans := [_span(tensor) for tensor in tensors])
        if len(_calls) >= _CALLS_KEPT:
            _calls.clear()
        known = _calls[key] = _prepare(definition, signature, tensors), spans
    else:
        _check_storages(signature, tensors, known[1])
    return known[0](tensors)


def _span(tensor: Tensor) -> int:
    """Bytes from the start of its first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def _check_storages(signature: str, tensors: Sequence[Tensor], spans: Sequence[int]) -> None:
    """Sharding and offloading free a storage under its tensors, which keep their shapes."""
    for tensor, span in zip(tensors, spans):  # noqa: B905 (at every call, where `strict` takes time)
        if tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.itemsize < span and span:
            name = next(name for name, one in zip(signature.split()[1:], tensors, strict=True) if one is tensor)
            held = f"its storage holds {tensor.untyped_storage().nbytes()} bytes"
            raise InputError(f"`{name}` has shape {list(tensor.shape)}, but {held}; was it freed, or offloaded?")


def forget() -> None:
    """Choose schedules afresh at the next call, as after tuning."""
    _calls.clear()
    cached_plan.cache_clear()


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


@lru_cache(1024)
def _pairs(definition: str, signature: str) -> list[tuple[int, int]]:
    """The positions of inputs that are passed apart, and may be views of one tensor."""
    entry, *names = signature.split()
    pairs = layout.pairs(decode(definition).graph(entry, names))
    return [(names.index(a), names.index(b)) for a, b in pairs if a in names and b in names]


def output_types(definition: str, signature: str, tensors: Sequence[Tensor]) -> Results:
    """Check the call, and give each result's shape and dtype. Sizes may be symbolic."""
    entry, *names = signature.split()
    graph = decode(definition).graph(entry, names)
    layout.check_keywords(graph, names)
    given = dict(zip(names, tensors, strict=True))
    dtypes = {name: DType.from_torch(tensor.dtype) for name, tensor in given.items()}
    model = layout.check_dtypes(graph, dtypes, {name: str(tensor.dtype) for name, tensor in given.items()})
    leading = tuple(tensors[0].shape[:-1])
    for name, tensor in given.items():
        if tensor.device != tensors[0].device:
            raise InputError(f"`{name}` is on {tensor.device}, but `{names[0]}` is on {tensors[0].device}")
        _check_shape(graph, name, tuple(tensor.shape), leading)
    wanted = Entry.parse(entry).wanted
    if wanted:
        whole = decode(definition).graph(Entry.parse(entry).name, names)
        found = [(layout.expected_shape(whole, keyword), dtype) for keyword, dtype in wanted]
    else:
        found = [
            (layout.tensor_shape(graph, op), storage_type(op.type.element, model, True))
            for op in graph.results.values()
        ]
    return [((*(leading if first is None else (first,)), *rest), dtype.to_torch()) for (first, *rest), dtype in found]  # type: ignore[arg-type]


def _check_shape(graph: Graph, name: str, shape: tuple[int, ...], leading: tuple[int, ...]) -> None:
    first, *rest = layout.expected_shape(graph, name)
    if layout.has_tokens(graph, name):
        split = len(shape) - len(rest)
        wanted = [*leading, *rest]
        fits = split >= 0 and list(shape[split:]) == rest and _same_tokens(shape[:split], leading)
    elif first is None:
        wanted, fits = ["rows", *rest], len(shape) > 0 and shape[0] > 0 and list(shape[1:]) == rest  # type: ignore[list-item]
    else:
        # Checkpoints differ on whether a vector is [n] or [1, n].
        wanted = [first, *rest]
        fits = [size for size in shape if size != 1] == [size for size in wanted if size != 1]
    if not fits:
        raise InputError(f"`{name}` has shape {list(shape)}, and this layer needs [{', '.join(map(str, wanted))}]")


def _same_tokens(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """Whether one shape is the other, partly flattened. [2, 3] and [3, 2] order their tokens differently."""
    if len(a) <= 1 or len(b) <= 1:
        return math.prod(a) == math.prod(b)
    if a == b:
        return True
    # Flattening drops some of the running products of the sizes, and adds none.
    ours, theirs = ([1, *accumulate(shape, mul)] for shape in (a, b))
    return ours[-1] == theirs[-1] and (all(n in theirs for n in ours) or all(n in ours for n in theirs))


def _rows(graph: Graph, name: str, tensor: Tensor, strided: bool) -> Tensor:
    """The tensor with the graph's own dimensions, and copied if no kernels should be built for its strides.

    The stride and the alignment of a slice such as `h[:, -1]` change at every step, so a tensor with a row for each
    token is made dense unless the op is `strided`.
    """
    tensor = tensor.reshape([-1 if size is None else size for size in layout.expected_shape(graph, name)])
    if layout.has_tokens(graph, name) and (not strided or ROW in layout.supplied(graph, name)[0].dims):
        return tensor if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 else _dense_copy(tensor)
    # Stored by column, its strides would put the token count into the kernels.
    by_column = layout.has_tokens(graph, name) and tensor.dim() > 1 and 0 < tensor.stride(0) < tensor.stride(1)
    repeats = any(size > 1 and not stride for size, stride in zip(tensor.shape[-2:], tensor.stride()[-2:], strict=True))
    return _dense_copy(tensor) if by_column or repeats else tensor


def _dense_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _layouts(graph: Graph, given: dict[str, Tensor]) -> dict[str, Layout]:
    """Of tensors that have the graph's own dimensions."""
    layouts = {}
    for name, tensor in given.items():
        dtype = DType.from_torch(tensor.dtype)
        assert dtype is not None
        found = layout.normalized(Layout(dtype, tuple(tensor.shape), tensor.stride(), tensor.data_ptr() % 16 == 0))
        layouts[name] = replace(found, shape=(None, *found.shape[1:])) if layout.has_tokens(graph, name) else found
    for first, second in layout.pairs(graph):
        if first in given and second in given:
            a, b = given[first], given[second]
            shared = a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
            if shared and (a.shape, a.stride(), a.dtype) == (b.shape, b.stride(), b.dtype):
                layouts[first] = replace(layouts[first], twin=max(0, int(b.storage_offset() - a.storage_offset())))
    return dict(sorted(layouts.items()))


@dataclass(frozen=True)
class Kind:
    """Calls that differ only in their token count."""

    definition: str
    entry: str
    layouts: tuple[tuple[str, Layout], ...]
    target: Target
    tf32: bool


def kind_of(definition: str, signature: str, tensors: Sequence[Tensor], target: Target | None = None) -> Kind:
    entry, *names = signature.split()
    asked = decode(definition)
    graph, target = asked.graph(entry, names), target or resolve_target(asked.target, tensors[0].device, asked.simulate)
    given = zip(names, tensors, strict=True)
    layouts = _layouts(graph, {name: _rows(graph, name, tensor, asked.strided) for name, tensor in given})
    return Kind(definition, entry, tuple(layouts.items()), target, tensors[0].dtype == torch.float32 and allows_tf32())


@lru_cache(1024)
def cached_plan(kind: Kind, max_tokens: int) -> Plan:
    return decode(kind.definition).plan(kind.entry, dict(kind.layouts), kind.target, max_tokens, kind.tf32)


def kernels_for(kind: Kind, max_tokens: int) -> Plan | Variant:
    """Those of a loaded bundle, or else a plan that builds its own."""
    found = loaded.find(decode(kind.definition), kind.target, kind.entry, kind.layouts, kind.tf32, max_tokens)
    return found or cached_plan(kind, max_tokens)


@contextmanager
def building(backend: str, target: Target) -> Iterator[None]:
    """If a build fails for want of its compiler, say so. It is not imported beforehand, since the cache may do."""
    try:
        yield
    except (ImportError, OSError, TargetError):
        require_compiler(target.backend if backend == "auto" else backend)
        raise


def _prepare(definition: str, signature: str, tensors: Sequence[Tensor]) -> Prepared:
    entry, *names = signature.split()
    asked, device = decode(definition), tensors[0].device
    results, graph = output_types(definition, signature, tensors), asked.graph(entry, names)
    tokens = math.prod(tensors[0].shape[:-1])
    if tokens == 0:
        return lambda _: [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in results]
    given = zip(names, tensors, strict=True)
    copied = [_rows(graph, name, t, asked.strided).data_ptr() != t.data_ptr() for name, t in given]
    if any(copied):
        return lambda tensors: run(
            definition, signature, [_dense_copy(t) if copy else t for t, copy in zip(tensors, copied, strict=True)]
        )
    most = asked.bucket(tokens, entry)
    if tokens > most:
        return lambda tensors: _in_slices(definition, signature, tensors, results, most)
    kind = kind_of(definition, signature, tensors)

    def bound(kernels: Plan | Variant) -> Prepared:
        order = [names.index(keyword) for keyword in kernels.keywords]
        return bind(kernels.executable, order, results, tokens, device, asked.simulate)

    try:
        with building(asked.backend, kind.target):
            return bound(kernels_for(kind, most))
    except TargetError as cannot_build:
        try:
            larger = loaded.stand_in(asked, kind.target, entry, kind.layouts, kind.tf32, most)
        except BundleError as lacks:
            raise BundleError(f"{lacks}; and {cannot_build}") from cannot_build
        if larger is None:
            raise
        return bound(larger)


def bind(
    executable: Built,
    order: Sequence[Any],
    results: Results,
    tokens: int,
    device: torch.device,
    simulate: bool,
    poison: bool = False,
) -> Callable[[Any], list[Tensor]]:
    """A function that allocates results and runs the kernels. `order` picks the program's inputs from its argument."""
    runner, scratch_bytes = executable.runner(tokens, device, simulate)
    # Of torch's ways to allocate, this one takes the least host time.
    empty, byte = torch.empty_strided, torch.uint8
    wanted = [(shape, torch.empty(shape, device="meta").stride(), dtype) for shape, dtype in results]
    wanted.append(((scratch_bytes,), (1,), byte))
    pick = itemgetter(*order) if len(order) > 1 else lambda tensors: (tensors[order[0]],)

    def call(tensors: Any) -> list[Tensor]:
        # Scratch belongs to the call: torch's allocator keeps it apart between streams, threads and captured graphs.
        made = [empty(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in wanted]
        if simulate or poison:
            for tensor in made:
                tensor.view(-1).view(byte).fill_(_POISON)
        runner((*pick(tensors), *made))
        return made[:-1]

    return call


def _in_slices(definition: str, signature: str, tensors: Sequence[Tensor], results: Results, most: int) -> list[Tensor]:
    entry, *names = signature.split()
    asked = decode(definition)
    graph = asked.graph(entry, names)
    given = {name: _rows(graph, name, tensor, asked.strided) for name, tensor in zip(names, tensors, strict=True)}
    tokens = len(given[names[0]])
    # A result with no row for each token, such as a weight's gradient, is a sum over the slices.
    homes = {
        f"d_{op.name}": keyword
        for keyword, _ in Entry.parse(entry).wanted
        for op in layout.supplied(asked.graph(entry.split(":")[0], names), keyword)
    }
    by_token = list({homes.get(name, name): op.type.per_token for name, op in graph.results.items()}.values())
    outputs = [
        tensors[0].new_empty(shape, dtype=dtype) if rows else tensors[0].new_zeros(shape, dtype=torch.float32)
        for (shape, dtype), rows in zip(results, by_token, strict=True)
    ]
    for start in range(0, tokens, most):
        piece = slice(start, start + most)
        sliced = {name: value[piece] if layout.has_tokens(graph, name) else value for name, value in given.items()}
        if "counts" in given and entry.startswith("grouped"):
            ends = (given["counts"].clamp(min=0).cumsum(0) - start).clamp(0, most)
            sliced["counts"] = ends.diff(prepend=ends.new_zeros(1))
        for output, part, rows in zip(
            outputs, run(definition, signature, list(sliced.values())), by_token, strict=True
        ):
            if rows:
                output.view(-1, *part.shape[1:])[piece] = part
            else:
                output += part
    return [output.to(dtype) for output, (_, dtype) in zip(outputs, results, strict=True)]
