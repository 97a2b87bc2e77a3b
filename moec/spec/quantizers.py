"""Each quantiser's section of a config, as a rule from a module to its scheme.

A rule matches names as its own library does, since the same entry of an ignore list means different things in each.
"""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from moec.errors import SpecError
from moec.ir.dtype import F8
from moec.ir.formats import FORMATS
from moec.spec import checks
from moec.spec.config import Config

OWN_METHOD, OWN_VERSION = "moec", 1  # what `save_pretrained` writes for a model whose experts moec has packed
INT8 = "INT8"  # symmetric. No kernel reads it, but a matrix outside the experts can be decoded from it


class Scheme(NamedTuple):
    weights: str = "model"
    activations: str = "model"
    packing: str = ""  # "gptq", "gptq_v2" or "awq", where codes are not stored row by row


class Module(NamedTuple):
    """A linear layer of the model, under each name that it may have."""

    names: Sequence[str]
    pool: Sequence[str] = ()  # for a routed expert's projection, the names of the module that holds all the experts
    layer: int | None = None


Rule = Callable[[Module], Scheme]


def lacks(what: str) -> SpecError:
    return SpecError(
        f"its weights are quantised as {checks.show(what)}, which moec lacks; it has {', '.join(FORMATS)}. "
        'For the same layer in one of those, or unquantised, pass weights="model" or the format (--weights)'
    )


def section(name: str, values: Any) -> Config:
    values = values.to_dict() if hasattr(values, "to_dict") else values
    if not isinstance(values, Mapping):
        raise SpecError(f"{name} must be a JSON object, not {checks.show(values)}")
    return Config(values)


def _only(config: Config, method: str, known: str) -> None:
    """Refuse a key that is set, and is neither read nor known to leave the stored weights' meaning alone."""
    for key, value in config.values.items():
        if value and key not in ("quant_method", *known.split()):
            raise lacks(f"{method} with {key} = {checks.show(value)}")


def _listed(config: Config, *keys: str) -> list[str]:
    return [checks.string(f"an entry of {key}", it) for key in filter(config.has, keys) for it in config.sequence(key)]


def _matcher(patterns: Iterable[str]) -> Callable[[Iterable[str]], bool]:
    """Whether one of the regular expressions matches the start of one of the names."""
    compiled = []
    for pattern in patterns:
        try:
            compiled.append(re.compile(pattern))
        except (re.error, RecursionError, OverflowError) as error:
            raise SpecError(f"the config has the invalid pattern {checks.show(pattern)}: {error}") from None
    return lambda names: any(pattern.match(name) for name in names for pattern in compiled)


def _unconverted(config: Config) -> Callable[[Module], bool]:
    """transformers' rule: an entry is a regular expression for a module or a parent of it, or the end of its name."""
    entries = _listed(config, "modules_to_not_convert", "ignored_layers")
    # A last dot is taken as written, lest "layers.3." spare layer 30.
    starts = _matcher(rf"(?:{entry.removesuffix('.')})(?=\.|$)" for entry in entries)
    return lambda it: starts(it.names) or any(name.endswith(tuple(entries)) for name in (*it.names, *it.pool))


def fp8_blocks(size: Any) -> str:
    if size is None:
        return "fp8_tensor"
    for form in FORMATS.values():
        if form.dtype == F8 and all(form.block) and size in (form.block, list(form.block)):
            return form.name
    raise lacks(f"FP8 in blocks of {checks.show(size)}")


def _int4(group: Any, symmetric: bool) -> str:
    if group not in (32, 64, 128):
        raise lacks(f"INT4 in groups of {group}" if group not in (None, -1) else "INT4 with one scale a channel")
    return ("int4" if group == 32 else f"int4_{int(group)}") + ("" if symmetric else "_zp")


_MODELOPT_KEYS = """quant_algo quantized_layers group_size ignore exclude_modules config_groups producer
    kv_cache_quant_algo kv_cache_scheme"""


def _fp8(config: Config, model: Config) -> Rule:
    # ModelOpt may requantise some modules of an FP8 model, and then adds its own keys.
    overlaid = config.has("quantized_layers")
    known = """fmt activation_scheme weight_block_size scale_fmt expert_dtype moe_quant_algo modules_to_not_convert
        ignored_layers modules_to_convert dequantize kv_cache_scheme """
    _only(config, "fp8", known + (_MODELOPT_KEYS if overlaid else ""))
    if config.has("fmt") and config.get("fmt") not in ("e4m3", "float8_e4m3fn"):
        raise lacks(f"FP8 {config.get('fmt')}")
    if config.has("scale_fmt"):
        config.choice("scale_fmt", ("float", "ue8m0"))
    config.choice("activation_scheme", ("dynamic", "static"), "dynamic")
    blocks = Scheme(fp8_blocks(config.get("weight_block_size", None)), "fp8")
    # DeepSeek-V4 says `fp8` of the whole model, and only these keys tell of its routed experts.
    four = (config if config.has("expert_dtype") else model).choice("expert_dtype", ("fp8", "fp4"), "fp8") == "fp4"
    experts = Scheme("mxfp4") if four else blocks
    if config.has("moe_quant_algo") and not overlaid:
        experts = _algorithm(config, "moe_quant_algo")
    overlay, unconverted = _modelopt_rule(config) if overlaid else None, _unconverted(config)

    def rule(module: Module) -> Scheme:
        if overlay and (scheme := overlay(module)) != Scheme():
            return scheme
        return Scheme() if unconverted(module) else experts if module.pool else blocks

    return rule


def _mxfp4(config: Config, model: Config) -> Rule:
    _only(config, "mxfp4", "modules_to_not_convert dequantize")
    unconverted = _unconverted(config)
    return lambda module: Scheme("mxfp4" if module.pool and not unconverted(module) else "model")


def _own(config: Config, model: Config) -> Rule:
    if (version := config.integer("version")) > OWN_VERSION:
        raise SpecError(f"format version {version} is newer than this moec reads ({OWN_VERSION}): upgrade moec")
    layers = section("layers", config.get("layers")).values

    def rule(module: Module) -> Scheme:
        if not module.pool or str(module.layer) not in layers:
            return Scheme()
        own = section(f"layer {module.layer}", layers[str(module.layer)])
        return Scheme(own.choice("weights", FORMATS), own.choice("activations", ("model", "fp8")))

    return rule


def _algorithm(config: Config, key: str = "quant_algo") -> Scheme:
    name = checks.string(key, config.get(key)).upper()
    if name in ("NVFP4", "W4A16_NVFP4") and config.get("group_size", None) in (None, 16):
        return Scheme("nvfp4")
    if name in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        return Scheme("fp8_tensor" if name == "FP8" else "fp8_channel", "fp8")
    raise lacks(
        f"{name} (modelopt)" + (f" in groups of {config.get('group_size')}" if config.has("group_size") else "")
    )


def _modelopt(config: Config, model: Config) -> Rule:
    _only(config, "modelopt", _MODELOPT_KEYS)
    return _modelopt_rule(config)


def _modelopt_rule(config: Config) -> Rule:
    """An entry is a module's whole name, with wildcards. The experts may be named together."""
    excluded = _matcher(map(fnmatch.translate, _listed(config, "ignore", "exclude_modules")))
    mixed = config.get("quant_algo") == "MIXED_PRECISION"
    layers = section("quantized_layers", config.get("quantized_layers")).values if mixed else {}

    def rule(module: Module) -> Scheme:
        names = (*module.names, *module.pool)
        if config.get("quant_algo") is None or excluded(names):  # with no algorithm, only the cache is quantised
            return Scheme()
        if not mixed:
            return _algorithm(config)
        return next((_algorithm(section(name, layers[name])) for name in names if name in layers), Scheme())

    return rule


def _compressed_tensors(config: Config, model: Config) -> Rule:
    if config.get("transform_config", None):
        raise lacks("rotated weights (transform_config)")
    if config.get("sparsity_config", None):
        section("sparsity_config", config.get("sparsity_config")).expect(format="dense")
    known = "config_groups ignore format kv_cache_scheme quantization_status global_compression_ratio version"
    _only(config, "compressed-tensors", f"{known} sparsity_config")
    groups = section("config_groups", config.get("config_groups")).values
    targets = {
        target: group
        for group in (section(f"config group {checks.show(name)}", group) for name, group in groups.items())
        for target in _listed(group, "targets")
    }
    ignored = _named_by(_listed(config, "ignore"))
    # A whole name comes before a regular expression, and either before a class.
    patterns = [(_named_by([target]), targets[target]) for target in sorted(targets) if target.startswith("re:")]

    def rule(module: Module) -> Scheme:
        found = [targets[name] for name in module.names if name in targets]
        found += [group for matches, group in patterns if matches(module.names)]
        group = next(iter(found), targets.get("Linear"))
        return Scheme() if group is None or not group.has("weights") or ignored(module.names) else _group_scheme(group)

    return rule


def _named_by(entries: list[str]) -> Callable[[Sequence[str]], bool]:
    """compressed-tensors' rule: a module's own whole name or class, or `re:` and a regular expression."""
    whole, matches = set(entries), _matcher(entry[3:] for entry in entries if entry.startswith("re:"))
    return lambda names: not whole.isdisjoint((*names, "Linear")) or matches(names)


def _group_scheme(group: Config) -> Scheme:
    _only(group, "compressed-tensors", "targets weights input_activations format")
    weights = section("weights", group.get("weights"))
    kind, strategy, size = _number_type(weights), weights.get("strategy", None), weights.get("group_size", None)
    known = "type num_bits symmetric strategy group_size block_structure actorder observer observer_kwargs"
    _only(weights, kind, f"{known} scale_dtype zp_dtype")
    symmetric, grouped = weights.flag("symmetric", True), strategy in ("group", "tensor_group", None) and size
    if weights.get("actorder", None) in ("group", "dynamic", True):
        raise lacks(f"{kind} with reordered groups (actorder)")
    if kind == "INT4" and strategy != "tensor_group":
        name = _int4(size if grouped else None, symmetric)
    elif not symmetric:
        raise lacks(f"asymmetric {kind}")
    elif kind == INT8 and strategy != "block":
        return Scheme(INT8)
    elif kind == "FP8" and strategy in ("block", "channel", "tensor"):
        name = fp8_blocks(weights.get("block_structure")) if strategy == "block" else f"fp8_{strategy}"
    elif kind == "FP4" and grouped and size == (16 if strategy == "tensor_group" else 32):
        name = "nvfp4" if size == 16 else "mxfp4"
    else:
        raise lacks(f"{kind} in groups of {size}" if size else f"{kind} with one scale a {strategy}")
    if not group.has("input_activations"):
        return Scheme(name)
    inputs = _number_type(section("input_activations", group.get("input_activations")))
    if inputs != kind or not (kind == "FP8" or name == "nvfp4"):
        raise lacks(f"{kind} with {inputs} activations")
    return Scheme(name, "fp8" if kind == "FP8" else "model")


def _number_type(config: Config) -> str:
    return f"{'FP' if config.choice('type', ('int', 'float'), 'int') == 'float' else 'INT'}{config.integer('num_bits')}"


# How the weights were found, and which kernel their maker preferred. The last line is transformers' own.
_CALIBRATION = """damp_percent damp_auto_increment true_sequential act_group_aware mse meta model_file_base_name
    model_name_or_path lm_head method backend use_exllama disable_exllama exllama_config use_cuda_fp16 do_fuse
    fuse_max_seq_len modules_to_fuse tokenizer dataset model_seqlen block_name_to_quantize batch_size pad_token_id
    module_name_preceding_first_block max_input_length cache_block_outputs"""
_INTEGERS = "bits group_size sym desc_act static_groups format checkpoint_format pack_dtype"


def _integers(config: Config, method: str, symmetric: bool, packing: str) -> Scheme:
    bits = config.get(config.spelling("bits", "w_bit"))
    group = config.get(config.spelling("group_size", "q_group_size"))
    if bits != 4:
        raise lacks(f"INT{bits} ({method})")
    if config.get("desc_act", False) and not config.get("static_groups", False):
        raise lacks(f"INT4 with reordered groups ({method}'s desc_act)")
    config.expect(pack_dtype="int32")
    return Scheme(_int4(group, symmetric), packing=packing)


def _gptq(config: Config, model: Config) -> Rule:
    _only(config, "gptq", f"{_INTEGERS} dynamic modules_in_block_to_quantize {_CALIBRATION}")
    packing = str(config.get("checkpoint_format", None) or config.get("format", None) or "gptq").lower()
    if packing not in ("gptq", "gptq_v2"):
        raise lacks(f"gptq in the layout {packing}")
    # The first entry that matches a module decides: "-:" spares it, and any other changes its settings.
    dynamic = section("dynamic", config.get("dynamic", None) or {}).values
    entries = [
        (_matcher([re.sub("^[-+]:", "", key)]), key.startswith("-:"), section(key, dynamic[key])) for key in dynamic
    ]
    key = "modules_in_block_to_quantize"
    listed = [_listed(Config({key: names}), key) for names in config.sequence(key)] if config.has(key) else []
    ends = tuple(f".{name}" for names in listed for name in names)

    def rule(module: Module) -> Scheme:
        spared, changes = next((entry[1:] for entry in entries if entry[0](module.names)), (False, Config({})))
        if spared or (ends and not any(name.endswith(ends) for name in module.names)):
            return Scheme()
        own = Config({**config.values, **changes.values})
        return _integers(own, "gptq", own.flag("sym", True), packing)

    return rule


def _awq(config: Config, model: Config) -> Rule:
    _only(config, "awq", f"{_INTEGERS} w_bit q_group_size zero_point version modules_to_not_convert {_CALIBRATION}")
    for key in filter(config.has, ("version", "format", "checkpoint_format")):
        if str(config.get(key)).lower() != "gemm":
            raise lacks(f"awq in the layout {config.get(key)}")
    if "llm" in str(config.get("backend", "")).lower():
        raise lacks(f"awq in the layout {config.get('backend')}")
    spared = _listed(config, "modules_to_not_convert")

    def rule(module: Module) -> Scheme:
        if any(entry in name for entry in spared for name in module.names):  # AutoAWQ's rule: any part of the name
            return Scheme()
        return _integers(config, "awq", not config.flag("zero_point", True), "awq")

    return rule


METHODS = {
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "gptq": _gptq,
    "awq": _awq,
    OWN_METHOD: _own,
}
