"""A prediction, not a measurement: DeepSeek-V3's traffic and imbalance on 8, 32 and 144 H100s, in bfloat16.

python -m bench.traffic

Routing is drawn at random under the model's own group rule, and goes through moec's planner and replica choice. Times
are lower bounds from nominal rates: they leave out latency, the router and the shared expert.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

import moec
from moec.ir.interpret import top_k
from moec.ir.target import load_target
from moec.parallel.exchange import parcel
from moec.parallel.placement import Seating
from moec.tuning.workload import SKEW

SPEC = moec.LayerSpec.load("deepseek-v3")
SPARE = {8: 8, 32: 32, 144: 32}  # slots, by the number of GPUs
TOKENS = (4096, 32)  # on each GPU: a prefill and a decode step
NODE, NVLINK, NETWORK = 8, 450e9, 50e9  # GPUs in a node, and one GPU's bytes a second each way
SAMPLE, STEPS = 16384, 5


@dataclass(frozen=True)
class Step:
    remote: float  # other ranks that a token needs, on average
    sent: float  # bytes from a GPU, out and back, on average
    exchange: float  # seconds, on the busiest link
    imbalance: float  # the busiest rank's slots over the mean
    compute: float  # seconds, on the slowest rank


def routing(spec: moec.LayerSpec, tokens: int) -> Tensor:
    """Ids whose busiest expert has `SKEW` times the mean load, as in Granite on real text."""
    generator = torch.Generator().manual_seed(0)
    liking, noise = (
        torch.randn(spec.experts, generator=generator),
        torch.randn(tokens, spec.experts, generator=generator),
    )

    def choose(spread: float, count: int) -> Tensor:
        return top_k((noise[:count] + spread * liking).sigmoid(), spec.top_k, spec.group_rule)

    low, high = 0.0, 1.0
    for _ in range(8):
        counts = moec.count_load(choose(middle := (low + high) / 2, 4096), spec.experts)
        low, high = (middle, high) if counts.max() < SKEW * counts.float().mean() else (low, middle)
    return choose(low, tokens)


def predict(spec: moec.LayerSpec, placement: moec.Placement, ids: Tensor, fixed: bool = False) -> Step:
    """One call, with ids [rank, token, slot]."""
    ranks, tokens, _ = ids.shape
    seating, gpu = Seating(placement, torch.device("cpu")), load_target("h100")
    seats = torch.stack([seating.seats(own, rank) for rank, own in enumerate(ids)])
    others, nodes = ~torch.eye(ranks, dtype=torch.bool), torch.arange(ranks) // NODE
    needs = torch.zeros(ranks, tokens, ranks, dtype=torch.bool).scatter_(2, seating.owners[seats], True).sum(1) * others
    rows = others * tokens if fixed else needs  # [from, to]

    row = torch.empty(0, spec.hidden, dtype=torch.bfloat16)
    size = parcel([row, torch.empty(0, spec.top_k), torch.empty(0, spec.top_k)], 1)[0].nbytes + 2 * spec.hidden
    near = nodes[:, None] == nodes
    links = ((rows * near, NVLINK), (rows * ~near, NETWORK))
    exchange = max(link.sum(side).max().item() * size / rate for link, rate in links for side in (0, 1))

    loads = seats.flatten().bincount(minlength=len(seating.owners))
    slots, hit = (seating.owners.bincount(each.double())[:ranks] for each in (loads, loads > 0))
    weights = (2 + spec.gated) * spec.hidden * spec.intermediate
    compute = torch.maximum(2 * slots * weights / gpu.flops, 2 * hit * weights / gpu.bandwidth).max().item()
    remote, sent = needs.sum().item() / ranks / tokens, rows.sum().item() * size / ranks
    return Step(remote, sent, exchange, (slots.max() / slots.mean()).item(), compute)


def main() -> None:
    recorded, later = routing(SPEC, 2 * SAMPLE).chunk(2)
    generator, loads = torch.Generator().manual_seed(0), moec.count_load(recorded, SPEC.experts)

    def typical(placement: moec.Placement, steps: Tensor, fixed: bool = False) -> Step:
        found = torch.tensor([[*vars(predict(SPEC, placement, later[step], fixed)).values()] for step in steps])
        return Step(*found.median(0).values.tolist())

    print("Predicted, for one DeepSeek-V3 layer in bfloat16. Bytes and times are with the planned placement.\n")
    print("| GPUs | Spare slots | Tokens a GPU | Exchange | Remote ranks a token | MB sent by a GPU | ", end="")
    print("Busiest ÷ mean, unplanned | Planned | Exchange, µs | Experts, µs |\n" + "|---" * 10 + "|")
    for ranks, spare in SPARE.items():
        even, planned = moec.Placement.even(SPEC.experts, ranks), moec.plan_placement(loads, ranks, spare)
        for tokens in TOKENS:
            steps = torch.randint(SAMPLE, (STEPS, ranks, tokens), generator=generator)
            before = typical(even, steps).imbalance
            for kind in ("exact", "fixed")[: 1 + (tokens == min(TOKENS))]:
                step = typical(planned, steps, kind == "fixed")
                cells = [ranks, spare, f"{tokens:,}", kind, f"{step.remote:.1f}", f"{step.sent / 1e6:,.1f}"]
                cells += [f"{before:.2f}", f"{step.imbalance:.2f}"]
                cells += [f"{step.exchange * 1e6:,.0f}", f"{step.compute * 1e6:,.0f}"]
                print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()
