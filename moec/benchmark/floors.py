"""The two halves of a floor: the work that a call must do, and the rates that the device reaches."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from moec.benchmark.result import INFERENCE, Rates, Work
from moec.spec import LayerSpec
from moec.tuning.timing import Timer

# The bytes of a copy and the side of a product that are large enough to reach a device's rates.
_PROBES = {"cuda": (2**30, 8192), "cpu": (2**28, 768)}
_ROUNDS = 7


def count_work(
    spec: LayerSpec, scope: str, routings: Sequence[Tensor], element_bytes: int, phase: str = INFERENCE
) -> Work:
    """The mean over calls, each given by its ids [T, k]. The router's FLOPs are left out, as is usual."""
    routed = [ids[ids < spec.experts] for ids in routings]
    hit = statistics.fmean(len(ids.unique()) for ids in routed)
    slots = statistics.fmean(len(ids) for ids in routed)
    tokens, hidden = len(routings[0]), spec.hidden
    expert = (2 + spec.gated) * hidden * spec.intermediate
    elements = hit * expert + 2 * tokens * hidden
    flops, between = 2 * slots * expert, slots * (spec.intermediate + hidden)
    if scope == "layer":
        shared = (2 + spec.shared_gated) * hidden * spec.shared
        elements += spec.choices * hidden + shared
        flops += 2 * tokens * shared
        between += tokens * spec.shared
    if phase != INFERENCE:  # the pre-activations are written by one phase and read by the other
        between += slots * (1 + spec.gated) * spec.intermediate / 2
    if phase == "backward":  # each product has two gradients, and so each weight is read once and written once
        flops, elements = 2 * flops, 2 * elements - tokens * hidden
    return Work(flops, elements * element_bytes, 2 * between * element_bytes, hit)


@functools.cache
def measure_rates(device: torch.device, dtype: torch.dtype) -> Rates:
    def seconds(work: Callable[[], object]) -> float:
        sample = Timer(device).prepare(lambda _: work(), [{}])
        return statistics.median(sample() for _ in range(_ROUNDS))

    size, side = _PROBES[device.type]
    source = torch.randn(size // 4, device=device)
    copy = torch.empty_like(source)

    def product_rate(kind: torch.dtype) -> float:
        a, b, product = torch.randn(3, side, side, dtype=kind, device=device)
        return 2 * side**3 / seconds(lambda: torch.mm(a, b.T, out=product))

    # A CPU with no 16-bit products is many times faster on widened operands.
    kinds = {dtype, torch.float32} if device.type == "cpu" else {dtype}
    return Rates(
        # Not `copy_`, which a graph may hand to the copy engines: a layer's bytes move through a kernel.
        bandwidth=2 * size / seconds(lambda: torch.neg(source, out=copy)),
        flops=max(map(product_rate, kinds)),
        launch=seconds(lambda: torch.cuda._sleep(0)) if device.type == "cuda" else 0.0,
    )
