"""Targets: hardware facts, read from one TOML file each."""

from __future__ import annotations

import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from moec.errors import TargetError


@dataclass(frozen=True)
class Target:
    name: str
    device: str  # torch's device type
    backend: str  # the default one
    keeps_packed: bool = False  # packed weights reach the back end whole, and not as their decoding expression
    model: str = ""  # the device that measured schedules have to name
    devices: tuple[str, ...] = ()  # among targets of one capability, `auto` picks this for a name that holds one
    capability: tuple[int, ...] = ()
    matrix: str = ""  # its tensor cores' instruction: mma, wgmma or tcgen05
    tma: bool = False  # it has the Tensor Memory Accelerator
    fp8: bool = False  # it converts and multiplies FP8
    processors: int = 1
    processor_threads: int = 0  # the most that are resident on one
    shared_bytes: int = 0  # the most that one block can have
    cache_bytes: int = 0  # last level
    bandwidth: float = 0.0  # bytes a second, in a large copy
    flops: float = 0.0  # a second, in a large bf16 product

    @property
    def launches_early(self) -> bool:
        """Whether a kernel can start while the one before it drains."""
        return self.capability >= (9, 0)


def data_folder(name: str) -> Path:
    """`targets` or `schedules`: inside an installed package, and beside the package in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


@cache
def targets() -> dict[str, Target]:
    found = {}
    for path in sorted(data_folder("targets").glob("*.toml")):
        facts = tomllib.loads(path.read_text("utf-8"))
        facts |= {key: tuple(value) for key, value in facts.items() if isinstance(value, list)}
        found[path.stem] = Target(path.stem, **facts)
    return found


def load_target(name: str) -> Target:
    if name.lower() not in targets():
        raise TargetError(f"unknown target {name!r}; the targets are {', '.join(targets())}")
    return targets()[name.lower()]
