"""moec compiles Mixture-of-Experts layers to tuned kernels, packaged as torch ops."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from moec.errors import BundleError as BundleError
from moec.errors import CheckpointError as CheckpointError
from moec.errors import ExchangeError as ExchangeError
from moec.errors import InputError as InputError
from moec.errors import IRError as IRError
from moec.errors import MoecError as MoecError
from moec.errors import SimulationError as SimulationError
from moec.errors import SpecError as SpecError
from moec.errors import TargetError as TargetError
from moec.integrations.imports import when_imported as _when_imported
from moec.integrations.transformers import register as _register
from moec.version import VERSION as _VERSION

if TYPE_CHECKING:
    from moec import ops as ops
    from moec.integrations.quantize import quantize as quantize
    from moec.integrations.transformers.patch import patch as patch
    from moec.integrations.transformers.patch import unpatch as unpatch
    from moec.integrations.transformers.pretrained import from_pretrained as from_pretrained
    from moec.nn.balance import aux_loss as aux_loss
    from moec.nn.balance import expert_load as expert_load
    from moec.nn.balance import scale_losses as scale_losses
    from moec.nn.balance import update_bias as update_bias
    from moec.nn.compiled import compile as compile
    from moec.nn.load import count_load as count_load
    from moec.nn.load import routing_agreement as routing_agreement
    from moec.nn.losses import Losses as Losses
    from moec.nn.losses import attach_loss as attach_loss
    from moec.nn.losses import sequence_loss as sequence_loss
    from moec.nn.losses import switch_loss as switch_loss
    from moec.nn.losses import z_loss as z_loss
    from moec.nn.moe import MoE as MoE
    from moec.nn.routers import CapacityMoE as CapacityMoE
    from moec.nn.routers import ExpertChoiceMoE as ExpertChoiceMoE
    from moec.nn.routers import NoisyMoE as NoisyMoE
    from moec.nn.routers import SwitchMoE as SwitchMoE
    from moec.parallel.layer import clip_grad_norm_ as clip_grad_norm_
    from moec.parallel.layer import data_parallel as data_parallel
    from moec.parallel.layer import fixed_exchange as fixed_exchange
    from moec.parallel.placement import Placement as Placement
    from moec.parallel.placement import plan_placement as plan_placement
    from moec.runtime.export import export as export
    from moec.runtime.export import load as load
    from moec.runtime.warmup import warmup as warmup
    from moec.spec import LayerSpec as LayerSpec
    from moec.tuning.tune import tune as tune

__version__ = _VERSION

# Imported on first use: torch takes seconds to load, and the command line often does without it.
_HOMES = {
    "CapacityMoE": "moec.nn.routers",
    "ExpertChoiceMoE": "moec.nn.routers",
    "LayerSpec": "moec.spec",
    "Losses": "moec.nn.losses",
    "MoE": "moec.nn.moe",
    "NoisyMoE": "moec.nn.routers",
    "Placement": "moec.parallel.placement",
    "SwitchMoE": "moec.nn.routers",
    "attach_loss": "moec.nn.losses",
    "aux_loss": "moec.nn.balance",
    "clip_grad_norm_": "moec.parallel.layer",
    "compile": "moec.nn.compiled",
    "count_load": "moec.nn.load",
    "data_parallel": "moec.parallel.layer",
    "expert_load": "moec.nn.balance",
    "export": "moec.runtime.export",
    "fixed_exchange": "moec.parallel.layer",
    "from_pretrained": "moec.integrations.transformers.pretrained",
    "load": "moec.runtime.export",
    "patch": "moec.integrations.transformers.patch",
    "plan_placement": "moec.parallel.placement",
    "quantize": "moec.integrations.quantize",
    "routing_agreement": "moec.nn.load",
    "scale_losses": "moec.nn.balance",
    "sequence_loss": "moec.nn.losses",
    "switch_loss": "moec.nn.losses",
    "tune": "moec.tuning.tune",
    "unpatch": "moec.integrations.transformers.patch",
    "update_bias": "moec.nn.balance",
    "warmup": "moec.runtime.warmup",
    "z_loss": "moec.nn.losses",
}
__all__ = [*_HOMES, *(name for name in dir() if name.endswith("Error"))]


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("moec.ops")
    if name not in _HOMES:
        raise AttributeError(f"module 'moec' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})


_when_imported("transformers.modeling_utils", _register)
# `torch.export.load` looks a program's ops up by name, so they have to be registered by then.
_when_imported("torch._export.serde.serialize", lambda _: importlib.import_module("moec.runtime.ops"))
