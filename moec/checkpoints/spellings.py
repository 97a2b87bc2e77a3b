"""How each quantiser names and lays out a packed matrix's tensors, and those tensors in the op's layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moec.checkpoints.files import Checkpoint
from moec.ir.dtype import F8, U8
from moec.ir.formats import SCALE, SECOND_SCALE, ZERO_POINT, Format, Part

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_CODES = ("weight", "weight_packed", "qweight")
# A part's name within a linear layer. Beside a stack, which is a bare parameter, it follows an underscore.
_ENDS = {
    SCALE: ("weight_scale_inv", "weight_scale", "scale", "scales", "scale_inv"),
    SECOND_SCALE: ("weight_scale_2", "weight_global_scale", "scale_2"),
    ZERO_POINT: ("weight_zero_point", "qzeros", "zero"),
}
_ORDERS = ("weight_g_idx", "g_idx")
# These say how activations or the cache were rounded. moec scales activations as they come, or not at all.
UNUSED = (
    *("weight_shape", "input_scale", "input_global_scale", "input_zero_point", "activation_scale"),
    *("k_scale", "v_scale", "q_scale"),
)
KNOWN = (*_CODES, "blocks", *(end for ends in _ENDS.values() for end in ends), *_ORDERS, *UNUSED)
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word holds each of eight neighbouring rows


def weight_names(stem: str) -> tuple[str, ...]:
    return *(f"{stem}.{end}" for end in _CODES), f"{stem}_blocks", stem


def beside(weight: str, ends: Sequence[str]) -> list[str]:
    """The names that tensors with these ends would have, beside a weight."""
    stem, _, end = weight.rpartition(".")
    return [f"{stem}.{it}" if end in _CODES else f"{weight.removesuffix('_blocks')}_{it}" for it in ends]


def part_names(weight: str, suffix: str) -> list[str]:
    return beside(weight, _ENDS[suffix])


def expect_shape(checkpoint: Checkpoint, name: str, shape: Sequence[int]) -> None:
    if (found := list(checkpoint.outline(name).shape)) != list(shape):
        raise checkpoint.error(name, f"has shape {found}, and the model needs {list(shape)}")


def _expect_dtype(checkpoint: Checkpoint, name: str, allowed: Sequence[torch.dtype], what: str) -> None:
    if (dtype := checkpoint.outline(name).dtype) not in allowed:
        raise checkpoint.error(name, f"is {dtype}, but by the config it is {what}")


def _nibbles(words: Tensor) -> Tensor:
    """[..., n] int32 to [..., 8n] bytes, the lowest bits first."""
    pairs = words.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def compressed_zeros(words: Tensor) -> Tensor:
    """compressed-tensors' zero points, eight rows to a word, as a byte each."""
    return _nibbles(words.mT).mT


def gptq_codes(words: Tensor) -> Tensor:
    """[in / 8, out] words to [out, in / 2] bytes."""
    return words.mT.contiguous().view(torch.uint8)


def awq_zeros(words: Tensor) -> Tensor:
    """[n, out / 8] words to [out, n] bytes."""
    return _nibbles(words).unflatten(-1, (-1, 8))[..., _AWQ_NIBBLES].flatten(-2).mT


def awq_codes(words: Tensor) -> Tensor:
    codes = awq_zeros(words)
    return codes[..., 0::2] | codes[..., 1::2] << 4


@dataclass(frozen=True)
class Stored:
    """Matrices that a checkpoint holds row by row, as the op does, or nearly so."""

    checkpoint: Checkpoint
    form: Format | None
    names: tuple[str, ...]  # of the codes, and then of each of the format's parts
    shape: tuple[int, ...]  # [..., out, in], in weights

    rearranged = False  # reading makes a copy, and not a view of the file

    @staticmethod
    def open(
        checkpoint: Checkpoint, weight: str, form: Format | None, packing: str, shape: Sequence[int], halves: int = 1
    ) -> Stored:
        """Check every dtype and shape. Each of a matrix's `halves` has blocks of its own."""
        kind = {"": Stored, "gptq": _Gptq, "gptq_v2": _GptqV2, "awq": _Awq}[packing if form else ""]
        kind._check_codes(checkpoint, weight, form, tuple(shape))
        parts = [checkpoint.require(*part_names(weight, part.suffix)) for part in form.parts] if form else []
        made = kind(checkpoint, form, (weight, *parts), tuple(shape))
        for name, part in zip(parts, form.parts if form else (), strict=True):
            made._check_part(name, part, halves)
        made._refuse_unannounced()
        return made

    @classmethod
    def _check_codes(cls, checkpoint: Checkpoint, name: str, form: Format | None, shape: tuple[int, ...]) -> None:
        if form is None:
            _expect_dtype(checkpoint, name, FLOATS, "unquantised")
            return expect_shape(checkpoint, name, shape)
        four = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2) if form.scale_dtype else (torch.int32, torch.uint8)
        allowed = () if name.endswith("qweight") else (torch.float8_e4m3fn,) if form.dtype == F8 else four
        _expect_dtype(checkpoint, name, allowed, form.name)
        words = shape[-1] // form.per_byte // checkpoint.outline(name).element_size()
        expect_shape(checkpoint, name, (*shape[:-1], *((words // 16, 16) if name.endswith("_blocks") else (words,))))

    def _check_part(self, name: str, part: Part, halves: int) -> None:
        assert self.form
        *leading, rows, columns = self.shape
        stored, (height, width) = self.checkpoint.outline(name), part.shape(rows // halves, columns)
        if part.suffix == ZERO_POINT:
            allowed: tuple[torch.dtype, ...] = (torch.uint8, torch.int8, torch.int32)
            height, halves = (-(-rows // 8), 1) if stored.dtype == torch.int32 else (height, halves)
        elif part.dtype == F8:
            allowed = (torch.float8_e4m3fn,)
        else:
            allowed = (*((torch.uint8,) if part.dtype == U8 else FLOATS), torch.float8_e8m0fnu)
        _expect_dtype(self.checkpoint, name, allowed, f"a {part.suffix[1:]} of {self.form.name}")
        # One number may serve a half, a matrix or a whole stack, and has whatever shape its writer chose.
        count = leading[0] if leading else 1
        if part.block != (None, None) or stored.numel() not in (1, count, count * halves):
            expect_shape(self.checkpoint, name, (*leading, halves * height, width))

    def _refuse_unannounced(self) -> None:
        """A tensor that would change the weights' values must not be passed over."""
        ends = (*_ENDS[SECOND_SCALE], *_ENDS[ZERO_POINT], *_ORDERS, *(() if self.form else _ENDS[SCALE][:2]))
        for name in beside(self.names[0], (*ends, "pre_quant_scale")):
            if name in self.checkpoint.shards and name not in self.names and self._matters(name):
                raise self.checkpoint.error(name, "would change the result, and the config does not announce it")

    def _matters(self, name: str) -> bool:
        tensor = self.checkpoint.view(name)
        if name.endswith(_ORDERS):
            return bool((tensor.diff() < 0).any())
        return bool(tensor.float().any()) if name.endswith("zero_point") else True

    @property
    def divides(self) -> bool:
        """compressed-tensors stores the reciprocal of NVFP4's second scale."""
        return self.names[-1].endswith("global_scale")

    def scale_dtype(self) -> torch.dtype:
        """Of scales that are floating-point numbers."""
        stored = self.checkpoint.outline(self.names[1]).dtype
        return stored if stored in FLOATS else torch.float32

    def read(self) -> list[Tensor]:
        """The codes and each part. A zero point is a byte that the unsigned codes are measured from."""
        codes, *parts = map(self.checkpoint.view, self.names)
        if self.form is None:
            return [codes]
        codes = (codes.flatten(-2) if self.names[0].endswith("_blocks") else codes).view(self.form.dtype.to_torch())
        if self.form.scale_dtype:
            parts[0] = parts[0].view(self.form.scale_dtype.to_torch())
        if self.form.zero_points and parts[1].dtype == torch.int32:  # eight rows to a word
            parts[1] = compressed_zeros(parts[1])[..., : self.shape[-2], :]
        elif self.form.zero_points and parts[1].dtype == torch.int8:
            parts[1] = (parts[1] + 8).view(torch.uint8)
        return [codes, *parts]


class _Gptq(Stored):
    """Every tensor is [in, out]. Eight codes along `in` share a word, and eight zero points along `out`."""

    rearranged = True

    @classmethod
    def _check_codes(cls, checkpoint: Checkpoint, name: str, form: Format | None, shape: tuple[int, ...]) -> None:
        _expect_dtype(checkpoint, name, (torch.int32,) * name.endswith("qweight"), f"{form and form.name} in `qweight`")
        expect_shape(checkpoint, name, (*shape[:-2], *cls._words(*shape[-2:])))

    @staticmethod
    def _words(rows: int, columns: int) -> tuple[int, int]:
        return columns // 8, rows

    def _check_part(self, name: str, part: Part, halves: int) -> None:
        rows, groups = part.shape(*self.shape[-2:])
        zero = part.suffix == ZERO_POINT
        _expect_dtype(self.checkpoint, name, (torch.int32,) if zero else FLOATS, f"a {part.suffix[1:]} of INT4")
        expect_shape(self.checkpoint, name, (*self.shape[:-2], groups, -(-rows // 8) if zero else rows))

    def _matters(self, name: str) -> bool:
        if name.endswith("qzeros"):  # a symmetric model has them too
            return bool((self._zeros(self.checkpoint.view(name)) != 8).any())
        return super()._matters(name)

    def _codes(self, words: Tensor) -> Tensor:
        return gptq_codes(words)

    def _zeros(self, words: Tensor) -> Tensor:
        # The first version of the format stores each less one, subtracted from the word as a whole.
        return _nibbles(words + 0x11111111)[..., : self.shape[-2]].mT

    def read(self) -> list[Tensor]:
        codes, scales, *zeros = map(self.checkpoint.view, self.names)
        return [self._codes(codes), scales.mT, *map(self._zeros, zeros)]


class _GptqV2(_Gptq):
    def _zeros(self, words: Tensor) -> Tensor:
        return _nibbles(words)[..., : self.shape[-2]].mT


class _Awq(_Gptq):
    """Codes too share a word along `out`, and both are shuffled within it."""

    @staticmethod
    def _words(rows: int, columns: int) -> tuple[int, int]:
        return columns, rows // 8

    def _zeros(self, words: Tensor) -> Tensor:
        return awq_zeros(words)

    def _codes(self, words: Tensor) -> Tensor:
        return awq_codes(words)
