"""`op.grouped` as torchtitan's grouped experts. This runs without torchtitan, and checks itself against a plain loop.

torchtitan sorts the rows itself, may pad them, and keeps the gate and up weights apart. moec reads all of that where
it lies. To use it there, copy `grouped_forward` into a module of your own, beside

    from torchtitan.config import derive, override
    from torchtitan.models.common.moe import GroupedExperts

    class MoecExperts(GroupedExperts):
        @dataclass(kw_only=True, slots=True)
        class Config(GroupedExperts.Config):
            expert_parallel: int = 1  # the op is for a rank's own experts

        def __init__(self, config):
            super().__init__(config)
            experts = config.num_experts // config.expert_parallel
            self.op = moec.compile(moec.LayerSpec(config.dim, config.hidden_dim, experts, top_k=1))

        forward = grouped_forward

    @override(target=GroupedExperts.Config, exact=True, description="moec's grouped experts")
    def moec_experts(config, *, expert_parallel=1):
        return derive(config, MoecExperts.Config, expert_parallel=expert_parallel)

and pass `--override.imports your_module.moec_experts`. That follows the source of torchtitan's `GroupedExperts` with
`w1_EFD`, `w2_EDF`, `w3_EFD` and SwiGLU, and has not been run inside torchtitan.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.functional import silu

import moec


def grouped_forward(self: nn.Module, x_RD: Tensor, num_tokens_per_expert_E: Tensor) -> Tensor:
    gate, up, down = (
        (weight.to_local() if isinstance(weight, DTensor) else weight).bfloat16()
        for weight in (self.w1_EFD, self.w3_EFD, self.w2_EDF)
    )
    return self.op.grouped(x_RD.bfloat16(), num_tokens_per_expert_E, gate=gate, up=up, down=down).type_as(x_RD)


class GroupedExperts(nn.Module):
    """Stands in for torchtitan's class, with the same weights and the same call."""

    def __init__(self, dim: int, hidden_dim: int, num_experts: int) -> None:
        super().__init__()
        self.w1_EFD = nn.Parameter(torch.randn(num_experts, hidden_dim, dim) * dim**-0.5)
        self.w2_EDF = nn.Parameter(torch.randn(num_experts, dim, hidden_dim) * hidden_dim**-0.5)
        self.w3_EFD = nn.Parameter(torch.randn(num_experts, hidden_dim, dim) * dim**-0.5)

    def forward(self, x_RD: Tensor, num_tokens_per_expert_E: Tensor) -> Tensor:
        counts = num_tokens_per_expert_E.tolist()
        *groups, padding = x_RD.split([*counts, len(x_RD) - sum(counts)])
        experts = zip(groups, self.w1_EFD, self.w3_EFD, self.w2_EDF, strict=True)
        outputs = [(silu(rows @ gate.T) * (rows @ up.T)) @ down.T for rows, gate, up, down in experts]
        return torch.cat([*outputs, torch.zeros_like(padding)])


class MoecExperts(GroupedExperts):
    def __init__(self, dim: int, hidden_dim: int, num_experts: int) -> None:
        super().__init__(dim, hidden_dim, num_experts)
        self.op = moec.compile(moec.LayerSpec(dim, hidden_dim, num_experts, top_k=1))

    forward = grouped_forward


def main() -> None:
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        experts = MoecExperts(dim=128, hidden_dim=64, num_experts=4).bfloat16()
        plain = GroupedExperts(dim=128, hidden_dim=64, num_experts=4)
        rows, seed = torch.randn(2, 64, 128).bfloat16()
        counts = torch.tensor([20, 0, 33, 5])  # an idle expert, and six rows of padding
    plain.load_state_dict(experts.state_dict())

    def results(module: nn.Module, x: Tensor) -> list[Tensor]:
        y = module(x.requires_grad_(), counts)
        return [y.detach(), *torch.autograd.grad(y, [x, *module.parameters()], seed.to(y))]

    names = ["output", "gradient of the rows", *(f"gradient of {name}" for name, _ in plain.named_parameters())]
    for name, found, expected in zip(names, results(experts, rows.clone()), results(plain, rows.float()), strict=True):
        error = float((found - expected).norm() / expected.norm())
        print(f"{name}: relative error {error:.1e}")
        if not error < 2e-2:
            raise SystemExit("That is more than bfloat16 explains.")


if __name__ == "__main__":
    main()
