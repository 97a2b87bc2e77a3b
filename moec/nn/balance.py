"""What a training loop does to all of a model's MoE layers at once."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moec.errors import InputError, check_number
from moec.nn.auxiliary import collect
from moec.nn.load import Load, read
from moec.nn.moe import MoE


def expert_load(model: nn.Module, group: dist.ProcessGroup | None = None, *, reset: bool = False) -> dict[str, Load]:
    """Each layer's load in the training passes since the last reset, by the layer's name.

    It is summed over `group`, or over the default process group if there is one, so every rank must call this.
    """
    return _take(_counted(model), group, reset)


@torch.no_grad()
def update_bias(model: nn.Module, rate: float = 1e-3, group: dist.ProcessGroup | None = None) -> dict[str, Load]:
    """Move each expert's selection bias by `rate`: down if its load was above the mean, and up if it was below.

    Call it after each optimiser step. It gives and resets the loads, as `expert_load` does. Layers in eval mode are
    left as they are.
    """
    check_number("rate", rate)
    layers = _counted(model)
    if not any(layer.moec_tally.bias for layer in layers.values()):
        raise InputError(f"no layer of {type(model).__name__} has a selection bias; see LayerSpec's selection_bias")
    loads = _take({name: layer for name, layer in layers.items() if layer.training}, group, reset=True)
    for name, load in loads.items():
        if layers[name].moec_tally.bias:
            bias: Any = _selection_bias(layers[name])
            direction = (load.counts.sum() - load.counts * len(load.counts)).sign().view(bias.shape)
            if hasattr(bias, "placements"):  # FSDP has sharded it
                from torch.distributed.tensor import distribute_tensor

                if bias.dtype != torch.float32:  # FSDP keeps its own reference to the shard, so it cannot be widened
                    raise InputError(f"`{name}` has a sharded selection bias in {bias.dtype}: make it float32 first")
                direction = distribute_tensor(direction, bias.device_mesh, bias.placements, src_data_rank=None)
            elif bias.dtype != torch.float32:  # in 16 bits, so small a step would round away
                bias.data = bias.data.float()
            bias.add_(direction.to(bias.device, bias.dtype), alpha=rate)
    return loads


def aux_loss(model: nn.Module) -> Tensor:
    """The sum of the layers' own `losses`, over the training passes since the last call. Add it to the training loss.

    Its gradient follows whatever then happens to that loss, such as a division for accumulation or a GradScaler.
    """
    layers = _with_losses(model)
    return collect([layer.account for layer in layers], next(layers[-1].parameters()).device)


def scale_losses(model: nn.Module, scale: float | Tensor) -> None:
    """For pipeline stages, which never see the training loss: give the layers' own `losses` this gradient.

    It holds from the next forward pass on, for passes that `aux_loss` does not add. Give it the factor that the
    training loss gets before `backward`: one over the accumulation steps, times a GradScaler's scale.
    """
    if not isinstance(scale, Tensor):
        check_number("scale", scale)
    elif scale.numel() != 1:
        raise InputError(f"scale must be one number, and has shape {list(scale.shape)}")
    for layer in _with_losses(model):
        layer.loss_scale = scale.detach().reshape(()).clone() if isinstance(scale, Tensor) else scale


def _with_losses(model: nn.Module) -> list[MoE]:
    layers = [layer for layer in _counted(model).values() if isinstance(layer, MoE) and layer.losses]
    if not layers:
        raise InputError(f"no layer of {type(model).__name__} is a moec.MoE with `losses`")
    return layers


def _counted(model: nn.Module) -> dict:
    if not isinstance(model, nn.Module):
        raise InputError(f"expected a layer or a model, not {type(model).__name__}")
    # Not `hasattr`, which a wrapper answers for the module inside it.
    layers = {name: module for name, module in model.named_modules() if "moec_tally" in vars(module)}
    if not layers:
        raise InputError(f"{type(model).__name__} holds no moec layer; call moec.patch on it first")
    return layers


def _take(layers: dict, group: dist.ProcessGroup | None, reset: bool) -> dict[str, Load]:
    for layer in layers.values():  # one that has not run since its weights moved
        if not (weight := next(layer.parameters())).is_meta:
            layer.moec_tally.move(weight.device)
    tallies = [layer.moec_tally for layer in layers.values()]
    if group is None and dist.is_available() and dist.is_initialized() and not all(one.replicated for one in tallies):
        _check_replicated(layers)
    loads = dict(zip(layers, read(tallies, group), strict=True)) if layers else {}
    for tally in tallies if reset else ():
        tally.totals.zero_()
    return loads


def _check_replicated(layers: dict) -> None:
    """A pipeline's stages hold different layers, whose counts would add up anyway. This waits, so it runs once."""
    own = [(name, layer.moec_tally.experts, _router_sum(layer)) for name, layer in layers.items()]
    everyone: list[object] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    if others := [rank for rank, theirs in enumerate(everyone) if theirs != everyone[0]]:
        raise InputError(
            f"ranks 0 and {others[0]} hold different MoE layers, as a pipeline's stages do, so their loads cannot be "
            "added; pass `group`, the ranks that hold the same layers"
        )
    for layer in layers.values():
        layer.moec_tally.replicated = True


def _router_sum(layer: Any) -> int | None:
    """Of its bytes, to tell layers of the same name apart. None if this rank has only a shard."""
    for weight in () if getattr(layer, "sharding", None) else layer.parameters():
        whole = type(weight) is nn.Parameter and not weight.is_meta
        if whole and weight.dim() == 2 and len(weight) == layer.moec_tally.experts:
            return int(weight.detach().contiguous().view(torch.uint8).sum())
    return None


def _selection_bias(layer: nn.Module) -> Tensor:
    """By its last name alone, since an adapter may have wrapped the module that holds it."""
    tensors = (*layer.named_buffers(), *layer.named_parameters())
    return next(tensor for path, tensor in tensors if path.rpartition(".")[2] == vars(layer)["moec_tally"].bias)
