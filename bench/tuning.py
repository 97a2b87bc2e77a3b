"""How close the cost model and the tuner come to an exhaustive search, on this machine: python -m bench.tuning"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
from unittest import mock

import torch

import moec
from moec.ir.dtype import BF16
from moec.ir.schedule import Schedule
from moec.runtime.definition import Definition
from moec.runtime.devices import default_device, resolve_target
from moec.scheduling.model import model_of
from moec.tuning.timing import Timer
from moec.tuning.workload import Workload

# No cost model was fitted to these.
LAYERS = [moec.LayerSpec(1280, 384, 48, 4), moec.LayerSpec(768, 1152, 24, 2), moec.LayerSpec(1536, 320, 40, 6)]


class Race:
    def __init__(self, spec: moec.LayerSpec, tokens: int, device: torch.device) -> None:
        self.spec, self.timer = spec, Timer(device)
        self.calls = Workload(Definition(spec), tokens, torch.bfloat16, device).calls

    def times(self, schedules: list[Schedule], rounds: int) -> list[float]:
        """Equal schedules are timed once, so that noise cannot tell them apart."""
        distinct = [one for n, one in enumerate(schedules) if one not in schedules[:n]]
        ops = [moec.compile(self.spec, schedule=schedule) for schedule in distinct]
        samplers = [self.timer.prepare(lambda call, op=op: op(**call), self.calls) for op in ops]
        medians = list(map(statistics.median, self.timer.compare(samplers, rounds)))
        return [medians[distinct.index(one)] for one in schedules]

    def best(self, schedules: list[Schedule]) -> Schedule:
        for rounds, kept in ((2, 4), (7, 1)):
            ranked = sorted(zip(self.times(schedules, rounds), range(len(schedules)), strict=True))
            schedules = [schedules[position] for _, position in ranked[:kept]]
        return schedules[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", nargs="+", type=int, default=[2, 128], help="the buckets to search exhaustively")
    parser.add_argument("--layers", nargs="+", type=int, default=range(len(LAYERS)))
    options = parser.parse_args()
    device = default_device(None, "auto", False)
    target = resolve_target("auto", device, False)
    model = model_of(target)
    print(f"Measured on {target.model}. Times are over the exhaustive search's best.")
    for spec in (LAYERS[n] for n in options.layers):
        with tempfile.TemporaryDirectory() as folder:
            os.environ |= {"MOEC_CACHE_DIR": folder, "MOEC_SCHEDULE_DIR": folder}
            start = time.monotonic()
            tuned = {found.tokens: found.record for found in moec.tune(spec)}
            work = Definition(spec).work(BF16, target)
            print(f"{work}: tuned {sum(map(bool, tuned.values()))} buckets in {time.monotonic() - start:.0f} s, cold")
            for tokens in options.tokens:
                race, outlines, finalists = Race(spec, tokens, device), model.outlines(work, target, tokens), []
                # Launches run one after another, so the best of each makes the best of all.
                for schedule in outlines:
                    for problem in work.problems(schedule.sorts):
                        with mock.patch.object(model, "MOST_TILINGS", None, create=True):
                            tilings = model.tilings(problem, schedule, target, tokens)
                        trials = [schedule.with_tilings({problem.key: one}) for one in tilings]
                        schedule = race.best(trials) if len(trials) > 1 else schedule
                    finalists.append(schedule)
                record = tuned[tokens]
                best, found, untuned = race.times([race.best(finalists), record.schedule, outlines[0]], 21)
                ratios = f"tuned {found / best:.3f}, untuned {untuned / best:.3f}"
                print(f"  {tokens} tokens: best {best * 1e6:.0f} µs, {ratios}", flush=True)


if __name__ == "__main__":
    main()
