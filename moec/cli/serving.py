"""The options with which `compile` and `tune` work on one rank's share of a layer, as a server calls it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from moec.errors import InputError

if TYPE_CHECKING:
    from moec.ir.dtype import DType
    from moec.ir.graph import Graph
    from moec.ir.layout import Layout
    from moec.ir.target import Target
    from moec.runtime.definition import Definition
    from moec.runtime.kinds import Example
    from moec.spec import LayerSpec

Shard = Annotated[
    int, typer.Option("--shard", metavar="N", min=1, help="One of N tensor-parallel ranks: the experts' width over N.")
]
Vllm = Annotated[
    bool, typer.Option("--vllm", help="The layer as the vLLM plugin calls it: the routed experts, from the logits on.")
]
ExpertParallel = Annotated[
    bool, typer.Option("--expert-parallel", help="With --vllm: --shard divides the experts, and not their width.")
]


def rank_layer(
    layer: LayerSpec | Graph, shard: int, vllm: bool, expert_parallel: bool = False
) -> tuple[LayerSpec | Graph, int | None]:
    """A rank's layer, and under expert parallelism how many of its experts the rank holds."""
    if expert_parallel and not (vllm and shard > 1):
        raise InputError("--expert-parallel needs --vllm and --shard N")
    if shard == 1 and not vllm:
        return layer, None

    from moec.integrations.vllm import calls
    from moec.spec import LayerSpec

    if not isinstance(layer, LayerSpec):
        raise InputError("--shard and --vllm take a spec, and this is a graph")
    spec = calls.served(layer) if vllm else layer
    if not expert_parallel:
        return calls.sharded(spec, shard), None
    if spec.experts % shard:
        raise InputError(f"{shard} ranks do not divide the {spec.experts} experts")
    return spec, spec.experts // shard


def plugin_calls(
    definition: Definition, dtype: DType, target: Target, held: int | None
) -> tuple[list[Example], str, dict[str, Layout]]:
    """The plugin's calls, and the entry point and layouts of the first."""
    from moec.integrations.vllm import calls
    from moec.runtime import kinds
    from moec.runtime.compiled import CompiledLayer

    examples = calls.examples(CompiledLayer(definition), dtype.to_torch(), held)
    (first,) = kinds.of(examples[0], target)
    return examples, first.entry, dict(first.layouts)
