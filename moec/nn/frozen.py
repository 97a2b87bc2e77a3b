"""What a module that holds packed weights has to guard against. A packed weight has its scale under `<name>_scale`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor, nn

from moec.errors import InputError
from moec.ir.formats import SCALE, SUFFIXES, weight_of
from moec.torch_private import own_parameters

_PARTS = dict(zip(SUFFIXES, ("scales", "second scales", "zero points"), strict=True))


def packed_tensors(module: nn.Module) -> list[Tensor]:
    """The module's own packed weights, and their scales and zero points."""
    own = {name: tensor for name, tensor in own_parameters(module).items() if tensor is not None}
    return [own[name] for name in own if weight_of(name) in own and weight_of(name) + SCALE in own]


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
    for name in (name for name in own if name == weight_of(name) or weight_of(name) not in own):
        given = {end: state[prefix + name + end] for end in ("", *SUFFIXES) if prefix + name + end in state}
        held = {end: own[name + end] for end in ("", *SUFFIXES) if name + end in own}
        if given and (theirs := _described(given)) != (mine := _described(held)):
            raise InputError(
                f"`{prefix}{name}` is {theirs} in the state dict, and {mine} in the layer; "
                "moec.MoE(spec, packed=True) and moec.quantize give layers that hold packed weights"
            )
        scales += [(held[end], it.dtype) for end, it in given.items() if end and it.dtype != held[end].dtype]
    for scale, dtype in scales:  # lest the copy round them
        scale.data = scale.data.to(torch.promote_types(scale.dtype, dtype))


def _described(tensors: Mapping[str, Tensor]) -> str:
    """A weight and its parts, by their suffixes. The shapes are one expert's, since a rank may hold only some."""
    if not isinstance(weight := tensors.get(""), Tensor):
        return "absent"
    if len(tensors) == 1:
        return "unquantised" if weight.element_size() > 1 else f"{weight.dtype} with no scales"
    parts = (
        f"{'floating-point' if it.is_floating_point() and it.element_size() > 1 else it.dtype} "
        f"{_PARTS[end]} {list(it.shape[-2:])}"
        for end, it in tensors.items()
        if end
    )
    return f"{weight.dtype} {list(weight.shape[-2:])} with {' and '.join(parts)}"
