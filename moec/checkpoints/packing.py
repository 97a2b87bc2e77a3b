"""Rounding weights to a packed format. Each weight goes to the nearest code, with no calibration."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from moec.errors import InputError
from moec.ir.dtype import F8, U8
from moec.ir.formats import FORMATS, FP8_MAX, Format, weight_of
from moec.spec import LayerSpec

_PIECE = 2**18  # elements worked on at a time, so that the fp32 copies stay small
_LEAST_E4M3 = 2.0**-9
_TINY = torch.finfo(torch.float32).tiny


def format_named(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise InputError(f"unknown weight format {name!r}; the formats are {', '.join(FORMATS)}")
    return FORMATS[name]


def packed_formats(spec: LayerSpec) -> dict[str, Format]:
    """The format of each of the op's keywords that the spec packs."""
    keywords = [weight_of(name) for name in spec.scales]
    return {key: FORMATS[spec.shared_weights if key.startswith("shared") else spec.weights] for key in keywords}


def piece_height(form: Format, rows: int) -> int:
    """How many of a matrix's rows have to be rounded together."""
    return max(part.block[0] or rows for part in form.parts)


def row_pieces(rows: int, columns: int, multiple: int, device: torch.device) -> Iterator[slice]:
    """Runs of rows that are cheap to copy. Each starts at a multiple of `multiple`."""
    elements = _PIECE if device.type == "cpu" else 16 * _PIECE  # a GPU pays for each launch
    step = max(1, elements // (max(columns, 1) * multiple)) * multiple
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


@torch.no_grad()
def pack(weight: Tensor, name: str, stacked: bool = False) -> tuple[Tensor, ...]:
    """Matrices [..., out, in] as codes and parts. With `stacked`, each is `g`'s rows over `u`'s, blocked apart."""
    form = format_named(name)
    if weight.dim() < 2 or not weight.is_floating_point() or weight.element_size() < 2 or not weight.numel():
        raise InputError(f"only unquantised matrices can be packed, not {weight.dtype} of shape {list(weight.shape)}")
    if stacked:
        if weight.shape[-2] % 2:
            raise InputError(f"stacked matrices have an even number of rows, not {weight.shape[-2]}")
        return tuple(tensor.flatten(-3, -2) for tensor in pack(weight.unflatten(-2, (2, -1)), name))
    *leading, rows, columns = weight.shape
    width = form.block[1] or columns
    if form.per_byte > 1 and columns % width:
        raise InputError(f"{name} packs groups of {width}, which do not divide rows of {columns}")
    codes = weight.new_empty((*leading, *form.stored_shape(rows, columns)), dtype=form.dtype.to_torch())
    parts = [
        weight.new_empty((*leading, *part.shape(rows, columns)), dtype=part.usual_dtype.to_torch())
        for part in form.parts
    ]
    if not weight.is_meta:
        _fill(form, weight, codes, *parts)
    return codes, *parts


def pack_all(spec: LayerSpec, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The op's keywords, with the weights that the spec packs replaced by codes, and their parts added."""
    packed = dict(tensors)
    for keyword, form in packed_formats(spec).items():
        if keyword in tensors:
            names = (keyword, *(keyword + part.suffix for part in form.parts))
            packed.update(zip(names, pack(tensors[keyword], form.name, keyword.endswith("gate_up")), strict=True))
    return packed


def random_codes(codes: Tensor, form: Format, generator: torch.Generator | None = None) -> None:
    """Fill packed matrices, one at a time, with the codes of values that are uniform over the format's range."""
    for matrix in codes.view(-1, *codes.shape[-2:]):
        values = matrix.new_empty((len(matrix), matrix.shape[1] * form.per_byte), dtype=torch.float32)
        matrix.copy_(pack(values.uniform_(-6, 6, generator=generator), form.name)[0])


def _fill(form: Format, weight: Tensor, codes: Tensor, *parts: Tensor) -> None:
    if weight.dim() > 2:
        for matrix in zip(weight, codes, *parts, strict=True):
            _fill(form, *matrix)
        return
    for rows in row_pieces(*weight.shape, piece_height(form, len(weight)), weight.device):  # type: ignore[call-arg]
        codes[rows], *found = _round(form, weight[rows].float())
        first = rows.start // (form.block[0] or len(weight))
        for part, values in zip(parts, found, strict=True):
            part[first : first + len(values)] = values


def _round(form: Format, values: Tensor) -> list[Tensor]:
    rows, columns = values.shape
    height, width = form.parts[0].block_of(rows, columns)
    blocks = pad(values, (0, -columns % width, 0, -rows % height)).unflatten(1, (-1, width)).unflatten(0, (-1, height))
    peaks = blocks.abs().amax((1, 3), keepdim=True)
    if not peaks.isfinite().all():
        raise InputError(f"the weights hold a NaN or an infinity, which {form.name} cannot scale")
    codes, *parts = _rounding(form)(blocks, peaks)
    codes = codes.flatten(2).flatten(0, 1)[:rows, :columns]
    return [codes if form.per_byte == 1 else codes[:, 0::2] | codes[:, 1::2] << 4, *(it[:, 0, :, 0] for it in parts)]


def _rounding(form: Format) -> Callable[[Tensor, Tensor], tuple[Tensor, ...]]:
    if form.dtype == F8:
        return _fp8
    if form.scale_dtype:
        return _mxfp4 if form.scale_dtype == U8 else _nvfp4
    return _int4_with_zero if form.zero_points else _int4


def _fp8(blocks: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
    scales = (peaks / FP8_MAX).clamp(min=_TINY)
    return (blocks / scales).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn), scales


def _int4(blocks: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
    # The sixteen levels span the peak on both sides. Codes are rounded against the scale as it is stored.
    scales = (peaks / 7.5).clamp(min=_TINY).bfloat16()
    return ((blocks / scales).round().clamp(-8, 7) + 8).to(torch.uint8), scales


def _int4_with_zero(blocks: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # The levels span the block's range, stretched to take in zero. Dividing first keeps the span finite.
    low, high = blocks.amin(3, keepdim=True).clamp(max=0), blocks.amax(3, keepdim=True).clamp(min=0)
    scales = (high / 15 - low / 15).clamp(min=_TINY).bfloat16()
    zeros = (-low / scales).round().clamp(0, 15)
    return ((blocks / scales).round() + zeros).clamp(0, 15).to(torch.uint8), scales, zeros.to(torch.uint8)


def _nvfp4(blocks: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # The second scale gives the matrix's peak the largest scale, 448, and the largest code, 6.
    second = (peaks.amax((0, 2), keepdim=True) / (6 * FP8_MAX)).clamp(min=_TINY)
    scales = (peaks / (6 * second)).clamp(_LEAST_E4M3, FP8_MAX).to(torch.float8_e4m3fn)
    return _e2m1_codes(_nearest_e2m1(blocks.abs() / second / scales.float()), blocks), scales, second


def _mxfp4(blocks: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
    # This scale puts the peak in [4, 8), past e2m1's 6. Twice it clips nothing but is coarser: the closer one wins.
    exponents = ((peaks.view(torch.int32) >> 23) - 2).clamp(min=1)
    sizes = blocks.abs() / (exponents << 23).view(torch.float32)
    fine, coarse = _nearest_e2m1(sizes), _nearest_e2m1(sizes / 2)
    errors = [(values - sizes).square().sum(3, keepdim=True) for values in (fine, 2 * coarse)]
    doubled = (errors[1] < errors[0]) & (exponents < 252)  # beyond that, the peak would round to infinity
    return _e2m1_codes(torch.where(doubled, coarse, fine), blocks), (exponents + doubled).to(torch.uint8)


def _e2m1_codes(values: Tensor, signs: Tensor) -> Tensor:
    codes = torch.minimum(torch.minimum(2 * values, values + 2), values / 2 + 4)  # 0, ½, 1, 1½, 2, 3, 4, 6 to 0...7
    return codes.to(torch.uint8) | signs.signbit().to(torch.uint8) << 3


def _nearest_e2m1(sizes: Tensor) -> Tensor:
    steps = torch.where(sizes < 2, 0.5, torch.where(sizes < 4, 1.0, 2.0))
    return ((sizes / steps).round() * steps).clamp(max=6)
