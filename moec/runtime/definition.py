"""What `moec.compile` was asked for, and the programs that follow from it. Nothing here needs torch."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from moec.backends.base import Executable, executable_type
from moec.errors import InputError
from moec.frontend.from_spec import OPTIONAL, build, split_entry
from moec.ir.dtype import DType
from moec.ir.formats import activation_group
from moec.ir.graph import ROW, Decode, Graph, GroupedGemm, GroupedOuter, Linear, Op, Outer, Permute, Quantize
from moec.ir.kernel import Program
from moec.ir.problem import Problem, Routing
from moec.ir.schedule import Schedule
from moec.ir.target import Target
from moec.ir.tile import TileKernel
from moec.passes.fusion.describe import routing_of
from moec.passes.fusion.fuse import Fusion
from moec.passes.graph.lora import with_lora
from moec.passes.graph.pack import weight_only
from moec.pipeline import Observer, fused, run_passes
from moec.runtime.entry import Entry, full_backward, gradient_storage, in_fixed_order, phase_graph, with_ids
from moec.runtime.layout import Layout, supplied, views
from moec.scheduling import store, tvm_space, version1
from moec.scheduling.buckets import bucket
from moec.scheduling.choose import choose, complete, for_training
from moec.scheduling.job import Work
from moec.spec import LayerSpec

INVARIANT_BUCKET = 8192
INVARIANT_TOKENS = {"cuda": 2048, "cpu": 64}  # a batch-invariant layer is scheduled as for this many

Layouts = Mapping[str, Layout]


@dataclass(frozen=True)
class Plan:
    """The kernels for one entry point, set of layouts and bucket."""

    program: Program[TileKernel]
    executable: Executable
    keywords: tuple[str, ...]  # whose tensors the program takes, in order
    schedule: Schedule
    origin: str  # of the schedule
    problems: tuple[tuple[Problem, ...], ...]  # of each launch


@dataclass(frozen=True, eq=False)
class Definition:
    layer: LayerSpec | Graph
    target: str = "auto"
    backend: str = "auto"
    simulate: bool = False
    schedule: Schedule | None = None  # None: the best known for each bucket
    recompute: bool = False
    batch_invariant: bool = False
    bundle: Sequence[str] = ()  # the digest and the folder of a bundle, if the op may run no other kernels
    strided: bool = False  # tensors with a row for each token keep one stride, so kernels may be built for it
    ranks: Sequence[int] = (0, 0)  # of LoRA on the experts' first products, and on their down product

    def encode(self) -> str:
        """All of it as text. The torch op takes this, so a traced program means the same in any process."""
        if isinstance(self.layer, Graph):
            from moec.ir.text import to_text

            layer: object = to_text(self.layer)
        else:
            defaults = LayerSpec.__dataclass_fields__
            layer = {key: value for key, value in self.layer.to_dict().items() if value != defaults[key].default}
        schedule = self.schedule and self.schedule.to_dict()
        options = [self.recompute, self.batch_invariant, self.bundle, self.strided, *[self.ranks] * any(self.ranks)]
        return json.dumps([layer, self.target, self.backend, self.simulate, schedule, *options], separators=(",", ":"))

    def graph(self, entry: str = "forward", given: Collection[str] | None = None, *, fp8: bool = True) -> Graph:
        """`entry` is an `Entry`, as text. `given` holds the call's keywords; by default, weights are as the spec says.

        `fp8` is the target's: one with no FP8 products runs FP8 weights weight-only.
        """
        parsed = Entry.parse(entry)
        # A low-rank product needs its input unquantised, so an adapted layer runs weight-only.
        fp8, ranks = fp8 and not any(self.ranks), tuple(self.ranks)
        if isinstance(self.layer, LayerSpec):
            scales = frozenset(name for name in (self.layer.scales if given is None else given) if name in _SCALES)
            graph = _built(_as_called(self.layer, scales, fp8), parsed.name, frozenset(given or ()) & OPTIONAL)
            return phase_graph(_adapted(graph, *ranks), parsed)
        graph = _adapted(self.layer if fp8 else _weight_only(self.layer), *ranks)
        if parsed.name == "forward_with_ids":
            return phase_graph(with_ids(graph), parsed)
        if parsed.name != "forward":
            raise InputError(f"`{parsed.name}` needs an op compiled from a LayerSpec; a graph has just its own results")
        return phase_graph(graph, parsed)

    def work(self, dtype: DType, target: Target, entry: str = "forward", layouts: Layouts | None = None) -> Work:
        """What is scheduled for an entry point: the whole layer, so that `route` rounds its logits the same way."""
        parsed = Entry.parse(entry)
        graph = self.graph(_whole(parsed), _packing(parsed, layouts), fp8=target.fp8)
        if parsed.phase == "backward":
            graph = in_fixed_order(phase_graph(graph, Entry.parse(full_backward(graph, dtype))), graph)
        problems = [
            _fused(graph, sorts, target, dtype, layouts or {}).problems
            for sorts in (True, False)[: 2 - _needs_order(graph)]
        ]
        return Work(dtype, routing_of(graph), problems[0], problems[1] if problems[1:] else None)

    def record_key(
        self, dtype: DType, target: Target, entry: str = "forward", layouts: Layouts | None = None
    ) -> store.Key:
        parsed = Entry.parse(entry)
        graph = self.graph(_whole(parsed), _packing(parsed, layouts))
        sizes = version1.layer_name(graph, dtype, parsed.phase == "backward")
        return store.Key.of(self.work(dtype, target, entry, layouts), sizes, target)

    def best_schedule(
        self, dtype: DType, target: Target, tokens: int, entry: str = "forward", layouts: Layouts | None = None
    ) -> tuple[Schedule, str]:
        """The whole layer's, for a bucket; and where it comes from."""
        if self.schedule:
            return self.schedule, "given"
        asked = dtype, target, entry, layouts
        return choose(self.work(*asked), self.record_key(*asked), target, tokens)

    @property
    def routing(self) -> Routing:
        return routing_of(self.graph())

    def formats(self, target: Target) -> str:
        """The packed weights and their products, in words; empty if nothing is packed."""
        ops = self.graph(fp8=target.fp8).ops
        if not any(isinstance(op, Decode) for op in ops):
            return ""

        def format_of(kind: type[Op]) -> str:
            weights = [op.operands[1] for op in ops if type(op) is kind]
            return next((op.format.name for op in weights if isinstance(op, Decode)), "unpacked" if weights else "")

        routed, shared = format_of(GroupedGemm), format_of(Linear)
        parts = [f"{routed or shared} weights"]
        if isinstance(self.layer, LayerSpec) and self.layer.shared and shared != routed:
            parts.append(f"{shared} shared expert")
        if "fp8" in routed + shared:
            parts.append("FP8 products" if any(isinstance(op, Quantize) for op in ops) else "weight-only")
        return ", ".join(parts)

    def plan(
        self,
        entry: str,
        layouts: Mapping[str, Layout],
        target: Target,
        max_tokens: int,
        tf32: bool = False,
        observe: Observer | None = None,
    ) -> Plan:
        graph, parsed = self.graph(entry, layouts, fp8=target.fp8), Entry.parse(entry)
        assert graph.lead is not None
        dtype = layouts[graph.lead.name].dtype
        typical = min(max_tokens, INVARIANT_TOKENS[target.device]) if self.batch_invariant else max_tokens
        schedule, origin = self.best_schedule(dtype, target, typical, entry, layouts)
        if parsed.phase in ("save", "redo", "backward") or _needs_order(graph):
            schedule = for_training(schedule, self.work(dtype, target, entry, layouts), target, typical)
        whole = self.graph(parsed.name, layouts, fp8=target.fp8)
        graph = in_fixed_order(graph, whole) if parsed.wanted else graph
        fusion = _fused(graph, schedule.sorts, target, dtype, layouts)
        schedule = complete(schedule, fusion.problems, target, typical)
        if target.device == "cuda":
            why_not = tvm_space.triton_only(fusion.problems, target, schedule.sorts)
            if self.backend == "tvm" and not (self.schedule or why_not):
                schedule = tvm_space.retiled(schedule, fusion.problems, target, typical)
            schedule, note = tvm_space.for_backend(schedule, self.backend, why_not)
            origin += note
            schedule = replace(schedule, dependent=schedule.dependent and target.launches_early)
        inputs, keywords = views(graph, layouts, max_tokens)
        outputs = gradient_storage(whole, parsed)
        lowered = run_passes(
            fusion, inputs, outputs, dtype, max_tokens, schedule, target, self.batch_invariant, observe
        )
        executable = executable_type(self.backend, target)(lowered.program, target, tf32)
        return Plan(lowered.program, executable, tuple(keywords), schedule, origin, lowered.problems)

    def bucket(self, tokens: int, entry: str) -> int:
        """The most tokens that this call's kernels serve. A longer call runs in slices of that many."""
        if self.batch_invariant:
            return INVARIANT_BUCKET  # the very same kernels at every count, so sums run in the same order
        # Rows that come sorted are slots, of which a batch has several times as many as tokens.
        return bucket(tokens, 8 if entry.startswith("grouped") else 1)


def _whole(entry: Entry) -> str:
    """The entry point that stands for the whole layer."""
    return entry.name if entry.name == "grouped" or any(split_entry(entry.name)[1:]) else "forward"


def _packing(entry: Entry, layouts: Layouts | None) -> Layouts | None:
    """The keywords that say whether the experts are packed. A call that only routes has none."""
    return None if entry.name.startswith("route") else layouts


def _needs_order(graph: Graph) -> bool:
    """Whether rows must lie in their sorted order: the caller gives or gets them, or each expert's are summed."""
    ends = (*graph.inputs.values(), *graph.results.values())
    return any(ROW in op.dims for op in ends) or any(isinstance(op, GroupedOuter) for op in graph.ops)


def _fused(graph: Graph, sorts: bool, target: Target, model: DType, layouts: Layouts) -> Fusion:
    dtypes = {op.name: one.dtype for keyword, one in layouts.items() for op in supplied(graph, keyword)}
    # Only a product's dtype bears on its kernel, so calls that differ in any other share their fusion.
    multiplied = {one.name for op in graph.ops if isinstance(op, _MULTIPLIED) for one in op.operands}
    others = frozenset((name, dtype) for name, dtype in dtypes.items() if dtype != model and name in multiplied)
    return fused(graph, sorts, target.device != "cpu", model, others)


_MULTIPLIED = (Linear, GroupedGemm, Outer, GroupedOuter, Permute)
_built = lru_cache(256)(build)
_adapted = lru_cache(256)(with_lora)
_weight_only = lru_cache(256)(weight_only)
_ROUTED_SCALES = {f"{name}_scale" for name in ("gate_up", "gate", "up", "down")}
_SCALES = _ROUTED_SCALES | {f"shared_{name}_scale" for name in ("gate_up", "gate_proj", "up", "down")}


@lru_cache(1024)
def _as_called(spec: LayerSpec, scales: frozenset[str], fp8_products: bool) -> LayerSpec:
    """Weights that come with no scales are not packed, whatever format the model was published in."""
    weights = spec.weights if scales & _ROUTED_SCALES else "model"
    shared = spec.shared_weights if scales - _ROUTED_SCALES else "model"
    fp8 = fp8_products and any(map(activation_group, (weights, shared)))
    activations = spec.activations if fp8 else "model"
    return replace(spec, weights=weights, shared_weights=shared, activations=activations)


@lru_cache(1024)
def decode(text: str) -> Definition:
    layer, target, backend, simulate, schedule, *options = json.loads(text)
    if isinstance(layer, str):
        from moec.ir.parse import parse_graph

        layer = parse_graph(layer)
    else:
        layer = LayerSpec(**layer)
    if schedule and "height" not in schedule:  # a traced program that holds a schedule of version 1
        schedule["height"], schedule["tilings"] = version1.migrated(schedule["tilings"])
    return Definition(layer, target, backend, simulate, schedule and Schedule.from_dict(schedule), *options)
