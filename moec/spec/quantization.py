"""From a config's `quantization_config` to the formats of one layer's experts."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from itertools import product
from typing import Any, NamedTuple

from moec.errors import SpecError
from moec.ir.dtype import F8
from moec.ir.formats import FORMATS
from moec.spec import checks
from moec.spec.config import Config

OWN_METHOD, OWN_VERSION = "moec", 1  # what `save_pretrained` writes for a model whose experts moec has packed

# A config names modules as its checkpoint does, or as transformers does. These are the spellings in use.
BLOCKS = ("mlp", "block_sparse_moe", "ffn", "feed_forward", "mixer")
SHARED = ("shared_experts", "shared_expert")
PROJECTIONS = {"gate": ("gate_proj", "w1"), "up": ("up_proj", "w3"), "down": ("down_proj", "w2")}
_ROOTS = ("model.", "language_model.model.", "model.language_model.", "backbone.", "")


class Scheme(NamedTuple):
    weights: str = "model"
    activations: str = "model"


Rule = Callable[[list[str], bool], Scheme]  # of a projection, from its spellings and whether its expert is routed


def is_fp8(name: str) -> bool:
    return name in FORMATS and FORMATS[name].dtype == F8


def method(model: Mapping[str, Any]) -> str | None:
    """How a whole model's config says that it is quantised, if it is."""
    if (found := _merged(model).get("quantization_config")) is None:
        return None
    return checks.string("quant_method", _section("quantization_config", found).get("quant_method"))


def read(model: Mapping[str, Any], layer: int, shared: bool) -> dict[str, str]:
    """The spec's `weights`, `shared_weights` and `activations`, from a whole model's config."""
    if (name := method(model)) is None:
        return {}
    merged = _merged(model)
    config = _section("quantization_config", merged["quantization_config"])
    if name not in _METHODS:
        raise _lacks(f"{config.get('quant_algo')} ({name})" if config.has("quant_algo") else name)
    rule = _METHODS[name](config, Config(merged))
    routed = _uniform(rule, layer, ("experts.0",), True)
    other = _uniform(rule, layer, SHARED, False) if shared else Scheme()
    products = {scheme.activations for scheme in (routed, other) if is_fp8(scheme.weights)}
    activations = "fp8" if products == {"fp8"} else "model"
    return dict(weights=routed.weights, shared_weights=other.weights, activations=activations)


def _merged(model: Mapping[str, Any]) -> dict[str, Any]:
    """A multimodal model keeps these keys beside its language model's, or among them."""
    parts = [part for part in (model.get("text_config"), model) if isinstance(part, Mapping)]
    return {key: value for part in parts for key, value in part.items() if value}


def _lacks(what: str) -> SpecError:
    return SpecError(
        f"its weights are quantised as {checks.show(what)}, which moec lacks; it has {', '.join(FORMATS)}. "
        'For the same layer in one of those, or unquantised, pass weights="model" or the format (--weights)'
    )


def _section(name: str, values: Any) -> Config:
    values = values.to_dict() if hasattr(values, "to_dict") else values
    if not isinstance(values, Mapping):
        raise SpecError(f"{name} must be a JSON object, not {checks.show(values)}")
    return Config(values)


def _uniform(rule: Rule, layer: int, experts: tuple[str, ...], routed: bool) -> Scheme:
    schemes = {
        rule([f"{a}layers.{layer}.{b}.{c}.{d}" for a, b, c, d in product(_ROOTS, BLOCKS, experts, names)], routed)
        for names in PROJECTIONS.values()
    }
    if len(schemes) > 1:
        raise _lacks(f"a mix of {' and '.join(sorted({scheme.weights for scheme in schemes}))} within an expert")
    return schemes.pop()


def _matches(config: Config, keys: tuple[str, ...], names: list[str]) -> bool:
    """Whether a list of the config covers one of `names`, by `re:` and a regex, by a glob, or by a run of its parts."""
    parts = [name.split(".") for name in names]
    runs = {".".join(part[i:j]) for part in parts for j in range(len(part) + 1) for i in range(j)}
    for key in filter(config.has, keys):
        for pattern in config.sequence(key):
            if checks.string(f"an entry of {key}", pattern).startswith("re:"):
                try:
                    found = any(map(re.compile(pattern[3:]).match, names))
                except re.error as error:
                    raise SpecError(f"{key} has the invalid pattern {checks.show(pattern)}: {error}") from None
            elif "*" in pattern:
                found = any(fnmatchcase(f"{name}.", f"{pattern}.*") for name in names)
            else:
                found = pattern.rstrip(".") in runs
            if found:
                return True
    return False


def fp8_blocks(size: Any) -> str:
    for form in FORMATS.values():
        if is_fp8(form.name) and size in (form.block, list(form.block)):
            return form.name
    raise _lacks("FP8 with one scale a tensor" if size is None else f"FP8 in blocks of {checks.show(size)}")


def _fp8(config: Config, model: Config) -> Rule:
    if config.has("fmt") and config.get("fmt") != "e4m3":
        raise _lacks(f"FP8 {config.get('fmt')}")
    if (scheme := config.get("activation_scheme", "dynamic")) != "dynamic":
        raise _lacks(f"FP8 with {scheme} activation scales")
    blocks = fp8_blocks(config.get("weight_block_size", None))
    # DeepSeek-V4 says `fp8` of the whole model, and only this key tells of its routed experts.
    experts = {"fp8": blocks, "fp4": "mxfp4"}[model.choice("expert_dtype", ("fp8", "fp4"), "fp8")]

    def rule(names: list[str], routed: bool) -> Scheme:
        ignored = _matches(config, ("modules_to_not_convert", "ignored_layers"), names)
        return Scheme() if ignored else Scheme(experts if routed else blocks, "fp8")

    return rule


def _mxfp4(config: Config, model: Config) -> Rule:
    return lambda names, routed: Scheme(
        "mxfp4" if routed and not _matches(config, ("modules_to_not_convert",), names) else "model"
    )


def _own(config: Config, model: Config) -> Rule:
    if (version := config.integer("version")) > OWN_VERSION:
        raise SpecError(f"format version {version} is newer than this moec reads ({OWN_VERSION}): upgrade moec")
    layers = _section("layers", config.get("layers")).values

    def rule(names: list[str], routed: bool) -> Scheme:
        index = re.findall(r"layers\.(\d+)", names[0])[0]
        if not routed or index not in layers:
            return Scheme()
        own = _section(f"layer {index}", layers[index])
        return Scheme(own.choice("weights", FORMATS), own.choice("activations", ("model", "fp8")))

    return rule


def _compressed_tensors(config: Config, model: Config) -> Rule:
    if config.get("transform_config", None):
        raise _lacks("rotated weights (transform_config)")
    if config.get("sparsity_config", None):
        _section("sparsity_config", config.get("sparsity_config")).expect(format="dense")
    groups = _section("config_groups", config.get("config_groups")).values
    sections = [_section(f"config group {checks.show(name)}", group) for name, group in groups.items()]

    def rule(names: list[str], routed: bool) -> Scheme:
        if _matches(config, ("ignore",), names):
            return Scheme()
        # A group that names the module comes before one that names its class.
        for wanted in (names, ["Linear"]):
            for group in sections:
                if _matches(group, ("targets",), wanted) and group.has("weights"):
                    return _group_scheme(group)
        return Scheme()

    return rule


def _group_scheme(group: Config) -> Scheme:
    weights = _section("weights", group.get("weights"))
    kind, strategy, size = _number_type(weights), weights.get("strategy", None), weights.get("group_size", None)
    if not weights.flag("symmetric", True):
        raise _lacks(f"asymmetric {kind}")
    if weights.get("actorder", None) in ("group", "dynamic", True):
        raise _lacks(f"{kind} with reordered groups (actorder)")
    if kind == "FP8" and strategy in ("block", "channel"):
        name = "fp8_channel" if strategy == "channel" else fp8_blocks(weights.get("block_structure"))
    elif kind in ("INT4", "FP4") and strategy in ("group", None) and size == 32:
        name = "int4" if kind == "INT4" else "mxfp4"
    elif kind == "FP4" and size == 16:
        raise _lacks("NVFP4")
    else:
        raise _lacks(f"{kind} in groups of {size}" if size else f"{kind} with one scale a {strategy}")
    if not group.has("input_activations"):
        return Scheme(name)
    inputs = _section("input_activations", group.get("input_activations"))
    dynamic = inputs.get("dynamic", False) is True
    if not (kind == _number_type(inputs) == "FP8" and dynamic):
        raise _lacks(f"{kind} with {'dynamic' if dynamic else 'static'} {_number_type(inputs)} activations")
    return Scheme(name, "fp8")


def _number_type(config: Config) -> str:
    return f"{'FP' if config.choice('type', ('int', 'float'), 'int') == 'float' else 'INT'}{config.integer('num_bits')}"


_METHODS = {"fp8": _fp8, "mxfp4": _mxfp4, "compressed-tensors": _compressed_tensors, OWN_METHOD: _own}
