"""`moec check`: the generated kernels against the float64 reference, on this machine."""

from __future__ import annotations

import math
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from moec.cli import common
from moec.errors import InputError

if TYPE_CHECKING:
    from moec.ir.dtype import DType
    from moec.ir.graph import Graph
    from moec.ir.target import Target
    from moec.runtime.definition import Definition
    from moec.spec import LayerSpec

# None fills its bucket but the first, so that every kind of tile has a ragged end.
_LADDER = (1, 3, 13, 50, 200, 900, 2000, 4000, 8000, 16000, 32000)
_SIMULATED_WEIGHTS = 2**21  # elements; more take the simulator minutes
_SIMULATED_TOKENS = 8192
_MEMORY_SHARE = 0.7


def check(
    spec: common.Spec,
    layer: common.Layer = None,
    target: common.TargetName = "auto",
    backend: common.Backend = "auto",
    tokens: common.TokenCounts = None,
    dtype: common.DTypeName = "bf16",
    as_json: common.Json = False,
) -> None:
    """Compare the generated kernels with the reference.

    They run on this machine's GPU, or else on its CPU. A GPU target with no GPU is simulated. By default, there is a
    token count for each family of schedules.
    """
    given, model = common.load_layer(spec, layer), common.load_dtype(dtype)
    chosen, simulate = _where(target, backend)

    from moec.runtime.check import compare, random_inputs
    from moec.runtime.compiled import compile
    from moec.runtime.definition import Definition

    device = "cpu" if simulate else chosen.device
    if simulate and max(tokens or [0]) > _SIMULATED_TOKENS:
        raise InputError(f"with no GPU, {chosen.name} is simulated, and that takes at most {_SIMULATED_TOKENS} tokens")
    counts = tokens or _counts(Definition(given), model, chosen, simulate)
    shrunk = None
    if obstacle := _obstacle(Definition(given), model, max(counts), device, simulate):
        given, shrunk = _shrink(given, obstacle)
        counts = tokens or _counts(Definition(given), model, chosen, simulate)
        if obstacle := _obstacle(Definition(given), model, max(counts), device, simulate):
            raise InputError(f"at {max(counts)} tokens, even a shrunk layer {obstacle}")
    op = compile(given, chosen.name, backend, simulate)
    if not as_json:
        print(f"{spec} for {chosen.name}, {'simulated on the CPU' if simulate else f'run on {device}'}: {model.name}")
        print(f"{shrunk}\n" if shrunk else "", flush=True)

    calls: list[dict[str, Any]] = []
    for count in counts:
        found = compare(op, random_inputs(op.definition.graph(), count, model.to_torch(), device))
        family = _family(op.definition, model, chosen, count)
        calls.append({"tokens": count, "family": family, **asdict(found), "passed": found.passed})
    failed = [str(call["tokens"]) for call in calls if not call["passed"]]
    if as_json:
        run = {"spec": spec, "target": chosen.name, "dtype": model.name, "simulated": simulate, "shrunk": shrunk}
        common.print_json(run | {"calls": calls, "passed": not failed})
    else:
        common.print_table([key.replace("_", " ") for key in calls[0]], (list(call.values()) for call in calls))
    if failed:
        typer.echo(f"moec: the kernels do not match the reference at {', '.join(failed)} tokens", err=True)
        raise typer.Exit(1)


def _where(name: str, backend: str) -> tuple[Target, bool]:
    """The target, and whether it has to be simulated."""
    import torch

    from moec.ir.target import load_target, targets
    from moec.runtime.devices import resolve_target

    if name != "auto":
        target = load_target(name)
        if target.device != "cpu" and common.local_gpu() is None:
            return target, True
        return resolve_target(name, torch.device(target.device), False), False
    if gpu := common.local_gpu():
        return gpu, False
    native = [target for target in targets().values() if target.device == "cpu" and backend in ("auto", target.backend)]
    return (native[0], False) if native else (load_target(common.DEFAULT_GPU), True)


def _family(definition: Definition, dtype: DType, target: Target, tokens: int) -> str:
    from moec.scheduling.choose import choose
    from moec.scheduling.shape import bucket

    return choose(definition.shape(dtype), target, bucket(tokens))[0].family


def _counts(definition: Definition, dtype: DType, target: Target, simulate: bool) -> list[int]:
    """The first few counts, and then the least that reaches each further family."""
    reached: dict[str, int] = {}
    for tokens in _LADDER:
        if not simulate or tokens <= _SIMULATED_TOKENS:
            reached.setdefault(_family(definition, dtype, target, tokens), tokens)
    return sorted({*_LADDER[:3], *reached.values()})


def _obstacle(definition: Definition, dtype: DType, tokens: int, device: str, simulate: bool) -> str | None:
    """Why the layer cannot be checked here as it is."""
    import torch

    from moec.ir.graph import ROW, TOKEN

    graph, slots = definition.graph(), tokens * definition.shape(dtype).top_k
    rows = {TOKEN: tokens, ROW: slots}
    sizes = {op: math.prod(dim.size or rows.get(dim, 1) for dim in op.dims) for op in graph.ops}
    weights = sum(size for op, size in sizes.items() if op.dims[0] not in rows)
    if simulate and weights > _SIMULATED_WEIGHTS:
        return "is too large to simulate"
    # The reference holds a few of the largest values, and one matrix, in float64.
    value = max(size for op, size in sizes.items() if op.dims[0] in rows)
    matrix = max(math.prod(dim.size or 1 for dim in op.dims[-2:]) for op in graph.ops)
    needed = weights * dtype.size + 8 * (6 * value + matrix)
    free = torch.cuda.mem_get_info()[0] if device == "cuda" else _host_memory()
    if needed > _MEMORY_SHARE * free:
        return f"needs {needed / 2**30:.1f} GiB, too much of the {free / 2**30:.1f} GiB that are free"
    return None


def _host_memory() -> int:
    """Bytes that this process may still take: the least of what the kernel and a container allow."""
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    limits = [int(fields["MemAvailable:"]) * 1024]
    for path in (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            limits.append(int(limit))
    return min(limits)


def _shrink(layer: LayerSpec | Graph, obstacle: str) -> tuple[LayerSpec, str]:
    from moec.spec import LayerSpec

    if not isinstance(layer, LayerSpec):
        raise InputError(f"this graph {obstacle}, and only a spec can be shrunk; check it with smaller dimensions")
    small = layer.shrunk()
    before = layer.to_dict()
    changes = ", ".join(f"{key} {value}" for key, value in small.to_dict().items() if value != before[key])
    return small, f"The full layer {obstacle}, so this checks a shrunk one, not the full-size kernels: {changes}."
