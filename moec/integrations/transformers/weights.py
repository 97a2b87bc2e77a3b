"""Which of a module's tensors is which keyword of the op, and the views that give them the op's layout."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moec.errors import SpecError
from moec.integrations.transformers.zero import outline
from moec.ir.formats import FORMATS, SUFFIXES
from moec.spec import LayerSpec
from moec.spec.quantizers import fp8_blocks

_ROUTED = ("gate_up", "up", "down")
_SCALES = tuple(keyword + suffix for keyword in _ROUTED for suffix in SUFFIXES)
# By the end of a tensor's path. The first match counts.
_KEYWORDS = {
    "shared_expert_gate.weight": "shared_gate",
    "fc1_latent_proj.weight": "latent_in",
    "fc2_latent_proj.weight": "latent_out",
    "gate_up_proj.weight": "shared_gate_up",
    "gate_proj.weight": "shared_gate_proj",
    "up_proj.weight": "shared_up",
    "down_proj.weight": "shared_down",
    "gate.weight": "router",
    "router.weight": "router",
    "router.proj.weight": "router",
    "router.classifier.weight": "router",
    "router.bias": "router_bias",
    "e_score_correction_bias": "selection_bias",
    "expert_bias": "selection_bias",
    "tid2eid": "hash_table",
    "per_expert_scale": "expert_scale",
    "gate_up_proj": "gate_up",
    "gate_up_proj_bias": "gate_up_bias",
    "up_proj": "up",
    "up_proj_bias": "up_bias",
    "down_proj": "down",
    "down_proj_bias": "down_bias",
    **{f"{name}_proj{suffix}": name + suffix for name in _ROUTED for suffix in SUFFIXES},
    **{f"{name}_proj_scale_inv": f"{name}_scale" for name in _ROUTED},
}
_READABLE = (torch.bfloat16, torch.float16, torch.float32)


def keyword_of(path: str) -> str | None:
    return next((keyword for end, keyword in _KEYWORDS.items() if f".{path}".endswith(f".{end}")), None)


def stored(module: nn.Module, name: str) -> Tensor:
    """`getattr`, ten times as fast for a parameter. A decode step has only microseconds to spare."""
    tensor = module._parameters.get(name)
    if tensor is not None:
        return tensor
    child, _, rest = name.partition(".")
    return stored(getattr(module, child), rest) if rest else getattr(module, name)


def require_readable(path: str, tensor: Tensor, any_dtype: bool = False) -> None:
    if type(tensor) not in (Tensor, nn.Parameter):
        raise SpecError(f"`{path}` is a {type(tensor).__name__}, and moec reads plain tensors only")
    if not any_dtype and tensor.dtype not in _READABLE:
        raise SpecError(f"`{path}` is {tensor.dtype}, and moec reads bfloat16, float16 and float32")


@contextmanager
def loaded(modules: Iterable[nn.Module]) -> Iterator[None]:
    """accelerate loads a module's weights when the module is called, and the op calls none of its parts."""
    from accelerate.utils import align_module_device

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(align_module_device(module))
        yield


def is_normed(experts: nn.Module) -> bool:
    return getattr(experts, "has_post_expert_norm", False)


class Packing(NamedTuple):
    weights: str
    activations: str
    dtype: torch.dtype  # the model's


def packing_of(experts: Any) -> Packing | None:
    """Of experts that moec has packed, or of transformers' own `FP8Experts`."""
    if hasattr(experts, "moec_packing") or not hasattr(experts, "down_proj_scale_inv"):
        return getattr(experts, "moec_packing", None)
    dtype = experts.config.dtype if experts.config.dtype in _READABLE else torch.bfloat16
    if experts.down_proj.dtype == torch.int8:
        if experts.down_proj_scale_inv.element_size() > 1:
            raise SpecError("its FP4 weights have scales that are not e8m0")
        return Packing("mxfp4", "model", dtype)
    weights = fp8_blocks(experts.block_size)
    if experts.has_gate and experts.block_size and experts.down_proj.shape[-1] % experts.block_size[0]:
        raise SpecError("a block of its FP8 weights spans both `g` and `u`; moec.from_pretrained reads such models")
    return Packing(weights, "fp8", dtype)


def as_model(x: Tensor, experts: nn.Module) -> Tensor:
    """An example of an input, in the model's dtype rather than that of packed weights."""
    packing = packing_of(experts)
    return x.to(packing.dtype) if packing else x


@dataclass(frozen=True)
class Weights:
    """Holds names and no tensors, so whatever moves, converts or replaces a parameter is seen at the next call."""

    paths: dict[str, str]  # from a keyword to its tensor's path in the module
    transposed: bool
    interleaved: bool  # rows of `g` and of `u` alternate
    padded: bool  # `gate_up` has rows for identity experts too
    packing: Packing | None = None  # packed weights have the op's layout, whatever the module's own

    @classmethod
    def of(cls, module: nn.Module, experts: nn.Module) -> Weights:
        """`module` is `experts` or the block around it. A tensor that the op would leave out is refused.

        Those of a norm after each expert are left for its trace to find.
        """
        paths: dict[str, str] = {}
        packing = packing_of(experts)
        others = ("hash_table", *_ROUTED, *_SCALES) if packing else ("hash_table",)
        for path, tensor in (*module.named_parameters(), *module.named_buffers()):
            if not outline(tensor).numel():  # a shared expert may have no width
                continue
            if packing and path.endswith("activation_scale"):  # moec scales activations as they come
                continue
            keyword = keyword_of(path)
            if keyword is None and module is experts and is_normed(experts):
                continue
            require_readable(path, tensor, any_dtype=keyword is None or keyword in (*others, *_SCALES))
            if keyword is None or keyword in paths or (keyword in _SCALES and not packing):
                raise SpecError(f"moec has no use for its tensor `{path}`")
            paths[keyword] = path
        if "down" not in paths or ("gate_up" in paths) == ("up" in paths):
            raise SpecError("its experts are not stacked in `down_proj` and one of `gate_up_proj` and `up_proj`")
        first, down = map(outline, attrgetter(paths.get("gate_up") or paths["up"], paths["down"])(module))
        return cls(
            paths,
            # Llama 4 is not on the experts interface, and so does not declare its layout.
            transposed=getattr(experts, "is_transposed", type(experts).__name__ == "Llama4TextExperts"),
            interleaved="gate_up" in paths and not getattr(experts, "is_concatenated", True),
            padded=len(first) > len(down),
            packing=packing,
        )

    def plain(self) -> Weights:
        """As they would be unpacked."""
        paths = {keyword: path for keyword, path in self.paths.items() if keyword not in _SCALES}
        return replace(self, paths=paths, packing=None)

    def in_format(self, spec: LayerSpec) -> LayerSpec:
        return (
            spec.replace(weights=self.packing.weights, activations=self.packing.activations) if self.packing else spec
        )

    def sizes(self, module: nn.Module) -> tuple[int, int, int]:
        """The number of experts, the hidden size, and an expert's width."""
        experts, hidden, stored = self.outlines(module)["down"].shape
        return experts, hidden, stored * (FORMATS[self.packing.weights].per_byte if self.packing else 1)

    def read(self, module: nn.Module) -> dict[str, Tensor]:
        return self.arrange({keyword: attrgetter(path)(module) for keyword, path in self.paths.items()})

    def outlines(self, module: nn.Module) -> dict[str, Tensor]:
        return self.arrange({keyword: outline(attrgetter(path)(module)) for keyword, path in self.paths.items()})

    def arrange(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Turn stored tensors into the op's, in place in the dictionary. No weight is copied."""
        if self.packing:
            for keyword in _ROUTED:
                if keyword in tensors:
                    _as_codes(tensors, keyword)
            if self.packing.weights == "fp8_tensor" and "gate_up" in tensors:  # transformers' halves share a scale
                tensors["gate_up_scale"] = tensors["gate_up_scale"].expand(-1, 2, -1)
        elif self.transposed:
            first = "gate_up" if "gate_up" in tensors else "up"
            tensors[first], tensors["down"] = tensors[first].mT, tensors["down"].mT
        if self.padded:
            tensors["gate_up"] = tensors["gate_up"][: len(tensors["down"])]
        if self.interleaved:
            if not self.packing:
                both = tensors.pop("gate_up")
                tensors["gate"], tensors["up"] = both[:, 0::2], both[:, 1::2]
            if "gate_up_bias" in tensors:
                both = tensors.pop("gate_up_bias")
                tensors["gate_bias"], tensors["up_bias"] = both[:, 0::2], both[:, 1::2]
        return tensors


def _as_codes(tensors: dict[str, Tensor], keyword: str) -> None:
    """transformers' FP8 module leaves its tensors trainable, and keeps FP4 and e8m0 in dtypes of its own."""
    codes, scales = tensors[keyword], tensors[f"{keyword}_scale"]
    if codes.requires_grad or scales.requires_grad:
        codes, scales = codes.detach(), scales.detach()
    if codes.dtype == torch.int8:
        codes, scales = codes.view(torch.uint8), scales.view(torch.uint8)
    elif scales.dtype == torch.float8_e8m0fnu:
        scales = scales.float()
    tensors[keyword], tensors[f"{keyword}_scale"] = codes, scales
