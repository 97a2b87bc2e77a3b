"""Host time of an eager decode call, over the tests' mock driver, which runs nothing: python -m bench.host"""

from __future__ import annotations

import tempfile
import timeit
from unittest import mock

import torch

import moec
from moec.backends.cuda.executable import Executable
from moec.ir.target import load_target
from moec.runtime import call
from tests.support.mock_cuda import MockCuda


def main() -> None:
    runner = Executable.runner
    with (
        tempfile.TemporaryDirectory() as folder,
        # CPU tensors stand in for a GPU's: the driver only takes their addresses.
        mock.patch.object(Executable, "runner", lambda self, n, *_: runner(self, n, torch.device("cuda", 0), False)),
        mock.patch.object(call, "resolve_target", lambda *_: load_target("h100")),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", int, create=True),
        torch.no_grad(),
    ):
        driver = MockCuda(folder)
        driver.set("unlogged_launches", 1)
        for name in ("qwen3-30b-a3b", "deepseek-v3", "gpt-oss-120b"):
            layer = moec.MoE(moec.LayerSpec.load(name).replace(hidden=256, intermediate=128), dtype=torch.bfloat16)
            weights = {**dict(layer.named_parameters()), **dict(layer.named_buffers())}
            for tokens in (1, 64):
                x = torch.randn(tokens, 256, dtype=torch.bfloat16)
                names = {"layer": layer, "op": layer.op, "x": x, "weights": weights}
                times = [
                    min(timeit.repeat(code, number=20, repeat=500, globals=names)) / 20 * 1e6
                    for code in ("op(x, **weights)", "layer(x)")
                ]
                print(f"{name}, {tokens} tokens: {times[0]:.1f} µs for the op, {times[1]:.1f} µs for moec.MoE")


if __name__ == "__main__":
    main()
