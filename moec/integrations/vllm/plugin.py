"""Deciding, for each layer that vLLM builds, whether moec runs it, and saying so in one line."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection

import moec
from moec.errors import MoecError, SpecError, TargetError
from moec.integrations.vllm import calls, layers, listed, logger
from moec.integrations.vllm.method import Service, take_over
from moec.integrations.vllm.weights import loaded_by
from moec.ir.target import Target
from moec.runtime.compiled import CompiledLayer
from moec.runtime.definition import Definition
from moec.runtime.devices import resolve_target
from moec.runtime.loaded import serving
from moec.spec import LayerSpec
from moec.version import VERSION


class Plugin:
    def __init__(self, simulate: bool, bundles: Sequence[str]) -> None:
        self.simulate, self.folders = simulate, bundles
        self.bundles: dict[str, Definition] | None = None  # by folder; only a process that builds layers loads them
        self.untold: dict[str, list[str]] = defaultdict(list)  # layers' names, by their fate

    def install(self) -> None:
        # The one private name that the plugin uses. The public hooks are one for each quantisation method, or match
        # one exact class, so they would miss some layers and could not say why.
        stock = RoutedExperts._get_quant_method
        RoutedExperts._get_quant_method = lambda layer, *given: self.method_for(layer, lambda: stock(layer, *given))

    def method_for(self, layer: Any, make: Callable[[], Any]) -> Any:
        """`make` gives vLLM's own method."""
        if self.bundles is None:
            self.bundles = {folder: moec.load(folder).definition for folder in self.folders}
        try:
            method, fate = self._served(layer, make)
        except MoecError as reason:
            method, fate = make(), f"stay with vLLM, since {reason}"
        self.untold[fate].append(layer.layer_name)
        finish = method.process_weights_after_loading

        def tell_and_finish(layer: Any) -> None:
            self._tell()
            finish(layer)

        method.process_weights_after_loading = tell_and_finish
        return method

    def _served(self, layer: Any, make: Callable[[], Any]) -> tuple[Any, str]:
        layers.check_features(layer)
        target = resolve_target("auto", torch.device(layer.moe_config.device), self.simulate)
        try:
            with skip_checkpoint_backend_selection():  # which may find none, or import one that is never used
                method = make()
        except AssertionError:  # its checks assume a back end
            raise SpecError("their weights suit only some of vLLM's own kernels") from None
        loaded = loaded_by(method)
        experts = layers.experts(layer, loaded)
        whole = layers.with_router(layer, experts)
        folder, op = self._bundled(experts, target) or (None, self._op(whole or experts))
        if target.device == "cpu" and not (folder or find_spec("tvm")):
            raise TargetError("moec's CPU kernels need TVM, or a bundle in MOEC_BUNDLES")
        # A bundle with another rule for top-k still has the kernels that start from ids.
        spec = op.definition.layer
        assert isinstance(spec, LayerSpec)
        take_over(method, Service(op, spec, loaded, routes=spec == whole))
        _mark_compiled_graphs()
        facts = [
            f"{spec.hidden}×{spec.intermediate}×{spec.experts}×{spec.top_k}",
            op.definition.formats(target) or "unpacked weights",
            "with top-k" if spec == whole else "after vLLM's top-k",
            *[f"kernels from {folder}" if folder else "in no bundle"] * bool(self.folders),
            *["simulated"] * self.simulate,
        ]
        return method, f"run on moec ({', '.join(facts)})"

    def _op(self, spec: LayerSpec, backend: str = "auto") -> CompiledLayer:
        return moec.compile(spec, backend=backend, simulate=self.simulate, batch_invariant=envs.VLLM_BATCH_INVARIANT)

    def _bundled(self, experts: LayerSpec, target: Target) -> tuple[str, CompiledLayer] | None:
        """The first folder with these experts' kernels for this device, and an op that takes them from it."""
        for folder, definition in (self.bundles or {}).items():
            spec = definition.layer
            if isinstance(spec, LayerSpec) and spec == calls.served(spec) and calls.experts_of(spec) == experts:
                op = self._op(spec, definition.backend)
                if serving(op.definition, target):
                    return folder, op
        return None

    def _tell(self) -> None:
        if self.untold:
            logger.info("moec: %s.", "; ".join(f"{listed(names)} {fate}" for fate, names in self.untold.items()))
            self.untold.clear()


def _mark_compiled_graphs() -> None:
    """vLLM caches the graphs that it compiles by its config, and those around its own kernels may pad the input."""
    extra = get_current_vllm_config().additional_config
    if isinstance(extra, dict):
        extra["moec"] = VERSION
