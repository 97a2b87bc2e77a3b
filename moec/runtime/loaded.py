"""The bundles that this process has loaded, and which of their kernels serve a call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from moec.backends.cuda.program import GpuProgram
from moec.bundles import bundle
from moec.bundles.bundle import Bundle, Layouts, Variant
from moec.errors import BundleError
from moec.ir.target import Target, load_target
from moec.runtime.definition import Definition, decode
from moec.runtime.entry import Entry

_loaded: dict[str, Bundle] = {}  # by digest, the latest last


def load(folder: Path, digest: str | None = None) -> Bundle:
    """Read a bundle, and make it known to `find`. With `digest`, it has to be that bundle."""
    found = bundle.load(folder)
    with bundle.blamed(folder):
        if digest not in (None, found.digest):
            raise BundleError("the folder holds another bundle now")
        load_target(decode(found.definition).target)
    _loaded.pop(found.digest, None)
    _loaded[found.digest] = found
    return found


def settled(asked: Definition, target: Target) -> Definition:
    """The definition as a bundle records it."""
    # On a GPU, "auto" differs from either name: it lets a tuned schedule mix the two.
    backend = target.backend if asked.backend == "auto" and target.device != "cuda" else asked.backend
    return replace(asked, target=target.name, backend=backend, simulate=False, bundle=(), strided=False)


def find(asked: Definition, target: Target, entry: str, layouts: Layouts, tf32: bool, tokens: int) -> Variant | None:
    """A bundle's op gets that bundle's kernels or an error. Any other takes what a loaded bundle happens to have."""
    tf32 = tf32 and target.device == "cuda"
    if asked.bundle:
        own = _named(*asked.bundle)
        if not _serves(own, asked, target):
            raise BundleError(f"the bundle {own.folder} holds kernels for another layer, or for another GPU than this")
        return _variant(own, entry, layouts, tf32, tokens)
    wanted = entry, layouts, tf32, tokens
    variants = (variant for held in serving(asked, target) for variant in held.variants)
    return next((one for one in variants if (one.entry, one.layouts, one.tf32, one.max_tokens) == wanted), None)


def stand_in(
    asked: Definition, target: Target, entry: str, layouts: Layouts, tf32: bool, tokens: int
) -> Variant | None:
    """For a process that cannot build: a loaded bundle's kernels for more tokens, or an error on what it lacks."""
    lacks = None
    for held in serving(asked, target):
        try:
            return _variant(held, entry, layouts, tf32 and target.device == "cuda", tokens)
        except BundleError as error:
            lacks = lacks or error
    if lacks:
        raise lacks
    return None


def serving(asked: Definition, target: Target) -> list[Bundle]:
    """The loaded bundles that have this layer's kernels for this device, the latest first."""
    return [] if asked.simulate else [one for one in reversed(list(_loaded.values())) if _serves(one, asked, target)]


def _serves(held: Bundle, asked: Definition, target: Target) -> bool:
    """Whether these are kernels of that layer, with the same options, for that kind of device."""
    definition = decode(held.definition)
    same = replace(settled(asked, target), target=definition.target).encode() == definition.encode()
    program = held.variants[0].executable
    built_for = divmod(program.steps[0].source.capability, 10) if isinstance(program, GpuProgram) else ()
    return same and built_for == target.capability


def _variant(held: Bundle, entry: str, layouts: Layouts, tf32: bool, tokens: int) -> Variant:
    """The one with the smallest bucket that holds this many tokens."""

    def lacks(why: str) -> BundleError:
        return BundleError(f"the bundle {held.folder} has no kernel for this call: {why}")

    found = [one for one in held.variants if one.entry == entry]
    if not found:
        raise lacks(_missing_entry(entry, list(dict.fromkeys(one.entry for one in held.variants))))
    alike = [one for one in found if one.layouts == layouts]
    if not alike:
        raise lacks(min((_differences(one.layouts, layouts) for one in found), key=len)[0])
    exact = [one for one in alike if one.tf32 == tf32]
    if not exact:
        raise lacks(f"it was built with torch's TF32 setting {'off' if tf32 else 'on'}")
    large = [one for one in exact if one.max_tokens >= tokens]
    if not large:
        raise lacks(f"it serves at most {max(one.max_tokens for one in exact)} tokens")
    return min(large, key=lambda one: one.max_tokens)


def _named(digest: str, folder: str) -> Bundle:
    """An op that came from another process, in a saved program or a pickle, looks where its bundle last was."""
    if digest not in _loaded:
        try:
            load(Path(folder), digest)
        except BundleError as error:
            hint = f"this op needs the bundle {digest[:12]}; call moec.load on its folder first"
            raise BundleError(f"{hint} ({error})") from None
    return _loaded[digest]


def _missing_entry(entry: str, held: Sequence[str]) -> str:
    parsed, parts = Entry.parse(entry), list(map(Entry.parse, held))
    if not any(part.name == parsed.name for part in parts):
        return f"it holds {', '.join(dict.fromkeys(part.name for part in parts))}, and not {parsed.name}"
    backward = [part.wanted for part in parts if part.name == parsed.name and part.phase == "backward"]
    if not backward:
        return "it is for inference, and this call needs gradients; use torch.no_grad(), or export the backward kernels"
    has, needs = (", ".join(f"{name} ({dtype})" for name, dtype in wanted) for wanted in (backward[0], parsed.wanted))
    return f"it gives the gradients of {has}, and this call wants {needs}"


def _differences(held: Layouts, given: Layouts) -> list[str]:
    old, new = dict(held), dict(given)
    found = [f"it was built without `{name}`" for name in new if name not in old]
    found += [f"it was built with `{name}`" for name in old if name not in new]
    for name in sorted(old.keys() & new.keys(), key=lambda name: (name != "x", name)):
        for fact, value in vars(new[name]).items():
            if value != (built := getattr(old[name], fact)):
                found.append(f"`{name}` has {fact} {value}, and it was built for {built}")
    return found
