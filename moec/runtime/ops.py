"""The torch ops. Each takes (definition, signature, tensors), as `moec.runtime.call.run` does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moec.runtime.call import output_types, run

_library = torch.library.Library("moec", "DEF")


def _fake(definition: str, signature: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in output_types(definition, signature, tensors)]


# A Python autograd kernel costs more host time than a decode step's launches, so a call that needs no gradient
# goes to `infer`, which has none.
for _name in ("infer", "forward"):
    _library.define(f"{_name}(str definition, str signature, Tensor[] tensors) -> Tensor[]")
    _library.impl(_name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"moec::{_name}", _fake, lib=_library)


@torch.library.custom_op("moec::backward", mutates_args=())
def _backward(gradient: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    raise NotImplementedError("moec has no backward kernels: its layers serve inference only")


# Tracing succeeds, so that torch.compile can run the forward of a layer whose weights require gradients.
_backward.register_fake(lambda gradient, tensors: [torch.empty_like(tensor) for tensor in tensors])


def _save(ctx: Any, inputs: tuple[str, str, list[Tensor]], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[2])


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[None, None, list[Tensor | None]]:
    found = _backward(gradients[-1], list(ctx.saved_tensors))
    return None, None, [gradient if gradient.is_floating_point() else None for gradient in found]


torch.library.register_autograd("moec::forward", _differentiate, setup_context=_save, lib=_library)

infer, forward = torch.ops.moec.infer.default, torch.ops.moec.forward.default
