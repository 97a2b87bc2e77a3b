"""Noticing that a module, or any module within it, is no longer what moec checked.

The op calls none of a block's parts. So it may run only while each part has the class, the methods and the settings
that it had at the check, and while nothing has hooked it or replaced its `forward`.

`Watch.inspect` decides that, in code that torch.compile can trace, and so turn into guards. It is too slow for a
decode step, so its finding is kept beside a `_Snapshot` of all that it read, which a few calls into C compare.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from moec.integrations.transformers import adapters, internals, zero
from moec.integrations.transformers.classes import Extension, own_class
from moec.integrations.transformers.internals import NAME

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = tuple(getattr(torch_module, f"_global{name}") for name in _HOOKS)
_NOT_COMPUTING = {*dir(nn.Module()), "reset_parameters", *internals.MARKS} - {"forward", "__call__"}
_PLAIN = (bool, int, float, str, tuple)

Pairs = tuple[tuple[str, Any], ...]


class Finding(NamedTuple):
    changed: str = ""  # a class, method or setting that differs, in words. Reading the module again would follow it
    hooked: str = ""  # what only the module's own code can honour, in words
    recorded: tuple[tuple[str, str], ...] = ()  # (part, output) for each hook of transformers' recorder
    dispatches: bool = False  # the config selects an experts implementation that is somebody else's
    adapted: bool = False  # LoRA wraps some part's parameters


class _Part(NamedTuple):
    path: str
    parent: int  # the index of the part that has this one as its child `name`
    name: str
    kind: type
    members: Pairs  # of the class
    settings: Pairs  # of the instance
    configured: Pairs  # what its code reads from its `config`
    unset: tuple[str, ...]  # parameters and buffers that are None, such as a bias
    children: int


def is_stock(function: Any) -> bool:
    """Whether it is torch's or transformers' code, which depends on nothing but its module's settings.

    Anybody else's may consult state that moec cannot see. `wraps` copies `__module__`, but not the globals.
    """
    if isinstance(function, partial):
        return is_stock(function.func)
    function = getattr(function, "__func__", function)
    home = (
        function.__globals__.get("__name__")
        if isinstance(function, FunctionType)
        else getattr(function, "__module__", "")
    )
    library = str(home).partition(".")[0]
    if library == "torch" and hasattr(function, "__wrapped__"):  # a decorator, such as `no_grad`
        return is_stock(function.__wrapped__)
    return library in ("torch", "transformers")


def _members(kind: type) -> dict[str, Any]:
    names = {name for base in kind.__mro__ if base not in nn.Module.__mro__ for name in vars(base)} - _NOT_COMPUTING
    wanted = (name for name in sorted(names) if name == "__call__" or not name.startswith("__"))
    # A class method is a new object at each look-up.
    return {name: getattr(kind, name) for name in wanted if getattr(kind, name) is getattr(kind, name)}


def _describe(path: str, parent: int, module: nn.Module, config_keys: Iterable[str]) -> _Part:
    kind, state = own_class(module), vars(module)
    members = _members(kind)
    public = (name for name in state if name not in _NOT_COMPUTING and not name.startswith(("_", "moec_")))
    # A member's name is watched on the instance too, where it would hide the member.
    settings = {name: state.get(name) for name in (*public, *members) if name != "forward"}
    config = state.get("config")
    return _Part(
        path,
        parent,
        path.rpartition(".")[2],
        kind,
        tuple(members.items()),
        tuple(settings.items()),
        tuple((key, getattr(config, key, None)) for key in sorted(config_keys) if config is not None),
        tuple(name for name, tensor in (*module._parameters.items(), *module._buffers.items()) if tensor is None),
        len(module._modules),
    )


def _same(found: Any, expected: Any) -> bool:
    return type(found) is type(expected) and found == expected if isinstance(expected, _PLAIN) else found is expected


def _difference(module: Any, part: _Part) -> str:
    """What differs in the module itself, or "". FSDP or a parametrisation may have derived the root's class."""
    kind = type(module)
    extended = isinstance(module, Extension) and (kind is module.moec_class or not part.path)
    if (own_class(module) if extended else kind) is not part.kind:
        return "class"
    for name, member in part.members:
        if not _same(getattr(part.kind if name == "forward" else kind, name, None), member):
            return f"`{name}`"
    for name, value in part.settings:
        if not _same(module.__dict__.get(name), value):
            return f"`{name}`"
    for name, value in part.configured:
        if not _same(getattr(module.config, name, None), value):
            return f"`config.{name}`"
    for name in part.unset:
        if getattr(module, name, None) is not None:
            return f"`{name}`"
    parametrized = "parametrizations" in module._modules
    return "" if len(module._modules) - parametrized == part.children else "set of children"


@torch.compiler.assume_constant_result
def _purpose(hook: Any) -> str | None:
    """The output that a hook records, None if it only gathers its module's parameters, and otherwise ""."""
    return None if zero.gathers(hook) else internals.recorded_by(hook)


@torch.compiler.assume_constant_result
def _is_foreign_implementation(name: str | None) -> bool:
    return name not in (None, NAME) and not all(map(is_stock, internals.implementations(name or "")))


_is_hub_kernel = torch.compiler.assume_constant_result(internals.is_hub_kernel)


def forward_replaced(module: nn.Module) -> bool:
    forward = internals.inner_forward(module)
    if forward is None:
        return False
    if getattr(forward, "__self__", None) is not module:
        return True
    return forward.__func__ is not type(module).forward and not _is_hub_kernel(forward.__func__)


class _Snapshot:
    """All that `Watch.inspect` reads. It does not hold the root, which holds it: a cycle would keep weights alive."""

    def __init__(self, modules: list[Any], parts: tuple[_Part, ...], finding: Finding) -> None:
        root = modules[0]
        self.finding = finding
        self.root_keys = ["_modules", *(name for name, _ in parts[0].settings)]
        entries: list[tuple[dict, str]] = []
        attributes: list[tuple[Any, str]] = []
        tables: list[dict] = [*_GLOBAL_HOOKS]
        self.children = [module._modules for module in modules if module._modules or module is root]
        self.copies = [dict(children) for children in self.children]
        for module, part in zip(modules, parts, strict=False):
            attributes += [(part.kind if name == "forward" else type(module), name) for name, _ in part.members]
            attributes += [(vars(module).get("config"), name) for name, _ in part.configured]
            if "has_gate" in vars(module):  # it is on the experts interface
                entries.append((vars(module.config), internals.SELECTED))
            entries += [
                (module._buffers if name in module._buffers else module._parameters, name) for name in part.unset
            ]
            if module is not root:
                wrapping = ["forward", "_old_forward", "_hf_hook"] if "forward" in vars(module) else ["forward"]
                entries += [(vars(module), name) for name in (*wrapping, *(name for name, _ in part.settings))]
                tables += [getattr(module, name) for name in _HOOKS] + ([] if module._modules else [module._modules])
        self.empty = [table for table in tables if not table]
        self.children += [table for table in tables if table]
        self.copies += [dict(table) for table in tables if table]
        self.inner = modules[1:]
        self.dicts, self.keys = [it for it, _ in entries], [name for _, name in entries]
        self.owners, self.names = [it for it, _ in attributes], [name for _, name in attributes]
        self.values = self.read(root)

    def read(self, root: nn.Module) -> list[Any]:
        return [
            type(root),
            *map(root.__dict__.get, self.root_keys),
            *map(type, self.inner),
            *map(dict.get, self.dicts, self.keys),
            *map(getattr, self.owners, self.names),
        ]

    def holds(self, root: nn.Module) -> bool:
        try:
            return self.read(root) == self.values and self.children == self.copies and not any(self.empty)
        except (AttributeError, RuntimeError, ValueError):  # a name has gone, or a setting has become an array
            return False


class Watch:
    """The root's own hooks and `forward` are not watched: they have run by the time that moec is called."""

    def __init__(self, root: nn.Module, config_keys: Iterable[str] = ()) -> None:
        places: dict[str, int] = {}
        parts = []
        for path, module in root.named_modules(remove_duplicate=False):
            parts.append(_describe(path, places.get(path.rpartition(".")[0], 0), module, config_keys))
            places[path] = len(parts) - 1
        self.parts = tuple(parts)
        self.snapshot: _Snapshot | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"snapshot": None}

    def foreign(self) -> list[str]:
        """The paths of the functions that are neither torch's nor transformers'."""
        return [
            f"{part.path}.{name}".lstrip(".")
            for part in self.parts
            for name, value in (*part.members, *part.settings)
            if callable(value) and not is_stock(value)
        ]

    def look(self, root: nn.Module) -> Finding:
        if torch.compiler.is_compiling():
            return self.inspect(root)[0]
        snapshot = self.snapshot
        if snapshot is not None and snapshot.holds(root):
            return snapshot.finding
        finding, modules = self.inspect(root)
        # An adapter's state changes from call to call, and a changed module's parts may not all have been reached.
        self.snapshot = None if finding.adapted or finding.changed else _Snapshot(modules, self.parts, finding)
        return finding

    def inspect(self, root: nn.Module) -> tuple[Finding, list[Any]]:
        modules: list[Any] = []
        hooked = "a global hook reaches its parts" if len(self.parts) > 1 and any(_GLOBAL_HOOKS) else ""
        recorded, dispatches, adapted = [], False, False
        for part in self.parts:
            module = modules[part.parent]._modules.get(part.name) if part.path else root
            while type(module) is not part.kind and adapters.is_adapter(module) and adapters.can_skip(module):
                module, adapted = module.base_layer, True
            if difference := _difference(module, part):
                return Finding(f"the {difference} of `{part.path or 'self'}` has changed"), modules
            modules.append(module)
            if "has_gate" in module.__dict__:
                dispatches = _is_foreign_implementation(internals.selected(module.config))
            if not part.path:
                continue
            if forward_replaced(module):
                hooked = f"the `forward` of `{part.path}` is replaced"
            for name in _HOOKS:
                for hook in getattr(module, name).values():
                    output = _purpose(hook)
                    if output:
                        recorded.append((part.path, output))
                    elif output is not None or module._parameters:
                        hooked = f"`{part.path}` is hooked"
        return Finding("", hooked, tuple(recorded), dispatches, adapted), modules
