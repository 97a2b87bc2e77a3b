"""moec's kernels beside vLLM's and Liger's, compiled for sm_90a with no GPU. Every figure is counted; none is a time.

python -m bench.static [--markdown]
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from moec.backends.cuda.audit import Audit, audit
from moec.backends.cuda.executable import Executable
from moec.backends.cuda.launch import WARP_THREADS, Binary, Region, TensorMap
from moec.benchmark.peers import liger, vllm
from moec.benchmark.report import Table
from moec.ir.dtype import BF16
from moec.ir.target import load_target
from moec.runtime.definition import Definition
from moec.runtime.layout import usual_layouts
from moec.scheduling.buckets import bucket
from moec.spec import LayerSpec

WORKLOADS = ((LayerSpec(4096, 192, 128, 8), 1), (LayerSpec(2048, 768, 128, 8), 32768))
# vLLM has no H100 table for every shape, and an H200 has the same SMs.
_VLLM_DEVICES = ("NVIDIA_H100_80GB_HBM3", "NVIDIA_H200")
_INDEX_BYTES = 4


@dataclass(frozen=True)
class Step:
    name: str
    bytes: float  # each operand once, and of the weights only the experts that are hit
    launches: int = 1
    tile: str = ""
    requested: float | None = None  # bytes that a product's tiles load, from L2 or beyond
    audit: Audit | None = None


class Sizes:
    """One workload under uniform routing, and its tensors' bytes in bf16."""

    def __init__(self, spec: LayerSpec, tokens: int) -> None:
        self.spec, self.tokens, self.slots = spec, tokens, tokens * spec.top_k
        generator = torch.Generator().manual_seed(0)
        self.counts = (
            torch.rand(tokens, spec.experts, generator=generator).topk(spec.top_k).indices.flatten().bincount()
        )
        self.hit = int(self.counts.count_nonzero())
        self.x = 2 * tokens * spec.hidden
        self.activated, self.outputs = 2 * self.slots * spec.intermediate, 2 * self.slots * spec.hidden
        self.matrix = 2 * self.hit * spec.hidden * spec.intermediate  # one of an expert's three
        self.ids = _INDEX_BYTES * self.slots

    def row_tiles(self, rows: int) -> int:
        return int((self.counts / rows).ceil().sum())

    def requested(self, stage: str, row_tiles: int, columns: int) -> float:
        """Each row tile loads its expert's matrix, and each column tile its rows."""
        hidden, inner = self.spec.hidden, self.spec.intermediate
        width, depth = (2 * inner, hidden) if stage == "up" else (hidden, inner)
        return 2 * depth * (row_tiles * width + self.slots * math.ceil(width / columns))

    def router(self) -> list[Step]:
        logits = 2 * self.tokens * self.spec.experts
        product = Step("router (cuBLAS)", self.x + 2 * self.spec.experts * self.spec.hidden + logits)
        return [product, Step("top-k (vLLM's)", logits + 2 * self.ids)]


def moec_steps(sizes: Sizes) -> list[Step]:
    definition = Definition(sizes.spec)
    plan = definition.plan(
        "forward", usual_layouts(definition.graph(), BF16), load_target("h100"), bucket(sizes.tokens)
    )
    assert isinstance(plan.executable, Executable)
    weights = {plan.keywords.index("gate_up"): "up", plan.keywords.index("down"): "down"}
    steps = []
    for launch, binary in zip(plan.executable.launches(sizes.tokens)[0], plan.executable.binaries(True), strict=True):
        regions = {it.region if isinstance(it, TensorMap) else it for it in launch.args}
        operands = [region for region in regions if isinstance(region, Region)]
        moved = sum(it.size * (sizes.hit / sizes.spec.experts if it.slot in weights else 1) for it in operands)
        stage = next((weights[it.slot] for it in operands if it.slot in weights), None)
        if stage is None:
            steps.append(Step(binary.name, moved, audit=audit(binary)))
            continue
        tiling = plan.schedule.of_kind("gather_gemm" if stage == "up" else "grouped_gemm")
        columns = tiling.cols * (2 if stage == "up" else 1)
        row_tiles = sizes.slots if plan.schedule.family == "decode" else sizes.row_tiles(tiling.rows)
        tile = _tile(tiling.rows, columns, tiling.depth, tiling.warps, tiling.stages)
        steps.append(Step(binary.name, moved, 1, tile, sizes.requested(stage, row_tiles, columns), audit(binary)))
    return steps


def vllm_steps(sizes: Sizes) -> list[Step]:
    """Its two products are compiled through its own launcher. The other launches are CUDA, counted from shapes."""
    vllm.quieten()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # otherwise, finding no GPU, it puts a stub in Triton's place
    import triton.language as tl
    from vllm.model_executor.layers.fused_moe import fused_moe

    spec, tokens, slots = sizes.spec, sizes.tokens, sizes.slots
    names = (f"E={spec.experts},N={spec.intermediate},device_name={device}.json" for device in _VLLM_DEVICES)
    path = next(path for name in names if (path := Path(fused_moe.__file__).with_name("configs") / name).exists())
    table = json.loads(path.read_text())
    config = table[min(filter(str.isdigit, table), key=lambda count: abs(int(count) - tokens))]
    rows, columns, depth = (config[f"BLOCK_SIZE_{axis}"] for axis in "MNK")
    tile = _tile(rows, columns, depth, config["num_warps"], config["num_stages"])
    unsorted = 4 * slots <= spec.experts
    index = torch.empty(slots + spec.experts * (rows - 1), dtype=torch.int32)

    def product(stage: str, inputs: int, width: int, inner: int, moved: float) -> Step:
        tensors = _empty(inputs, inner), _empty(spec.experts, width, inner), _empty(tokens, spec.top_k, width)
        routing = torch.empty(tokens, spec.top_k), None if unsorted else index, index, index
        with _compile_only() as built:
            fused_moe.invoke_fused_moe_triton_kernel(
                *tensors, None, None, *routing, stage == "down", slots // inputs, config, tl.bfloat16, *[False] * 5
            )
        requested = sizes.requested(stage, slots if unsorted else sizes.row_tiles(rows), columns)
        return Step(f"fused_moe_kernel, {stage}", moved + sizes.ids, 1, tile, requested, audit(built[0]))

    hidden, inner, activated = spec.hidden, spec.intermediate, sizes.activated
    return [
        *sizes.router(),
        Step("fill", _INDEX_BYTES) if unsorted else Step("align and sort", 4 * sizes.ids, launches=2),
        product("up", tokens, 2 * inner, hidden, sizes.x + 2 * sizes.matrix + 2 * activated),
        Step("silu_and_mul", 3 * activated),
        product("down", slots, hidden, inner, activated + sizes.matrix + sizes.outputs + sizes.ids),
        Step("moe_sum", sizes.outputs + sizes.x),
    ]


def liger_steps(sizes: Sizes) -> list[Step]:
    """It tunes on the device, so each product here takes its leanest tiling of the benchmark's short list."""
    from liger_kernel.ops import fused_moe
    from triton.runtime.autotuner import Autotuner

    liger.shorten_search()
    spec, rows, activated = sizes.spec, fused_moe.BLOCK_M_TOKEN, sizes.activated
    tiles = sizes.row_tiles(rows)
    index = torch.empty(tiles, dtype=torch.int32)
    tried: dict[str, list[tuple[Any, Binary]]] = {}

    def each_config(tuner: Any, *arguments: Any, **keywords: Any) -> None:
        for config in tuner.configs:
            with _compile_only() as built:
                tuner.fn.run(*arguments, **keywords, **config.all_kwargs())
            tried.setdefault(built[0].name, []).append((config, built[0]))

    with (
        mock.patch.object(fused_moe, "compute_routing_metadata", return_value=[index] * 7),
        mock.patch.object(Autotuner, "run", each_config),
    ):
        hidden, inner, routing = spec.hidden, spec.intermediate, torch.empty(sizes.tokens, spec.top_k)
        weights = _empty(spec.experts, 2 * inner, hidden), _empty(spec.experts, hidden, inner)
        fused_moe.LigerFusedMoEFunction.apply(_empty(sizes.tokens, hidden), *weights, routing.int(), routing)

    def product(stage: str, name: str, moved: float) -> Step:
        config, binary = min(tried[name], key=lambda it: _per_megaflop(audit(it[1])) or math.inf)
        columns = config.kwargs["BLOCK_N"] * (2 if stage == "up" else 1)
        tile = _tile(rows, columns, config.kwargs["BLOCK_K"], config.num_warps, config.num_stages)
        return Step(name, moved, 1, tile, sizes.requested(stage, tiles, columns), audit(binary))

    return [
        *sizes.router(),
        Step("histogram, sum, prefix, copy to the host, scatter", 5 * sizes.ids, launches=5),
        product("up", "_fused_up_proj_swiglu_kernel", sizes.x + 2 * sizes.matrix + 3 * activated + sizes.ids),
        product("down", "_fused_down_proj_kernel", activated + sizes.matrix + sizes.outputs),
        Step("gather and sum", sizes.outputs + sizes.x + 2 * sizes.ids),
    ]


SIDES: dict[str, Callable[[Sizes], list[Step]]] = {"moec": moec_steps, "vllm": vllm_steps, "liger": liger_steps}


@contextlib.contextmanager
def _compile_only() -> Iterator[list[Binary]]:
    """A Triton launch compiles for sm_90a, specialised as its arguments are, and runs nothing."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import jit

    built, run = [], jit.JITFunction.run

    def compile_kernel(kernel: Any, *arguments: Any, **keywords: Any) -> None:
        it = run(kernel, *arguments, **keywords | {"warmup": True})
        threads = it.metadata.num_warps * WARP_THREADS
        built.append(Binary(it.name, it.asm["cubin"], it.metadata.shared, threads, (), (), it.asm["ttgir"]))

    driver = mock.Mock()
    driver.active.get_current_device.return_value = 0
    driver.active.get_current_target.return_value = GPUTarget("cuda", 90, WARP_THREADS)
    with mock.patch.object(jit, "driver", driver), mock.patch.object(jit.JITFunction, "run", compile_kernel):
        yield built


def _empty(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16)  # never touched, so it takes no memory


def _tile(rows: int, columns: int, depth: int, warps: int, stages: int) -> str:
    return f"{rows}×{columns}×{depth}, {warps}, {stages}"


def _per_megaflop(audit: Audit) -> float | None:
    """Warp instructions in the main loop. Matrix instructions differ in size up to 128 times, and this evens that."""
    if audit.instructions_per_matrix is None:
        return None
    wide = re.search(r"GMMA\.64x(\d+)x16", audit.matrix_instructions[0])
    columns = int(wide[1]) if wide else 8  # either way, a warp's share is 16 rows by 16 deep
    return audit.instructions_per_matrix / (2 * 16 * 16 * columns) * 1e6


def _number(value: float | None, unit: float = 1, digits: int = 1) -> str:
    return "" if value is None else f"{value / unit:,.{digits}f}"


def table(sizes: Sizes, sides: Sequence[str]) -> Table:
    lines = []
    for side in sides:
        try:
            steps = SIDES[side](sizes)
        except ModuleNotFoundError as error:
            lines.append([side, f"missing: {error}", *[""] * 9])
            continue
        total = Step("all", sum(step.bytes for step in steps), sum(step.launches for step in steps))
        for step in (*steps, total):
            cells = [side, step.name, str(step.launches), _number(step.bytes, 1e6, 2), _number(step.requested, 1e6)]
            loop = [""] * 5
            if (found := step.audit) and found.buffers:
                pipeline = f"{found.buffers}{', full waits' * found.full_waits}{', spills' * found.spills}"
                instruction = ".".join("".join(found.matrix_instructions[:1]).split(".")[:2])
                per_matrix, per_flop = _number(found.instructions_per_matrix), _number(_per_megaflop(found), digits=0)
                loop = [instruction, per_matrix, per_flop, pipeline, str(found.registers)]
            lines.append([*cells, step.tile, *loop])
    headers = ["side", "step", "launches", "MB", "MB by tiles", "tile, warps, stages", "matrix instruction"]
    return Table([*headers, "instructions for each", "per MFLOP", "buffers", "registers"], lines)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sides", nargs="+", choices=list(SIDES), default=list(SIDES))
    parser.add_argument("--markdown", action="store_true")
    options = parser.parse_args(arguments)
    for spec, tokens in WORKLOADS:
        found = table(Sizes(spec, tokens), options.sides)
        shape = (spec.hidden, spec.intermediate, spec.experts, spec.top_k)
        print(f"Counted for sm_90a: {shape} in bf16, T = {tokens:,}, uniform routing\n")
        print(found.markdown() if options.markdown else found.text(), end="\n\n")


if __name__ == "__main__":
    main()
