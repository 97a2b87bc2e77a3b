"""Where one MoE block's tensors are in a checkpoint, under each published naming."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from moec.checkpoints import dense
from moec.checkpoints.files import Checkpoint
from moec.checkpoints.matrix import Matrix, half_of
from moec.checkpoints.spellings import FLOATS, KNOWN, Stored, expect_shape, weight_names
from moec.errors import CheckpointError
from moec.ir.formats import FORMATS
from moec.spec import LayerSpec
from moec.spec.quantization import BLOCKS, PROJECTIONS, SHARED
from moec.spec.quantizers import OWN_METHOD

_BIAS = "e_score_correction_bias"
# By the op's keyword, and from the block.
_SMALL = {
    "router": ("gate.weight", "router.weight", "router.layer.weight", "router.proj.weight", "router.classifier.weight"),
    "router_bias": ("router.bias",),
    "selection_bias": (
        *(f"{owner}{_BIAS}" for owner in ("gate.", "", "router.", "moe_statics.", "gate.moe_statics.")),
        "gate.bias",
        "expert_bias",
        "router_bias",
    ),
    "hash_table": ("gate.tid2eid",),
    "expert_scale": ("router.per_expert_scale",),
    "shared_gate": ("shared_expert_gate.weight",),
    "latent_in": ("fc1_latent_proj.weight", "routed_expert_down_proj.weight"),
    "latent_out": ("fc2_latent_proj.weight", "routed_expert_up_proj.weight"),
    "latent_norm": ("routed_expert_norm.weight",),
}
_STACKS = {
    "gate_up": ("experts.gate_up_proj", "input_linear"),
    "gate": ("gate_proj",),
    "up": ("experts.up_proj", "up_proj"),
    "down": ("experts.down_proj", "output_linear", "down_proj"),
}
_ROUTED = ("experts.", "input_linear.", "output_linear.")
_STEP = ("gate_proj.", "up_proj.", "down_proj.")  # Step's block holds its stacks itself
_NOT_THE_LANGUAGE_MODEL = re.compile("mtp|vision|visual|audio")


class Block:
    """The MoE block of layer `layer`, which `spec` describes as it is stored."""

    def __init__(self, checkpoint: Checkpoint, layer: int, spec: LayerSpec) -> None:
        self.checkpoint, self.spec = checkpoint, spec
        # transformers saves Kimi's layers as `blocks`.
        start = rf"(?:.*\.)?(?:layers|blocks)\.{layer}\.(?:(?:{'|'.join(BLOCKS)})\.)?"
        pattern = re.compile(rf"({start})(?:experts|input_linear|(?<=\.moe\.)up_proj)\.")
        matches = (pattern.match(name) for name in checkpoint.shards if f"s.{layer}." in name)
        prefixes = sorted({match[1] for match in matches if match and not _NOT_THE_LANGUAGE_MODEL.search(match[1])})
        if len(prefixes) != 1:
            found = f"several sets of experts, under {' and '.join(prefixes)}" if prefixes else "no experts' tensors"
            raise CheckpointError(f"{checkpoint.label} has {found} for layer {layer}")
        self.prefix = prefixes[0]
        step = self.prefix.endswith(".moe.")
        self._routed = tuple(self.prefix + start for start in (_STEP if step else _ROUTED))
        self._shared = (
            [self.prefix.removesuffix("moe.") + "share_expert"] if step else [self.prefix + it for it in SHARED]
        )
        self.stacked = any(checkpoint.first(*self._names(stems)) for stems in _STACKS.values())
        self._fused = spec.gated and not step
        # Only gpt-oss alternates the rows of `g` and `u`. No shape tells of it.
        self._interleaved = any(
            isinstance(part, dict) and part.get("model_type") == "gpt_oss"
            for part in (checkpoint.config, checkpoint.config.get("text_config"))
        )
        self._packing = checkpoint.quantization.of_experts(layer, True, spec.gated).packing
        self._shared_packing = (
            checkpoint.quantization.of_experts(layer, False, spec.gated).packing if spec.shared else ""
        )
        self._refuse_unannounced()

    def _refuse_unannounced(self) -> None:
        """A tensor that would change an expert's result must not be passed over. `Stored` checks the known kinds."""
        starts = (*self._routed, *(f"{owner}." for owner in self._shared if self.spec.shared))
        for name in (name for name in self.checkpoint.shards if name.startswith(starts)):
            if name.endswith("bias"):
                read = self.spec.expert_bias and name.startswith(self._routed) and name.endswith("proj_bias")
                matters = not read and bool(self.checkpoint.view(name).float().any())
            else:
                matters = re.sub(r"^\w*?proj(_|$)", "", name.rpartition(".")[2]) not in ("", *KNOWN)
            if matters:
                raise self.checkpoint.error(name, "would change the result, and the config does not announce it")

    def _names(self, stems: Sequence[str]) -> list[str]:
        """A stem is from the block, unless it is the shared expert's."""
        whole = (stem if stem.startswith(tuple(self._shared)) else self.prefix + stem for stem in stems)
        return [name for stem in whole for name in weight_names(stem)]

    def _require(self, *stems: str) -> str:
        """A missing tensor is named in the spelling of its neighbours."""
        names = self._names(stems)
        if found := self.checkpoint.first(*names):
            return found
        known = {re.sub(r"\.\d+\.", ".", name) for name in self.checkpoint.shards if name.startswith(self.prefix)}
        return self.checkpoint.require(*sorted(names, key=lambda name: re.sub(r"\.\d+\.", ".", name) not in known))

    def routed_names(self) -> list[str]:
        """The tensors that hold the routed experts' weights."""
        return [name for name in self.checkpoint.shards if name.startswith(self._routed) and not name.endswith("bias")]

    def stack(self, keyword: str) -> str:
        return self._require(*_STACKS[keyword])

    def small(self, keyword: str, shape: Sequence[int | None]) -> Tensor:
        """A tensor that is no expert's, as it is stored, or decoded to fp32 if that is quantised."""
        names = [self.prefix + end for end in _SMALL[keyword]]
        names += [it for name in names if name.endswith(".weight") for it in weight_names(name.removesuffix(".weight"))]
        name = self.checkpoint.require(*names)
        quantised = dense.is_quantised(self.checkpoint, name)
        tensor = dense.decoded(self.checkpoint, name, torch.float32) if quantised else self.checkpoint.view(name)
        if tensor.dtype not in FLOATS and (keyword != "hash_table" or tensor.is_floating_point()):
            raise self.checkpoint.error(name, f"is {tensor.dtype}, which moec cannot read as the layer's {keyword}")
        sizes = [size or len(tensor) for size in shape]
        if [size for size in tensor.shape if size != 1] != [size for size in sizes if size != 1]:
            raise self.checkpoint.error(name, f"has shape {list(tensor.shape)}, and the model needs {sizes}")
        return tensor.view(sizes)

    def bias(self, projection: str) -> Tensor:
        """[experts, out], for "gate", "up" or "down"."""
        both = projection != "down" and self.spec.gated
        name = self.checkpoint.require(f"{self.prefix}experts.{'gate_up' if both else projection}_proj_bias")
        size = self.spec.routed_width if projection == "down" else self.spec.intermediate * (1 + both)
        expect_shape(self.checkpoint, name, (self.spec.experts, size))
        tensor = self.checkpoint.view(name)
        return half_of(tensor.T, int(projection == "up"), self._interleaved).T if both else tensor

    def routed(self, expert: int, projection: str) -> Matrix:
        spec, form = self.spec, FORMATS.get(self.spec.weights)
        rows, columns = _shape(projection, spec.routed_width, spec.intermediate)
        if not self.stacked:
            name = self._require(*(f"experts.{expert}.{stem}" for stem in PROJECTIONS[projection]))
            return Matrix(Stored.open(self.checkpoint, name, form, self._packing, (rows, columns)), rows, columns)
        halves = 2 if projection != "down" and self._fused else 1
        name, transposed = self.stack("gate_up" if halves == 2 else projection), self.transposed()
        shape = (spec.experts, columns, halves * rows) if transposed else (spec.experts, halves * rows, columns)
        stored = Stored.open(self.checkpoint, name, form, self._packing, shape, 1 if transposed else halves)
        matrix = Matrix(stored, rows, columns, expert, transposed)
        return self._one_half(matrix, projection) if halves == 2 else matrix

    def shared(self, projection: str) -> Matrix:
        form, (rows, columns) = (
            FORMATS.get(self.spec.shared_weights),
            _shape(projection, self.spec.hidden, self.spec.shared),
        )
        fused = self.checkpoint.first(*self._names([f"{owner}.gate_up_proj" for owner in self._shared]))
        if fused and projection != "down":
            stored = Stored.open(self.checkpoint, fused, form, self._shared_packing, (2 * rows, columns), halves=2)
            return self._one_half(Matrix(stored, rows, columns), projection)
        name = self._require(*(f"{owner}.{stem}" for owner in self._shared for stem in PROJECTIONS[projection]))
        return Matrix(Stored.open(self.checkpoint, name, form, self._shared_packing, (rows, columns)), rows, columns)

    def transposed(self) -> bool:
        """Plain and FP8 stacks are [E, in, out] in some families. Where `down` is square, `gate_up` is not."""
        hidden, width = self.spec.routed_width, self.spec.intermediate
        if self.spec.weights not in ("model", "fp8", "fp8_tensor"):
            return False
        if hidden != width:
            return self.checkpoint.outline(self.stack("down")).shape[1:] == (width, hidden)
        return self._fused and self.checkpoint.outline(self.stack("gate_up")).shape[1:] == (hidden, 2 * width)

    def _one_half(self, both: Matrix, projection: str) -> Matrix:
        # `moec.quantize` blocks the halves apart, and never leaves their rows alternating.
        form = both.stored.form
        own = form is not None and self.checkpoint.quantization.method == OWN_METHOD
        interleaved, height = self._interleaved and not own, (form and form.block[0]) or 1
        if height > 1 and not own and (interleaved or both.rows % height):
            raise self.checkpoint.error(both.stored.names[0], f"has blocks of {height} rows that span both `g` and `u`")
        return replace(both, half=int(projection == "up"), interleaved=interleaved)


def _shape(projection: str, outer: int, width: int) -> tuple[int, int]:
    return (outer, width) if projection == "down" else (width, outer)
