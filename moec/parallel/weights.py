"""A layer's weights over a mesh: making them, reading this rank's part, and moving them in and out of state dicts."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor, Replicate, Shard

from moec.errors import InputError
from moec.parallel.group import Device, gather, mesh_of, own_device, talking
from moec.parallel.placement import Placement
from moec.torch_private import local_window


class Sharding:
    """Experts are divided along the mesh's last dimension, and the other weights are replicated. All are DTensors.

    Under a planned `placement` the experts' weights are instead plain tensors of this rank's slots.
    """

    divided: frozenset[str] = frozenset()  # the experts' weights

    def __init__(self, ranks: object, experts: int, placement: Placement | None, device: Device) -> None:
        self.mesh = mesh = mesh_of(ranks, device)
        self.device = own_device(mesh, device)
        self.even, self.planned = Placement.even(experts, mesh.size(-1)), placement is not None
        if not isinstance(placement, Placement | None):
            raise InputError(f"placement must be a moec.Placement, not {type(placement).__name__}")
        if placement and (placement.experts, placement.ranks) != (experts, mesh.size(-1)):
            raise InputError(
                f"the placement has {placement.experts} experts on {placement.ranks} ranks, "
                f"and the layer {experts} on {mesh.size(-1)}"
            )
        self.placement = placement or self.even
        self.held = self.placement.held[mesh.get_local_rank(mesh.ndim - 1)]

    @property
    def group(self) -> dist.ProcessGroup:
        return self.mesh.get_group(self.mesh.ndim - 1)

    def adopt(self, layer: nn.Module, parts: Mapping[str, Tensor]) -> None:
        """Make this rank's `parts` the layer's tensors of those names."""
        for name, tensor in parts.items():
            old = getattr(layer, name)
            if isinstance(old, nn.Parameter):
                tensor = tensor if self.planned and name in self.divided else self.whole(name, tensor)
                tensor = nn.Parameter(tensor, old.requires_grad and not self.planned)
            setattr(layer, name, tensor)

    def whole(self, name: str, local: Tensor) -> DTensor:
        """From each rank's even share of an expert weight, or its copy of another."""
        divided = name in self.divided
        shape = torch.Size((self.even.experts, *local.shape[1:])) if divided else local.shape
        places = [*[Replicate()] * (self.mesh.ndim - 1), Shard(0) if divided else Replicate()]
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(local, self.mesh, places, shape=shape, stride=stride)

    def reset(self, tensors: Mapping[str, Any], fill: Callable[[str, Tensor, torch.Generator], None]) -> None:
        """Each expert has its own seed, from one that the first rank draws, so no value depends on the rank count."""
        if tensors["router"].is_meta:
            return
        seed = next(iter(gather(int(torch.randint(2**62, (), device="cpu")), tensors["router"].device_mesh).values()))
        for number, (name, tensor) in enumerate(tensors.items()):
            local, window = _part(tensor)
            generator, first = torch.Generator(local.device), seed + number * self.even.experts
            if name not in self.divided:
                whole = local.new_empty(tensor.shape)
                fill(name, whole, generator.manual_seed(first))
                local.copy_(whole[window])
                continue
            one = local.new_empty((1, *tensor.shape[1:]))
            for slot, expert in enumerate(self.held if self.planned else range(len(tensor))[window[0]]):
                fill(name, one, generator.manual_seed(first + expert))
                local[slot] = one[0][window[1:]]

    def local(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """This rank's parts. As under DDP, their gradients will be those of the mean of the ranks' losses."""
        found, learning = dict(tensors), {}  # type: ignore[var-annotated]
        for name, tensor in tensors.items():
            learns = isinstance(tensor, Tensor) and tensor.requires_grad and torch.is_grad_enabled()
            if learns and self.planned and name in self.divided:
                raise InputError(f"`{name}` requires a gradient, and a layer with a placement only serves")
            if not isinstance(tensor, DTensor):
                continue
            if tensor.device_mesh.ndim != self.mesh.ndim:
                raise InputError(f"`{name}` is still sharded by FSDP; call the layer itself, or unshard it first")
            found[name] = tensor.to_local()
            if learns:
                learning.setdefault(name in self.divided, []).append(name)
        for divided, names in learning.items():
            groups = [self.mesh.get_group(dim) for dim in range(self.mesh.ndim - divided)]
            averaged = _Average.apply(groups, self.mesh.size(), *(found[name] for name in names))
            found |= zip(names, averaged, strict=True)
        return found

    def moved(self, local: Tensor, old: Placement, new: Placement) -> Tensor:
        """This rank's slots under `new`, from every rank's under `old`."""
        rank, ranks = self.group.rank(), range(old.ranks)

        def between(source: int, target: int) -> list[int]:
            holders = ((expert, old.holders[expert]) for expert in new.held[target])
            return [e for e, own in holders if source == (target if target in own else own[target % len(own)])]

        outgoing, incoming = [between(rank, other) for other in ranks], [between(other, rank) for other in ranks]
        if local.is_meta:
            return local.new_empty((len(new.held[rank]), *local.shape[1:]))
        raw = local.detach().view(torch.uint8)
        sent = raw[[old.held[rank].index(expert) for experts in outgoing for expert in experts]]
        arrived = raw.new_empty((len(new.held[rank]), *raw.shape[1:]))
        with talking("moving experts"):
            dist.all_to_all_single(arrived, sent, list(map(len, incoming)), list(map(len, outgoing)), self.group)
        order = [expert for experts in incoming for expert in experts]
        return arrived[[order.index(expert) for expert in new.held[rank]]].view(local.dtype)

    def after_saving(self, state: dict[str, Any], prefix: str) -> None:
        """A state dict has each expert once and in order, so that it loads under any placement."""
        for name in sorted(self.divided) if self.planned else ():
            state[prefix + name] = self.whole(name, self.moved(state[prefix + name], self.placement, self.even))

    @torch.no_grad()
    def before_loading(self, layer: nn.Module, state: dict[str, Any], prefix: str, scales: Collection[str]) -> None:
        for name, own in (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)):
            if not isinstance(value := state.get(prefix + name), Tensor):
                continue
            shape = (self.even.experts, *own.shape[1:]) if name in self.divided else own.shape
            if value.shape != shape:
                raise InputError(f"`{prefix}{name}` has shape {list(value.shape)}, and the whole is {list(shape)}")
            state[prefix + name] = self.fitted(name, value, own)
            narrower = own.is_floating_point() and value.dtype != own.dtype != torch.float32
            if name in scales and isinstance(own, DTensor) and narrower:
                self.adopt(layer, {name: own.to_local().float()})  # a DTensor cannot be widened in place

    def fitted(self, name: str, value: Tensor, own: Tensor) -> Tensor:
        """A whole weight, plain or a DTensor, in the form of the layer's `own`."""
        if self.planned and name in self.divided:
            if isinstance(value, DTensor):
                even = self.whole(name, own[:0])
                if (value.device_mesh, value.placements) == (even.device_mesh, even.placements):
                    return self.moved(value.to_local(), self.even, self.placement)
            return _gathered(value).view(torch.uint8)[list(self.held)].view(value.dtype)
        if not isinstance(own, DTensor):
            return _gathered(value)
        if isinstance(value, DTensor) and (value.device_mesh, value.placements) == (own.device_mesh, own.placements):
            return value
        part = _gathered(value)[_part(own)[1]].clone(memory_format=torch.contiguous_format)
        return DTensor.from_local(part, own.device_mesh, own.placements, shape=own.shape, stride=own.stride())


def _gathered(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    local = tensor.to_local()
    raw = local.view(torch.uint8) if local.itemsize == 1 else local  # gloo knows no FP8
    whole = DTensor.from_local(raw, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride())
    return whole.full_tensor().view(tensor.dtype)


def _part(tensor: Tensor) -> tuple[Tensor, tuple[slice, ...]]:
    """What this rank stores, and where that lies in the whole."""
    if not isinstance(tensor, DTensor):
        return tensor, (slice(None),) * tensor.dim()
    return tensor.to_local(), local_window(tensor)


class _Average(torch.autograd.Function):
    """The identity, whose gradients are summed over `groups` and divided by `ranks`."""

    @staticmethod
    def forward(ctx: Any, groups: list[dist.ProcessGroup], ranks: int, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.groups, ctx.ranks = [group for group in groups if group.size() > 1], ranks
        return tuple(weight.view_as(weight) for weight in weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.groups:  # in place, since these are the largest tensors of a step
            return None, None, *(gradient.div_(ctx.ranks) if ctx.ranks > 1 else gradient for gradient in gradients)
        flat = torch.cat([gradient.flatten().float() for gradient in gradients])
        with talking("averaging gradients"):
            for group in ctx.groups:
                dist.all_reduce(flat, group=group)
        parts = flat.div_(ctx.ranks).split([gradient.numel() for gradient in gradients])
        return None, None, *(part.view(one.shape).to(one.dtype) for part, one in zip(parts, gradients, strict=True))
