"""The torch ops. Each takes (definition, signature, tensors), as `moec.runtime.call.run` does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moec.ir import graph as g
from moec.ir.dtype import DType
from moec.runtime import layout
from moec.runtime.call import output_types, run
from moec.runtime.definition import decode
from moec.runtime.entry import Entry, derivative

_library = torch.library.Library("moec", "DEF")


def unwritten(definition: str, signature: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """A call's results as tracing sees them: shapes and dtypes, with no values."""
    return [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in output_types(definition, signature, tensors)]


# A Python autograd kernel costs more host time than a decode step's launches, so a call that needs no gradient
# goes to `infer`, which has none.
for _name in ("infer", "forward", "backward"):
    _library.define(f"{_name}(str definition, str signature, Tensor[] tensors) -> Tensor[]")
    _library.impl(_name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"moec::{_name}", unwritten, lib=_library)

infer, forward, backward = torch.ops.moec.infer.default, torch.ops.moec.forward.default, torch.ops.moec.backward.default


def _save(ctx: Any, inputs: tuple[str, str, list[Tensor]], output: list[Tensor]) -> None:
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


def _differentiate(ctx: Any, seeds: list[Tensor | None]) -> tuple[None, None, list[Tensor | None]]:
    graph, found = ctx.graph, derivative(ctx.graph)
    known: dict[str, Tensor] = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
    for name, seed, (shape, dtype) in zip(graph.results, seeds, ctx.results, strict=False):
        if dtype.is_floating_point:
            known[f"d_{name}"] = known[graph.lead.name].new_zeros(shape, dtype=dtype) if seed is None else seed
    gradients: dict[str, Tensor] = {}
    wanted = []
    for keyword, needed, (_, dtype) in zip(ctx.keywords, ctx.needs_input_grad[2], ctx.inputs, strict=True):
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
    return (
        None,
        None,
        [gradients[k].reshape(s) if k in gradients else None for k, s in zip(ctx.keywords, shapes, strict=True)],
    )


def _graph(ctx: Any, entry: Entry) -> g.Graph:
    return decode(ctx.definition).graph(str(entry), ctx.keywords)


def _call(ctx: Any, entry: Entry, known: Mapping[str, Tensor]) -> list[Tensor]:
    """Run a phase on those of the known tensors that it reads."""
    graph, given = _graph(ctx, entry), {}
    for keyword, tensor in known.items():
        whole, read = layout.supplied(ctx.graph, keyword), layout.supplied(graph, keyword)
        if len(whole) == 2 and len(read) == 1:
            halves = tensor.reshape([size or -1 for size in layout.expected_shape(ctx.graph, keyword)]).chunk(
                2, layout.STACKED[keyword][2]
            )
            given[read[0].name] = halves[[op.name for op in whole].index(read[0].name)]
        elif read:
            given[keyword] = tensor
    assert graph.lead is not None
    given = {graph.lead.name: given[graph.lead.name], **given}
    return backward(ctx.definition, " ".join((str(entry), *given)), list(given.values()))


def _refuse(ctx: Any, seeds: list[Tensor]) -> None:
    raise NotImplementedError("moec's layers have first derivatives only; this asks for a second")


torch.library.register_autograd("moec::forward", _differentiate, setup_context=_save, lib=_library)
torch.library.register_autograd("moec::backward", _refuse, lib=_library)
