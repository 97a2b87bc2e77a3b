"""`experts_implementation="moec"`."""

from __future__ import annotations

from typing import Any

from torch import nn

from moec.errors import SpecError
from moec.integrations.transformers import internals, zero
from moec.integrations.transformers.classes import extend, restore
from moec.integrations.transformers.experts import (
    PatchedExperts,
    SelectedExperts,
    bind_experts,
    find_experts,
    on_interface,
)
from moec.integrations.transformers.experts import run_experts as run_experts
from moec.integrations.transformers.internals import NAME
from moec.integrations.transformers.tallies import start_counting


@zero.suspended()
def follow_config(model: nn.Module, asked: bool = False) -> None:
    """Bind the experts whose config selects moec, and release those whose config no longer does."""
    pools: list[Any] = [module for _, module in find_experts(model)]
    if asked and pools and not any(map(on_interface, pools)):
        raise SpecError(
            f'experts_implementation="{NAME}" would not reach {type(pools[0]).__name__}, which is not on '
            "transformers' experts interface; moec.patch(model) serves some such models"
        )
    for module in filter(on_interface, pools):
        selected = internals.selected(module.config) == NAME
        if selected and not isinstance(module, SelectedExperts):
            extend(module, SelectedExperts, bind_experts(module))
        elif not selected and isinstance(module, SelectedExperts) and not isinstance(module, PatchedExperts):
            restore(module)
    start_counting(model)
