"""Schedules of format version 1, which named the fixed stages of a spec's layer, in today's terms."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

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
