"""The numerical contract: random inputs, the float64 reference, and the distance between it and the kernels."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moec.ir import graph as g
from moec.ir.dtype import DType
from moec.ir.interpret import interpret, top_k
from moec.runtime import layout
from moec.runtime.compiled import CompiledLayer
from moec.runtime.entry import derivative

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
_KEY_ROUNDING = 2e-5  # what an fp32 sum over the hidden size may lose, relative to a row's largest key
_TABLE_ROWS = 1000
_TOKENS_AT_ONCE = 8192  # bounds the reference's memory


@dataclass(frozen=True)
class Comparison:
    error: float  # over the whole output
    worst_token: float
    misrouted: int  # tokens whose ids are no top-k of the float64 keys
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance and self.worst_token <= self.tolerance and not self.misrouted


def random_inputs(
    graph: g.Graph,
    tokens: int,
    dtype: torch.dtype,
    device: torch.device | str = "cpu",
    seed: int = 0,
    keywords: list[str] | None = None,
) -> dict[str, Tensor]:
    """A call's tensors, or the named ones, scaled so that logits and pre-activations are about 1."""
    generator, model = torch.Generator(device).manual_seed(seed), DType.from_torch(dtype)
    assert model is not None
    experts = next((op.experts for op in graph.ops if isinstance(op, g.Sort)), 1)
    tensors = {}
    for keyword in layout.keywords(graph) if keywords is None else keywords:
        per_token = layout.has_tokens(graph, keyword)
        shape = [size or (tokens if per_token else _TABLE_ROWS) for size in layout.expected_shape(graph, keyword)]
        kind = layout.usual_dtype(graph, keyword, model).to_torch()
        if kind.is_floating_point:
            spread = 1.0 if per_token else 0.05 if keyword.endswith("bias") else shape[-1] ** -0.5
            tensors[keyword] = torch.empty(shape, dtype=kind, device=device).normal_(0, spread, generator=generator)
        elif keyword == "counts":
            tensors[keyword] = torch.randint(experts, (tokens,), generator=generator, device=device).bincount(
                minlength=experts
            )
        elif len(shape) == 1:
            tensors[keyword] = torch.randint(_TABLE_ROWS, shape, generator=generator, device=device)
        else:
            merit = torch.rand(shape[0], max(experts, shape[1]), generator=generator, device=device)
            tensors[keyword] = merit.topk(shape[1]).indices
    return tensors


def graph_inputs(graph: g.Graph, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A call's keywords as the graph's inputs."""
    inputs: dict[str, Tensor] = {}
    for keyword, tensor in tensors.items():
        ops = layout.supplied(graph, keyword)
        tensor = tensor.reshape([size or -1 for size in layout.expected_shape(graph, keyword)])
        parts = tensor.chunk(2, layout.STACKED[keyword][2]) if len(ops) == 2 else (tensor,)
        inputs |= {op.name: part for op, part in zip(ops, parts, strict=True)}
    return inputs


def distance(out: Tensor, reference: Tensor) -> tuple[float, float]:
    """‖out − ref‖ / ‖ref‖ overall, and for the worst token. A NaN that the reference lacks counts as infinite."""
    tiny = torch.finfo(out.dtype).smallest_normal
    reference = reference.reshape(len(reference), -1)
    gaps = (out.detach().reshape(reference.shape).to(reference) - reference).norm(dim=1).nan_to_num(math.inf, math.inf)
    sizes = reference.norm(dim=1)
    overall = gaps.norm() / sizes.norm().clamp(min=tiny * math.sqrt(reference.numel()))
    return overall.item(), (gaps / sizes.clamp(min=tiny * math.sqrt(reference.shape[1]))).max().item()


def misrouted(op: g.TopK, keys: Tensor, ids: Tensor) -> int:
    """How many tokens' ids are no top-k of `keys`, even with each chosen key raised by fp32's rounding."""
    slack = _KEY_ROUNDING * keys.abs().amax(-1, keepdim=True)
    favoured = keys.scatter_add(1, ids.clamp(0, keys.shape[1] - 1), slack.expand(ids.shape))
    agrees = (top_k(favoured, op.k, op.groups).sort().values == ids.sort().values).all(-1)
    if op.groups:
        # A kept group may hold none of the chosen ids, and still have won its place by rounding alone.
        count, kept, best = op.groups
        merit = keys.unflatten(-1, (count, -1)).topk(best).values.sum(-1).sort(descending=True).values
        agrees |= kept < count and merit[:, kept - 1] - merit[:, min(kept, count - 1)] <= best * slack[:, 0]
    return int((~agrees).sum())


def compare(
    op: CompiledLayer, tensors: Mapping[str, Tensor], out: Tensor | None = None, entry: str = "forward"
) -> Comparison:
    """Hold an entry point's first result, computed here unless given, against the reference on the op's own ids."""
    if out is None:
        out = op._run(entry, {"x": tensors["x"], **tensors})[0]
    expected, wrong = reference(op, tensors, entry)
    return Comparison(*distance(out, expected), wrong, TOLERANCE[tensors["x"].dtype])


@torch.no_grad()
def reference(op: CompiledLayer, tensors: Mapping[str, Tensor], entry: str = "forward") -> tuple[Tensor, int]:
    """The first result in float64, on the op's own ids, and how many tokens those ids misroute."""
    graph = op.definition.graph(entry, tensors)
    inputs, result = graph_inputs(graph, tensors), next(iter(graph.results.values()))
    choice = next((step for step in graph.ops if isinstance(step, g.TopK)), None)
    wanted = g.Graph({"result": result} | ({"keys": choice.operands[0]} if choice else {}))
    ids = _own_ids(op, graph, choice, tensors).reshape(-1, choice.k) if choice else None
    parts, wrong = [], 0
    for start in range(0, len(inputs["x"]), _TOKENS_AT_ONCE):
        piece = slice(start, start + _TOKENS_AT_ONCE)
        some = {name: value[piece] if layout.has_tokens(graph, name) else value for name, value in inputs.items()}
        values = interpret(wanted, some, ids=None if ids is None else ids[piece])
        parts.append(values["result"])
        wrong += misrouted(choice, values["keys"], ids[piece]) if choice and ids is not None else 0
    return torch.cat(parts), wrong


@torch.no_grad()
def _own_ids(op: CompiledLayer, graph: g.Graph, choice: g.TopK, tensors: Mapping[str, Tensor]) -> Tensor:
    if isinstance(op.definition.layer, g.Graph):
        results = graph.results if choice in graph.results.values() else {**graph.results, "own_ids": choice}
        outputs = CompiledLayer(replace(op.definition, layer=g.Graph(results)))._run(
            "forward", {"x": tensors["x"], **tensors}
        )
        return outputs[list(results.values()).index(choice)]
    needed = op.definition.graph("route").inputs
    return op._run("route", {name: tensors[name] for name in needed})[0]


def compare_gradients(op: CompiledLayer, tensors: Mapping[str, Tensor], entry: str = "forward") -> dict[str, float]:
    """Each gradient's distance from float64 autograd's, for random gradients of the results.

    Those of `x` are judged for each token too. The contract allows twice `TOLERANCE`.
    """
    graph = op.definition.graph(entry, tensors)
    assert graph.lead is not None
    dtype = tensors[graph.lead.name].dtype
    leaves = {name: tensor.detach().requires_grad_(tensor.is_floating_point()) for name, tensor in tensors.items()}
    outputs = op._run(entry, {graph.lead.name: leaves[graph.lead.name], **leaves})
    generator = torch.Generator(outputs[0].device).manual_seed(0)
    seeds = {
        name: torch.empty_like(out).normal_(generator=generator)
        for name, out in zip(graph.results, outputs, strict=True)
        if out.is_floating_point()
    }
    floats = [name for name, tensor in leaves.items() if tensor.requires_grad]
    results = [out for out in outputs if out.is_floating_point()]
    found = torch.autograd.grad(results, [leaves[name] for name in floats], list(seeds.values()), allow_unused=True)

    wide = {
        name: tensor.detach().double().requires_grad_() if name in floats else tensor
        for name, tensor in tensors.items()
    }
    choice = next((step for step in graph.ops if isinstance(step, g.TopK)), None)
    ids = _own_ids(op, graph, choice, tensors).reshape(-1, choice.k) if choice else None
    # At a kink such as a clamp's edge, the derivative is taken at the pre-activation as it was stored.
    stored = {saved.operands[0]: dtype for saved in derivative(graph).saved.values() if saved.type.element == "model"}
    values = interpret(graph, graph_inputs(graph, wide), ids=ids, rounded=stored)
    loss = sum(
        ((values[name] * seed.reshape(values[name].shape)).sum() for name, seed in seeds.items()), torch.zeros(())
    )
    expected = torch.autograd.grad(loss, [wide[name] for name in floats], allow_unused=True)
    errors = {}
    for name, got, wanted in zip(floats, found, expected, strict=True):
        if got is None or wanted is None:
            errors[name] = 0.0 if all(one is None or not one.any() for one in (got, wanted)) else math.inf
        else:
            overall, worst = distance(got, wanted.reshape(-1, wanted.shape[-1]))
            errors[name] = max(overall, worst) if name == graph.lead.name else overall
    return errors
