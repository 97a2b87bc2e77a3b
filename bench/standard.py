"""The standard grid of workloads, most important first, and the goal of each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from moec.benchmark.result import INFERENCE, MOEC, TRAINING, Result, Row
from moec.spec import LayerSpec

GROUPS = ("prefill", "decode", "training")


@dataclass(frozen=True)
class Verdict:
    """A figure that must reach a bound, or stay within it. With no value, what it needs did not run."""

    name: str
    value: float | None
    bound: float
    at_most: bool = False

    def __str__(self) -> str:
        if self.value is None:
            return f"{self.name}: not run"
        met = self.value <= self.bound if self.at_most else self.value >= self.bound
        sign = "≤" if self.at_most else "≥"
        return f"{self.name} {self.value:.3g} ({sign} {self.bound:g}: {'met' if met else 'MISSED'})"


def best_peer(result: Result) -> Row | None:
    """The peer that moec leads by least, each held against moec in its own scope and mode."""
    timed = [row for row in result.rows if row.side != MOEC and result.ratio(row)]
    return min(timed, key=lambda row: result.ratio(row) or 0, default=None)


def _seconds(result: Result) -> float:
    own = result.own()
    return own.times[own.mode or ""].median


def _lead(result: Result) -> float | None:
    """A lead over dequantised weights alone would say nothing of the kernels."""
    if not any(row.side != MOEC and row.times and not row.dequantized for row in result.rows):
        return None
    peer = best_peer(result)
    return peer and result.ratio(peer)


def _lead_over(result: Result, side: str) -> float | None:
    return next((result.ratio(row) for row in result.rows if row.side == side), None)


def _small_decode(result: Result) -> list[Verdict]:
    return [Verdict("lead", _lead(result), 2), Verdict("launches", result.own().launches, 3, at_most=True)]


def _large_decode(result: Result, bound: float = 1.1) -> list[Verdict]:
    assert result.rates
    beyond_launches = (_seconds(result) - 3 * result.rates.launch) / result.work["layer"].floor(result.rates)
    return [Verdict("less 3 launches ÷ floor", beyond_launches, bound, at_most=True), Verdict("lead", _lead(result), 1)]


def _four_bit_decode(result: Result) -> list[Verdict]:
    return _large_decode(result, 1.25)


def _prefill(result: Result) -> list[Verdict]:
    assert result.rates
    work, seconds = result.work["layer"], _seconds(result)
    if result.tokens < 32768:
        return [Verdict("÷ floor with intermediates", seconds / work.floor(result.rates, True), 1.35, at_most=True)]
    lead = _lead_over(result, "transformers-grouped_mm")
    return [Verdict("lead over grouped_mm", lead, 2), Verdict("TFLOP/s", work.flops / seconds / 1e12, 520)]


def _training(result: Result) -> list[Verdict]:
    found = [Verdict("lead over SonicMoE", _lead_over(result, "sonicmoe"), 1.1)]
    if saved := result.own().saved_bytes:
        hidden, inner, _, k = result.shape
        allowed = result.tokens * (2 * hidden + 4 * k * inner + 8 * k)  # x, the pre-activations, and int64 ids
        found.append(Verdict("saved ÷ (2TH + 4TkI + ids)", saved / allowed, 1, at_most=True))
    return found


def _narrow_training(result: Result) -> list[Verdict]:
    return [Verdict("lead over grouped_mm", _lead_over(result, "transformers-grouped_mm"), 2), *_training(result)]


@dataclass(frozen=True)
class Case:
    name: str
    group: str
    spec: LayerSpec
    tokens: tuple[int, ...]
    goal: Callable[[Result], list[Verdict]] = lambda _: []
    headline: bool = False  # its first token count is timed before anything else

    @property
    def phases(self) -> tuple[str, ...]:
        return TRAINING if self.group == "training" else (INFERENCE,)

    def toy(self) -> Case:
        """Small enough to simulate."""
        return replace(self, spec=self.spec.shrunk(), tokens=(1,) if self.group == "decode" else (40,))


def _plain(group: str, tokens: tuple[int, ...], *sizes: int) -> Case:
    return Case("x".join(map(str, sizes)), group, LayerSpec(*sizes), tokens)


def _fp8(case: Case) -> Case:
    return replace(case, name=f"{case.name}-fp8", spec=case.spec.quantized("fp8", "fp8"))


def _model(name: str, weights: str = "model", goal: Callable[[Result], list[Verdict]] = _large_decode) -> Case:
    label = name if weights == "model" else f"{name}-{weights}"
    return Case(label, "decode", LayerSpec.load(name, weights=weights), (1, 4, 16, 64, 256), goal)


_LONG, _FEW = (32768, 4096), (1, 2, 4)
CASES = (
    replace(_plain("prefill", _LONG, 2048, 768, 128, 8), goal=_prefill, headline=True),
    replace(_plain("decode", _FEW, 4096, 192, 128, 8), goal=_small_decode, headline=True),
    _fp8(replace(_plain("decode", _FEW, 2048, 512, 256, 8), goal=_small_decode, headline=True)),
    _fp8(replace(_plain("decode", _FEW, 7168, 256, 256, 8), goal=_small_decode)),
    replace(_model("gpt-oss-120b", "mxfp4", _four_bit_decode), headline=True),
    _model("deepseek-v3", "fp8"),
    _model("qwen3-30b-a3b"),
    _fp8(_model("qwen3-30b-a3b")),
    _model("kimi-k2.6", "int4", _four_bit_decode),
    *map(_model, ("mixtral-8x7b", "deepseek-v3", "gpt-oss-120b")),
    _fp8(_plain("prefill", _LONG, 2048, 768, 128, 8)),
    _plain("prefill", _LONG, 1536, 256, 128, 8),
    _plain("prefill", _LONG, 4096, 512, 128, 8),
    _plain("prefill", _LONG, 4096, 2048, 64, 4),
    replace(_plain("training", (24576,), 1536, 256, 128, 8), goal=_narrow_training, headline=True),
    replace(_plain("training", (32768,), 4096, 512, 128, 8), goal=_narrow_training),
    replace(_plain("training", (32768,), 4096, 2048, 64, 4), goal=_training),
)


def verdicts(result: Result) -> list[Verdict]:
    """None where moec has no time."""
    case = next((it for it in CASES if it.name == result.layer and result.phase in it.phases), None)
    return case.goal(result) if case and result.own().times else []
