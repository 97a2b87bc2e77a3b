"""The rest of a model: its tensors as they are, and its quantised matrices decoded."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from moec.checkpoints.files import Checkpoint
from moec.checkpoints.matrix import Matrix
from moec.checkpoints.spellings import KNOWN, UNUSED, Stored, beside, expect_shape, part_names
from moec.errors import SpecError
from moec.ir.formats import FORMATS, SCALE, ZERO_POINT
from moec.spec.quantizers import INT8, Module, Scheme, lacks

# These say that a matrix is quantised, or that it is scaled in a way that moec does not know.
_TELLING = ("qzeros", "g_idx", "pre_quant_scale")


def dense_tensors(checkpoint: Checkpoint, names: Iterable[str], dtype: torch.dtype) -> dict[str, Callable[[], Tensor]]:
    """A function that reads each, under the name that it would have in an unquantised checkpoint.

    A matrix is checked only as it is read, since the model may have no use for it, as for multi-token prediction.
    """
    found: dict[str, Callable[[], Tensor]] = {}
    used, names, method = set(), list(names), checkpoint.quantization.method
    for name in filter(partial(is_quantised, checkpoint), names):
        found[f"{name.rpartition('.')[0]}.weight"] = partial(decoded, checkpoint, name, dtype)
        used |= set(beside(name, KNOWN))
    for name in names:
        end = name.rpartition(".")[2]
        if name in used or (method and end in UNUSED):
            continue
        if end in _TELLING or (end.startswith("weight_") and end in KNOWN) or (method, end) == ("awq", "scales"):
            raise checkpoint.error(name, "would change the result, and the config does not announce it")
        found[name] = partial(_copied, checkpoint, name)
    return found


def is_quantised(checkpoint: Checkpoint, name: str) -> bool:
    end = name.rpartition(".")[2]
    return end in ("weight_packed", "qweight") or (end == "weight" and checkpoint.outline(name).element_size() == 1)


def _copied(checkpoint: Checkpoint, name: str) -> Tensor:
    tensor = checkpoint.view(name)
    if tensor.is_floating_point() and tensor.element_size() == 1:
        raise checkpoint.error(name, f"is {tensor.dtype}, in no layout that moec knows")
    checkpoint.note_copy(tensor.nbytes, tensor.nbytes)
    return tensor.clone()


def decoded(checkpoint: Checkpoint, name: str, dtype: torch.dtype) -> Tensor:
    """The config gives each matrix's format, since a model's need not share one."""
    stored = checkpoint.outline(name)
    if stored.dim() != 2:
        raise checkpoint.error(name, f"is quantised, and of shape {list(stored.shape)}, which is no matrix's")
    try:
        scheme = checkpoint.quantization.scheme(Module([name.rpartition(".")[0]]))
        if scheme.weights not in ("model", INT8, *FORMATS):
            raise lacks(scheme.weights)
    except SpecError as error:
        raise SpecError(f"{checkpoint.label}: `{name}`: {error}") from None
    if scheme == Scheme():
        raise checkpoint.error(name, f"is {stored.dtype}, but by the config it is unquantised")
    if scheme.weights == INT8:
        return _int8(checkpoint, name, dtype)
    form, (rows, columns) = FORMATS[scheme.weights], stored.shape
    if scheme.packing:
        rows, columns = (8 * columns, rows) if scheme.packing == "awq" else (columns, 8 * rows)
    else:
        columns *= stored.element_size() * form.per_byte
    made = torch.empty(rows, columns, dtype=dtype, device="cpu")
    Matrix(Stored.open(checkpoint, name, form, scheme.packing, (rows, columns)), rows, columns).copy_to(made)
    return made


def _int8(checkpoint: Checkpoint, name: str, dtype: torch.dtype) -> Tensor:
    """Signed bytes, or words of four bytes that are each 128 too large. The scales' shape gives the groups."""
    codes, scale = checkpoint.view(name), checkpoint.require(*part_names(name, SCALE))
    if codes.dtype not in (torch.int8, torch.int32):
        raise checkpoint.error(name, f"is {codes.dtype}, but by the config it is {INT8}")
    if (zero := checkpoint.first(*part_names(name, ZERO_POINT))) and checkpoint.view(zero).any():
        raise checkpoint.error(zero, "would change the result, and the config does not announce it")
    values = codes.float() if codes.dtype == torch.int8 else codes.view(torch.uint8).float() - 128
    scales = checkpoint.view(scale).float()
    if scales.numel() > 1:
        groups = scales.shape[-1] if values.shape[1] % scales.shape[-1] == 0 else 1
        expect_shape(checkpoint, scale, (len(values), groups))
        scales = scales.repeat_interleave(values.shape[1] // groups, 1)
    return (values * scales).to(dtype)
