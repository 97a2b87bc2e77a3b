"""moec inside transformers' models: `experts_implementation="moec"`, and `moec.patch`."""

from __future__ import annotations

from types import ModuleType


def register(modeling_utils: ModuleType) -> None:
    """Runs once transformers has loaded that module, and torch with it."""
    from moec.integrations.transformers.entry import install

    install(modeling_utils)
