"""Fine-tunes Granite 3.1 1B's last layers with and without moec, and times one layer's forward and backward passes.

python bench/finetune.py [--device cuda] [--steps 20] [--layers 2] [--rounds 7] [--dtypes float32] [--cpu-time]

The text is from Python's language reference. --cpu-time runs one thread and counts only the time that it gets, which is
steadier on a busy machine.
"""

from __future__ import annotations

import copy
import statistics
import time
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
import typer
from torch import Tensor

import moec

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PEERS = ("eager", "grouped_mm")  # batched_mm would copy an expert's weights for every slot
SEQUENCES, LENGTH = 4, 128


@torch.no_grad()
def cut(model: Any, ids: Tensor, layers: int) -> Tensor:
    """Leave the model only its last layers, and give the embeddings that stand for all before them."""
    body, found = model.model, []
    hook = body.layers[-layers].register_forward_pre_hook(lambda _, inputs: found.append(inputs[0]))
    body(ids, use_cache=False)
    hook.remove()
    body.layers, model.config.num_hidden_layers = body.layers[-layers:], layers
    return found[0] / model.config.embedding_multiplier


def fine_tune(model: Any, embeddings: Tensor, ids: Tensor, steps: int, patch: bool) -> list[float]:
    """Each step's loss, on a copy of the model. The sequences take turns, one a step."""
    model = copy.deepcopy(model)
    if patch:
        moec.patch(model)
    model.train().requires_grad_(False).model.layers.requires_grad_()
    optimiser, losses = torch.optim.AdamW(model.model.layers.parameters(), lr=1e-4, fused=True), []
    for step in range(steps):
        turn = [step % len(ids)]
        loss = model(inputs_embeds=embeddings[turn], labels=ids[turn], use_cache=False).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return losses


def report_curves(model: Any, embeddings: Tensor, ids: Tensor, steps: int) -> None:
    curves = list(zip(*(fine_tune(model, embeddings, ids, steps, patch) for patch in (False, True)), strict=True))
    print("| Step | transformers | moec | Difference |\n|---|---|---|---|")
    for step, (expected, found) in enumerate(curves, 1):
        print(f"| {step} | {expected:.4f} | {found:.4f} | {found - expected:+.1e} |")
    print(f"\nThe curves differ by at most {max(abs(found - expected) for expected, found in curves):.1e}.\n")


def report_speed(model: Any, embeddings: Tensor, rounds: int, cpu_time: bool) -> None:
    """The last MoE block, on its real inputs."""
    block, found = model.model.layers[-1].block_sparse_moe, []
    hook = block.register_forward_pre_hook(lambda _, inputs: found.append(inputs[0]))
    with torch.no_grad():
        model.model(inputs_embeds=embeddings.to(model.dtype), use_cache=False)
    hook.remove()
    x, seed, now = (
        found[0].requires_grad_(),
        torch.randn_like(found[0]),
        time.process_time if cpu_time else time.perf_counter,
    )

    def seconds() -> float:
        torch.get_device_module(x.device).synchronize()
        start = now()
        torch.autograd.grad(block(x), [x, *block.parameters()], seed)
        torch.get_device_module(x.device).synchronize()
        return now() - start

    moec.patch(model.train())
    seconds()  # builds the kernels
    moec.unpatch(model)
    # The sides take turns, so that a change in the machine's load falls on all of them.
    times: dict[str, list[float]] = {name: [] for name in (*PEERS, "moec.patch")}
    for _ in range(rounds):
        for name, samples in times.items():
            model.set_experts_implementation(name) if name in PEERS else moec.patch(model)
            samples.append(seconds())
        moec.unpatch(model)
    best = min(statistics.median(times[name]) for name in PEERS)
    print(f"One block, forward and backward, {SEQUENCES * LENGTH} tokens, {model.dtype}, medians of {rounds} rounds:\n")
    print("| Implementation | ms | Range | Against transformers' best |\n|---|---|---|---|")
    for name, samples in times.items():
        median, spread = statistics.median(samples), f"{min(samples) * 1e3:.1f} to {max(samples) * 1e3:.1f}"
        print(f"| `{name}` | {median * 1e3:.1f} | {spread} | {best / median:.2f}× |")
    print()


def main(
    device: str = "cpu",
    steps: int = typer.Option(20, min=0, help="0 only times the layer."),
    layers: int = typer.Option(2, min=1, max=24),
    rounds: int = typer.Option(7, min=1),
    dtypes: str = typer.Option("float32,bfloat16", help="To time the layer in. The curves are in float32."),
    cpu_time: bool = False,
) -> None:
    if cpu_time:
        torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32).to(device)
    text = " ".join(topics["assignment"].split())
    ids = transformers.AutoTokenizer.from_pretrained(GRANITE)(text, return_tensors="pt").input_ids
    ids = ids[0, : SEQUENCES * LENGTH].view(SEQUENCES, LENGTH).to(device)
    where = torch.cuda.get_device_name(device) if model.device.type == "cuda" else f"{torch.get_num_threads()} threads"
    print(f"{GRANITE}, {where}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    embeddings = cut(model, ids, layers)
    if steps:
        report_curves(model, embeddings, ids, steps)
    for dtype in filter(None, dtypes.split(",")):
        report_speed(model.to(getattr(torch, dtype)), embeddings, rounds, cpu_time)


if __name__ == "__main__":
    typer.run(main)
