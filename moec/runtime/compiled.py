"""`moec.compile`, and the op that it gives."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from moec import torch_private
from moec.backends.base import executable_type
from moec.errors import InputError
from moec.frontend.from_spec import ENTRIES, on_experts, with_slots
from moec.frontend.from_text import load_graph
from moec.ir.formats import SUFFIXES
from moec.ir.graph import MAX_TOP_K, Graph, Router
from moec.ir.schedule import Schedule
from moec.ir.target import load_target
from moec.ir.verify import verify
from moec.runtime import ops, summary
from moec.runtime.definition import Definition, decode
from moec.spec import LayerSpec

MAX_RANK = 1024
# Autocast leaves these and all scales as they are: the kernels read them in fp32, and no matrix unit does.
_NEVER_CAST = frozenset(("selection_bias", "router_bias", "router_logits", "gates", "residual"))


class CompiledLayer:
    """One layer's kernels, for any token count, dtype and weight layout. It holds no weights."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self._text = definition.encode()
        self._training = ops.training_phase(definition)
        self._results = {entry: len(results) for entry, results in ENTRIES.items()}
        self._results["forward"] = len(definition.graph().results)
        self._results["forward_with_ids"] = self._results["forward"] + 1
        self._never_cast = _NEVER_CAST if isinstance(definition.layer, LayerSpec) else _not_multiplied(definition.layer)
        self._own_router_input = isinstance(definition.layer, LayerSpec) and definition.layer.router_input
        self._top_k = definition.layer.top_k if isinstance(definition.layer, LayerSpec) else None

    def __call__(self, x: Tensor, **tensors: Tensor | None) -> Any:
        """The whole layer: [..., hidden] to [..., hidden]. A graph with several results gives a tuple."""
        results = self._run("forward", {"x": x, **tensors})
        return results[0] if len(results) == 1 else tuple(results)

    def with_routing(self, x: Tensor, *, return_scores: bool = False, **tensors: Tensor | None) -> tuple[Tensor, ...]:
        """The whole layer's output and ids from one call, and with `return_scores` its logits and scores."""
        return tuple(self._run("forward_with_scores" if return_scores else "forward_with_ids", {"x": x, **tensors}))

    def route(
        self, x: Tensor, *, return_logits: bool = False, return_scores: bool = False, **tensors: Tensor | None
    ) -> tuple[Tensor, ...]:
        """Each token's expert ids (int64, best first) and gates (fp32).

        `return_logits` adds its logits, and `return_scores` both those and its score for every expert.
        """
        entry = "route_with_scores" if return_scores else "route_with_logits" if return_logits else "route"
        given = {"router_input" if self._own_router_input else "x": x, **tensors}
        return tuple(self._run(entry, given))

    def experts(self, x: Tensor, ids: Tensor, gates: Tensor, **tensors: Tensor | None) -> Tensor:
        """The routed experts alone, with the caller's routing. An id that names no expert adds nothing.

        `ids` and `gates` may have any number of slots, whatever the spec's `top_k`.
        """
        return self._run("experts", {"x": x, "ids": ids, "gates": gates, **tensors})[0]

    def grouped(self, rows: Tensor, counts: Tensor, **tensors: Tensor | None) -> Tensor:
        """Each expert on its own rows, which come sorted: `counts[e]` for expert e. Any rows after those give zeros."""
        return self._run("grouped", {"x": rows, "counts": counts, **tensors})[0]

    def with_lora(self, first: int, down: int) -> CompiledLayer:
        """The same layer with LoRA of these ranks on each expert's first products and on its down product; 0 is none.

        Each adapted weight W [E, out, in] is taken as W + B @ A, given `NAME_lora_a` and `NAME_lora_b`.
        """
        if not all(type(rank) is int and 0 <= rank <= MAX_RANK for rank in (first, down)):
            raise InputError(f"LoRA's ranks are {first!r} and {down!r}, and must be whole numbers from 0 to {MAX_RANK}")
        return _with_ranks(self._text, first, down)

    def _run(self, entry: str, given: dict[str, Any]) -> list[Tensor]:
        return ops.apply(*self.arguments(entry, given), self._training, self._results[entry])

    def entry(self, name: str, given: Mapping[str, Any]) -> str:
        """The entry point that a call takes. There is one for each count of slots, and of experts held."""
        name = self._with_slots(name, given)
        if given.get("expert_map") is None or not isinstance(spec := self.definition.layer, LayerSpec):
            return name
        if name == "grouped":
            raise InputError("`grouped` takes rows that are sorted already, and so no `expert_map`")
        down = given.get("down")
        if not isinstance(down, Tensor) or down.dim() != 3 or not 1 <= down.shape[0] <= spec.experts:
            raise InputError(f"`expert_map` needs `down` of shape [experts held, H, I], with 1 to {spec.experts} held")
        return on_experts(name, int(down.shape[0]))

    def _with_slots(self, name: str, given: Mapping[str, Any]) -> str:
        if name != "experts" or not isinstance(ids := given.get("ids"), Tensor) or not ids.dim():
            return name
        if ids.shape[-1] == self._top_k:
            return name
        if not 1 <= ids.shape[-1] <= MAX_TOP_K:
            raise InputError(f"`ids` has shape {list(ids.shape)}, and a token may have 1 to {MAX_TOP_K} slots")
        return with_slots(int(ids.shape[-1]))

    def arguments(self, entry: str, given: dict[str, Any]) -> tuple[str, str, list[Tensor]]:
        """What the torch op takes for a call of an entry point with these keywords."""
        signature, tensors = self.entry(entry, given), []
        casting = torch_private.any_autocast()
        for name, tensor in given.items():
            if tensor is None:
                continue
            if not isinstance(tensor, Tensor):
                raise InputError(f"`{name}` must be a tensor, not {type(tensor).__name__}")
            tensors.append(autocast(tensor) if casting and self.is_cast(name) else tensor)
            signature += " " + name
        return self._text, signature, tensors

    def is_cast(self, keyword: str) -> bool:
        """Whether autocast converts it."""
        scale = keyword.endswith(SUFFIXES) and self._top_k is not None
        return not scale and keyword not in self._never_cast

    def __repr__(self) -> str:
        return f"CompiledLayer({summary.one_line(self.definition)})"


@lru_cache(256)
def _with_ranks(definition: str, *ranks: int) -> CompiledLayer:
    return CompiledLayer(replace(decode(definition), ranks=ranks))


def _not_multiplied(graph: Graph) -> frozenset[str]:
    """The keywords that may keep any dtype, since no matrix unit reads them."""
    routers = {op.operands[1] for op in graph.ops if isinstance(op, Router)}
    kept = [op for op in graph.inputs.values() if op.type.element != "model" and op not in routers]
    return frozenset(name for op in kept for name in (op.name, op.stack) if name)


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    kind = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.itemsize in (2, 4) and kind != "meta"
    return torch.get_autocast_dtype(kind) if eligible and torch.is_autocast_enabled(kind) else tensor.dtype


def autocast(tensor: Tensor) -> Tensor:
    return tensor.to(autocast_dtype(tensor))


def check_options(target: str, backend: str) -> None:
    if target != "auto":
        executable_type(backend, load_target(target))
    elif backend not in ("auto", "triton", "tvm"):
        raise InputError(f"unknown back end {backend!r}; the back ends are triton and tvm")


def compile(
    spec: LayerSpec | Graph | str | os.PathLike[str],
    target: str = "auto",
    backend: str = "auto",
    simulate: bool = False,
    *,
    recompute: bool = False,
    batch_invariant: bool = False,
    schedule: Schedule | None = None,
) -> CompiledLayer:
    """`moec.compile`, for what is not torch code."""
    if isinstance(spec, str | os.PathLike) and os.fspath(spec).lower().endswith(".mlir"):
        spec = load_graph(spec)
    if isinstance(spec, Graph):
        verify(spec)
        if "x" not in spec.inputs or spec.lead is not spec.inputs["x"]:
            raise InputError("a layer's graph takes its tokens as %x: [token, a], of the kind `model`")
    elif not isinstance(spec, LayerSpec):
        kinds = "a LayerSpec, a Graph, a .mlir path, a function or a module"
        raise InputError(f"compile takes {kinds}, not {type(spec).__name__}; see LayerSpec.load")
    check_options(target, backend)
    return CompiledLayer(
        Definition(spec, target.lower(), backend, simulate, schedule, bool(recompute), bool(batch_invariant))
    )
