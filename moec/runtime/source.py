"""A layer's torch code, as a function of named values, and whether anything that it reads from Python has changed."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import nn

from moec import torch_private
from moec.errors import InputError, IRError
from moec.ir.formats import weight_of
from moec.tracing.layer import place_of

OWN = "self."  # begins the name of a module's parameter or buffer
_MOST_VARIADIC = 16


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
        self.settings = [
            (module, name)
            for module in self.modules
            for name, value in vars(module).items()
            if isinstance(value, int | float | str | None) and not name.startswith("_")
        ]
        self._tables = [table for module in self.modules for table in (vars(module), *torch_private.tables(module))]
        self._counted = [table for module in self.modules for table in torch_private.own_tensors(module)]
        self._functions = [one for one in (self.code, *(m.forward for m in self.modules)) if hasattr(one, "__code__")]
        self._seen = list(self._state())

    def _state(self) -> Iterator[object]:
        """Attributes, submodules, hooks, and the globals and closures that the code names. Weights may be swapped."""
        yield from chain.from_iterable([table.values() for table in self._tables])
        yield from chain.from_iterable(self._counted)
        for function in self._functions:
            yield from map(function.__globals__.get, function.__code__.co_names)
            yield from [cell.cell_contents for cell in function.__closure__ or ()]

    def changed(self) -> bool:
        """Since this was last asked."""
        now = list(self._state())
        if len(now) == len(self._seen) and all(map(is_, now, self._seen)):
            return False
        self._look()
        return True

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
