"""The rest of a model: its tensors as they are, and its quantised matrices decoded."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from moec.checkpoints.files import Checkpoint
from moec.checkpoints.matrix import Matrix, scale_names
from moec.ir.dtype import F8
from moec.ir.formats import FORMATS


def dense_tensors(checkpoint: Checkpoint, names: Iterable[str], dtype: torch.dtype) -> dict[str, Callable[[], Tensor]]:
    """A function that reads each, under the name that it would have in an unquantised checkpoint."""
    found, used = {}, set()
    for name in names:
        stem, _, end = name.rpartition(".")
        if end == "weight_packed" or (end == "weight" and checkpoint.outline(name).element_size() == 1):
            found[f"{stem}.weight"] = partial(_decoded, checkpoint, name, dtype)
            used |= {*scale_names(name), f"{stem}.weight_shape"}
        elif end in ("weight_zero_point", "weight_g_idx", "weight_global_scale"):
            raise checkpoint.error(name, "belongs to a format that moec lacks")
        else:
            found[name] = partial(_copied, checkpoint, name)
    return {name: read for name, read in found.items() if name not in used}


def _copied(checkpoint: Checkpoint, name: str) -> Tensor:
    tensor = checkpoint.view(name)
    if tensor.is_floating_point() and tensor.element_size() == 1:
        raise checkpoint.error(name, f"is {tensor.dtype}, in no layout that moec knows")
    checkpoint.note_copy(tensor.nbytes, tensor.nbytes)
    return tensor.clone()


def _decoded(checkpoint: Checkpoint, name: str, dtype: torch.dtype) -> Tensor:
    """The format is told by the tensors, since a model's matrices need not share one."""
    stored, scale = checkpoint.outline(name), checkpoint.outline(checkpoint.require(*scale_names(name)))
    if stored.dim() != 2:
        raise checkpoint.error(name, f"is quantised, and of shape {list(stored.shape)}, which is no matrix's")
    rows, columns = stored.shape
    if stored.dtype == torch.float8_e4m3fn:
        fitting = (
            form for form in FORMATS.values() if form.dtype == F8 and form.scale_shape(rows, columns) == scale.shape
        )
        weights = next(fitting, FORMATS["fp8"]).name
    else:
        weights, columns = "int4" if stored.dtype == torch.int32 else "mxfp4", 2 * stored.element_size() * columns
    made = torch.empty(rows, columns, dtype=dtype, device="cpu")
    Matrix.open(checkpoint, name, weights, (rows, columns)).copy_to(made)
    return made
