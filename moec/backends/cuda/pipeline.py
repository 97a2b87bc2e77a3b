"""The passes of Triton's kernels and of TVM's. One program may have kernels of both."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from moec.backends.base import compiler_release
from moec.backends.cuda import tma
from moec.backends.cuda.dependent_launch import overlap_launches
from moec.backends.cuda.triton.decode_fp8 import decode_fp8
from moec.backends.cuda.triton.pair_codes import pair_codes
from moec.backends.cuda.triton.registers import Ptx
from moec.backends.cuda.triton.slice_epilogues import slice_epilogues
from moec.backends.cuda.triton.widen_scales import widen_scales
from moec.backends.cuda.tvm import place_products, specialise_warps
from moec.backends.cuda.tvm.map_threads import map_threads
from moec.backends.cuda.tvm.panels import join_epilogues
from moec.backends.pipeline import Observer, Pass, Pipeline, Tiled
from moec.errors import TargetError
from moec.ir import tile as t
from moec.ir.expr import Call, Const, Var
from moec.ir.kernel import Store
from moec.ir.target import Target
from moec.ir.verify import verify
from moec.ir.warps import Fragment
from moec.passes.tile.broadcast_scales import broadcast_scales
from moec.passes.tile.chain_dots import chain_dots, chain_halves
from moec.passes.tile.hoist import hoist
from moec.passes.tile.linearise import linearise
from moec.passes.tile.unpack import unpack_words

_CHAIN = Pass(chain_dots, "one accumulator for a sum of products")
_HALVES = Pass(chain_halves, "one accumulator for the halves of a stacked weight")
_CHAINS = (_CHAIN, _HALVES)
_PAIR = Pass(tma.pair_dots, "one wide product for a stacked weight", follows=_CHAINS)
_STACK = Pass(tma.pair_packed_dots, "one tall product for a stacked packed weight", follows=_CHAINS)
_CODES = Pass(pair_codes, "codes that are decoded two to a register", follows=(*_CHAINS, _STACK))
_UNPACK = Pass(unpack_words, "codes that are decoded a word at a time", follows=(_CODES,))
_SCALES = Pass(broadcast_scales, "scales that are loaded once for each group", follows=(_UNPACK,))
_PLACE = Pass(place_products.place_products, "products that wgmma can take", follows=(_CHAIN, _PAIR))
_BOX_LOADS = Pass(tma.box_loads, "operands that come by TMA", follows=(*_CHAINS, _PAIR, _UNPACK, _SCALES, _PLACE))
_WIDEN = Pass(widen_scales, "scales that are loaded ahead", needs=(_CODES, _SCALES), follows=(_BOX_LOADS,))
_SLICE = Pass(slice_epilogues, "epilogues in column slices", follows=(_PAIR, _SCALES, _BOX_LOADS))
_BOX_STORES = Pass(tma.box_epilogues, "results that leave by TMA", follows=(_BOX_LOADS, _SLICE))
_STAGE = Pass(place_products.stage_epilogues, "results that leave by TMA", needs=(_PLACE,), follows=(_BOX_LOADS,))
_FP8 = Pass(decode_fp8, "FP8 weights that are decoded from their bits", follows=(_SCALES, _BOX_LOADS))
# These read indices.
_INDEXED = (*_CHAINS, _PAIR, _UNPACK, _SCALES, _PLACE, _BOX_LOADS, _WIDEN, _SLICE, _BOX_STORES, _STAGE)
_LINEARISE = Pass(linearise, "addresses in place of indices", follows=_INDEXED)
_SPECIALISE = Pass(specialise_warps.specialise_warps, "a producer and consumers", needs=(_PLACE, _LINEARISE))
_JOIN = Pass(join_epilogues, "staged stores that run together", needs=(_SPECIALISE,))
_ALTERNATE = Pass(specialise_warps.alternate_tiles, "consumers that take turns", needs=(_SPECIALISE,))
_SHARE = Pass(specialise_warps.share_registers, "registers for each role", needs=(_SPECIALISE,))
_THREADS = Pass(
    map_threads, "lanes that are spread over threads", needs=(_SPECIALISE,), follows=(_JOIN, _ALTERNATE, _SHARE)
)
_HOIST = Pass(hoist, "named values", needs=(_LINEARISE,), follows=(_FP8, _SPECIALISE, _ALTERNATE, _SHARE, _THREADS))

_NODES = (Const, Var, Call, t.InRange, t.LaneReduce, t.Fold, t.Part, t.Pointer, t.Flat, t.Box)
_STATEMENTS = (Store, t.For, t.If, t.Sync, t.Let, t.Accumulate)


@cache
def triton_pipeline(target: Target) -> Pipeline:
    # Before 3.9, Triton miscompiles a loop that chains two of Blackwell's products.
    unused = {_CHAIN if target.matrix == "tcgen05" else _HALVES}
    unused |= {_FP8} if target.fp8 else set()
    unused |= set() if target.tma else {_PAIR, _BOX_LOADS, _BOX_STORES}
    unused |= set() if target.matrix == "wgmma" else {_STACK, _CODES, _WIDEN}
    operands = (*_CHAINS, _PAIR, _STACK, _CODES, _UNPACK, _SCALES, _BOX_LOADS, _WIDEN)
    every = (*operands, _SLICE, _BOX_STORES, _FP8, _LINEARISE, _HOIST)
    passes = tuple(step for step in every if step not in unused)
    return Pipeline("triton", passes, passes, (*_NODES, t.Dot, t.Join, t.Repeat, t.Split, Ptx, *_STATEMENTS))


@cache
def tvm_pipeline() -> Pipeline:
    roles = (_SPECIALISE, _JOIN, _ALTERNATE, _SHARE)
    passes = (_CHAIN, _PAIR, _PLACE, _BOX_LOADS, _STAGE, _LINEARISE, *roles, _THREADS, _HOIST)
    return Pipeline("tvm", passes, passes, (*_NODES, Fragment, t.Instruction, *_STATEMENTS))


def run_pipelines(program: Tiled, target: Target, observe: Observer | None = None) -> Tiled:
    done: dict[str, t.TileKernel] = {}
    for pipeline in (triton_pipeline(target), tvm_pipeline()):
        own = tuple(kernel for kernel in program.kernels if kernel.tiling.backend == pipeline.backend)
        # The other back end's kernels give what these read.
        given = {buffer for kernel in program.kernels if kernel not in own for buffer in kernel.writes()}
        if own:
            part = replace(program, inputs=(*program.inputs, *given), kernels=own)
            done |= {kernel.name: kernel for kernel in pipeline(part, observe).kernels}
    program = overlap_launches(replace(program, kernels=tuple(done[kernel.name] for kernel in program.kernels)))
    verify(program, "after overlap_launches")
    if observe:
        observe("overlap_launches", program)
    return program


def keeps_slowest_lane() -> bool:
    """Triton spreads a load's contiguous lane over threads first. It goes on from the fastest of the others.

    Triton 3.6 goes on from the slowest.
    """
    try:
        return not compiler_release("triton").startswith("triton 3.6.")
    except TargetError:  # TVM's kernels take as many instructions either way
        return False
