"""One weight matrix of a checkpoint, and its copy into another format or a shard."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from moec.checkpoints.packing import pack, piece_height, row_pieces
from moec.checkpoints.spellings import Stored
from moec.errors import InputError
from moec.ir.formats import ZERO_POINT, Format
from moec.ir.interpret import dequantize


def half_of(tensor: Tensor, half: int, interleaved: bool) -> Tensor:
    """The rows of `g`, for 0, or of `u`."""
    return tensor[half::2] if interleaved else tensor.chunk(2)[half]


@dataclass(frozen=True)
class Matrix:
    """[rows, columns] weights: all of what is stored, or one expert's part of it, or one half of that."""

    stored: Stored
    rows: int
    columns: int
    expert: int | None = None
    transposed: bool = False
    half: int | None = None
    interleaved: bool = False

    def converts_exactly(self, form: Format | None) -> bool:
        """Whether the same codes serve in that format."""
        own = self.stored.form
        return form.refines(own) if form and own else form is own

    def _tensors(self) -> list[Tensor]:
        """The codes and each part, in the op's layout."""
        (codes, *others), form = self.stored.read(), self.stored.form
        parts = zip(others, form.parts if form else (), strict=True)
        return [
            self._select(codes),
            *(self._number(it) if part.block == (None, None) else self._select(it) for it, part in parts),
        ]

    def _select(self, tensor: Tensor) -> Tensor:
        tensor = tensor if self.expert is None else tensor[self.expert]
        tensor = tensor.T if self.transposed else tensor
        return tensor if self.half is None else half_of(tensor, self.half, self.interleaved)

    def _number(self, numbers: Tensor) -> Tensor:
        """This matrix's own, [1, 1], of numbers that halves or experts may share."""
        if self.expert is not None and numbers.numel() > 1:
            numbers = numbers.reshape(self.stored.shape[0], -1)[self.expert]
        return numbers.flatten()[(self.half or 0) % numbers.numel()].float().view(1, 1)

    def copy_to(self, codes: Tensor, *parts: Tensor, form: Format | None = None, top: int = 0, left: int = 0) -> None:
        """Fill `codes` and `parts` with the weights from row `top` and column `left` on, and zeros beyond the last."""
        own, exact = self.stored.form, self.converts_exactly(form)
        columns = range(left, left + codes.shape[1] * (form.per_byte if form else 1))
        height = max((own and own.block[0]) or 1, piece_height(form, len(codes)) if form else 1)
        held = self._tensors() if self.stored.rearranged else None
        for rows in row_pieces(len(codes), self.columns, height, codes.device):
            tensors, window = held or self._tensors(), range(top + rows.start, top + rows.stop)
            if exact:
                found = self._window(tensors, window, columns, form)
                found[-1] = 1 / found[-1] if self.stored.divides else found[-1]
            else:
                found = self._converted(tensors, window, columns, form, codes.device)
            codes[rows] = found[0]
            for target, values, part in zip(parts, found[1:], form.parts if form else (), strict=True):
                first = rows.start // (part.block[0] or len(codes))
                target[first : first + len(values)] = values if part.dtype else values.to(target.dtype)
            self.stored.checkpoint.note_copy(tensors[0][:1].nbytes * len(window), found[0].nbytes)

    def _window(self, tensors: list[Tensor], rows: range, columns: range, form: Format | None) -> list[Tensor]:
        """The stored codes there, and their parts for each block of `form`. It starts at the corner of one."""
        per_byte, own = form.per_byte if form else 1, self.stored.form
        piece = tensors[0][rows.start : rows.stop, columns.start // per_byte : columns.stop // per_byte]
        if piece.shape != (shape := (len(rows), len(columns) // per_byte)):
            offset = form and form.per_byte > 1 and not form.scale_dtype  # INT4's code for zero is 8
            padded = piece.new_full(shape, 0x88 if offset else 0)
            padded[: piece.shape[0], : piece.shape[1]] = piece
            piece = padded
        found, ends = [piece], (self.rows, self.columns)
        for stored, new, old in zip(tensors[1:], *((form.parts, own.parts) if form and own else ((), ())), strict=True):
            steps = new.block_of(len(rows), len(columns))
            down, across = (
                torch.arange(run.start, run.stop, step, device="cpu")
                for run, step in zip((rows, columns), steps, strict=True)
            )
            height, width = old.block_of(*ends)
            stored = stored if new.dtype or stored.element_size() > 1 else stored.float()  # e8m0, as a number
            values = stored[(down.clamp(max=ends[0] - 1) // height)[:, None], across.clamp(max=ends[1] - 1) // width]
            if new.suffix == ZERO_POINT:
                values[(down >= ends[0])[:, None] | (across >= ends[1])] = 8
            found.append(values)
        return found

    def _converted(
        self, tensors: list[Tensor], rows: range, columns: range, form: Format | None, device: torch.device
    ) -> list[Tensor]:
        # Decoding starts at the corner of a stored block.
        own = self.stored.form
        height, width = (side or 1 for side in own.block) if own else (1, 1)
        above, before = rows.start % height, columns.start % width
        after = -columns.stop % width if own and own.per_byte > 1 else 0
        whole = range(rows.start - above, rows.stop), range(columns.start - before, columns.stop + after)
        values, *parts = (tensor.to(device) for tensor in self._window(tensors, *whole, own))
        if self.stored.divides:  # as compressed-tensors does it, which a reciprocal would miss by a bit
            parts = [parts[0].float() / parts[1], torch.ones_like(parts[1])]
        values = (dequantize(own.name, values, *parts) if own else values)[above:, before : before + len(columns)]
        try:
            return list(pack(values, form.name)) if form else [values]
        except InputError as error:
            raise self.stored.checkpoint.error(self.stored.names[0], f"cannot be packed: {error}") from None
