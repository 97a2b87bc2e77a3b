"""Which of a module's tensors is which keyword of the op, and the views that give them the op's layout."""

from __future__ import annotations

from dataclasses import dataclass
from operator import attrgetter

import torch
from torch import Tensor, nn

from moec.errors import SpecError

# By the end of a tensor's path. The first match counts.
_KEYWORDS = {
    "shared_expert_gate.weight": "shared_gate",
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
}
_READABLE = (torch.bfloat16, torch.float16, torch.float32)


def keyword_of(path: str) -> str | None:
    return next((keyword for end, keyword in _KEYWORDS.items() if f".{path}".endswith(f".{end}")), None)


def stored(module: nn.Module, name: str) -> Tensor:
    """`getattr`, ten times as fast for a parameter. A decode step has only microseconds to spare."""
    tensor = module._parameters.get(name)
    return getattr(module, name) if tensor is None else tensor


@dataclass(frozen=True)
class Weights:
    """Holds names and no tensors, so whatever moves, converts or replaces a parameter is seen at the next call."""

    paths: dict[str, str]  # from a keyword to its tensor's path in the module
    transposed: bool
    interleaved: bool  # rows of `g` and of `u` alternate
    padded: bool  # `gate_up` has rows for identity experts too

    @classmethod
    def of(cls, module: nn.Module, experts: nn.Module, ignore: tuple[str, ...] = ()) -> Weights:
        """`module` is `experts` or the block around it. A tensor that the op would leave out is refused."""
        paths: dict[str, str] = {}
        for path, tensor in (*module.named_parameters(), *module.named_buffers()):
            if path in ignore or not tensor.numel():  # a shared expert may have no width
                continue
            keyword = keyword_of(path)
            if type(tensor) not in (Tensor, nn.Parameter):
                raise SpecError(f"`{path}` is a {type(tensor).__name__}, and moec reads plain tensors only")
            if keyword is None or keyword in paths:
                raise SpecError(f"moec has no use for its tensor `{path}`")
            if keyword != "hash_table" and tensor.dtype not in _READABLE:
                raise SpecError(f"`{path}` is {tensor.dtype}, and moec reads bfloat16, float16 and float32")
            paths[keyword] = path
        if "down" not in paths or ("gate_up" in paths) == ("up" in paths):
            raise SpecError("its experts are not stacked in `down_proj` and one of `gate_up_proj` and `up_proj`")
        first, down = attrgetter(paths.get("gate_up") or paths["up"], paths["down"])(module)
        return cls(
            paths,
            # Llama 4 is not on the experts interface, and so does not declare its layout.
            transposed=getattr(experts, "is_transposed", type(experts).__name__ == "Llama4TextExperts"),
            interleaved="gate_up" in paths and not getattr(experts, "is_concatenated", True),
            padded=len(first) > len(down),
        )

    def read(self, module: nn.Module) -> dict[str, Tensor]:
        return self.arrange({keyword: attrgetter(path)(module) for keyword, path in self.paths.items()})

    def arrange(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Turn stored tensors into the op's, in place in the dictionary. Nothing is copied."""
        if self.transposed:
            first = "gate_up" if "gate_up" in tensors else "up"
            tensors[first], tensors["down"] = tensors[first].mT, tensors["down"].mT
        if self.padded:
            tensors["gate_up"] = tensors["gate_up"][: len(tensors["down"])]
        if self.interleaved:
            both = tensors.pop("gate_up")
            tensors["gate"], tensors["up"] = both[:, 0::2], both[:, 1::2]
            if "gate_up_bias" in tensors:
                both = tensors.pop("gate_up_bias")
                tensors["gate_bias"], tensors["up_bias"] = both[:, 0::2], both[:, 1::2]
        return tensors
