"""Every private name of transformers that moec uses, and the check that this release has them.

Nothing here imports transformers until it is called. accelerate's and the hub kernels' ways of wrapping a `forward`
are here too, since transformers applies both as it loads a model.
"""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from moec.errors import TargetError

NAME = "moec"  # in transformers' registries

OLDEST = (5, 17)
# Those that hang on a module or a class. The rest are set on instances, and are named only in the functions below.
NAMES = (
    "modeling_utils:ALL_EXPERTS_FUNCTIONS",
    "modeling_utils:ALL_FP8_EXPERTS_FUNCTIONS",
    "modeling_utils:PreTrainedModel._from_config",
    "modeling_utils:PreTrainedModel.get_experts_implementation",
    "modeling_utils:PreTrainedModel.set_experts_implementation",
    "configuration_utils:PreTrainedConfig._experts_implementation",
    "utils.output_capturing:_active_collector",
    "quantizers.auto:AUTO_QUANTIZATION_CONFIG_MAPPING",
    "quantizers.auto:AUTO_QUANTIZER_MAPPING",
    "quantizers.base:HfQuantizer.preprocess_model",
    "quantizers.base:HfQuantizer.remove_quantization_config",
)
FROM_CONFIG, GATE, SELECTED = "_from_config", "_apply_gate", "_experts_implementation_internal"
NORM = "_apply_post_expert_norm"
# What wrapping or compiling a module leaves on it.
WRAPPING = ("forward", "_old_forward", "_hf_hook", "_kernel_repo", "_compiled_call_impl")
# What hub kernels leave on a class, and accelerate on a model.
MARKS = ("kernel_layer_name", "kernel_condition", "to", "cuda")


@cache
def require() -> None:
    """Refuse a release that moec cannot work with. Call it only once moec has been asked for."""
    import transformers

    found = transformers.__version__
    if tuple(int(part) for part in found.split(".")[:2]) < OLDEST:
        raise TargetError(f"moec needs transformers {OLDEST[0]}.{OLDEST[1]} or later, and this is {found}")
    for name in NAMES:
        try:
            pkgutil.resolve_name(f"transformers.{name}")
        except (ImportError, AttributeError) as error:
            raise TargetError(
                f"transformers {found} lacks `{name}`, which moec uses: upgrade moec, or take an older transformers"
            ) from error


def selected(config: Any) -> str | None:
    """The experts implementation that a config selects."""
    return getattr(config, "_experts_implementation", None)


def select_eager(config: Any) -> None:
    """For this config alone, and not those within it."""
    setattr(config, SELECTED, "eager")


def implementations(name: str) -> list[Callable[..., Any]]:
    """The functions that are registered under the name of an experts implementation."""
    from transformers import modeling_utils

    registries = modeling_utils.ALL_EXPERTS_FUNCTIONS, modeling_utils.ALL_FP8_EXPERTS_FUNCTIONS
    return [registry[name] for registry in registries if name in registry]


def eager_forward(kind: type) -> Callable[..., Any]:
    """The loop over experts that the interface's decorator has wrapped."""
    forwards = (vars(base).get("forward") for base in kind.__mro__)
    return next(forward.__wrapped__ for forward in forwards if hasattr(forward, "__wrapped__"))  # type: ignore[union-attr]


def save_as_held(model: Any) -> None:
    """Stop `save_pretrained` from turning tensors back into their published layout."""
    model._weight_conversions = []


def collected() -> Any:
    """The names of the outputs that the running model is recording."""
    from transformers.utils import output_capturing

    return output_capturing._active_collector.get() or ()


def recorded_by(hook: Any) -> str:
    """The output that a hook of transformers' recorder listens for, or "" for any other hook."""
    if getattr(hook, "__name__", "") != "output_capturing_hook":
        return ""
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__, strict=True))
    return cells["key"].cell_contents if "key" in cells else ""


def is_hub_kernel(function: Any) -> bool:
    """A hub kernel stands in for a layer's `forward`, and by its contract computes the same."""
    loaded: Any = getattr(sys.modules.get("kernels"), "get_loaded_kernels", tuple)()
    return any(f"{function.__module__}.".startswith(f"{kernel.module.__name__}.") for kernel in loaded)


def inner_forward(module: Any) -> Any:
    """The `forward` that is set on the instance, or None. accelerate's wrapper that only moves tensors is skipped."""
    state = module.__dict__
    forward = state.get("forward")
    wrapped = isinstance(forward, partial) and forward.func.__module__ == "accelerate.hooks"
    return state["_old_forward"] if wrapped and type(state.get("_hf_hook")).__name__ == "AlignDevicesHook" else forward
