"""Layers written in torch, with small sizes. Each is a function, beside the shapes of its weights."""

import torch
from torch import nn
from torch.nn import functional as F

from moec import ops

H, I, E, K, L = 64, 32, 6, 2, 48  # noqa: E741
PLAIN = {"router": (E, H), "gate_up": (E, 2 * I, H), "down": (E, H, I)}
LAYERS = {}


def layer(**shapes):
    def add(function):
        LAYERS[function.__name__] = function, PLAIN | shapes
        return function

    return add


def weights(shapes, dtype=torch.float32, seed=0):
    """Matrices that keep values near 1, and other weights that are near 1 themselves."""
    generator = torch.Generator().manual_seed(seed)
    drawn = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {k: (v * v.shape[-1] ** -0.5 if v.dim() > 1 else 1 + 0.1 * v).to(dtype) for k, v in drawn.items()}


def route(logits, k=K):
    gates, ids = logits.softmax(-1).topk(k)
    return gates / gates.sum(-1, keepdim=True), ops.sort(ids, logits.shape[-1])


def activations(x, gate_up, order):
    g, u = ops.grouped_gemm(ops.permute(x, order), gate_up, order).chunk(2, -1)
    return F.silu(g) * u


def experts(x, gate_up, down, order):
    return ops.grouped_gemm(activations(x, gate_up, order), down, order)


def qwen3(x, router, gate_up, down, k=K):
    gates, order = route(F.linear(x, router), k)
    return ops.combine(experts(x, gate_up, down, order), order, gates)


LAYERS["qwen3"] = qwen3, PLAIN


@layer(norm=(H,))
def norm_before(x, norm, router, gate_up, down):
    h = F.rms_norm(x, x.shape[-1:], norm, 1e-6)
    gates, ids = (h @ router.T).softmax(-1).topk(K)
    order = ops.sort(ids, E)
    return x + ops.combine(experts(h, gate_up, down, order), order, gates)


@layer(norm=(E, I))
def norm_inside(x, norm, router, gate_up, down):
    gates, order = route(x @ router.T)
    act = F.rms_norm(activations(x, gate_up, order), (I,), eps=1e-6) * (1 + ops.spread(norm, order))
    return ops.combine(ops.grouped_gemm(act, down, order), order, gates)


@layer(norm=(H,), shift=(H,))
def norm_after_each(x, norm, shift, router, gate_up, down):
    gates, order = route(x @ router.T)
    return ops.combine(F.layer_norm(experts(x, gate_up, down, order), (H,), norm, shift), order, gates)


@layer(norm=(H,))
def norm_after_all(x, norm, router, gate_up, down):
    return F.normalize(qwen3(x, router, gate_up, down), dim=-1) * norm


@layer(first=(L, H), bias=(L,), router=(E, L))
def two_layer_router(x, first, bias, router, gate_up, down):
    gates, order = route(F.gelu(F.linear(x, first, bias)) @ router.T)
    return ops.combine(experts(x, gate_up, down, order), order, gates)


@layer(a_up=(2 * L, H), a_down=(H, L), b_up=(H, I), b_down=(I, H), mix=(1, H))
def two_shared_experts(x, router, gate_up, down, a_up, a_down, b_up, b_down, mix):
    g, u = F.linear(x, a_up).chunk(2, -1)
    first, second = F.linear(F.silu(g) * u, a_down), F.gelu(x @ b_up, approximate="tanh") @ b_down
    return qwen3(x, router, gate_up, down) + first * F.linear(x, mix).sigmoid() + second


@layer(beta=(), slope=(E,))
def learned_activation(x, beta, slope, router, gate_up, down):
    gates, order = route(x @ router.T)
    g, u = ops.grouped_gemm(ops.permute(x, order), gate_up, order).split(I, -1)
    act = g * torch.sigmoid(beta * g) * torch.tanh(u * ops.spread(slope, order)[:, None])
    return ops.combine(ops.grouped_gemm(act, down, order), order, gates)


@layer()
def threshold_routing(x, router, gate_up, down):
    gates, ids = (x @ router.T).sigmoid().topk(4)
    order = ops.sort(ids.masked_fill((gates < 0.6) & (gates < gates.amax(-1, keepdim=True)), -1), E)
    return ops.combine(experts(x, gate_up, down, order), order, gates)


@layer(narrow=(L, H), widen=(H, L), gate_up=(E, 2 * I, L), down=(E, L, I))
def latent(x, narrow, widen, router, gate_up, down):
    gates, order = route(x @ router.T)
    return ops.combine(experts(x @ narrow.T, gate_up, down, order), order, gates) @ widen.T


@layer(square=(H, H), gate_up=(E, H, 2 * I), bias=(E, 2 * I), scale=(E,))
def square_and_interleaved(x, square, bias, scale, router, gate_up, down):
    logits = x @ router.T
    ids = (logits + scale.detach()).argmax(-1, keepdim=True)
    order = ops.sort(ids, E)
    rows = ops.permute(x + x @ square, order) * ops.permute(
        logits.gather(-1, ids).sigmoid() * scale[ids], order, slots=True
    )
    both = ops.grouped_gemm(rows, gate_up.mT, order) + ops.spread(bias, order)
    return ops.combine(ops.grouped_gemm(F.softplus(both[:, ::2]) * both[:, 1::2], down, order), order)


class Block(nn.Module):
    """As a model would hold it: with submodules, a buffer, a setting, and a batch that it flattens itself."""

    def __init__(self):
        super().__init__()
        self.k, self.norm, self.router = K, nn.RMSNorm(H, 1e-6), nn.Linear(H, E, bias=False)
        self.gate_up, self.down = map(nn.Parameter, list(weights(PLAIN).values())[1:])
        self.register_buffer("balance", torch.zeros(E))

    def forward(self, hidden_states):
        batch, length, width = hidden_states.shape
        h = self.norm(hidden_states).view(-1, width)
        scores = self.router(h).float().sigmoid()
        ids = (scores + self.balance).topk(self.k).indices
        order = ops.sort(ids, E)
        y = ops.combine(experts(h, self.gate_up, self.down, order), order, scores.gather(1, ids))
        y += hidden_states.reshape(y.shape)
        return y.view(batch, length, width)
