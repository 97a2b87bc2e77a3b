"""The numerical contract: random inputs, the float64 reference, and the distance between it and the kernels."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moec.ir import graph as g
from moec.ir.dtype import F8, U8, DType
from moec.ir.formats import FORMATS, FP8_MAX, SECOND_SCALE, ZERO_POINT, Format, Part
from moec.ir.interpret import interpret, top_k
from moec.runtime import layout
from moec.runtime.compiled import CompiledLayer
from moec.runtime.devices import resolve_target
from moec.runtime.entry import derivative

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
_KEY_ROUNDING = 2e-5  # what an fp32 sum over the hidden size may lose, relative to a row's largest key
_FP8_STEP = 2**-4  # a sum that differs in its last bit may round one activation the other way, by this much
_CODE_SIZE = {"fp8": 100.0, "mxfp4": 3.4, "nvfp4": 3.4, "int4": 5.4}  # what a random code is worth, about
_TABLE_ROWS = 1000
_TOKENS_AT_ONCE = 8192  # bounds the reference's memory


@dataclass(frozen=True)
class Comparison:
    error: float  # over the whole output
    worst_token: float
    misrouted: int  # tokens whose ids are no top-k of the float64 keys
    tolerance: float
    token_tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance and self.worst_token <= self.token_tolerance and not self.misrouted


def tolerances(graph: g.Graph, dtype: torch.dtype) -> tuple[float, float]:
    """The error allowed over a whole output, and for one token."""
    if any(isinstance(op, g.Quantize) for op in graph.ops):
        return TOLERANCE[torch.bfloat16], _FP8_STEP
    return TOLERANCE[dtype], TOLERANCE[dtype]


def called_graph(op: CompiledLayer, entry: str, tensors: Mapping[str, Tensor]) -> g.Graph:
    """The graph that a call with these tensors runs."""
    asked, device = op.definition, next(iter(tensors.values())).device
    fp8 = (asked.simulate or device.type == "cuda") and resolve_target(asked.target, device, asked.simulate).fp8
    return asked.graph(op.entry(entry, tensors), tensors, fp8=fp8)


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
        if keyword in tensors:
            continue  # scales, made with their codes
        if (form := FORMATS.get(layout.supplied(graph, keyword)[0].type.element)) is not None:
            tensors[keyword] = _random_codes(form, shape, generator)
            for part in form.parts:
                sizes = [size or 0 for size in layout.expected_shape(graph, keyword + part.suffix)]
                tensors[keyword + part.suffix] = _random_part(form, part, sizes, shape[-1] * form.per_byte, generator)
        elif kind.is_floating_point:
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


def _random_codes(form: Format, shape: list[int], source: torch.Generator) -> Tensor:
    """With no unpacked copy."""
    codes = torch.empty(shape, dtype=torch.uint8, device=source.device)
    for part in codes.view(-1).split(2**26):
        if form.dtype == F8:
            normal = torch.empty(len(part), device=source.device).normal_(0, _CODE_SIZE["fp8"], generator=source)
            part.copy_(normal.clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8))
        else:
            part.random_(0, 256, generator=source)
    return codes.view(form.dtype.to_torch())


def _random_part(form: Format, part: Part, shape: list[int], columns: int, source: torch.Generator) -> Tensor:
    """Zero points or scales that differ from block to block. The last scale brings a row's sum to about 1."""
    if part.suffix == ZERO_POINT:
        return torch.randint(5, 11, shape, generator=source, device=source.device, dtype=torch.uint8)
    powers = torch.empty(shape, device=source.device).uniform_(-1, 1, generator=source)
    if part.suffix == SECOND_SCALE or not form.second_scale:
        powers -= math.log2(_CODE_SIZE[form.name.partition("_")[0]] * math.sqrt(columns))
    return (powers.round() + 127 if part.dtype == U8 else powers.exp2()).to(part.usual_dtype.to_torch())


def graph_inputs(graph: g.Graph, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A call's keywords as the graph's inputs."""
    inputs: dict[str, Tensor] = {}
    for keyword, tensor in tensors.items():
        ops = layout.supplied(graph, keyword)
        tensor = tensor.reshape([size or -1 for size in layout.expected_shape(graph, keyword)])
        parts = tensor.chunk(2, ops[0].axis or 0) if len(ops) == 2 else (tensor,)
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


def misrouted(op: g.TopK, keys: Tensor, ids: Tensor, dtype: torch.dtype = torch.float32) -> int:
    """How many tokens' ids are no top-k of `keys`, even with each chosen key raised by its rounding.

    That is fp32's, or the model's `dtype`'s where the graph rounds a value on the way to the keys, such as a norm's.
    """
    rounds = any(isinstance(step, g.Map) and step.element == "model" for step in g.Graph({"ids": op}).ops)
    slack = max(_KEY_ROUNDING, TOLERANCE[dtype] * rounds) * keys.abs().amax(-1, keepdim=True)
    favoured = keys.scatter_add(1, ids.clamp(0, keys.shape[1] - 1), slack.expand(ids.shape))
    agrees = (top_k(favoured, op.k, op.groups).sort().values == ids.sort().values).all(-1)
    if op.groups:
        agrees |= _best_in_close_groups(op.k, op.groups, keys, favoured, ids, slack)
    return int((~agrees).sum())


def _best_in_close_groups(
    k: int, rule: tuple[int, int, int], keys: Tensor, favoured: Tensor, ids: Tensor, slack: Tensor
) -> Tensor:
    """Whether the ids are the top-k in some groups that rounding could have kept. One may hold none of the ids."""
    count, kept, best = rule
    grouped = keys.unflatten(-1, (count, -1))
    merit, size = grouped.topk(best).values.sum(-1), grouped.shape[-1]
    last = merit.topk(kept).values[:, -1:]
    certain, possible = merit > last + best * slack, merit >= last - best * slack
    used = torch.zeros_like(certain).scatter(1, (ids // size).clamp(0, count - 1), True)
    needed = certain | (used & possible)
    # Of the other close groups, those with the lowest keys stand least in the way of the ids.
    preference = (-grouped.amax(-1)).where(possible, -math.inf).where(~needed, math.inf)
    inside = torch.zeros_like(certain).scatter(1, preference.topk(kept).indices, True)
    chosen = top_k(favoured.where(inside.repeat_interleave(size, 1), -math.inf), k, None)
    return (needed.sum(-1) <= kept) & (chosen.sort().values == ids.sort().values).all(-1)


def compare(
    op: CompiledLayer, tensors: Mapping[str, Tensor], out: Tensor | None = None, entry: str = "forward"
) -> Comparison:
    """Hold an entry point's first result, computed here unless given, against the reference on the op's own ids."""
    if out is None:
        out = op._run(entry, {"x": tensors["x"], **tensors})[0]
    expected, wrong = reference(op, tensors, entry)
    allowed = tolerances(called_graph(op, entry, tensors), tensors["x"].dtype)
    return Comparison(*distance(out, expected), wrong, *allowed)


@torch.no_grad()
def reference(op: CompiledLayer, tensors: Mapping[str, Tensor], entry: str = "forward") -> tuple[Tensor, int]:
    """The first result in float64, on the op's own ids, and how many tokens those ids misroute."""
    graph = called_graph(op, entry, tensors)
    inputs, result = graph_inputs(graph, tensors), next(iter(graph.results.values()))
    choice = graph.choice
    wanted = g.Graph({"result": result} | ({"keys": choice.operands[0]} if choice else {}))
    ids = own_ids(op, tensors).reshape(-1, choice.k) if choice else None
    parts, wrong = [], 0
    for start in range(0, len(inputs["x"]), _TOKENS_AT_ONCE):
        piece = slice(start, start + _TOKENS_AT_ONCE)
        some = {name: value[piece] if layout.has_tokens(graph, name) else value for name, value in inputs.items()}
        values = interpret(wanted, some, ids=None if ids is None else ids[piece])
        parts.append(values["result"])
        wrong += misrouted(choice, values["keys"], ids[piece], tensors["x"].dtype) if choice and ids is not None else 0
    return torch.cat(parts), wrong


@torch.no_grad()
def own_ids(op: CompiledLayer, tensors: Mapping[str, Tensor]) -> Tensor:
    """What the kernels give for the graph's `choice`."""
    if isinstance(graph := op.definition.layer, g.Graph):
        choice = graph.choice
        assert choice is not None
        results = graph.results if choice in graph.results.values() else {**graph.results, "own_ids": choice}
        outputs = CompiledLayer(replace(op.definition, layer=g.Graph(results)))._run(
            "forward", {"x": tensors["x"], **tensors}
        )
        return outputs[list(results.values()).index(choice)]
    needed = op.definition.graph("route").inputs
    return op._run("route", {name: tensors[name] for name in needed})[0]


def learns(graph: g.Graph, keyword: str, tensor: Tensor) -> bool:
    """Whether an input may have a gradient: packed weights and their scales are frozen."""
    users = [user for op in layout.supplied(graph, keyword) for user in graph.users[op]]
    return tensor.is_floating_point() and not any(isinstance(user, g.Decode) for user in users)


def compare_gradients(op: CompiledLayer, tensors: Mapping[str, Tensor], entry: str = "forward") -> dict[str, float]:
    """Each gradient's distance from float64 autograd's, for random gradients of the results.

    Those of `x` are judged for each token too. The contract allows twice `TOLERANCE`.
    """
    graph = called_graph(op, entry, tensors)
    assert graph.lead is not None
    dtype = tensors[graph.lead.name].dtype
    leaves = {name: tensor.detach().requires_grad_(learns(graph, name, tensor)) for name, tensor in tensors.items()}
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
    choice = graph.choice
    ids = own_ids(op, tensors).reshape(-1, choice.k) if choice else None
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
