"""Giving one module new methods, by moving it to a subclass of the same name.

Its children, tensors and hooks stay as they are. Unlike a replaced `forward` attribute, a class survives copying and
replication, and puts the module in no reference cycle that would keep its weights alive.
"""

from __future__ import annotations

from functools import cache
from types import MethodType
from typing import Any

from torch import nn

from moec.integrations.transformers import internals


class Extension(nn.Module):
    """Base of the classes that `extend` puts in front of a module's own."""

    moec_bases: tuple[type[Extension], type[nn.Module]]
    moec_class: type  # the one that `extend` made, from which another library may have derived the module's

    def moec_summary(self) -> str:
        """What `print(model)` says of it."""
        return ""

    def extra_repr(self) -> str:
        said = self.moec_summary()
        return "\n".join(filter(None, [super().extra_repr(), said and f"moec: {said}"]))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # pickle finds classes by name, and this name is that of the module's own class.
        return _new, self.moec_bases, self.__getstate__()


@cache
def _subclass(extension: type, own: type) -> type[nn.Module]:
    made: Any = type(own.__name__, (extension, own), {"moec_bases": (extension, own), "__module__": own.__module__})
    made.moec_class = made
    return made


def _new(extension: type, own: type) -> nn.Module:
    return object.__new__(_subclass(extension, own))


def own_class(module: nn.Module) -> Any:
    return module.moec_bases[1] if isinstance(module, Extension) else type(module)


def extend(module: nn.Module, extension: type, binding: Any) -> None:
    _move(module, _subclass(extension, own_class(module)))
    module._moec = binding


def restore(module: nn.Module) -> None:
    _move(module, own_class(module))
    del module._moec


def _move(module: nn.Module, to: type[nn.Module]) -> None:
    for slot in internals.WRAPPING:
        if getattr(vars(module).get(slot), "__func__", None) is type(module).forward:
            setattr(module, slot, MethodType(to.forward, module))
    module.__class__ = to
