"""Giving each layer that runs on moec a tally of its load, where `moec.update_bias` finds it."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from torch import Tensor, nn

from moec.integrations.transformers import adapters
from moec.integrations.transformers.classes import Extension
from moec.integrations.transformers.experts import find_experts
from moec.integrations.transformers.weights import keyword_of
from moec.nn.load import Tally

_MASK = "attention_mask"


class _UnpaddedTally(Tally):
    """Leaves out padding. transformers tells a block nothing of it, so the model's own call passes its mask on."""

    mask: Tensor | None = None  # [sequences, tokens], of the model's latest call. With a cache it covers the past too

    def add_routing(self, ids: Tensor, mask: Tensor | None = None, dropped: Tensor | None = None) -> None:
        if self.mask is not None:
            length, rest = divmod(ids.numel() // ids.shape[-1], max(len(self.mask), 1))
            if not rest and 0 < length <= self.mask.shape[1]:  # else the layer sees only some of the tokens
                mask = self.mask[:, -length:].to(ids.device).reshape(ids.shape[:-1])
        super().add_routing(ids, mask, dropped)


class _PassMask:
    """A forward pre-hook, for the model that the layers are directly in."""

    def __init__(self, model: nn.Module) -> None:
        names = list(inspect.signature(type(model).forward).parameters)[1:]
        self.position = names.index(_MASK) if _MASK in names else sys.maxsize
        self.tallies: list[_UnpaddedTally] = []
        self.handle = model.register_forward_pre_hook(self, with_kwargs=True)

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        mask = args[self.position] if self.position < len(args) else kwargs.get(_MASK)
        if model.training:
            for tally in self.tallies:
                tally.mask = mask if isinstance(mask, Tensor) and mask.dim() == 2 else None


def _pass_mask(model: nn.Module, name: str, tally: _UnpaddedTally) -> None:
    while name and not hasattr(type(model.get_submodule(name)), "get_experts_implementation"):
        name = name.rpartition(".")[0]
    owner = model.get_submodule(name)
    if hasattr(type(owner), "get_experts_implementation"):
        if "_moec_masks" not in vars(owner):
            vars(owner)["_moec_masks"] = _PassMask(owner)
        vars(owner)["_moec_masks"].tallies.append(tally)


def start_counting(model: nn.Module) -> None:
    """A tally is on the block if that is patched or has a selection bias. Its experts add to it when they run alone."""
    for module in model.modules():
        for name in ("moec_tally", "_moec_tally"):
            vars(module).pop(name, None)
        if hook := vars(module).pop("_moec_masks", None):
            hook.handle.remove()
    with adapters.removed(model):
        for name, experts in find_experts(model):
            parent, _, child = name.rpartition(".")
            block: Any = model.get_submodule(parent) if child == "experts" else experts
            layer: Any = block if isinstance(block, Extension) else experts
            if not isinstance(layer, Extension) or layer._moec is None:
                continue
            binding: Any = layer._moec
            tensors = (*block.named_buffers(), *block.named_parameters())
            biases = [(path, tensor) for path, tensor in tensors if keyword_of(path) == "selection_bias"]
            choices, bias = binding.spec.choices, None
            if len(biases) == 1:
                layer, choices, bias = block, biases[0][1].numel(), biases[0][0].rpartition(".")[2]
            tally = _UnpaddedTally(choices, next(experts.parameters()).device, bias)
            layer.moec_tally = vars(experts)["_moec_tally"] = tally
            _pass_mask(model, name, tally)
