"""The options that every command takes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moec.cli import common

if TYPE_CHECKING:
    from moec.ir.dtype import DType
    from moec.ir.graph import Graph
    from moec.spec import LayerSpec

MAX_TOKENS = 2**31 - 1

Spec = Annotated[
    str,
    typer.Argument(
        metavar="SPEC", help="A preset, config.json, model folder, hub id, .toml spec, .mlir graph or file.py:name."
    ),
]
Layer = Annotated[
    int | None, typer.Option("--layer", metavar="N", help="Which of a model's layers; by default, its ordinary kind.")
]
TargetName = Annotated[
    str, typer.Option("--target", metavar="NAME", help="cpu, or a GPU such as h100 or a100; auto suits this machine.")
]
Backend = Annotated[str, typer.Option("--backend", metavar="NAME", help="triton or tvm; auto is the target's own.")]
TokenCounts = Annotated[
    list[int] | None,
    typer.Option("--tokens", metavar="N", min=1, max=MAX_TOKENS, help="Tokens in a call; may be repeated."),
]
DTypeName = Annotated[str, typer.Option("--dtype", metavar="NAME", help="bf16, fp16 or fp32.")]
Weights = Annotated[
    str | None,
    typer.Option(
        "--weights",
        metavar="FORMAT",
        help="In place of the config's: bf16 (unpacked, in --dtype), fp8, mxfp4, nvfp4, int4, or a variant such "
        "as fp8_channel or int4_128_zp.",
    ),
]
Activations = Annotated[
    str | None,
    typer.Option(
        "--activations",
        metavar="NAME",
        help="For FP8 weights on a GPU: fp8 for FP8 products, or bf16 for weight-only. By default, what an FP8 config "
        "asks for, and otherwise fp8.",
    ),
]
Backward = Annotated[bool, typer.Option("--backward", help="The backward kernels, for every gradient.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead.")]


@dataclass(frozen=True)
class Options:
    spec: Spec
    layer: Layer = None
    target: TargetName = "auto"
    backend: Backend = "auto"
    dtype: DTypeName = "bf16"
    weights: Weights = None
    activations: Activations = None
    backward: Backward = False
    as_json: Json = False

    def load(self) -> tuple[LayerSpec | Graph, DType]:
        """The layer that they name, and its dtype."""
        layer = common.load_layer(self.spec, self.layer, self.weights, self.activations, self.dtype)
        return layer, common.load_dtype(self.dtype)


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """A command whose first parameter is `Options`, as typer needs it: with a parameter for each of those."""
    shared = inspect.signature(Options, eval_str=True).parameters
    _, *own = inspect.signature(command, eval_str=True).parameters.values()

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(Options(**{name: given.pop(name) for name in shared}), **given)

    parameters = [*shared.values(), *own]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
