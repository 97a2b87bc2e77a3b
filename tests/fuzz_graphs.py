"""Differential fuzzing of random graphs against the interpreter. From the checkout:

python -m tests.fuzz_graphs simulated --graphs 2000 --seed 0

Graph n is `random_graph(n)`, and its token count, family, dtype and direction follow from n too.
"""

import argparse
import random
import sys
import traceback
from collections import Counter

import torch
from torch.overrides import TorchFunctionMode

from moec.errors import TargetError
from moec.ir.interpret import interpret
from moec.ir.schedule import FAMILIES, Schedule
from moec.runtime.check import TOLERANCE, compare, compare_gradients, distance, graph_inputs
from tests.support.graphs import random_graph
from tests.support.machines import MACHINES, SIMULATED_TVM

HEIGHTS = {"decode": 16, "stream": 16, "tile": 64}
MOST_TOKENS = {"decode": 4, "stream": 24, "tile": 70}
BACKWARD_SHARE = 0.25


def rounding_error(op, tensors):
    """How far plain torch is from float64, when it rounds each value as the graph says. A deep graph adds up more."""
    graph, dtype = op.definition.graph(), tensors["x"].dtype
    inputs = graph_inputs(graph, tensors)
    rounded = {value: dtype for value in graph.ops if value.type.element == "model"}
    plain = interpret(graph, inputs, dtype=torch.float32, rounded=rounded)["y"]
    return distance(plain.to(dtype), interpret(graph, inputs)["y"])


class OtherOrder(TorchFunctionMode):
    """Moves each product's result by about one rounding, as summing it in another order would."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result * (1 + 2**-23 * torch.randn_like(result)) if "matmul" in function.__name__ else result


def gradient_errors(op, tensors):
    """How far plain torch's fp32 gradients lie from its float64 ones, at worst. One that cancels is all rounding."""
    graph = op.definition.graph()

    def gradients(dtype):
        leaves = {name: tensor.to(dtype).requires_grad_() for name, tensor in tensors.items()}
        results = interpret(graph, graph_inputs(graph, leaves), dtype=dtype).values()
        generator = torch.Generator().manual_seed(0)
        loss = sum((result * torch.randn(result.shape, generator=generator)).sum() for result in results)
        return torch.autograd.grad(loss, list(leaves.values()), allow_unused=True, materialize_grads=True)

    exact, errors = gradients(torch.float64), dict.fromkeys(tensors, 0.0)
    torch.manual_seed(0)
    for _ in range(8):
        with OtherOrder():
            plain = gradients(torch.float32)
        for name, found, wanted in zip(tensors, plain, exact, strict=True):
            overall, worst = distance(found, wanted.reshape(-1, wanted.shape[-1]))
            errors[name] = max(errors[name], overall, worst * (name == "x"))
    return errors


def run_case(machine, seed):
    """Raises if the kernels are wrong. Gives the reason if the case says nothing about them, and else "passed"."""
    source = random.Random(seed)
    family, backward = source.choice(FAMILIES), source.random() < BACKWARD_SHARE
    dtypes = (torch.float32, torch.float16, torch.bfloat16)[machine.backend == "tvm" :]
    dtype = torch.float32 if backward else source.choice(dtypes)
    options = {"chunk": source.choice((16, 32)), "fuse_logits": family != "decode" and source.random() < 0.5}
    schedule = Schedule(family, height=HEIGHTS[family], dependent=source.random() < 0.5, **options)
    op = machine.compile(random_graph(seed), schedule=schedule if source.random() < 0.7 else None)
    tensors = machine.inputs(op, source.randint(1, MOST_TOKENS[family]), dtype, seed=seed)
    try:
        found = compare(op, tensors)
        errors = compare_gradients(op, tensors) if backward else {}
    except TargetError as error:
        if "bytes of shared memory" in str(error):
            return "skipped: the forced schedule needs too much shared memory"
        raise
    assert not found.misrouted, found
    if not found.passed:
        overall, worst = rounding_error(op, tensors)
        allowed = [max(found.tolerance, 2 * error) for error in (overall, worst)]
        assert found.error <= allowed[0] and found.worst_token <= allowed[1], (found, overall, worst)
        return "skipped: plain torch rounds about as badly"
    if beyond := {name: error for name, error in errors.items() if error > 2 * TOLERANCE[dtype]}:
        plain = gradient_errors(op, tensors)
        assert all(plain[name] > min(error / 4, 0.1) for name, error in beyond.items()), (beyond, plain)
        return "skipped: plain torch's gradients round about as badly"
    return "passed"


def fuzz(machine, seeds):
    """How many cases had each outcome, and a description of each failure."""
    outcomes, failures = Counter(), []
    for seed in seeds:
        try:
            outcomes[run_case(machine, seed)] += 1
        except Exception:
            outcomes["failed"] += 1
            failures.append(f"graph {seed}: {traceback.format_exc(-3, chain=False)}")
    return outcomes, failures


def main():
    machines = {str(machine): machine for machine in (*MACHINES, SIMULATED_TVM)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("machine", choices=machines)
    parser.add_argument("--graphs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="the first graph's")
    options = parser.parse_args()
    torch.use_deterministic_algorithms(True, warn_only=True)  # so that outputs and scratch start as NaN
    totals, end = Counter(), options.seed + options.graphs
    for start in range(options.seed, end, 25):
        outcomes, failures = fuzz(machines[options.machine], range(start, min(start + 25, end)))
        totals += outcomes
        print(*failures, ", ".join(f"{count} {what}" for what, count in totals.items()), sep="\n", flush=True)
    return bool(totals["failed"])


if __name__ == "__main__":
    sys.exit(main())
