"""A whole MoE block, router and shared expert included, as one call of the op."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import output_capturing

from moec.errors import SpecError
from moec.integrations.transformers import adapters, replica
from moec.integrations.transformers.classes import Extension, own_class, require_own_forward
from moec.integrations.transformers.experts import Call, Compiler, PatchedExperts, naming
from moec.integrations.transformers.weights import Weights, as_model, stored
from moec.nn.load import Tally, training_pass
from moec.runtime.compiled import CompiledLayer
from moec.spec import LayerSpec


@dataclass(frozen=True)
class BlockBinding:
    spec: LayerSpec
    op: CompiledLayer
    weights: Weights
    behaviour: replica.Behaviour
    router: str  # the child's name
    separable: bool  # its experts are patched too, so its own code can still run on moec
    # The block is part 0. The others are the modules on the way to its tensors: (parent part, name, class).
    parts: tuple[tuple[int, str, type], ...]
    tensors: tuple[tuple[str, int, str], ...]  # (keyword, part, name)


def bind_block(block: Any, spec: LayerSpec, compiler: Compiler, separable: bool) -> BlockBinding:
    """Check that the block is the family's `spec`. Raises `SpecError`, with the reason, if it is not."""
    with naming(block):
        if spec.router_input:
            raise SpecError("its router and experts are not in a block of their own")
        require_own_forward(block)
        _, *further = inspect.signature(own_class(block).forward).parameters
        if further[1:] not in ([], ["input_ids"]):
            raise SpecError(f"its `forward` takes {', '.join(further)}")
        weights = Weights.of(block, block.experts)
        if "hash_table" in weights.paths:
            spec = spec.replace(select="hash", selection_bias=False)
        plain, spec = spec, weights.in_format(spec)
        op = compiler(spec)
        # On the meta device the op checks names, shapes and dtypes, and runs nothing.
        tensors = {keyword: tensor.detach().to("meta") for keyword, tensor in weights.read(block).items()}
        x = as_model(tensors["down"].new_empty(1, spec.hidden), block.experts)
        op(x, **tensors, **_token_ids(spec, x))
        behaviour = replica.check(block, plain, "forward", weights)

    places, parts = {"": 0}, []
    for path, module in block.named_modules():
        if any(tensor.startswith(f"{path}.") for tensor in weights.paths.values()):
            parent, _, name = path.rpartition(".")
            parts.append((places[parent], name, own_class(module)))
            places[path] = len(parts)
    owners = {keyword: path.rpartition(".") for keyword, path in weights.paths.items()}
    found = tuple((keyword, places[owner], name) for keyword, (owner, _, name) in owners.items())
    router = weights.paths["router"].split(".")[0]
    return BlockBinding(spec, op, weights, behaviour, router, separable, tuple(parts), found)


def _token_ids(spec: LayerSpec, x: Tensor) -> dict[str, Tensor]:
    return {"token_ids": x.new_zeros(x.shape[:-1], dtype=torch.int64)} if spec.select == "hash" else {}


def _hooked(module: nn.Module) -> bool:
    """By anything but transformers' recorder of outputs, whose hooks stay in place while it is idle."""
    return any(getattr(hook, "__name__", "") != "output_capturing_hook" for hook in module._forward_hooks.values())


def _parts(block: nn.Module, binding: BlockBinding) -> tuple[list[Any] | None, list[nn.Module]]:
    """The parts, and the adapters on their parameters.

    No parts if one has been wrapped otherwise, replaced or hooked: the op would leave out whatever that adds.
    """
    parts: list[Any] = [block]
    found = []
    for parent, name, kind in binding.parts:
        part = parts[parent]._modules[name]
        if type(part) is not kind and own_class(part) is not kind:
            while adapters.is_adapter(part) and adapters.can_skip(part):
                found.append(part)
                part = part.base_layer
            if own_class(part) is not kind:
                return None, []
        if part._forward_pre_hooks or (part._forward_hooks and _hooked(part)):
            return None, []
        parts.append(part)
    return parts, found


def _weights(parts: list[Any], binding: BlockBinding) -> dict[str, Tensor]:
    return binding.weights.arrange({keyword: stored(parts[at], name) for keyword, at, name in binding.tensors})


@torch.compiler.disable
def _adapted_weights(parts: list[Any], binding: BlockBinding, found: list[nn.Module]) -> dict[str, Tensor]:
    with adapters.applied(found):
        return _weights(parts, binding)


def _recording() -> bool:
    collected = output_capturing._active_collector.get()
    return collected is not None and "router_logits" in collected


class PatchedBlock(Extension):
    _moec: BlockBinding
    moec_tally: Tally

    def moec_call(self, x: Tensor) -> Call:
        """The op, entry point and tensors of a call with this `x`."""
        binding, x = self._moec, as_model(x, self.get_submodule("experts"))
        parts, _ = _parts(self, binding)
        if binding.separable and parts is None:
            return next(part for part in self.modules() if isinstance(part, PatchedExperts)).moec_call(x)
        weights = _weights(parts, binding) if parts else binding.weights.read(self)
        return binding.op, "forward", {"x": x, **weights, **_token_ids(binding.spec, x)}

    def forward(self, hidden_states: Tensor, input_ids: Tensor | None = None) -> Any:
        binding = self._moec
        behaviour, (parts, adapted) = binding.behaviour, _parts(self, binding)
        if parts is None or (behaviour.noisy and self.training):
            self._announce("a part of it is wrapped or hooked" if parts is None else "it adds noise in training mode")
            return super().forward(hidden_states, *([] if input_ids is None else [input_ids]))

        x = hidden_states.reshape(-1, hidden_states.shape[-1]) if behaviour.flat else hidden_states
        token_ids = input_ids if binding.spec.select == "hash" else None
        tensors = _adapted_weights(parts, binding, adapted) if adapted else _weights(parts, binding)
        trains = self.training and training_pass()
        run = self._counting if trains else binding.op
        offloaded = False
        for tensor in tensors.values():
            offloaded = offloaded or tensor.is_meta
        if offloaded and not x.is_meta:
            y = _run_offloaded(run, parts, binding, x, token_ids)
        else:
            y = run(x, token_ids=token_ids, **tensors)

        # The recorder listens to the router, so the router runs too when its logits are wanted. The second result of
        # a block is the second of its router, and decoder layers discard it.
        wanted = _recording() or (behaviour.paired and _hooked(self))
        # A checkpoint's second pass must repeat its first, and by then the recorder is idle. Its hooks remain.
        wanted = wanted or (trains and any([bool(part._forward_hooks) for part in parts[1:]]))
        routed = self._run_router(x, token_ids) if wanted else (None, None)
        return (y, routed[1]) if behaviour.paired else y

    def _counting(self, x: Tensor, **tensors: Any) -> Tensor:
        y, ids = self._moec.op.with_routing(x, **tensors)
        self.moec_tally.add_routing(ids)
        return y

    def _run_router(self, x: Tensor, token_ids: Tensor | None) -> Any:
        binding = self._moec
        arguments = [x.reshape(-1, x.shape[-1])]
        if token_ids is not None:
            arguments.append(token_ids)
        # A block that keeps the selection bias itself hands it to its router.
        arguments += [getattr(self, name) for _, part, name in binding.tensors if part == 0]
        return getattr(self, binding.router)(*arguments)

    def _announce(self, reason: str) -> None:
        """Before the block's own code runs, calling patched experts."""
        name = type(self).__name__
        if not self._moec.separable:
            raise SpecError(f"moec cannot run {name} while {reason}; moec.unpatch restores transformers' code")
        if not torch.compiler.is_compiling():
            warnings.warn(f"moec runs only the experts of {name}, since {reason}", stacklevel=2)


@torch.compiler.disable
def _run_offloaded(
    run: Callable[..., Tensor], parts: list[Any], binding: BlockBinding, x: Tensor, token_ids: Tensor | None
) -> Tensor:
    """accelerate loads a module's weights when the module is called, and the op calls none of the parts."""
    from accelerate.utils import align_module_device

    with ExitStack() as stack:
        for part in parts[1:]:
            stack.enter_context(align_module_device(part))
        return run(x, token_ids=token_ids, **_weights(parts, binding))
