"""Giving each layer that runs on moec a tally of its load, where `moec.update_bias` finds it."""

from __future__ import annotations

from typing import Any

from torch import nn

from moec.integrations.transformers import adapters
from moec.integrations.transformers.classes import Extension
from moec.integrations.transformers.experts import find_experts
from moec.integrations.transformers.weights import keyword_of
from moec.nn.load import Tally


def start_counting(model: nn.Module) -> None:
    """A tally is on the block if that is patched or has a selection bias. Its experts add to it when they run alone."""
    for module in model.modules():
        for name in ("moec_tally", "_moec_tally"):
            vars(module).pop(name, None)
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
            layer.moec_tally = vars(experts)["_moec_tally"] = Tally(choices, next(experts.parameters()).device, bias)
