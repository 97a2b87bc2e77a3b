"""A graph for what no spec describes, traced from transformers' own code: a block, or experts that end in a norm.

The experts' loop cannot be traced. The ops of their spec stand in for it, so they take the same weights in any graph.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moec import ops
from moec.errors import IRError, MoecError, SpecError
from moec.frontend.from_spec import expert_rows
from moec.integrations.transformers import internals, replica
from moec.integrations.transformers.weights import Weights, as_model, is_normed, require_readable
from moec.integrations.transformers.zero import outline
from moec.ir.graph import Graph
from moec.ir.text import to_text
from moec.spec import LayerSpec
from moec.tracing.layer import Argument, place_of, trace


class Reading(NamedTuple):
    graph: Graph
    weights: Weights
    behaviour: replica.Behaviour


class _Code:
    """`module` is `experts` or the block around them. `spec` is that of the experts alone."""

    def __init__(self, module: nn.Module, experts: nn.Module, spec: LayerSpec, hidden: int) -> None:
        weights = Weights.of(experts, experts)
        self.module, self.spec, self.hidden, self.is_block = module, spec, hidden, module is not experts
        self.dtype = as_model(weights.outlines(experts)["down"], experts).dtype
        self.config_keys: set[str] = set()
        prefix = "experts." if self.is_block else ""
        self.weights = replace(weights, paths={keyword: prefix + path for keyword, path in weights.paths.items()})
        self.tensors: dict[str, Tensor] = {}
        for path, tensor in (*module.named_parameters(), *module.named_buffers()):
            routed = path in self.weights.paths.values() or path.endswith("_proj_activation_scale")
            if not routed and outline(tensor).numel():
                require_readable(path, tensor)
                self.tensors[path] = outline(tensor)

    def narrow(self, size: int) -> int:
        """A size in the replica. Equal sizes stay equal, and the two halves of a tensor stay its halves."""
        if size <= replica.HIDDEN or size == self.spec.experts:
            return size
        halves = size % 2 == 0 and any(size // 2 in tensor.shape for tensor in self.tensors.values())
        return 2 * self.narrow(size // 2) if halves else replica.HIDDEN

    def trace(self, narrow: bool = False, training: bool = False) -> tuple[Graph, Weights]:
        """A narrow graph is the replica's: in fp32, with plain weights."""
        spec, resize = self.spec, self.narrow if narrow else int
        if narrow:
            spec = spec.quantized("model").replace(hidden=resize(spec.hidden), intermediate=replica.WIDTH)
        arguments = [Argument("x", self.dtype, (resize(self.hidden),), True)]
        if not self.is_block:
            arguments.append(Argument("ids", torch.int64, (spec.top_k,), True))
            arguments.append(Argument("gates", torch.float32, (spec.top_k,), True))
        arguments += [
            Argument(_name(path), it.dtype, tuple(map(resize, it.shape))) for path, it in self.tensors.items()
        ]
        if narrow:
            arguments = [it._replace(dtype=torch.float32) if it.dtype.is_floating_point else it for it in arguments]
        with replica.probing():
            twin = replica.replicate(self.module, self.config_keys, resize).train(training)
        try:
            traced = trace(partial(self._call, twin, spec), arguments, 1 + self.is_block, place_of(twin))
        except IRError as error:
            raise SpecError(f"its code does not trace: {error}") from None
        except MoecError:
            raise
        except Exception as error:  # the code is the model's, and may raise anything
            raise SpecError(f"its code fails in a trace, with {error!r}") from error
        if traced.packed_in or traced.shapes != (arguments[0].shape,) or "down" not in traced.graph.inputs:
            raise SpecError("its result is not one tensor that has its input's shape and depends on its experts")
        own = {traced.keywords[_name(path)]: path for path in self.tensors if _name(path) in traced.keywords}
        return traced.graph, replace(self.weights, paths=self.weights.paths | own)

    def _call(self, twin: Any, spec: LayerSpec, given: Mapping[str, Tensor]) -> Any:
        for path in self.tensors:
            replica.place(twin, path, given[_name(path)])
        if not self.is_block:
            return _routed(twin, spec, given["x"], given["ids"], given["gates"])
        twin.experts.forward = partial(_routed, twin.experts, spec)
        return twin(given["x"])


def _name(path: str) -> str:
    """From which the trace makes a keyword. The prefix keeps that apart from the experts' keywords."""
    return f"own.{path.removesuffix('.weight')}"


def _routed(experts: Any, spec: LayerSpec, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    order = ops.sort(top_k_index, spec.experts)
    assert order.traced is not None
    with order.traced.tracer.at("experts"):
        rows = order.traced.inline(partial(expert_rows, spec), hidden_states)
    if is_normed(experts):
        rows = getattr(experts, internals.NORM)(rows, order.traced.experts())
    return ops.combine(rows, order, top_k_weights)


def graph_of(experts: nn.Module, spec: LayerSpec) -> Graph:
    """As `read` would give it now, unchecked."""
    return _Code(experts, experts, spec, spec.hidden).trace()[0]


def read(module: nn.Module, experts: nn.Module, spec: LayerSpec, hidden: int) -> Reading:
    """Trace `experts` or the block around them, and check the trace on a replica."""
    code = _Code(module, experts, spec, hidden)
    graph, weights = code.trace()
    narrow, narrow_weights = code.trace(narrow=True)
    own = {keyword: code.tensors[path] for keyword, path in narrow_weights.paths.items() if path in code.tensors}
    shapes = {keyword: [*map(code.narrow, tensor.shape)] for keyword, tensor in own.items()}
    behaviour = replica.compare(module, narrow, narrow_weights, shapes, code.narrow)
    try:  # training mode may also change what the replica's output does not show, such as a gradient
        noisy = behaviour.noisy or to_text(code.trace(training=True)[0]) != to_text(graph)
    except SpecError:
        noisy = True
    keys = behaviour.config_keys | code.config_keys
    return Reading(graph, weights, replace(behaviour, noisy=noisy, config_keys=keys))
