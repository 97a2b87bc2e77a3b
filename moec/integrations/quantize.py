"""`moec.quantize`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from moec.checkpoints.packing import format_named, pack, pack_all, packed_formats
from moec.errors import InputError
from moec.integrations.transformers import adapters, internals, packed
from moec.integrations.transformers.experts import find_experts, naming
from moec.integrations.transformers.patch import patch
from moec.integrations.transformers.weights import Packing, Weights
from moec.ir.formats import Format
from moec.ir.graph import Graph
from moec.nn.compiled import CompiledModule
from moec.nn.moe import MoE
from moec.passes.graph import pack as pack_graph
from moec.runtime.compiled import CompiledLayer
from moec.runtime.traced import TracedLayer
from moec.spec import LayerSpec


def quantize(
    what: Any, weights: str | None = None, activations: str | None = None, *, stacked: bool | None = None
) -> Any:
    """Round weights to the format `weights`, each to its nearest code.

    A tensor [..., out, in] gives its codes and scales; `stacked` says if it is a `gate_up`. A `moec.MoE`, or a model of
    them, is packed in place and returned, by default in its spec's formats. So is a transformers model, whose routed
    experts are packed, and which is patched. `activations="fp8"` asks for FP8 products.

    A module from `moec.compile` is packed in place too. A graph, or the op of a graph or a function, holds no weights,
    and gives another that takes packed ones.
    """
    if isinstance(what, Tensor):
        if stacked is None:
            _refuse_doubt(what, format_named(weights))  # type: ignore[arg-type]
        return pack(what, weights, bool(stacked))  # type: ignore[arg-type]
    if isinstance(what, Graph | CompiledLayer | TracedLayer):
        return _quantize_op(what, _weight_only(weights, activations))
    if not isinstance(what, nn.Module):
        raise InputError(f"quantize takes a tensor, an op, a layer or a model, not {type(what).__name__}")
    if weights is not None:
        format_named(weights)
    layers = {name: module for name, module in what.named_modules() if isinstance(module, MoE)}
    traced = [module for module in what.modules() if isinstance(module, CompiledModule)]
    if layers or traced:
        for module in traced:
            for path, owner, name, _ in module.packable(_weight_only(weights, activations)):
                _check(path, getattr(owner, name))
        _quantize_layers(layers, weights, activations)
        for module in traced:
            module.hold_packed(_weight_only(weights, activations))
    else:
        _quantize_model(what, format_named(weights).name, activations)  # type: ignore[arg-type]
    return what


def _weight_only(weights: str | None, activations: str | None) -> str:
    if activations not in (None, "model"):
        raise InputError(
            "FP8 products need a spec, or a graph that has `quantize`; other layers are packed weight-only"
        )
    return format_named(weights).name  # type: ignore[arg-type]


def _quantize_op(op: Graph | CompiledLayer | TracedLayer, form: str) -> Graph | CompiledLayer | TracedLayer:
    if isinstance(op, TracedLayer):
        return TracedLayer(op.source.code, op.build, weights=form)
    layer = op if isinstance(op, Graph) else op.definition.layer
    layer = (
        layer.quantized(form)
        if isinstance(layer, LayerSpec)
        else pack_graph.packed(layer, pack_graph.expert_weights(layer), form)
    )
    return layer if isinstance(op, Graph) else CompiledLayer(replace(op.definition, layer=layer, bundle=()))  # type: ignore[return-value]


def _refuse_doubt(tensor: Tensor, form: Format) -> None:
    """The op would take a `gate_up` that was packed as one matrix, if its scales had the same shape by chance."""
    rows, height = tensor.shape[-2] if tensor.dim() > 1 else 1, form.block[0] or 1
    if rows % 2 == 0 and rows // 2 % height > height // 2:
        raise InputError(f"{rows} rows of {form.name} pack otherwise as a `gate_up`: pass stacked=True or False")


def _check(name: str, tensor: Tensor) -> None:
    """Everything is checked before anything is packed, since packing cannot be undone."""
    if tensor.element_size() == 1:
        raise InputError(f"`{name}` is packed already; from_pretrained(..., weights=...) converts between formats")
    if tensor.is_meta or type(tensor) not in (Tensor, nn.Parameter):
        raise InputError(
            f"`{name}` is offloaded, sharded or not loaded; from_pretrained(..., weights=...) packs as it reads"
        )
    if not torch.stack(tensor.detach().aminmax()).isfinite().all():
        raise InputError(f"`{name}` holds a NaN or an infinity, which no format can scale")


def _quantize_layers(layers: dict[str, MoE], weights: str | None, activations: str | None) -> None:
    specs: dict[MoE, LayerSpec] = {}
    for name, layer in layers.items():
        spec = layer.spec.quantized(weights, activations) if weights else layer.spec
        specs[layer] = spec.replace(activations=activations or spec.activations)
        if not spec.scales:
            raise InputError("the layer's spec has no weight format, so name one, as in moec.quantize(layer, 'fp8')")
        if layer.sharding:
            raise InputError("an expert-parallel layer cannot be packed in place; make it with packed=True")
        for keyword in packed_formats(spec) | (packed_formats(layer.spec) if layer.packed else {}):
            _check(f"{name}.{keyword}".lstrip("."), getattr(layer, keyword))
    for layer, spec in specs.items():
        layer._hold_packed(spec, pack_all(spec, {keyword: getattr(layer, keyword) for keyword in packed_formats(spec)}))


def _quantize_model(model: nn.Module, weights: str, activations: str | None) -> None:
    pools = dict(find_experts(model))
    if not pools:
        raise InputError(f"{type(model).__name__} has no MoE layer that moec can find")
    internals.require()
    for module in model.modules():
        if adapters.is_adapter(module) and module.get_base_layer() in pools.values():  # type: ignore[operator]
            raise adapters.refusal(module.get_base_layer(), weights)  # type: ignore[operator]
    specs = {}
    for name, experts in pools.items():
        for own, tensor in experts.named_parameters(name):
            _check(own, tensor)
        with naming(experts):
            specs[name] = packed.stored_spec(experts).quantized(weights, activations)
    # A model that is patched already keeps its options.
    bindings = (getattr(module, "_moec", None) for module in model.modules())
    asked = next((binding.op.definition for binding in bindings if binding), None)
    options = (asked.target, asked.backend, asked.simulate) if asked else ()
    for (name, experts), report in zip(pools.items(), patch(model, *options), strict=True):
        if report.patched != "nothing":
            _pack_experts(experts, specs[name])
    packed.record(model)
    patch(model, *options)


def _pack_experts(experts: nn.Module, spec: LayerSpec) -> None:
    tensors = Weights.of(experts, experts).read(experts)
    if "gate" in tensors:
        tensors["gate_up"] = torch.cat([tensors["gate"].detach(), tensors["up"].detach()], 1)
    codes = pack_all(spec, {keyword: tensors[keyword] for keyword in packed_formats(spec)})
    packed.hold(experts, Packing(spec.weights, spec.activations, tensors["down"].dtype), codes)
