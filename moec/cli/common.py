"""Options and helpers that the commands share. Nothing slow is imported until a helper is called."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moec.errors import InputError, IRError, TargetError

if TYPE_CHECKING:
    from moec.ir.dtype import DType
    from moec.ir.graph import Graph
    from moec.ir.target import Target
    from moec.spec import LayerSpec

DEFAULT_GPU = "h100"
MAX_TOKENS = 2**31 - 1

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}

Spec = Annotated[
    str, typer.Argument(metavar="SPEC", help="A preset, config.json, model folder, hub id, .toml spec or .mlir graph.")
]
Layer = Annotated[
    int | None, typer.Option("--layer", metavar="N", help="Which of a model's layers; by default, its ordinary kind.")
]
TargetName = Annotated[
    str, typer.Option("--target", metavar="NAME", help="h100, h200 or cpu; auto suits this machine.")
]
Backend = Annotated[str, typer.Option("--backend", metavar="NAME", help="triton or tvm; auto is the target's own.")]
Tokens = Annotated[int, typer.Option("--tokens", metavar="N", min=1, max=MAX_TOKENS, help="Tokens in a call.")]
TokenCounts = Annotated[
    list[int] | None,
    typer.Option("--tokens", metavar="N", min=1, max=MAX_TOKENS, help="Tokens in a call; may be repeated."),
]
DTypeName = Annotated[str, typer.Option("--dtype", metavar="NAME", help="bf16, fp16 or fp32.")]
Backward = Annotated[bool, typer.Option("--backward", help="The backward kernels, for every gradient.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead.")]


def load_layer(source: str, layer: int | None = None) -> LayerSpec | Graph:
    """What a SPEC argument names."""
    from moec.spec import LayerSpec

    if not source.lower().endswith(".mlir"):
        return LayerSpec.load(source, layer)

    from moec.ir.parse import MAX_LENGTH, parse_graph
    from moec.spec.expression import FUNCTIONS

    if layer is not None:
        raise InputError(f"{source}: a graph is one layer, so it takes no --layer")
    try:
        with Path(source).expanduser().open(encoding="utf-8") as file:
            graph = parse_graph(file.read(MAX_LENGTH + 1), FUNCTIONS)
    except OSError as error:
        raise InputError(f"{source}: cannot read the file: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{source}: the file is not UTF-8 text") from None
    except IRError as error:
        raise IRError(f"{source}: {error}") from None
    if graph.lead is not graph.inputs.get("x"):
        raise IRError(f"{source}: a layer's input must be %x, of type tensor<token x ... x model>")
    return graph


def load_dtype(name: str) -> DType:
    """By its short name, or by torch's."""
    from moec.ir.dtype import DType

    full = _DTYPES.get(name.lower(), name.lower())
    if full not in _DTYPES.values():
        raise InputError(f"unknown dtype {name!r}; the dtypes are {', '.join(_DTYPES)}")
    return DType[full]


def local_gpu() -> Target | None:
    """The target of this machine's current GPU, if it has one that moec serves. This imports torch."""
    import torch

    from moec.runtime.devices import resolve_target

    try:
        return resolve_target("auto", torch.device("cuda"), False) if torch.cuda.is_available() else None
    except TargetError:
        return None


def print_json(result: Any) -> None:
    print(json.dumps(_finite(result), indent=2))


def _finite(value: Any) -> Any:
    """JSON has no infinity and no NaN, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Cells are plain text, never markup. Into a pipe, lines are as long as they need to be."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(name, overflow="fold") for name in headers), box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*map(_cell, row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000
    console.print(table)


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | tuple):
        return "\n".join(map(_cell, value)) or "-"
    return "-" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)
