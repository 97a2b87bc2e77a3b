"""One of vLLM's methods, with moec's op in place of its kernels."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from moec.integrations.vllm import calls
from moec.integrations.vllm.weights import Loaded
from moec.runtime.compiled import CompiledLayer
from moec.runtime.warmup import warmup
from moec.spec import LayerSpec


@dataclass
class Service:
    """How moec runs one layer."""

    op: CompiledLayer
    spec: LayerSpec
    loaded: Loaded
    routes: bool  # whether top-k is moec's too
    checked: bool = field(default=False, init=False)  # whether a real call has been seen

    def prepare(self, layer: Any) -> None:
        """Build the kernels for the calls that the layer's config foretells."""
        moe, weight = layer.moe_config, next(iter(self.loaded.tensors(layer).values()))
        x = weight.new_empty(2, self.spec.hidden, dtype=moe.in_dtype)
        logits = (moe.router_logits_dtype or moe.in_dtype) if self.routes else None
        self._warm(layer, self._tensors(layer, calls.routing(self.spec, x, logits)))

    def run(self, layer: Any, **given: Tensor) -> Tensor:
        """Takes `x` and its routing. vLLM passes on the op's own result, so nothing is copied."""
        tensors = self._tensors(layer, given)
        # Some routers give another dtype than they declare. The first call, a dummy run before any capture, shows it.
        if not (self.checked or torch.compiler.is_compiling()):
            self._warm(layer, tensors)
            self.checked = True
        return self.op(**tensors) if self.routes else self.op.experts(**tensors)

    def _tensors(self, layer: Any, given: dict[str, Tensor]) -> dict[str, Tensor]:
        tensors = given | calls.keywords(self.spec, self.loaded.tensors(layer))
        if layer.expert_map is not None:
            tensors["expert_map"] = layer.expert_map
        if self.routes and self.spec.selection_bias:
            tensors["selection_bias"] = layer.e_score_correction_bias.data
        return tensors

    def _warm(self, layer: Any, tensors: dict[str, Any]) -> None:
        moe = layer.moe_config
        warmup(self.op, moe.max_num_tokens * moe.dp_size * moe.pcp_size, **tensors)


class _Served(FusedMoEMethodBase):
    """Comes before the method's own class, which still creates the parameters."""

    service: Service
    accepts_quantized_input = supports_pre_processed_weights = supports_eplb = supports_expert_substitution = False
    skip_forward_padding = has_unpadded_output = False

    @property
    def is_monolithic(self) -> bool:
        """vLLM's word for a method that takes the logits."""
        return self.service.routes

    def maybe_roundup_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return self.service.spec.hidden, self.service.spec.intermediate

    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM would shuffle the weights for its own kernels here."""
        self.service.loaded.finish(layer)
        self.service.prepare(layer)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return FusedMoEQuantConfig.make()

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared_experts: Any) -> Tensor:
        return self.service.run(layer, x=x, ids=topk_ids, gates=topk_weights)

    def apply_monolithic(self, layer: Any, x: Tensor, router_logits: Tensor, input_ids: Tensor | None = None) -> Tensor:
        return self.service.run(layer, x=x, router_logits=router_logits)


def take_over(method: Any, service: Service) -> None:
    method.__class__ = _served(type(method))  # type: ignore[arg-type]
    method.service = service


@cache
def _served(stock: type) -> type:
    # vLLM's loaders tell methods apart by the names of their classes.
    return type(stock.__name__, (_Served, stock), {})
