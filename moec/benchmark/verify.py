"""Checking a side before it is timed, against float64 on the side's own routing."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from moec.ir import graph as g
from moec.ir.interpret import interpret
from moec.runtime import layout
from moec.runtime.check import Comparison, distance, graph_inputs, misrouted, tolerances

_MOST_TOKENS = 256
# Peers round logits, gates and pre-activations to the model's dtype, which moec's contract does not allow.
_PEER_LEEWAY = 3
# Rounding can also swap two groups of experts, which no slack on the chosen keys undoes.
_PEER_MISROUTED_SHARE = 1 / 16


class Verifier:
    """Holds outputs for one call's tensors against the reference, on tokens spread evenly through the call."""

    def __init__(self, graph: g.Graph, call: Mapping[str, Tensor]) -> None:
        x = call["x"]
        self._dtype = x.dtype
        self._tokens = torch.linspace(0, len(x) - 1, min(len(x), _MOST_TOKENS), device=x.device).round().long()
        sampled = {key: value[self._tokens] if layout.has_tokens(graph, key) else value for key, value in call.items()}
        self._whole, self._sampled, self._result = graph, sampled, next(iter(graph.results))
        self._inputs = graph_inputs(graph, sampled)
        self._choice = graph.choice
        self._graph = g.Graph({**graph.results, **({"keys": self._choice.operands[0]} if self._choice else {})})
        self._references: dict[str, dict[str, Tensor]] = {}

    def check(self, out: Tensor, ids: Tensor | None, peer: bool) -> Comparison:
        """`ids` are the side's own choices, where it made any. Rounded logits reroute a few of a peer's tokens."""
        ids = None if ids is None or self._choice is None else ids[self._tokens].long()
        ids = ids.sort().values if peer and ids is not None else ids  # so that peers that agree share a reference
        routing = "" if ids is None else str(ids.tolist())
        if routing not in self._references:
            self._references[routing] = interpret(self._graph, self._inputs, ids=ids)
        reference = self._references[routing]
        wrong = 0
        if ids is not None and self._choice is not None:
            keys = reference["keys"]
            if peer:
                slack = torch.finfo(self._dtype).eps * keys.abs().amax(-1, keepdim=True)
                keys = keys.scatter_add(1, ids.clamp(0, keys.shape[1] - 1), slack.expand(ids.shape))
            wrong = misrouted(self._choice, keys, ids, self._dtype)
            if peer and self._choice.groups and wrong <= _PEER_MISROUTED_SHARE * len(ids):
                wrong = 0
        errors = distance(out[self._tokens], reference[self._result]) if out.isfinite().all() else (math.inf, math.inf)
        overall, each = tolerances(self._whole, self._dtype)
        if peer:
            # With FP8 products, a peer's own rounding moves any share of the activations by a code.
            overall, each = max(_PEER_LEEWAY * overall, each), _PEER_LEEWAY * each
        return Comparison(*errors, wrong, overall, each)

    def check_gradients(
        self, differentiate: Callable[[Tensor], Mapping[str, Tensor]], out: Tensor, ids: Tensor | None, peer: bool
    ) -> Comparison:
        """`differentiate` takes a gradient of `out`. This one is zero but for the sampled tokens, so that those alone
        make up the weights' gradients."""
        seed = torch.zeros_like(out)
        seed[self._tokens] = seed[self._tokens].normal_(generator=torch.Generator(out.device).manual_seed(0))
        found = differentiate(seed)
        # The leaves keep their dtype, since a layer's weights may not fit in float64.
        leaves = {key: value.detach().requires_grad_(key in found) for key, value in self._sampled.items()}
        with torch.enable_grad():
            chosen = None if ids is None else ids[self._tokens].long()
            y = interpret(self._whole, graph_inputs(self._whole, leaves), ids=chosen)[self._result]
            expected = torch.autograd.grad(y, [leaves[key] for key in found], seed[self._tokens].to(y))
        worst = 0.0 if "x" in found else math.inf
        for (key, got), wanted in zip(found.items(), expected, strict=True):
            got = got[self._tokens] if layout.has_tokens(self._whole, key) else got
            worst = max(worst, distance(got, wanted.float())[0])
        allowed = 2 * tolerances(self._whole, self._dtype)[1] * (_PEER_LEEWAY if peer else 1)
        return Comparison(worst, worst, 0, allowed, allowed)
