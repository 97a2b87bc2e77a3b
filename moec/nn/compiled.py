"""`moec.compile`, and the module that it makes of a module."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from moec import torch_private
from moec.checkpoints.packing import pack
from moec.errors import InputError, MoecError
from moec.ir.formats import FORMATS
from moec.ir.graph import Graph
from moec.ir.schedule import Schedule
from moec.nn.frozen import keeping_dtypes, packed_tensors, prepare_to_load
from moec.nn.load import Tally, training_pass
from moec.nn.moe import MoE
from moec.passes.graph.pack import expert_weights, packed
from moec.runtime import compiled
from moec.runtime.definition import Definition
from moec.runtime.source import OWN
from moec.runtime.traced import TracedLayer
from moec.spec import LayerSpec


def compile(
    spec: LayerSpec | Graph | str | os.PathLike[str] | Callable[..., Any],
    target: str = "auto",
    backend: str = "auto",
    simulate: bool = False,
    *,
    recompute: bool = False,
    batch_invariant: bool = False,
    schedule: Schedule | None = None,
    example: Tensor | Mapping[str, Any] | None = None,
) -> Any:
    """A torch op for a spec, a graph, a `.mlir` file or a function; or a module that shares a module's parameters.

    Kernels are built at the first call of each kind, or by `moec.warmup`. Torch code is traced then too, or now if
    `example` gives a call's input, or all of its arguments by name.

    `target="auto"` follows the tensors' device. `simulate=True` runs a GPU target's kernels on CPU tensors.
    `recompute=True` saves only the input and the routing for the backward pass, which computes the rest again.
    `batch_invariant=True` makes a token's output the same bits in any batch.
    `schedule` replaces the stored or predicted one, for every token count.
    """
    build: Callable[..., compiled.CompiledLayer] = partial(
        compiled.compile,
        target=target,
        backend=backend,
        simulate=simulate,
        recompute=recompute,
        batch_invariant=batch_invariant,
        schedule=schedule,
    )
    if isinstance(spec, MoE | CompiledModule | compiled.CompiledLayer | TracedLayer):
        raise InputError(f"this {type(spec).__name__} runs on moec's kernels already")
    if isinstance(spec, type):
        raise InputError(f"{spec.__name__} is a class; compile takes an instance of it")
    if not callable(spec):
        if example is not None:
            raise InputError("`example` is for torch code; a spec or a graph has its own sizes")
        return build(spec)
    compiled.check_options(target, backend)
    op = TracedLayer(spec, build, example)
    return CompiledModule(op) if isinstance(op.source.code, nn.Module) else op


class CompiledModule(nn.Module):
    """Computes what `original` does, on generated kernels. The two have the same parameters, buffers and attributes.

    As `moec.MoE` does, it counts each expert's load in a training pass.
    """

    def __init__(self, op: TracedLayer) -> None:
        super().__init__()
        original: Any = op.source.code
        vars(self).update(moec_op=op, original=original, training=original.training)
        torch_private.share_contents(self, original)
        with suppress(MoecError):  # the first call will say what is wrong, if anything is
            self._start_counting()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        returned, ids = self.moec_op.run(args, kwargs, self.training and training_pass())
        if ids is not None:
            if "moec_tally" not in vars(self):
                self._start_counting()
            self.moec_tally.add_routing(ids)
        return returned

    def _start_counting(self) -> None:
        traced = self.moec_op.usual().traced
        if sort := traced.graph.sort:
            biases = [name.rpartition(".")[2] for name in traced.steering if name.startswith(OWN)]
            device = next(self.parameters(), torch.empty(0)).device
            vars(self)["moec_tally"] = Tally(sort.experts, device, biases[0] if len(biases) == 1 else None)

    def packable(self, form: str) -> list[tuple[str, nn.Module, str, bool]]:
        """The experts' weights: each one's path, its owner and its name there, and whether it is read as two halves."""
        traced = self.moec_op.usual().traced
        chosen = expert_weights(traced.graph)
        packed(traced.graph, chosen, form)  # which refuses what the format cannot hold
        owned = [one for one in self.moec_op.source.owned if traced.keywords.get(one[0]) in chosen]
        if len(owned) < len(chosen):
            raise InputError("some of this module's experts' weights are arguments of its `forward`, and not its own")
        return [
            (key.removeprefix(OWN), owner, name, traced.keywords[key] in traced.graph.stacks)
            for key, owner, name in owned
        ]

    def hold_packed(self, form: str) -> None:
        """Replace the experts' weights by frozen codes, with their scales beside them."""
        for _, owner, name, stacked in self.packable(form):
            tensors = pack(getattr(owner, name), form, stacked)
            for suffix, tensor in zip(("", *(part.suffix for part in FORMATS[form].parts)), tensors, strict=True):
                setattr(owner, name + suffix, nn.Parameter(tensor, requires_grad=False))
        self.moec_op.weights = form

    def _packing(self) -> list[nn.Module]:
        """The modules that hold packed weights."""
        return [
            one for one in self.modules() if self.moec_op.weights and any(p.itemsize == 1 for p in packed_tensors(one))
        ]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        kept = [tensor for module in self._packing() for tensor in packed_tensors(module)]
        return super()._apply(keeping_dtypes(fn, kept), recurse)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        for path, module in self.named_modules():
            home = f"{prefix}{path}." if path else prefix
            pairs = [(own, state_dict.get(home + name, own)) for name, own in module.named_parameters(recurse=False)]
            if any(tensor.itemsize == 1 for pair in pairs for tensor in pair):
                prepare_to_load(module, state_dict, home)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    @property
    def definition(self) -> Definition:
        return self.moec_op.definition

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "original" not in vars(self) or name.startswith("_"):
                raise
            return getattr(self.original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """The code reads the original's attributes."""
        if "original" in vars(self) and not name.startswith("_") and name != "forward":
            setattr(self.original, name, value)
        if "original" not in vars(self) or name.startswith("_") or name in ("forward", "training"):
            super().__setattr__(name, value)

    def _get_name(self) -> str:
        return f"Compiled{self.original._get_name()}"

    def extra_repr(self) -> str:
        return "\n".join(filter(None, [self.original.extra_repr(), f"moec: {self.moec_op.summary}"]))
