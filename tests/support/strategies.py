"""Hypothesis strategies for whole calls: a spec, a schedule, a dtype, a token count and where the tensors lie."""

from dataclasses import dataclass, replace

import torch
from hypothesis import strategies as st

from moec import LayerSpec
from moec.ir.conventions import STACKED
from moec.ir.formats import FORMATS
from moec.ir.schedule import Schedule, TritonTiling
from tests.support.machines import offset

# Scores stay positive: a normalised sum that nearly cancels is ill-conditioned in any precision.
SCORES = ("softmax", "sigmoid", "sqrtsoftplus", "exp(logit / 2)", "1.5 + tanh(logit)")
# Activations are continuous, for the same reason.
ACTIVATIONS = (
    "silu(g) * u",
    "gelu(g) * u",
    "gelu_tanh(u)",
    "square(relu(u)) + u / 8",
    "(clamp(u, -1, 1) + 1) * clamp(g, max=1) * sigmoid(1.702 * clamp(g, max=1))",
    "where(g > u, softplus(g) + abs(u), softplus(u) + log1p(g ** 2) - log1p(u ** 2) + abs(g)) * max(u, -0.5)",
)
LAYOUTS = ("plain", "transposed", "interleaved", "separate", "halves", "offset", "padded")

one_of = st.sampled_from


@st.composite
def specs(draw):
    # Some widths suit TMA and some do not.
    width = one_of((32, 64, 72, 96, 128)) | st.integers(17, 100)
    count, size = draw(one_of((1, 2, 3, 4))), draw(st.integers(1, 5))
    choices = count * size
    select = draw(one_of(("scores", "logits", "scores", "hash")))
    groups, reach = None, choices
    if select != "hash" and draw(st.booleans()):
        kept = draw(st.integers(1, count))
        groups, reach = (count, kept, draw(st.integers(1, min(size, 3)))), kept * size
    identity = draw(st.just(0) | st.integers(0, choices - 1))
    shared = draw(st.just(0) | width)
    return LayerSpec(
        hidden=draw(width),
        intermediate=draw(width),
        experts=choices - identity,
        identity_experts=identity,
        top_k=draw(st.integers(1, min(reach, 5))),
        score=draw(one_of(SCORES)),
        select=select,
        router_bias=draw(st.booleans()),
        selection_bias=select != "hash" and draw(st.booleans()),
        groups=groups,
        normalize=draw(st.booleans()),
        epsilon=draw(one_of((1e-20, 0.0, 0.7))),
        epsilon_mode=draw(one_of(("add", "floor"))),
        scale=draw(one_of((1.0, 2.5))),
        expert_scale=draw(st.booleans()),
        weight_on=draw(one_of(("output", "input"))),
        activation=draw(one_of(ACTIVATIONS)),
        expert_bias=draw(st.booleans()),
        shared=shared,
        shared_gate=bool(shared) and draw(st.booleans()),
        shared_activation=draw(st.none() | one_of(ACTIVATIONS)) if shared else None,
        router_input=draw(st.booleans()),
    )


@st.composite
def packed_specs(draw):
    spec, formats = draw(specs()), one_of(("model", *FORMATS))
    weights, shared_weights = draw(one_of(tuple(FORMATS))), draw(formats) if spec.shared else "model"
    # Sizes that FP8 blocks divide or do not, and whole groups for the 4-bit formats.
    group = max(
        FORMATS[name].block[1] if "4" in name and "fp8" not in name else 1 for name in (weights, shared_weights)
    )
    usual = one_of(tuple(size for size in (32, 48, 64, 96, 128, 160, 192, 256, 288) if size % group == 0))
    width = usual | (st.nothing() if group > 1 else st.integers(17, 300))
    sizes = {name: draw(width) for name in ("hidden", "intermediate", "shared") if getattr(spec, name)}
    activations = draw(one_of(("fp8", "model"))) if "fp8" in weights + shared_weights else "model"
    return spec.replace(**sizes, weights=weights, shared_weights=shared_weights, activations=activations)


def tilings(rows, cols, depth, **more):
    common = {
        "warps": one_of((4, 2, 8)),
        "stages": one_of((1, 3)),
        "unroll": one_of((1, 2)),
        "group": one_of((1, 2, 3)),
    }
    return st.builds(TritonTiling, rows=one_of(rows), cols=one_of(cols), depth=one_of(depth), **common | more)


@st.composite
def schedules(draw, family):
    """Any tilings, well beyond those that a cost model would pick, though none so fine that simulating it is slow."""
    flag, resident = st.booleans(), one_of((0, 1, 2))
    if family == "decode":
        experts = tilings((1, 2, 4), (16, 8, 32), (32, 64, 128), resident=resident, swap=flag)
    else:
        rows = (16, 32) if family == "stream" else (64, 128)
        options = {"swap": flag, "resident": resident, "flatten": flag, "slices": one_of((1, 2, 4)), "box_store": flag}
        experts = tilings(rows, (64, 32, 128), (32, 16, 64), warps=one_of((4, 8)), **options)
    kinds = {
        "router": tilings((16, 4, 64), (16, 4, 32), (32, 64), swap=flag, split=one_of((1, 2, 4))),
        "select": tilings((16, 4, 8), (16, 32), (1,)),
        "count": tilings((1,), (8, 32), (16, 64)),
        "scan": tilings((2, 8), (8, 32), (4, 16)),
        "scatter": tilings((16, 64), (8, 32), (16, 64)),
        "gather_gemm": experts,
        "grouped_gemm": experts,
        "combine": tilings((4, 8, 16), (64, 128), (1,)),
    }
    chosen = draw(st.fixed_dictionaries(kinds))
    return Schedule(
        family,
        chosen,
        chosen["gather_gemm"].rows,
        draw(one_of((16, 8, 32, 64))),
        fuse_logits=draw(flag),
        dependent=draw(flag),
    )


@dataclass(frozen=True)
class Call:
    spec: LayerSpec
    schedule: Schedule
    dtype: torch.dtype
    tokens: int
    layout: str
    given: tuple[str, ...]  # optional inputs
    seed: int


def calls(family, packed=False):
    return st.builds(
        Call,
        tokens=st.integers(1, {"decode": 5, "stream": 40, "tile": 150}[family]),
        spec=specs() | packed_specs() if packed else specs(),
        schedule=schedules(family),
        dtype=one_of((torch.bfloat16, torch.float32, torch.float16)),
        layout=one_of(LAYOUTS),
        given=one_of(((), ("residual",), (), ("ids",))),
        seed=st.integers(0, 99),
    )


@st.composite
def training_calls(draw, family):
    """As `calls`, with tilings for the kinds that only a backward pass has."""
    call = draw(calls(family))
    outer = tilings((64, 32, 128), (64, 32, 128), (32, 16, 64), warps=one_of((4, 8)), box_store=st.booleans())
    kinds = {"outer": draw(outer), "sum": draw(tilings((16, 4, 64), (16, 32, 64), (16, 64)))}
    return replace(call, schedule=replace(call.schedule, tilings={**call.schedule.tilings, **kinds}))


def laid_out(tensors, layout):
    """The same values, stored another way."""
    if layout == "transposed":
        return {name: t.mT.contiguous().mT if t.dim() > 1 else t for name, t in tensors.items()}
    if layout == "offset":
        return {name: offset(t) for name, t in tensors.items()}
    if layout == "padded":
        return {name: torch.cat([t, t], -1)[..., : t.shape[-1]] for name, t in tensors.items()}
    result = dict(tensors)
    for name, (first, second, at) in STACKED.items():
        if name in tensors and layout != "plain":
            halves = result.pop(name).chunk(2, at)
            if layout == "interleaved":
                halves = torch.stack(halves, at + 1).unbind(at + 1)
            result[first], result[second] = (half.clone() if layout == "separate" else half for half in halves)
    return result
