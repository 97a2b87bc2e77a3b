"""Timing an expert-parallel layer: a whole call, and its compute and its exchange alone. Every rank runs all of it."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from moec.ir.graph import TOKEN
from moec.ir.interpret import interpret
from moec.nn.load import count_load
from moec.nn.moe import MoE
from moec.parallel.group import gather
from moec.parallel.op import Part, ShardedCall, ShardedLayer
from moec.parallel.placement import Placement, plan_placement
from moec.runtime.check import distance, graph_inputs, tolerances
from moec.runtime.definition import Definition
from moec.spec import LayerSpec
from moec.tuning.workload import steer, wanted_ids

_CALLS = 4  # in a sample, each with its own routing
_CHECKED_TOKENS = 32  # of each rank
_PLANNING_TOKENS = 8192
_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 31

Tensors = dict[str, Tensor]


@dataclass
class Measurement:
    routing: str
    tokens: int  # on each rank
    exchange: str  # "exact" or "fixed"
    error: float  # of the worst token checked
    passed: bool
    sent_bytes: int  # the most that a rank sends to the others, in the first call's forward pass
    traffic: float  # all ranks' bytes, over one row each way for each token and remote rank that it needs
    imbalance: float  # the busiest rank's slots over the mean
    # A call's median on the slowest rank: "whole", "compute" and "exchange". Empty if simulated or wrong.
    seconds: dict[str, float] = field(default_factory=dict)


def placement_for(spec: LayerSpec, routing: str, ranks: int, spare: int) -> Placement:
    """Planned on a sample of the routing that no timed call uses."""
    ids = wanted_ids(routing, Definition(spec).routing, _PLANNING_TOKENS, 0)
    return plan_placement(count_load(ids, spec.experts) if routing != "uniform" else [1] * spec.experts, ranks, spare)


class ParallelBenchmark:
    """With `train`, each time is that of a forward and a backward pass."""

    def __init__(self, layer: MoE, dtype: torch.dtype, train: bool = False, seconds: float = 1.0) -> None:
        assert isinstance(layer.op, ShardedLayer)
        self.layer, self.op, self.sharding = layer, layer.op, layer.op.sharding
        self.dtype, self.train, self.seconds = dtype, train, seconds

    def measure(self, tokens: int, routing: str) -> Measurement:
        """With the exchange that the layer is set to."""
        inputs = self._inputs(tokens, routing)
        calls = [ShardedCall(self.op, "forward", given) for given in inputs]
        with torch.no_grad():
            outputs = [call.run()[0] for call in calls]
            found = self._measurement(calls[0], outputs[0], routing)
        if not found.passed:
            return found
        work: dict[str, Sequence[Callable[[], None]]] = {
            "whole": [partial(self._pass, partial(self.op._run, "forward"), given) for given in inputs],
            "compute": [step for call in calls for step in self._parts(call)],
            "exchange": [partial(self._transfers, call) for call in calls],
        }
        if self.op.definition.simulate:
            for steps in work.values():
                steps[-1]()
        else:
            found.seconds = {name: self._time(steps) for name, steps in work.items()}
        return found

    def _inputs(self, tokens: int, routing: str) -> list[Tensors]:
        rank, ranks, device, spec = dist.get_rank(), dist.get_world_size(), self.sharding.device, self.layer.spec
        count = 1 if self.op.definition.simulate else _CALLS
        generator, inputs = torch.Generator(device).manual_seed(rank), []
        for _ in range(count):
            x = torch.randn(tokens, spec.hidden, dtype=self.dtype, device=device, generator=generator)
            inputs.append(given := self.layer.moec_call(x)[2])
            if "token_ids" in given:
                given["token_ids"].random_(len(given["hash_table"]), generator=generator)
        if routing != "uniform":
            sizes = self.op.definition.routing
            ids = wanted_ids(routing, sizes, _PLANNING_TOKENS + ranks * count * tokens, 0)[_PLANNING_TOKENS:]
            for given, own in zip(inputs, ids.view(ranks, count, tokens, -1)[rank], strict=True):
                with torch.no_grad():
                    steered = self.sharding.local(given)
                    steer(self.op.definition.graph(), steered, own.to(device))
                given |= {k: v for k, v in steered.items() if k in ("x", "router_input", "token_ids", "hash_table")}
        for given in inputs:
            given["x"].requires_grad_(self.train)
        return inputs

    def _measurement(self, call: ShardedCall, y: Tensor, routing: str) -> Measurement:
        exchange, placement, rank = call.exchange, self.sharding.placement, dist.get_rank()
        owners = self.op.seating.owners[exchange.seats]
        needed = sum(int((owners == other).any(-1).sum()) for other in range(placement.ranks) if other != rank)
        slots = int((call.values[call.program.names.ids[1]] >= 0).sum())
        errors = distance(y[:_CHECKED_TOKENS], self._reference(call))
        own = (*errors, sum(exchange.sent_bytes), 2 * needed * y[0].nbytes, slots)
        overall, worst, sent, least, loads = zip(*gather(own, self.sharding.mesh).values(), strict=True)
        allowed = tolerances(call.program.graph, self.dtype)
        return Measurement(
            routing=routing,
            tokens=len(y),
            exchange="exact" if self.op.max_tokens is None else "fixed",
            error=max(worst),
            passed=max(overall) <= allowed[0] and max(worst) <= allowed[1],
            sent_bytes=max(sent),
            traffic=sum(sent) / sum(least) if any(least) else math.nan,
            imbalance=max(loads) * len(loads) / max(sum(loads), 1),
        )

    def _reference(self, call: ShardedCall) -> Tensor:
        """In float64, with no exchange: the sum over the ranks of their experts on every rank's first tokens."""
        steps, names, placement = call.program, call.program.names, self.sharding.placement
        tokens, rank = min(len(call.values["x"]), _CHECKED_TOKENS), dist.get_rank()
        by_token = {steps.graph.names[op] for op in steps.graph.ops if TOKEN in op.dims}
        values = {name: value[:tokens] if name in by_token else value for name, value in call.values.items()}

        def evaluate(part: Part | None) -> None:
            if part:
                ids = values[names.ids[0]] if part is steps.before else None
                values.update(interpret(part.graph, graph_inputs(part.graph, part.inputs(values)), ids=ids))

        evaluate(steps.before)
        evaluate(steps.beside)
        for away, home in (*names.sent.items(), names.ids[::-1]):
            everyone = [torch.empty_like(values[home]) for _ in range(placement.ranks)]
            dist.all_gather(everyone, values[home].contiguous())
            values[away] = torch.cat(everyone)
        places = [self.sharding.held.index(e) if ranks[0] == rank else -1 for e, ranks in enumerate(placement.holders)]
        ids = values[names.ids[1]]
        values[names.ids[1]] = ids.new_tensor([*places, -1])[ids.clamp(-1, len(places))]
        total = torch.zeros(len(ids), self.layer.spec.hidden, dtype=torch.float64, device=ids.device)
        if self.sharding.held:
            evaluate(steps.experts)
            total += values[names.partial]
        dist.all_reduce(total)
        values[names.returned] = total.split(tokens)[rank]
        evaluate(steps.after)
        return values[names.results["y"]]

    def _pass(self, function: Callable[[Tensors], Sequence[Tensor]], given: Tensors) -> None:
        with torch.set_grad_enabled(self.train):
            outputs = [out for out in function(given) if out.requires_grad]
        if outputs:
            leaves = [tensor for tensor in given.values() if tensor.requires_grad]
            torch.autograd.grad(outputs, leaves, [out.detach() for out in outputs], allow_unused=True)

    def _parts(self, call: ShardedCall) -> list[Callable[[], None]]:
        """Each local graph, on the very tensors that it had in the call."""
        found: list[Callable[[], None]] = []
        for part in call.parts():
            given = {
                name: one.detach().requires_grad_(self.train and self._learns(name, one))
                for name, one in part.inputs(call.values).items()
            }
            found.append(partial(self._pass, partial(part.op._run, "forward"), given))
        return found

    def _learns(self, name: str, tensor: Tensor) -> bool:
        return getattr(self.layer, name).requires_grad if hasattr(self.layer, name) else tensor.is_floating_point()

    @torch.no_grad()
    def _transfers(self, call: ShardedCall) -> None:
        """All that is not a local graph: counting, packing, sending and summing. Any rows do for the return."""
        visitors = call.dispatch()()
        rows = call.exchange.back([visitors[0].new_empty(visitors[0].shape)])()
        if self.train:
            call.exchange.out(rows)()
            call.exchange.back(visitors[:-1])()

    def _time(self, steps: Sequence[Callable[[], None]]) -> float:
        def run() -> None:
            for step in steps:
                step()

        run()
        device, sampled = self.sharding.device, run
        if device.type == "cuda" and self.op.max_tokens is not None:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL's watchdog is another thread
                run()
            sampled = graph.replay

        def sample() -> float:
            slowest = torch.zeros((), dtype=torch.float64, device=device)
            dist.all_reduce(slowest)
            slowest.item()  # so that all start together
            start = time.perf_counter()
            sampled()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            dist.all_reduce(slowest.fill_(time.perf_counter() - start), dist.ReduceOp.MAX)
            return slowest.item()

        rounds = min(max(int(self.seconds / sample()), _FEWEST_ROUNDS), _MOST_ROUNDS)
        return statistics.median(sample() for _ in range(rounds)) / _CALLS
