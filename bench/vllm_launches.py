"""The launches of vLLM 0.24's Triton path, from logits to output, as problems with the tilings that vLLM gives them."""

import json
import zipfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from bench.published import Cell
from moec.ir.dtype import BF16, I32
from moec.ir.problem import Kind, Problem, Product, Routing
from moec.ir.schedule import TritonTiling, power_of_two
from moec.ir.target import load_target
from moec.scheduling.gpu_constants import Constants
from moec.scheduling.gpu_cost import running_time
from moec.scheduling.job import Job, Structure

TABLES = "vllm/model_executor/layers/fused_moe/configs"
FP8_BLOCK = 128


@dataclass(frozen=True)
class Launch:
    problem: Problem
    tiling: TritonTiling
    chunk: int = 1  # tokens in a block of a routing step

    def running_time(self, cell: Cell, constants: Constants) -> float:
        job = Job(self.problem, load_target(cell.gpu), cell.tokens, even=True, constants=constants)
        return running_time(job, Structure("tile", self.tiling.rows, self.chunk, False), self.tiling)


def predicted_us(cell: Cell, launches: list[Launch], constants: Constants) -> float:
    return sum(constants.launch + launch.running_time(cell, constants) for launch in launches)


def launches(cell: Cell, tile: TritonTiling) -> list[Launch]:
    """Both products take `tile`. vLLM's other kernels are CUDA, and each tiling here has their blocks' shape."""
    (hidden, inner, experts, top_k), fp8 = cell.sizes, cell.weights == "fp8"
    routing, group = Routing(experts, top_k, experts), FP8_BLOCK * fp8

    def product(kind, cols, depth):
        matrix = Product(True, cols, depth, weights="fp8" if fp8 else "model", fp8_depth=group)
        return Launch(Problem(kind, BF16, routing, cols, (matrix,), per_row=True), tile)

    found = [Launch(Problem(Kind.select, BF16, routing), TritonTiling(warps=1))]  # a warp for each token
    if fp8:
        quantise = Problem(Kind.map, BF16, routing, hidden, reads=1, quantises=group)
        found.append(Launch(quantise, TritonTiling(cols=2048, warps=8)))
    if 4 * cell.tokens * top_k > experts:  # with fewer slots, each is a tile of its own and nothing is sorted
        # One block counts with atomics, so a slot costs what it would with one expert to compare it with.
        count = Problem(Kind.count, I32, Routing(1, top_k))
        found.append(Launch(count, TritonTiling(depth=1024, warps=32), cell.tokens))
        if cell.tokens * top_k >= 1024 or experts > 64:  # or else that block also places the slots
            found.append(Launch(Problem(Kind.map, I32, routing, top_k), TritonTiling(32, 8, warps=8)))
    activation = Problem(Kind.map, BF16, routing, inner, per_row=True, reads=2, quantises=group)
    # With FP8, a thread takes one element and a block one group. Without, it is 8 elements and a row.
    row = min(power_of_two(inner), 8192)
    tiling = TritonTiling(cols=group) if fp8 else TritonTiling(cols=row, warps=max(1, row // 256))
    return [
        *found,
        product(Kind.gather_gemm, 2 * inner, hidden),
        Launch(activation, tiling),
        product(Kind.grouped_gemm, hidden, inner),
        Launch(Problem(Kind.combine, BF16, routing, hidden, combines=True), TritonTiling(cols=512)),
    ]


def tuned_tile(cell: Cell, vllm: Path) -> TritonTiling | None:
    """From the table that vLLM ships for this layer and card, if any. `vllm` is its wheel, or where it is installed."""
    device = load_target(cell.gpu).model.replace(" ", "_")
    form = f",dtype=fp8_w8a8,block_shape=[{FP8_BLOCK},{FP8_BLOCK}]" * (cell.weights == "fp8")
    table = _tables(vllm) / f"E={cell.sizes.experts},N={cell.sizes.intermediate},device_name={device}{form}.json"
    if not table.exists():
        return None
    configs = {int(key): value for key, value in json.loads(table.read_text()).items() if key.isdigit()}
    config = configs[min(configs, key=lambda tokens: abs(tokens - cell.tokens))]
    tile = TritonTiling(
        *(config[f"BLOCK_SIZE_{side}"] for side in "MNK"),
        warps=config["num_warps"],
        stages=config["num_stages"],
        group=config["GROUP_SIZE_M"],
    )
    return replace(tile, depth=min(tile.depth, FP8_BLOCK)) if cell.weights == "fp8" else tile


@cache
def _tables(vllm: Path) -> Path | zipfile.Path:
    folder = (zipfile.Path(vllm) if vllm.is_file() else vllm) / f"{TABLES}/"
    if not folder.exists():
        raise FileNotFoundError(f"{vllm} holds no {TABLES}")
    return folder


def default_tile(cell: Cell) -> TritonTiling:
    """What vLLM takes for a layer that it has no table for."""
    tokens = cell.tokens
    if cell.weights == "fp8":
        return TritonTiling(16 if tokens <= 64 else 64, FP8_BLOCK, FP8_BLOCK, stages=3, group=32 if tokens > 16 else 1)
    rows = next((rows for most, rows in ((32, 16), (96, 32), (512, 64)) if tokens <= most), 128)
    return TritonTiling(
        rows,
        *((64, 128) if tokens <= 64 else (128, 64)),
        warps=4 if tokens <= 128 else 8,
        stages=4 if tokens <= 32 else 3,
        group=16 if tokens // cell.sizes.experts > 128 else 1,
    )
