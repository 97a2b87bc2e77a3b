"""Times many schedules of some layers, launch by launch: the data that the cost model's ranking answers to.

python -m bench.sweep OUT.jsonl bf16:2048x768x128x8:1,16,4096 fp8:7168x256x256x8:4 --outlines 4 --ranks 1 2 4 8

A trial is one of the model's outlines, or an outline in which every kernel has the tiling of one rank.
"""

from __future__ import annotations

import argparse
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench import launches
from bench.launches import Load, Trial
from bench.published import Sizes, spec_of
from moec.errors import InputError
from moec.ir.dtype import BF16
from moec.ir.schedule import Schedule
from moec.ir.target import Target
from moec.runtime.definition import Definition
from moec.runtime.layout import usual_layouts
from moec.scheduling.buckets import bucket
from moec.scheduling.gpu_space import varied
from moec.scheduling.model import model_of


def schedule_of(outline: int, rank: int, load: Load, target: Target) -> Schedule:
    model, tokens = model_of(target), bucket(load.tokens)
    work = Definition(load.spec).work(BF16, target, "forward", usual_layouts(load.graph(), BF16))
    outlines = model.outlines(work, target, tokens)
    if outline >= len(outlines):
        raise InputError("no such outline")
    schedule = outlines[outline]
    problems = work.problems(schedule.sorts)
    rankings = {one.key: varied(model.tilings(one, schedule, target, tokens)) for one in problems}
    return replace(schedule, tilings={key: ranked[rank % len(ranked)] for key, ranked in rankings.items() if ranked})


def trials(words: list[str], router: bool, outlines: int, ranks: list[int]) -> dict[Trial, dict]:
    """Each with what names it in the output."""
    found = {}
    for word in words:
        weights, sizes, counts = word.split(":")
        spec = spec_of(weights, Sizes(*map(int, sizes.split("x"))))
        for tokens in map(int, counts.split(",")):
            for outline, rank in [*((n, 0) for n in range(outlines)), *((0, n) for n in ranks)]:
                trial = Trial(Load(spec, tokens, not router), partial(schedule_of, outline, rank))
                names = {"weights": weights, "sizes": sizes, "tokens": tokens, "router": router}
                found[trial] = {**names, "outline": outline, "rank": rank}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("layers", nargs="+", help="WEIGHTS:HxIxExK:TOKENS,TOKENS")
    parser.add_argument("--router", action="store_true", help="the whole layer, in place of even routing from logits")
    parser.add_argument("--outlines", type=int, default=4)
    parser.add_argument("--ranks", type=int, nargs="*", default=[1, 2, 4, 8])
    parser.add_argument("--budget", type=float, default=120, help="seconds")
    args = parser.parse_args()
    named = trials(args.layers, args.router, args.outlines, args.ranks)
    with args.out.open("a", buffering=1) as file:
        for trial, found in launches.run(list(named), args.budget, each=True):
            print(json.dumps(named[trial] | found), file=file)


if __name__ == "__main__":
    from bench.sweep import main as imported  # a worker finds functions by their module's name

    imported()
