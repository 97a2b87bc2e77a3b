"""`moec.patch` and `moec.unpatch`."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch import nn

from moec.errors import InputError, SpecError
from moec.integrations.transformers import adapters, internals, zero
from moec.integrations.transformers.block import BlockBinding, PatchedBlock, bind_block, trace_block
from moec.integrations.transformers.classes import Extension, extend, restore
from moec.integrations.transformers.experts import (
    Compiler,
    PatchedExperts,
    bind_experts,
    find_experts,
    naming,
    on_interface,
    require_own_forward,
)
from moec.integrations.transformers.interface import follow_config
from moec.integrations.transformers.lora_wrapper import adopt
from moec.integrations.transformers.packed import PackedExperts, layer_index
from moec.integrations.transformers.tallies import start_counting
from moec.runtime.compiled import compile
from moec.spec import LayerSpec
from moec.spec.families import FAMILIES

_Change = tuple[nn.Module, type[Extension], Any]


@dataclass(frozen=True)
class LayerReport:
    name: str  # of the block, or else of the experts
    patched: Literal["block", "experts", "nothing"]
    spec: LayerSpec | None  # of an "experts" layer or a traced block, the routing fields mean nothing
    reason: str = ""  # why not the whole block

    def __str__(self) -> str:
        return f"{self.name}: {self.patched}" + (f" ({self.reason})" if self.reason else "")


@zero.suspended()
def patch(model: nn.Module, target: str = "auto", backend: str = "auto", simulate: bool = False) -> list[LayerReport]:
    """Run a transformers model's MoE layers on moec, in place, and report on each. Options are as for `compile`.

    A block is replaced whole if it is its family's spec, or its code traces. Otherwise its experts are. A layer that
    moec would not reproduce is left as it is, with a warning. If that is all of them, this raises, and changes nothing.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"patch takes a torch module, not {type(model).__name__}")
    internals.require()
    compiler = partial(compile, target=target, backend=backend, simulate=simulate)
    with adapters.removed(model):
        plans = [_plan(model, name, experts, compiler) for name, experts in find_experts(model)]
    refused = [report for report, changes in plans if not changes]
    if not plans:
        raise SpecError(f"{type(model).__name__} has no MoE layer that moec can find")
    if len(refused) == len(plans):
        raise SpecError(f"no layer of {type(model).__name__} can be patched: {refused[0].reason}")
    if refused:
        warnings.warn(f"moec left {len(refused)} of {len(plans)} MoE layers unpatched; {refused[0]}", stacklevel=2)
    unpatch(model)
    for _, changes in plans:
        for change in changes:
            extend(*change)
    for module in model.modules():
        adopt(module)
    start_counting(model)
    return [report for report, _ in plans]


def unpatch(model: nn.Module) -> None:
    """Undo `patch`. Layers go back to the experts implementation that their config selects.

    Experts that moec has packed stay on moec.
    """
    for module in model.modules():
        if isinstance(module, PatchedBlock | PatchedExperts) and not isinstance(module, PackedExperts):
            restore(module)
    follow_config(model)


def _plan(model: nn.Module, name: str, experts: nn.Module, compiler: Compiler) -> tuple[LayerReport, list[_Change]]:
    changes: list[_Change] = []
    try:
        with naming(experts):
            require_own_forward(experts)
        alone = bind_experts(experts, compiler)
        changes.append((experts, PackedExperts if isinstance(experts, PackedExperts) else PatchedExperts, alone))
    except SpecError as error:
        refusal = str(error)
    parent, _, child = name.rpartition(".")
    try:
        if child != "experts":
            raise SpecError("the experts are not directly inside a block")
        if on_interface(experts) and not changes:
            raise SpecError(refusal)
        block = model.get_submodule(parent)
        whole = _bind(block, _nearest_config(model, name), layer_index(name), alone.spec if changes else None, compiler)
    except SpecError as error:
        if changes:
            return LayerReport(name, "experts", alone.spec, str(error)), changes
        return LayerReport(name, "nothing", None, refusal if on_interface(experts) else f"{refusal}; {error}"), []
    return LayerReport(parent, "block", whole.spec), [*changes, (block, PatchedBlock, whole)]


def _bind(
    block: nn.Module, config: Any, layer: int | None, experts: LayerSpec | None, compiler: Compiler
) -> BlockBinding:
    """By its family's spec, or else by a trace. `experts` is None if they cannot run alone, as a trace needs."""
    model_type, refusal = getattr(config, "model_type", None), None
    if model_type in FAMILIES:
        try:
            # The tensors tell the format, whatever the config says.
            spec = LayerSpec.from_config(config, layer if FAMILIES[model_type].by_layer else None, "model")
            return bind_block(block, spec, compiler, separable=experts is not None)
        except SpecError as error:
            refusal = error
    if experts is None:
        raise refusal or SpecError(f"moec does not know the router of model type {model_type!r}")
    try:
        return trace_block(block, experts, compiler)
    except SpecError as error:
        raise refusal or error from None


def _nearest_config(model: nn.Module, name: str) -> Any:
    """Looking from the module `name` upwards."""
    while name and not hasattr(model.get_submodule(name), "config"):
        name = name.rpartition(".")[0]
    return getattr(model.get_submodule(name), "config", None)
