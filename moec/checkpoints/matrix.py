"""One weight matrix of a checkpoint, in any published spelling, and its copy into another format or a shard."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from moec.checkpoints.files import Checkpoint
from moec.checkpoints.packing import pack, row_pieces
from moec.errors import InputError
from moec.ir.dtype import F8, U8
from moec.ir.formats import FORMATS, Format
from moec.ir.interpret import dequantize

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_FOUR_BIT = {"mxfp4": (torch.uint8, torch.int8, torch.float4_e2m1fn_x2), "int4": (torch.int32, torch.uint8)}


def weight_names(stem: str) -> tuple[str, ...]:
    return f"{stem}.weight", f"{stem}.weight_packed", f"{stem}_blocks", stem


def scale_names(weight: str) -> tuple[str, ...]:
    if weight.endswith((".weight", ".weight_packed")):
        return tuple(f"{weight.rpartition('.')[0]}.{end}" for end in ("weight_scale_inv", "weight_scale", "scale"))
    if weight.endswith("_blocks"):
        return (f"{weight.removesuffix('_blocks')}_scales",)
    return f"{weight}_scale_inv", f"{weight}_scale"


@dataclass(frozen=True)
class Matrix:
    """[rows, columns] weights: a whole tensor, or the part of it that `select` picks from its codes and its scales."""

    checkpoint: Checkpoint
    weight: str
    scale: str | None
    form: Format | None
    rows: int
    columns: int
    select: Callable[[Tensor], Tensor] = lambda tensor: tensor

    @classmethod
    def open(
        cls, checkpoint: Checkpoint, name: str, weights: str, shape: Sequence[int], stacked: bool = False
    ) -> Matrix:
        """Check that `name` holds matrices of `shape` in the format `weights`. `stacked` is as for `pack`."""
        *leading, rows, columns = shape
        form, stored = FORMATS.get(weights), checkpoint.outline(name)
        dtypes = FLOATS if form is None else _FOUR_BIT.get(weights, (torch.float8_e4m3fn,))
        if stored.dtype not in dtypes:
            raise checkpoint.error(
                name, f"is {stored.dtype}, but by the config it is {weights if form else 'unquantised'}"
            )
        if form is None:
            expect_shape(checkpoint, name, shape)
            return cls(checkpoint, name, None, None, rows, columns)
        grouped = (
            (columns // 32, 16) if name.endswith("_blocks") else (columns // form.per_byte // stored.element_size(),)
        )
        expect_shape(checkpoint, name, (*leading, rows, *grouped))
        scale, halves = checkpoint.require(*scale_names(name)), 2 if stacked else 1
        height, width = form.scale_shape(rows // halves, columns)
        expect_shape(checkpoint, scale, (*leading, halves * height, width))
        allowed = (torch.uint8,) if form.scale_dtype == U8 else FLOATS
        if (dtype := checkpoint.outline(scale).dtype) not in (*allowed, torch.float8_e8m0fnu):
            raise checkpoint.error(scale, f"is {dtype}, and scales of {weights} are {' or '.join(map(str, allowed))}")
        return cls(checkpoint, name, scale, form, rows, columns)

    def part(self, select: Callable[[Tensor], Tensor], rows: int, columns: int) -> Matrix:
        return replace(self, select=lambda tensor: select(self.select(tensor)), rows=rows, columns=columns)

    def codes(self) -> Tensor:
        """In the op's dtype and shape."""
        stored = self.checkpoint.view(self.weight)
        stored = stored.flatten(-2) if self.weight.endswith("_blocks") else stored
        return self.select(stored.view(self.form.dtype.to_torch()) if self.form else stored)

    def scales(self) -> Tensor:
        assert self.form and self.scale
        stored = self.select(self.checkpoint.view(self.scale))
        return stored.view(torch.uint8) if self.form.scale_dtype == U8 else stored.to(self.scale_dtype())

    def scale_dtype(self) -> torch.dtype:
        """Of scales that are floating-point numbers."""
        stored = self.checkpoint.outline(self.scale or "").dtype
        return stored if stored in FLOATS else torch.float32

    def converts_exactly(self, form: Format | None) -> bool:
        """Whether the same codes serve in that format: a smaller FP8 block repeats its larger one's scale."""
        if self.form is None or form is None or self.form == form:
            return self.form == form
        return self.form.dtype == form.dtype == F8 and 1 < form.block[0] < self.form.block[0]

    def copy_to(
        self, codes: Tensor, scales: Any = None, *, form: Format | None = None, top: int = 0, left: int = 0
    ) -> None:
        """Fill `codes` and `scales` with the weights from row `top` and column `left` on, and zeros beyond the last."""
        columns = codes.shape[1] * (form.per_byte if form else 1)
        height = form.block[0] if form else 1
        for rows in row_pieces(
            len(codes), self.columns, max(height, self.form.block[0] if self.form else 1), codes.device
        ):
            window = range(top + rows.start, top + rows.stop), range(left, left + columns)
            if self.converts_exactly(form):
                piece, scale = self._window(*window, form)
            else:
                piece, scale = self._converted(*window, form, codes.device)
            codes[rows] = piece
            if form:
                scales[rows.start // height : -(-rows.stop // height)] = scale
            self.checkpoint.note_copy(self.codes()[:1].nbytes * len(window[0]), piece.nbytes)

    def _window(self, rows: range, columns: range, form: Format | None) -> tuple[Tensor, Any]:
        """The stored codes there, and their scales for each block of `form`. It starts at the corner of one."""
        per_byte = form.per_byte if form else 1
        piece = self.codes()[rows.start : rows.stop, columns.start // per_byte : columns.stop // per_byte]
        if piece.shape != (shape := (len(rows), len(columns) // per_byte)):
            padded = piece.new_full(shape, 0x88 if form and form.name == "int4" else 0)  # codes for zero
            padded[: piece.shape[0], : piece.shape[1]] = piece
            piece = padded
        if form is None or self.form is None:
            return piece, None
        sizes = zip(
            (rows, columns),
            form.block_of(len(columns)),
            self.form.block_of(self.columns),
            (self.rows, self.columns),
            strict=True,
        )
        at = [
            torch.arange(run.start, run.stop, new, device="cpu").clamp(max=end - 1) // old
            for run, new, old, end in sizes
        ]
        return piece, self.scales()[at[0][:, None], at[1]]

    def _converted(self, rows: range, columns: range, form: Format | None, device: torch.device) -> tuple[Tensor, Any]:
        # Decoding starts at the corner of a stored block.
        height, width = self.form.block_of(self.columns) if self.form else (1, 1)
        above, before = rows.start % height, columns.start % width
        after = -columns.stop % width if self.form and self.form.per_byte > 1 else 0
        whole = range(rows.start - above, rows.stop), range(columns.start - before, columns.stop + after)
        values, scales = self._window(*whole, self.form)
        values = dequantize(self.form.name, values.to(device), scales.to(device)) if self.form else values.to(device)
        values = values[above:, before : before + len(columns)]
        try:
            return pack(values, form.name) if form else (values, None)
        except InputError as error:
            raise self.checkpoint.error(self.weight, f"cannot be packed: {error}") from None


def expect_shape(checkpoint: Checkpoint, name: str, shape: Sequence[int]) -> None:
    if (found := list(checkpoint.outline(name).shape)) != list(shape):
        raise checkpoint.error(name, f"has shape {found}, and the model needs {list(shape)}")
