"""PEFT's LoRA on a parameter. Its wrapper only changes that parameter during a call, so a block can stay fused."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from moec.errors import SpecError


def is_adapter(module: nn.Module) -> bool:
    """By name, so that PEFT need not be installed."""
    return type(module).__name__ == "ParamWrapper" and type(module).__module__.startswith("peft.")


def refusal(experts: nn.Module, weights: str) -> SpecError:
    return SpecError(
        f"this LoRA cannot adapt the weights of {type(experts).__name__} while they are packed as {weights}: "
        "use moec.from_pretrained or moec.quantize first, and then get_peft_model of a recent PEFT"
    )


def can_skip(adapter: Any) -> bool:
    """Whether its own `forward` would do no more than `applied` does."""
    hooked = adapter._forward_hooks or adapter._forward_pre_hooks
    return not (hooked or adapter.get_param().is_meta or (adapter.merged and adapter.disable_adapters))


@contextmanager
def applied(adapters: Sequence[Any]) -> Iterator[None]:
    """Within this, reading an adapted parameter gives the sum of the weight and its update."""
    with ExitStack() as stack:
        for adapter in adapters:
            if not (adapter.merged or adapter.disable_adapters):
                stack.enter_context(adapter._activate_lora(adapter.active_adapters))
        yield


@contextmanager
def removed(model: nn.Module) -> Iterator[None]:
    """Within this, the model has the modules and names that it had before it was adapted."""
    found: list[tuple[nn.Module, str, Any]] = [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent.named_children()
        if is_adapter(child) and not is_adapter(parent)
    ]
    for parent, name, adapter in found:
        parent._modules[name] = adapter.get_base_layer()
    try:
        yield
    finally:
        for parent, name, adapter in found:
            parent._modules[name] = adapter
