"""Helpers that the commands share. Nothing slow is imported until a helper is called."""

from __future__ import annotations

import json
import math
import re
import sys
import textwrap
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from moec.errors import InputError, SpecError, TargetError

if TYPE_CHECKING:
    from moec.ir.dtype import DType
    from moec.ir.graph import Graph
    from moec.ir.target import Target
    from moec.runtime.definition import Definition
    from moec.spec import LayerSpec

DEFAULT_GPU = "h100"
WIDTH = 100  # columns of a report

_SIMULATED_WEIGHTS = 2**21  # elements; more take the simulator minutes
_MEMORY_SHARE = 0.7
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def load_layer(
    source: str,
    layer: int | None = None,
    weights: str | None = None,
    activations: str | None = None,
    dtype: str = "bf16",
) -> LayerSpec | Graph:
    """What a SPEC argument names. Torch code is traced in `dtype`."""
    file, _, name = source.rpartition(":") if ".py:" in source else (source, "", "")
    if not file.lower().endswith((".mlir", ".py")):
        return _load_spec(source, layer, weights, activations)
    if layer is not None:
        raise InputError(f"{source}: this is one layer, so it takes no --layer")
    if _format("--activations", activations, ["fp8"]) == "fp8":
        raise InputError(f"{source}: FP8 products need a spec, or a graph that has `quantize`; drop --activations")
    found: LayerSpec | Graph
    if file.lower().endswith(".mlir"):
        from moec.frontend.from_text import load_graph

        found = load_graph(source)
    else:
        from moec.cli.python import load_python

        found = load_python(file, name, load_dtype(dtype).to_torch())
    return _in_format(found, weights)


def _in_format(layer: LayerSpec | Graph, weights: str | None) -> LayerSpec | Graph:
    """Weight-only, as `moec.quantize` packs it."""
    from moec.ir.formats import FORMATS
    from moec.ir.graph import Decode, Graph
    from moec.passes.graph.pack import expert_weights, packed

    if (form := _format("--weights", weights, FORMATS)) is None:
        return layer
    if not isinstance(layer, Graph):
        return layer.quantized(form)
    if form == "model" and not any(isinstance(op, Decode) for op in layer.ops):
        return layer
    return packed(layer, expert_weights(layer), form)


def _load_spec(source: str, layer: int | None, weights: str | None, activations: str | None) -> LayerSpec:
    from moec.ir.formats import FORMATS
    from moec.spec import LayerSpec
    from moec.spec.quantization import is_fp8

    weights, activations = _format("--weights", weights, FORMATS), _format("--activations", activations, ["fp8"])
    spec = LayerSpec.load(source, layer, weights)
    if activations == "fp8" and not (is_fp8(spec.weights) or is_fp8(spec.shared_weights)):
        raise InputError(f"{source}: --activations fp8 needs FP8 weights; add --weights fp8")
    if activations is None and weights and is_fp8(weights):
        activations = "fp8"
        with suppress(SpecError):  # its own format may be one that moec lacks
            own = LayerSpec.load(source, layer)
            activations = own.activations if is_fp8(own.weights) else activations
    return spec.replace(activations=activations or spec.activations)


def _format(option: str, name: str | None, packed: Collection[str]) -> str | None:
    """As a spec spells it."""
    if name is None:
        return None
    if name.lower() in ("bf16", "bfloat16", "model"):
        return "model"
    if name.lower() not in packed:
        raise InputError(f"{option} {name!r} is unknown; the choices are bf16, {', '.join(packed)}")
    return name.lower()


def precision(dtype: DType, formats: str) -> str:
    return f"{dtype.name} with {formats}" if formats else dtype.name


def load_dtype(name: str) -> DType:
    """By its short name, or by torch's."""
    from moec.ir.dtype import DType

    full = _DTYPES.get(name.lower(), name.lower())
    if full not in _DTYPES.values():
        raise InputError(f"unknown dtype {name!r}; the dtypes are {', '.join(_DTYPES)}")
    return DType[full]


def local_gpu(name: str = "auto") -> Target | None:
    """The target of this machine's current GPU, if it has one that the named target serves."""
    from moec.backends.cuda.libcuda import driver_release

    if "torch" not in sys.modules and driver_release() is None:
        return None  # which spares importing torch, the slowest part of `moec compile`

    import torch

    from moec.runtime.devices import resolve_target

    try:
        return resolve_target(name, torch.device("cuda"), False) if torch.cuda.is_available() else None
    except TargetError:
        return None


def where(name: str, backend: str) -> tuple[Target, bool]:
    """The target, and whether it has to be simulated."""
    import torch

    from moec.ir.target import load_target, targets
    from moec.runtime.devices import resolve_target

    if name != "auto":
        target = load_target(name)
        if target.device != "cpu" and local_gpu(name) is None:
            return target, True
        return resolve_target(name, torch.device(target.device), False), False
    if gpu := local_gpu():
        return gpu, False
    native = [target for target in targets().values() if target.device == "cpu" and backend in ("auto", target.backend)]
    return (native[0], False) if native and find_spec(native[0].backend) else (load_target(DEFAULT_GPU), True)


def obstacle(
    definition: Definition, dtype: DType, tokens: int, device: str, simulate: bool, backward: bool = False
) -> str | None:
    """Why the layer cannot be checked here as it is."""
    from moec.benchmark.probes import free_bytes
    from moec.ir.graph import ROW, TOKEN, Decode

    graph, slots = definition.graph(), tokens * definition.routing.top_k
    rows = {TOKEN: tokens, ROW: slots}
    sizes = {op: math.prod(dim.size or rows.get(dim, 1) for dim in op.dims) for op in graph.ops}
    decoded = {op: size for op, size in sizes.items() if isinstance(op, Decode)}
    stored = {part for op in decoded for part in (op, *op.operands)}
    weights = sum(size for op, size in sizes.items() if not op.type.per_token and op not in stored)
    if simulate and weights + sum(decoded.values()) > _SIMULATED_WEIGHTS:
        return "is too large to simulate"
    # The reference holds a few of the largest values, and one matrix, in float64.
    value = max(size for op, size in sizes.items() if op.type.per_token)
    matrix = max(math.prod(dim.size or 1 for dim in op.dims[-2:]) for op in graph.ops)
    needed: float = weights * dtype.size + 8 * (6 * value + matrix)
    needed += sum(size * op.format.bytes for op, size in decoded.items())
    if backward:  # and autograd holds every value, and each weight and its gradient, in float64
        needed += 8 * (sum(size for op, size in sizes.items() if op.type.per_token) + 4 * weights)
        needed += 8 * sum(decoded.values())
    free = free_bytes(device)
    if needed > _MEMORY_SHARE * free:
        return f"needs {needed / 2**30:.1f} GiB, too much of the {free / 2**30:.1f} GiB that are free"
    return None


def shrink(layer: LayerSpec | Graph, reason: str) -> tuple[LayerSpec, str]:
    from moec.spec import LayerSpec

    if not isinstance(layer, LayerSpec):
        raise InputError(f"this graph {reason}, and only a spec can be shrunk; check it with smaller dimensions")
    small = layer.shrunk()
    before = layer.to_dict()
    changes = ", ".join(f"{key} {value}" for key, value in small.to_dict().items() if value != before[key])
    return small, f"The full layer {reason}, so this checks a shrunk one, not the full-size kernels: {changes}."


def print_json(result: Any) -> None:
    print(json.dumps(_finite(result), indent=2))


def _finite(value: Any) -> Any:
    """JSON has no infinity and no NaN, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(count: int) -> str:
    from rich.filesize import decimal

    return decimal(count)


def print_wrapped(text: str, label: str = "") -> None:
    indent = " " * (len(label) or 2)
    print(textwrap.fill(text, WIDTH, initial_indent=label, subsequent_indent=indent, break_on_hyphens=False))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], width: int = 1000) -> None:
    """Cells are plain text, never markup. They wrap to fit `width`, and a terminal. Numbers stand to the right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    cells = [list(map(_cell, row)) for row in rows]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for at, name in enumerate(headers):
        numeric = all(re.fullmatch(r"[-\d.,e×±% ]*", row[at]) for row in cells)
        table.add_column(name, overflow="fold", justify="right" if numeric else "left")
    for row in cells:
        table.add_row(*row)
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = min(console.width, width) if console.is_terminal else width
    console.print(table)


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, dict):
        return "\n".join(f"{key} {_cell(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return "\n".join(map(_cell, value)) or "-"
    return "-" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)
