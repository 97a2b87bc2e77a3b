"""Schedules: the choices that change a program's speed and rounding, and nothing else."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from moec.errors import IRError

FAMILIES = ("decode", "stream", "tile")
STAGES = ("logits", "select", "count", "scan", "scatter", "up", "down", "combine")
ROUTING_STAGES = STAGES[:5]
# Weight gradients, a router's two products, and sums with no product. A forward schedule may lack these.
BACKWARD_STAGES = ("outer", "steer", "sum")
_POWERS_OF_TWO = ("rows", "cols", "depth", "warps", "slices")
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
    """How one stage is cut into blocks. Sizes are powers of two, and shrink to fit a short axis."""

    rows: int = 1
    cols: int = 1
    depth: int = 1
    warps: int = 4
    stages: int = 1  # loads in flight along the depth loop
    unroll: int = 1  # depth steps in one trip of the loop
    split: int = 1  # blocks that share the depth; whoever reads the result adds their parts
    swap: bool = False  # put the columns on the matrix unit's 64-row side
    resident: int = 0  # persistent blocks on each SM; 0 gives each tile its own block
    flatten: bool = False  # load a persistent block's next tile during this tile's epilogue
    group: int = 1  # row tiles that walk the columns together, to share them in L2
    slices: int = 1  # column slices that the epilogue runs in
    box_store: bool = False  # an epilogue stores, and reads, through TMA
    tvm: bool = False  # on a GPU, the kernel that this stage begins is TVM's and not Triton's
    pingpong: bool = False  # TVM's two consumer warpgroups take whole tiles in turn
    stagger: int = 0  # or else share each tile, with the first this many depth steps ahead, to overlap their epilogues

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            default = getattr(Tiling, name)
            if value is default:  # the cost model makes thousands of tilings for each bucket
                continue
            if isinstance(default, bool):
                _require(isinstance(value, bool), name, value, "true or false")
            else:
                _check_count(name, value, default, _MOST.get(name, 2**14))

    def changed(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}


@dataclass(frozen=True)
class Schedule:
    """A whole layer's choices, for one bucket of token counts."""

    family: str
    tilings: Mapping[str, Tiling]  # by stage
    chunk: int = 64  # tokens that the counting sort takes in one block
    fuse_logits: bool = False  # compute logits in the launch that selects from them
    dependent: bool = False  # let each launch start while the one before it drains

    def __post_init__(self) -> None:
        _require(self.family in FAMILIES, "family", self.family, " or ".join(FAMILIES))
        _check_count("chunk", self.chunk, 1, 2**16)
        for name in ("fuse_logits", "dependent"):
            _require(isinstance(getattr(self, name), bool), name, getattr(self, name), "true or false")
        _require(
            set(self.tilings) - set(BACKWARD_STAGES) == set(STAGES),
            "tilings",
            sorted(self.tilings),
            f"one for each of {STAGES}",
        )

    @property
    def stages(self) -> list[str]:
        return [stage for stage in (*STAGES, *BACKWARD_STAGES) if stage in self.tilings]

    def tiling(self, stage: str) -> Tiling:
        """Some stages are too light to be worth tuning."""
        return self.tilings.get(stage) or Tiling(rows=32 if stage == "quantize" else 16, cols=32, depth=64)

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "tilings": {stage: self.tilings[stage].changed() for stage in self.stages}}

    @staticmethod
    def from_dict(values: Mapping[str, Any]) -> Schedule:
        tilings = {stage: Tiling(**tiling) for stage, tiling in values["tilings"].items()}
        return Schedule(**{**values, "tilings": tilings})

    def with_routing_of(self, other: Schedule) -> Schedule:
        """These experts' tilings, behind the other schedule's routing and sort."""
        tilings = {**self.tilings, **{stage: other.tilings[stage] for stage in ROUTING_STAGES}}
        return replace(other, family=self.family, tilings=tilings)

    def through(self, tvm: bool) -> Schedule:
        """With every GPU kernel from one back end."""
        return replace(self, tilings={stage: replace(tiling, tvm=tvm) for stage, tiling in self.tilings.items()})

    def with_tiling(self, stage: str, **changes: Any) -> Schedule:
        return replace(self, tilings={**self.tilings, stage: replace(self.tilings[stage], **changes)})


def power_of_two(n: int) -> int:
    """The least power of two that is at least n."""
    return 1 << max(0, n - 1).bit_length()
