"""Running a sharded graph: its parts are compiled as any graph is, and the exchanges join them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from moec.errors import InputError
from moec.ir.graph import Graph, Op
from moec.ir.target import Target
from moec.parallel import transfer
from moec.parallel.exchange import ExactExchange, Exchange, FixedExchange, Wait, parcel
from moec.parallel.placement import Seating
from moec.parallel.weights import Sharding
from moec.passes.graph.autodiff import rebuilt
from moec.passes.graph.shard import Parts, cut, shard
from moec.runtime import layout
from moec.runtime.call import output_types
from moec.runtime.compiled import CompiledLayer
from moec.runtime.definition import Definition, decode
from moec.runtime.devices import resolve_target
from moec.runtime.kinds import Example
from moec.runtime.ops import unwritten
from moec.torch_private import untracked_view

_CHECKS_KEPT = 4096
_PER_TOKEN = frozenset(("x", "router_input", "token_ids", "ids", "gates", "residual"))


class Part:
    """A local graph, which reads its inputs from a call's named values and adds its results to them."""

    def __init__(self, definition: Definition, graph: Graph) -> None:
        assert graph.lead is not None
        self.lead = graph.lead.name  # which a compiled layer knows as `x`
        renamed: dict[Op, Op] = {graph.lead: replace(graph.lead, name="x")}
        self.graph = Graph(rebuilt(dict(graph.results), renamed.get))
        self.op = CompiledLayer(replace(definition, layer=self.graph))

    def inputs(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        read = {name: value for name, value in values.items() if name != "x" and layout.supplied(self.graph, name)}
        return {"x": values[self.lead], **read}

    def run(self, values: dict[str, Tensor]) -> None:
        values |= zip(self.graph.results, self.op._run("forward", self.inputs(values)), strict=True)


@dataclass(frozen=True)
class Program:
    """One rank's compiled parts for an entry point."""

    graph: Graph
    names: Parts
    before: Part | None
    beside: Part | None
    experts: Part
    after: Part | None


@lru_cache(256)
def program(text: str, entry: str, given: frozenset[str], fp8: bool, ranks: int, held: int, fixed: bool) -> Program:
    definition = decode(text)
    graph = shard(definition.graph(entry, given, fp8=fp8), ranks)
    parts = cut(graph, max(held, 1), everyone=fixed)  # a rank with no experts never runs that part
    at_home = (parts.before, parts.beside, parts.after)
    before, beside, after = (Part(definition, one) if one else None for one in at_home)
    experts = Part(replace(definition, strided=True), parts.experts)  # it reads the visitors' rows where they arrive
    return Program(graph, parts, before, beside, experts, after)


class ShardedCall:
    """One call's steps. Every rank takes each of them, with or without tokens."""

    exchange: Exchange

    def __init__(self, layer: ShardedLayer, entry: str, given: Mapping[str, Any]) -> None:
        self.layer, sharding = layer, layer.sharding
        text, signature, tensors = layer.arguments(entry, sharding.local(given))
        self.shapes = layer.checked(signature, tensors)
        entry, *keywords = signature.split()
        named = dict(zip(keywords, tensors, strict=True))
        where = layer.target.fp8, sharding.placement.ranks, len(sharding.held)
        self.program = program(text, entry, frozenset(named), *where, layer.max_tokens is not None)
        self.values, self.learns = named, False
        for name, tensor in named.items():
            if layout.has_tokens(self.program.graph, name):
                row = layout.expected_shape(self.program.graph, name)[1:]
                self.values[name] = tensor.reshape(-1, *(size or 1 for size in row))
            else:
                self.learns |= tensor.requires_grad

    def run(self) -> list[Tensor]:
        self.compute(self.program.before)
        arrival = self.dispatch()
        self.compute(self.program.beside)
        self.receive(arrival)
        self.experts()
        self.give_back()
        self.compute(self.program.after)
        names = self.program.names.results.values()
        # The results are this call's own. As views they would lose FSDP's hooks to an in-place `+=`.
        results = zip(names, self.shapes, strict=True)
        return [untracked_view(self.values[name], shape) for name, shape in results]

    def parts(self) -> list[Part]:
        """Those that this rank runs, in order."""
        steps = self.program
        experts = steps.experts if self.layer.sharding.held else None
        return [part for part in (steps.before, steps.beside, experts, steps.after) if part]

    def compute(self, part: Part | None) -> None:
        if part:
            part.run(self.values)

    def dispatch(self) -> Wait:
        layer, names = self.layer, self.program.names
        ids, sent = self.values[names.ids[0]], [self.values[name] for name in names.sent.values()]
        wanted = [torch.is_grad_enabled() and needs for needs in (*(one.requires_grad for one in sent), self.learns)]
        if layer.max_tokens is None:
            self.exchange = ExactExchange(layer.sharding.group, layer.seating, ids, sent, wanted)
        else:
            self.exchange = FixedExchange(layer.sharding.group, layer.seating, ids, layer.max_tokens, wanted)
        exchange = self.exchange
        return transfer.start(partial(exchange.out, with_ids=True), exchange.back, sent, exchange.wanted[:-1])

    def receive(self, arrival: Wait) -> None:
        self.values |= zip((*self.program.names.sent, self.program.names.ids[1]), arrival(), strict=True)

    def experts(self) -> None:
        part = self.program.experts
        if self.layer.sharding.held:
            part.run(self.values)
            return
        # Zeros that depend on every input, so that this rank's backward pass reaches the dispatch.
        inputs = part.inputs(self.values)
        nothing = sum(one[:0].sum() for one in inputs.values() if one.requires_grad)
        self.values[self.program.names.partial] = inputs["x"].new_zeros(inputs["x"].shape) + nothing

    def give_back(self) -> None:
        exchange, name = self.exchange, self.program.names.partial
        wait = transfer.start(exchange.back, exchange.out, [self.values.pop(name)], [any(exchange.wanted)])
        (self.values[self.program.names.returned],) = wait()

    def examples(self) -> Iterator[Example]:
        """Each part's call, with its tensors laid out as they would be. Nothing is run or sent."""
        steps, names, values = self.program, self.program.names, dict(self.values)
        for part in filter(None, (steps.before, steps.beside, steps.experts, steps.after)):
            made: dict[str, Tensor] = {}
            if part is steps.experts:
                like = [*(values[name] for name in names.sent.values()), values[names.ids[0]].int()]
                made |= zip((*names.sent, names.ids[1]), parcel(like, len(like[0]))[1], strict=True)
                made[names.returned] = values["x"].new_empty(values[names.sent[part.lead]].shape)
            else:
                made |= zip(
                    part.graph.results, unwritten(*part.op.arguments("forward", part.inputs(values))), strict=True
                )
            values |= {name: one.detach().requires_grad_(one.is_floating_point()) for name, one in made.items()}
            if part is not steps.experts:
                yield Example(part.op, "forward", part.inputs(values))
            elif self.layer.sharding.held:
                yield Example(part.op, "forward", part.inputs(values), self.layer.sharding.placement.ranks)


class ShardedLayer(CompiledLayer):
    """The op of an expert-parallel layer. It takes that layer's weights, and this rank's own tokens."""

    def __init__(self, definition: Definition, sharding: Sharding) -> None:
        super().__init__(definition)
        self.sharding, self.seating = sharding, Seating(sharding.placement, sharding.device)
        self.max_tokens: int | None = None  # set by `moec.fixed_exchange`
        self._checked: dict[tuple[Any, ...], list[tuple[int, ...]]] = {}

    @cached_property
    def target(self) -> Target:
        return resolve_target(self.definition.target, self.sharding.device, self.definition.simulate)

    @torch.compiler.disable
    def _run(self, entry: str, given: dict[str, Any]) -> list[Tensor]:
        for name, tensor in given.items():
            if isinstance(tensor, DTensor) and name in _PER_TOKEN:
                raise InputError(f"`{name}` is a DTensor; pass this rank's own tokens, as `to_local()` gives them")
        if entry.startswith("route"):
            return super()._run(entry, self.sharding.local(given))
        if entry == "grouped":
            raise InputError("`grouped` takes rows that are already with their experts; use moec.compile's op for it")
        call = ShardedCall(self, entry, given)
        with torch.autocast(self.sharding.device.type, enabled=False):  # the call has converted its inputs
            return call.run()

    def checked(self, signature: str, tensors: list[Tensor]) -> list[tuple[int, ...]]:
        """The results' shapes. A call is held to the whole layer's rules before anything is sent."""
        key = (signature, *((tensor.shape, tensor.dtype, tensor.device) for tensor in tensors))
        if key not in self._checked:
            sharding = self.sharding
            if tensors[0].device != self.seating.owners.device:
                raise InputError(f"`x` is on {tensors[0].device}, and this rank is on {self.seating.owners.device}")
            wholes = [
                one.new_empty(()).expand(sharding.even.experts, *one.shape[1:]) if name in sharding.divided else one
                for name, one in zip(signature.split()[1:], tensors, strict=True)
            ]
            if len(self._checked) >= _CHECKS_KEPT:
                self._checked.clear()
            self._checked[key] = [shape for shape, _ in output_types(self._text, signature, wholes)]
        return self._checked[key]

    def examples(self, entry: str, tensors: dict[str, Tensor]) -> Iterator[Example]:
        """The local calls that make up this one, for `moec.warmup` and `moec.export`."""
        with torch.enable_grad():
            if entry.startswith("route"):
                return iter([Example(CompiledLayer(self.definition), entry, self.sharding.local(tensors))])
            return ShardedCall(self, entry, tensors).examples()
