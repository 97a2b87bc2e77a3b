"""Checking and timing candidates. These functions run in the one worker that holds the device."""

from __future__ import annotations

import gc
import math
import pickle
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from moec.backends.base import executable_type
from moec.errors import TargetError
from moec.ir.dtype import DType
from moec.ir.expr import evaluate
from moec.ir.graph import Graph
from moec.ir.interpret import interpret
from moec.ir.kernel import TOKENS
from moec.ir.target import Target
from moec.runtime import ops
from moec.runtime.call import bind
from moec.runtime.check import distance, graph_inputs, reference, tolerances
from moec.runtime.compiled import CompiledLayer
from moec.runtime.definition import decode
from moec.runtime.entry import Entry
from moec.runtime.layout import stack_axis, supplied
from moec.tuning.candidates import Candidate
from moec.tuning.timing import Sampler, Timer
from moec.tuning.workload import Weights, Workload


@dataclass(frozen=True)
class Setting:
    """Everything but the candidate. It comes with each job, so a worker that was replaced sets itself up again."""

    definition: str
    entry: str
    dtype: DType
    target: Target
    device: str
    threads: int
    tokens: int
    routing: str | tuple[tuple[int, ...], ...]


class _Bench:
    def __init__(self, setting: Setting, weights: Weights) -> None:
        self.setting, self.weights, self.device = setting, weights, torch.device(setting.device)
        self.asked = decode(setting.definition)
        torch.set_num_threads(setting.threads)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        routing = setting.routing if isinstance(setting.routing, str) else torch.tensor(setting.routing)
        dtype = setting.dtype.to_torch()
        self.calls = Workload(self.asked, setting.tokens, dtype, self.device, routing, weights=weights).calls
        self.backward = setting.entry != "forward"
        if self.backward:
            self.calls = [self.with_saved(call) for call in self.calls]
        self.timer = Timer(self.device)
        self.expected: list[Tensor] = []
        self.samplers: dict[tuple[str, int], Sampler] = {}

    def graph(self, entry: str = "forward") -> Graph:
        return self.asked.graph(entry, fp8=self.setting.target.fp8)

    def function(self, candidate: Candidate, kernels: int, poison: bool = False) -> Callable[[Any], list[Tensor]]:
        """The candidate's first `kernels` launches."""
        program, target, tokens = pickle.loads(candidate.program), self.setting.target, self.setting.tokens
        program = replace(program, kernels=program.kernels[:kernels])
        executable = executable_type(self.asked.backend, target)(program, target, False)
        results = [
            (tuple(evaluate(size, {TOKENS: tokens}) for size in buffer.shape), buffer.dtype.to_torch())
            for buffer in program.outputs
        ]
        return bind(executable, candidate.keywords, results, tokens, self.device, self.asked.simulate, poison)

    def with_saved(self, call: dict[str, Tensor]) -> dict[str, Tensor]:
        """A forward call's tensors, with what it saves and a gradient for its result."""
        outputs = ops.infer(*CompiledLayer(self.asked).arguments("forward:save", call))
        found = dict(zip(self.graph("forward:save").results, outputs, strict=True))
        seeds = {
            f"d_{name}": torch.randn_like(found[name], dtype=self.setting.dtype.to_torch())
            for name in self.asked.graph().results
        }
        return {**call, **found, **seeds}

    def reference(self, candidate: Candidate) -> list[Tensor]:
        tensors = self.calls[0]
        if not self.backward:
            # Logits summed in another order may break a near tie the other way, so each is judged on its own ids.
            expected, misrouted = reference(CompiledLayer(decode(candidate.definition)), tensors)
            if misrouted:
                raise TargetError(f"wrong: {misrouted} tokens misrouted")
            return [expected.float()]
        graph, whole = self.graph(self.setting.entry), self.graph()
        inputs = graph_inputs(graph, {name: tensor for name, tensor in tensors.items() if supplied(graph, name)})
        values = interpret(graph, inputs, dtype=torch.float32)
        return [
            torch.cat([values.pop(f"d_{op.name}") for op in supplied(whole, keyword)], stack_axis(whole, keyword) or 0)
            for keyword, _ in Entry.parse(self.setting.entry).wanted
        ]

    def error(self, outputs: list[Tensor]) -> float:
        """As a fraction of what the contract allows."""
        whole, each = tolerances(self.graph(self.setting.entry), self.setting.dtype.to_torch())
        if self.backward:
            whole, each = 2 * whole, math.inf
        errors = [distance(out, expected) for out, expected in zip(outputs, self.expected, strict=False)]
        return max((max(overall / whole, worst / each) for overall, worst in errors), default=math.inf)

    def check(self, candidate: Candidate) -> None:
        run = self.function(candidate, len(candidate.kernels), poison=True)
        outputs = run(self.calls[0])
        if self.error(outputs) > 1 and not (self.backward and self.expected):
            self.expected = self.reference(candidate)
        if (error := self.error(outputs)) > 1:
            raise TargetError(f"wrong: {error:.2g} times the error allowed")
        if not all(map(torch.equal, outputs, run(self.calls[0]))):
            raise TargetError("wrong: two runs differ")

    def sampler(self, candidate: Candidate, kernels: int) -> Sampler:
        key = (candidate.definition, kernels)
        if key not in self.samplers:
            self.samplers[key] = self.timer.prepare(self.function(candidate, kernels), self.calls)
        return self.samplers[key]


_benches: list[_Bench] = []


def _bench(setting: Setting) -> _Bench:
    if not _benches or _benches[0].setting != setting:
        same_layer = _benches and _benches[0].setting.definition == setting.definition
        weights = _benches[0].weights if same_layer else Weights()
        _benches.clear()
        gc.collect()
        torch.cuda.empty_cache()
        _benches.append(_Bench(setting, weights))
    return _benches[0]


def set_up(setting: Setting) -> None:
    _bench(setting)


def admit(setting: Setting, candidate: Candidate, kernels: int) -> float:
    """Check the whole candidate against the reference, and then take a first time of its first `kernels` launches."""
    bench = _bench(setting)
    bench.check(candidate)
    sampler = bench.sampler(candidate, kernels)
    return min(sampler(), sampler())


def race(setting: Setting, entrants: list[tuple[Candidate, int]], rounds: int) -> list[float]:
    """Each one's median over `rounds` samples, taken in turn."""
    bench = _bench(setting)
    samples = bench.timer.compare([bench.sampler(*entrant) for entrant in entrants], rounds)
    return [statistics.median(times) for times in samples]
