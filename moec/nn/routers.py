"""The older routers. Each chooses in torch, and runs the same expert kernels through `op.experts`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, softplus

from moec.errors import InputError, SpecError, check_number
from moec.nn.load import real_tokens
from moec.nn.moe import Extra, MoE, Routing
from moec.spec import LayerSpec


class _FrontEnd(MoE):
    _always_routed = True

    def __init__(self, spec: LayerSpec, fixed: tuple[str, ...], *args: Any, **options: Any) -> None:
        """`fixed` names the fields of the spec that this router has no meaning for."""
        super().__init__(spec, *args, **options)
        for name in ("shared", "router_input", "identity_experts", *fixed):
            if getattr(spec, name) != LayerSpec.__dataclass_fields__[name].default:
                raise SpecError(f"{type(self).__name__} has no {name}={getattr(spec, name)!r}")

    def moec_entries(self, trains: bool) -> tuple[str, ...]:
        return "route_with_scores", "experts"

    def _scored(self, x: Tensor, extra: Extra) -> tuple[Tensor, ...]:
        """The spec's own ids, gates, logits and scores."""
        given = {name: tensor for name, tensor in extra.items() if name != "residual"}
        return self.op.route(x, return_scores=True, **self._own("route", given), **given)

    def _experts(self, x: Tensor, ids: Tensor, gates: Tensor, extra: Extra) -> Tensor:
        return self.op.experts(x, ids, gates, residual=extra.get("residual"), **self._own("experts", {}))


def _positive(name: str, value: float) -> float:
    check_number(name, value)
    if not value:
        raise InputError(f"{name} must be more than 0")
    return value


class CapacityMoE(_FrontEnd):
    """Each expert takes at most ⌈capacity_factor · tokens · top_k / experts⌉ slots of a call, and the rest are dropped.

    Every token's first choice goes before any second one, and earlier tokens before later ones. A dropped slot adds
    nothing, and the token's other gates stay as they were. Padding takes no room, and gives zeros.
    """

    def __init__(self, spec: LayerSpec, *args: Any, capacity_factor: float | None = 1.25, **options: Any) -> None:
        super().__init__(spec, (), *args, **options)
        self.capacity_factor = None if capacity_factor is None else _positive("capacity_factor", capacity_factor)

    def _routed(self, x: Tensor, mask: Tensor | None, scored: bool, extra: Extra) -> tuple[Tensor, Routing]:
        ids, gates, logits, scores = self._scored(x, extra)
        real, (k, experts) = real_tokens(mask, ids), (self.spec.top_k, self.spec.experts)
        wanted = ids.where(real, -1)
        dropped = torch.zeros_like(ids, dtype=torch.bool)
        if self.capacity_factor is not None:
            queue, order = wanted.reshape(-1, k).T.flatten().sort(stable=True)
            places = torch.arange(len(queue), device=x.device) - torch.searchsorted(queue, queue)
            # The slack keeps a whole number such as 1.1 · 10 from rounding up.
            late = places >= real.sum().double() * k * self.capacity_factor / experts - 1e-9
            late &= (queue >= 0) & (queue < experts)
            dropped = torch.empty_like(late).scatter(0, order, late).view(k, -1).T.reshape(ids.shape)
        return self._experts(x, wanted.where(~dropped, -1), gates, extra), Routing(ids, logits, scores, dropped)


class SwitchMoE(CapacityMoE):
    """Switch Transformer's router: one expert a token, with the raw score as its gate, so that the router learns.

    The spec's `top_k` and `normalize` are replaced. By default nothing is dropped.
    """

    def __init__(self, spec: LayerSpec, *args: Any, capacity_factor: float | None = None, **options: Any) -> None:
        spec = spec.replace(top_k=1, normalize=False) if isinstance(spec, LayerSpec) else spec
        super().__init__(spec, *args, capacity_factor=capacity_factor, **options)


_PLAIN = ("selection_bias", "groups", "expert_scale")


class NoisyMoE(_FrontEnd):
    """Noisy top-k: in training mode, each logit gets normal noise times softplus(x · noise), which is learned.

    The gates are a softmax over the chosen noisy logits. In eval mode this is the plain fused layer.
    """

    def __init__(self, spec: LayerSpec, *args: Any, **options: Any) -> None:
        super().__init__(spec, (*_PLAIN, "score", "normalize"), *args, **options)
        if spec.select == "hash":
            raise SpecError("NoisyMoE has no select='hash'")
        self.noise = nn.Parameter(torch.zeros_like(self.get_parameter("router")))

    @property
    def _always_routed(self) -> bool:  # type: ignore[override]
        return self.training

    def moec_entries(self, trains: bool) -> tuple[str, ...]:
        return super().moec_entries(trains) if trains else ("forward",)

    def _unpublished(self, router: Tensor) -> dict[str, Tensor]:
        return {"noise": torch.zeros_like(router)}

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if "noise" in self._parameters:
            nn.init.zeros_(self.noise)

    def _routed(self, x: Tensor, mask: Tensor | None, scored: bool, extra: Extra) -> tuple[Tensor, Routing]:
        if not self.training:
            return super()._routed(x, mask, scored, extra)
        replayed, _, logits, _ = self._scored(x, extra)
        noise = self.sharding.local({"noise": self.noise})["noise"] if self.sharding else self.noise
        noisy = logits + torch.randn_like(logits) * softplus(linear(x, noise).float())
        ids = noisy.topk(self.spec.top_k).indices if extra.get("ids") is None else replayed
        named = (ids >= 0) & (ids < self.spec.experts)
        chosen = noisy.gather(-1, ids.where(named, 0)).where(named, torch.finfo(noisy.dtype).min)
        y = self._experts(x, ids, chosen.softmax(-1) * self.spec.scale, extra)
        return y, Routing(ids, logits, noisy.softmax(-1))


class ExpertChoiceMoE(_FrontEnd):
    """Each expert takes the ⌈tokens · top_k / experts⌉ tokens of a call that score highest for it.

    The gate is the raw score, and `top_k` is the mean number of experts a token. This is **not causal**: a token's
    experts depend on every other token of the call, later ones too, so it cannot serve autoregressive decoding.
    `Routing.ids` has a column for each expert, with -1 where that expert passed the token over.
    """

    def __init__(self, spec: LayerSpec, *args: Any, **options: Any) -> None:
        # To the kernels, each pair of an expert and a token is a token with one slot.
        single = spec.replace(top_k=1, normalize=False) if isinstance(spec, LayerSpec) else spec
        super().__init__(single, _PLAIN, *args, **options)
        if spec.select == "hash":
            raise SpecError("ExpertChoiceMoE has no select='hash'")
        self.experts_per_token = spec.top_k

    def _routed(self, x: Tensor, mask: Tensor | None, scored: bool, extra: Extra) -> tuple[Tensor, Routing]:
        if extra.get("ids") is not None:
            raise InputError("ExpertChoiceMoE cannot replay `ids`")
        _, _, logits, scores = self._scored(x, extra)
        experts, real = self.spec.experts, real_tokens(mask, x).reshape(-1, 1)
        rows, merits = x.reshape(-1, x.shape[-1]), scores.reshape(-1, experts)
        most = (len(rows) * self.experts_per_token + experts - 1) // experts
        tokens = merits.where(real, -math.inf).argsort(dim=0, descending=True, stable=True)[:most]
        within = torch.arange(most, device=x.device)[:, None] * experts < real.sum() * self.experts_per_token
        ids = torch.arange(experts, device=x.device).where(within, -1)
        gates = merits.gather(0, tokens) * self.spec.scale
        out = self._experts(rows.index_select(0, tokens.flatten()), ids.view(-1, 1), gates.view(-1, 1), {})
        y = torch.zeros_like(rows, dtype=torch.float32).index_add(0, tokens.flatten(), out.float()).view(x.shape)
        if (residual := extra.get("residual")) is not None:
            if residual.shape not in (x.shape, rows.shape):
                raise InputError(f"`residual` has shape {list(residual.shape)}, and this layer needs {list(x.shape)}")
            y = y + residual.reshape_as(y)
        taken = torch.full_like(merits, -1, dtype=torch.int64).scatter(0, tokens, ids)
        dropped = real & (taken < 0).all(-1, keepdim=True)
        return y.to(out.dtype), Routing(taken.view(scores.shape), logits, scores, dropped.view(*x.shape[:-1], 1))
