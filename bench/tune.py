"""Tunes the standard grid, most important shapes first: python -m bench.tune --budget SECONDS"""

from __future__ import annotations

import argparse
import sys
import time

import moec
from bench.standard import CASES, GROUPS, Case

SECONDS_A_BUCKET = 8  # less than this finds little, so a short budget leaves the last shapes out instead
START_UP = 10  # seconds for each layer, predicted, which the tuner's own budget does not count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=500)
    parser.add_argument("--group", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--layers", nargs="+")
    parser.add_argument("--toy", action="store_true", help="rehearse on one shrunk layer, in simulation")
    options = parser.parse_args()
    end = time.monotonic() + options.budget
    cases = [case for case in CASES if case.group in options.group and case.name in (options.layers or [case.name])]
    if options.toy:
        # A simulation has no speed, so the rehearsal ends as soon as a schedule is stored.
        op = moec.compile(Case.toy(cases[0]).spec, simulate=True)
        moec.tune(op, 1, budget=options.budget, progress=lambda *_: sys.exit())
        return
    for position, case in enumerate(cases):
        left, buckets = end - time.monotonic(), sum(len(later.tokens) for later in cases[position:])
        each = (left - START_UP * len(cases[position:])) / buckets
        budget = min(left - START_UP, len(case.tokens) * max(SECONDS_A_BUCKET, each))
        if budget < SECONDS_A_BUCKET:
            print(f"The budget left out {', '.join(later.name for later in cases[position:])}.")
            return
        for found in moec.tune(case.spec, case.tokens, budget=budget, backward=case.group == "training"):
            best = f"{found.record.schedule.family}, {found.record.seconds * 1e6:.1f} µs" if found.record else "nothing"
            print(f"{case.name} at {found.tokens}: {best}; timed {found.timed}, dropped {found.dropped}")


if __name__ == "__main__":
    main()
