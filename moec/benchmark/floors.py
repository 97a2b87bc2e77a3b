"""The two halves of a floor: the work that a call must do, and the rates that the device reaches."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from moec import torch_private
from moec.benchmark.result import INFERENCE, Rates, Work
from moec.ir.formats import FORMATS
from moec.spec import LayerSpec
from moec.tuning.timing import Timer

# The bytes of a pass over memory, and the side of a product that are large enough to reach a device's rates.
_PROBES = {"cuda": (2**30, 8192), "cpu": (2**29, 768)}
_ROUNDS, _ROW = 7, 4096


def count_work(
    spec: LayerSpec, scope: str, routings: Sequence[Tensor], element_bytes: int, phase: str = INFERENCE
) -> Work:
    """The mean over calls, each given by its ids [T, k]. The router's FLOPs are left out, as is usual."""
    routed = [ids[ids < spec.experts] for ids in routings]
    hit = statistics.fmean(len(ids.unique()) for ids in routed)
    slots = statistics.fmean(len(ids) for ids in routed)
    tokens, hidden = len(routings[0]), spec.hidden
    expert = (2 + spec.gated) * spec.routed_width * spec.intermediate
    weights, elements = [(hit * expert, spec.weights)], 2.0 * tokens * hidden
    flops, between = 2 * slots * expert, slots * (spec.intermediate + spec.routed_width)
    if spec.latent:
        weights.append((2 * hidden * spec.latent, "model"))
        flops, between = flops + 4 * tokens * hidden * spec.latent, between + 2 * tokens * spec.latent
    shared = (2 + spec.shared_gated) * hidden * spec.shared * (scope == "layer")
    if scope == "layer":
        weights += [(shared, spec.shared_weights), (spec.choices * hidden, "model")]
        flops += 2 * tokens * shared
        between += tokens * spec.shared
    elements += sum(count for count, name in weights if name not in FORMATS)
    packed = sum(count * FORMATS[name].bytes for count, name in weights if name in FORMATS)
    if phase != INFERENCE:  # the pre-activations are written by one phase and read by the other
        between += slots * (1 + spec.gated) * spec.intermediate / 2
    if phase == "backward":  # each product has two gradients, and so each weight is read once and written once
        flops, elements = 2 * flops, 2 * elements - tokens * hidden
        flops -= 2 * slots * expert * (spec.weights in FORMATS)  # but packed weights are frozen
        flops -= 2 * tokens * shared * (spec.shared_weights in FORMATS)
    return Work(flops, elements * element_bytes + packed, 2 * between * element_bytes, hit)


@functools.cache
def measure_rates(device: torch.device, dtype: torch.dtype) -> Rates:
    """`dtype` is that of the products' operands."""

    def seconds(work: Callable[[], object]) -> float:
        sample = Timer(device).prepare(lambda _: work(), [{}])
        times = [sample() for _ in range(_ROUNDS)]
        return min(times) if device.type == "cpu" else statistics.median(times)  # other processes only ever add time

    size, side = _PROBES[device.type]
    source = torch.rand(size // 4, device=device)

    def bandwidth() -> float:
        if device.type == "cpu":
            # A layer hardly writes, and a CPU reads faster than it copies. Which reader is faster depends on the BLAS.
            matrix = source.view(-1, _ROW)
            return size / min(seconds(lambda: matrix @ source[:_ROW]), seconds(source.sum))
        # Not `copy_`, which a graph may hand to the copy engines: a layer's bytes move through a kernel.
        copy = torch.empty_like(source)
        return 2 * size / seconds(lambda: torch.neg(source, out=copy))

    def product_rate(kind: torch.dtype) -> float:
        if kind == torch.float8_e4m3fn:
            a, b = torch.randn(2, side, side, device=device).to(kind)
            one = torch.ones((), device=device)
            return 2 * side**3 / seconds(lambda: torch_private.fp8_product(a, b.T, one))
        a, b, product = torch.randn(3, side, side, dtype=kind, device=device)
        return 2 * side**3 / seconds(lambda: torch.mm(a, b.T, out=product))

    # A CPU with no 16-bit products is many times faster on widened operands.
    kinds = {dtype, torch.float32} if device.type == "cpu" else {dtype}
    return Rates(
        bandwidth=bandwidth(),
        flops=max(map(product_rate, kinds)),
        launch=seconds(lambda: torch_private.spin_gpu(0)) if device.type == "cuda" else 0.0,
    )
