"""The routed experts alone, for any module on transformers' experts interface."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from moec.errors import InputError, SpecError
from moec.integrations.transformers import adapters, internals, lora, replica, traced
from moec.integrations.transformers.activation import trace
from moec.integrations.transformers.classes import Extension, own_class
from moec.integrations.transformers.internals import NAME
from moec.integrations.transformers.lora_wrapper import adopt_new_adapters
from moec.integrations.transformers.watch import Finding, Watch, forward_replaced, is_stock
from moec.integrations.transformers.weights import Weights, as_model, is_normed, loaded, stored
from moec.integrations.transformers.zero import outline
from moec.ir.graph import Graph
from moec.ir.text import to_text
from moec.nn.frozen import prepare_to_load
from moec.nn.load import training_pass
from moec.runtime import summary
from moec.runtime.compiled import CompiledLayer, compile
from moec.spec import LayerSpec

Compiler = Callable[[LayerSpec | Graph], CompiledLayer]
OpCall = tuple[CompiledLayer, str, dict[str, Tensor]]

_TOP_K_NAMES = ("num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk", "num_experts_per_token", "moe_top_k")


@dataclass(frozen=True)
class ExpertsBinding:
    spec: LayerSpec
    op: CompiledLayer
    compiler: Compiler
    weights: Weights
    shape: tuple[int, ...]  # of `down_proj`
    noisy: bool
    watch: Watch
    own_forward: bool  # the class's `forward` is transformers', and so does no more than dispatch
    foreign: bool  # its activation is somebody else's code, which may consult anything, and is traced at each call
    normed: bool  # a norm follows each expert, so the op is that of a graph, which takes `ids` and `gates`


def on_interface(module: nn.Module) -> bool:
    return hasattr(module, internals.GATE) and hasattr(module, "has_gate")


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
        adopt_new_adapters()
        weights = Weights.of(module, module)
        experts, hidden, intermediate = weights.sizes(module)
        keys: set[str] = set()
        activation = _activation(module, weights, keys)
        top_k = top_k or min(_configured_top_k(module.config), experts)
        spec = LayerSpec(hidden, intermediate, experts, top_k, activation=activation, expert_bias=module.has_bias)
        plain, spec, shape = spec, weights.in_format(spec), tuple(outline(module.down_proj).shape)
        layer: LayerSpec | Graph = spec
        if is_normed(module):
            layer, weights, behaviour = traced.read(module, module, spec, hidden)
        else:
            behaviour = replica.check(module, plain, "experts", weights)
        watch = Watch(module, keys | behaviour.config_keys)
        own_forward, foreign = is_stock(own_class(module).forward), bool(set(watch.foreign()) - {"forward"})
        return ExpertsBinding(
            spec,
            compiler(layer),
            compiler,
            weights,
            shape,
            behaviour.noisy,
            watch,
            own_forward,
            foreign,
            layer is not spec,
        )


def _activation(module: Any, weights: Weights, config_keys: set[str]) -> str:
    with replica.probing():
        return trace(replica.replicate(module, config_keys), module.has_gate, weights.interleaved)


def _configured_top_k(config: Any) -> int:
    """A forecast, for building kernels ahead of time. The ids of a call have the last word."""
    values = (getattr(config, name, None) for name in _TOP_K_NAMES)
    return next((value for value in values if isinstance(value, int)), 1)


@torch.compiler.disable
def _bind_again(module: Any, top_k: int) -> ExpertsBinding:
    old = getattr(module, "_moec", None)
    new = module._moec = bind_experts(module, old.compiler if old else compile, top_k)
    if old and (tally := getattr(module, "_moec_tally", None)) and (more := new.spec.experts - old.spec.experts):
        # The block holds the same tally, and the old counts were of other experts.
        tally.__init__(tally.experts + more, tally.totals.device, tally.bias)
    return new


@torch.compiler.disable
def _traces_otherwise(module: Any, binding: ExpertsBinding) -> bool:
    with naming(module):
        if _activation(module, binding.weights, set()) != binding.spec.activation:
            return True
        return binding.normed and to_text(traced.graph_of(module, binding.spec)) != to_text(
            binding.op.definition.graph()
        )


def needs_own_code(finding: Finding, trains: bool, served: tuple[str, str] | None = None) -> str:
    """Why the op cannot stand for the module in this call, or "". `served` is a recording that the caller sees to."""
    if finding.changed or finding.hooked:
        return finding.changed or finding.hooked
    for path, output in finding.recorded:
        # A checkpoint's second pass must repeat its first, and by then the recorder is idle. Its hooks remain.
        if (path, output) != served and (trains or output in internals.collected()):
            return f"`{output}` is recorded from `{path}`"
    return ""


def in_training(module: nn.Module) -> bool:
    return any([part.training for part in module.modules()])


def leave_to_torch(module: nn.Module, weights: Weights, reason: str) -> None:
    """Announce that the module's own code is about to compute its experts."""
    name = type(module).__name__
    if weights.packing:
        raise SpecError(f"moec cannot run {name} while {reason}, and its own code cannot read packed weights")
    if not torch.compiler.is_compiling():
        warnings.warn(f"moec leaves {name} to torch, since {reason}", stacklevel=3)


def _weights(module: nn.Module, binding: ExpertsBinding) -> dict[str, Tensor]:
    weights = binding.weights
    if weights.packing and "parametrizations" in module._modules:
        raise adapters.refusal(module, weights.packing.weights)
    return weights.arrange({keyword: stored(module, name) for keyword, name in weights.paths.items()})


@torch.compiler.disable
def _offloaded_weights(module: nn.Module, binding: ExpertsBinding) -> dict[str, Tensor]:
    with loaded(part for part in module.modules() if part is not module):
        return _weights(module, binding)


def run_experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, patched: bool = False
) -> Tensor:
    """`patched` says that the `forward` of the module's own class has been passed over."""
    binding, top_k = getattr(module, "_moec", None), top_k_index.shape[-1]
    finding = binding.watch.look(module) if binding else Finding()
    # Sharding or pruning may have changed the module since it was read.
    down = stored(module, "down_proj")
    if (
        binding is None
        or finding.changed
        or binding.spec.top_k != top_k
        or binding.shape != down.shape
        or hasattr(down, "placements")
        or (binding.foreign and not finding.hooked and _traces_otherwise(module, binding))
    ):
        binding = _bind_again(module, top_k)
        finding = binding.watch.look(module)
    if patched and (finding.dispatches or not binding.own_forward):
        if internals.selected(module.config) != NAME:
            part = "the selected experts implementation" if finding.dispatches else "its class's `forward`"
            leave_to_torch(module, binding.weights, f"{part} is not transformers'")
        with nullcontext() if internals.selected(module.config) == NAME else _unfactored(module):
            return own_class(module).forward(module, hidden_states, top_k_index, top_k_weights)
    trains = module.training and training_pass()
    if trains and hasattr(module, "_moec_tally"):
        module._moec_tally.add_routing(top_k_index)
    reason = needs_own_code(finding, trains) if finding.hooked or finding.recorded else ""
    if reason or finding.adapted:
        leave_to_torch(module, binding.weights, reason or "LoRA adapts one of its parts")
        with _unfactored(module):
            return internals.eager_forward(own_class(module))(module, hidden_states, top_k_index, top_k_weights)
    if binding.noisy and in_training(module):
        raise SpecError(f"moec cannot run {type(module).__name__} in training mode, where it adds noise or dropout")
    op, tensors = binding.op, _weights(module, binding)
    if binding.normed and not hidden_states.is_meta and any([tensor.is_meta for tensor in tensors.values()]):
        tensors = _offloaded_weights(module, binding)
    if isinstance(module, SelectedExperts) and module.moec_adapters:
        op, tensors = lora.adapted(op, tensors, module.moec_adapters, binding.weights)
    if binding.normed:
        return op(hidden_states, ids=top_k_index, gates=top_k_weights, **tensors)
    return op.experts(hidden_states, top_k_index, top_k_weights, **tensors)


@contextmanager
def _unfactored(module: Any) -> Iterator[None]:
    """Within this, adapters that were left to the op are in the weights, as the module's own code needs them."""
    with ExitStack() as stack:
        for adapter in getattr(module, "moec_adapters", ()):
            stack.enter_context(own_class(adapter)._activate_lora(adapter, adapter.active_adapters))
        yield


def require_own_forward(module: nn.Module) -> None:
    if forward_replaced(module) or not is_stock(own_class(module).forward):
        raise SpecError("another library has replaced its `forward`")


class SelectedExperts(Extension):
    """Experts whose config selects moec. transformers' own `forward` dispatches to `run_experts`."""

    _moec: ExpertsBinding
    moec_adapters: tuple[Any, ...] = ()  # during a call: PEFT's wrappers around it, whose factors the op is to take

    def moec_summary(self) -> str:
        # Packed experts that only their block can run have no binding.
        binding = getattr(self, "_moec", None)
        return ", ".join(filter(None, ["experts", binding and summary.formats(binding.spec)]))

    def runs_on_moec(self) -> bool:
        """Whether a call is sure to reach `run_experts`, and nothing else reads the weights on the way."""
        reached = isinstance(self, PatchedExperts) or internals.selected(self.config) == NAME
        hooked = self._forward_pre_hooks or self._forward_hooks or forward_replaced(self)
        # The module's own code cannot read packed weights, so whatever wraps it has nothing to read.
        return hasattr(self, "moec_packing") or (reached and not hooked and is_stock(own_class(self).forward))

    def moec_call(self, x: Tensor) -> OpCall:
        """The op, entry point and tensors of a call with this `x`."""
        x = as_model(x, self)
        ids = torch.arange(self._moec.spec.top_k, device=x.device).repeat(*x.shape[:-1], 1)
        gates = torch.ones_like(ids, dtype=torch.float32)
        entry = "forward" if self._moec.normed else "experts"
        return self._moec.op, entry, {"x": x, "ids": ids, "gates": gates, **_weights(self, self._moec)}

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        prepare_to_load(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class PatchedExperts(SelectedExperts):
    """Experts that run on moec whatever their config selects."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return run_experts(self, hidden_states, top_k_index, top_k_weights, patched=True)
