"""`experts_implementation="moec"`."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import nn

from moec.errors import SpecError
from moec.integrations.transformers import quantizer
from moec.integrations.transformers.classes import extend, restore
from moec.integrations.transformers.experts import (
    PatchedExperts,
    SelectedExperts,
    bind_experts,
    find_experts,
    on_interface,
    run_experts,
)
from moec.integrations.transformers.tallies import start_counting

NAME = "moec"


def install(modeling_utils: Any) -> None:
    quantizer.register()
    # FP8 experts have a registry of their own.
    for registry in (modeling_utils.ALL_EXPERTS_FUNCTIONS, modeling_utils.ALL_FP8_EXPERTS_FUNCTIONS):
        registry.register(NAME, run_experts)
    # The registry is first consulted in a forward pass. That is too late for torch.compile, which cannot trace the
    # reading of a module, and it never happens in a model whose experts are not on the interface.
    model = modeling_utils.PreTrainedModel
    for name in ("from_pretrained", "_from_config"):
        setattr(model, name, classmethod(_then_follow(getattr(model, name).__func__)))
    model.set_experts_implementation = _or_revert(model.set_experts_implementation)


def follow_config(model: nn.Module, asked: bool = False) -> None:
    """Bind the experts whose config selects moec, and release those whose config no longer does."""
    pools: list[Any] = [module for _, module in find_experts(model)]
    if asked and pools and not any(map(on_interface, pools)):
        raise SpecError(
            f'experts_implementation="{NAME}" would not reach {type(pools[0]).__name__}, which is not on '
            "transformers' experts interface; moec.patch(model) serves some such models"
        )
    for module in filter(on_interface, pools):
        selected = module.config._experts_implementation == NAME
        if selected and not isinstance(module, SelectedExperts):
            extend(module, SelectedExperts, bind_experts(module))
        elif not selected and isinstance(module, SelectedExperts) and not isinstance(module, PatchedExperts):
            restore(module)
    start_counting(model)


def _then_follow(create: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(create)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = create(*args, **kwargs)
        model = result[0] if isinstance(result, tuple) else result  # with output_loading_info
        if NAME in model.get_experts_implementation().values():
            follow_config(model, asked=True)
        return result

    return wrapper


def _or_revert(select: Callable[..., None]) -> Callable[..., None]:
    @wraps(select)
    def wrapper(self: Any, experts_implementation: str | dict[str, str]) -> None:
        before, wanted = self.get_experts_implementation(), experts_implementation
        select(self, wanted)
        try:
            follow_config(self, asked=NAME in (wanted.values() if isinstance(wanted, dict) else [wanted]))
        except SpecError:
            select(self, before)
            follow_config(self)
            raise

    return wrapper
