"""From what a model's config and the files beside it say of quantisation, to the formats of one layer's experts.

Nothing is guessed: whatever speaks of quantisation and is not understood is refused by name.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import product
from typing import Any

from moec.errors import SpecError
from moec.ir.dtype import F8
from moec.ir.formats import FORMATS
from moec.spec import checks
from moec.spec.config import Config
from moec.spec.quantizers import METHODS, Module, Rule, Scheme, lacks, section

# A config names modules as its checkpoint does, or as transformers does. These are the spellings in use.
BLOCKS = ("mlp", "block_sparse_moe", "ffn", "feed_forward", "mixer", "moe")
SHARED = ("shared_experts", "shared_expert")
PROJECTIONS = {"gate": ("gate_proj", "w1"), "up": ("up_proj", "w3"), "down": ("down_proj", "w2")}
_ROOTS = ("model.", "language_model.model.", "model.language_model.", "backbone.", "")
_NUMBERED = ("mixtral", "minimax", "minimax_m2", "minimax_m3_vl", "phimoe", "deepseek_v4", "lfm2_moe", "kimi_k3")  # w1

# The files in which quantisers describe their work, and the method of one that names none.
FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": None,
}
FILES_KEY = "files beside config.json"
_KEYS = ("quantization_config", "compression_config")  # the second is compressed-tensors' older name


def is_fp8(name: str) -> bool:
    return name in FORMATS and FORMATS[name].dtype == F8


def with_files(model: Any, listing: Iterable[str] | None, load: Callable[[str], Any]) -> Any:
    """A parsed config.json, with the files beside it that speak of quantisation.

    `load` parses a file, or gives None for one that is absent. With no `listing`, as on the hub, each look-up is a
    request, so the known files are tried only if the config itself is silent.
    """
    if not isinstance(model, Mapping):
        return model
    if listing is None:
        listing = () if any(key in _merged(model) for key in _KEYS) else FILES
    names = sorted(name for name in listing if re.fullmatch(r"[^.].*\.json", name) and "quant" in name.lower())
    files: dict[str, Any] = {
        name: load(name) if name in FILES else {} for name in names if not name.endswith(".index.json")
    }
    return {**model, FILES_KEY: {name: values for name, values in files.items() if values is not None}}


def without_quantization(model: Mapping[str, Any]) -> dict[str, Any]:
    plain = {key: value for key, value in model.items() if key not in (*_KEYS, FILES_KEY)}
    text = plain.get("text_config")
    return plain | {"text_config": without_quantization(text)} if isinstance(text, Mapping) else plain


class Quantization:
    """All that a whole model's config says of its quantisation."""

    def __init__(self, model: Mapping[str, Any]) -> None:
        merged = _merged(model)
        self._model_type = model.get("model_type")
        self._sections = dict(_sections(merged))
        self._rules: dict[str, Rule] = {}
        for place, (name, config) in self._sections.items():
            if name not in METHODS:
                raise lacks(f"{config.get('quant_algo')} ({name})" if config.has("quant_algo") else name)
            self._rules[place] = METHODS[name](config, Config(merged))
        self.method = next((name for name, _ in self._sections.values()), None)

    def scheme(self, module: Module) -> Scheme:
        """Where several places describe the model, those that quantise this module must agree."""
        found = {place: scheme for place, rule in self._rules.items() if (scheme := rule(module)).weights != "model"}
        if len({scheme.weights for scheme in found.values()}) > 1:
            raise SpecError(
                " and ".join(f"{place} says {it.weights}" for place, it in found.items()) + " of its weights"
            )
        return next(iter(found.values()), Scheme())

    def fields(self, layer: int, shared: bool, gated: bool = True) -> dict[str, str]:
        """The spec's `weights`, `shared_weights` and `activations`."""
        if not self._rules:
            return {}
        routed = self.of_experts(layer, True, gated)
        other = self.of_experts(layer, False, gated) if shared else Scheme()
        products = {scheme.activations for scheme in (routed, other) if is_fp8(scheme.weights)}
        activations = "fp8" if products == {"fp8"} else "model"
        return dict(weights=routed.weights, shared_weights=other.weights, activations=activations)

    def of_experts(self, layer: int, routed: bool, gated: bool = True) -> Scheme:
        """The one scheme of a layer's routed experts, or of its shared expert."""
        spellings = [names for role, names in PROJECTIONS.items() if gated or role != "gate"]
        schemes = self._schemes(layer, routed, [names if self._numbered() else names[:1] for names in spellings])
        if len(schemes) > 1 and self._numbered():  # a pattern for the router, such as "gate", has met `gate_proj`
            numbered = self._schemes(layer, routed, [names[1:] for names in spellings])
            schemes = numbered if len(numbered) == 1 and Scheme() not in numbered else schemes
        if len(schemes) > 1:
            raise lacks(f"a mix of {' and '.join(sorted({it.weights for it in schemes}))} within a layer's experts")
        if (scheme := schemes.pop()).weights not in ("model", *FORMATS):
            raise lacks(scheme.weights)
        return scheme

    def _numbered(self) -> bool:
        return str(self._model_type).removesuffix("_text") in _NUMBERED

    def _schemes(self, layer: int, routed: bool, projections: list[tuple[str, ...]]) -> set[Scheme]:
        layers = [f"{root}layers.{layer}" for root in _ROOTS]
        blocks = [*(f"{at}.{block}" for at, block in product(layers, BLOCKS)), *layers]  # Gemma 4 has no block
        step = str(self._model_type).startswith("step3")  # its block holds the stacks, beside the shared expert
        if routed:
            pools = [f"{block}.experts" for block in blocks] + [f"{at}.moe" for at in layers if step]
            owners = [[f"{it}.{expert}" if it.endswith("s") else it for it in pools] for expert in self._named(layer)]
        else:
            pools, owners = [], [[f"{block}.{name}" for block, name in product(blocks, (*SHARED, "share_expert"))]]
        return {
            self.scheme(Module([f"{owner}.{name}" for owner, name in product(each, names)], pools, layer))
            for each, names in product(owners, projections)
        }

    def _named(self, layer: int) -> list[int]:
        """The first expert, and some that the config singles out: a list may spare those alone."""
        text = json.dumps([config.values for _, config in self._sections.values()], default=str)
        named = re.findall(rf'(?:layers\W+{layer}\W|"re:)[^"]{{0,200}}?experts\W+(\d{{1,4}})', text)
        found = sorted({0, *map(int, named)})
        return sorted({*found[:8], *found[-8:]})


def _merged(model: Mapping[str, Any]) -> dict[str, Any]:
    """A multimodal model keeps these keys beside its language model's, or among them."""
    parts = [part for part in (model.get("text_config"), model) if isinstance(part, Mapping)]
    return {key: value for part in parts for key, value in part.items() if value}


def _sections(merged: Mapping[str, Any]) -> Iterable[tuple[str, tuple[str, Config]]]:
    """Each place that describes the quantisation, with its method and its keys."""
    for key in merged:
        if re.search("quant(?!ile|izers)", str(key).lower()) and key not in (*_KEYS, "_pre_quantization_dtype"):
            raise lacks(f"its config's key {key} describes")
    for place, values in ({key: merged[key] for key in _KEYS if key in merged} | merged.get(FILES_KEY, {})).items():
        if place not in (*_KEYS, *FILES):
            raise lacks(f"the file {place} describes")
        config = section(place, values)
        if isinstance(inner := config.values.get("quantization"), Mapping):  # ModelOpt's own layout
            config = Config({**config.values, **inner, "quantization": None})
        usual = "modelopt" if "quant_algo" in config.values else FILES.get(place)
        if not (name := config.values.get("quant_method") or usual):
            raise SpecError(f"{place} has no quant_method, and moec does not guess a format")
        yield place, (checks.string("quant_method", name).lower(), config)
