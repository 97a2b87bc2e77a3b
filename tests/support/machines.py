"""The places where generated kernels run, behind one interface, and the assertions that tests share."""

import os
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec

import pytest
import torch

import moec
from moec.ir.dtype import DType
from moec.ir.target import load_target, targets
from moec.runtime import layout
from moec.runtime.check import TOLERANCE, compare, distance, random_inputs
from moec.runtime.definition import Definition
from moec.scheduling.buckets import MAX_TOKENS, bucket
from moec.scheduling.model import model_of

HAS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
# Builds are slow, so by default a few sweeps take a sample. With this set they take everything, in hours.
EVERYTHING = bool(os.environ.get("MOEC_TEST_ALL"))
slow = pytest.mark.skipif(not EVERYTHING, reason="set MOEC_TEST_ALL=1")

# Most tests use this layer, so that they share kernels.
SMALL = moec.LayerSpec(hidden=64, intermediate=32, experts=6, top_k=2)
# A count that suits each family for `SMALL`, and leaves its tiles ragged.
TOKENS = {"decode": 3, "stream": 13, "tile": 50}


@dataclass(frozen=True)
class Machine:
    name: str
    target: str
    device: str
    simulate: bool = False
    backend: str = "auto"
    seed: int = 0  # of a simulation's orders and timings

    def __str__(self):
        return self.name if self.backend == "auto" else f"{self.name}-{self.backend}{self.seed or ''}"

    def compile(self, spec, family=None, dtype=torch.bfloat16, schedule=None, **options):
        """With `family`, every call takes that family's schedule, however many tokens it has."""
        if family:
            schedule = schedule_in(family, spec, self.target, DType.from_torch(dtype))
        return moec.compile(spec, self.target, self.backend, simulate=self.simulate, schedule=schedule, **options)

    def module(self, spec, dtype=torch.bfloat16, **options):
        return moec.MoE(spec, self.device, dtype, self.target, self.backend, simulate=self.simulate, **options)

    def inputs(self, op, tokens, dtype=torch.bfloat16, entry="forward", given=None, seed=0):
        """Random tensors, with the same values on every machine."""
        return self.move(random_inputs(op.definition.graph(entry, given), tokens, dtype, seed=seed))

    def move(self, tensors):
        return {name: tensor.to(self.device) for name, tensor in tensors.items()}


SIMULATED = Machine("simulated", "h100", "cpu", simulate=True)
GPU = Machine("gpu", "h100", "cuda")
MACHINES = [SIMULATED, *[Machine("cpu", "cpu", "cpu")] * ("cpu" in targets()), GPU]
SIMULATED_TVM = replace(SIMULATED, backend="tvm")
if EVERYTHING and find_spec("tvm"):
    MACHINES += [SIMULATED_TVM, replace(SIMULATED_TVM, seed=1000), replace(GPU, backend="tvm")]


@cache
def schedule_in(family, layer, target_name, dtype=DType.bfloat16):
    """The cost model's choice within a family, at the least token count from `TOKENS` up where it offers one."""
    target = load_target(target_name)
    work = Definition(layer).work(dtype, target)
    buckets = [1 << n for n in range(MAX_TOKENS.bit_length())]
    least = bucket(TOKENS[family])
    for tokens in sorted(buckets, key=lambda tokens: (tokens < least, abs(tokens - least))):
        if family == "decode" and tokens > least:
            continue
        for schedule in model_of(target).outlines(work, target, tokens):
            if schedule.family == family:
                return schedule
    pytest.skip(f"{target_name} has no {family} schedule for this layer")


def sample_on_cpu(machine, position=1):
    """Each new layer costs TVM seconds, and the simulator nothing, so by default the CPU takes every fourth case."""
    if machine.name == "cpu" and position % 4 and not EVERYTHING:
        pytest.skip("set MOEC_TEST_ALL=1")


def assert_exact(op, tensors, out=None, entry="forward"):
    """Within the numerical contract of the float64 reference, and routed as it is."""
    found = compare(op, tensors, out, entry)
    assert found.passed, found


def assert_close(out, reference):
    """Within the contract's tolerance for `out`'s dtype, overall and for each token."""
    assert out.shape == reference.shape
    errors = distance(out, reference.double().flatten(0, -2))
    assert max(errors) <= TOLERANCE[out.dtype], errors


def only(tensors, op, entry):
    """Those of a whole layer's tensors that an entry point takes."""
    graph = op.definition.graph(entry)
    return {name: tensor for name, tensor in tensors.items() if layout.supplied(graph, name)}


def offset(tensor):
    """A copy that starts one element into its storage."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
