"""Processor time that a patched block spends on checking that it is unchanged, at each call: python -m bench.guard"""

from __future__ import annotations

import time
import timeit
from functools import partial

import moec
from tests.support import tiny_models as tiny

CALLS = 3000


def main() -> None:
    for model_type in ("qwen3_moe", "qwen2_moe", "deepseek_v3", "deepseek_v4"):
        model = tiny.build(model_type, num_hidden_layers=2)
        moec.patch(model)
        block = model.model.layers[-1].mlp
        look = partial(block._moec.watch.look, block)
        seconds = min(timeit.repeat(look, number=CALLS, repeat=15, timer=time.thread_time)) / CALLS
        print(f"{model_type}, {len(list(block.modules()))} modules: {seconds * 1e6:.1f} µs")


if __name__ == "__main__":
    main()
