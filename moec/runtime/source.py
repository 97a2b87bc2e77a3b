"""A layer's torch code, as a function of named values."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import nn

from moec import torch_private
from moec.errors import InputError, IRError
from moec.ir.formats import weight_of
from moec.runtime.watch import Watch
from moec.tracing.layer import place_of

OWN = "self."  # begins the name of a module's parameter or buffer
_MOST_VARIADIC = 16
_MOST_CONSTANTS = 1024


class Source:
    """A function, or a module with its parameters and buffers."""

    def __init__(self, code: Callable[..., Any]) -> None:
        owner = getattr(code, "__self__", None)
        self.code = owner if isinstance(owner, nn.Module) and code == owner.forward else code
        self.place = place_of(self.code)
        try:
            parameters = inspect.signature(getattr(self.code, "forward", self.code)).parameters.values()
        except ValueError:
            raise InputError(f"{self.place} has no signature; wrap it in a Python function") from None
        self.positional = [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]
        if any(one.kind == one.VAR_POSITIONAL for one in parameters):
            self.positional += [f"argument{n}" for n in range(len(self.positional), _MOST_VARIADIC)]
        if not self.positional:
            raise InputError(f"{self.place}: a layer takes its tokens as its first argument, and this takes none")
        self.defaults = {one.name: one.default for one in parameters if isinstance(one.default, torch.Tensor)}
        self._constants: tuple[object, ...] = ()
        self._look()

    def _look(self) -> None:
        modules = list(self.code.named_modules()) if isinstance(self.code, nn.Module) else []
        self.modules = [module for _, module in modules]
        self.owned = [
            (f"{OWN}{path}.{name}".replace("..", "."), module, name)
            for path, module in modules
            for name, _ in chain(
                *(of(recurse=False, remove_duplicate=False) for of in (module.named_parameters, module.named_buffers))
            )
        ]
        self.watch = Watch(self.code, self._constants)

    def remember(self, constants: Iterable[object]) -> None:
        """After a trace with these arguments. What it did to Python's values is no change."""
        self._constants = (*self._constants, *(one for one in constants if hasattr(one, "__dict__")))[-_MOST_CONSTANTS:]
        self._look()

    def changed(self) -> bool:
        """Since this was last asked."""
        if changed := self.watch.changed():
            self._look()
        return changed

    def weights(self) -> list[torch.Tensor]:
        """A module's tensors of floats that are not packed, from the smallest to the largest."""
        own = {key: getattr(module, name) for key, module, name in self.owned}
        plain = [
            one for key, one in own.items() if one.is_floating_point() and own.get(weight_of(key), one).itemsize > 1
        ]
        return sorted(plain, key=torch.Tensor.numel)

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """A call's values by name, the first argument first, and with a module's own tensors."""
        if len(args) > len(self.positional) or any(name in kwargs for name in self.positional[: len(args)]):
            raise InputError(f"{self.place}: it takes ({', '.join(self.positional)}), each at most once")
        given = {self.positional[0]: None, **self.defaults, **dict(zip(self.positional, args, strict=False)), **kwargs}
        for key, module, name in self.owned:
            given[key] = getattr(module, name)
        return given

    def __call__(self, given: dict[str, Any]) -> Any:
        """Run it on such values, for a trace. Its kernels will do nothing but compute, so neither may it."""
        own = {name.removeprefix(OWN): given.pop(name) for name in list(given) if name.startswith(OWN)}
        args: list[Any] = []
        while len(args) < len(self.positional) and self.positional[len(args)] in given:
            args.append(given.pop(self.positional[len(args)]))
        if not isinstance(self.code, nn.Module):
            return self.code(*args, **given)
        for path, module in self.code.named_modules():
            if torch_private.has_hooks(module):
                raise IRError(
                    f"{self.place}: `{path or 'self'}` has a hook, and kernels cannot call it; hook the compiled module"
                )
        before = [(vars(module), dict(vars(module))) for module in self.modules]
        traced = dict(own)
        try:
            result = torch.func.functional_call(self.code, traced, tuple(args), given, tie_weights=False)
        finally:
            changed = [name for now, old in before for name in now if now[name] is not old.get(name)]
            for now, old in before:
                now.clear()
                now.update(old)
        if changed := changed + [name for name in own if traced[name] is not own[name]]:
            raise IRError(f"{self.place}: it sets the attribute `{changed[0]}`, which kernels cannot; return the value")
        return result
