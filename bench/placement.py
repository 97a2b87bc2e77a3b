"""How well a placement planned on half of a text balances the other half, on Granite 3.1 1B's own routing.

python -m bench.placement [--ranks 8] [--spare 8] [--save tests/support/granite_loads.json]

Recording the routing takes about a minute on a CPU.
"""

from __future__ import annotations

import json
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import torch
import typer
from torch import Tensor

import moec
from moec.parallel.placement import Seating

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PASSAGES, LENGTH, EXPERTS = 32, 128, 32


@torch.no_grad()
def record() -> Tensor:
    """The ids [layer, token, slot] of passages from Python's language reference, evenly spaced and in its order."""
    import transformers

    text = " ".join(" ".join(topics.values()).split())
    starts = range(0, len(text), len(text) // PASSAGES + 1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    tokens = torch.tensor([tokenizer(text[start : start + 16 * LENGTH]).input_ids[1 : LENGTH + 1] for start in starts])
    model = transformers.AutoModel.from_pretrained(GRANITE, dtype=torch.bfloat16)
    op, found = moec.compile(moec.patch(model)[0].spec), []
    for layer in model.layers:
        layer.block_sparse_moe.register_forward_pre_hook(
            lambda block, inputs: found.append(op.route(inputs[0], router=block.router.weight)[0].flatten(0, 1))
        )
    for name, module in model.named_modules():  # few CPUs have a fast bfloat16 product
        if isinstance(module, torch.nn.Linear) and "self_attn" in name:
            module.float().register_forward_pre_hook(lambda _, inputs: inputs[0].float())
            module.register_forward_hook(lambda _, inputs, out: out.bfloat16())
    model(tokens, use_cache=False)
    return torch.stack(found)


def imbalance(placement: moec.Placement, ids: Tensor) -> float:
    """The busiest rank's slots over the mean, with the tokens shared among the ranks and seated as a layer does."""
    seating = Seating(placement, ids.device)
    seats = torch.cat([seating.seats(own, rank) for rank, own in enumerate(ids.chunk(placement.ranks))])
    return seating.owners[seats].flatten().bincount().max().item() * placement.ranks / ids.numel()


def report(ids: Tensor, ranks: int, spare: int) -> dict[str, list[float]]:
    """Each layer's imbalance on the second half of the tokens."""
    found: dict[str, list[float]] = {}
    for first, second in (layer.chunk(2) for layer in ids):
        loads = moec.count_load(first, EXPERTS)
        placements = {"Unplanned": moec.Placement.even(EXPERTS, ranks)}
        placements |= {
            f"Planned, {count} spare slots": moec.plan_placement(loads, ranks, count) for count in (0, spare)
        }
        for name, placement in placements.items():
            found.setdefault(name, []).append(imbalance(placement, second))
    return found


def save_loads(ids: Tensor, path: Path) -> None:
    layers = (json.dumps([moec.count_load(half, EXPERTS).tolist() for half in layer.chunk(2)]) for layer in ids)
    path.write_text("[\n" + ",\n".join(layers) + "\n]\n")


def main(ranks: int = 8, spare: int = 8, save: Path | None = None) -> None:
    ids = record()
    print(f"| Busiest of {ranks} ranks ÷ mean | Median layer | Worst layer |\n|---|---|---|")
    for name, figures in report(ids, ranks, spare).items():
        print(f"| {name} | {statistics.median(figures):.2f} | {max(figures):.2f} |")
    if save:
        save_loads(ids, save)


if __name__ == "__main__":
    typer.run(main)
