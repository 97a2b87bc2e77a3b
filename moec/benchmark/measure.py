"""Timing moec beside its peers: the same inputs, one process, each side checked first, and samples taken in turn."""

from __future__ import annotations

import contextlib
import datetime
import importlib.metadata
import math
import platform
import textwrap
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import cycle, islice
from typing import cast

import torch
from torch import Tensor

from moec.benchmark import baseline, probes, training
from moec.benchmark.floors import count_work, measure_rates
from moec.benchmark.peers import Peer
from moec.benchmark.peers.base import Arguments, Bound, Setting, Side, Unsupported
from moec.benchmark.result import INFERENCE, MOEC, TORCH, TRAINING, Result, Row, Timing, Work
from moec.benchmark.unpacked import unpacked
from moec.benchmark.verify import Verifier
from moec.checkpoints.packing import packed_formats
from moec.errors import TargetError
from moec.ir.dtype import DType
from moec.ir.graph import Graph
from moec.ir.interpret import interpret
from moec.ir.problem import Kind
from moec.runtime import layout
from moec.runtime.check import learns
from moec.runtime.compiled import CompiledLayer
from moec.runtime.devices import resolve_target
from moec.scheduling.buckets import bucket
from moec.spec import LayerSpec
from moec.tuning.timing import Sampler, Timer
from moec.tuning.workload import Weights, Workload

_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 31
_SLOW_CALLS = 3
_SLOW_SECONDS, _SLOW_RATIO = 0.1, 5  # a slow peer's call takes over this long, and over this many times moec's
_SPARE_MEMORY = 0.5  # of what is free, the most that the baseline's dequantised weights may take
_PROFILED_CALLS = 4
_TRAINING_CALLS = 4  # in a sample at least, so that the host runs ahead of a GPU, as it does in a training step
_LONGEST_NOTE = 200
BROKE_THE_DEVICE = " broke the device: "  # between a side's name and CUDA's own words

Calls = dict[str, list[dict[str, Tensor]]]  # the rotation, by scope
Say = Callable[[str], None]


def _ignore(news: str) -> None:
    pass


@dataclass(frozen=True)
class Entrant:
    """A side that gave the right answer, ready to be timed."""

    row: Row
    calls: Sequence[Arguments]
    bound: Mapping[int, Bound]  # by the identity of a call

    def run(self, call: Arguments) -> Tensor:
        return self.bound[id(call)].run()


class Benchmark:
    """One layer's sides and weights, for any number of workloads.

    `seconds` is roughly how long a workload's samples take. `thorough` lets peers run their whole autotuning.
    With `train`, a workload has two `phases`, and every input that can learn gets a gradient.
    A peer that lacks the routed experts' format runs on dequantised weights, or with `same_format` does not run.
    `with_baseline` adds the same layer in plain torch.
    """

    def __init__(
        self,
        name: str,
        op: CompiledLayer,
        peers: Sequence[Peer],
        dtype: torch.dtype,
        device: torch.device,
        seconds: float = 1.0,
        thorough: bool = False,
        train: bool = False,
        same_format: bool = False,
        with_baseline: bool = False,
    ) -> None:
        self.name, self.op, self.seconds, self.same_format = name, op, seconds, same_format
        self.setting = Setting(
            cast(LayerSpec, op.definition.layer), dtype, device, thorough, train
        )  # only peers read a spec
        self.phases = TRAINING if train else (INFERENCE,)
        self.target = resolve_target(op.definition.target, device, op.definition.simulate)
        whole, alone = (Peer(MOEC, scope, MOEC, partial(self._own, scope)) for scope in ("layer", "experts"))
        if with_baseline:
            peers = [Peer(TORCH, "layer", TORCH, self._baseline), *peers]
        self._peers = {(peer.name, peer.scope): peer for peer in (whole, *peers, alone)}
        self._weights = Weights()
        self._sides: dict[Peer, Side] = {}

    @torch.no_grad()
    def measure(self, tokens: int, routing: str = "uniform", phase: str = INFERENCE, say: Say = _ignore) -> Result:
        """`say` is told of each step."""
        result, entrants = self.check(tokens, routing, phase, say)
        on_gpu = self.setting.device.type == "cuda"
        timers = {"eager": Timer(self.setting.device, graphs=False), "graph": Timer(self.setting.device)}
        samplers: list[tuple[Row, str, Sampler]] = []
        say("timing")
        own = 0.0 if result.rates else math.inf  # moec's time for a call; beside a simulation, nothing is slow
        for entrant in entrants:
            row, first = entrant.row, entrant.bound[id(entrant.calls[0])].run
            with _contained(row):
                modes, calls = ["eager"], list(entrant.calls)
                if on_gpu:
                    row.peak_bytes = probes.peak_bytes(first)
                if row.side == MOEC:
                    own = own or self._call_time(first)
                elif samples := self._if_slow(entrant, max(_SLOW_SECONDS, _SLOW_RATIO * own)):
                    row.times["eager"] = Timing.of(samples)
                    row.notes.append(f"where a call is very slow, just {_SLOW_CALLS} are timed, one after another")
                    continue
                if on_gpu:
                    if phase != INFERENCE:
                        calls *= math.ceil(_TRAINING_CALLS / len(calls))
                    elif probes.waits_for_device(first):
                        row.notes.append("waits for the device, so no graph can hold it")
                    else:
                        modes.append("graph")
                samplers += [(row, mode, timers[mode].prepare(entrant.run, calls)) for mode in modes]
        taken = self._sample(timers["eager"], [sampler for _, _, sampler in samplers])
        if result.rates:
            for (row, mode, _), samples in zip(samplers, taken, strict=True):
                row.times[mode] = Timing.of(samples)
        if on_gpu:
            del samplers, timers
            torch.cuda.empty_cache()  # the graphs' memory serves nothing else until then
        return result

    @torch.no_grad()
    def check(
        self, tokens: int, routing: str = "uniform", phase: str = INFERENCE, say: Say = _ignore
    ) -> tuple[Result, list[Entrant]]:
        """A result with no times yet, and the sides that may be timed."""
        say("making inputs")
        calls = self._calls(tokens, routing)
        verifier_of = cache(lambda scope, products: Verifier(self._graph(scope, products), calls[scope][0]))
        rows: list[Row] = []
        entrants: list[Entrant] = []
        for peer in self._peers.values():
            if (peer.name, peer.scope) == (MOEC, "experts") and all(it.row.scope == "layer" for it in entrants):
                continue  # nothing to set beside it
            rows.append(row := Row(peer.name, peer.scope))
            with _contained(row):
                bound = self._bind(peer, calls[peer.scope])
                say(f"{'building and ' * (peer.name == MOEC)}checking {peer.name}")
                lacking = self._lacking(peer)
                row.dequantized = "down" in lacking
                products = not row.dequantized and peer.name != TORCH  # whether it may take FP8 products
                first, call, verifier = bound[0], calls[peer.scope][0], verifier_of(peer.scope, products)
                out, ids = first.run(), first.route and first.route()
                if phase == "backward":
                    differentiate = partial(training.gradients, out, call=call)
                    found = verifier.check_gradients(differentiate, out, ids, peer.name != MOEC)
                    bound = list(map(training.backward, bound))
                else:
                    found = verifier.check(out, ids, peer.name != MOEC)
                if phase == "forward":
                    row.saved_bytes = training.saved_bytes(
                        first.run, [call[key] for key in call.keys() & {"x", "gates"}]
                    )
                row.error = min(found.worst_token, torch.finfo().max)  # JSON has no infinity
                row.notes += first.notes
                if lacking:
                    what = "weights" if row.dequantized else "shared expert"
                    row.notes.append(f"its adapter lacks the format, so it runs on dequantised {what}")
                if found.passed:
                    by_call = dict(zip(map(id, calls[peer.scope]), bound, strict=True))
                    entrants.append(Entrant(row, calls[peer.scope], by_call))
                else:
                    row.status = "wrong"
                    misrouted = f", and {found.misrouted} tokens are misrouted" * bool(found.misrouted)
                    row.notes.append(f"error {found.worst_token:.1e} where {found.tolerance:.0e} is allowed{misrouted}")
        return self._result(tokens, routing, phase, calls, rows), entrants

    @torch.no_grad()
    def profile(self, result: Result) -> None:
        """Add each side's kernels, on a GPU. The profiler slows later launches, so time everything first."""
        if self.setting.device.type != "cuda":
            return
        calls = self._calls(result.tokens, result.routing)
        for row in result.rows:
            if row.status == "ok":
                bound = self._bind(self._peers[row.side, row.scope], calls[row.scope][:_PROFILED_CALLS])
                if result.phase == "backward":
                    bound = list(map(training.backward, bound))
                row.kernels = probes.kernels([it.run for it in bound])

    def _own(self, scope: str, _: Setting) -> Side:
        op = self.op
        if scope == "experts":
            return lambda call: Bound(lambda: op.experts(**call))
        return lambda call: Bound(lambda: op(**call), lambda: self._route(call)[0])

    def _baseline(self, _: Setting) -> Side:
        def bind(call: Arguments) -> Bound:
            return baseline.bind(self.op.definition.graph("forward", call, fp8=False), call)

        return bind

    @cached_property
    def _can_unpack(self) -> bool:
        """Whether memory has room for every set of weights in the model's dtype."""
        formats = packed_formats(self.setting.spec)
        count = sum(
            one[key].numel() * formats[key].per_byte for one in self._weights.sets for key in formats & one.keys()
        )
        return count * self.setting.dtype.itemsize < _SPARE_MEMORY * probes.free_bytes(self.setting.device.type)

    def _call_time(self, run: Callable[[], object]) -> float:
        return Timer(self.setting.device, graphs=False).seconds(run)

    def _if_slow(self, entrant: Entrant, limit: float) -> list[float]:
        """The times of a few single calls, unless one is within the limit. Such a peer is spared the usual rounds."""
        samples: list[float] = []
        for call in islice(cycle(entrant.calls), _SLOW_CALLS if limit < math.inf else 0):
            samples.append(self._call_time(partial(entrant.run, call)))
            if samples[-1] <= limit:
                return []
        return samples

    def _bind(self, peer: Peer, calls: Sequence[Arguments]) -> list[Bound]:
        if self.setting.training and not peer.trains:
            raise Unsupported("has no backward pass")
        lacking = self._lacking(peer)
        if self.same_format and "down" in lacking:
            raise Unsupported(f"its adapter has no {self.setting.spec.weights} weights for this layer")
        if peer not in self._sides:
            self._sides[peer] = peer.adapt(self.setting)
        calls = [unpacked(self.setting, call, lacking) for call in calls] if lacking else calls
        with torch.set_grad_enabled(self.setting.training):  # a side may take views of its leaves
            bound = [self._sides[peer](call) for call in calls]
        return list(map(training.recording, bound)) if self.setting.training else bound

    def _lacking(self, peer: Peer) -> set[str]:
        """The packed weights that a side cannot take."""
        spec, graph = self.setting.spec, self._graph(peer.scope)
        packed = {key for key in packed_formats(spec) if layout.supplied(graph, key)}
        if peer.name == MOEC or (peer.name == TORCH and not self._can_unpack):
            return set()
        return packed - set(peer.keeps(spec))

    def _graph(self, scope: str, fp8_products: bool = True) -> Graph:
        return self.op.definition.graph("forward" if scope == "layer" else scope, fp8=fp8_products and self.target.fp8)

    def _route(self, call: Arguments) -> tuple[Tensor, ...]:
        return tuple(self.op._run("route", {key: call[key] for key in self.op.definition.graph("route").inputs}))

    def _calls(self, tokens: int, routing: str) -> Calls:
        whole = Workload(self.op, tokens, self.setting.dtype, self.setting.device, routing, weights=self._weights).calls
        graph, alone = self.op.definition.graph("route"), []
        for call in whole:
            # From the reference, so that the routing that peers are given does not rest on the kernels under test.
            routed = interpret(graph, {key: call[key] for key in graph.inputs}, dtype=torch.float32)
            given = call | {"ids": routed["chosen"].contiguous(), "gates": routed["gates"].contiguous()}
            alone.append({key: given[key] for key in layout.keywords(self._graph("experts"))})
        for call in (*whole, *alone):
            for key, tensor in call.items():
                tensor.requires_grad_(
                    self.setting.training and learns(self._graph("layer"), key, tensor) and key != "selection_bias"
                )
        return {"layer": whole, "experts": alone}

    def _sample(self, timer: Timer, samplers: list[Sampler]) -> list[list[float]]:
        start = time.perf_counter()
        first = timer.compare(samplers, 1)  # also brings the clocks up, so it does not count
        if self.op.definition.simulate:
            return first
        rounds = int(self.seconds / (time.perf_counter() - start))
        return timer.compare(samplers, min(max(rounds, _FEWEST_ROUNDS), _MOST_ROUNDS))

    def _work(self, calls: Calls, phase: str) -> dict[str, Work]:
        ids = [call["ids"] for call in calls["experts"]]
        return {scope: count_work(self.setting.spec, scope, ids, self.setting.dtype.itemsize, phase) for scope in calls}

    def _result(self, tokens: int, routing: str, phase: str, calls: Calls, rows: list[Row]) -> Result:
        dtype, device = self.setting.dtype, self.setting.device
        definition, model = self.op.definition, DType.from_torch(dtype)
        assert model is not None
        schedule, origin = definition.best_schedule(model, self.target, bucket(tokens))
        packages = {self._peers[row.side, row.scope].package for row in rows if row.error is not None}
        packages |= {"torch", "triton" if self.target.device == "cuda" else "apache-tvm"}
        graph, work = definition.graph(), definition.work(model, self.target)
        assert graph.lead is not None
        hidden = graph.lead.dims[1].size or 1
        # The experts' first product is the largest of those that gather tokens.
        gathering = [problem.products[0] for problem in work.sorted if problem.kind == Kind.gather_gemm]
        first = max(gathering, key=lambda product: product.cols, default=None)
        fp8 = bool(first and first.fp8_depth) and device.type == "cuda" and phase != "backward"
        return Result(
            layer=self.name,
            shape=[hidden, first.cols if first else hidden, work.routing.experts, work.routing.top_k],
            tokens=tokens,
            dtype=str(dtype).removeprefix("torch."),
            routing=routing,
            device=f"simulated {self.target.name}" if definition.simulate else device_name(device),
            versions=_versions(packages),
            date=datetime.date.today().isoformat(),
            schedule=f"{schedule.family}, {origin}",
            rates=None if definition.simulate else measure_rates(device, torch.float8_e4m3fn if fp8 else dtype),
            work=self._work(calls, phase),
            rows=rows,
            phase=phase,
            formats=definition.formats(self.target),
        )


@contextlib.contextmanager
def _contained(row: Row) -> Iterator[None]:
    """Whatever goes wrong with one side becomes its row, and the others go on. Nothing can after a CUDA fault."""
    try:
        yield
    except Exception as error:
        kinds = {Unsupported: "unsupported", ModuleNotFoundError: "missing"}
        row.status = kinds.get(type(error), "failed")
        text = str(error) if type(error) in kinds else f"{type(error).__name__}: {error}"
        row.notes.append(textwrap.shorten(text, _LONGEST_NOTE))
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError as fault:
            raise TargetError(f"{row.side}{BROKE_THE_DEVICE}{fault}") from fault


def _versions(packages: set[str]) -> dict[str, str]:
    """A peer that was unpacked by hand may have no version on record."""
    found = (it for package in sorted(packages) for it in islice(importlib.metadata.distributions(name=package), 1))
    return {it.name: it.version for it in found}


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    model = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    threads = torch.get_num_threads()
    return f"{model}, {threads} thread{'s' * (threads > 1)}"
