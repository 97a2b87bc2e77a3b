"""Making a `moec.MoE` expert-parallel, and what is done to all such layers of a model at once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from moec.errors import InputError
from moec.nn.load import check_number
from moec.nn.moe import MoE
from moec.parallel.group import agree, mesh_of
from moec.parallel.op import ShardedLayer
from moec.parallel.placement import Placement, check_count
from moec.parallel.weights import Sharding
from moec.passes.shard import per_expert
from moec.runtime import layout
from moec.scheduling.shape import MAX_TOKENS


def distribute(layer: MoE, ranks: object, placement: Placement | None, device: torch.device | str | int | None) -> None:
    """Give a layer that is on the meta device its share of the weights, and the op that runs the exchanges."""
    if ranks is None:
        raise InputError("a placement needs expert_parallel, the ranks that it places experts on")
    if not isinstance(placement, Placement | None):
        raise InputError(f"placement must be a moec.Placement, not {type(placement).__name__}")
    asked = None if device is None else torch.device(device)
    mesh, spec, definition = mesh_of(ranks, asked), layer.spec, layer.op.definition
    tensors = dict((*layer.named_parameters(), *layer.named_buffers()))
    facts = {
        **spec.to_dict(),
        "the class": type(layer).__name__,
        "dtype": str(tensors["router"].dtype),
        "placement": placement and placement.held,
        "the weights": {name: (str(tensor.dtype), *tensor.shape) for name, tensor in tensors.items()},
    }
    agree(facts, mesh)  # first, so that every rank gets the same error
    if placement and (placement.experts, placement.ranks) != (spec.experts, mesh.size(-1)):
        raise InputError(
            f"the placement has {placement.experts} experts on {placement.ranks} ranks, "
            f"and the layer {spec.experts} on {mesh.size(-1)}"
        )
    if placement and placement.replicated and definition.batch_invariant:
        raise InputError("a token's replica depends on its position, so batch_invariant needs a placement with none")

    graph = definition.graph()
    inputs = per_expert(graph)
    divided = [keyword for keyword in tensors if layout.supplied(graph, keyword)[0].name in inputs]
    home = torch.empty(0, device=asked if asked and asked.type != "meta" else mesh.device_type).device
    layer.sharding = Sharding(mesh, spec.experts, divided, placement)
    layer.op = ShardedLayer(definition, layer.sharding, home)
    deferred = (asked or torch.get_default_device()).type == "meta"
    layer.sharding.adopt(layer, torch.device("meta") if deferred else home)


def _sharded(model: nn.Module) -> dict[str, Any]:
    if not isinstance(model, nn.Module):
        raise InputError(f"expected a layer or a model, not {type(model).__name__}")
    layers = {name: one for name, one in model.named_modules() if isinstance(one, MoE) and one.sharding}
    if not layers:
        raise InputError(f"{type(model).__name__} holds no moec.MoE with expert_parallel")
    return layers


@contextmanager
def fixed_exchange(model: nn.Module, max_tokens: int) -> Iterator[None]:
    """Within this, a call takes at most `max_tokens` on a rank, and has fixed shapes and no wait for the host.

    Every rank must enter it, with the same number, and before any capture of a CUDA graph begins.
    """
    ops = [layer.op for layer in _sharded(model).values()]
    for mesh in dict.fromkeys(op.sharding.mesh for op in ops):
        agree({"max_tokens": max_tokens}, mesh)
        check_count("max_tokens", max_tokens, 1, MAX_TOKENS // mesh.size(-1))
    before = [op.max_tokens for op in ops]
    try:
        for op in ops:
            op.max_tokens = max_tokens
        yield
    finally:
        for op, old in zip(ops, before, strict=True):
            op.max_tokens = old


def data_parallel(model: nn.Module, **options: Any) -> DistributedDataParallel:
    """DDP, with these options, around everything but the expert-parallel layers, which average their own gradients."""
    ranks = sorted(dist.get_process_group_ranks(options.get("process_group") or dist.group.WORLD))
    ignored = list(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    for path, layer in _sharded(model).items():
        if (own := sorted(layer.sharding.mesh.mesh.flatten().tolist())) != ranks:
            raise InputError(
                f"`{path}` averages its gradients over {len(own)} ranks, which are not DDP's {len(ranks)}; "
                "give it a mesh of two dimensions, with the experts along the second"
            )
        ignored += [name for name, _ in (*layer.named_parameters(path), *layer.named_buffers(path))]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    return DistributedDataParallel(model, **options)


@torch.no_grad()
def clip_grad_norm_(parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2.0) -> Tensor:
    """As torch's function of this name, for parameters on any mix of meshes. Every rank must call it."""
    check_number("max_norm", max_norm)
    groups: dict[object, list[Tensor]] = {}
    for one in [parameters] if isinstance(parameters, Tensor) else parameters:
        if one.grad is not None:
            groups.setdefault(isinstance(one, DTensor) and (one.device_mesh, one.placements), []).append(one)
    norms = [nn.utils.get_total_norm([one.grad for one in group], norm_type) for group in groups.values()]  # type: ignore[misc]
    total = nn.utils.get_total_norm([n.full_tensor() if isinstance(n, DTensor) else n for n in norms], norm_type)
    for group in groups.values():
        nn.utils.clip_grads_with_norm_(group, max_norm, total)
    return total
