"""The times that NVIDIA has published for vLLM, SGLang and TensorRT-LLM. docs/cost-model.md gives the file's format."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from moec.ir.formats import FORMATS
from moec.spec import LayerSpec


class Sizes(NamedTuple):
    hidden: int
    intermediate: int
    experts: int
    top_k: int

    def __str__(self):
        return "×".join(map(str, self))


class Cell(NamedTuple):
    gpu: str
    weights: str
    sizes: Sizes
    tokens: int


@dataclass(frozen=True)
class Measurement:
    """A graph replay from logits to output, with even routing."""

    cell: Cell
    engine: str
    kernel: str
    us: float
    floor_us: float


def cell_of(row: dict[str, str]) -> Cell:
    return Cell(row["gpu"], row["weights"], Sizes(*(int(row[name]) for name in Sizes._fields)), int(row["tokens"]))


def read(path: Path) -> list[Measurement]:
    def measurement(row):
        return Measurement(cell_of(row), row["engine"], row["kernel"], float(row["us"]), float(row["floor_us"]))

    with path.open(encoding="utf-8-sig", newline="") as file:
        return [measurement(row) for row in csv.DictReader(file)]


def spec_of(weights: str, sizes: Sizes) -> LayerSpec:
    """A width that a format's blocks do not divide is padded."""
    if weights == "bf16":
        return LayerSpec(*sizes)
    padded = sizes.intermediate + -sizes.intermediate % FORMATS[weights].block[1]
    return LayerSpec(*sizes._replace(intermediate=padded)).quantized(weights, "fp8" if weights == "fp8" else "model")
