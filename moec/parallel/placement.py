"""Which experts each rank holds, and the planner that chooses them from recorded loads."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from moec.errors import InputError
from moec.ir.graph import MAX_CHOICES
from moec.spec import checks

MAX_RANKS, MAX_SEATS = 2048, 4 * MAX_CHOICES
_VERSION = 1


@dataclass(frozen=True)
class Placement:
    """`held[r]` lists the experts of rank r. One that several ranks hold is replicated, and they share its tokens."""

    held: tuple[tuple[int, ...], ...]

    def __post_init__(self) -> None:
        if not isinstance(self.held, list | tuple) or not all(isinstance(row, list | tuple) for row in self.held):
            raise InputError(f"a placement is a list of expert ids for each rank, not {checks.show(self.held)}")
        if len(self.held) > MAX_RANKS or sum(map(len, self.held)) > MAX_SEATS:
            raise InputError(f"a placement has at most {MAX_RANKS} ranks, and {MAX_SEATS} slots in all")
        object.__setattr__(self, "held", tuple(map(tuple, self.held)))
        for rank, row in enumerate(self.held):
            for expert in row:
                check_count(f"an expert of rank {rank}", expert, 0, MAX_CHOICES - 1)
            if len(set(row)) < len(row):
                raise InputError(f"rank {rank} holds an expert twice")
        if missing := [expert for expert, ranks in enumerate(self.holders) if not ranks]:
            raise InputError(f"no rank holds expert {missing[0]}")

    @staticmethod
    def even(experts: int, ranks: int) -> Placement:
        """In order, as `Shard(0)` divides them: each rank takes ⌈experts / ranks⌉ until none are left."""
        share = -(-check_count("experts", experts, 1, MAX_CHOICES) // check_count("ranks", ranks, 1, MAX_RANKS))
        return Placement(tuple(tuple(range(experts)[rank * share : (rank + 1) * share]) for rank in range(ranks)))

    @cached_property
    def holders(self) -> list[list[int]]:
        """The ranks that hold each expert."""
        found: list[list[int]] = [[] for _ in range(1 + max((max(row) for row in self.held if row), default=0))]
        for rank, row in enumerate(self.held):
            for expert in row:
                found[expert].append(rank)
        return found

    @property
    def experts(self) -> int:
        return len(self.holders)

    @property
    def ranks(self) -> int:
        return len(self.held)

    @property
    def replicated(self) -> bool:
        return sum(map(len, self.held)) > self.experts

    def imbalance(self, loads: Tensor | Sequence[float]) -> float:
        """The busiest rank's load over the mean, where replicas share their expert's load equally."""
        values = _loads(loads)
        if len(values) != self.experts:
            raise InputError(f"there are {len(values)} loads for a placement of {self.experts} experts")
        shares = values / [len(ranks) for ranks in self.holders]
        return float(max(shares[list(row)].sum() for row in self.held) * self.ranks / values.sum())

    def to_json(self) -> str:
        return json.dumps({"version": _VERSION, "held": self.held})

    @staticmethod
    def from_json(text: str) -> Placement:
        try:
            stored = json.loads(text)
            version, held = stored["version"], stored.get("held")
        except (ValueError, TypeError, KeyError, RecursionError):
            raise InputError(f"this is not the JSON of a placement: {checks.show(text)}") from None
        if version != _VERSION:
            raise InputError(f"the placement has version {checks.show(version)}, and this moec reads {_VERSION}")
        return Placement(held)


def check_count(name: str, value: object, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most}, not {checks.show(value)}")
    return value


def _loads(loads: Tensor | Sequence[float]) -> np.ndarray:
    try:
        values = torch.as_tensor(loads, dtype=torch.float64, device="cpu").detach().numpy()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"loads must be numbers, such as `Load.counts`, not {type(loads).__name__}") from None
    if values.ndim != 1 or not 1 <= len(values) <= MAX_CHOICES:
        raise InputError(f"loads must be one number for each of 1 to {MAX_CHOICES} experts, not {list(values.shape)}")
    if not (np.isfinite(values.sum()) and (values >= 0).all() and values.any()):
        raise InputError("loads must be finite and not negative, and some expert must have had a token")
    return values


def plan_placement(loads: Tensor | Sequence[float], ranks: int, spare: int = 0) -> Placement:
    """Pack experts with these loads onto `ranks`, with replicas of the busiest in `spare` further slots.

    The ranks' slot counts differ by at most one. The same arguments give the same placement.
    """
    values = _loads(loads)
    check_count("ranks", ranks, 1, MAX_RANKS)
    check_count("spare", spare, 0, min(len(values) * ranks, MAX_SEATS) - len(values))
    copies = np.ones(len(values), dtype=int)
    for _ in range(spare):
        copies[np.where(copies < ranks, values / copies, -1).argmax()] += 1
    shares = values / copies

    # Dealt heaviest first and in turn, the ranks fill evenly and none gets an expert twice.
    order = np.argsort(-shares, kind="stable")
    experts = np.repeat(order, copies[order])
    owners = np.arange(len(experts)) % ranks
    for _ in range(4 * len(experts)):
        if not _swap(experts, owners, shares[experts], ranks):
            break
    return Placement(tuple(tuple(sorted(experts[owners == rank].tolist())) for rank in range(ranks)))


def _swap(experts: np.ndarray, owners: np.ndarray, shares: np.ndarray, ranks: int) -> bool:
    """Trade the slot of the busiest rank that most lowers the higher of the two ranks' loads, if any does."""
    totals = np.bincount(owners, shares, ranks)
    busiest = totals.argmax()
    own = np.flatnonzero(owners == busiest)
    holds = np.zeros((experts.max() + 1, ranks), dtype=bool)
    holds[experts, owners] = True
    moved = shares[own, None] - shares
    gain = np.minimum(moved, totals[busiest] - totals[owners] - moved)
    gain[holds[experts[own]][:, owners] | holds[experts, busiest]] = 0
    mine, other = np.unravel_index(gain.argmax(), gain.shape)
    if gain[mine, other] <= 1e-6 * totals[busiest]:
        return False
    owners[own[mine]], owners[other] = owners[other], busiest
    return True


class Seating:
    """A placement as tables on a device. A seat is one replica of one expert, and the last seat is nobody's."""

    def __init__(self, placement: Placement, device: torch.device) -> None:
        self.placement = placement
        seats = [(rank, expert) for expert, ranks in enumerate(placement.holders) for rank in ranks]
        with torch.inference_mode(False), torch.device("cpu"):
            copies = torch.tensor([*map(len, placement.holders), 1])
            owners = torch.tensor([*(rank for rank, _ in seats), placement.ranks])
            places = torch.tensor([*(placement.held[rank].index(expert) for rank, expert in seats), -1])
            local = torch.where(owners == torch.arange(placement.ranks)[:, None], places, -1).int()
            self.copies, self.firsts = copies.to(device), (copies.cumsum(0) - copies).to(device)
            self.owners = owners.to(device)  # by seat
            self.local = local.to(device)  # [rank, seat]: the seat's place among that rank's experts, or -1

    def seats(self, ids: Tensor, rank: int) -> Tensor:
        """For the ids [token, slot] of a rank. Tokens take an expert's replicas in turn, by position and rank."""
        experts = ids.clamp(-1, self.placement.experts)  # either end is the last entry of a table
        if len(self.owners) == len(self.copies):
            return experts
        turns = torch.arange(rank, rank + len(ids), device=ids.device)[:, None]
        return self.firsts[experts] + turns % self.copies[experts]
