"""torchtitan's routed experts on moec's kernels: `--override moec.integrations.torchtitan.experts`.

The parameters, their names and their sharding stay torchtitan's, so checkpoints do not change.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

import torch_remat as remat
from torch import Tensor
from torch.distributed.tensor import DTensor
from torchtitan.config import derive, override
from torchtitan.distributed.batch_invariant import is_in_batch_invariant_mode
from torchtitan.models.common.moe import RoutedExperts

import moec
from moec.errors import SpecError
from moec.runtime.compiled import CompiledLayer
from moec.spec import LayerSpec

_FORWARD = inspect.signature(RoutedExperts.forward)


def _clamped(limit: float) -> tuple[str, str]:
    return f"clamp(g, max={limit})", f"clamp(u, {-limit}, {limit})"


def _softly_capped(name: str, cap: float | None) -> str:
    return name if cap is None else f"{cap} * tanh({name} / {cap})"


# These are keyed by the exact name of a class: a subclass, such as a quantised or a LoRA one, computes something else.
_ACTIVATIONS: dict[str, Callable[[Any], str]] = {
    "SwiGLU": lambda _: "silu(g) * u",
    "LimitedSwiGLU": lambda it: "silu({}) * {}".format(*_clamped(it.limit)),
    "ClampedSwiGLU": lambda it: "{0} * sigmoid({2} * {0}) * ({1} + 1)".format(*_clamped(it.limit), it.alpha),
    "SiTUGLU": lambda it: f"{_softly_capped('g', it.beta)} * sigmoid(g) * ({_softly_capped('u', it.linear_beta)})",
}
_LINEARS = ("GroupedLinear", "GptOssGroupedLinear")
_DISPATCHERS = ("LocalTokenDispatcher", "AllToAllTokenDispatcher")


class MoecExperts(RoutedExperts):
    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        simulate: bool = False

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        parts = {"w13": _LINEARS, "w2": _LINEARS, "activation_fn": _ACTIVATIONS, "token_dispatcher": _DISPATCHERS}
        for name, known in parts.items():
            if (found := type(getattr(self, name)).__name__) not in known:
                raise SpecError(f"moec's override takes {' or '.join(known)} as {name}, and this model has {found}")
        self.simulate = config.simulate
        self.spec = LayerSpec(
            config.w2.out_features,
            config.w2.in_features,
            config.w2.group_size,
            config.token_dispatcher.top_k,
            activation=_ACTIVATIONS[type(self.activation_fn).__name__](self.activation_fn),
            expert_bias=hasattr(self.w2, "bias"),
        )

    @wraps(RoutedExperts.forward)  # torchtitan finds an argument's sharding by its name, which differs between releases
    def forward(self, *given: Any, **named: Any) -> Tensor:
        _, x, gates, ids, load = _FORWARD.bind(self, *given, **named).args
        dispatcher = self.token_dispatcher
        if len(_local(self.w2.weight)) == self.spec.experts and self.output_postprocess is None:
            return self._region(self._whole, x, ids, gates)
        rows, counts, metadata = dispatcher.dispatch(x, gates, ids, load)
        rows = self._region(self._grouped, rows, counts)
        return dispatcher.combine(
            rows if self.output_postprocess is None else self.output_postprocess(rows), metadata, x
        )

    def _region(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Activation checkpointing knows this call as `routed_experts.moec`."""
        name, recompute = self.remat_region_name("moec"), self.remat_should_recompute("moec")
        result = remat.region(function, name, recompute=recompute)(*tensors)
        remat.recompute_needs_tensor(result)
        return result

    def _whole(self, x: Tensor, ids: Tensor, gates: Tensor) -> Tensor:
        """With every expert on this rank, the kernels also sort, gather and combine."""
        op = _op(self.spec, self.simulate, is_in_batch_invariant_mode())
        return op.experts(x.bfloat16(), ids, gates, **self._weights()).type_as(x)

    def _grouped(self, rows: Tensor, counts: Tensor) -> Tensor:
        op = _op(self.spec, self.simulate, is_in_batch_invariant_mode(), len(counts))
        return op.grouped(rows.bfloat16(), counts, **self._weights()).type_as(rows)

    def _weights(self) -> dict[str, Tensor]:
        """This rank's, in bfloat16, as torchtitan's own experts compute."""
        found = {"gate_up": _local(self.w13.weight).bfloat16().flatten(1, 2), "down": _local(self.w2.weight).bfloat16()}
        if self.spec.expert_bias:
            found |= {"gate_up_bias": _local(self.w13.bias).flatten(1), "down_bias": _local(self.w2.bias)}
        return found


def _local(weight: Tensor) -> Tensor:
    return weight.to_local() if isinstance(weight, DTensor) else weight


@cache
def _op(spec: LayerSpec, simulate: bool, invariant: bool, held: int | None = None) -> CompiledLayer:
    """With `held`, for that many experts' sorted rows."""
    spec = spec.replace(experts=held, top_k=1) if held else spec
    return moec.compile(spec, simulate=simulate, batch_invariant=invariant)


@override(target=RoutedExperts.Config, exact=True, description="moec's routed experts")
def experts(config: Any, *, simulate: bool = False) -> Any:
    """`simulate` is as for `moec.compile`."""
    return derive(config, MoecExperts.Config, simulate=simulate)
