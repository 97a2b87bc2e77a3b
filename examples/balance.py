"""Trains a small character model three times, and plots its experts' load: with no balancing, with the Switch
auxiliary loss, and with the bias rule. It takes about a minute on a CPU.

python examples/balance.py [--steps 700] [--micro-batches 1] [--scaler] [--out balance.png]
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import torch
import typer
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import moec

SPEC = moec.LayerSpec(hidden=64, intermediate=64, experts=16, top_k=2, score="sigmoid", selection_bias=True)
CONTEXT, BATCH, WINDOW = 8, 512, 10  # characters read, predictions a step, and steps to a point of the plot
TEXT = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")))  # Python's reference


class Model(nn.Module):
    def __init__(self, losses: moec.Losses | None) -> None:
        super().__init__()
        self.read = nn.Sequential(nn.Embedding(128, 16), nn.Flatten(), nn.Linear(16 * CONTEXT, SPEC.hidden), nn.ReLU())
        self.norm, self.moe = nn.RMSNorm(SPEC.hidden), moec.MoE(SPEC, losses=losses)
        self.head = nn.Linear(SPEC.hidden, 128)

    def forward(self, characters: Tensor) -> Tensor:
        x = self.read(characters)
        return self.head(self.moe(self.norm(x), residual=x))


def accumulate(model: Model, batches: Sequence[Tensor], scaler: torch.amp.GradScaler) -> Tensor:
    """Adds the gradients of the micro-batches' mean loss, and gives their mean error."""
    errors = []
    for windows in batches:
        error = cross_entropy(model(windows[:, :-1]), windows[:, -1])
        loss = error + moec.aux_loss(model) if model.moe.losses else error
        scaler.scale(loss / len(batches)).backward()
        errors.append(error.detach())
    return torch.stack(errors).mean()


def train(
    steps: int, parts: int, scaled: bool, losses: moec.Losses | None = None, bias_rule: bool = False
) -> tuple[Tensor, Tensor]:
    """Each step's loss, and its load on each expert."""
    torch.manual_seed(0)
    model, scaler = Model(losses), torch.amp.GradScaler("cpu", enabled=scaled)
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    errors, counts = [], []
    for _ in range(steps):
        windows = TEXT[torch.randint(len(TEXT) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT + 1)]
        errors.append(accumulate(model, windows.chunk(parts), scaler))
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()
        loads = moec.update_bias(model) if bias_rule else moec.expert_load(model, reset=True)
        counts.append(loads["moe"].counts)
    return torch.stack(errors), torch.stack(counts)


def main(
    steps: int = typer.Option(700, min=WINDOW),
    micro_batches: int = typer.Option(1, min=1, max=BATCH),
    scaler: bool = False,
    out: Path = Path("balance.png"),
) -> None:
    steps -= steps % WINDOW
    runs = {
        "No balancing": train(steps, micro_batches, scaler),
        "Auxiliary loss, weight 0.01": train(steps, micro_batches, scaler, losses=moec.Losses(switch=0.01)),
        "Bias rule, rate 0.001": train(steps, micro_batches, scaler, bias_rule=True),
    }
    figure = Figure(figsize=(13, 4), layout="constrained")
    panels = figure.subplots(1, len(runs), sharey=True)
    for panel, (name, (errors, counts)) in zip(panels, runs.items(), strict=True):
        load = counts.view(-1, WINDOW, SPEC.experts).sum(1).float()
        last = counts[-100:].sum(0)
        result = f"loss {errors[-100:].mean():.3f}, busiest expert {last.max() / last.float().mean():.2f}× the mean"
        print(f"{name}: {result}, {int((last == 0).sum())} idle, over the last {min(steps, 100)} steps")
        panel.plot(range(WINDOW, steps + 1, WINDOW), load / load.mean(1, keepdim=True), linewidth=1)
        panel.axhline(1, color="black", linestyle=":")
        panel.set(title=f"{name}\n{result}", xlabel="step", xlim=(0, steps))
    panels[0].set(ylabel="each expert's load ÷ the mean", ylim=(0, None))
    figure.savefig(out, dpi=100)
    print(f"Wrote {out}")


if __name__ == "__main__":
    typer.run(main)
