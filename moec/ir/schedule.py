"""Schedules: the choices that change a program's speed and rounding, and nothing else."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any, ClassVar

from moec.errors import IRError
from moec.ir.problem import ROUTING_KINDS, Kind, Problem

FAMILIES = ("decode", "stream", "tile")
_POWERS_OF_TWO = ("rows", "cols", "depth", "warps", "slices", "height")
_MOST = {"warps": 32, "stages": 16, "unroll": 64, "split": 32, "resident": 32, "slices": 16}


def _require(holds: bool, name: str, value: object, wanted: str) -> None:
    if not holds:
        raise IRError(f"a schedule's `{name}` is {value!r:.60}, and must be {wanted}")


def _check_count(name: str, value: int, default: int, most: int) -> None:
    least = min(default, 1)
    if type(value) is not int or not least <= value <= most:
        _require(False, name, value, f"a whole number from {least} to {most}")
    _require(name not in _POWERS_OF_TWO or value.bit_count() == 1, name, value, "a power of two")


@dataclass(frozen=True)
class Tiling:
    """How a problem is cut into blocks, on any back end. Sizes are powers of two, and shrink to fit a short axis."""

    backend: ClassVar[str] = ""

    rows: int = 1
    cols: int = 1
    depth: int = 1
    _: KW_ONLY
    stages: int = 1  # loads in flight along the depth loop
    unroll: int = 1  # depth steps in one trip of the loop
    split: int = 1  # blocks that share the depth; whoever reads the result adds their parts
    swap: bool = False  # put the columns on the matrix unit's 64-row side
    resident: int = 0  # persistent blocks on each processor; 0 gives each tile its own block
    group: int = 1  # row tiles that walk the columns together, to share them in the cache

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            default = getattr(type(self), name)
            if value is default:  # the cost model makes thousands of tilings for each bucket
                continue
            if isinstance(default, bool):
                _require(isinstance(value, bool), name, value, "true or false")
            else:
                _check_count(name, value, default, _MOST.get(name, 2**14))

    def through[T: Tiling](self, kind: type[T]) -> T:
        """The same choices for another back end, without those that it does not have."""
        if type(self) is kind:
            return self
        return kind(**{one.name: getattr(self, one.name) for one in fields(kind) if hasattr(self, one.name)})

    def to_dict(self) -> dict[str, Any]:
        """Its back end, and the fields that differ from their defaults."""
        changed = {one.name: getattr(self, one.name) for one in fields(self) if getattr(self, one.name) != one.default}
        return {"backend": self.backend, **changed} if self.backend else changed

    @staticmethod
    def from_dict(values: Mapping[str, Any]) -> Tiling:
        backend = values.get("backend", "")
        _require(isinstance(backend, str) and backend in _TILINGS, "backend", backend, '"triton" or "tvm"')
        known = [one.name for one in fields(_TILINGS[backend])]
        for name in values:
            close = [f"; did you mean {one!r}?" for one in difflib.get_close_matches(str(name).lower(), known, 1)]
            _require(name in ("backend", *known), "key", name, f"one of {', '.join(known)}{''.join(close)}")
        return _TILINGS[backend](**{name: value for name, value in values.items() if name != "backend"})


@dataclass(frozen=True, kw_only=True)
class GpuTiling(Tiling):
    warps: int = 4
    box_store: bool = False  # an epilogue stores, and reads, through TMA


@dataclass(frozen=True, kw_only=True)
class TritonTiling(GpuTiling):
    backend = "triton"

    flatten: bool = False  # load a persistent block's next tile during this tile's epilogue
    slices: int = 1  # column slices that the epilogue runs in


@dataclass(frozen=True, kw_only=True)
class TvmTiling(GpuTiling):
    backend = "tvm"

    pingpong: bool = False  # the two consumer warpgroups take whole tiles in turn
    stagger: int = 0  # or else share each tile, with the first this many depth steps ahead, to overlap their epilogues


_TILINGS: dict[str, type[Tiling]] = {kind.backend: kind for kind in (Tiling, TritonTiling, TvmTiling)}


@dataclass(frozen=True)
class Schedule:
    """A whole layer's choices, for one bucket of token counts.

    `tilings` is keyed by a problem's `key`, or by a kind to serve every problem of that kind. The cost model fills in
    what is missing. On a GPU, a launch's first problem chooses its back end.
    """

    family: str
    tilings: Mapping[str, Tiling] = field(default_factory=dict)
    height: int = 16  # of the tiles that each expert's sorted rows are cut into
    chunk: int = 64  # tokens that the counting sort takes in one block
    fuse_logits: bool = False  # compute logits in the launch that selects from them
    dependent: bool = False  # let each launch start while the one before it drains

    def __post_init__(self) -> None:
        _require(self.family in FAMILIES, "family", self.family, " or ".join(FAMILIES))
        _check_count("height", self.height, 1, 2**14)
        _check_count("chunk", self.chunk, 1, 2**16)
        for name in ("fuse_logits", "dependent"):
            _require(isinstance(getattr(self, name), bool), name, getattr(self, name), "true or false")
        for key in self.tilings:
            _require(
                kind_of(key) in Kind.__members__, "kernel", key, f"a problem of one of the kinds {', '.join(Kind)}"
            )

    @property
    def sorts(self) -> bool:
        return self.family != "decode"

    def covers(self, problem: Problem) -> bool:
        return problem.key in self.tilings or problem.kind in self.tilings

    def tiling(self, problem: Problem) -> Tiling:
        return self.tilings.get(problem.key) or self.tilings[problem.kind]

    def of_kind(self, kind: str) -> Tiling:
        """The first tiling of a kind."""
        return next(tiling for key, tiling in self.tilings.items() if kind_of(key) == kind)

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "tilings": {key: tiling.to_dict() for key, tiling in self.tilings.items()}}

    @staticmethod
    def from_dict(values: Mapping[str, Any]) -> Schedule:
        return Schedule(**{**values, "tilings": {key: Tiling.from_dict(one) for key, one in values["tilings"].items()}})

    def with_routing_of(self, other: Schedule) -> Schedule:
        """These experts' tilings, behind the other schedule's routing and sort."""
        tilings = {key: tiling for key, tiling in self.tilings.items() if kind_of(key) not in ROUTING_KINDS}
        tilings |= {key: tiling for key, tiling in other.tilings.items() if kind_of(key) in ROUTING_KINDS}
        return replace(other, family=self.family, height=self.height, tilings=tilings)

    def through[T: Tiling](self, kind: type[Tiling]) -> Schedule:
        """With every kernel from one back end."""
        return replace(self, tilings={key: tiling.through(kind) for key, tiling in self.tilings.items()})

    def with_tilings(self, tilings: Mapping[str, Tiling]) -> Schedule:
        """A kind's tiling replaces those of its problems."""
        kept = {key: tiling for key, tiling in self.tilings.items() if kind_of(key) not in tilings}
        return replace(self, tilings={**kept, **tilings})

    def with_tiling(self, kind: str, **changes: Any) -> Schedule:
        """With some fields changed in each tiling of a kind."""
        changed = {key: replace(tiling, **changes) for key, tiling in self.tilings.items() if kind_of(key) == kind}
        return replace(self, tilings={**self.tilings, **changed})


def kind_of(key: str) -> str:
    return key.partition("-")[0]


def power_of_two(n: int) -> int:
    """The least power of two that is at least n."""
    return 1 << max(0, n - 1).bit_length()
