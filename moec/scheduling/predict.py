"""The predicted time of each launch of a GPU program."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from moec.ir.problem import GROUPED_KINDS, Kind, Problem
from moec.ir.schedule import Schedule, Tiling, TritonTiling, TvmTiling
from moec.ir.target import Target
from moec.scheduling.gpu_constants import FITTED
from moec.scheduling.gpu_cost import running_time
from moec.scheduling.job import Counts, Job, Structure


def launch_times(
    launches: Sequence[Sequence[Problem]],
    schedule: Schedule,
    target: Target,
    tokens: int,
    audits: Sequence[Mapping[str, Any]] | None = None,
    even: bool = False,
) -> list[float]:
    """In microseconds, in a graph replay. `audits` has what was counted in each launch's binary, if it was built."""
    structure, times = Structure.of(schedule), []
    spread = Counter(problem for problems in launches for problem in problems)
    for number, problems in enumerate(launches):
        time = FITTED.launch * (FITTED.dependent_share if schedule.dependent and number else 1)
        for problem in problems:
            job = Job(problem, target, tokens, even)
            if audits and problem.kind in (Kind.gemm, *GROUPED_KINDS):
                facts = audits[number]
                job = replace(job, counts=Counts(facts["blocks_per_sm"], facts["instructions_per_weight"]))
            # Dependences may put a problem's products in several launches, of which each has only its part.
            parts = max(1, min(spread[problem], len(problem.products)))
            time += running_time(job, structure, _priced_as(schedule.tiling(problem))) / parts
        times.append(time)
    return times


def _priced_as(tiling: Tiling) -> TritonTiling:
    """TVM's producer warp loads a persistent block's next tile during this one's epilogue, as a flattened loop does."""
    alike = tiling.through(TritonTiling)
    return replace(alike, flatten=True) if isinstance(tiling, TvmTiling) and tiling.resident else alike
