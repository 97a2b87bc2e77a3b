"""Checks and times TVM's Hopper kernels beside Triton's, from bundles. From the checkout:

python -m bench.backends build DIR              where TVM is installed; needs no GPU
python -m bench.backends run DIR out.jsonl      on a Hopper GPU; needs no TVM

Each layer has a bundle of Triton's kernels, one of TVM's, and one for each tiling of the two large products that the
tuner would try first. `run` names the fastest of them for each kernel.
"""

from __future__ import annotations

import argparse
import json
import operator
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

import moec
from moec.bundles import bundle
from moec.errors import TargetError
from moec.ir.dtype import DType
from moec.ir.problem import GROUPED_KINDS
from moec.ir.schedule import Schedule, TritonTiling, TvmTiling
from moec.ir.target import load_target
from moec.runtime import kinds
from moec.runtime.check import (
    TOLERANCE,
    Comparison,
    called_graph,
    compare,
    compare_gradients,
    distance,
    random_inputs,
    tolerances,
)
from moec.runtime.definition import Definition
from moec.scheduling import tvm_space
from moec.tuning.timing import Timer
from moec.tuning.worker import JobError, Worker

BASELINE, ROUNDS, TIMEOUT = "00-triton", 5, 25.0
_GRAPHED_TOKENS = 4096  # beyond this, a launch's host time hides behind the large products


@dataclass(frozen=True)
class Case:
    name: str
    spec: moec.LayerSpec
    tokens: int
    tilings: int = 0  # of the large products, to try
    dtype: torch.dtype = torch.bfloat16
    transposed: bool = False
    height: int = 0  # of the row tiles in those tries, where it is not the cost model's
    backward: bool = False


_QWEN = moec.LayerSpec(2048, 768, 128, 8)
_QWEN_FP8, _DEEPSEEK_FP8 = (one.quantized("fp8", "fp8") for one in (_QWEN, moec.LayerSpec(7168, 2048, 256, 8)))
CASES = (
    Case("2048x768x128x8-fp8", _QWEN_FP8, 16384, 2),
    Case("7168x2048x256x8-fp8", _DEEPSEEK_FP8, 16384, 1),
    Case("2048x768x128x8-fp8", _QWEN_FP8, 1024, 1, height=128),
    Case("2048x768x128x8-fp8", _QWEN_FP8, 64, 1),
    Case("2048x768x128x8", _QWEN, 32768, 3),
    Case("1536x256x128x8-training", moec.LayerSpec(1536, 256, 128, 8), 32768, backward=True),
    *(Case("2048x768x128x8", _QWEN, tokens) for tokens in (1, 256)),
    Case("qwen1.5-moe-fp16-transposed", moec.LayerSpec.load("qwen1.5-moe"), 4096, dtype=torch.float16, transposed=True),
    Case("unaligned", moec.LayerSpec(1001, 250, 10, 3), 1024),
)
TOY = Case("toy", moec.LayerSpec(64, 32, 6, 2), 16)


def variants(case: Case) -> Iterator[tuple[str, str, Schedule | None]]:
    """A name, a back end and a schedule for each bundle."""
    yield "triton", "triton", None
    yield "tvm", "tvm", None
    definition, dtype, target = Definition(case.spec), DType.from_torch(case.dtype), load_target("h100")
    usual = definition.best_schedule(dtype, target, case.tokens)[0].through(TritonTiling)
    usual, seen = replace(usual, height=case.height or usual.height), int(not case.height)
    products = [one for one in definition.work(dtype, target).problems(usual.sorts) if one.kind in GROUPED_KINDS]
    ups, downs = (tvm_space.tilings([], problem, usual, target) for problem in products)
    for pair in list(zip(ups, downs, strict=False))[seen : seen + case.tilings]:
        name = "+".join(dict.fromkeys(map(_described, pair)))
        yield name, "auto", usual.with_tilings(dict(zip(GROUPED_KINDS, pair, strict=True)))


def _described(one: TvmTiling) -> str:
    turns = "pingpong" if one.pingpong else f"stagger{one.stagger}"
    return f"{one.rows}x{one.cols}x{one.depth}-warps{one.warps}-stages{one.stages}-group{one.group}-{turns}"


def laid_out(tensors: dict[str, torch.Tensor], transposed: bool) -> dict[str, torch.Tensor]:
    return {name: one.mT.contiguous().mT if transposed and one.dim() == 3 else one for name, one in tensors.items()}


def inputs(spec: moec.LayerSpec, tokens: int, dtype: torch.dtype, device: str, transposed: bool) -> dict[str, Any]:
    return laid_out(random_inputs(Definition(spec).graph(), tokens, dtype, device), transposed)


def export(case: Case, folder: Path, backend: str, schedule: Schedule | None) -> None:
    op = moec.compile(case.spec, "h100", backend, schedule=schedule)
    tensors = laid_out(kinds.examples(op, {}, case.dtype)[0].tensors, case.transposed)
    moec.export(op, folder, case.tokens, min_tokens=case.tokens, backward=case.backward, **tensors)


def build(folder: Path, cases: Sequence[Case]) -> None:
    for position, case in enumerate(cases):
        for number, (name, backend, schedule) in enumerate(variants(case)):
            export(case, folder / f"{position:02}-{case.name}-{case.tokens}" / f"{number:02}-{name}", backend, schedule)


class _Side:
    """A bundle's kernels, on buffers of their own that start as NaN."""

    def __init__(self, folder: Path, device: str) -> None:
        self.simulate, self.device = device == "cpu", torch.device(device)
        self.op = moec.load(folder, simulate=self.simulate)
        stored = bundle.load(folder).variants
        variant = next(one for one in stored if one.entry == "forward")
        self.trains = any(one.entry == "forward:save" for one in stored)
        layouts, self.tokens, self.program = dict(variant.layouts), variant.max_tokens, variant.executable
        transposed = layouts["down"].strides[-1] != 1
        self.tensors = _inputs(self.op.definition.layer, self.tokens, layouts["x"].dtype.to_torch(), device, transposed)
        self.out = torch.full_like(self.tensors["x"], torch.nan)
        scratch = torch.full((self.program.launches(self.tokens)[1],), 0xFF, dtype=torch.uint8, device=device)
        self.slots = [*(self.tensors[keyword] for keyword in variant.keywords), self.out, scratch]
        self.names = [step.source.name.removeprefix("moec_") for step in self.program.steps]
        for name in self.names:
            try:
                self.runner(name)({})
                self.out.sum().item()
            except RuntimeError as error:
                raise RuntimeError(f"{name}: {error}") from error

    def runner(self, name: str) -> Any:
        """One kernel, the whole "layer", or its whole "backward" pass."""
        if name == "backward":
            leaves = {keyword: one.detach().requires_grad_() for keyword, one in self.tensors.items()}
            out = self.op(**leaves)
            return lambda _: torch.autograd.grad(out, list(leaves.values()), self.out, retain_graph=True)
        part = slice(None) if name == "layer" else slice(self.names.index(name), self.names.index(name) + 1)
        run = self.program.runner(self.tokens, self.device, self.simulate, part)[0]
        return lambda _: run(self.slots)


_inputs, _baseline, _timer = lru_cache(1)(inputs), lru_cache(1)(_Side), lru_cache(1)(Timer)


def defaults(folder: Path) -> list[Path]:
    """Each layer's bundle of TVM's kernels, on the schedule that a call gets."""
    return sorted(folder.glob("*/01-*/"))


def compared(folder: Path, device: str) -> Comparison:
    side = _Side(folder, device)
    return compare(side.op, side.tensors, side.out)


def measure(folder: Path, device: str) -> dict[str, Any]:
    baseline, side = _baseline(folder.with_name(BASELINE), device), _Side(folder, device)
    first, errors = side.out.clone(), distance(side.out, baseline.out.float())
    allowed = tolerances(called_graph(side.op, "forward", side.tensors), first.dtype)
    # The first of TVM's bundles meets the reference itself, and so does any that may have broken a tie another way.
    if folder.name.startswith("01") or not all(map(operator.le, errors, allowed)):
        found = compare(side.op, side.tensors, first)
        if not found.passed:
            raise TargetError(f"wrong: {found}")
    if (
        side.trains
        and not max((gaps := compare_gradients(side.op, side.tensors)).values()) <= 2 * TOLERANCE[first.dtype]
    ):
        raise TargetError(f"wrong: {gaps}")
    passes = ["layer", "backward"][: 1 + side.trains]
    own = [name for name, step in zip(side.names, side.program.steps, strict=True) if step.source.backend == "tvm"]
    timer, times = _timer(device, side.tokens <= _GRAPHED_TOKENS), {}
    for name in passes if side.simulate else [*own, *passes]:
        sides = [one for one in (side, baseline) if name in (*passes, *one.names)]
        samples = timer.compare(
            [timer.prepare(one.runner(name), [{}]) for one in sides], 1 if side.simulate else ROUNDS
        )
        times[name] = [round(statistics.median(one) * 1e6, 1) for one in samples]
    side.runner("layer")({})
    if not torch.equal(first, side.out):
        raise TargetError("wrong: two runs differ")
    model = "simulation" if side.simulate else torch.cuda.get_device_name()
    return {"device": model, "from_triton": max(errors), "microseconds_and_tritons": times}


def run(folder: Path, out: Path, budget: float, device: str) -> int:
    end, failures = time.monotonic() + budget, 0
    folders = [one for one in sorted(folder.glob("*/*/")) if one.name != BASELINE]
    best: dict[tuple[str, str], tuple[float, str]] = {}
    # A fault ends the worker, and the next bundle gets a new one.
    with closing(Worker()) as worker, out.open("a", buffering=1) as lines:
        for position, path in enumerate(folders):
            if time.monotonic() > end:
                print(f"The budget left out {len(folders) - position} bundles.")
                break
            result = {"layer": path.parent.name[3:], "variant": path.name[3:]}
            try:
                result |= worker.call(measure, path, device, timeout=max(TIMEOUT, budget * (device == "cpu")))
            except JobError as error:
                result["error"], failures = str(error), failures + 1
            print(json.dumps(result), file=lines)
            print(*result.values(), flush=True)
            for name, times in result.get("microseconds_and_tritons", {}).items():
                key, entry = (result["layer"], name), (times[0] / times[-1], result["variant"])
                best[key] = min(best.get(key, entry), entry)
    for (layer, name), (ratio, variant) in best.items():
        print(f"{layer}, {name}: {variant} takes {ratio:.3f} of Triton's time")
    return int(bool(failures) or not folders)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=("build", "run"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path, nargs="?", default=Path("backends.jsonl"))
    parser.add_argument("--budget", type=float, default=60, help="seconds, after which no further bundle starts")
    parser.add_argument("--only", default="", help="build only the layers whose name and token count hold this text")
    parser.add_argument("--toy", action="store_true", help="rehearse on one small layer, in simulation")
    options = parser.parse_args()
    if options.command == "build":
        cases = [case for case in CASES if options.only in f"{case.name}-{case.tokens}"]
        build(options.folder, [TOY] if options.toy else cases)
        return 0
    return run(options.folder, options.out, options.budget, "cpu" if options.toy else "cuda:0")


if __name__ == "__main__":
    from bench.backends import main as imported  # a worker finds functions by their module's name

    sys.exit(imported())
