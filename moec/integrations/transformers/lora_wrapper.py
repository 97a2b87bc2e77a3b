"""What PEFT's wrapper of a parameter does differently around experts that run on moec."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from moec.checkpoints.packing import pack
from moec.errors import InputError, SpecError
from moec.integrations.transformers import adapters, lora
from moec.integrations.transformers.classes import Extension, extend, own_class
from moec.integrations.transformers.weights import Weights
from moec.ir.formats import FORMATS
from moec.ir.interpret import dequantize


class FactoredAdapter(Extension):
    """It hands its factors to the experts. Over packed ones, it sizes itself by the weights that they stand for."""

    parameter_name: str
    merged_adapters: list[str]

    def _experts(self) -> Any:
        return own_class(self).get_base_layer(self)

    def _is_packed(self) -> bool:
        return hasattr(self._experts(), "moec_packing") and self.parameter_name in lora.KEYWORDS

    def get_param(self) -> Tensor:
        """Of packed weights, a stand-in that has the model's own shape and dtype, and one element."""
        stored, experts = own_class(self).get_param(self), self._experts()
        if not self._is_packed():
            return stored
        packing, (count, rows, columns) = experts.moec_packing, stored.shape
        like = stored.new_zeros((), dtype=packing.dtype).expand(
            count, rows, columns * FORMATS[packing.weights].per_byte
        )
        return like.mT if _layout(experts).transposed else like

    @contextmanager
    def _activate_lora(self, active_adapters: list[str]) -> Iterator[None]:
        experts = self._experts()
        if not (lora.can_factor(self) and hasattr(experts, "runs_on_moec") and experts.runs_on_moec()):
            if self._is_packed() and lora.active_names(self):
                raise adapters.refusal(experts, experts.moec_packing.weights)
            with own_class(self)._activate_lora(self, active_adapters):
                yield
            return
        earlier = experts.moec_adapters
        experts.moec_adapters = (*earlier, self)
        try:
            yield
        finally:
            experts.moec_adapters = earlier

    @torch.no_grad()
    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        wrapper: Any = self
        if not self._is_packed():
            return own_class(self).merge(self, safe_merge, adapter_names)
        wanted = wrapper.active_adapters if adapter_names is None else adapter_names
        if not (names := [name for name in wanted if name in wrapper.lora_A and name not in self.merged_adapters]):
            return None
        experts, name = self._experts(), self.parameter_name
        form, halves = FORMATS[experts.moec_packing.weights], 2 if name == "gate_up_proj" else 1
        a, b = lora.factors(self, names, _layout(experts))
        if not (a.isfinite().all() and b.isfinite().all()):
            raise InputError(f"the adapter of `{name}` holds a NaN or an infinity, so nothing of it was merged")
        warnings.warn(f"merging LoRA into {form.name} experts rounds them again, and cannot be undone", stacklevel=2)
        stored = [getattr(experts, name + suffix) for suffix in ("", *(part.suffix for part in form.parts))]
        for expert in range(len(a)):  # one at a time, so that no unpacked copy of them all is made
            own = [tensor[expert].unflatten(0, (halves, -1)) for tensor in stored]
            delta = (b[expert].float() @ a[expert].float()).unflatten(0, (halves, -1))
            for old, new in zip(own, pack(dequantize(form.name, *own) + delta, form.name), strict=True):
                old.copy_(new)
        self.merged_adapters += names
        return None

    def unmerge(self) -> None:
        if self._is_packed() and self.merged_adapters:
            raise SpecError("LoRA was merged into packed experts, which rounded it; load the model again to undo that")
        own_class(self).unmerge(self)


def _layout(experts: nn.Module) -> Weights:
    return Weights.of(experts, experts)


def adopt(module: nn.Module) -> None:
    """If it is an adapter around experts that moec has taken over."""
    if adapters.is_adapter(module) and hasattr(own_class(module).get_base_layer(module), "runs_on_moec"):
        extend(module, FactoredAdapter, None)


@cache
def adopt_new_adapters() -> None:
    """PEFT asks nothing of a module before it wraps it, so this is the first chance to step in."""

    def wrapped(parent: nn.Module, name: str, child: Any) -> None:
        if name == "base_layer" and adapters.is_adapter(parent):
            inner = child.get_base_layer() if adapters.is_adapter(child) else child
            if hasattr(inner, "runs_on_moec"):
                extend(parent, FactoredAdapter, None)

    nn.modules.module.register_module_module_registration_hook(wrapped)
