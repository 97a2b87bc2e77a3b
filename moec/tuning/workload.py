"""Inputs to time a layer on. They rotate, since one decode step's weights would otherwise stay in the cache."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from moec.errors import InputError
from moec.ir.dtype import DType
from moec.ir.graph import TOKEN, Graph, Input, Linear
from moec.ir.problem import Routing
from moec.passes.graph.shard import per_expert
from moec.runtime import layout
from moec.runtime.check import random_inputs
from moec.runtime.compiled import CompiledLayer
from moec.runtime.definition import Definition
from moec.runtime.devices import resolve_target

ROUTINGS = ("uniform", "skewed")
SKEW = 2.9  # the busiest expert's load over the mean, as in Granite 3.1 1B's median layer on real text
_MOST_CALLS = 32


@dataclass
class Weights:
    """Sets of expert weights, which workloads of one layer, dtype and device may share."""

    sets: list[dict[str, Tensor]] = field(default_factory=list)


class Workload:
    """`calls` holds the keyword tensors of successive calls, which touch four times the last-level cache or more.

    `routing` is one of `ROUTINGS`, or recorded ids of shape [n, k], which inputs are then steered towards.
    """

    def __init__(
        self,
        layer: CompiledLayer | Definition,
        tokens: int,
        dtype: torch.dtype,
        device: torch.device | str,
        routing: str | Tensor = "uniform",
        seed: int = 0,
        weights: Weights | None = None,
    ) -> None:
        definition = layer.definition if isinstance(layer, CompiledLayer) else layer
        graph, device, model = definition.graph(), torch.device(device), DType.from_torch(dtype)
        assert model is not None
        sizes = definition.routing
        check_routing(routing, sizes)
        self.weights = weights = weights or Weights()
        cache = 0 if definition.simulate else resolve_target(definition.target, device, False).cache_bytes
        divided = per_expert(graph) if graph.sort else set()
        grouped = [key for key in layout.keywords(graph) if layout.supplied(graph, key)[0].name in divided]
        # One expert's bytes. A graph with no experts has only the tensors that every call makes afresh.
        layouts = layout.usual_layouts(graph, model)
        expert = sum(layouts[key].strides[0] * layouts[key].dtype.size for key in grouped) or 1
        touched = sizes.experts_hit(tokens) * expert
        count = 1 if touched > 4 * cache and tokens > 256 else min(_MOST_CALLS, math.ceil(4 * cache / touched) + 1)
        # Calls in a row share some experts by chance, so small steps also take turns among copies of the weights.
        sets = min(count, max(math.ceil(4 * cache / (sizes.experts * expert)), 3 if touched < 2 * cache else 1))
        while len(weights.sets) < sets:
            weights.sets.append(random_inputs(graph, 1, dtype, device, len(weights.sets), grouped))
        others = [key for key in layout.keywords(graph) if key not in grouped]
        self.calls: list[dict[str, Tensor]] = []
        for number in range(count):
            call = random_inputs(graph, tokens, dtype, device, 1000 * (seed + 1) + number, others)
            if not isinstance(routing, str) or routing != "uniform":
                steer(graph, call, wanted_ids(routing, sizes, tokens, seed + number).to(device))
            self.calls.append({"x": call["x"], **call, **weights.sets[number % sets]})


def check_routing(routing: str | Tensor, sizes: Routing) -> None:
    if isinstance(routing, str):
        if routing not in ROUTINGS:
            raise InputError(f"unknown routing {routing!r}; use {' or '.join(ROUTINGS)}, or recorded ids")
    elif routing.is_floating_point() or routing.dim() < 2 or routing.shape[-1] != sizes.top_k or not routing.numel():
        raise InputError(f"recorded routing must be integer ids of shape [n, {sizes.top_k}], not {list(routing.shape)}")
    elif routing.min() < 0 or routing.max() >= sizes.choices:
        raise InputError(f"recorded routing holds an id outside 0 to {sizes.choices - 1}")


def wanted_ids(routing: str | Tensor, sizes: Routing, tokens: int, seed: int) -> Tensor:
    if isinstance(routing, Tensor):
        rows = routing.reshape(-1, sizes.top_k).long().cpu()
        return rows[(torch.arange(tokens) + seed * tokens) % len(rows)]
    generator = torch.Generator().manual_seed(seed)
    normal = torch.special.ndtri((torch.randperm(sizes.choices, generator=generator) + 0.5) / sizes.choices)
    popularity = torch.exp(normal * 1.15 * math.log(SKEW) / normal.max().clamp(min=1))
    return torch.multinomial(popularity.expand(tokens, -1), sizes.top_k, generator=generator)


def steer(graph: Graph, call: dict[str, Tensor], ids: Tensor) -> None:
    """Make the layer's own router choose these ids, as far as its rules allow."""
    if "hash_table" in call:
        call["hash_table"], call["token_ids"] = ids, torch.arange(len(ids), device=ids.device)
        return
    chosen = Graph({"ids": graph.choice}).ops if graph.choice else ()
    routers = [op for op in chosen if isinstance(op, Linear) and op.dims == chosen[-1].operands[0].dims]
    weight = routers[0].operands[1] if routers else None
    tokens = [op for op in chosen if isinstance(op, Input) and weight and op.dims == (TOKEN, weight.dims[1])]
    if not (isinstance(weight, Input) and tokens and weight.name in call):
        raise InputError("this layer's router is not one product of its input, so only uniform routing can be timed")
    # Random router rows are nearly orthogonal, so adding one to an input raises that logit alone.
    name, router = tokens[0].name, call[weight.name]
    call[name] = 0.5 * call[name] + call[name].new_zeros(len(ids), len(router)).scatter_(1, ids, 4.0) @ router
