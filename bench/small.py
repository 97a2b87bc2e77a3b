"""Ragged little layers through one family's kernels, for compute-sanitizer: python -m bench.small FAMILY"""

from __future__ import annotations

import sys

import torch

import moec
from moec.ir.dtype import BF16
from moec.runtime.check import TOLERANCE, compare, compare_gradients, random_inputs
from moec.runtime.definition import Definition
from moec.runtime.devices import default_device, resolve_target
from moec.scheduling.buckets import bucket
from moec.scheduling.model import model_of

# Sizes that suit TMA, and sizes that suit nothing.
LAYERS = [
    moec.LayerSpec(hidden=200, intermediate=136, experts=12, top_k=3, shared=72, groups=(3, 2), score="sigmoid"),
    moec.LayerSpec(hidden=75, intermediate=33, experts=5, top_k=2, expert_bias=True),
    # Blocks of scales with ragged edges, and groups that fill no tile.
    moec.LayerSpec(hidden=288, intermediate=160, experts=4, top_k=2, shared=96).quantized("fp8", "fp8"),
    moec.LayerSpec(288, 160, 4, 2, shared=96, weights="mxfp4", shared_weights="int4"),
]
TOKENS = {"decode": 3, "stream": 29, "tile": 601}


def main(family: str) -> int:
    device, tokens, passed = default_device(None, "h100", False), TOKENS[family], True
    target = resolve_target("auto", device, False)
    for spec in LAYERS:
        outlines = model_of(target).outlines(Definition(spec).work(BF16, target), target, bucket(tokens))
        op = moec.compile(spec, schedule=next(one for one in outlines if one.family == family))
        tensors = random_inputs(op.definition.graph(), tokens, torch.bfloat16, device)
        found = compare(op, tensors)
        errors = compare_gradients(moec.compile(spec), tensors) if family != "decode" and spec.groups else {}
        print(found, errors)
        passed &= found.passed and all(error <= 2 * TOLERANCE[torch.bfloat16] for error in errors.values())
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
