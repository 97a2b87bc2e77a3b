"""Which layers of a model are MoE layers. Each function gives one kind for each layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import Enum, auto

from moec.errors import SpecError
from moec.spec import checks
from moec.spec.config import Config

MAX_LAYERS = 2**16


class Kind(Enum):
    DENSE = auto()
    ROUTED = auto()
    HASH = auto()


_DENSE_OR_SPARSE = {"dense": Kind.DENSE, "sparse": Kind.ROUTED}


def _depth(config: Config, key: str = "num_hidden_layers") -> int:
    return checks.integer(key, config.get(key), 1, MAX_LAYERS)


def _where(config: Config, routed: Callable[[int], object]) -> list[Kind]:
    return [Kind.ROUTED if routed(layer) else Kind.DENSE for layer in range(_depth(config))]


def entries(config: Config, key: str) -> list[object]:
    """A list with an entry for each layer. Further entries are for multi-token prediction."""
    found, depth = config.sequence(key), _depth(config)
    if len(found) < depth:
        raise SpecError(f"{key} has {len(found)} entries for {depth} layers")
    return found[:depth]


def _listed(config: Config, kinds: Mapping[str, Kind]) -> list[Kind]:
    return [kinds[checks.choice("mlp_layer_types entry", name, kinds)] for name in entries(config, "mlp_layer_types")]


def every(config: Config) -> list[Kind]:
    return [Kind.ROUTED] * _depth(config)


def dense_first(config: Config, default: int, key: str = "first_k_dense_replace") -> list[Kind]:
    config.expect(moe_layer_freq=1)
    dense = config.integer(key, default, low=0)
    return _where(config, lambda layer: layer >= dense)


def deepseek_v32(config: Config) -> list[Kind]:
    return _listed(config, _DENSE_OR_SPARSE) if config.has("mlp_layer_types") else dense_first(config, 3)


def deepseek_v4(config: Config) -> list[Kind]:
    if config.has("mlp_layer_types"):
        return _listed(config, {"moe": Kind.ROUTED, "hash_moe": Kind.HASH})
    hashed = config.integer("num_hash_layers", 3, low=0)
    return [Kind.HASH if layer < hashed else Kind.ROUTED for layer in range(_depth(config))]


def llama4(config: Config) -> list[Kind]:
    if config.has("moe_layers"):
        return _where(config, config.indices("moe_layers").__contains__)
    step = config.integer("interleave_moe_layer_step", 1)
    return _where(config, lambda layer: (layer + 1) % step == 0)


def qwen(config: Config) -> list[Kind]:
    dense = config.indices("mlp_only_layers") if config.has("mlp_only_layers") else set()
    step = config.integer("decoder_sparse_step", 1)
    return _where(config, lambda layer: layer not in dense and (layer + 1) % step == 0)


def marked(config: Config, dense: int = 0) -> list[Kind]:
    """By a list, or else all but the first `dense`."""
    if config.has("mlp_layer_types"):
        return _listed(config, _DENSE_OR_SPARSE)
    if not config.has("moe_layer_freq"):
        return _where(config, lambda layer: layer >= dense)
    marks = [checks.integer("an entry of moe_layer_freq", mark, 0, 1) for mark in entries(config, "moe_layer_freq")]
    return _where(config, marks.__getitem__)


def step(config: Config) -> list[Kind]:
    if config.has("mlp_layer_types") or not config.has("moe_layers_enum"):
        return marked(config, config.integer("first_k_dense_replace", 3, low=0))
    listed = config.get("moe_layers_enum")
    names = listed.split(",") if isinstance(listed, str) else config.sequence("moe_layers_enum")
    routed = {str(name).strip() for name in names}
    return _where(config, lambda layer: str(layer) in routed)


def nemotron_h(config: Config) -> list[Kind]:
    if config.has("layers_block_type"):
        routed = [block == "moe" for block in config.sequence("layers_block_type")]
    else:
        key = "hybrid_override_pattern"
        routed = [letter == "E" for letter in checks.string(key, config.get(key))]
    return [Kind.ROUTED if mark else Kind.DENSE for mark in routed]


def gemma4(config: Config) -> list[Kind]:
    enabled = config.flag("enable_moe_block", False)
    return _where(config, lambda layer: enabled)


def ernie(config: Config) -> list[Kind]:
    first = config.integer("moe_layer_start_index", 1, low=0)
    last = config.integer("moe_layer_end_index", -1, low=-1)
    step = config.integer("moe_layer_interval", 1)
    return _where(config, lambda layer: (layer + 1) % step == 0 and first <= layer and (layer <= last or last == -1))


def longcat(config: Config) -> list[Kind]:
    return [Kind.ROUTED] * _depth(config, "num_layers")


def jamba(config: Config) -> list[Kind]:
    period, offset = config.integer("expert_layer_period", 2), config.integer("expert_layer_offset", 1, low=0)
    experts = config.integer(config.spelling("num_experts", "num_local_experts"))
    return _where(config, lambda layer: experts > 1 and layer % period == offset)
