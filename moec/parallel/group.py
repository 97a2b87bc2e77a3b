"""The ranks that share a layer, and what they must agree on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from moec.errors import ExchangeError, InputError
from moec.spec import checks

_NAMED = 4  # in a message

Device = torch.device | str | int | None


def mesh_of(ranks: object, device: Device) -> DeviceMesh:
    """A group's mesh is on the device that was asked for, or else on the one that its backend serves."""
    device = None if device is None else torch.device(device)
    if isinstance(ranks, dist.ProcessGroup):
        usual = "cuda" if "nccl" in dist.get_backend(ranks) else "cpu"
        with torch.device("cpu"):
            kind = device.type if device and device.type != "meta" else usual
            return DeviceMesh.from_group(ranks, kind, mesh_dim_names=("experts",))
    if not isinstance(ranks, DeviceMesh):
        raise InputError(
            f"expert_parallel must be a DeviceMesh or a process group that holds this rank, not {checks.show(ranks)}"
        )
    if ranks.ndim > 2 or ranks.get_coordinate() is None:
        raise InputError(f"expert_parallel needs a mesh of one or two dimensions that holds this rank, not {ranks}")
    if device and device.type not in ("meta", ranks.device_type):
        raise InputError(f"device is {device}, and the mesh is on {ranks.device_type}")
    return ranks


def own_device(mesh: DeviceMesh, device: Device) -> torch.device:
    """Where this rank computes, even while its weights are on the meta device."""
    named = device is not None and torch.device(device).type != "meta"
    return torch.empty(0, device=device if named else mesh.device_type).device


@contextmanager
def talking(what: str) -> Iterator[None]:
    """Around a collective and the wait for it."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise ExchangeError(
            f"{what} failed on rank {dist.get_rank()}; another rank may have died, or not made this call: {cause}"
        ) from error


def gather(value: Any, mesh: DeviceMesh) -> dict[int, Any]:
    """Every rank's value, by its rank in the default group."""
    found = {dist.get_rank(): value}
    for dim in range(mesh.ndim):
        parts: list[Any] = [None] * mesh.size(dim)
        with talking("setting up the layer"), torch.device("cpu"):
            dist.all_gather_object(parts, found, mesh.get_group(dim))
        found = {rank: one for part in parts for rank, one in part.items()}
    return dict(sorted(found.items()))


def agree(facts: Mapping[str, object], mesh: DeviceMesh) -> None:
    """Raise on every rank if any differs from another."""
    if problem := disagreement(gather(dict(facts), mesh)):
        raise InputError(problem)


def disagreement(facts: Mapping[int, Mapping[str, object]]) -> str:
    problems = []
    for name in dict.fromkeys(name for own in facts.values() for name in own):
        first: dict[str, int] = {}
        for rank, own in facts.items():
            first.setdefault(repr(own.get(name)), rank)
        if len(first) > 1:
            values = (f"{checks.show(facts[rank].get(name))} on rank {rank}" for rank in list(first.values())[:_NAMED])
            problems.append(f"`{name}` is {' and '.join(values)}")
    return f"the ranks disagree: {'; '.join(problems[:_NAMED])}" if problems else ""
