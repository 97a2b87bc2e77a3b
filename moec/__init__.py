"""moec compiles Mixture-of-Experts layers to tuned kernels, packaged as torch ops."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from moec.integrations.imports import when_imported as _when_imported
from moec.integrations.transformers import register as _register

if TYPE_CHECKING:
    from moec.errors import MoecError as MoecError
    from moec.integrations.transformers.patch import patch as patch
    from moec.integrations.transformers.patch import unpatch as unpatch
    from moec.nn.moe import MoE as MoE
    from moec.runtime.compiled import compile as compile
    from moec.runtime.warmup import warmup as warmup
    from moec.spec import LayerSpec as LayerSpec
    from moec.tuning.tune import tune as tune

# Imported on first use: torch takes seconds to load, and the command line often does without it.
_HOMES = {
    "LayerSpec": "moec.spec",
    "MoE": "moec.nn.moe",
    "MoecError": "moec.errors",
    "compile": "moec.runtime.compiled",
    "patch": "moec.integrations.transformers.patch",
    "tune": "moec.tuning.tune",
    "unpatch": "moec.integrations.transformers.patch",
    "warmup": "moec.runtime.warmup",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'moec' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})


_when_imported("transformers.modeling_utils", _register)
