"""Times a LoRA step on one MoE block of Granite 3.1 1B's sizes, beside PEFT's own and beside frozen experts.

python -m bench.lora [--device cuda] [--rank 16] [--tokens 512] [--cpu-time]

--cpu-time runs one thread and counts only the time that it gets, which is steadier on a busy machine.
"""

from __future__ import annotations

import copy
import statistics
import time
from typing import Any

import peft
import torch
import transformers
import typer

import moec

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TARGETS = ["experts.gate_up_proj", "experts.down_proj"]


def block_of(model: Any, patch: bool, rank: int) -> torch.nn.Module:
    model = copy.deepcopy(model).train().requires_grad_(False)
    if patch:
        moec.patch(model)
    if rank:
        peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=[], target_parameters=TARGETS))
    return model.model.layers[0].block_sparse_moe


def main(device: str = "cpu", rank: int = 16, tokens: int = 512, rounds: int = 9, cpu_time: bool = False) -> None:
    if cpu_time:
        torch.set_num_threads(1)
    config = transformers.AutoConfig.from_pretrained(GRANITE, num_hidden_layers=1, vocab_size=8)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="grouped_mm")
    model = model.to(device, torch.bfloat16)
    blocks = {
        "PEFT on `grouped_mm`": block_of(model, False, rank),
        "PEFT on moec": block_of(model, True, rank),
        "moec, frozen experts and no LoRA": block_of(model, True, 0),
    }
    x = torch.randn(1, tokens, config.hidden_size, device=device, dtype=torch.bfloat16, requires_grad=True)
    seed, now = torch.randn_like(x), time.process_time if cpu_time else time.perf_counter

    def seconds(block: torch.nn.Module) -> float:
        torch.get_device_module(x.device).synchronize()
        start = now()
        torch.autograd.grad(block(x), [x, *(it for it in block.parameters() if it.requires_grad)], seed)
        torch.get_device_module(x.device).synchronize()
        return now() - start

    # The sides take turns, so that a change in the machine's load falls on all of them. The first round builds.
    samples = [[seconds(block) for block in blocks.values()] for _ in range(rounds + 1)][1:]
    print(f"Forward and backward, {tokens} tokens, rank {rank}, bf16, medians of {rounds} rounds:\n")
    print("| Block | ms | Range |\n|---|---|---|")
    for name, times in zip(blocks, zip(*samples, strict=True), strict=True):
        print(f"| {name} | {statistics.median(times) * 1e3:.1f} | {min(times) * 1e3:.1f} to {max(times) * 1e3:.1f} |")


if __name__ == "__main__":
    typer.run(main)
