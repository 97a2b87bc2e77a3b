"""One layer of a checkpoint as the op's tensors: all of it, some of its experts, or a tensor-parallel shard."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moec.checkpoints.block import Block
from moec.checkpoints.files import Checkpoint
from moec.checkpoints.matrix import FLOATS, Matrix
from moec.errors import InputError, SpecError
from moec.ir.formats import FORMATS
from moec.nn.packing import pack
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
    experts: Sequence[int] | None = None,
    shard: tuple[int, int] = (0, 1),
    weights: str | None = None,
    activations: str | None = None,
    device: Device = None,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
) -> Layer:
    """Layer `layer` of a model's folder or hub id. Only the files that hold what is asked for are fetched or opened.

    `experts` picks the routed experts whose weights and biases are read, in that order; the router is always whole.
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
        ids = range(spec.experts) if experts is None else experts
        ids = [checks.integer("an entry of experts", expert, 0, spec.experts - 1) for expert in ids]
    except SpecError as error:
        raise SpecError(f"{checkpoint.label}: {error}") from error.__cause__
    if not ids:
        raise InputError("experts must name at least one expert")
    published = published_dtype(checkpoint.config)
    if dtype is not None and dtype not in FLOATS:
        raise InputError(f"dtype is {dtype}; moec computes in bfloat16, float16 or float32")
    reader = Reader(Block(checkpoint, layer, stored), spec, ids, index, device, dtype or published)

    graph, tensors = Definition(spec.quantized("model")).graph(), {}
    for keyword in layout.keywords(graph):
        if keyword.removeprefix("shared_") in _PROJECTIONS:
            tensors |= reader.weight(keyword)
        elif keyword.removesuffix("_bias") in _PROJECTIONS:
            tensors[keyword] = reader.bias(keyword)
        elif not layout.has_tokens(graph, keyword):
            tensor = reader.block.small(keyword, layout.expected_shape(graph, keyword))
            # What a 16-bit model keeps in fp32 stays so, as rounding it would change the routing.
            wide = keyword == "selection_bias" or (
                keyword != "shared_gate" and tensor.dtype == torch.float32 != published
            )
            kept = torch.int64 if keyword == "hash_table" else torch.float32 if wide else reader.dtype
            tensors[keyword] = torch.empty(tensor.shape, dtype=kept, device=device).copy_(tensor)
    return Layer(spec, tensors, reader.dtype)


def published_dtype(config: dict[str, Any]) -> torch.dtype:
    """The model's own, and bfloat16 if its config names none that moec computes in."""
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

    def weight(self, keyword: str) -> dict[str, Tensor]:
        """A weight of the routed or shared experts, and its scale if it is packed."""
        spec, shared = self.spec, keyword.startswith("shared_")
        projections = _PROJECTIONS[keyword.removeprefix("shared_")]
        width, weights = (spec.shared, spec.shared_weights) if shared else (spec.intermediate, spec.weights)
        form, start = FORMATS.get(weights), self.shard * width
        shape, corner = (
            ((spec.hidden, width), (0, start)) if projections == ("down",) else ((width, spec.hidden), (start, 0))
        )

        def matrix(expert: int, projection: str) -> Matrix:
            return self.block.shared(projection) if shared else self.block.routed(expert, projection)

        # Opening a matrix checks it, so a faulty checkpoint is refused before anything is copied.
        matrices = [matrix(e, projection) for e in ([0] if shared else self.experts) for projection in projections]
        outline: Any = [torch.empty(len(matrices), *shape, dtype=self.dtype, device="meta")]
        if form:
            outline = list(pack(outline[0], form.name))
            for each in matrices if not form.scale_dtype and matrices[0].converts_exactly(form) else ():
                outline[1] = outline[1].to(torch.promote_types(outline[1].dtype, each.scale_dtype()))
        made = [torch.empty(each.shape, dtype=each.dtype, device=self.device) for each in outline]
        for at, each in enumerate(matrices):
            each.copy_to(made[0][at], made[1][at] if form else None, form, *corner)
        leading = () if shared else (len(self.experts),)
        return {
            keyword + end: each.view(*leading, -1, each.shape[-1])
            for end, each in zip(("", "_scale"), made, strict=False)
        }

    def bias(self, keyword: str) -> Tensor:
        """Only the first shard has the bias of `down`, which the sum of the shards must hold once."""
        width = self.spec.hidden if keyword == "down_bias" else self.spec.intermediate
        projections = _PROJECTIONS[keyword.removesuffix("_bias")]
        made = torch.zeros(len(self.experts), len(projections), width, dtype=self.dtype, device=self.device)
        for at, projection in enumerate(projections):
            part = self.block.bias(projection)[list(self.experts), self.shard * width : (self.shard + 1) * width]
            made[:, at, : part.shape[1]] = part
        return made.flatten(1)
