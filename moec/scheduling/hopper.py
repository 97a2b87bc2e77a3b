"""The schedule that a call gets."""

from __future__ import annotations

from moec.ir.schedule import Schedule, Tiling, power_of_two
from moec.ir.target import Target
from moec.scheduling.shape import Shape


def choose(shape: Shape, target: Target, tokens: int, family: str | None = None) -> Schedule:
    slots = tokens * shape.top_k
    per = slots / shape.experts
    family = family or ("decode" if tokens <= 4 and slots <= shape.experts else "stream" if per <= 32 else "tile")
    width = power_of_two(shape.choices)
    fuse = tokens >= 8192
    chunk = 64 if tokens >= 4096 else 16
    t = {
        "select": Tiling(rows=max(1, min(chunk, 2048 // width)), cols=128),
        "count": Tiling(cols=min(width, 128), depth=64, unroll=2),
        "scan": Tiling(rows=8, cols=32, depth=32, unroll=4),
        "scatter": Tiling(rows=64, cols=64, depth=64),
        "combine": Tiling(rows=1, cols=1024),
    }
    if tokens <= 4:
        t["logits"] = Tiling(rows=tokens, cols=1, depth=8192 // tokens, warps=8, unroll=4)
    elif fuse:
        t["logits"] = Tiling(rows=64, cols=128, depth=64, stages=4)
    else:
        t["logits"] = Tiling(rows=64 if tokens > 1024 else 16, cols=64 if tokens > 1024 else 16, depth=128, stages=4)
    h = shape.halves
    if family == "decode":
        t["up"] = Tiling(rows=tokens, cols=4, depth=1024, unroll=2)
        t["down"] = Tiling(rows=1, cols=4, depth=256, unroll=2)
    elif shape.dtype.size == 4:
        rows = 16 if family == "stream" else 64
        t["up"] = Tiling(rows=rows, cols=64 // h, depth=32, stages=3)
        t["down"] = Tiling(rows=rows, cols=64, depth=32, stages=3)
    elif family == "stream":
        rows = 16 if per <= 8 else 32 if per <= 16 else 64
        t["up"] = Tiling(rows=rows, cols=128 // h, depth=64, stages=4, swap=True)
        t["down"] = Tiling(rows=rows, cols=128, depth=64, stages=4, swap=True)
    else:
        t["up"] = Tiling(rows=128, cols=256 // h, depth=64, warps=8, stages=4, resident=1, flatten=True, group=8)
        t["down"] = Tiling(
            rows=128, cols=256, depth=64, warps=8, stages=4, resident=1, flatten=True, group=8, slices=2, box_store=True
        )
    return Schedule(family, t, chunk, fuse)


def outlines(shape, target, tokens):
    return [choose(shape, target, tokens)]
