"""Layers that no spec expresses, as graphs of any size. Each is the plain layer with one thing added."""

import operator
from dataclasses import dataclass

from moec.ir import graph as g
from moec.ir.expr import call, maximum
from moec.ir.graph import TOKEN, Dim, Element, elementwise, tensor

MODEL, F32 = Element.model, Element.f32
VARIANTS = (
    *("lora", "two-layer router", "latent", "norm before", "norm inside", "norm after"),
    *("bare norm before", "layer norm inside", "norm of the sum", "scalars"),
)


@dataclass(frozen=True)
class Sizes:
    hidden: int = 96
    inner: int = 64
    experts: int = 6
    top_k: int = 2
    rank: int = 8
    latent: int = 48


QWEN3 = Sizes(2048, 768, 128, 8, 16, 1024)


def rounded(value, name=""):
    return elementwise(lambda z: z, value, element=MODEL, name=name)


def rms_norm(value, weight=None):
    squares = g.Reduce((elementwise(lambda z: z * z, value),), "sum", name="squares")
    inverse = elementwise(lambda total: 1 / call("sqrt", total / value.dims[1].size + 1e-6), squares, name="inverse")
    normed = elementwise(operator.mul, value, inverse, element=F32 if weight else MODEL, name="normed")
    return elementwise(operator.mul, normed, weight, element=MODEL, name="weighted") if weight else normed


def layer_norm(value, weight, bias):
    total = g.Reduce((value,), "sum", name="total")
    centred = elementwise(lambda z, total: z - total / value.dims[1].size, value, total, name="centred")
    return elementwise(lambda z, w, b: z * (1 + w) + b, rms_norm(centred), weight, bias, element=MODEL)


def layer(variant="plain", sizes=Sizes(), name=lambda word: word):
    """`name` spells every input and dimension."""
    hidden, inner, rank = (Dim(name(word), getattr(sizes, word)) for word in ("hidden", "inner", "rank"))
    expert, choice = Dim(name("expert"), sizes.experts), Dim(name("choice"), sizes.experts)

    def given(word, *dims, **options):
        return tensor(name(word), *dims, **options)

    x = h = tensor("x", TOKEN, hidden)
    if variant.endswith("norm before"):
        h = rms_norm(x, given("norm", hidden) if variant == "norm before" else None)
    steering = h
    if variant == "two-layer router":
        first = g.Linear((h, given("first", Dim(name("width"), sizes.latent // 2), hidden)))
        steering = elementwise(lambda z: maximum(z, 0.0) + z / 4, first, element=MODEL)
    logits = g.Router((steering, given("router", choice, steering.dims[1], element=F32)))
    ids = g.TopK((logits,), sizes.top_k, dim=name("slot"))
    gates = elementwise(lambda z: call("sigmoid", z), g.Take((logits, ids), choice.name), name=name("shares"))
    order = g.Sort((ids,), sizes.experts)
    if variant == "latent":
        h = rounded(g.Linear((h, given("narrow", Dim(name("latent"), sizes.latent), hidden))))

    def project(rows, word, out, **options):
        value = g.GroupedGemm((rows, given(word, expert, out, rows.dims[1], **options), order))
        if variant != "lora":
            return value
        low = rounded(g.GroupedGemm((rows, given(f"{word}_a", expert, rank, rows.dims[1]), order)))
        return elementwise(operator.add, value, g.GroupedGemm((low, given(f"{word}_b", expert, out, rank), order)))

    rows = g.Permute((h, order))
    halves = [
        project(rows, word, inner, stack=name("gate_up"), axis=1, half=n) for n, word in enumerate(("gate", "up"))
    ]
    if variant == "scalars":
        slope, tilt = given("slope", element=F32), g.Spread((given("tilt", expert, element=F32), order))
        act = elementwise(lambda g, u, a, b: g * call("sigmoid", a * g) * (u + b), *halves, slope, tilt, element=MODEL)
    else:
        act = elementwise(lambda g, u: g * call("sigmoid", g) * u, *halves, element=MODEL, name=name("act"))
    if variant == "norm inside":
        act = rms_norm(act, given("norm", inner))
    if variant == "layer norm inside":
        act = layer_norm(act, given("norm", inner), given("shift", inner))
    out = rounded(project(act, "down", h.dims[1]), name("out"))
    if variant == "norm after":
        out = rms_norm(out, given("norm", hidden))
    y = g.Combine((out, order, gates))
    if variant == "norm of the sum":
        y = rms_norm(rounded(y), given("norm", hidden))
    if variant == "latent":
        y = g.Linear((rounded(y), given("widen", hidden, h.dims[1])))
    return g.Graph({"y": rounded(y)})
