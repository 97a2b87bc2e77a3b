"""`LayerSpec`: what one MoE layer computes, apart from its weights, dtypes and device."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from moec.errors import SpecError
from moec.ir.dtype import F32
from moec.ir.expr import Expr, Var, walk
from moec.ir.formats import FORMATS
from moec.spec import checks, families, sources
from moec.spec.expression import parse
from moec.spec.quantization import is_fp8

MAX_WIDTH = 2**17
MAX_CHOICES = 2048
MAX_TOP_K = 32
MAX_VOCABULARY = 2**24

# Softmax reads the whole row, so no scalar expression spells it.
_SCORES = {"softmax": None, "sigmoid": "sigmoid(logit)", "sqrtsoftplus": "sqrt(softplus(logit))"}
_RANGES = {
    "hidden": (1, MAX_WIDTH),
    "intermediate": (1, MAX_WIDTH),
    "experts": (1, MAX_CHOICES),
    "top_k": (1, MAX_TOP_K),
    "shared": (0, MAX_WIDTH),
    "latent": (0, MAX_WIDTH),
    "identity_experts": (0, MAX_CHOICES),
}
_OPTIONS = {
    "select": ("scores", "logits", "hash"),
    "epsilon_mode": ("add", "floor"),
    "weight_on": ("output", "input"),
    "weights": ("model", *FORMATS),
    "shared_weights": ("model", *FORMATS),
    "activations": ("model", "fp8"),
}


@dataclass(frozen=True)
class LayerSpec:
    """One MoE layer. Every instance is valid: the constructor raises `SpecError` otherwise."""

    hidden: int
    intermediate: int
    experts: int
    top_k: int
    score: str = "softmax"  # "sigmoid", "sqrtsoftplus", or an expression in `logit`
    select: Literal["scores", "logits", "hash"] = "scores"  # what top-k ranks; "hash" reads hash_table[token_ids]
    router_bias: bool = False  # part of the logits
    selection_bias: bool = False  # added to what top-k ranks, and never to the gates
    groups: tuple[int, int] | tuple[int, int, int] | None = None  # (count, kept), or (count, kept, best)
    normalize: bool = True
    epsilon: float = 1e-20
    epsilon_mode: Literal["add", "floor"] = "add"  # divide by sum + epsilon, or by max(sum, epsilon)
    scale: float = 1.0
    expert_scale: bool = False  # a learned vector, one entry an expert, multiplies the gates
    weight_on: Literal["output", "input"] = "output"
    activation: str = "silu(g) * u"  # in `u` alone for an ungated expert
    expert_bias: bool = False
    shared: int = 0  # the shared expert's width
    shared_gate: bool = False
    shared_activation: str | None = None  # None: the same as `activation`
    identity_experts: int = 0  # further choices for the router, which return their input
    router_input: bool = False  # the router reads a tensor of its own
    weights: str = "model"  # the format of the routed experts' packed weights; "model" is none
    shared_weights: str = "model"
    activations: Literal["model", "fp8"] = "model"  # "fp8": on Hopper, FP8 weights take FP8 products
    latent: int = 0  # the width that tokens are projected to for the routed experts, and back from
    latent_norm: bool = False  # an RMS norm with a weight, of the experts' sum, before it is projected back
    latent_epsilon: float = 1e-5  # that norm's
    # The rows that a new hash table gets. The op takes a table of any height, so this sets no two layers apart.
    vocabulary: int | None = dataclasses.field(default=None, compare=False)

    def __post_init__(self) -> None:
        for name in ("score", "activation", "shared_activation"):
            if callable(function := getattr(self, name)):
                from moec.tracing.scalar import activation_text, expression_text  # which imports torch

                text = expression_text(function, ["logit"]) if name == "score" else activation_text(function)
                object.__setattr__(self, name, text)
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if name in _RANGES:
                object.__setattr__(self, name, checks.integer(name, value, *_RANGES[name]))
            elif name in _OPTIONS:
                checks.choice(name, value, _OPTIONS[name])
            elif isinstance(field.default, bool):
                checks.flag(name, value)
            elif isinstance(field.default, float):
                object.__setattr__(self, name, checks.number(name, value))
        self._check_router()
        if self.groups is not None:
            object.__setattr__(self, "groups", self._checked_groups())
        self._check_experts()
        self._check_formats()

    def _check_router(self) -> None:
        if self.choices > MAX_CHOICES:
            raise SpecError(f"experts + identity_experts is {self.choices}, and the limit is {MAX_CHOICES}")
        if self.top_k > self.choices:
            raise SpecError(f"top_k is {self.top_k}, but the router has only {self.choices} experts to choose from")
        if self.epsilon < 0:
            raise SpecError(f"epsilon must not be negative, but is {self.epsilon}")
        if self.select == "hash" and (self.selection_bias or self.groups is not None):
            raise SpecError('select="hash" ranks nothing, so it takes neither selection_bias nor groups')
        if self.vocabulary is not None:
            object.__setattr__(self, "vocabulary", checks.integer("vocabulary", self.vocabulary, 1, MAX_VOCABULARY))
        if checks.string("score", self.score).isidentifier() and self.score != "logit":
            checks.choice("score", self.score, _SCORES)
        elif "logit" not in _variables("score", self.score, ("logit",)):
            raise SpecError(f"score {checks.show(self.score)} must use `logit`")

    def _checked_groups(self) -> tuple[int, ...]:
        if not isinstance(self.groups, tuple | list) or len(self.groups) not in (2, 3):
            raise SpecError(f"groups must be (count, kept) or (count, kept, best), not {checks.show(self.groups)}")
        count, kept, best = (*self.groups, 2)[:3]
        count = checks.integer("groups: count", count, 1, self.choices)
        size, rest = divmod(self.choices, count)
        if rest:
            raise SpecError(f"groups: {count} groups do not divide the router's {self.choices} experts")
        kept = checks.integer("groups: kept", kept, 1, count)
        best = checks.integer("groups: best (how many of a group's scores rank it)", best, 1, size)
        if kept * size < self.top_k:
            raise SpecError(f"groups: {kept} kept groups of {size} hold fewer than top_k = {self.top_k} experts")
        return (count, kept) if best == 2 else (count, kept, best)

    def _check_experts(self) -> None:
        if self.latent_norm and not self.latent:
            raise SpecError("latent_norm needs a latent projection, but its width, latent, is 0")
        if self.latent_epsilon < 0:
            raise SpecError(f"latent_epsilon must not be negative, but is {self.latent_epsilon}")
        if not self.shared and (self.shared_gate or self.shared_activation is not None):
            raise SpecError("shared_gate and shared_activation need a shared expert, but its width, shared, is 0")
        for name, text in (("activation", self.activation), ("shared_activation", self._shared_text)):
            if "u" not in _variables(name, checks.string(name, text), ("g", "u")):
                raise SpecError(f"{name} {checks.show(text)} must use `u`, as in 'silu(g) * u' or 'relu(u)'")

    def _check_formats(self) -> None:
        if not self.shared:
            object.__setattr__(self, "shared_weights", "model")
        routed = "latent" if self.latent else "hidden", "intermediate"
        for name, sizes in ((self.weights, routed), (self.shared_weights, ("hidden", "shared"))):
            for size in sizes if name in FORMATS and FORMATS[name].per_byte > 1 else ():
                if getattr(self, size) % (group := FORMATS[name].block[1]):
                    raise SpecError(
                        f"{name} packs groups of {group}, which do not divide {size}, {getattr(self, size)}"
                    )
        if self.activations == "fp8" and not (is_fp8(self.weights) or is_fp8(self.shared_weights)):
            raise SpecError('activations="fp8" needs FP8 weights; `spec.quantized(format)` changes them together')

    @property
    def scales(self) -> tuple[str, ...]:
        """The keywords that packed weights add to a call: their scales, and any zero points."""
        weights = dict.fromkeys(("gate_up" if self.gated else "up", "down"), self.weights)
        weights |= dict.fromkeys(
            ("shared_gate_up" if self.shared_gated else "shared_up", "shared_down"), self.shared_weights
        )
        return tuple(
            name + part.suffix for name, form in weights.items() if form in FORMATS for part in FORMATS[form].parts
        )

    def quantized(self, weights: str, activations: str | None = None) -> LayerSpec:
        """With every expert in this format, or unquantised for "model". FP8 keeps the spec's kind of products."""
        activations = activations or (self.activations if is_fp8(weights) else "model")
        return self.replace(weights=weights, shared_weights=weights, activations=activations)

    @property
    def choices(self) -> int:
        """The router's width."""
        return self.experts + self.identity_experts

    @property
    def routed_width(self) -> int:
        """That of what a routed expert reads and writes."""
        return self.latent or self.hidden

    @property
    def group_rule(self) -> tuple[int, int, int] | None:
        """(count, kept, best): of `count` groups, keep the `kept` whose `best` highest values sum highest."""
        return (*self.groups, 2) if self.groups is not None and len(self.groups) == 2 else self.groups

    @property
    def gated(self) -> bool:
        """Whether a routed expert has a `g` projection."""
        return "g" in _variables("activation", self.activation, ("g", "u"))

    @property
    def shared_gated(self) -> bool:
        """Whether the shared expert's activation reads `g`. Not to be confused with `shared_gate`."""
        return "g" in _variables("shared_activation", self._shared_text, ("g", "u"))

    @property
    def _shared_text(self) -> str:
        return self.activation if self.shared_activation is None else self.shared_activation

    def score_expr(self, logit: Expr) -> Expr | None:
        """An expert's score, or None for softmax."""
        text = _SCORES.get(self.score, self.score)
        return None if text is None else parse(text, {"logit": logit})

    def activation_expr(self, g: Expr, u: Expr) -> Expr:
        return parse(self.activation, {"g": g, "u": u})

    def shared_activation_expr(self, g: Expr, u: Expr) -> Expr:
        return parse(self._shared_text, {"g": g, "u": u})

    def replace(self, **changes: Any) -> LayerSpec:
        return self._from_fields({**self.to_dict(), **changes})

    def shrunk(self) -> LayerSpec:
        """The same semantics at a size that the simulator runs quickly."""
        experts, identity, groups = self.experts, self.identity_experts, self.groups
        if self.choices > 16:
            identity = identity and min(max(16 * identity // self.choices, 1), 12)
            experts = 16 - identity
            if self.group_rule:
                # Keeping at most two groups for up to four slots leaves the rule something to forbid.
                count, kept, best = self.group_rule
                small = 4 if count >= 4 else min(count, 2)
                groups = (small, small if kept == count else min(kept, small // 2), min(best, 3))
        group = max(64, FORMATS[self.weights].block[1] or 0) if self.weights.startswith("int4") else 64
        return self.replace(
            hidden=min(self.hidden, 128),
            intermediate=min(self.intermediate, group),
            latent=min(self.latent, group),
            shared=min(self.shared, 128),
            top_k=min(self.top_k, 4),
            experts=experts,
            identity_experts=identity,
            groups=groups,
        )

    def shard(self, count: int) -> LayerSpec:
        """One of `count` tensor-parallel shards: the whole router, and a share of each expert's width.

        The share is rounded up, to a multiple of 32 where blocks run along it, and the last shards end in zeros.
        """
        if checks.integer("the number of shards", count, 1, self.intermediate) == 1:
            return self
        if self.identity_experts:
            raise SpecError("a layer with identity_experts has no shards, as every shard would add their output")
        if self.latent_norm:
            raise SpecError("a layer with latent_norm has no shards, as the norm needs the sum of them all")
        intermediate, weights = _share(self.intermediate, self.weights, count)
        shared, shared_weights = _share(self.shared, self.shared_weights, count)
        return self.replace(intermediate=intermediate, weights=weights, shared=shared, shared_weights=shared_weights)

    def to_dict(self) -> dict[str, Any]:
        """Every field, so that `LayerSpec(**spec.to_dict()) == spec`."""
        return dataclasses.asdict(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the spec as a .toml file. A reader sees the old file or the new one, and never a part."""
        sources.write_spec(path, self.to_dict())

    @classmethod
    def load(cls, source: str | os.PathLike[str], layer: int | None = None, weights: str | None = None) -> LayerSpec:
        """A preset, config.json, model folder, hub id or .toml file. The other arguments are `from_config`'s."""
        try:
            return cls._in_format(sources.read(source, layer, weights is not None), weights)
        except SpecError as error:
            raise SpecError(f"{sources.label(source)}: {error}") from error.__cause__

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any] | Any, layer: int | None = None, weights: str | None = None
    ) -> LayerSpec:
        """Layer `layer` of a transformers config or parsed config.json; by default, its ordinary MoE layer.

        `weights` names a format in place of the config's own, which may then be one that moec lacks.
        """
        return cls._in_format(families.read(config, layer, weights is not None), weights)

    @classmethod
    def _in_format(cls, values: Mapping[str, Any], weights: str | None) -> LayerSpec:
        # Asking for the published format changes nothing, so a shared expert keeps a format of its own.
        if weights is None or (weights != "model" and weights == values.get("weights")):
            return cls._from_fields(values)
        activations = values.get("activations", "model") if is_fp8(checks.string("weights", weights)) else "model"
        return cls._from_fields({**values, "weights": weights, "shared_weights": weights, "activations": activations})

    @classmethod
    def _from_fields(cls, values: Mapping[str, Any]) -> LayerSpec:
        fields = {field.name: field for field in dataclasses.fields(cls)}
        for name in values:
            checks.choice("field", name, fields)
        missing = [name for name in fields if fields[name].default is dataclasses.MISSING and name not in values]
        if missing:
            raise SpecError(f"the spec lacks {', '.join(missing)}")
        return cls(**values)


def _share(width: int, weights: str, count: int) -> tuple[int, str]:
    """A shard's width, and the format in which each shard starts at the edge of a block."""
    share = -(-width // count)
    if weights == "model" or FORMATS[weights].block[1] is None:
        return share, weights
    share += -share % 32
    fitting = [
        form
        for form in FORMATS.values()
        if form.refines(FORMATS[weights]) and not any(side is None or share % side for side in form.block)
    ]
    return share, min(fitting, key=lambda form: form.bytes).name


@lru_cache(maxsize=256)
def _variables(field: str, text: str, names: tuple[str, ...]) -> frozenset[str]:
    """Those of `names` that a field's expression uses."""
    try:
        expr = parse(text, {name: Var(name, F32) for name in names})
    except SpecError as error:
        raise SpecError(f"{field} {checks.show(text)}: {error}") from None
    return frozenset(node.name for node in walk(expr) if isinstance(node, Var))
