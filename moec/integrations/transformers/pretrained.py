"""`moec.from_pretrained`. transformers makes and places the model, and moec reads each tensor for it."""

from __future__ import annotations

import os
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from moec.checkpoints.block import Block
from moec.checkpoints.dense import dense_tensors
from moec.checkpoints.files import HUB_OPTIONS, Checkpoint
from moec.checkpoints.layer import Reader, model_dtype
from moec.checkpoints.packing import format_named, packed_formats
from moec.errors import CheckpointError, InputError, SpecError
from moec.integrations.transformers import internals, packed
from moec.integrations.transformers.experts import find_experts, naming
from moec.integrations.transformers.patch import patch
from moec.integrations.transformers.quantizer import Preparation
from moec.integrations.transformers.weights import Packing, Weights
from moec.ir.formats import weight_of
from moec.nn.frozen import packed_tensors
from moec.spec.quantization import without_quantization
from moec.spec.quantizers import OWN_METHOD

_REFUSED = (
    *("config", "state_dict", "quantization_config", "subfolder", "variant", "gguf_file", "trust_remote_code"),
    *("distributed_config", "tp_plan", "output_loading_info", "ignore_mismatched_sizes"),
)


def from_pretrained(
    source: str | os.PathLike[str],
    *,
    weights: str | None = None,
    activations: str | None = None,
    dtype: torch.dtype | str | None = None,
    target: str = "auto",
    backend: str = "auto",
    simulate: bool = False,
    **options: Any,
) -> Any:
    """A transformers model from a folder or hub id, patched, with its routed experts packed as they are published.

    Every other quantised matrix is decoded to `dtype`. `weights` packs the experts in that format as they are read.
    `options` are those of transformers' `from_pretrained`, such as `device_map`.
    """
    internals.require()
    if refused := [name for name in _REFUSED if options.pop(name, None)]:
        raise InputError(f"moec.from_pretrained takes no `{refused[0]}`")
    if weights is not None:
        format_named(weights)
    checkpoint = Checkpoint(source, **{name: options.pop(name) for name in HUB_OPTIONS if name in options})
    dtype = model_dtype(checkpoint.config, options.pop("torch_dtype", dtype))
    kind, config = _class_and_config(checkpoint)
    for name in [name for name in options if hasattr(config, name)]:
        setattr(config, name, options.pop(name))
    if generation := checkpoint.json("generation_config.json"):
        options.setdefault("generation_config", transformers.GenerationConfig.from_dict(generation))

    loading = _Loading(checkpoint, weights, activations, dtype)
    model, outcome = kind.from_pretrained(
        None,
        config=config,
        state_dict=loading.state,
        dtype=dtype,
        quantization_config=Preparation(loading.prepare),
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # they are refused below, by name
        **{"use_kernels": False} | options,
    )
    if missing := sorted(outcome["missing_keys"]):
        raise CheckpointError(f"{checkpoint.label} has no tensor for the model's `{missing[0]}`")
    shapes = [(name, it.shape, loading.shapes.get(name, it.shape)) for name, it in model.state_dict().items()]
    for name, found, needed in (*outcome["mismatched_keys"], *shapes):
        if found != needed:
            raise CheckpointError(
                f"{checkpoint.label}: `{name}` has shape {list(found)}, and the model needs {list(needed)}"
            )
    for _, experts in find_experts(model):
        for tensor in packed_tensors(experts):
            tensor.requires_grad_(False)
    model.name_or_path = model.config.name_or_path = os.fspath(source)
    packed.record(model)
    for report in patch(model, target, backend, simulate):
        if report.patched == "nothing" and isinstance(model.get_submodule(report.name), packed.PackedExperts):
            raise SpecError(report.reason)
    return model


def _class_and_config(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """The config has no `quantization_config`, so that none of transformers' quantisers takes part."""
    values = deepcopy(without_quantization(checkpoint.config))
    for part in (values, values.get("text_config")):
        if isinstance(part, dict) and part.get("experts_implementation") == OWN_METHOD:  # see `packed.record`
            del part["experts_implementation"]
    names, model_type = values.get("architectures"), values.get("model_type")
    kinds: list[Any] = (
        [getattr(transformers, name, None) for name in names if isinstance(name, str)]
        if isinstance(names, list)
        else []
    )
    kinds = [kind for kind in kinds if transformers.PreTrainedModel in getattr(kind, "__mro__", ())]
    if isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING:
        # The keys are those of the type. `architectures` may still name the model that this one was taken out of.
        own = transformers.CONFIG_MAPPING[model_type]
        mappings = (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
        kinds = [kind for kind in kinds if kind.config_class is own] + [it[own] for it in mappings if own in it]
    for kind in kinds:
        if "text_config" in kind.config_class.sub_configs and not isinstance(values.get("text_config"), dict):
            raise SpecError(
                f"{checkpoint.label}: the config lacks text_config, from which {kind.__name__} takes its sizes"
            )
        # Kimi K2 names a type of its own, and DeepSeek-V3's class.
        return kind, kind.config_class.from_dict(values | {"model_type": kind.config_class.model_type})
    raise SpecError(
        f"{checkpoint.label}: transformers has no class for model_type {model_type!r}, and moec runs no remote code"
    )


class _Lazy:
    """Stands where transformers expects a slice of a safetensors file."""

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self.read = read

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]


class _Loading:
    def __init__(
        self, checkpoint: Checkpoint, weights: str | None, activations: str | None, dtype: torch.dtype
    ) -> None:
        self.checkpoint, self.weights, self.activations, self.dtype = checkpoint, weights, activations, dtype
        self.state: dict[str, _Lazy] = {}
        self.shapes: dict[str, torch.Size] = {}  # beside a quantiser, transformers 5.17 checks none
        self._waiting: dict[tuple[str, str], Tensor] = {}  # codes and scales are read together, and taken apart

    def prepare(self, model: nn.Module) -> None:
        """Make room for packed experts, and list what there is to read."""
        pools = list(find_experts(model))
        if not pools:
            raise SpecError(f"{type(model).__name__} has no MoE layer that moec can find")
        taken = {tensor for name, experts in pools for tensor in self._pack(name, experts)}
        if not any(hasattr(it, "moec_packing") for _, it in pools) and self.activations not in (None, "model"):
            raise InputError(f"activations={self.activations!r} needs packed experts, and this model's are unquantised")
        names = [name for name in self.checkpoint.shards if name not in taken]
        self.state |= {name: _Lazy(read) for name, read in dense_tensors(self.checkpoint, names, self.dtype).items()}
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}

    def _pack(self, name: str, experts: nn.Module) -> list[str]:
        """The names of the checkpoint's tensors that these experts' packed weights stand for."""
        index = packed.layer_index(name)
        quantization = self.checkpoint.quantization
        try:
            formats = quantization.fields(index or 0, shared=False, gated=getattr(experts, "has_gate", True))
        except SpecError as error:
            raise SpecError(f"{self.checkpoint.label}: {error}") from None
        if (self.weights or formats.get("weights", "model")) == "model":
            return self._turn_square(name, experts, index)
        with naming(experts):
            if index is None:
                raise SpecError(f"`{name}` is in no numbered layer")
            stored = packed.stored_spec(experts).replace(**formats)
            spec = stored.quantized(self.weights or stored.weights, self.activations)
        block = Block(self.checkpoint, index, stored.replace(expert_bias=hasattr(experts, "down_proj_bias")))
        reader = Reader(block, spec, range(spec.experts), 0, "cpu", self.dtype)
        outlines = {key: value for keyword in packed_formats(spec) for key, value in reader.outline(keyword).items()}
        packed.hold(experts, Packing(spec.weights, spec.activations, self.dtype), outlines)
        for keyword in outlines:
            self.state[f"{name}.{packed.parameter_name(keyword)}"] = _Lazy(partial(self._take, name, reader, keyword))
        return reader.block.routed_names()

    def _turn_square(self, name: str, experts: nn.Module, index: int | None) -> list[str]:
        """transformers transposes a stack only if its shape does not fit, and a square one always fits."""
        stacks = {key: it for key in ("gate_up", "down") if (it := getattr(experts, f"{key}_proj", None)) is not None}
        square = [
            key for key, it in stacks.items() if isinstance(it, Tensor) and it.dim() == 3 and it.shape[1] == it.shape[2]
        ]
        if index is None or len(square) != 1 or len(stacks) != 2:
            return []
        try:
            block = Block(self.checkpoint, index, packed.stored_spec(experts).replace(expert_bias=True))
            turned = block.stacked and block.transposed() != Weights.of(experts, experts).transposed
        except (CheckpointError, SpecError):  # a naming or a module that moec does not know is transformers' to load
            return []
        if not turned:
            return []
        stack = block.stack(square[0])
        self.state[stack] = _Lazy(lambda: self.checkpoint.view(stack).mT.contiguous())
        return [stack]

    def _take(self, name: str, reader: Reader, keyword: str) -> Tensor:
        if (name, keyword) not in self._waiting:
            self._waiting |= {(name, key): it for key, it in reader.weight(weight_of(keyword)).items()}
        return self._waiting.pop((name, keyword))
