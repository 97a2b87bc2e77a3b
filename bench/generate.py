"""Tokens a second of a model on moec and on each of transformers' experts implementations, and moec's memory.

python bench/generate.py [--device cuda] [--tokens 32] [--rounds 5] [--against eager,grouped_mm] [--cpu-time]

--cpu-time runs one thread and counts only the time that it gets, which is steadier on a busy machine.
"""

from __future__ import annotations

import copy
import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch
import transformers
import typer
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import moec

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "The three most important ideas in the history of computing are"
PATCHED = "moec.patch"
# The others download kernels, and run on a GPU only.
BUILT_IN = ["eager", *(name for name in ("grouped_mm", "batched_mm", "auto") if name in ALL_EXPERTS_FUNCTIONS)]
MB = 1e6


class Clock(transformers.generation.BaseStreamer):
    """Notes when each token reaches the host. The first call brings the prompt."""

    def __init__(self, now: Callable[[], float]) -> None:
        self.now = now
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(self.now())

    def end(self) -> None:
        pass


def generate(model: Any, inputs: Any, tokens: int, cpu_time: bool = False) -> tuple[float, float]:
    """Tokens a second after the first one, and the seconds until that one."""
    clock = Clock(time.process_time if cpu_time else time.perf_counter)
    model.generate(**inputs, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, streamer=clock)
    start, first, *rest = clock.times
    return len(rest) / (rest[-1] - first), first - start


def select(model: Any, name: str) -> None:
    moec.unpatch(model)
    if name == PATCHED:
        moec.patch(model)
    else:
        model.set_experts_implementation(name)


def memory() -> int:
    gc.collect()
    return psutil.Process().memory_info().rss + torch.cuda.memory_allocated()


def report_memory(model: Any, inputs: Any, tokens: int) -> None:
    for weight in model.parameters():
        weight.sum()  # weights may be mapped from disk, and count only once they are read
    generate(model, inputs, tokens)
    before = memory()

    # A model that shares the first layer's weights makes the compiler load, and build the very same kernels.
    config = copy.deepcopy(model.config)
    config.num_hidden_layers = 1
    with torch.device("meta"):
        first_layer = type(model)(config)
    first_layer.load_state_dict(model.state_dict(), strict=False, assign=True)
    first_layer.model.rotary_emb = model.model.rotary_emb
    moec.patch(first_layer.eval())
    generate(first_layer, inputs, tokens)
    compiled = memory()

    moec.patch(model)
    generate(model, inputs, tokens)
    added = memory() - compiled
    print(f"Memory: {before / MB:.0f} MB unpatched, {(compiled - before) / MB:+.0f} MB for the compiler and kernels,")
    print(f"then {added / MB:+.1f} MB ({added / before:+.2%}) for patching every layer and generating.\n")


def main(
    name: str = GRANITE,
    device: str = "cpu",
    tokens: int = typer.Option(32, min=2),
    rounds: int = typer.Option(5, min=1),
    against: str = ",".join(BUILT_IN),
    cpu_time: bool = False,
) -> None:
    peers = against.split(",")
    if cpu_time:
        torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(PROMPT, return_tensors="pt").to(device)
    where = torch.cuda.get_device_name(device) if model.device.type == "cuda" else f"{torch.get_num_threads()} threads"
    print(f"{name}, bf16, {where}, torch {torch.__version__}, transformers {transformers.__version__}")
    clock = "CPU" if cpu_time else "wall"
    print(
        f"A prompt of {inputs.input_ids.shape[1]} tokens, {tokens} new, medians of {rounds} rounds, in {clock} time.\n"
    )
    report_memory(model, inputs, tokens)
    output = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
    print(f"Text, patched: {tokenizer.decode(output[0])!r}\n")

    # The contenders take turns, so that a change in the machine's load falls on all of them.
    runs: dict[str, list[tuple[float, float]]] = {contender: [] for contender in (*peers, "moec", PATCHED)}
    for turn in range(rounds):
        for contender, results in runs.items():
            select(model, contender)
            if turn == 0:
                generate(model, inputs, 2)
            results.append(generate(model, inputs, tokens, cpu_time))

    rates = {contender: [rate for rate, _ in results] for contender, results in runs.items()}
    best = max(statistics.median(rates[contender]) for contender in peers)
    print("| Implementation | Tokens a second | Range | Against transformers' best | First token, ms |")
    print("|---|---|---|---|---|")
    for contender, found in rates.items():
        rate, wait = statistics.median(found), statistics.median(wait for _, wait in runs[contender])
        spread = f"{min(found):.1f} to {max(found):.1f}"
        print(f"| `{contender}` | {rate:.1f} | {spread} | {rate / best:.2f}× | {wait * 1e3:.0f} |")


if __name__ == "__main__":
    typer.run(main)
