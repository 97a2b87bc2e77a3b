"""Time the routed experts on this CPU beside kt-kernel's, in bf16 and INT4, with the same threads for each side.

python -m bench.kt [--layers 1024x512x32x8] [--tokens 1 16 512] [--threads N] [--cpu-time]

kt-kernel 0.7.2 is published for Python 3.12 but not for 3.14. Install it and gguf with --no-deps.
Its caller spins while its workers compute, so leave one more core free than --threads.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import moec
from bench.cpu import LAYERS, header, spec_of
from moec.benchmark.measure import Benchmark, Entrant
from moec.benchmark.peers import Peer
from moec.benchmark.peers.base import ROUTED, Arguments, Bound, Setting, Side

# kt-kernel's classes for each format, the fastest first. Its AMX ones also serve AVX-512.
CLASSES = {"model": ("AMXBF16_MOE", "AVX2BF16_MOE"), "int4": ("AMXInt4_KGroup_MOE", "AVX2RawInt4_MOE")}


@cache
def pool() -> Any:
    from kt_kernel import kt_kernel_ext

    config = kt_kernel_ext.WorkerPoolConfig()
    config.subpool_count, config.subpool_numa_map, config.subpool_thread_count = 1, [0], [torch.get_num_threads()]
    return kt_kernel_ext.CPUInfer(config)


def adapt(setting: Setting, most_tokens: int) -> Side:
    from kt_kernel import kt_kernel_ext

    spec, kernels = setting.spec, kt_kernel_ext.moe

    def addresses(gate_up: Tensor, down: Tensor) -> list[list[list[int]]]:
        return [[[matrix.data_ptr() for matrix in stack]] for stack in (*gate_up.chunk(2, 1), down)]

    def load(gate_up: Tensor, call: Arguments) -> Any:
        config = kernels.MOEConfig(spec.experts, spec.top_k, spec.hidden, spec.intermediate, 0)
        config.pool, config.max_len = pool().backend_, most_tokens
        config.gate_projs, config.up_projs, config.down_projs = addresses(gate_up, call["down"])
        if spec.weights == "int4":
            scales = addresses(call["gate_up_scale"], call["down_scale"])
            config.gate_scales, config.up_scales, config.down_scales = scales
            config.quant_config.bits, config.quant_config.group_size, config.quant_config.zero_point = 4, 32, False
        layer = next(getattr(kernels, name) for name in CLASSES[spec.weights] if hasattr(kernels, name))(config)
        order = torch.arange(spec.experts)
        pool().submit(layer.load_weights_task(order.data_ptr()))
        pool().sync()
        return layer

    def bind(call: Arguments) -> Bound:
        layer, x = setting.once(load, call["gate_up"], call), call["x"]
        tokens, out = torch.tensor([len(x)], dtype=torch.int32), torch.empty_like(x)

        def run() -> Tensor:
            # Not through its task queue, whose thread would spin too.
            pointers = (tensor.data_ptr() for tensor in (call["ids"], call["gates"], x, out))
            layer.forward(tokens.data_ptr(), spec.top_k, *pointers, False)
            return out

        return Bound(run)

    return bind


def worker_clock() -> Callable[[], float]:
    """The processor time of kt-kernel's one worker. Its caller only spins meanwhile."""
    (thread,) = (task for task in Path("/proc/self/task").iterdir() if (task / "comm").read_text().startswith("numa_"))
    return partial(time.clock_gettime, ~int(thread.name) << 3 | 6)  # Linux's id for a thread's clock


def best_times(entrants: Sequence[Entrant], clocks: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """Each call's best time, as a mean over the rotation of weights. The sides take turns."""

    def sample(entrant: Entrant, clock: Callable[[], float]) -> list[float]:
        times = []
        for call in entrant.calls:
            start = clock()
            entrant.run(call)
            times.append(clock() - start)
        return times

    samples = [list(map(sample, entrants, clocks)) for _ in range(rounds)]
    return [statistics.fmean(map(min, zip(*side, strict=True))) for side in zip(*samples, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", nargs="+", default=LAYERS, metavar="HxIxExK")
    parser.add_argument("--tokens", nargs="+", type=int, default=(1, 16, 512))
    parser.add_argument("--weights", nargs="+", choices=CLASSES, default=list(CLASSES))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a busy machine")
    args = parser.parse_args()
    if args.cpu_time and args.threads > 1:
        parser.error("--cpu-time counts one thread")

    torch.set_num_threads(args.threads)
    peer = Peer(
        "kt-kernel", "experts", "kt-kernel", partial(adapt, most_tokens=max(args.tokens)), keeps=lambda _: ROUTED
    )
    lines = []
    for layer, weights in itertools.product(args.layers, args.weights):
        op = moec.compile(spec_of(layer).quantized(weights), "cpu")
        benchmark = Benchmark(layer, op, [peer], torch.bfloat16, torch.device("cpu"))
        for tokens in args.tokens:
            result, entrants = benchmark.check(tokens)
            if failed := [row for row in result.rows if row.status != "ok"]:
                raise SystemExit(f"{failed[0].side}: {failed[0].notes[-1]}")
            clocks = (worker_clock(), time.thread_time) if args.cpu_time else (time.perf_counter,) * 2
            theirs, own = best_times([it for it in entrants if it.row.scope == "experts"], clocks, args.rounds)
            cells = layer, weights.replace("model", "bf16"), str(tokens), f"{own * 1e3:.2f}", f"{theirs * 1e3:.2f}"
            lines.append(f"| {' | '.join(cells)} | {theirs / own:.2f}× |")
            print(lines[-1], file=sys.stderr)
    # Again at the end, since kt-kernel prints as it loads.
    print(header(["Layer", "Weights", "T", "moec", "kt-kernel", "Lead"]), *lines, sep="\n")
    print(f"\nMilliseconds, measured on {result.device}; {result.versions}")


if __name__ == "__main__":
    main()
