"""Time a whole layer on this CPU, with cold weights, beside transformers, prepacked oneDNN and the floor.

python -m bench.cpu [--layers 1024x512x32x8] [--tokens 1 512] [--dtypes bfloat16 float32] [--threads N]
python -m bench.cpu --weights mxfp4 int4 fp8 [--tokens 1 2 4]
"""

from __future__ import annotations

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

import moec
from moec.backends.cpu.instruction_sets import chosen_isa
from moec.benchmark import peers, report
from moec.benchmark.measure import Benchmark
from moec.benchmark.peers.base import Arguments, Bound, Setting, Side, Unsupported
from moec.benchmark.result import Result, Row
from moec.ir.formats import FORMATS
from moec.runtime.check import compare
from moec.tuning.timing import Timer
from moec.tuning.workload import Weights, Workload

LAYERS = ("2048x1024x64x8", "1024x512x32x8")  # H, I, E, k. The second is Granite 3.1 1B.
TOKENS = (1, 2, 4, 8, 16, 512)


def onednn(setting: Setting) -> Side:
    """A loop over the experts that are hit, on a second copy of the weights in oneDNN's own layout."""
    ops, top_k = torch.ops.mkldnn, setting.spec.top_k
    supported = {torch.bfloat16: ops._is_mkldnn_bf16_supported, torch.float16: ops._is_mkldnn_fp16_supported}
    if not supported.get(setting.dtype, torch.backends.mkldnn.is_available)():
        raise Unsupported(f"oneDNN has no {setting.dtype} products for this CPU")

    @functools.cache
    def prepack(weights: Tensor) -> list[Tensor]:
        return [ops._reorder_linear_weight(weight) for weight in weights]

    def linear(rows: Tensor, weight: Tensor) -> Tensor:
        return ops._linear_pointwise(rows, weight, None, "none", [], "")

    def bind(call: Arguments) -> Bound:
        x, gate_up, down = call["x"], prepack(call["gate_up"]), prepack(call["down"])

        def route() -> tuple[Tensor, Tensor]:
            logits, ids = functional.linear(x.float(), call["router"].float()).topk(top_k)
            return logits.softmax(-1), ids

        def run() -> Tensor:
            gates, ids = route()
            out = torch.zeros(x.shape)
            for expert in ids.unique().tolist():
                tokens, slots = torch.where(ids == expert)
                g, u = linear(x[tokens], gate_up[expert]).chunk(2, -1)
                out.index_add_(0, tokens, linear(functional.silu(g) * u, down[expert]) * gates[tokens, slots, None])
            return out.to(x.dtype)

        return Bound(run, lambda: route()[1])

    return bind


def cell(row: Row) -> str:
    return f"{row.times['eager'].median * 1e3:.2f}" if row.times else row.status


def line(result: Result) -> str:
    assert result.rates
    own, floor = result.own(), result.work["layer"].floor(result.rates)
    ratios = [ratio for row in result.rows if row.side.startswith("transformers") and (ratio := result.ratio(row))]
    cells = [
        *(result.layer, result.dtype, str(result.tokens)),
        *map(cell, result.rows),
        f"{floor * 1e3:.2f}",
        f"{own.times['eager'].spread:.0%}" if own.times else "",
        f"{min(ratios):.2f}×" if ratios else "",
    ]
    return f"| {' | '.join(cells)} |"


def formats(
    spec: moec.LayerSpec, names: list[str], dtype: torch.dtype, counts: list[int], seconds: float
) -> Iterator[str]:
    """For each token count, cells for moec's own time with each format's weights, and its lead over `dtype`'s."""
    ops = {moec.compile(spec.quantized(name), "cpu"): Weights() for name in ("model", *names)}
    timer = Timer("cpu")
    for tokens in counts:
        samplers = []
        for op, weights in ops.items():
            calls = Workload(op, tokens, dtype, "cpu", weights=weights).calls
            if not (found := compare(op, calls[0])).passed:
                raise SystemExit(f"wrong result: {found}")
            samplers.append(timer.prepare(lambda call, op=op: op(**call), calls))
        start = time.perf_counter()
        timer.compare(samplers, 1)
        rounds = max(5, int(seconds / (time.perf_counter() - start)))
        plain, *packed = map(statistics.median, timer.compare(samplers, rounds))
        yield " | ".join(
            [str(tokens), f"{plain * 1e3:.2f}", *(f"{one * 1e3:.2f} ({plain / one:.2f}×)" for one in packed)]
        )


def spec_of(layer: str) -> moec.LayerSpec:
    hidden, intermediate, experts, top_k = map(int, layer.split("x"))
    return moec.LayerSpec(hidden=hidden, intermediate=intermediate, experts=experts, top_k=top_k)


def header(heads: list[str]) -> str:
    return f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", default=LAYERS, metavar="HxIxExK")
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16"], choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=3.0, help="of samples for each row, which takes at least five")
    parser.add_argument("--peers", nargs="+", default=["transformers"], help="as `moec bench` names them")
    parser.add_argument("--weights", nargs="+", choices=FORMATS, help="time these beside moec's own unpacked weights")
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    if args.weights:
        print(f"Instruction set {chosen_isa().name}, {args.threads} threads. Median milliseconds, measured.\n")
        print(header(["Layer", "dtype", "T", "Unpacked", *args.weights]))
        for layer, dtype in itertools.product(args.layers, args.dtypes):
            for cells in formats(spec_of(layer), args.weights, getattr(torch, dtype), args.tokens, args.seconds):
                print(f"| {layer} | {dtype} | {cells} |", flush=True)
        return
    rivals = [*peers.select(args.peers), peers.Peer("oneDNN", "layer", "torch", onednn)]
    print(f"Instruction set {chosen_isa().name}. Median milliseconds, measured.\n")
    sides = [peer.name.removeprefix("transformers-") for peer in rivals]
    heads = ["Layer", "dtype", "T", "moec", *sides, "Floor", "moec's spread", "Over transformers' best"]
    print(header(heads))
    notes: set[str] = set()
    for layer in args.layers:
        op = moec.compile(spec_of(layer), "cpu")
        for dtype in args.dtypes:
            benchmark = Benchmark(layer, op, rivals, getattr(torch, dtype), torch.device("cpu"), args.seconds)
            for tokens in args.tokens:
                result = benchmark.measure(tokens)
                print(line(result), flush=True)
                notes |= {f"{row.side}: {note}" for row in result.rows for note in row.notes}
    print(f"\n{report.provenance(result)}")
    print(*sorted(notes), sep="\n")


if __name__ == "__main__":
    main()
