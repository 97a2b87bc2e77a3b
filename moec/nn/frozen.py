"""What a module that holds packed weights has to guard against. A packed weight has its scale under `<name>_scale`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor, nn

from moec.errors import InputError
from moec.torch_private import own_parameters


def packed_tensors(module: nn.Module) -> list[Tensor]:
    """The module's own packed weights and their scales."""
    own = {name: tensor for name, tensor in own_parameters(module).items() if tensor is not None}
    return [own[each] for name in own if f"{name}_scale" in own for each in (name, f"{name}_scale")]


def converted_dtype(convert: Callable[[Tensor], Tensor], dtype: torch.dtype) -> torch.dtype:
    """What a conversion makes of the model's dtype, which packed weights do not show."""
    return convert(torch.empty(0, dtype=dtype, device="cpu")).dtype


def keeping_dtypes(convert: Callable[[Tensor], Tensor], tensors: Iterable[Tensor]) -> Callable[[Tensor], Tensor]:
    """`convert`, for `Module._apply`, except that it only ever moves these tensors."""
    kept = set(tensors)

    def keep(tensor: Tensor) -> Tensor:
        if tensor in kept:
            sample = convert(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
            if sample.dtype != tensor.dtype:
                return tensor.to(sample.device)
        return convert(tensor)

    return keep


def prepare_to_load(module: nn.Module, state: Mapping[str, Tensor], prefix: str) -> None:
    """Refuse weights in another format, whose codes `load_state_dict` would convert as if they were values."""
    own = {name: tensor for name, tensor in own_parameters(module).items() if tensor is not None}
    scales = []
    for name, weight in own.items():
        given, given_scale = state.get(prefix + name), state.get(f"{prefix}{name}_scale")
        if (given is None and given_scale is None) or (name.endswith("_scale") and name[:-6] in own):
            continue
        scale = own.get(f"{name}_scale")
        if (theirs := _described(given, given_scale)) != (mine := _described(weight, scale)):
            raise InputError(
                f"`{prefix}{name}` is {theirs} in the state dict, and {mine} in the layer; "
                "moec.MoE(spec, packed=True) holds weights in the spec's format, and moec.MoE(spec) unquantised ones"
            )
        if scale is not None and given_scale is not None and scale.dtype != given_scale.dtype:
            scales.append((scale, given_scale.dtype))
    for scale, dtype in scales:  # lest the copy round them
        scale.data = scale.data.to(torch.promote_types(scale.dtype, dtype))


def _described(weight: Tensor | None, scale: Tensor | None) -> str:
    """By one expert's shapes, since a rank may hold only some."""
    if not isinstance(weight, Tensor):
        return "absent"
    if scale is None:
        return "unquantised" if weight.element_size() > 1 else f"{weight.dtype} with no scales"
    kind = "floating-point" if scale.is_floating_point() and scale.element_size() > 1 else scale.dtype
    return f"{weight.dtype} {list(weight.shape[-2:])} with {kind} scales {list(scale.shape[-2:])}"
