"""`moec.warmup`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from moec.runtime import call, kinds
from moec.runtime.compiled import CompiledLayer
from moec.runtime.definition import Plan, decode
from moec.runtime.devices import default_device, resolve_target


def warmup(
    model: CompiledLayer | nn.Module,
    max_tokens: int = 8192,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    entries: Sequence[str] = (),
    backward: bool = False,
    **tensors: Tensor,
) -> int:
    """Build, in parallel, every kernel that calls of up to `max_tokens` tokens need. Gives the number of launch plans.

    A module is warmed for its own weights, and equal layers share kernels. An op is warmed for `tensors`, the
    keywords of one call with `x` among them, or else for contiguous tensors of `dtype` (bfloat16) on `device`.
    `entries` names further entry points, such as "route". `backward` adds the kernels of a training step.
    """
    found: dict[call.Kind, int] = {}
    for example in kinds.examples(model, tensors, dtype, backward=backward):
        asked, place = example.op.definition, example.tensors["x"].device
        if place.type == "meta":
            place = default_device(device, asked.target, asked.simulate)
        target = resolve_target(asked.target, place, asked.simulate)
        found |= dict.fromkeys(kinds.of(example, target, entries, backward), example.reach)
    needed = [(kind, size) for kind in found for size in kinds.buckets(kind, 1, max_tokens, found[kind])]
    plans = ((kind, call.kernels_for(kind, size)) for kind, size in needed)
    with call.building(asked.backend, target):
        build_plans(plan for kind, plan in plans if isinstance(plan, Plan) and not decode(kind.definition).simulate)
    return len(needed)


def build_plans(plans: Iterable[Plan]) -> None:
    """Pass a generator: the passes hold the interpreter's lock and the compilers mostly do not, so they overlap."""
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        for build in [pool.submit(plan.executable.build) for plan in plans]:
            build.result()
    finally:
        pool.shutdown(cancel_futures=True)  # an error or a Ctrl-C does not wait for the rest
