"""What a benchmark finds, and its JSON form. Times are measured; bytes, FLOPs and launches are counted."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

MOEC, TORCH = "moec", "torch"  # the names of two sides: the compiled layer, and the baseline
MODES = ("graph", "eager")
INFERENCE = "inference"
TRAINING = ("forward", "backward")  # the phases of a training step, which are timed apart

# How each figure came about, by its field. Stored with every result, so that a file explains itself.
KINDS = {
    "measured": ["times", "peak_bytes", "error", "kernels.seconds", "rates"],
    "counted": ["work", "saved_bytes", "kernels.launches"],
    "predicted": ["floor", "floor_with_intermediates"],
}


@dataclass(frozen=True)
class Timing:
    """Seconds a call."""

    median: float
    low: float  # the first quartile
    high: float  # the third
    samples: int

    @staticmethod
    def of(samples: Sequence[float]) -> Timing:
        low, median, high = statistics.quantiles(samples, method="inclusive")
        return Timing(median, low, high, len(samples))

    @property
    def spread(self) -> float:
        return (self.high - self.low) / self.median


@dataclass(frozen=True)
class Kernel:
    """All of one call's launches of one kernel."""

    name: str
    launches: float
    seconds: float


@dataclass(frozen=True)
class Rates:
    """What the device does at best."""

    bandwidth: float  # bytes a second, read and written by a GPU's copy, or read by a CPU
    flops: float  # a second, in a large dense product
    launch: float  # seconds for an empty kernel in a CUDA graph; 0 on a CPU


@dataclass(frozen=True)
class Work:
    """The least that one call must do."""

    flops: float
    bytes: float  # inputs, outputs and the weights of the experts that are hit
    intermediates: float  # bytes: each slot's activation and output, written once and read once
    experts_hit: float

    def floor(self, rates: Rates, intermediates: bool = False) -> float:
        return max((self.bytes + intermediates * self.intermediates) / rates.bandwidth, self.flops / rates.flops)


@dataclass
class Row:
    """One side, on one workload."""

    side: str
    scope: str  # "layer", router to combine, or "experts", the routed experts alone
    status: str = "ok"  # or "wrong", "missing", "unsupported" or "failed", none of which is timed
    notes: list[str] = field(default_factory=list)
    error: float | None = None  # the worst token's, against float64
    times: dict[str, Timing] = field(default_factory=dict)  # by mode
    peak_bytes: int | None = None  # beyond the inputs and weights
    kernels: list[Kernel] = field(default_factory=list)
    saved_bytes: int | None = None  # by a training forward for its backward, beyond the weights
    dequantized: bool = False  # it lacks the routed experts' format, and so reads more bytes than moec

    @property
    def label(self) -> str:
        return f"{self.side} (dequantised)" if self.dequantized else self.side

    @property
    def mode(self) -> str | None:
        """The mode that best shows the kernels' own speed."""
        return next((mode for mode in MODES if mode in self.times), None)

    @property
    def launches(self) -> int | None:
        return round(sum(kernel.launches for kernel in self.kernels)) or None


@dataclass
class Result:
    """Every side, on one workload."""

    layer: str
    shape: list[int]  # H, I, E, k
    tokens: int
    dtype: str
    routing: str
    device: str
    versions: dict[str, str]
    date: str
    schedule: str  # moec's, and where it came from
    rates: Rates | None  # None in a simulation, which has no speed
    work: dict[str, Work]  # by scope
    rows: list[Row]
    phase: str = INFERENCE
    formats: str = ""  # of the packed weights, in words

    @property
    def title(self) -> str:
        return self.layer if self.phase == INFERENCE else f"{self.layer}, training {self.phase}"

    def own(self, scope: str = "layer") -> Row:
        return next(row for row in self.rows if (row.side, row.scope) == (MOEC, scope))

    def ratio(self, row: Row, mode: str | None = None) -> float | None:
        """The row's time over moec's, in the same scope and mode: above 1, moec is faster."""
        if not row.times:
            return None
        mode, own = mode or row.mode, self.own(row.scope).times
        return row.times[mode].median / own[mode].median if mode in row.times and mode in own else None

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(self) | {"kinds": KINDS}
        if self.rates:
            for key, intermediates in (("floor", False), ("floor_with_intermediates", True)):
                fields[key] = {scope: work.floor(self.rates, intermediates) for scope, work in self.work.items()}
        return fields

    @staticmethod
    def from_dict(fields: dict[str, Any]) -> Result:
        result = Result(**{name: fields[name] for name in Result.__dataclass_fields__ if name in fields})
        result.rates = fields["rates"] and Rates(**fields["rates"])
        result.work = {scope: Work(**work) for scope, work in fields["work"].items()}
        result.rows = [Row(**row) for row in fields["rows"]]
        for row, stored in zip(result.rows, fields["rows"], strict=True):
            row.times = {mode: Timing(**timing) for mode, timing in stored["times"].items()}
            row.kernels = [Kernel(**kernel) for kernel in stored["kernels"]]
        return result


def append(path: Path, result: Result) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(result.to_dict()) + "\n")


def load(paths: Iterable[Path]) -> list[Result]:
    """The results in JSON-lines files. Of several for one workload and device, the last counts."""

    def key(it: Result) -> tuple[object, ...]:
        return it.device, it.title, it.dtype, it.formats, it.routing, it.tokens

    results = (Result.from_dict(json.loads(line)) for path in paths for line in path.read_text("utf-8").splitlines())
    return list({key(it): it for it in results}.values())
