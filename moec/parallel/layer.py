"""Making a `moec.MoE` expert-parallel, and what is done to all such layers of a model at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from moec.errors import InputError, check_number
from moec.parallel.group import Device, agree, mesh_of, own_device
from moec.parallel.op import ShardedLayer
from moec.parallel.placement import Placement, check_count
from moec.parallel.weights import Sharding
from moec.passes.graph.shard import per_expert
from moec.runtime import layout
from moec.runtime.definition import Definition
from moec.scheduling.buckets import MAX_TOKENS
from moec.spec import LayerSpec
from moec.torch_private import hide_from_ddp, under_fsdp


def distribute(
    layer: nn.Module, definition: Definition, ranks: object, placement: Placement | None, device: Device
) -> ShardedLayer:
    """Give a layer that is on the meta device its share of the weights, and make the op that runs the exchanges."""
    if ranks is None:
        raise InputError("a placement needs expert_parallel, the ranks that it places experts on")
    mesh, spec = mesh_of(ranks, device), cast(LayerSpec, layer.spec)
    tensors = dict((*layer.named_parameters(), *layer.named_buffers()))
    facts = {
        **(fields := spec.to_dict()),
        "the class": type(layer).__name__,
        "dtype": str(tensors["router"].dtype),
        "placement": getattr(placement, "held", None),
        **{name: f"{tensor.dtype} {list(tensor.shape)}" for name, tensor in tensors.items() if name not in fields},
    }
    agree(facts, mesh)  # first, so that every rank gets the same error
    sharding = Sharding(mesh, spec.experts, placement, device)
    if placement and placement.replicated and definition.batch_invariant:
        raise InputError("a token's replica depends on its position, so batch_invariant needs a placement with none")

    graph = definition.graph()
    inputs = per_expert(graph)
    sharding.divided = frozenset(name for name in tensors if layout.supplied(graph, name)[0].name in inputs)
    home = "meta" if torch.empty(0, device=device).is_meta else sharding.device
    for name, whole in tensors.items():
        shape = (len(sharding.held), *whole.shape[1:]) if name in sharding.divided else whole.shape
        sharding.adopt(layer, {name: whole.new_empty(shape, device=home)})
    layer.register_state_dict_post_hook(_after_saving)
    if not all(sharding.placement.held):
        layer.register_forward_pre_hook(_refuse_fsdp)
    return ShardedLayer(definition, sharding)


def share_of(
    ranks: object, placement: Placement | None, device: Device, **facts: object
) -> tuple[Callable[[int], Sequence[int]], Device]:
    """Before a layer exists: this rank's experts, as a function of their number, and its device."""
    mesh = mesh_of(ranks, device)
    agree(facts, mesh)  # parts of different layers or shards would fit together
    home = "meta" if torch.empty(0, device=device).is_meta else own_device(mesh, device)
    return lambda experts: Sharding(mesh, experts, placement, device).held, home


def _after_saving(layer: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    layer.sharding.after_saving(state, prefix)


def _refuse_fsdp(layer: Any, _: Any) -> None:
    """FSDP's backward pass would fail on a rank's empty gradient, and leave the others waiting."""
    if under_fsdp(layer) and torch.is_grad_enabled():
        even = layer.sharding.even
        raise InputError(f"FSDP needs an expert on every rank, and {even.experts} on {even.ranks} leave the last none")


def _sharded(model: nn.Module) -> dict[str, Any]:
    if not isinstance(model, nn.Module):
        raise InputError(f"expected a layer or a model, not {type(model).__name__}")
    layers = {name: one for name, one in model.named_modules() if isinstance(vars(one).get("sharding"), Sharding)}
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
    ignored: list[str] = []
    for path, layer in _sharded(model).items():
        if (own := sorted(layer.sharding.mesh.mesh.flatten().tolist())) != ranks:
            raise InputError(
                f"`{path}` averages its gradients over {len(own)} ranks, which are not DDP's {len(ranks)}; "
                "give it a mesh of two dimensions, with the experts along the second"
            )
        ignored += [name for name, _ in (*layer.named_parameters(path), *layer.named_buffers(path))]
    hide_from_ddp(model, ignored)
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
