"""The least time of each launch of a GPU program, and what sets it. Work is counted for uniform routing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from moec.ir.problem import Kind, Problem
from moec.ir.target import Target

_LATENCY_BOUND = 4  # a launch that takes this many floors spends its time starting and waiting


@dataclass(frozen=True)
class Roofline:
    """Microseconds at the target's rates."""

    weights: float = 0.0  # to read those of the experts that are hit, or to write their gradients
    activations: float = 0.0  # to read and write everything else, once
    compute: float = 0.0

    def __add__(self, other: Roofline) -> Roofline:
        return Roofline(
            self.weights + other.weights, self.activations + other.activations, self.compute + other.compute
        )

    @property
    def floor(self) -> float:
        return max(self.weights + self.activations, self.compute)

    def bound(self, predicted: float) -> str:
        if predicted > _LATENCY_BOUND * self.floor:
            return "latency"
        return "compute" if self.floor == self.compute else "memory"


def launch_rooflines(launches: Sequence[Sequence[Problem]], target: Target, tokens: int) -> list[Roofline]:
    spread = Counter(problem for problems in launches for problem in problems)

    def of(problem: Problem) -> Roofline:
        # Dependences may put a problem's products in several launches, of which each has only its part.
        return _roofline(problem, target, tokens, 1 / max(1, min(spread[problem], len(problem.products))))

    return [sum(map(of, problems), Roofline()) for problems in launches]


def layer_floor(launches: Sequence[Roofline]) -> float:
    """That of a perfectly fused layer, which writes no intermediate."""
    total = sum(launches, Roofline())
    return max(total.weights, total.compute)


def _roofline(problem: Problem, target: Target, tokens: int, share: float) -> Roofline:
    routing, size = problem.routing, problem.dtype.size
    slots = tokens * routing.top_k * routing.experts / routing.choices
    weights = elements = flops = 0.0
    for one in problem.products:
        rows, matrix = slots if one.grouped else tokens, one.cols * one.depth * one.accumulators
        matrices = routing.experts if problem.kind == Kind.outer else routing.experts_hit(tokens)
        weights += (matrices if one.grouped else 1) * matrix * one.weight_bytes(problem.dtype)
        flops += 2 * rows * matrix / (2 if one.fp8_depth else 1)  # tensor cores multiply FP8 twice as fast
        read = (tokens if problem.kind == Kind.gather_gemm else rows) * one.depth
        written = (tokens if problem.combines else rows) * one.cols
        elements += read / (size if one.fp8_depth else 1) + written / (size if problem.quantises else 1)
    if problem.combines and not problem.products:
        elements = (slots + tokens) * problem.cols
    elif problem.kind in (Kind.map, Kind.row):
        elements = (slots if problem.per_row else tokens) * problem.cols * (problem.reads + problem.writes)
    elif problem.kind == Kind.quantize:
        elements = (slots if problem.per_row else tokens) * problem.cols * (1 + 1 / size)
    byte, flop = 1e6 * share / target.bandwidth, 1e6 * share / target.flops
    return Roofline(weights * byte, elements * size * byte, flops * flop)
