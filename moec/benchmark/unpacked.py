"""Packed weights in the model's dtype, for a peer that lacks their format."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from moec.benchmark.peers.base import Arguments, Setting
from moec.checkpoints.packing import packed_formats
from moec.ir.interpret import dequantize


def unpacked(setting: Setting, call: Arguments, keywords: Collection[str]) -> Arguments:
    """The call with these weights dequantised, and without their scales."""
    plain, formats = dict(call), packed_formats(setting.spec)
    for key in call.keys() & keywords:
        parts = [plain.pop(key + part.suffix) for part in formats[key].parts]
        options = formats[key].name, key.endswith("gate_up"), setting.dtype
        plain[key] = setting.once(_dequantized, call[key], parts, *options)
    return plain


def _dequantized(codes: Tensor, parts: list[Tensor], name: str, stacked: bool, dtype: torch.dtype) -> Tensor:
    # A matrix at a time, to keep the fp32 copies small. Each half of a stacked matrix has blocks of its own.
    count = codes.shape[:-2].numel() * (1 + stacked)
    matrices = zip(*(it.reshape(count, -1, it.shape[-1]) for it in (codes, *parts)), strict=True)
    return torch.cat([dequantize(name, *each).to(dtype) for each in matrices]).unflatten(0, codes.shape[:-1])
