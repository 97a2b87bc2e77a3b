"""Rounding weights to a packed format. Each weight goes to the nearest code, with no calibration."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from moec.errors import InputError
from moec.ir.dtype import F8, U8
from moec.ir.formats import FORMATS, FP8_MAX, Format
from moec.spec import LayerSpec

_PIECE = 2**18  # elements worked on at a time, so that the fp32 copies stay small
_TINY = torch.finfo(torch.float32).tiny


def format_named(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise InputError(f"unknown weight format {name!r}; the formats are {', '.join(FORMATS)}")
    return FORMATS[name]


def packed_formats(spec: LayerSpec) -> dict[str, Format]:
    """The format of each of the op's keywords that the spec packs."""
    keywords = [scale.removesuffix("_scale") for scale in spec.scales]
    return {key: FORMATS[spec.shared_weights if key.startswith("shared") else spec.weights] for key in keywords}


def scale_dtype(form: Format) -> torch.dtype:
    """The dtype that the format's scales are published in."""
    return torch.uint8 if form.scale_dtype == U8 else torch.float32 if form.dtype == F8 else torch.bfloat16


def row_pieces(rows: int, columns: int, multiple: int, device: torch.device) -> Iterator[slice]:
    """Runs of rows that are cheap to copy. Each starts at a multiple of `multiple`."""
    elements = _PIECE if device.type == "cpu" else 16 * _PIECE  # a GPU pays for each launch
    step = max(1, elements // (max(columns, 1) * multiple)) * multiple
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


@torch.no_grad()
def pack(weight: Tensor, name: str, stacked: bool = False) -> tuple[Tensor, Tensor]:
    """Matrices [..., out, in] as codes and scales. With `stacked`, each is `g`'s rows over `u`'s, blocked apart."""
    form = format_named(name)
    if weight.dim() < 2 or not weight.is_floating_point() or weight.element_size() < 2 or not weight.numel():
        raise InputError(f"only unquantised matrices can be packed, not {weight.dtype} of shape {list(weight.shape)}")
    if stacked:
        if weight.shape[-2] % 2:
            raise InputError(f"stacked matrices have an even number of rows, not {weight.shape[-2]}")
        codes, scales = pack(weight.unflatten(-2, (2, -1)), name)
        return codes.flatten(-3, -2), scales.flatten(-3, -2)
    *leading, rows, columns = weight.shape
    height, width = form.block_of(columns)
    if form.per_byte > 1 and columns % width:
        raise InputError(f"{name} packs groups of {width}, which do not divide rows of {columns}")
    codes = weight.new_empty((*leading, *form.stored_shape(rows, columns)), dtype=form.dtype.to_torch())
    scales = weight.new_empty((*leading, *form.scale_shape(rows, columns)), dtype=scale_dtype(form))
    if not weight.is_meta:
        _fill(form, weight, codes, scales, height)
    return codes, scales


def pack_all(spec: LayerSpec, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The op's keywords, with the weights that the spec packs replaced by codes, and their scales added."""
    packed = dict(tensors)
    for keyword, form in packed_formats(spec).items():
        if keyword in tensors:
            packed[keyword], packed[f"{keyword}_scale"] = pack(tensors[keyword], form.name, keyword.endswith("gate_up"))
    return packed


def random_codes(codes: Tensor, form: Format, generator: torch.Generator | None = None) -> None:
    """Fill packed matrices, one at a time, with the codes of values that are uniform over the format's range."""
    for matrix in codes.view(-1, *codes.shape[-2:]):
        values = matrix.new_empty((len(matrix), matrix.shape[1] * form.per_byte), dtype=torch.float32)
        matrix.copy_(pack(values.uniform_(-6, 6, generator=generator), form.name)[0])


def _fill(form: Format, weight: Tensor, codes: Tensor, scales: Tensor, height: int) -> None:
    if weight.dim() > 2:
        for matrix in zip(weight, codes, scales, strict=True):
            _fill(form, *matrix, height)
        return
    for rows in row_pieces(len(weight), weight.shape[1], height, weight.device):
        codes[rows], scales[rows.start // height : -(-rows.stop // height)] = _round(form, weight[rows].float())


def _round(form: Format, values: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = values.shape
    height, width = form.block_of(columns)
    blocks = pad(values, (0, -columns % width, 0, -rows % height)).unflatten(1, (-1, width)).unflatten(0, (-1, height))
    peaks = blocks.abs().amax((1, 3), keepdim=True)
    if not peaks.isfinite().all():
        raise InputError(f"the weights hold a NaN or an infinity, which {form.name} cannot scale")
    codes, scales = {"mxfp4": _mxfp4, "int4": _int4}.get(form.name, _fp8)(blocks, peaks)
    codes = codes.flatten(2).flatten(0, 1)[:rows, :columns]
    return codes if form.per_byte == 1 else codes[:, 0::2] | codes[:, 1::2] << 4, scales[:, 0, :, 0]


def _fp8(blocks: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
    scales = (peaks / FP8_MAX).clamp(min=_TINY)
    return (blocks / scales).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn), scales


def _int4(blocks: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
    # The sixteen levels span the peak on both sides. Codes are rounded against the scale as it is stored.
    scales = (peaks / 7.5).clamp(min=_TINY).bfloat16()
    return ((blocks / scales).round().clamp(-8, 7) + 8).to(torch.uint8), scales


def _mxfp4(blocks: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
    # This scale puts the peak in [4, 8), past e2m1's 6. Twice it clips nothing but is coarser: the closer one wins.
    exponents = ((peaks.view(torch.int32) >> 23) - 2).clamp(min=1)
    sizes = blocks.abs() / (exponents << 23).view(torch.float32)
    fine, coarse = _nearest_e2m1(sizes), _nearest_e2m1(sizes / 2)
    errors = [(values - sizes).square().sum(3, keepdim=True) for values in (fine, 2 * coarse)]
    doubled = (errors[1] < errors[0]) & (exponents < 252)  # beyond that, the peak would round to infinity
    values = torch.where(doubled, coarse, fine)
    codes = torch.minimum(torch.minimum(2 * values, values + 2), values / 2 + 4)  # 0, ½, 1, 1½, 2, 3, 4, 6 to 0...7
    return codes.to(torch.uint8) | blocks.signbit().to(torch.uint8) << 3, (exponents + doubled).to(torch.uint8)


def _nearest_e2m1(sizes: Tensor) -> Tensor:
    steps = torch.where(sizes < 2, 0.5, torch.where(sizes < 4, 1.0, 2.0))
    return ((sizes / steps).round() * steps).clamp(max=6)
