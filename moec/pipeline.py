"""From a graph to a back end's tile program, with a verifier after each pass.

graph:   simplify, fold_norms
fusion:  materialise, group, describe          -> problems, from which a schedule is chosen
kernel:  lower, split_k, pack_launches
tile:    tile, and then the back end's own pipeline
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from moec.backends.cpu.pipeline import PIPELINE as CPU_PIPELINE
from moec.backends.cuda.pipeline import keeps_slowest_lane, run_pipelines
from moec.errors import IRError
from moec.ir.dtype import DType
from moec.ir.exchange import EXCHANGE_OPS
from moec.ir.graph import Graph
from moec.ir.kernel import Program, View
from moec.ir.problem import Problem
from moec.ir.schedule import Schedule
from moec.ir.target import Target
from moec.ir.tile import TileKernel
from moec.ir.verify import verify
from moec.ir.warps import WARP_BITS
from moec.passes.fusion.fuse import Fusion, fuse
from moec.passes.graph.fold_norms import fold_norms
from moec.passes.graph.simplify import simplify
from moec.passes.kernel.launches import pack_launches
from moec.passes.kernel.lower import Storage, lower
from moec.passes.kernel.split_k import split_k
from moec.passes.tile.tile import tile

Observer = Callable[[str, Graph | Program[Any]], None]


@dataclass(frozen=True)
class Lowered:
    program: Program[TileKernel]
    problems: tuple[tuple[Problem, ...], ...]  # of each launch


@lru_cache(512)
def fused(graph: Graph, sorts: bool, on_gpu: bool, model: DType, dtypes: frozenset[tuple[str, DType]]) -> Fusion:
    """`dtypes` has the inputs whose dtype is not the model's."""
    if any(isinstance(op, EXCHANGE_OPS) for op in graph.ops):
        raise IRError("a sharded graph has no kernels of its own; moec.MoE(spec, expert_parallel=...) runs its parts")
    verify(graph, "after build", bounded=False)
    graph = simplify(fold_norms(simplify(graph), model))
    verify(graph, "after fold_norms", bounded=False)
    # A launch costs a GPU as much as a few tokens' norm does, and costs a CPU next to nothing.
    return fuse(graph, sorts, on_gpu and not sorts, model, dict(dtypes))


def run_passes(
    fusion: Fusion,
    inputs: Mapping[str, View],
    outputs: Mapping[str, Storage],
    dtype: DType,
    max_tokens: int,
    schedule: Schedule,
    target: Target,
    invariant: bool = False,
    observe: Observer | None = None,
) -> Lowered:
    """Lower a fused graph for inputs laid out as given, and token counts up to `max_tokens`."""

    def checked[IR: Graph | Program[Any]](name: str, result: IR) -> IR:
        verify(result, f"after {name}", bounded=False)
        if observe:
            observe(name, result)
        return result

    checked("simplify", fusion.values.graph)
    warp = 0 if target.device == "cpu" else 2**WARP_BITS
    kernels = checked("lower", lower(fusion, inputs, outputs, dtype, max_tokens, schedule, target.keeps_packed, warp))
    kernels = checked("split_k", split_k(kernels, schedule))
    kernels = checked("pack_launches", pack_launches(kernels, schedule, fusion.riders))
    tiled = tile(kernels, schedule, target, target.device != "cpu" and keeps_slowest_lane())
    program = replace(checked("tile", tiled), invariant=invariant)
    program = CPU_PIPELINE(program, observe) if target.device == "cpu" else run_pipelines(program, target, observe)
    return Lowered(program, tuple(kernel.problems for kernel in kernels.kernels))
