"""The passes, in order, with a verifier after each."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from moec.backends.cuda import tma
from moec.backends.cuda.dependent_launch import overlap_launches
from moec.backends.cuda.triton.slice_epilogues import slice_epilogues
from moec.backends.cuda.tvm import place_products as products
from moec.backends.cuda.tvm import specialise_warps as specialise
from moec.backends.cuda.tvm.map_threads import map_threads
from moec.errors import IRError
from moec.ir.dtype import DType
from moec.ir.exchange import EXCHANGE_OPS
from moec.ir.graph import Graph
from moec.ir.kernel import Program, View
from moec.ir.schedule import Schedule
from moec.ir.target import Target
from moec.ir.tile import TileKernel
from moec.ir.verify import verify
from moec.passes.graph.simplify import simplify
from moec.passes.kernel.fuse import fuse
from moec.passes.kernel.lower import Home, lower
from moec.passes.tile.broadcast_scales import repeat_coarse
from moec.passes.tile.chain_dots import chain_dots
from moec.passes.tile.hoist import sequence
from moec.passes.tile.linearise import address
from moec.passes.tile.tile import tile
from moec.passes.tile.unpack import unpack_words

IR = TypeVar("IR", bound=Graph | Program[Any])
Observer = Callable[[str, Graph | Program[Any]], None]

# The passes that a target's file may list.
TARGET_PASSES: dict[str, Callable[[Program[TileKernel]], Program[TileKernel]]] = {
    function.__name__: function
    for function in (
        chain_dots,
        tma.pair_dots,
        unpack_words,
        repeat_coarse,
        tma.box_loads,
        slice_epilogues,
        tma.box_epilogues,
        products.place_products,
        products.stage_epilogues,
        address,
        specialise.specialise_warps,
        specialise.alternate_tiles,
        specialise.share_registers,
        map_threads,
        sequence,
        overlap_launches,
    )
}


def run_passes(
    graph: Graph,
    inputs: Mapping[str, View],
    outputs: Mapping[str, Home],
    dtype: DType,
    max_tokens: int,
    schedule: Schedule,
    target: Target,
    observe: Observer | None = None,
) -> Program[TileKernel]:
    """Lower a graph for inputs laid out as given, and token counts up to `max_tokens`."""

    def checked(name: str, result: IR) -> IR:
        verify(result, f"after {name}")
        if observe:
            observe(name, result)
        return result

    if any(isinstance(op, EXCHANGE_OPS) for op in graph.ops):
        raise IRError("a sharded graph has no kernels of its own; moec.MoE(spec, expert_parallel=...) runs its parts")
    graph = checked("simplify", simplify(checked("build", graph)))
    kernels = checked("lower", lower(graph, inputs, outputs, dtype, max_tokens, schedule, target.keeps_packed))
    kernels = checked("fuse", fuse(kernels, schedule))
    program = checked("tile", tile(kernels, schedule, target))
    for name in target.passes:
        program = checked(name, TARGET_PASSES[name](program))
    return program
