"""Experts whose weights moec has packed. They run on moec alone, since their own code cannot read the codes."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, Self

from torch import Tensor, nn

from moec.errors import SpecError
from moec.integrations.transformers import internals
from moec.integrations.transformers.classes import extend
from moec.integrations.transformers.experts import PatchedExperts, find_experts
from moec.integrations.transformers.lora_wrapper import adopt_new_adapters
from moec.integrations.transformers.weights import Packing, Weights
from moec.ir.formats import weight_of
from moec.nn.frozen import converted_dtype, keeping_dtypes, packed_tensors
from moec.spec import LayerSpec
from moec.spec.quantizers import OWN_METHOD, OWN_VERSION


class PackedExperts(PatchedExperts):
    """Each weight keeps its name, has the op's layout, and has its scales under `<name>_scale`."""

    moec_packing: Packing

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        if self._moec is None:  # not on the experts interface
            raise SpecError(f"{type(self).__name__} is packed, and runs only in a block that moec.patch has replaced")
        return PatchedExperts.forward(self, *args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.moec_packing = self.moec_packing._replace(dtype=converted_dtype(fn, self.moec_packing.dtype))
        return super()._apply(keeping_dtypes(fn, packed_tensors(self)), recurse)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        adopt_new_adapters()


def stored_spec(experts: nn.Module) -> LayerSpec:
    """The sizes of unpacked experts, which is all that packing or reading them needs."""
    weights = Weights.of(experts, experts)
    count, hidden, intermediate = weights.sizes(experts)
    return LayerSpec(hidden, intermediate, count, 1, activation="g * u" if "gate_up" in weights.paths else "u")


def parameter_name(keyword: str) -> str:
    """transformers' name for a routed weight of the op, or for its scales or zero points."""
    return f"{weight_of(keyword)}_proj{keyword.removeprefix(weight_of(keyword))}"


def hold(experts: Any, packing: Packing, tensors: Mapping[str, Tensor]) -> None:
    """Take these codes and scales, by the op's keywords, in place of the plain weights. `patch` must follow."""
    for keyword, tensor in tensors.items():
        experts.register_parameter(parameter_name(keyword), nn.Parameter(tensor, requires_grad=False))
    experts.moec_packing = packing
    extend(experts, PackedExperts, None)
    adopt_new_adapters()


def layer_index(name: str) -> int | None:
    found = re.findall(r"(?:^|\.)layers\.(\d+)\.", name)
    return int(found[-1]) if found else None


def record(model: Any) -> None:
    """Make `save_pretrained` write the packed tensors as they are, and a config that tells of them."""
    layers = {
        str(layer_index(name)): dict(weights=it.moec_packing.weights, activations=it.moec_packing.activations)
        for name, it in find_experts(model)
        if isinstance(it, PackedExperts)
    }
    for module in model.modules() if layers else ():
        if hasattr(type(module), "get_experts_implementation"):  # the outermost of transformers' models
            module.config.quantization_config = dict(quant_method=OWN_METHOD, version=OWN_VERSION, layers=layers)
            # Without moec, transformers skips an unknown quant_method and takes FP8 codes for values. This stops it.
            module.config.experts_implementation = OWN_METHOD
            internals.save_as_held(module)
            return
