"""Times everything that users call, on a small and a large input: python -m bench.interfaces [WORD ...]

Only rows whose names hold one of the words run. Each gives wall time, and CPU time, which other load on the machine
disturbs less. Kernels come from the cache, but for the rows marked cold, so the first run of this takes longest.
"""

from __future__ import annotations

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

import moec
from moec.runtime import call

# No schedule was chosen with these sizes in mind. The large layer has ten times the weights.
SIZES = {
    "small": (moec.LayerSpec(hidden=320, intermediate=160, experts=12, top_k=3, selection_bias=True), 5),
    "large": (moec.LayerSpec(hidden=800, intermediate=320, experts=24, top_k=3, selection_bias=True), 500),
}
PRESETS = {"small": ("granite-3.1-1b", 1), "large": ("deepseek-v3", 4096)}
SECONDS = 1.0  # spent on repeating a row

Row = tuple[str, Callable[[], Callable[[], object]]]  # its name, and how to set up what is timed


def python(*arguments: object, cold: bool = False) -> Callable[[], object]:
    def run() -> None:
        with tempfile.TemporaryDirectory() as scratch:
            places = {"MOEC_SCHEDULE_DIR": scratch} | ({"MOEC_CACHE_DIR": scratch} if cold else {})
            command = [sys.executable, *map(str, arguments)]
            subprocess.run(command, env=os.environ | places, check=True, capture_output=True)

    return run


def processes(folder: Path) -> Iterator[Row]:
    yield "import torch, for scale", partial(python, "-c", "import torch")
    yield "import moec", partial(python, "-c", "import moec")
    yield "import moec, and moec.MoE", partial(python, "-c", "import moec; moec.MoE")
    command = partial(python, "-m", "moec")
    yield "moec --help", partial(command, "--help")
    for size, (preset, tokens) in PRESETS.items():
        compiling = "compile", preset, "--target", "h100", "--tokens", tokens
        yield f"moec compile, {size}", partial(command, *compiling)
        yield f"moec compile, no --target, {size}", partial(command, "compile", preset, "--tokens", tokens)
        yield f"moec compile, cold, {size}", partial(command, *compiling, cold=True)
        yield f"moec compile --out, {size}", partial(command, *compiling, "--out", folder / preset)
    for size, (spec, tokens) in SIZES.items():
        spec.save(folder / f"{size}.toml")
        common = folder / f"{size}.toml", "--target", "cpu", "--tokens", tokens
        yield f"moec check, {size}", partial(command, "check", *common)
        yield f"moec bench, {size}", partial(command, "bench", *common, "--peers", "none")
    yield "moec tune --budget 10", partial(command, "tune", *common, "--budget", 10)


def calls(folder: Path, size: str) -> Iterator[Row]:
    spec, tokens = SIZES[size]
    layer = moec.MoE(spec, dtype=torch.bfloat16)
    weights = dict(layer.state_dict())
    x = torch.randn(tokens, spec.hidden, dtype=torch.bfloat16)

    def training_step() -> None:
        layer.zero_grad()
        layer(x.detach().requires_grad_()).backward(x)

    def first_call() -> None:
        call.forget()
        layer.op(x, **weights)

    def new_count() -> None:
        """As for a token count that no call has had, in a bucket that one has."""
        call._calls.clear()
        layer.op(x, **weights)

    def packed(form: str) -> Callable[[], object]:
        return torch.no_grad()(partial(moec.quantize(moec.MoE(spec, dtype=torch.bfloat16), form), x))

    def balancing() -> Callable[[], object]:
        routers = spec.replace(hidden=8, intermediate=8, experts=spec.experts * 8)
        model = torch.nn.ModuleList(moec.MoE(routers) for _ in range(6 if size == "small" else 60))
        return partial(moec.update_bias, model)

    def loading() -> Callable[[], object]:
        preset, most = PRESETS[size]
        moec.export(moec.compile(moec.LayerSpec.load(preset), "h100"), folder / preset, most)
        return partial(moec.load, folder / preset)

    rows: dict[str, Callable[[], Callable[[], object]]] = {
        "LayerSpec.load": lambda: partial(moec.LayerSpec.load, PRESETS[size][0]),
        "moec.compile": lambda: partial(moec.compile, spec),
        "moec.MoE": lambda: partial(moec.MoE, spec, dtype=torch.bfloat16),
        "op, first call of a bucket": lambda: first_call,
        "op, first call of a token count": lambda: new_count,
        "op": lambda: partial(layer.op, x, **weights),
        "op.route": lambda: partial(layer.op.route, x, router=weights["router"], selection_bias=layer.selection_bias),
        "module": lambda: torch.no_grad()(partial(layer, x)),
        **{f"module, {form}": partial(packed, form) for form in ("fp8_32", "mxfp4", "int4")},
        "module, forward and backward": lambda: training_step,
        "update_bias": balancing,
        "moec.load": loading,
    }
    return ((f"{name}, {size}", setup) for name, setup in rows.items())


def models(folder: Path, size: str) -> Iterator[Row]:
    """A Qwen3 model whose two layers have the size's experts. These rows need transformers."""
    spec, tokens = SIZES[size]
    home = folder / f"{size}-model"

    def saved() -> Path:
        import transformers

        transformers.logging.disable_progress_bar()
        sizes = {"hidden_size": spec.hidden, "moe_intermediate_size": spec.intermediate, "vocab_size": 256}
        routing = {"num_experts": spec.experts, "num_experts_per_tok": spec.top_k}
        config = transformers.Qwen3MoeConfig(num_hidden_layers=2, num_attention_heads=4, **sizes, **routing)
        if not home.exists():
            transformers.Qwen3MoeForCausalLM(config).bfloat16().save_pretrained(home)
        return home

    def forward() -> Callable[[], object]:
        return torch.no_grad()(partial(moec.from_pretrained(saved()), torch.randint(256, (1, tokens))))

    def patching() -> Callable[[], object]:
        model = moec.from_pretrained(saved())
        return lambda: (moec.unpatch(model), moec.patch(model))

    yield f"MoE.from_pretrained, {size}", lambda: partial(moec.MoE.from_pretrained, saved(), 0)
    yield f"moec.from_pretrained, {size}", lambda: partial(moec.from_pretrained, saved())
    yield f"moec.from_pretrained to int4, {size}", lambda: partial(moec.from_pretrained, saved(), weights="int4")
    yield f"moec.unpatch and moec.patch, {size}", patching
    yield f"patched model, {size}", forward


def clocks() -> tuple[float, float]:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter(), time.process_time() + children.ru_utime + children.ru_stime


def measure(work: Callable[[], object], warm: bool) -> tuple[float, float]:
    """The least wall time and the least CPU time of one call."""
    if warm:
        work()
    samples: list[tuple[float, float]] = []
    end = time.perf_counter() + SECONDS
    while not samples or time.perf_counter() < end:
        before = clocks()
        work()
        wall, cpu = (after - start for after, start in zip(clocks(), before, strict=True))
        samples.append((wall, cpu))
    return min(wall for wall, _ in samples), min(cpu for _, cpu in samples)


def main(words: list[str]) -> None:
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, load average {os.getloadavg()[0]:.1f}\n")
    print("| Interface | Wall, ms | CPU, ms |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sized = (row for size in SIZES for group in (calls, models) for row in group(folder, size))
        for row, setup in (*processes(folder), *sized):
            if not words or any(word in row for word in words):
                wall, cpu = measure(setup(), warm="cold" not in row and "tune" not in row)
                print(f"| {row} | {wall * 1e3:,.3f} | {cpu * 1e3:,.3f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
