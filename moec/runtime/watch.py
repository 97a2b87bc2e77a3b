"""The Python values that traced code can reach. A trace holds them as constants, so it is stale once one changes."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from operator import getitem, is_
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from moec import torch_private

_MOST_VALUES = 4096  # the nearest are watched first, and each costs a call about 25 ns
_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {"torch", "moec"}


class Watch:
    """Follows attributes, items, closures, and the globals that code names.

    It does not follow the code of installed packages, which leads far and to much that changes, other than that of the
    package that `code` itself is in.
    """

    def __init__(self, code: object, constants: Iterable[object]) -> None:
        package = getattr(code, "__module__", None) or ""
        self._package = package.partition(".")[0]
        self._places: list[tuple[Callable[[Any, Any], object], object, object, bool]] = []  # see `read`
        self._views: list[Collection[object]] = []  # which follow their dicts and lists
        self._globals: list[tuple[dict[str, Any], str]] = []
        self._attributes: list[tuple[object, str]] = []
        queue, seen = deque([code, *constants]), dict[int, object]()
        while queue and len(seen) < _MOST_VALUES:
            if id(value := queue.popleft()) not in seen:
                seen[id(value)] = value
                queue += self._follow(value)
        self._seen = self._values()

    def changed(self) -> bool:
        now = self._values()
        return len(now) != len(self._seen) or not all(map(is_, now, self._seen))

    def read(self) -> list[object]:
        """Each number and string, and each object's identity. Code that `torch.compile` traces calls this in place of
        `changed`, since that compiler checks at each call whatever it has seen read."""
        return [get(owner, key) if plain else id(get(owner, key)) for get, owner, key, plain in self._places]

    def _place(self, get: Callable[[Any, Any], object], owner: object, key: object) -> None:
        value = get(owner, key)
        if _is_plain(value) or isinstance(value, nn.Module | FunctionType) or _is_users(value):
            self._places.append((get, owner, key, _is_plain(value)))

    def _values(self) -> list[object]:
        return [
            *chain.from_iterable(self._views),
            *[table.get(name) for table, name in self._globals],
            *[getattr(owner, name, None) for owner, name in self._attributes],
        ]

    def _follow(self, value: Any) -> Iterable[object]:
        """Watch what the value holds, and give that."""
        if isinstance(value, Tensor | ModuleType):
            return ()
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, property | staticmethod | classmethod):
            return [value.fget if isinstance(value, property) else value.__func__]
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        if isinstance(value, dict | list | tuple):
            return self._items(value) if len(value) <= _MOST_VALUES else ()
        if isinstance(value, type):
            own = [kind for kind in value.__mro__ if self._owns(kind.__module__)]
            return [
                held for kind in own for held in self._watch(kind, lambda name: name == "__call__" or name[:2] != "__")
            ]
        if isinstance(value, nn.Module):
            # Its weights may be swapped freely, so only their names are watched.
            self._views += [
                *(table.values() for table in torch_private.tables(value)),
                *torch_private.own_tensors(value),
            ]
            return *self._watch(value, lambda name: name not in _TORCH_OWN), *value.children(), type(value)
        return (*self._watch(value, lambda name: True), type(value)) if _is_users(value) else ()

    def _owns(self, module: str) -> bool:
        """Whether the code in the module of this name is the user's."""
        file = getattr(sys.modules.get(module), "__file__", None) or ""
        return not _is_library(module) and (module.partition(".")[0] == self._package or "-packages/" not in file)

    def _items(self, holder: dict[Any, Any] | list[Any] | tuple[Any, ...]) -> Collection[object]:
        self._views.append(view := holder.values() if isinstance(holder, dict) else holder)
        for key in filter(_is_plain, holder) if type(holder) is dict else range(len(holder) * (type(holder) is list)):
            self._place(getitem, holder, key)
        return view

    def _watch(self, owner: object, wanted: Callable[[str], bool]) -> list[object]:
        """An object's attributes. It may come to have its own in place of a class's number or string."""
        found = {name: value for name, value in vars(owner).items() if wanted(name)}
        self._views.append(vars(owner).values())
        if not isinstance(owner, type):
            inherited = [vars(kind) for kind in type(owner).__mro__ if self._owns(kind.__module__)]
            defaults = [name for own in inherited for name in own if _is_plain(own[name]) and name[:2] != "__"]
            children = [name for name, _ in owner.named_children()] if isinstance(owner, nn.Module) else []
            for name in (*found, *defaults, *children):
                self._place(getattr, owner, name)
        return list(found.values())

    def _function(self, function: FunctionType) -> Iterator[object]:
        home = sys.modules.get(function.__module__)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is not set yet
                yield cell.cell_contents
                self._attributes.append((cell, "cell_contents"))
                self._place(getattr, cell, "cell_contents")
        if not self._owns(function.__globals__.get("__name__", "")):
            return  # though a decorator's closure holds the function that it wraps
        for name in sorted(_names(function.__code__) & function.__globals__.keys()):
            yield function.__globals__[name]
            self._globals.append((function.__globals__, name))
            if getattr(home, "__dict__", None) is function.__globals__:
                self._place(getattr, home, name)
        yield from function.__defaults__ or ()


_TORCH_OWN = frozenset(vars(nn.Module())) - {"training"}


def _names(code: CodeType) -> set[str]:
    return {*code.co_names}.union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _is_users(value: object) -> bool:
    """Python's and torch's own objects, such as a logger, lead far and change often."""
    if isinstance(value, type | Tensor | ModuleType):
        return False
    return isinstance(value, SimpleNamespace | Namespace) or (
        hasattr(value, "__dict__") and not _is_library(type(value).__module__)
    )


def _is_plain(value: object) -> bool:
    return value is None or type(value) in (bool, int, float, str)
