"""Schedules of format version 1, which named the fixed stages of a spec's layer, in today's terms."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from moec.ir import graph as g
from moec.ir.dtype import DType
from moec.ir.problem import Kind
from moec.ir.schedule import Tiling, TritonTiling, TvmTiling

KINDS = {
    "logits": Kind.router,
    "up": Kind.gather_gemm,
    "down": Kind.grouped_gemm,
    "steer": Kind.narrow,
    **{
        kind.value: kind
        for kind in (Kind.select, Kind.count, Kind.scan, Kind.scatter, Kind.combine, Kind.outer, Kind.sum)
    },
}
_BACKEND_FIELDS = {one.name for kind in (TritonTiling, TvmTiling) for one in fields(kind)} - {
    one.name for one in fields(Tiling)
}


def migrated(stages: Mapping[str, Mapping[str, Any]]) -> tuple[int, dict[str, dict[str, Any]]]:
    """The height of a row tile, and each kind's fields. Those that its back end ignored are left out."""
    kernels = {}
    for stage, values in stages.items():
        kind = TvmTiling if values.get("tvm") else TritonTiling
        ignored = _BACKEND_FIELDS - {one.name for one in fields(kind)} | {"tvm"}
        own = {name: value for name, value in values.items() if name not in ignored}
        kernels[str(KINDS.get(stage, stage))] = {"backend": kind.backend, **own}
    return stages["up"].get("rows", 1), kernels


def layer_name(graph: g.Graph, dtype: DType, backward: bool) -> str:
    """What version 1 called a forward graph, such as `h2048-i768x2-e128-k8-c128-s0-bf16`."""

    def widths(kind: type[g.Op]) -> list[int]:
        return [op.dims[-1].size or 1 for op in graph.ops if type(op) is kind]

    def packing(kind: type[g.Op]) -> str:
        weights = [op.operands[1] for op in graph.ops if type(op) is kind]
        return next((op.format.name for op in weights if isinstance(op, g.Decode)), "model")

    hidden, sort = (graph.lead and graph.lead.dims[1].size) or 1, graph.sort
    experts, top_k = (sort.experts, sort.operands[0].dims[1].size) if sort else (1, 1)
    inner, shared = [*widths(g.GroupedGemm), hidden], [*widths(g.Linear), 0][0]
    choices = max(widths(g.Router), default=(sort and sort.among) or experts)
    parts = [f"h{hidden}-i{inner[0]}x{2 if len(inner) > 3 else 1}-e{experts}-k{top_k}-c{choices}-s{shared}-{dtype}"]
    if widths(g.Spread):
        parts.append("biased")
    if backward:
        parts.append("backward")
    if {packing(g.GroupedGemm), packing(g.Linear)} != {"model"}:
        parts += [packing(g.GroupedGemm), packing(g.Linear)] if shared else [packing(g.GroupedGemm)]
        parts += ["products"] if widths(g.Quantize) and not backward else []
    return "-".join(parts)
