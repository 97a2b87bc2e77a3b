"""A layer in words, for reports and reprs. Nothing here needs torch."""

from __future__ import annotations

import math

from moec.ir.graph import Graph
from moec.runtime import layout
from moec.runtime.definition import Definition, Layouts
from moec.spec import LayerSpec

_OPTIONS = ("target", "backend", "simulate", "recompute", "batch_invariant")


def one_line(definition: Definition) -> str:
    """Its sizes, its formats, and each option of `moec.compile` that is not the default."""
    layer = definition.layer
    parts = [sizes(definition)]
    if isinstance(layer, LayerSpec):
        parts += [layer.activation, formats(layer)]
    else:
        parts.append(f"takes {' '.join(sorted(layout.keywords(layer), key=lambda name: name != 'x'))}")
    return ", ".join(filter(None, [*parts, *options(definition)]))


def options(definition: Definition) -> list[str]:
    defaults = Definition.__dataclass_fields__
    found = [f"{name}={value!r}" for name in _OPTIONS if (value := getattr(definition, name)) != defaults[name].default]
    if any(definition.ranks):
        found.append("LoRA of ranks {} and {}".format(*definition.ranks))
    if definition.schedule:
        found.append(f"given {definition.schedule.family} schedule")
    if definition.bundle:
        found.append(f"bundle {definition.bundle[-1]}")
    return found


def sizes(definition: Definition) -> str:
    """Such as "top-8 of 32 experts, hidden 1024, width 512"."""
    layer = definition.layer
    if isinstance(layer, Graph):
        assert layer.lead is not None
        routing = definition.routing
        experts = f"top-{routing.top_k} of {routing.experts} experts" if layer.sort else "no experts"
        return f"{experts}, hidden {layer.lead.dims[1].size}"
    widths = {"hidden": layer.hidden, "latent": layer.latent, "width": layer.intermediate, "shared": layer.shared}
    named = [f"{name} {size}" for name, size in widths.items() if size]
    return ", ".join([f"top-{layer.top_k} of {layer.experts} experts", *named])


def formats(spec: LayerSpec) -> str:
    """Empty if nothing is packed."""
    parts = [] if spec.weights == "model" else [f"{spec.weights} weights"]
    if spec.shared and spec.shared_weights != spec.weights:
        parts.append(f"{'unpacked' if spec.shared_weights == 'model' else spec.shared_weights} shared expert")
    if spec.activations == "fp8":
        parts.append("FP8 activations")
    return ", ".join(parts)


def router(spec: LayerSpec) -> str:
    groups = spec.group_rule and "best {1} of {0} groups".format(*spec.group_rule)
    rules = {
        "own input": spec.router_input,
        "bias": spec.router_bias,
        "selection bias": spec.selection_bias,
        "experts from a hash table": spec.select == "hash",
        groups: groups,
        f"{spec.identity_experts} identity experts": spec.identity_experts,
        "normalised gates": spec.normalize,
        f"scale {spec.scale:g}": spec.scale != 1,
        "learned scale": spec.expert_scale,
    }
    return ", ".join([spec.score, *(rule for rule, applies in rules.items() if rule and applies)])


def experts(spec: LayerSpec) -> str:
    rules = {
        "with biases": spec.expert_bias,
        "gates scale the input": spec.weight_on == "input",
        "normed sum": spec.latent_norm,
        f"shared expert {spec.shared_activation}": spec.shared_activation,
        "gated shared expert": spec.shared_gate,
    }
    return ", ".join([spec.activation, *(rule for rule, applies in rules.items() if applies)])


def weight_bytes(layouts: Layouts) -> int:
    """Of every tensor of a call that has no row for each token, scales included."""
    weights = [one for one in layouts.values() if None not in one.shape]
    return sum(math.prod(size or 0 for size in one.shape) * one.dtype.size for one in weights)
