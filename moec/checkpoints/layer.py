"""One layer of a checkpoint as the op's tensors: all of it, some of its experts, or a tensor-parallel shard."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moec.checkpoints.block import Block
from moec.checkpoints.files import Checkpoint
from moec.checkpoints.matrix import Matrix
from moec.checkpoints.packing import pack
from moec.checkpoints.spellings import FLOATS
from moec.errors import InputError, SpecError
from moec.ir.dtype import F8
from moec.ir.formats import FORMATS, Format
from moec.runtime import layout
from moec.runtime.definition import Definition
from moec.spec import LayerSpec, checks

Device = torch.device | str | int | None

_PROJECTIONS = {"gate_up": ("gate", "up"), "up": ("up",), "down": ("down",)}


class Layer(NamedTuple):
    spec: LayerSpec  # with all of the layer's experts, whichever were read
    tensors: dict[str, Tensor]  # by the op's keywords
    dtype: torch.dtype


def read_layer(
    source: str | os.PathLike[str],
    layer: int,
    *,
    experts: Sequence[int] | Callable[[int], Sequence[int]] | None = None,
    shard: tuple[int, int] = (0, 1),
    weights: str | None = None,
    activations: str | None = None,
    device: Device = None,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
) -> Layer:
    """Layer `layer` of a model's folder or hub id. Only the files that hold what is asked for are fetched or opened.

    `experts` picks the routed experts whose weights and biases are read, in that order; the router is always whole.
    It may be a function of their number.
    `shard` is (index, count), of `spec.shard(count)`. `weights` converts to another format, or decodes for "model".
    """
    checkpoint = Checkpoint(source, revision)
    try:
        checks.integer("layer", layer, 0, 2**31)
        stored = LayerSpec.from_config(checkpoint.config, layer)
        spec = LayerSpec.from_config(checkpoint.config, layer, weights)
        spec = spec.replace(activations=activations or spec.activations)
        if not isinstance(shard, tuple | list) or len(shard) != 2:
            raise SpecError(f"shard must be (index, count), not {checks.show(shard)}")
        spec, index = spec.shard(shard[1]), checks.integer("the shard's index", shard[0], 0, shard[1] - 1)
        ids = range(spec.experts) if experts is None else experts(spec.experts) if callable(experts) else experts
        ids = [checks.integer("an entry of experts", expert, 0, spec.experts - 1) for expert in ids]
    except SpecError as error:
        raise SpecError(f"{checkpoint.label}: {error}") from error.__cause__
    published, dtype = model_dtype(checkpoint.config), model_dtype(checkpoint.config, dtype)
    reader = Reader(Block(checkpoint, layer, stored), spec, ids, index, device, dtype)

    graph = Definition(spec.quantized("model")).graph()
    tensors: dict[str, Tensor] = {}
    for keyword in layout.keywords(graph):
        if keyword.removeprefix("shared_") in _PROJECTIONS:
            tensors |= reader.weight(keyword)
        elif keyword.removesuffix("_bias") in _PROJECTIONS:
            tensors[keyword] = reader.bias(keyword)
        elif not layout.has_tokens(graph, keyword):
            tensor = reader.block.small(keyword, layout.expected_shape(graph, keyword))
            # What a 16-bit model keeps in fp32 stays so, as rounding it would change the routing.
            routes = keyword != "shared_gate" and not keyword.startswith("latent")
            wide = keyword == "selection_bias" or (routes and tensor.dtype == torch.float32 != published)
            kept = torch.int64 if keyword == "hash_table" else torch.float32 if wide else reader.dtype
            tensors[keyword] = torch.empty(tensor.shape, dtype=kept, device=device).copy_(tensor)
    return Layer(spec, tensors, reader.dtype)


def model_dtype(config: dict[str, Any], asked: torch.dtype | str | None = None) -> torch.dtype:
    """`asked`, or else the model's own, or bfloat16 if its config names none that moec computes in."""
    if asked not in (None, "auto"):
        for dtype in FLOATS:
            if asked in (dtype, str(dtype).removeprefix("torch.")):
                return dtype
        raise InputError(f"dtype is {asked}; moec computes in bfloat16, float16 or float32")
    parts = [part for part in (config, config.get("text_config")) if isinstance(part, dict)]
    named = [f"torch.{part.get(key)}" for part in parts for key in ("dtype", "torch_dtype")]
    return next((dtype for name in named for dtype in FLOATS if str(dtype) == name), torch.bfloat16)


class Reader(NamedTuple):
    """Fills each tensor in place, a few rows at a time, so that nothing large exists twice."""

    block: Block
    spec: LayerSpec  # of the result
    experts: Sequence[int]
    shard: int
    device: Device
    dtype: torch.dtype

    def outline(self, keyword: str) -> dict[str, Tensor]:
        """What `weight` gives, on the meta device. This checks every tensor that it would read."""
        return self._outline(keyword, self._matrices(keyword))

    def weight(self, keyword: str) -> dict[str, Tensor]:
        """A weight of the routed or shared experts, and its scales and zero points if it is packed."""
        matrices, (width, form) = self._matrices(keyword), self._share(keyword)
        made = {
            name: torch.empty(each.shape, dtype=each.dtype, device=self.device)
            for name, each in self._outline(keyword, matrices).items()
        }
        top, left = (0, self.shard * width) if keyword.endswith("down") else (self.shard * width, 0)
        for at, matrix in enumerate(matrices):
            places = (each.view(len(matrices), -1, each.shape[-1])[at] for each in made.values())
            matrix.copy_to(*places, form=form, top=top, left=left)
        return made

    def _share(self, keyword: str) -> tuple[int, Format | None]:
        spec, shared = self.spec, keyword.startswith("shared_")
        return spec.shared if shared else spec.intermediate, FORMATS.get(
            spec.shared_weights if shared else spec.weights
        )

    def _matrices(self, keyword: str) -> list[Matrix]:
        projections = _PROJECTIONS[keyword.removeprefix("shared_")]
        if keyword.startswith("shared_"):
            return [self.block.shared(projection) for projection in projections]
        return [self.block.routed(expert, projection) for expert in self.experts for projection in projections]

    def _outline(self, keyword: str, matrices: list[Matrix]) -> dict[str, Tensor]:
        (width, form), stacked = self._share(keyword), keyword.endswith("gate_up")
        outer = self.spec.hidden if keyword.startswith("shared_") else self.spec.routed_width
        shape = (outer, width) if keyword.endswith("down") else ((1 + stacked) * width, outer)
        weight = torch.empty(max(len(self.experts), 1), *shape, dtype=self.dtype, device="meta")
        made = list(pack(weight, form.name, stacked)) if form else [weight]
        if form and not form.scale_dtype and matrices and matrices[0].converts_exactly(form):
            # Scales that are copied lose no bits. The kernels that `moec compile` builds take FP8's in fp32.
            dtypes = {matrix.stored.scale_dtype() for matrix in matrices}
            made[1] = made[1].to(dtypes.pop() if len(dtypes) == 1 and form.dtype != F8 else torch.float32)
        leading = 0 if keyword.startswith("shared_") else slice(len(self.experts))
        names = [keyword, *(keyword + part.suffix for part in (form.parts if form else ()))]
        return {name: each[leading] for name, each in zip(names, made, strict=True)}

    def bias(self, keyword: str) -> Tensor:
        """Only the first shard has the bias of `down`, which the sum of the shards must hold once."""
        width = self.spec.routed_width if keyword == "down_bias" else self.spec.intermediate
        projections = _PROJECTIONS[keyword.removesuffix("_bias")]
        made = torch.zeros(len(self.experts), len(projections), width, dtype=self.dtype, device=self.device)
        for at, projection in enumerate(projections):
            part = self.block.bias(projection)[list(self.experts), self.shard * width : (self.shard + 1) * width]
            made[:, at, : part.shape[1]] = part
        return made.flatten(1)
