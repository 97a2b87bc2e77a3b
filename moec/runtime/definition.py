"""What `moec.compile` was asked for, and the programs that follow from it. Nothing here needs torch."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from moec.backends.base import Executable, executable_type
from moec.errors import InputError
from moec.frontend.from_spec import build, split_slots
from moec.ir.dtype import DType
from moec.ir.formats import activation_group
from moec.ir.graph import ROW, Graph
from moec.ir.kernel import Program
from moec.ir.schedule import Schedule
from moec.ir.target import Target
from moec.ir.tile import TileKernel
from moec.pipeline import Observer, run_passes
from moec.runtime.entry import Entry, gradient_homes, phase_graph
from moec.runtime.layout import Layout, views
from moec.scheduling.choose import choose, for_training, for_wide_router
from moec.scheduling.hopper_tvm import for_backend, retiled
from moec.scheduling.shape import Shape, bucket
from moec.spec import LayerSpec

INVARIANT_BUCKET = 8192
INVARIANT_TOKENS = {"cuda": 2048, "cpu": 64}  # a batch-invariant layer is scheduled as for this many


@dataclass(frozen=True)
class Plan:
    """The kernels for one entry point, set of layouts and bucket."""

    program: Program[TileKernel]
    executable: Executable
    keywords: tuple[str, ...]  # whose tensors the program takes, in order
    schedule: Schedule
    origin: str  # of the schedule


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

    def encode(self) -> str:
        """All of it as text. The torch op takes this, so a traced program means the same in any process."""
        if isinstance(self.layer, Graph):
            from moec.ir.text import to_text

            layer: object = to_text(self.layer)
        else:
            defaults = LayerSpec.__dataclass_fields__
            layer = {key: value for key, value in self.layer.to_dict().items() if value != defaults[key].default}
        schedule = self.schedule and self.schedule.to_dict()
        options = [self.recompute, self.batch_invariant, self.bundle, self.strided]
        return json.dumps([layer, self.target, self.backend, self.simulate, schedule, *options], separators=(",", ":"))

    def graph(self, entry: str = "forward", given: Collection[str] | None = None, device: str = "cuda") -> Graph:
        """`entry` is an `Entry`, as text. `given` holds the call's keywords; by default, weights are as the spec says.

        `device` is the target's, since only a GPU has FP8 products.
        """
        parsed = Entry.parse(entry)
        if isinstance(self.layer, LayerSpec):
            scales = frozenset(name for name in (self.layer.scales if given is None else given) if name in _SCALES)
            spec = _as_called(self.layer, scales, device == "cuda")
            return phase_graph(_built(spec, parsed.name, frozenset(given or ()) & {"ids", "residual"}), parsed)
        if parsed.name != "forward":
            raise InputError(f"`{parsed.name}` needs an op compiled from a LayerSpec; a graph has just its own results")
        return phase_graph(self.layer, parsed)

    def shape(self, dtype: DType, entry: str = "forward", given: Collection[str] | None = None) -> Shape:
        # Entry points are scheduled as the whole layer is, so that `route` rounds its logits the same way.
        parsed = Entry.parse(entry)
        own_slots = parsed.name == "grouped" or split_slots(parsed.name)[1]
        shape = Shape.of(self.graph(parsed.name if own_slots else "forward", given), dtype)
        return replace(shape, backward=True, fp8_products=False) if parsed.phase == "backward" else shape

    def formats(self, device: str) -> str:
        """The packed weights and their products, in words; empty if nothing is packed."""
        shape = Shape.of(self.graph(device=device), DType.bfloat16)
        if not shape.packed:
            return ""
        routed, shared = (name.replace("model", "unpacked") for name in (shape.weights, shape.shared_weights))
        parts = [f"{routed} weights", *[f"{shared} shared expert"] * bool(shape.shared and shared != routed)]
        return ", ".join(parts + ["FP8 products" if shape.fp8_products else "weight-only"] * ("fp8" in routed + shared))

    def plan(
        self,
        entry: str,
        layouts: Mapping[str, Layout],
        target: Target,
        max_tokens: int,
        tf32: bool = False,
        observe: Observer | None = None,
    ) -> Plan:
        graph, parsed = self.graph(entry, layouts, target.device), Entry.parse(entry)
        assert graph.lead is not None
        dtype = layouts[graph.lead.name].dtype
        shape = self.shape(dtype, entry, None if parsed.name.startswith("route") else layouts)
        typical = min(max_tokens, INVARIANT_TOKENS[target.device]) if self.batch_invariant else max_tokens
        schedule, origin = (self.schedule, "given") if self.schedule else choose(shape, target, typical)
        if not self.schedule and (self.backend, target.device, parsed.phase) == ("tvm", "cuda", ""):
            schedule = retiled(schedule, shape, target, typical)
        if not self.schedule and "router" in layouts and layouts["router"].dtype != dtype:
            schedule = for_wide_router(schedule, shape, target, typical)
        # Rows that a caller gives or gets are in their sorted order, whichever schedule would be fastest.
        ends = (*graph.inputs.values(), *graph.results.values())
        if parsed.phase in ("save", "redo", "backward") or any(ROW in op.dims for op in ends):
            schedule = for_training(schedule, shape, target, typical)
        if target.device == "cuda":
            schedule, note = for_backend(schedule, self.backend, shape, training=bool(parsed.phase))
            origin += note
        inputs, keywords = views(graph, layouts, max_tokens)
        outputs = gradient_homes(self.graph(parsed.name, layouts), parsed)
        program = run_passes(graph, inputs, outputs, dtype, max_tokens, schedule, target, observe)
        program = replace(program, invariant=self.batch_invariant)
        executable = executable_type(self.backend, target)(program, target, tf32)
        return Plan(program, executable, tuple(keywords), schedule, origin)

    def bucket(self, tokens: int, entry: str) -> int:
        """The most tokens that this call's kernels serve. A longer call runs in slices of that many."""
        if self.batch_invariant:
            return INVARIANT_BUCKET  # the very same kernels at every count, so sums run in the same order
        # Rows that come sorted are slots, of which a batch has several times as many as tokens.
        return bucket(tokens, 8 if entry.startswith("grouped") else 1)


_built = lru_cache(256)(build)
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
    return Definition(layer, target, backend, simulate, schedule and Schedule.from_dict(schedule), *options)
