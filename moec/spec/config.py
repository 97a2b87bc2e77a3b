"""Typed reading of a model's config, with messages that use the config's own key names."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from moec.errors import SpecError
from moec.spec import checks

_REQUIRED: Any = object()
_MAX_COUNT = 2**31

# transformers' names for activation functions, as expressions in x.
_ACTIVATIONS = {
    "silu": "silu({x})",
    "swish": "silu({x})",
    "gelu": "gelu({x})",
    "gelu_python": "gelu({x})",
    "gelu_new": "gelu_tanh({x})",
    "gelu_pytorch_tanh": "gelu_tanh({x})",
    "quick_gelu": "{x} * sigmoid(1.702 * {x})",
    "relu": "relu({x})",
    "relu2": "square(relu({x}))",
    "sigmoid": "sigmoid({x})",
    "tanh": "tanh({x})",
}


class Config:
    """A key that is absent takes the default that the caller gives, and is refused if there is none."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def has(self, key: str) -> bool:
        """Whether the key is there, and not null."""
        return self.get(key, None) is not None

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        if key in self.values:
            return self.values[key]
        hint = self._misspelling(key)
        if default is _REQUIRED:
            raise SpecError(f"the config lacks {key}{hint}")
        if hint:  # transformers ignores such a key too, so the model may well mean the default
            warnings.warn(f"the config lacks {key}, so it takes its default{hint}", stacklevel=1)
        return default

    def _misspelling(self, key: str) -> str:
        """Asks about a key that differs from this one only in case, or by about a letter."""
        alike = {name.lower(): name for name in map(str, self.values) if abs(len(name) - len(key)) <= 1}
        close = difflib.get_close_matches(key, alike, 1, 0.94)
        return f"; is {checks.show(alike[close[0]])} a misspelling of it?" if close else ""

    def spelling(self, *keys: str) -> str:
        """The one in use, of keys that transformers takes to mean the same."""
        given = [key for key in keys if self.values.get(key) is not None]
        if any(self.values[key] != self.values[given[0]] for key in given[1:]):
            raise SpecError(f"{' and '.join(given)} mean the same, but differ")
        return (given or keys)[0]

    def integer(self, key: str, default: int = _REQUIRED, low: int = 1) -> int:
        return checks.integer(key, self.get(key, default), low, _MAX_COUNT)

    def number(self, key: str, default: float = _REQUIRED) -> float:
        return checks.number(key, self.get(key, default))

    def flag(self, key: str, default: bool = _REQUIRED) -> bool:
        return checks.flag(key, self.get(key, default))

    def choice(self, key: str, known: Collection[str], default: str = _REQUIRED) -> str:
        return checks.choice(key, self.get(key, default), known)

    def sequence(self, key: str) -> list[Any]:
        value = self.get(key)
        if not isinstance(value, list | tuple):
            raise SpecError(f"{key} must be a list, not {checks.show(value)}")
        return list(value)

    def indices(self, key: str) -> set[int]:
        return {checks.integer(f"an entry of {key}", index, 0, _MAX_COUNT) for index in self.sequence(key)}

    def activation(self, x: str, key: str = "hidden_act", default: str = "silu") -> str:
        """The function that a key names, applied to the expression `x`."""
        return _ACTIVATIONS[self.choice(key, _ACTIVATIONS, default)].format(x=x)

    def expect(self, **usual: Any) -> None:
        """Refuse any other value of keys whose other values moec has no certain meaning for."""
        for key, value in usual.items():
            if self.has(key) and self.values[key] != value:
                raise SpecError(
                    f"{key} = {checks.show(self.values[key])} is not supported in this model family, only {value!r}"
                )
