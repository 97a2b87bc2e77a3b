"""moec compiles Mixture-of-Experts layers to tuned kernels, packaged as torch ops."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moec.errors import MoecError as MoecError
    from moec.nn.moe import MoE as MoE
    from moec.runtime.compiled import compile as compile
    from moec.spec import LayerSpec as LayerSpec

# Imported on first use: torch takes seconds to load, and the command line often does without it.
_HOMES = {
    "LayerSpec": "moec.spec",
    "MoE": "moec.nn.moe",
    "MoecError": "moec.errors",
    "compile": "moec.runtime.compiled",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'moec' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
