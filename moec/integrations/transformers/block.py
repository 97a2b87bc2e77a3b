"""A whole MoE block, router and shared expert included, as one call of the op."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from moec.errors import InputError, SpecError
from moec.integrations.transformers import adapters, internals, lora, replica, traced
from moec.integrations.transformers.classes import Extension, own_class
from moec.integrations.transformers.experts import (
    Compiler,
    OpCall,
    PatchedExperts,
    in_training,
    leave_to_torch,
    naming,
    needs_own_code,
    require_own_forward,
)
from moec.integrations.transformers.watch import Watch, forward_replaced
from moec.integrations.transformers.weights import Weights, as_model, loaded, stored
from moec.integrations.transformers.zero import outline
from moec.nn.load import Tally, training_pass
from moec.runtime import summary
from moec.runtime.compiled import CompiledLayer
from moec.spec import LayerSpec

_LOGITS = "router_logits"


@dataclass(frozen=True)
class BlockBinding:
    spec: LayerSpec  # of a traced block, it describes only the experts
    op: CompiledLayer
    weights: Weights
    behaviour: replica.Behaviour
    separable: bool  # its experts are patched too, so its own code can still run on moec
    # The block is part 0. The others are the modules on the way to its tensors: (parent part, name).
    parts: tuple[tuple[int, str], ...]
    tensors: tuple[tuple[str, int, str], ...]  # (keyword, part, name)
    shapes: tuple[torch.Size, ...]  # of those tensors
    watch: Watch


def bind_block(block: Any, spec: LayerSpec, compiler: Compiler, separable: bool) -> BlockBinding:
    """Check that the block is the family's `spec`. Raises `SpecError`, with the reason, if it is not."""
    with naming(block):
        if spec.router_input:
            raise SpecError("its router and experts are not in a block of their own")
        _require_stock(block, ["input_ids"])
        weights = Weights.of(block, block.experts)
        if "hash_table" in weights.paths:
            spec = spec.replace(select="hash", selection_bias=False)
        plain, spec = spec, weights.in_format(spec)
        op = compiler(spec)
        _try_outlines(block, spec, op, weights)
        return _binding(block, spec, op, weights, replica.check(block, plain, "forward", weights), separable)


def trace_block(block: Any, experts: LayerSpec, compiler: Compiler) -> BlockBinding:
    """Trace the block's own code around these experts. Raises `SpecError`, with the reason, if that fails."""
    with naming(block):
        _require_stock(block, [])
        hidden = getattr(block.experts.config, "hidden_size", experts.hidden)
        graph, weights, behaviour = traced.read(block, block.experts, experts, hidden)
        spec = experts if hidden == experts.hidden else experts.replace(hidden=hidden, latent=experts.hidden)
        op = compiler(graph)
        _try_outlines(block, spec, op, weights)
        return _binding(block, spec, op, weights, behaviour, separable=True)


def _require_stock(block: nn.Module, optional: list[str]) -> None:
    """`optional` names the arguments that its `forward` may take after the first."""
    require_own_forward(block)
    _, *further = inspect.signature(own_class(block).forward).parameters
    if further[1:] not in ([], optional):
        raise SpecError(f"its `forward` takes {', '.join(further)}")
    if foreign := Watch(block).foreign():
        raise SpecError(f"its `{foreign[0]}` is not transformers' code, and may change what it does")


def _try_outlines(block: Any, spec: LayerSpec, op: CompiledLayer, weights: Weights) -> None:
    """On the meta device the op checks names, shapes and dtypes, and runs nothing."""
    tensors = weights.outlines(block)
    x = as_model(tensors["down"].new_empty(1, spec.hidden), block.experts)
    op(x, **tensors, **_token_ids(spec, x))


def _binding(
    block: nn.Module,
    spec: LayerSpec,
    op: CompiledLayer,
    weights: Weights,
    behaviour: replica.Behaviour,
    separable: bool,
) -> BlockBinding:
    if behaviour.paired and behaviour.router_arguments is None:
        raise SpecError("it has a second result, and moec cannot call its router for that")
    places, parts = {"": 0}, []
    for path, _ in block.named_modules():
        if any(tensor.startswith(f"{path}.") for tensor in weights.paths.values()):
            parent, _, name = path.rpartition(".")
            parts.append((places[parent], name))
            places[path] = len(parts)
    owners = {keyword: path.rpartition(".") for keyword, path in weights.paths.items()}
    found = tuple((keyword, places[owner], name) for keyword, (owner, _, name) in owners.items())
    shapes = tuple(outline(attrgetter(path)(block)).shape for path in weights.paths.values())
    watch = Watch(block, behaviour.config_keys)
    return BlockBinding(spec, op, weights, behaviour, separable, tuple(parts), found, shapes, watch)


def _token_ids(spec: LayerSpec, x: Tensor) -> dict[str, Tensor]:
    return {"token_ids": x.new_zeros(x.shape[:-1], dtype=torch.int64)} if spec.select == "hash" else {}


def _parts(block: nn.Module, binding: BlockBinding, found: list[nn.Module] | None = None) -> list[Any]:
    """With `found`, a part may be wrapped in adapters, which are added to that list."""
    parts: list[Any] = [block]
    for parent, name in binding.parts:
        part = parts[parent]._modules[name]
        while found is not None and adapters.is_adapter(part):
            found.append(part)
            part = part.base_layer
        parts.append(part)
    return parts


def _weights(parts: list[Any], binding: BlockBinding) -> dict[str, Tensor]:
    return binding.weights.arrange({keyword: stored(parts[at], name) for keyword, at, name in binding.tensors})


@torch.compiler.disable
def _adapted(parts: list[Any], binding: BlockBinding, found: list[Any]) -> tuple[CompiledLayer, dict[str, Tensor]]:
    """The experts' adapters reach the op as factors. Any others, such as the router's, are added to their weights."""
    experts = parts[next(at for keyword, at, _ in binding.tensors if keyword == "down")]
    # PEFT keeps the factors of transformers' own FP8 experts in FP8.
    readable = hasattr(experts, "moec_packing") or not binding.weights.packing
    factored = [one for one in found if readable and one.get_base_layer() is experts and lora.can_factor(one)]
    with adapters.applied([one for one in found if one not in factored]):
        tensors = _weights(parts, binding)
    return lora.adapted(binding.op, tensors, factored, binding.weights)


class PatchedBlock(Extension):
    _moec: BlockBinding
    moec_tally: Tally

    def moec_summary(self) -> str:
        return f"whole block, {summary.one_line(self._moec.op.definition)}"

    def moec_call(self, x: Tensor) -> OpCall:
        """The op, entry point and tensors of a call with this `x`."""
        binding, x = self._moec, as_model(x, self.get_submodule("experts"))
        finding = binding.watch.look(self)
        if binding.separable and (finding.changed or finding.hooked):
            return next(part for part in self.modules() if isinstance(part, PatchedExperts)).moec_call(x)
        weights = _weights(_parts(self, binding, []), binding)
        return binding.op, "forward", {"x": x, **weights, **_token_ids(binding.spec, x)}

    def forward(self, hidden_states: Tensor, input_ids: Tensor | None = None) -> Any:
        binding = self._moec
        behaviour, finding = binding.behaviour, binding.watch.look(self)
        trains = self.training and training_pass()
        logits = None if behaviour.router_arguments is None else (behaviour.router, _LOGITS)
        if reason := needs_own_code(finding, trains, logits):
            return self._own_code(reason, hidden_states, input_ids)
        if finding.dispatches:
            return self._own_code("the selected experts implementation is not transformers'", hidden_states, input_ids)
        if behaviour.noisy and in_training(self):
            return self._own_code("it adds noise in training mode", hidden_states, input_ids)

        x = hidden_states.reshape(-1, hidden_states.shape[-1]) if behaviour.flat else hidden_states
        token_ids = input_ids if binding.spec.select == "hash" else None
        adapted: Any = [] if finding.adapted else None
        parts = _parts(self, binding, adapted)
        op, tensors = _adapted(parts, binding, adapted) if adapted else (binding.op, _weights(parts, binding))
        run = partial(self._counting, op) if trains else op
        offloaded = False
        for tensor in tensors.values():
            offloaded = offloaded or tensor.is_meta
        try:
            if offloaded and not x.is_meta:
                y = _run_offloaded(run, parts, binding, x, token_ids, tensors)
            else:
                y = run(x, token_ids=token_ids, **tensors)
        except InputError:  # the op checks every shape anyway, so the watch need not
            if tuple(stored(parts[at], name).shape for _, at, name in binding.tensors) == binding.shapes:
                raise
            return self._own_code("a weight has changed its shape", hidden_states, input_ids)

        # The recorder listens to the router, so the router runs too when its logits are wanted: in training always,
        # as `needs_own_code` explains. The second result of a block is the second of its router.
        wanted = logits in finding.recorded and (trains or _LOGITS in internals.collected())
        wanted = wanted or (behaviour.paired and self._observed())
        routed = self._run_router(hidden_states, token_ids) if wanted else (None, None)
        return (y, routed[1]) if behaviour.paired else y

    def _observed(self) -> bool:
        """Whether anything may see the block's second result. Decoder layers discard it."""
        return bool(self._forward_hooks) or forward_replaced(self)

    def _counting(self, op: CompiledLayer, x: Tensor, **tensors: Any) -> Tensor:
        y, ids = op.with_routing(x, **tensors)
        self.moec_tally.add_routing(ids)
        return y

    def _run_router(self, x: Tensor, token_ids: Tensor | None) -> Any:
        behaviour = self._moec.behaviour
        given = {replica.ROWS: x.reshape(-1, x.shape[-1]), replica.INPUT: x, replica.TOKEN_IDS: token_ids}
        arguments = [given[name] if name in given else getattr(self, name) for name in behaviour.router_arguments or ()]
        return getattr(self, behaviour.router)(*arguments)

    def _own_code(self, reason: str, hidden_states: Tensor, input_ids: Tensor | None) -> Any:
        """It calls the experts, which run on moec if they are patched too."""
        if not self._moec.separable:
            leave_to_torch(self, self._moec.weights, reason)
        elif not torch.compiler.is_compiling():
            warnings.warn(f"moec runs only the experts of {type(self).__name__}, since {reason}", stacklevel=2)
        return super().forward(hidden_states, *([] if input_ids is None else [input_ids]))


@torch.compiler.disable
def _run_offloaded(
    run: Callable[..., Tensor],
    parts: list[Any],
    binding: BlockBinding,
    x: Tensor,
    token_ids: Tensor | None,
    tensors: dict[str, Tensor],
) -> Tensor:
    with loaded(parts[1:]):
        return run(x, token_ids=token_ids, **tensors | _weights(parts, binding))
