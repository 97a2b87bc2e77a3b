"""DeepSpeed's ZeRO-3, which holds a share of each parameter and gathers it around the call of its module."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


def outline(tensor: Tensor) -> Tensor:
    """Its shape and dtype, on the meta device. Outside its module's call, ZeRO leaves a parameter empty."""
    return torch.empty(getattr(tensor, "ds_shape", tensor.shape), dtype=tensor.dtype, device="meta")


def gathers(hook: Any) -> bool:
    """Whether it is one of the hooks that ZeRO puts on every module. They leave results alone."""
    return str(getattr(hook, "__module__", "")).startswith("deepspeed.runtime.zero")


@contextmanager
def suspended() -> Iterator[None]:
    """Within `zero.Init`, new tensors take the model's dtype whichever is asked for. Within this they do not."""
    zero: Any = sys.modules.get("deepspeed.runtime.zero.partition_parameters")
    if not getattr(getattr(zero, "top_level_context", None), "patched", False):
        yield
        return
    zero.shutdown_init_context()
    try:
        yield
    finally:
        zero.restore_init_context()
