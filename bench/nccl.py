"""Checks expert parallelism on NCCL: both exchanges, training, a placement, and a captured decode step.

python -m bench.nccl                               one process, on one GPU
torchrun --nproc-per-node 8 -m bench.nccl          one process for each GPU
python -m bench.nccl --toy                         a rehearsal in simulation, on gloo, with nothing captured
"""

from __future__ import annotations

import os
import time

import torch
import torch.distributed as dist
import typer
from torch import Tensor

import moec
from moec.cli.parallel import joined
from moec.ir.interpret import interpret
from moec.runtime import call, kinds
from moec.runtime.check import TOLERANCE, distance, graph_inputs
from moec.runtime.warmup import build_plans

SPEC = moec.LayerSpec(hidden=256, intermediate=128, experts=12, top_k=3, score="sigmoid", shared=128)
TOKENS, ROOM, DTYPE = 13, 16, torch.bfloat16
STARTED = time.monotonic()


def require(what: str, found: Tensor, expected: Tensor, slack: int = 1) -> None:
    error = distance(found, expected)[0]
    if not error <= slack * TOLERANCE[DTYPE]:
        raise SystemExit(f"rank {dist.get_rank()}: {what} has an error of {error:.1e}")
    if not dist.get_rank():
        print(f"[{time.monotonic() - STARTED:4.1f} s] {what}: error {error:.1e}")


def reference(tensors: dict[str, Tensor]) -> Tensor:
    graph = moec.compile(SPEC).definition.graph()
    return interpret(graph, graph_inputs(graph, tensors))["y"]


def build(layer: moec.MoE) -> None:
    """One bucket's kernels, side by side. With more ranks, calls build the others that they need."""
    needed = [kind for one in kinds.examples(layer, {}, None) for kind in kinds.of(one, layer.op.target, (), True)]
    build_plans(call.cached_plan(kind, ROOM) for kind in needed)


def check(device: torch.device, toy: bool) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    options = {"dtype": DTYPE, "target": "h100", "simulate": toy, "expert_parallel": dist.group.WORLD}
    layer = moec.MoE(SPEC, **options)
    if not toy:
        build(layer)
    weights = {name: one.full_tensor().double().requires_grad_() for name, one in layer.state_dict().items()}
    batches = torch.randn(3, ranks, TOKENS, SPEC.hidden, generator=torch.Generator().manual_seed(0)).to(device, DTYPE)

    x, wide = batches[0, rank].clone().requires_grad_(), batches[0].double().requires_grad_()
    y, expected = layer(x), reference(weights | {"x": wide}).view(wide.shape)
    require("the exact exchange", y, expected[rank])
    y.backward(batches[1, rank])
    expected.backward(batches[1].double())
    require("the gradient of x", x.grad, wide.grad[rank], 2)
    for name, weight in layer.named_parameters():
        require(f"the gradient of {name}", weight.grad.full_tensor(), weights[name].grad / ranks, 2)
    norm = torch.stack([weight.grad.norm() for weight in weights.values()]).norm() / ranks
    require("the gradients' norm", moec.clip_grad_norm_(layer.parameters(), 1.0).view(1, 1), norm.view(1, 1), 2)
    layer(x[:0]).sum().backward()

    held = moec.plan_placement(range(1, SPEC.experts + 1), ranks, ranks * (ranks > 1)).held
    served = moec.MoE(SPEC, placement=moec.Placement([row[::-1] for row in held]), **options).eval()
    served.load_state_dict(layer.state_dict())
    static = batches[0, rank].clone()
    with torch.no_grad(), moec.fixed_exchange(served, ROOM):
        require("the fixed exchange, with a placement", served(static), expected[rank])
        if toy:
            return
        torch.cuda.set_sync_debug_mode("error")
        served(static)
        torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            out = served(static)
        for batch in batches[1:, rank]:
            static.copy_(batch)
            graph.replay()
            require("a replay on other tokens", out, reference(weights | {"x": batch}))
            if not torch.equal(out, served(static)):
                raise SystemExit(f"rank {rank}: a replay differs from a plain call")
        graph.reset()  # NCCL cannot close while a graph holds its kernels


def main(toy: bool = False) -> None:
    device = torch.device("cpu" if toy else "cuda")
    if dist.is_torchelastic_launched():
        with joined(device):
            check(device, toy)
    else:
        os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
        dist.init_process_group("gloo" if toy else "nccl", store=dist.HashStore(), rank=0, world_size=1)
        check(device, toy)
        dist.destroy_process_group()
    print("Passed.")


if __name__ == "__main__":
    typer.run(main)
