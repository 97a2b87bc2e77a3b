"""Fusion. A gather or an epilogue is a substitution into a load; what is left is grouped into launches."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from moec.ir.expr import Expr, Var, const, minimum, rewrite, substitute, unique, where
from moec.ir.kernel import Buffer, Kernel, Load, Nest, Program, Range, Store, axis
from moec.ir.schedule import Schedule
from moec.passes.kernel.counting_sort import chunk_range
from moec.passes.kernel.lower import token_count
from moec.passes.kernel.merge import merge_epilogues
from moec.passes.kernel.split_k import split_depth


def fuse(program: Program[Kernel], schedule: Schedule) -> Program[Kernel]:
    nests = [nest for kernel in program.kernels for nest in kernel.nests]
    chunks = chunk_range(schedule, token_count(program.max_tokens), program.max_tokens)
    stages = {nest.stage for nest in nests}
    # Routing has three launches to spend. Where the logits take one, each block of the scatter scans for itself.
    scans = chunks.axis.limit > 1 and (schedule.fuse_logits or "logits" not in stages)
    nests = _inline_all(nests, {""} if scans else {"", "scan"})
    nests = _inline_all([part for nest in nests for part in split_depth(nest, schedule)], {""})
    nests = _inline_all(merge_epilogues(_live(nests), schedule), {""})
    if schedule.family == "decode":
        nests, chained = _select_in_place(nests), set()
    else:
        chained = {"select", "count"}
        chained |= {"logits"} if schedule.fuse_logits else set()
        chained |= {"scatter"} if chunks.axis.limit == 1 else set()
    kernels: list[Kernel] = []
    guests = [nest for nest in nests if nest.stage == "quantize" and nest.reads() <= set(program.inputs)]
    for group in _launches([nest for nest in nests if nest not in guests], chained):
        name = unique("_".join(dict.fromkeys(nest.stage for nest in group)), {kernel.name for kernel in kernels})
        if group[0].stage in chained:
            group = [_chain(group, chunks, schedule.chunk, token_count(program.max_tokens))]
        kernels.append(Kernel(name, tuple(group)))
    for guest in guests:
        # Quantising an input needs no launch of its own, unless the very first one reads the result.
        reader = next(n for n, one in enumerate(kernels) if any(nest.reads() & guest.writes() for nest in one.nests))
        if reader:
            kernels[reader - 1] = replace(kernels[reader - 1], nests=(*kernels[reader - 1].nests, guest))
        else:
            kernels.insert(0, Kernel(guest.stage, (guest,)))
    return replace(program, kernels=tuple(kernels))


def inline(nest: Nest, stores: Mapping[Buffer, Store]) -> Nest:
    """Replace each load of these buffers by the value that would have been stored there."""

    def rule(node: Expr) -> Expr | None:
        if not isinstance(node, Load) or node.buffer not in stores:
            return None
        store = stores[node.buffer]
        value = substitute(store.value, _point(store, node.index))
        return value if not node.guard.args else where(node.guard, value, 0)

    return nest.map(lambda expr: rewrite(expr, rule))


def _point(store: Store, index: tuple[Expr, ...]) -> dict[Var, Expr]:
    return {var: value for var, value in zip(store.place.args[1:], index, strict=True) if isinstance(var, Var)}


def _inline_all(nests: list[Nest], stages: set[str]) -> list[Nest]:
    inlined: dict[Buffer, Store] = {}
    kept = []
    for nest in nests:
        nest = inline(nest, inlined)
        if nest.stage in stages:
            inlined |= {store.place.buffer: store for store in nest.stores()}
        else:
            kept.append(nest)
    return kept


def _live(nests: list[Nest]) -> list[Nest]:
    live: list[Nest] = []
    read: set[Buffer] = set()
    for nest in reversed(nests):
        if any(buffer.kind == "output" or buffer in read for buffer in nest.writes()):
            live.insert(0, nest)
            read |= nest.reads()
    return live


def _select_in_place(nests: list[Nest]) -> list[Nest]:
    """Have each block of the first product choose its own expert, and save the launch that would have.

    That product also stores the choice for later launches, so that no rounding can make them disagree with it.
    """
    chosen: dict[Buffer, Store] = {}
    for nest in nests:
        if nest.stage == "select" and [item.axis.name for item in nest.ranges] == ["token", "slot"]:
            chosen |= {store.place.buffer: store for store in inline(nest, chosen).stores()}
    host = next((nest for nest in nests if nest.stage == "up" and nest.reads() & set(chosen)), None)
    if host is None or [item.axis.name for item in host.ranges[:2]] != ["token", "slot"]:
        return _merge_alike(nests)
    point = tuple(item.axis for item in host.ranges[:2])
    saved = [store.map(partial(substitute, values=_point(store, point))) for store in chosen.values()]
    merged = inline(replace(host, body=(*host.body, *saved)), chosen)
    return [merged if nest is host else nest for nest in nests if not nest.writes() & set(chosen)]


def _merge_alike(nests: list[Nest]) -> list[Nest]:
    """Join neighbouring steps of the selection that run over the same points."""
    merged: list[Nest] = []
    for nest in nests:
        if merged and merged[-1].stage == nest.stage == "select" and merged[-1].ranges == nest.ranges:
            earlier = {store.place.buffer: store for store in merged[-1].stores()}
            merged[-1] = replace(nest, body=merged[-1].body + inline(nest, earlier).body)
        else:
            merged.append(nest)
    return merged


def _launches(nests: list[Nest], chained: set[str]) -> list[list[Nest]]:
    """Put each stage's nests in one launch, where their dependences allow. The `chained` stages share a launch."""
    reads, writes = {id(nest): nest.reads() for nest in nests}, {id(nest): nest.writes() for nest in nests}
    groups: list[list[Nest]] = []
    while nests:
        ready: dict[str, list[Nest]] = {}
        blocked: set[str] = set()
        for nest in nests:
            key = "chain" if nest.stage in chained else nest.stage
            allowed = ready.get(key, []) if key == "chain" else []
            waits = [other for other in nests if other is not nest and writes[id(other)] & reads[id(nest)]]
            if all(any(other is member for member in allowed) for other in waits):
                ready.setdefault(key, []).append(nest)
            else:
                blocked.add(key)
        whole = [group for key, group in ready.items() if key not in blocked]
        groups.append(whole[0] if whole else ready.get("chain") or next(iter(ready.values())))
        nests = [nest for nest in nests if not any(nest is member for member in groups[-1])]
    return groups


def _chain(nests: list[Nest], chunks: Range, size: int, tokens: Expr) -> Nest:
    """One block takes a chunk of tokens through all the nests in turn."""
    inner = []
    for nest in _merge_alike(sorted(nests, key=lambda nest: _CHAIN_ORDER.index(nest.stage))):
        first, *rest = nest.ranges
        if first.axis.name != "token":
            inner.append(replace(nest, ranges=tuple(rest)) if first == chunks else nest)
            continue
        token = axis(first.axis.name, first.axis.role, min(size, first.axis.limit))
        start = chunks.axis * size
        stop = tokens if chunks.axis.limit == 1 else minimum(start + size, tokens)
        nest = nest.map(partial(substitute, values={first.axis: token}))
        inner.append(replace(nest, ranges=(Range(token, start, stop, const(token.limit)), *rest)))
    return Nest((chunks,), tuple(inner), inner[0].stage)


_CHAIN_ORDER = ("logits", "select", "count", "scatter")
