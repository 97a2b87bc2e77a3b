"""Where one MoE block's tensors are in a checkpoint, under each published naming."""

from __future__ import annotations

import re
from collections.abc import Sequence
from operator import itemgetter

from torch import Tensor

from moec.checkpoints.files import Checkpoint
from moec.checkpoints.matrix import FLOATS, Matrix, expect_shape, weight_names
from moec.errors import CheckpointError
from moec.spec import LayerSpec
from moec.spec.quantization import BLOCKS, OWN_METHOD, PROJECTIONS, SHARED, method

_BIAS = "e_score_correction_bias"
# By the op's keyword, and from the block.
_SMALL = {
    "router": ("gate.weight", "router.weight", "router.layer.weight", "router.proj.weight", "router.classifier.weight"),
    "router_bias": ("router.bias",),
    "selection_bias": (
        *(f"{owner}{_BIAS}" for owner in ("gate.", "", "router.", "moe_statics.", "gate.moe_statics.")),
        "gate.bias",
        "expert_bias",
    ),
    "hash_table": ("gate.tid2eid",),
    "expert_scale": ("router.per_expert_scale",),
    "shared_gate": ("shared_expert_gate.weight",),
}
_STACKS = {
    "gate_up": ("experts.gate_up_proj", "input_linear"),
    "up": ("experts.up_proj",),
    "down": ("experts.down_proj", "output_linear"),
}
_NOT_THE_LANGUAGE_MODEL = re.compile("mtp|vision|visual|audio")


class Block:
    """The MoE block of layer `layer`, which `spec` describes as it is stored."""

    def __init__(self, checkpoint: Checkpoint, layer: int, spec: LayerSpec) -> None:
        self.checkpoint, self.spec = checkpoint, spec
        # transformers saves Kimi's layers as `blocks`.
        start = rf"(?:.*\.)?(?:layers|blocks)\.{layer}\.(?:(?:{'|'.join(BLOCKS)})\.)?"
        pattern = re.compile(rf"({start})(?:experts|input_linear)\.")
        matches = (pattern.match(name) for name in checkpoint.shards if f"s.{layer}." in name)
        prefixes = sorted({match[1] for match in matches if match and not _NOT_THE_LANGUAGE_MODEL.search(match[1])})
        if len(prefixes) != 1:
            found = f"several sets of experts, under {' and '.join(prefixes)}" if prefixes else "no experts' tensors"
            raise CheckpointError(f"{checkpoint.label} has {found} for layer {layer}")
        self.prefix = prefixes[0]
        self._stacked = any(checkpoint.first(*self._names(stems)) for stems in _STACKS.values())
        # Only gpt-oss alternates the rows of `g` and `u`. No shape tells of it.
        self._interleaved = checkpoint.config.get("model_type") == "gpt_oss"
        self._refuse_unannounced()

    def _refuse_unannounced(self) -> None:
        """A tensor that would change an expert's result must not be passed over."""
        routed = f"{self.prefix}experts."
        owners = ("experts", "input_linear", "output_linear", *(SHARED if self.spec.shared else ()))
        starts = tuple(f"{self.prefix}{owner}." for owner in owners)
        for name in (name for name in self.checkpoint.shards if name.startswith(starts)):
            if name.endswith("g_idx"):
                matters = bool((self.checkpoint.view(name).diff() < 0).any())
            elif name.endswith(("bias", "zero_point")):
                read = self.spec.expert_bias and name.startswith(routed) and name.endswith("proj_bias")
                matters = not read and bool(self.checkpoint.view(name).float().any())
            else:
                continue
            if matters:
                raise self.checkpoint.error(name, "would change the result, and the config does not announce it")

    def _names(self, stems: Sequence[str]) -> list[str]:
        return [name for stem in stems for name in weight_names(self.prefix + stem)]

    def _require(self, *stems: str) -> str:
        """A missing tensor is named in the spelling of its neighbours."""
        names = self._names(stems)
        if found := self.checkpoint.first(*names):
            return found
        known = {re.sub(r"\.\d+\.", ".", name) for name in self.checkpoint.shards if name.startswith(self.prefix)}
        return self.checkpoint.require(*sorted(names, key=lambda name: re.sub(r"\.\d+\.", ".", name) not in known))

    def routed_names(self) -> list[str]:
        """The tensors that hold the routed experts' weights."""
        starts = tuple(self.prefix + start for start in ("experts.", "input_linear.", "output_linear."))
        return [name for name in self.checkpoint.shards if name.startswith(starts) and not name.endswith("bias")]

    def small(self, keyword: str, shape: Sequence[int | None]) -> Tensor:
        """A tensor of the router, or a gate, as it is stored."""
        name = self.checkpoint.require(*(self.prefix + end for end in _SMALL[keyword]))
        tensor = self.checkpoint.view(name)
        if tensor.dtype not in FLOATS and (keyword != "hash_table" or tensor.is_floating_point()):
            raise self.checkpoint.error(name, f"is {tensor.dtype}, which moec cannot read as the layer's {keyword}")
        sizes = [size or len(tensor) for size in shape]
        if [size for size in tensor.shape if size != 1] != [size for size in sizes if size != 1]:
            expect_shape(self.checkpoint, name, sizes)
        return tensor.view(sizes)

    def bias(self, projection: str) -> Tensor:
        """[experts, out], for "gate", "up" or "down"."""
        both = projection != "down" and self.spec.gated
        name = self.checkpoint.require(f"{self.prefix}experts.{'gate_up' if both else projection}_proj_bias")
        size = self.spec.hidden if projection == "down" else self.spec.intermediate * (1 + both)
        expect_shape(self.checkpoint, name, (self.spec.experts, size))
        tensor = self.checkpoint.view(name)
        return _half(tensor.T, projection, self._interleaved).T if both else tensor

    def routed(self, expert: int, projection: str) -> Matrix:
        spec = self.spec
        rows, columns = self._shape(projection, spec.intermediate)
        if not self._stacked:
            name = self._require(*(f"experts.{expert}.{stem}" for stem in PROJECTIONS[projection]))
            return Matrix.open(self.checkpoint, name, spec.weights, (rows, columns))
        both = projection != "down" and spec.gated
        name, height = self._require(*_STACKS["gate_up" if both else projection]), rows * (1 + both)
        if spec.weights in ("model", "fp8") and self._transposed():
            stack = Matrix.open(self.checkpoint, name, spec.weights, (spec.experts, columns, height))
            matrix = stack.part(lambda tensor: tensor[expert].T, height, columns)
        else:
            stack = Matrix.open(self.checkpoint, name, spec.weights, (spec.experts, height, columns), both)
            matrix = stack.part(itemgetter(expert), height, columns)
        return self._one_half(matrix, projection) if both else matrix

    def shared(self, projection: str) -> Matrix:
        spec = self.spec
        rows, columns = self._shape(projection, spec.shared)
        fused = projection != "down" and self.checkpoint.first(*self._names([f"{s}.gate_up_proj" for s in SHARED]))
        if fused:
            both = Matrix.open(self.checkpoint, fused, spec.shared_weights, (2 * rows, columns), stacked=True)
            return self._one_half(both, projection)
        name = self._require(*(f"{owner}.{stem}" for owner in SHARED for stem in PROJECTIONS[projection]))
        return Matrix.open(self.checkpoint, name, spec.shared_weights, (rows, columns))

    def _shape(self, projection: str, width: int) -> tuple[int, int]:
        return (self.spec.hidden, width) if projection == "down" else (width, self.spec.hidden)

    def _transposed(self) -> bool:
        """Plain and block FP8 stacks are [E, in, out] in some families. Where `down` is square, `gate_up` is not."""
        hidden, width = self.spec.hidden, self.spec.intermediate
        if hidden != width:
            return self.checkpoint.outline(self._require(*_STACKS["down"])).shape[1:] == (width, hidden)
        return self.spec.gated and self.checkpoint.outline(self._require(*_STACKS["gate_up"])).shape[1:] == (
            hidden,
            2 * width,
        )

    def _one_half(self, both: Matrix, projection: str) -> Matrix:
        # `moec.quantize` blocks the halves apart, and never leaves their rows alternating.
        own = both.form is not None and method(self.checkpoint.config) == OWN_METHOD
        interleaved = self._interleaved and not own
        height = both.form.block[0] if both.form else 1
        if height > 1 and not own and (interleaved or both.rows // 2 % height):
            raise self.checkpoint.error(both.weight, f"has blocks of {height} rows that span both `g` and `u`")
        return both.part(lambda tensor: _half(tensor, projection, interleaved), both.rows // 2, both.columns)


def _half(tensor: Tensor, projection: str, interleaved: bool) -> Tensor:
    second = int(projection == "up")
    return tensor[second::2] if interleaved else tensor.chunk(2)[second]
