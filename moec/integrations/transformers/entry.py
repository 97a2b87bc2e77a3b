"""All that `import moec` does to transformers, of whatever release.

For a model that does not ask for moec, nothing here may fail, change a result, or import the compiler. So each step
is free to find transformers changed, and `internals.require` names what is lacking once moec is asked for.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

from moec.integrations.transformers import internals
from moec.integrations.transformers.internals import NAME


def install(modeling_utils: Any) -> None:
    with suppress(Exception):
        from moec.integrations.transformers import quantizer

        quantizer.register()
    with suppress(Exception):
        register(modeling_utils, _first_call)
    # The registry is first consulted in a forward pass. That is too late for torch.compile, which cannot trace the
    # reading of a module, and it never happens in a model whose experts are not on the interface.
    for name in ("from_pretrained", internals.FROM_CONFIG):
        with suppress(Exception):
            model = modeling_utils.PreTrainedModel
            setattr(model, name, classmethod(_then_follow(getattr(model, name).__func__)))
    with suppress(Exception):
        model.set_experts_implementation = _or_revert(model.set_experts_implementation)


def register(modeling_utils: Any, run: Callable[..., Any]) -> None:
    # FP8 experts have a registry of their own.
    for registry in (modeling_utils.ALL_EXPERTS_FUNCTIONS, modeling_utils.ALL_FP8_EXPERTS_FUNCTIONS):
        registry.register(NAME, run)


def _interface() -> Any:
    """The rest of moec, now that it has been asked for."""
    internals.require()
    from transformers import modeling_utils

    from moec.integrations.transformers import interface

    register(modeling_utils, interface.run_experts)
    return interface


def _first_call(*args: Any, **kwargs: Any) -> Any:
    return _interface().run_experts(*args, **kwargs)


def _names_moec(choice: Any) -> bool:
    """A choice is a name, or a name for each of a model's configs."""
    return any(isinstance(it, str) and it == NAME for it in (choice.values() if isinstance(choice, dict) else [choice]))


def _selects_moec(model: Any) -> bool:
    config = getattr(model, "config", None)
    inner = (getattr(config, name, None) for name in getattr(config, "sub_configs", ()))
    return any(_names_moec(internals.selected(each)) for each in (config, *inner))


def _then_follow(create: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(create)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _names_moec(kwargs.get("experts_implementation")):
            internals.require()
        result = create(*args, **kwargs)
        model = result[0] if isinstance(result, tuple) else result  # with output_loading_info
        if _selects_moec(model):
            _interface().follow_config(model, asked=True)
        return result

    return wrapper


def _or_revert(select: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(select)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        asked = any(map(_names_moec, (*args, *kwargs.values())))
        if not (asked or _selects_moec(self)):
            return select(self, *args, **kwargs)
        interface, before = _interface(), self.get_experts_implementation()
        result = select(self, *args, **kwargs)
        try:
            interface.follow_config(self, asked)
        except Exception:
            select(self, before)
            interface.follow_config(self)
            raise
        return result

    return wrapper
