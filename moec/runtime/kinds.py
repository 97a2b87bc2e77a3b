"""The kinds of call that an op or a module will make, found without running a kernel."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moec.errors import InputError
from moec.frontend.from_spec import ENTRIES
from moec.ir.dtype import DType
from moec.ir.graph import Graph
from moec.ir.target import Target
from moec.runtime import call, layout, ops
from moec.runtime.compiled import CompiledLayer
from moec.runtime.definition import decode
from moec.runtime.traced import TracedLayer
from moec.torch_private import DispatchMode

Arguments = tuple[str, str, Sequence[Tensor]]  # of a torch op

_TOKENS = 2  # of an example; a single row would hide its stride


class Example(NamedTuple):
    """One call."""

    op: CompiledLayer
    entry: str
    tensors: dict[str, Tensor]
    reach: int = 1  # the ranks whose tokens it may get


def examples(
    model: CompiledLayer | nn.Module,
    tensors: Mapping[str, Tensor],
    dtype: torch.dtype | None,
    table_rows: int | None = None,
    backward: bool = False,
) -> list[Example]:
    """A module's own calls, the op's call with `tensors`, or else one with contiguous tensors on the meta device.

    With `backward`, a module's calls include those of a training pass.
    """
    if isinstance(traced := vars(model).get("moec_op", model) if isinstance(model, nn.Module) else model, TracedLayer):
        return list(_traced_examples(traced, tensors, dtype, backward and traced is not model))
    if isinstance(model, nn.Module):
        if tensors:
            raise InputError(f"`{next(iter(tensors))}` goes with an op, such as layer.op, and the rest of one call")
        found = list(_module_examples(model, dtype, backward))
        if not found:
            raise InputError(f"{type(model).__name__} holds no moec layer; call moec.patch on it first")
        return found
    if not isinstance(model, CompiledLayer):
        raise InputError(f"expected an op, a layer or a model, not {type(model).__name__}")
    if tensors:
        if "x" not in tensors:
            raise InputError("pass `x` beside the other tensors of a call")
        entry = "experts" if "gates" in tensors else "grouped" if "counts" in tensors else "forward"
        return [Example(model, "forward" if isinstance(model.definition.layer, Graph) else entry, dict(tensors))]
    graph, kind = model.definition.graph(), DType.from_torch(dtype or torch.bfloat16)
    if kind is None or not kind.computes:
        raise InputError(f"moec computes in bfloat16, float16 or float32, not {dtype}")
    if "hash_table" in graph.inputs and not table_rows:
        raise InputError("kernels depend on the size of `hash_table`, so pass the tensors of one call")
    return [Example(model, "forward", _usual_tensors(graph, kind, _TOKENS, "meta", table_rows or 1))]


def of(example: Example, target: Target, entries: Sequence[str] = (), backward: bool = False) -> list[call.Kind]:
    """The example's own kind, and those of the same weights at further entry points and in training."""
    calls = _arguments(example, backward)
    for entry in [entries] if isinstance(entries, str) else entries:
        calls += _arguments(_at_entry(example, entry), backward)
    return [call.kind_of(*arguments, target) for arguments in calls]


def buckets(kind: call.Kind, min_tokens: int, max_tokens: int, reach: int = 1) -> list[int]:
    """Those that calls of this kind fall into, when each of `reach` ranks may send it `max_tokens`."""
    for name, count in (("min_tokens", min_tokens), ("max_tokens", max_tokens)):
        if type(count) is not int or count < 1:
            raise InputError(f"{name} must be a whole number of at least 1, not {count!r}")
    if min_tokens > max_tokens:
        raise InputError(f"the least token count, {min_tokens}, is above the greatest, {max_tokens}")
    max_tokens *= reach
    counts = [min_tokens, *(1 << n for n in range(min_tokens.bit_length(), max_tokens.bit_length())), max_tokens]
    return sorted({decode(kind.definition).bucket(count, kind.entry) for count in counts})


def _at_entry(example: Example, entry: str) -> Example:
    """The same weights at another entry point. Routing that it takes and the example lacks is of the usual kind."""
    op, given = example.op, example.tensors
    if entry not in ENTRIES:
        raise InputError(f"unknown entry point {entry!r}; they are {', '.join(ENTRIES)}")
    graph, x = op.definition.graph(entry, given), given["x"]
    model = DType.from_torch(x.dtype)
    assert model is not None
    routing = [name for name in ("ids", "gates", "counts") if name in graph.inputs and name not in given]
    usual = _usual_tensors(graph, model, x.shape[:-1].numel(), x.device, 1, routing)
    if "gates" in usual:  # a router that trains gives them
        usual["gates"].requires_grad_(any(tensor.requires_grad for tensor in given.values()))
    return Example(op, entry, {name: one for name, one in (given | usual).items() if layout.supplied(graph, name)})


def _arguments(example: Example, backward: bool) -> list[Arguments]:
    """Of the inference call, and with `backward` of those in a training step.

    That step differentiates the tensors that require gradients, or all of them if none does.
    """
    op, entry, given, _ = example
    lead = "x" if "x" in given else "router_input"
    found: list[Arguments] = [op.arguments(entry, {lead: given[lead], **given})]
    call.output_types(*found[0])
    if backward:
        every = not any(tensor.requires_grad for tensor in given.values())
        with torch.enable_grad(), _Recorder(found):
            leaves = {
                name: tensor.detach().requires_grad_(tensor.requires_grad or (every and _trainable(tensor)))
                for name, tensor in given.items()
            }
            results = [out for out in op._run(entry, {lead: leaves[lead], **leaves}) if out.requires_grad]
            inputs = [leaf for leaf in leaves.values() if leaf.requires_grad]
            if results:
                torch.autograd.grad(results, inputs, [torch.empty_like(out) for out in results], allow_unused=True)
    return found


class _Recorder(DispatchMode):
    """Notes each call of moec's ops, and gives results of the right shapes in place of running it."""

    def __init__(self, calls: list[Arguments]) -> None:
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (ops.forward, ops.backward):
            return func(*args, **kwargs or {})
        self.calls.append(args)
        return ops.unwritten(*args)


def _trainable(tensor: Tensor) -> bool:
    dtype = DType.from_torch(tensor.dtype)
    return dtype is not None and dtype.computes


def _usual_tensors(
    graph: Graph, model: DType, tokens: int, device: Any, table_rows: int, names: Sequence[str] | None = None
) -> dict[str, Tensor]:
    return {
        name: torch.empty([size or tokens for size in usual.shape], dtype=usual.dtype.to_torch(), device=device)
        for name, usual in layout.usual_layouts(graph, model, table_rows).items()
        if names is None or name in names
    }


def _traced_examples(
    layer: TracedLayer, arguments: Mapping[str, Any], dtype: torch.dtype | None, counts: bool
) -> Iterator[Example]:
    """With `counts`, also the call of a module's training pass, which gives its ids."""
    found, tensors = layer.specialised(arguments or layer.example(None if layer.source.owned else dtype))
    if dtype not in (None, own := tensors["x"].dtype):
        raise InputError(f"dtype is {dtype}, and the layer computes in {own}; convert it with .to({dtype})")
    if places := [tensor.device for tensor in tensors.values() if not tensor.is_meta]:
        tensors = {
            name: torch.zeros_like(one, device=places[0]) if one.is_meta else one for name, one in tensors.items()
        }
    if layer.source.owned:
        tensors["x"] = tensors["x"].detach().requires_grad_()
    yield Example(found.op, "forward", tensors)
    if counts and found.traced.graph.sort:
        yield Example(found.op, "forward_with_ids", tensors)


def _module_examples(module: Any, dtype: torch.dtype | None, backward: bool) -> Iterator[Example]:
    if "moec_op" in vars(module):
        yield from _traced_examples(module.moec_op, {}, dtype, backward)
        return
    if not hasattr(module, "moec_call"):
        for child in module.children():
            yield from _module_examples(child, dtype, backward)
        return
    weight = max(module.parameters(), key=Tensor.numel)
    if weight.is_meta:
        raise InputError(f"{type(module).__name__} has its weights on the meta device, so their layout is not known")
    spec = getattr(module, "_moec", module).spec
    usual = weight.dtype if weight.itemsize > 1 else torch.bfloat16  # with packed weights, the module converts it
    x = torch.zeros(_TOKENS, spec.hidden, dtype=usual, device=weight.device, requires_grad=True)
    first = Example(*module.moec_call(x))
    if dtype not in (None, own := first.tensors["x"].dtype):
        raise InputError(f"dtype is {dtype}, and the module computes in {own}; convert it with .to({dtype})")
    if not hasattr(module, "moec_entries"):
        yield first
        if "gates" in first.tensors:  # a model's own router may give them in either dtype
            yield first._replace(tensors=first.tensors | {"gates": first.tensors["gates"].to(own)})
        return
    for entry in dict.fromkeys((*module.moec_entries(False), *module.moec_entries(backward))):
        example = _at_entry(first, entry)
        yield from module.op.examples(entry, example.tensors) if module.sharding else [example]
