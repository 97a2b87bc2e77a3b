"""`moec.export` and `moec.load`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from moec.backends.base import compiler_release
from moec.bundles import bundle
from moec.bundles.folder import prepare, replace_files
from moec.errors import InputError
from moec.ir.target import Target, load_target
from moec.runtime import call, kinds, loaded
from moec.runtime.compiled import CompiledLayer
from moec.runtime.definition import Plan, decode
from moec.runtime.devices import default_device, resolve_target
from moec.runtime.layout import is_dense
from moec.runtime.warmup import build_plans
from moec.spec import LayerSpec


def export(
    model: CompiledLayer | nn.Module,
    folder: str | os.PathLike[str],
    max_tokens: int = 8192,
    *,
    min_tokens: int = 1,
    dtype: torch.dtype | None = None,
    entries: Sequence[str] = (),
    backward: bool = False,
    **tensors: Tensor,
) -> list[Path]:
    """Write a bundle of the kernels that `moec.warmup` would build with these arguments. Gives its files.

    Calls of under `min_tokens` tokens run the kernels for that many. An op that names its target needs no such device.
    """
    if isinstance(model, nn.Module) and any(getattr(module, "sharding", None) for module in model.modules()):
        raise InputError("an expert-parallel layer is several ops, and a bundle holds one; use moec.warmup for it")
    examples = kinds.examples(model, tensors, dtype, backward=backward)
    asked, place = examples[0].op.definition, examples[0].tensors["x"].device
    if asked.target == "auto":
        place = default_device(None if place.type == "meta" else place, "auto", asked.simulate)
        target = resolve_target("auto", place, asked.simulate)
    else:
        target = named_target(asked.target, place)
    home = Path(folder).expanduser()
    prepare(home)
    return replace_files(home, bundle_files(examples, target, min_tokens, max_tokens, entries, backward))


def named_target(name: str, place: torch.device) -> Target:
    """As this machine's own where it is one, so that its tuned schedules count."""
    target = load_target(name)
    place = torch.device("cpu") if target.device == "cpu" else place
    return resolve_target(name, place, False) if place.type == target.device else target


def bundle_files(
    examples: Sequence[kinds.Example],
    target: Target,
    min_tokens: int,
    max_tokens: int,
    entries: Sequence[str],
    backward: bool,
) -> dict[str, bytes]:
    definitions = {one.encode(): one for one in (loaded.settled(example.op.definition, target) for example in examples)}
    if len(definitions) > 1:
        raise InputError(f"a bundle holds one kind of layer, and this model has {len(definitions)}; export one of each")
    ((text, definition),) = definitions.items()
    found: dict[call.Kind, None] = {}
    for example in examples:
        # Whoever has the layer may also ask how it routes, which costs few further kernels.
        routes = example.entry == "forward" and isinstance(definition.layer, LayerSpec)
        routes &= "router_logits" not in example.tensors
        for kind in kinds.of(example, target, entries, backward) + kinds.of(example, target, ["route"] * routes):
            found[replace(kind, definition=text, tf32=kind.tf32 and target.device == "cuda")] = None
    needed = [(kind, size) for kind in found for size in kinds.buckets(kind, min_tokens, max_tokens)]
    plans: list[Plan] = []

    def planned() -> Iterator[Plan]:
        for kind, size in needed:
            plans.append(call.cached_plan(kind, size))
            yield plans[-1]

    with call.building(definition.backend, target):
        build_plans(planned())
    variants = [
        bundle.Variant(kind.entry, kind.layouts, kind.tf32, size, plan.keywords, plan.executable.built())
        for (kind, size), plan in zip(needed, plans, strict=True)
    ]
    tilings = [kernel.tiling for plan in plans for kernel in plan.program.kernels]
    backends = sorted({tiling.backend or target.backend for tiling in tilings})
    return bundle.to_files(text, variants, " and ".join(map(compiler_release, backends)))


def load(folder: str | os.PathLike[str], *, simulate: bool = False) -> CompiledLayer:
    """The op of a bundle. It compiles nothing: a call that the bundle has no kernel for raises `BundleError`.

    From now on, other ops and modules of the same layer and options take from the bundle whatever it has, too.
    A bundle is machine code, so load only those that you trust. `simulate` is as for `moec.compile`.
    """
    found = loaded.load(Path(folder).expanduser())
    # Bundles of version 1 may have been built for the strides of one call's `x`.
    layouts = [one for variant in found.variants for _, one in variant.layouts]
    strided = any(one.shape[0] is None and not is_dense(one) for one in layouts)
    options = {"simulate": bool(simulate), "bundle": (found.digest, found.folder), "strided": strided}
    return CompiledLayer(replace(decode(found.definition), **options))  # type: ignore[arg-type]
