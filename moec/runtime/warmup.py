"""`moec.warmup`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from moec.errors import InputError
from moec.ir.dtype import DType
from moec.runtime import call, layout
from moec.runtime.compiled import CompiledLayer
from moec.runtime.definition import decode
from moec.runtime.devices import default_device, resolve_target
from moec.scheduling.shape import bucket


def warmup(
    model: CompiledLayer | nn.Module,
    max_tokens: int = 8192,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    **tensors: Tensor,
) -> int:
    """Build, in parallel, every kernel that calls of up to `max_tokens` tokens need. Gives the number of launch plans.

    A module is warmed for its own weights, and equal layers share kernels. An op is warmed for `tensors`, the
    keywords of one call with `x` among them, or else for contiguous tensors of `dtype` (bfloat16) on `device`.
    """
    if not isinstance(max_tokens, int) or max_tokens < 1:
        raise InputError(f"max_tokens must be a whole number of at least 1, not {max_tokens!r}")
    if not isinstance(model, CompiledLayer | nn.Module):
        raise InputError(f"warmup takes an op, a layer or a model, not {type(model).__name__}")
    if isinstance(model, nn.Module):
        kinds = list(dict.fromkeys(_module_kinds(model)))
    elif tensors:
        kinds = [_kind(model, "experts" if "gates" in tensors else "forward", tensors)]
    else:
        kinds = [_usual_kind(model, dtype or torch.bfloat16, device)]
    if not kinds:
        raise InputError(f"{type(model).__name__} holds no moec layer; call moec.patch on it first")
    counts = [1 << n for n in range(bucket(max_tokens).bit_length())]
    needed = list(
        dict.fromkeys((kind, decode(kind.definition).bucket(n, kind.entry)) for kind in kinds for n in counts)
    )
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        # The passes hold the interpreter's lock and the compilers mostly do not, so one feeds the others.
        plans = ((kind, call.cached_plan(kind, size)) for kind, size in needed)
        builds = [pool.submit(plan.executable.build) for kind, plan in plans if not decode(kind.definition).simulate]
        for build in builds:
            build.result()
    return len(needed)


def _kind(op: CompiledLayer, entry: str, tensors: dict[str, Tensor]) -> call.Kind:
    if "x" not in tensors:
        raise InputError("warmup needs `x` beside the other tensors of a call")
    arguments = op.arguments(entry, {"x": tensors["x"], **tensors})
    call.output_types(*arguments)
    return call.kind_of(*arguments)


def _usual_kind(op: CompiledLayer, dtype: torch.dtype, device: torch.device | str | None) -> call.Kind:
    asked, model = op.definition, DType.from_torch(dtype)
    if model is None or not model.computes:
        raise InputError(f"moec computes in bfloat16, float16 or float32, not {dtype}")
    if "hash_table" in asked.graph().inputs:
        raise InputError("kernels depend on the size of `hash_table`, so pass warmup the tensors of one call")
    target = resolve_target(asked.target, default_device(device, asked.target, asked.simulate), asked.simulate)
    layouts = tuple(sorted(layout.usual_layouts(asked.graph(), model).items()))
    return call.Kind(asked.encode(), "forward", layouts, target, dtype == torch.float32 and call.allows_tf32())


def _module_kinds(module: Any) -> Iterator[call.Kind]:
    if not hasattr(module, "moec_call"):
        for child in module.children():
            yield from _module_kinds(child)
        return
    weight = max(module.parameters(), key=Tensor.numel)
    if weight.is_meta:
        raise InputError(f"{type(module).__name__} has its weights on the meta device, so their layout is not known")
    spec = getattr(module, "_moec", module).spec
    op, entry, tensors = module.moec_call(weight.new_zeros(2, spec.hidden))
    yield _kind(op, entry, tensors)
    if "gates" in tensors:  # a model's own router may give them in either dtype
        yield _kind(op, entry, tensors | {"gates": tensors["gates"].to(weight.dtype)})
