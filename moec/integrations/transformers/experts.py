"""The routed experts alone, for any module on transformers' experts interface."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from moec.errors import InputError, SpecError
from moec.integrations.transformers import adapters, replica
from moec.integrations.transformers.activation import trace
from moec.integrations.transformers.classes import Extension
from moec.integrations.transformers.weights import Weights, as_model, stored
from moec.nn.frozen import prepare_to_load
from moec.nn.load import training_pass
from moec.runtime.compiled import CompiledLayer, compile
from moec.spec import LayerSpec

Compiler = Callable[[LayerSpec], CompiledLayer]
Call = tuple[CompiledLayer, str, dict[str, Tensor]]

_TOP_K_NAMES = ("num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk", "num_experts_per_token", "moe_top_k")


@dataclass(frozen=True)
class ExpertsBinding:
    spec: LayerSpec
    op: CompiledLayer
    compiler: Compiler
    weights: Weights
    shape: tuple[int, ...]  # of `down_proj`
    noisy: bool


def on_interface(module: nn.Module) -> bool:
    return hasattr(module, "_apply_gate") and hasattr(module, "has_gate")


def find_experts(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Every pool of experts, on the interface or not. A wrapper around one, such as an adapter, is not another."""
    for name, module in model.named_modules():
        if on_interface(module) or (
            name.rpartition(".")[2] == "experts" and not any(map(on_interface, module.modules()))
        ):
            yield name, module


@contextmanager
def naming(module: nn.Module) -> Iterator[None]:
    try:
        yield
    except (SpecError, InputError) as error:
        raise SpecError(f"moec cannot run {type(module).__name__}: {error}") from error.__cause__


def bind_experts(module: Any, compiler: Compiler = compile, top_k: int | None = None) -> ExpertsBinding:
    """Read the module's layer, and check the reading. Raises `SpecError`, with the reason, if moec cannot run it."""
    with naming(module):
        if not on_interface(module):
            raise SpecError("it is not on transformers' experts interface")
        if getattr(module, "has_post_expert_norm", False):
            raise SpecError("it normalises each expert's output")
        weights = Weights.of(module, module)
        experts, hidden, intermediate = weights.sizes(module)
        with replica.probing():
            activation = trace(replica.replicate(module), module.has_gate, weights.interleaved)
        top_k = top_k or min(_configured_top_k(module.config), experts)
        spec = LayerSpec(hidden, intermediate, experts, top_k, activation=activation, expert_bias=module.has_bias)
        noisy = replica.check(module, spec, "experts", weights).noisy
        spec = weights.in_format(spec)
        return ExpertsBinding(spec, compiler(spec), compiler, weights, tuple(module.down_proj.shape), noisy)


def _configured_top_k(config: Any) -> int:
    """A forecast, for building kernels ahead of time. The ids of a call have the last word."""
    values = (getattr(config, name, None) for name in _TOP_K_NAMES)
    return next((value for value in values if isinstance(value, int)), 1)


@torch.compiler.disable
def _bind_again(module: Any, top_k: int) -> ExpertsBinding:
    module._moec = bind_experts(module, module._moec.compiler if hasattr(module, "_moec") else compile, top_k)
    return module._moec


def _weights(module: nn.Module, binding: ExpertsBinding) -> dict[str, Tensor]:
    weights = binding.weights
    if weights.packing and "parametrizations" in module._modules:
        raise adapters.refusal(module, weights.packing.weights)
    return weights.arrange({keyword: stored(module, name) for keyword, name in weights.paths.items()})


def run_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    binding, top_k = getattr(module, "_moec", None), top_k_index.shape[-1]
    # Sharding or pruning may have changed the module since it was read.
    down = stored(module, "down_proj")
    if binding is None or binding.spec.top_k != top_k or binding.shape != down.shape or hasattr(down, "placements"):
        binding = _bind_again(module, top_k)
    if binding.noisy and module.training:
        raise SpecError(f"moec cannot run {type(module).__name__} in training mode, where it adds noise or dropout")
    if module.training and training_pass() and hasattr(module, "_moec_tally"):
        module._moec_tally.add_routing(top_k_index)
    return binding.op.experts(hidden_states, top_k_index, top_k_weights, **_weights(module, binding))


class SelectedExperts(Extension):
    """Experts whose config selects moec. transformers' own `forward` dispatches to `run_experts`."""

    _moec: ExpertsBinding

    def moec_call(self, x: Tensor) -> Call:
        """The op, entry point and tensors of a call with this `x`."""
        x = as_model(x, self)
        ids = torch.arange(self._moec.spec.top_k, device=x.device).repeat(*x.shape[:-1], 1)
        gates = torch.ones_like(ids, dtype=torch.float32)
        return self._moec.op, "experts", {"x": x, "ids": ids, "gates": gates, **_weights(self, self._moec)}

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        prepare_to_load(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class PatchedExperts(SelectedExperts):
    """Experts that run on moec whatever their config selects."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return run_experts(self, hidden_states, top_k_index, top_k_weights)
