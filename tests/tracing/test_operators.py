"""Each operator that the tracer knows means what torch's does, with the same gradient; any other is refused by line."""

import inspect
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import moec
from moec import ops
from moec.ir.interpret import interpret
from moec.runtime import layout
from moec.runtime.check import graph_inputs
from moec.tracing.elementwise import ELEMENTWISE
from moec.tracing.layer import Argument, trace
from moec.tracing.rules import RULES
from moec.tracing.tracer import Tracer
from tests.support.machines import SMALL

SHAPES = {"x": (2, 3, 12), "v": (12,), "w": (5, 12), "q": (12, 12), "s": (), "e": (5, 4, 12)}
UNARY = "exp log1p tanh erf sigmoid neg abs reciprocal exp2 expm1 sign square relu"
ACTIVATIONS = (
    "silu gelu mish elu selu celu softplus leaky_relu hardtanh hardswish hardsigmoid relu6 logsigmoid softsign"
)


def routed(x, w, k=2):
    gates, ids = (x @ w.T).softmax(-1).topk(k)
    return gates, ops.sort(ids, 5)


def weighted_rows(x, w, e, k):
    gates, order = routed(x, w, k)
    rows = ops.permute(x, order) * ops.permute(gates, order, slots=True) * ops.permute(x.sum(-1), order)[:, None]
    return ops.combine(ops.grouped_gemm(rows + ops.spread(w, order), e, order), order, torch.full_like(gates, 0.5))


def in_place(x, v):
    y = x * 2
    y += v
    return F.relu(y.unsqueeze_(0).mul_(3), inplace=True)[0]


def steered_without_gradient(x, w):
    with torch.no_grad():
        ids = (x @ w.T).topk(2).indices
    return (x @ w.T).gather(-1, ids), ids


def in_groups(keys, merit, count=3, kept=2, fill=-math.inf, ranked=None):
    leading, keys = keys.shape[:-1], keys.view(-1, 12)
    merit = merit((keys if ranked is None else ranked).view(-1, count, 12 // count))
    marks = torch.zeros_like(merit).scatter_(1, merit.topk(kept).indices, 1)
    marks = marks.unsqueeze(-1).expand(-1, count, 12 // count).reshape(-1, 12)
    return tuple(part.view(*leading, 3) for part in keys.masked_fill(~marks.bool(), fill).topk(3))


def two_best(groups):
    return groups.topk(2).values.sum(-1)


CASES = {
    **{name: lambda x, name=name: getattr(torch, name)(x * 0.2) for name in UNARY.split()},
    **{name: lambda x, name=name: getattr(F, name)(x * 4) for name in ACTIVATIONS.split()},
    "positive": lambda x: sum(f(x.abs()) for f in (torch.log, torch.log2, torch.log10, torch.sqrt, torch.rsqrt)),
    "options": lambda x: F.gelu(x, approximate="tanh") + F.softplus(x, 2, 1) + F.elu(x, 2) + F.threshold(x, 0.5, -1),
    "arithmetic": lambda x, v: torch.add(x, v, alpha=2) / (3 - v.abs()) - torch.sub(1 - x, v, alpha=0.5),
    "fused": lambda x, v: torch.addcmul(x, x, v, value=2) + torch.addcdiv(x, v, x) + torch.lerp(x, v, 0.25),
    "powers": lambda x: x**3 + x.abs() ** 1.7 + x.abs() ** -0.5 + 2**x + x**-2 + x**0,
    "extremes": lambda x, v: (
        torch.minimum(x, v) + torch.max(x, -v) + x.clamp(-v.abs(), v.abs()) + x.clamp(max=math.inf)
    ),
    "one-sided": lambda x: x.clamp_min(0.1) * x.clamp_max(0.3) + x.clamp(1, -1),
    "conditions": lambda x, v: torch.where((x > v) & ~(x >= 1) | (x <= -1) ^ (v < 0), x, 0.5) * (x != 0) + (x == v),
    "logical": lambda x, v: x * (torch.logical_and(x > 0, v).logical_or(x.isnan()).logical_xor(v > 0).logical_not()),
    "masked": lambda x: x.masked_fill(x < -1, -math.inf).exp(),
    "prelu": lambda x, v, s: F.prelu(x.view(-1, 12), v).view_as(x) + F.prelu(x, s.view(1)),
    "constants": lambda x: (x + torch.zeros_like(x) + x.new_ones(12)) * torch.tensor(2.0).sqrt() + (x * 1).zero_(),
    "conversions": lambda x: (x.float().clone().contiguous() + (x > 0).long()).to(x.dtype),
    "in place": in_place,
    "linear": lambda x, w, q: F.linear(x @ q, w, w.sum(1)) + torch.einsum("bsh,nh->bsn", x, w),
    "weight first": lambda x, w: (w @ x.view(-1, 12).T).T.reshape(*x.shape[:2], 5),
    "batch second": lambda x, w: (x.transpose(0, 1) @ w.T).permute(1, 0, 2),
    "vector": lambda x, v: x @ v + (x @ v[:, None]).squeeze(-1),
    "square": lambda x, q: x + x @ q @ q.T @ q,
    "rank one": lambda x, w: (x @ w[:1].T) @ w[1:2],
    "outer": lambda x, v: x.mean(-1, keepdim=True) * v,
    "sums": lambda x: x.sum(-1) + x.mean(2) + x.amax(-1) * x.amin(-1) + x.max(-1).values + x.min(-1)[0],
    "spread": lambda x: x.var(-1) + x.std(-1, correction=0) + x.logsumexp(-1) + x.norm(dim=-1) + x.norm(3, -1),
    "counts": lambda x: x.sum(-1) / (x > 0).sum(-1).clamp(min=1) + (x > 2).any(-1) + (x > -2).all(-1),
    "weights' own": lambda x, w: x * w.mean() + w.amax(0) * w.abs().max() + F.normalize(w, dim=0).sum(0),
    "softmax": lambda x: x.softmax(-1) + x.log_softmax(-1),
    "norms": lambda x, v: F.layer_norm(x, (12,), v, v) + F.rms_norm(x, (12,), v, 1e-6) + F.normalize(x, dim=-1),
    "top-k": lambda x: (*x.topk(3), *x.softmax(-1).topk(2, largest=False), x.argmin(-1), x.argmax(-1, keepdim=True)),
    "look-up": lambda x, v: (
        v[x.topk(3).indices] + v[x.topk(3).indices - 12] + F.embedding(x.argmax(-1), v[:, None]) * x[..., :3]
    ),
    "groups": lambda x, v: in_groups(x.sigmoid() + v, two_best),
    "groups of scores": lambda x: in_groups(x.softmax(-1), two_best, fill=0),
    "groups by their best": lambda x: in_groups(x.softmax(-1), lambda groups: groups.max(-1).values, 4, 1, 0),
    "groups by their sum": lambda x: in_groups(x, lambda groups: groups.sum(-1), 2, 1),
    "one group": lambda x: in_groups(x, two_best, 1, 1),
    "steered": steered_without_gradient,
    "chunks": lambda x, q: math.prod((x @ q).chunk(3, -1)) + F.glu(x[..., 1:9]) + x[..., 2::3] * x[..., -1:],
    "halves": lambda x, q, v: math.prod(F.linear(x, q, v).chunk(2, -1)),
    "halves and whole": lambda x, q: (x @ q).split([6, 6], -1)[1] * (x @ q.T).mean(-1, True),
    "select": lambda x: x[..., 3] * sum(x.topk(2).values.unbind(-1)),
    "rows": lambda x, w, e: weighted_rows(x, w, e, 2),
    "one slot": lambda x, w, e: weighted_rows(x, w, e, 1),
    "gates as rows": lambda x, w: (lambda gates, order: ops.combine(ops.permute(gates, order), order))(*routed(x, w)),
}


def tensors_for(function):
    generator = torch.Generator().manual_seed(0)
    names = [name for name in inspect.signature(function).parameters if name in SHAPES]
    return {name: torch.randn(SHAPES[name], generator=generator, dtype=torch.float64) for name in names}


def traced(function):
    arguments = [
        Argument(name, torch.float32, (12,) if name == "x" else SHAPES[name], name == "x")
        for name in tensors_for(function)
    ]
    return trace(lambda given: function(**given), arguments, 2, "here")


def as_tuple(returned):
    return returned if isinstance(returned, tuple) else (returned,)


@pytest.mark.parametrize("name", CASES)
def test_a_graph_means_what_its_code_does(name):
    found, tensors = traced(CASES[name]), {k: v.requires_grad_() for k, v in tensors_for(CASES[name]).items()}
    assert set(layout.keywords(found.graph)) == set(tensors)
    given = graph_inputs(found.graph, tensors)
    given = {key: value.reshape(()) if not found.graph.inputs[key].dims else value for key, value in given.items()}
    results = zip(interpret(found.graph, given).values(), as_tuple(CASES[name](**tensors)), strict=True)
    for got, expected in results:
        torch.testing.assert_close(got.view_as(expected), expected, rtol=1e-6, atol=1e-6)
        if expected.is_floating_point():
            seed, leaves = torch.randn_like(expected), list(tensors.values())
            both = [
                torch.autograd.grad(
                    (y.view_as(seed) * seed).sum() + 0 * tensors["x"].sum(),
                    leaves,
                    retain_graph=True,
                    materialize_grads=True,
                )
                for y in (got, expected)
            ]
            torch.testing.assert_close(*both, rtol=1e-6, atol=1e-6)


STRUCTURAL = list(CASES)[list(CASES).index("linear") :]


@pytest.mark.parametrize("name", STRUCTURAL)
def test_its_kernels_do_too(simulated, name):
    wide = {key: value.float().double().requires_grad_() for key, value in tensors_for(CASES[name]).items()}
    narrow = {key: value.detach().float().requires_grad_() for key, value in wide.items()}
    found, expected = as_tuple(simulated.compile(CASES[name])(**narrow)), as_tuple(CASES[name](**wide))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, check_dtype=False)
    gradients = [
        torch.autograd.grad(sum(y.sin().sum() for y in ys if y.is_floating_point()), list(leaves.values()))
        for ys, leaves in ((found, narrow), (expected, wide))
    ]
    for got, wanted in zip(*gradients, strict=True):
        assert (got - wanted).norm() <= 1e-4 * wanted.norm()


def test_every_operator_has_a_case(monkeypatch):
    seen, at = set(), Tracer.at
    monkeypatch.setattr(Tracer, "at", lambda self, name: seen.add(name) or at(self, name))
    for function in CASES.values():
        traced(function)
    assert {*ELEMENTWISE, *RULES} - seen <= {"_fused_rms_norm"}  # which only some releases of torch call


CAPTURED = torch.ones(12)


class Rounds(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sign()


def stale(x):
    y = x * 2
    view = y.view(y.shape)
    return y.add_(1) + view


REFUSED = [
    (lambda x: x.cumsum(-1), "`cumsum` is not an operator that the graph has"),
    (lambda x: x.sin(), "`sin` is not an operator"),
    (lambda x: x - x.mean(0), "runs across tokens"),
    (lambda x: x.softmax(1), "runs across tokens"),
    (lambda x: x[:, :2], "runs across tokens"),
    (lambda x: x * torch.tensor([1.0, 2] * 6), "from data"),
    (lambda x, s: x if s > 0 else -x, "reads a tensor's value into Python"),
    (lambda x: F.dropout(x, 0.5), "as dropout does in training mode"),
    (lambda x: x * CAPTURED, r"reads a \[12\] tensor that is no argument"),
    (lambda x: x.detach() * x, "a gradient would stop here"),
    (lambda x: Rounds.apply(x), "a gradient would stop here"),
    (lambda x: x.relu_(), "changes an argument"),
    (lambda x: x.half().float(), "rounds to torch.float16"),
    (lambda x: x.long() * x, "turns a float into an integer"),
    (lambda x: x.unflatten(-1, (3, 4)).sum(-1), "splits a dimension"),
    (lambda x, q: x @ (q @ q), "must multiply a value for each token by a weight"),
    (lambda x: x @ x.mT, "must multiply a value for each token by a weight"),
    (lambda x: x[..., None] * x[..., None, :], "one dimension twice"),
    (lambda x, w: ops.permute(x, routed(x, w)[1]) @ w.T, "multiplies sorted rows"),
    (lambda x, w: ops.permute(x, routed(x, w)[1]), "must have the leading dimensions"),
    (lambda x, w: [ops.sort(x.topk(k).indices, 12) for k in (1, 2)], "sorts once"),
    (lambda x: x / x.shape[0], "depends on the number of tokens"),
    (lambda x: {"y": x}, "returns a tensor or a tuple"),
]


@pytest.mark.parametrize(("function", "message"), REFUSED)
def test_a_refusal_names_the_users_line(function, message):
    with pytest.raises(moec.IRError, match=message) as error:
        moec.compile(function)(**{name: value.float() for name, value in tensors_for(function).items()})
    inside = "Rounds" in function.__code__.co_names
    line = Rounds.forward.__code__.co_firstlineno + 2 if inside else function.__code__.co_firstlineno
    assert str(error.value).startswith(f"{__file__}, line {line}: ")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: in_groups(x, two_best, fill=0), "a group that lost"),
        (lambda x: in_groups(x, two_best, ranked=x * 2), "the same keys"),
        (lambda x: in_groups(x, lambda groups: groups.amin(-1)), "can only mark"),
        (lambda x: in_groups(x, lambda groups: two_best(groups.abs())), "can only mark"),
        (lambda x: in_groups(x, lambda groups: groups.topk(2, largest=False).values.sum(-1)), "can only mark"),
        (lambda x: in_groups(x, lambda groups: groups.topk(2).values[..., 1]), "can only mark"),
    ],
)
def test_groups_that_are_not_the_graphs_are_refused(function, message):
    with pytest.raises(moec.IRError, match=message):
        traced(function)


def test_a_view_of_a_changed_tensor_is_refused():
    with pytest.raises(moec.IRError, match="since been changed in place"):
        traced(stale)


@pytest.mark.parametrize(
    ("field", "function", "text"),
    [
        ("activation", lambda g, u: F.silu(g) * u, "silu(g) * u"),
        ("activation", lambda g, u: F.gelu(g, approximate="tanh") * (u + 1), "gelu_tanh(g) * (u + 1.0)"),
        ("activation", lambda u: F.relu(u).square(), "relu(u) * relu(u)"),
        ("activation", nn.ReLU(inplace=True), "relu(u)"),
        ("activation", F.silu, "silu(u)"),
        ("activation", torch.tanh, "tanh(u)"),
        ("activation", lambda g, u: u * ((g > 0) & ~(u > 1)), "u * where(0.0 < g, where(1.0 < u, 0.0, 1.0), 0.0)"),
        ("score", torch.sigmoid, "sigmoid(logit)"),
        ("score", lambda logits: logits.float().softmax(-1), "softmax"),
        ("score", lambda logits: F.softplus(logits).sqrt(), "sqrt(softplus(logit))"),
    ],
)
def test_a_specs_function_becomes_its_text(field, function, text):
    assert SMALL.replace(**{field: function}) == SMALL.replace(**{field: text})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda g, u: u / g.sum(-1, keepdim=True), "test_operators.py, line .*each element alone"),
        (lambda g, u: g.cos() * u, "test_operators.py, line .*`cos`"),
        (nn.PReLU(), "no argument, parameter or buffer"),
        (lambda g, u: g, "must use `u`"),
    ],
)
def test_a_specs_function_may_be_refused(function, message):
    with pytest.raises(moec.SpecError, match=message):
        SMALL.replace(activation=function)
