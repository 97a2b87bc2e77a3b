"""The torch ops. Each takes (definition, signature, tensors), as `moec.runtime.call.run` does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from moec import torch_private
from moec.errors import InputError
from moec.ir import graph as g
from moec.ir.dtype import DType
from moec.runtime import layout
from moec.runtime.call import output_types, run
from moec.runtime.definition import Definition, decode
from moec.runtime.entry import Entry, derivative

_library = torch.library.Library("moec", "DEF")


def unwritten(definition: str, signature: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """A call's results as tracing sees them: shapes and dtypes, with no values."""
    return [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in output_types(definition, signature, tensors)]


def _over_batch(op: Any, batch: Any, dims: Any, definition: str, signature: str, tensors: list[Tensor]) -> Any:
    """The rule for `vmap`: a call for each member. Their rows are sorted apart, and their weights may differ."""

    def member(n: int) -> list[Tensor]:
        return [one if dim is None else one.select(dim, n) for one, dim in zip(tensors, dims[2], strict=True)]

    if not batch.batch_size:
        raise InputError("moec's layers cannot be mapped over an empty batch")
    calls = [op(definition, signature, member(n)) for n in range(batch.batch_size)]
    return [torch.stack(parts) for parts in zip(*calls, strict=True)], [0] * len(calls[0])


# `forward` also gives what `backward` needs. `infer` gives the results alone, and turns to `forward` if a program that
# recorded it is later run with gradients. `launch` is `infer` with no autograd kernel, which would cost more host time
# than a decode step's launches; only `torch.compile`, which checks at each call that none is needed, uses it.
for _name in ("infer", "launch", "forward", "backward"):
    _library.define(f"{_name}(str definition, str signature, Tensor[] tensors) -> Tensor[]")
    _library.impl(_name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"moec::{_name}", unwritten, lib=_library)
    torch.library.register_vmap(f"moec::{_name}", partial(_over_batch, getattr(torch.ops.moec, _name)), lib=_library)

infer, launch = torch.ops.moec.infer.default, torch.ops.moec.launch.default
forward, backward = torch.ops.moec.forward.default, torch.ops.moec.backward.default


def training_phase(definition: Definition) -> str:
    return ":keep " if definition.recompute else ":save "


def apply(definition: str, signature: str, tensors: list[Tensor], phase: str, results: int) -> list[Tensor]:
    """An entry point's results, differentiable if need be. `phase` is the definition's `training_phase`."""
    # torch would drop a custom op's tangents, and `jvp` would then give zeros.
    if torch_private.in_forward_mode():
        _refuse_tangents(tensors)
    if torch_private.in_transform():
        # A tensor that `vmap` has wrapped does not say whether it requires a gradient.
        if torch.is_grad_enabled():
            return list(_Transformed.apply(definition, signature.replace(" ", phase, 1), *tensors)[:results])
    elif torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors]):
        return forward(definition, signature.replace(" ", phase, 1), tensors)[:results]
    if torch.compiler.is_compiling():
        return (infer if torch_private.in_export() else launch)(definition, signature, tensors)
    with torch_private.below_autograd():
        return infer(definition, signature, tensors)


def _refuse_tangents(tensors: Sequence[Tensor]) -> None:
    if torch_private.in_transform() or any(forward_ad.unpack_dual(one).tangent is not None for one in tensors):
        raise NotImplementedError("moec's layers have reverse-mode derivatives only; this asks for forward mode")


def _infer_with_autograd(definition: str, signature: str, tensors: list[Tensor]) -> list[Tensor]:
    if torch_private.in_forward_mode():
        _refuse_tangents(tensors)
    if not (torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])):
        with torch_private.below_autograd():
            return infer(definition, signature, tensors)
    asked, (entry, *keywords) = decode(definition), signature.split()
    return apply(definition, signature, tensors, training_phase(asked), len(asked.graph(entry, keywords).results))


def _save(ctx: Any, inputs: tuple[str, str, Sequence[Tensor]], output: Sequence[Tensor]) -> None:
    ctx.definition, signature, tensors = inputs
    text, *ctx.keywords = signature.split()
    ctx.entry, asked = Entry.parse(text), decode(ctx.definition)
    ctx.graph = asked.graph(ctx.entry.name, ctx.keywords)
    count = len(ctx.graph.results)
    kept = dict(zip(asked.graph(text, ctx.keywords).results, output, strict=True))
    kept = {name: tensor for name, tensor in kept.items() if name not in ctx.graph.results}
    ctx.mark_non_differentiable(*kept.values())
    ctx.set_materialize_grads(False)
    ctx.results = [(tensor.shape, tensor.dtype) for tensor in output[:count]]
    ctx.inputs = [(tensor.shape, tensor.dtype) for tensor in tensors]
    # An input that only adds to the result, such as the residual, is not needed again.
    found = derivative(ctx.graph)
    read = g.Graph({**found.gradients, **found.saved, **{"": ctx.graph.lead}}).inputs
    for keyword, tensor in zip(ctx.keywords, tensors, strict=True):
        if any(op.name in read for op in layout.supplied(ctx.graph, keyword)):
            kept[keyword] = tensor
    ctx.names = list(kept)
    ctx.save_for_backward(*kept.values())


def _differentiate(ctx: Any, seeds: Sequence[Tensor | None]) -> tuple[None, None, list[Tensor | None]]:
    return None, None, _gradients(ctx, seeds, ctx.needs_input_grad[2])


def _gradients(ctx: Any, seeds: Sequence[Tensor | None], needs: Sequence[bool]) -> list[Tensor | None]:
    graph, found = ctx.graph, derivative(ctx.graph)
    known: dict[str, Tensor] = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
    for name, seed, (shape, dtype) in zip(graph.results, seeds, ctx.results, strict=False):
        if dtype.is_floating_point:
            known[f"d_{name}"] = known[graph.lead.name].new_zeros(shape, dtype=dtype) if seed is None else seed
    gradients: dict[str, Tensor] = {}
    wanted = []
    for keyword, needed, (_, dtype) in zip(ctx.keywords, needs, ctx.inputs, strict=True):
        gradient = found.gradients.get(layout.supplied(graph, keyword)[0].name) if needed else None
        if isinstance(gradient, g.Input):
            gradients[keyword] = known[gradient.name].to(dtype)
        elif gradient is not None:
            wanted.append((keyword, DType[str(dtype).removeprefix("torch.")]))
    if wanted:
        wanted.sort()  # so that the order of a call's keywords does not choose its kernels
        entry = Entry(ctx.entry.name, "backward", tuple(wanted))
        if any(name in found.saved and name not in known for name in _graph(ctx, entry).inputs):
            redo = Entry(entry.name, "redo")
            known |= zip(_graph(ctx, redo).results, _call(ctx, redo, known), strict=True)
        gradients |= zip((keyword for keyword, _ in wanted), _call(ctx, entry, known), strict=True)
    shapes = (shape for shape, _ in ctx.inputs)
    return [gradients[k].reshape(s) if k in gradients else None for k, s in zip(ctx.keywords, shapes, strict=True)]


def _graph(ctx: Any, entry: Entry) -> g.Graph:
    return decode(ctx.definition).graph(str(entry), ctx.keywords)


def _call(ctx: Any, entry: Entry, known: Mapping[str, Tensor]) -> list[Tensor]:
    """Run a phase on those of the known tensors that it reads."""
    graph, given = _graph(ctx, entry), {}
    for keyword, tensor in known.items():
        whole, read = layout.supplied(ctx.graph, keyword), layout.supplied(graph, keyword)
        if len(whole) == 2 and len(read) == 1:
            halves = tensor.reshape([size or -1 for size in layout.expected_shape(ctx.graph, keyword)]).chunk(
                2, whole[0].axis or 0
            )
            given[read[0].name] = halves[[op.name for op in whole].index(read[0].name)]
        elif read:
            given[keyword] = tensor
    assert graph.lead is not None
    given = {graph.lead.name: given[graph.lead.name], **given}
    signature = " ".join((str(entry), *given))
    if torch_private.in_transform():
        return list(_TransformedBackward.apply(ctx.definition, signature, *given.values()))
    return backward(ctx.definition, signature, list(given.values()))


def _refuse(ctx: Any, *seeds: Any) -> None:
    raise NotImplementedError("moec's layers have first derivatives only; this asks for a second")


_library.impl("infer", _infer_with_autograd, "Autograd")
torch.library.register_autograd("moec::forward", _differentiate, setup_context=_save, lib=_library)
torch.library.register_autograd("moec::backward", _refuse, lib=_library)


class _Transformed(torch.autograd.Function):
    """`forward` for `torch.func`, which does not take the autograd formula of a custom op."""

    generate_vmap_rule = True

    @staticmethod
    def forward(definition: str, signature: str, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(forward(definition, signature, list(tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _save(ctx, (inputs[0], inputs[1], inputs[2:]), output)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *_gradients(ctx, seeds, ctx.needs_input_grad[2:])


class _TransformedBackward(torch.autograd.Function):
    generate_vmap_rule = True
    backward = staticmethod(_refuse)

    @staticmethod
    def forward(definition: str, signature: str, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(backward(definition, signature, list(tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        """There is no second derivative to save anything for."""
