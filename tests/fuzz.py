"""Differential fuzzing against the interpreter. From the checkout:

python -m tests.fuzz cpu --programs 250 --each 40 --seed 1

A program is a random spec, schedule, dtype and layout. Each of its cases has its own token count, values and routing.
"""

import argparse
import random
import sys
import traceback
from collections import Counter
from dataclasses import replace

import hypothesis
import torch

from moec.errors import TargetError
from moec.ir.formats import FORMATS, activation_group
from moec.ir.schedule import FAMILIES, TvmTiling
from moec.runtime.check import compare
from moec.scheduling.buckets import bucket
from tests.support.machines import MACHINES, SIMULATED_TVM
from tests.support.strategies import calls, laid_out

ROUTINGS = ("random", "one token", "tied", "skewed", "unused slots")
FP8_FORMATS = [name for name in FORMATS if activation_group(name)]


def steer(tensors, routing, choices):
    """Make the routing a hard one, in place."""
    for name, tensor in tensors.items():
        if routing == "one token" and name in ("x", "router_input", "ids", "token_ids"):
            tensor[1:] = tensor[0].clone()
        elif routing == "tied" and name in ("router", "router_bias", "selection_bias"):
            tensor.zero_()
        elif routing == "skewed" and name in ("router_bias", "selection_bias"):
            tensor[0] += 2
        elif routing == "unused slots" and name == "ids":
            tensor[::2, 0], tensor[1::3, -1] = -1, choices
        elif name == "ids":
            tensor[tensor >= choices] = -1


def for_tvm(call, source):
    """TVM's Hopper kernels are 16-bit or FP8, and have choices of their own."""
    if call.spec.weights != "model":
        call = replace(call, spec=call.spec.quantized(source.choice(FP8_FORMATS), "fp8"))
    schedule, options = (
        call.schedule.through(TvmTiling),
        {"pingpong": source.random() < 0.5, "stagger": source.randint(0, 2)},
    )
    for kind in ("gather_gemm", "grouped_gemm"):
        schedule = schedule.with_tiling(kind, **options)
    return replace(call, schedule=schedule, dtype=torch.bfloat16 if call.dtype == torch.float32 else call.dtype)


def run_case(machine, op, call, source):
    most = bucket(call.tokens)  # so that the cases share their kernels
    tokens, routing = source.randint(most // 2 + 1, most), source.choice(ROUTINGS)
    tensors = machine.inputs(
        op, tokens, call.dtype, given=(*call.given, *call.spec.scales), seed=source.getrandbits(30)
    )
    steer(tensors, routing, call.spec.choices)
    if "expert_scale" in tensors:
        tensors["expert_scale"].abs_()  # gates of opposite signs may cancel, which no precision survives
    found = compare(op, laid_out(tensors, call.layout))
    assert found.passed, (found, tokens, routing)


def fuzz(machine, family, programs, each, seed=0):
    """How many cases had each outcome, and a description of each program that failed."""
    outcomes, failures, seen = Counter(), [], set()

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=programs,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(calls(family, packed=True))
    def check(call):
        hypothesis.assume(call.spec not in seen)  # hypothesis likes to vary one thing at a time
        seen.add(call.spec)
        source = random.Random(call.seed)
        call = for_tvm(call, source) if machine.backend == "tvm" else call
        op = machine.compile(call.spec, schedule=call.schedule)
        try:
            for _ in range(each):
                run_case(machine, op, call, source)
                outcomes["passed"] += 1
        except Exception as error:
            if isinstance(error, TargetError) and "bytes of shared memory" in str(error):
                outcomes["skipped: the random schedule needs too much shared memory"] += each
                hypothesis.reject()
            failures.append(f"{call}\n{traceback.format_exc(-2, chain=False)}")

    check()
    return outcomes, failures


def main():
    machines = {str(machine): machine for machine in (*MACHINES, SIMULATED_TVM)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("machine", choices=machines)
    parser.add_argument("--programs", type=int, default=30, help="shared among the families")
    parser.add_argument("--each", type=int, default=2, help="cases for each program")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    torch.use_deterministic_algorithms(True, warn_only=True)  # so that outputs and scratch start as NaN
    failed = False
    for family in FAMILIES:
        programs = -(-options.programs // len(FAMILIES))
        outcomes, failures = fuzz(machines[options.machine], family, programs, options.each, options.seed)
        print(*failures, f"{family}: cases {dict(outcomes)}, {len(failures)} programs failed", sep="\n", flush=True)
        failed |= bool(failures)
    return failed


if __name__ == "__main__":
    sys.exit(main())
