"""Pack nests into launches, and name each launch after its problems.

    router, select, count, scatter, gather_gemm, gemm (the shared expert), grouped_gemm, gemm, combine
    =>    router | select_count | scatter | gather_gemm (two nests) | grouped_gemm (two nests) | combine

Nests of one problem run side by side. Routing steps that share a launch run in turn, one block to a chunk of tokens.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from moec.ir.expr import Expr, const, minimum, substitute, unique
from moec.ir.kernel import Kernel, Nest, Program, Range, token_axis, token_count
from moec.ir.problem import ROUTING_KINDS, Kind, Problem
from moec.ir.schedule import Schedule
from moec.passes.kernel.counting_sort import chunk_range
from moec.passes.kernel.nests import in_order, inline, stores_of

_CHAIN = "chain"


def pack_launches(program: Program[Kernel], schedule: Schedule, riders: Collection[Problem]) -> Program[Kernel]:
    nests = [nest for kernel in program.kernels for nest in kernel.nests]
    chunks = chunk_range(schedule, token_count(program.max_tokens), program.max_tokens)
    chained: set[Kind] = set()
    if schedule.sorts:
        chained = {Kind.select, Kind.count}
        chained |= {Kind.router} if schedule.fuse_logits else set()
        chained |= {Kind.scatter} if chunks.axis.limit == 1 else set()
    else:
        nests = _merge_selects(nests)
    kernels: list[Kernel] = []
    for group in _launches(nests, chained, program.max_tokens):
        if _key(group[0], chained, program.max_tokens) == _CHAIN:
            group = [_chain(group, chunks, schedule.chunk, program.max_tokens)]
        kernels.append(Kernel("", tuple(group)))
    for rider in [kernel for kernel in kernels if _problem(kernel.nests[0]) in riders]:
        _ride(kernels, rider)
    named: list[Kernel] = []
    for kernel in kernels:
        kinds = [problem.kind for problem in kernel.problems if problem not in riders] or [kernel.problems[0].kind]
        named.append(replace(kernel, name=unique("_".join(dict.fromkeys(kinds)), {one.name for one in named})))
    return replace(program, kernels=tuple(named))


def _problem(nest: Nest) -> Problem:
    assert nest.problem is not None
    return nest.problem


def _key(nest: Nest, chained: set[Kind], max_tokens: int) -> Problem | str:
    """Nests with one key may share a launch."""
    kind = _problem(nest).kind
    by_token = kind != Kind.select or nest.ranges[0].axis is token_axis(max_tokens)
    return _CHAIN if kind in chained and by_token else _problem(nest)


def _launches(nests: list[Nest], chained: set[Kind], max_tokens: int) -> list[list[Nest]]:
    """List scheduling. A key whose nests are all ready goes first, since it then needs only the one launch."""
    reads, writes = {id(nest): nest.reads() for nest in nests}, {id(nest): nest.writes() for nest in nests}
    groups: list[list[Nest]] = []
    while nests:
        ready: dict[Problem | str, list[Nest]] = {}
        blocked: set[Problem | str] = set()
        for nest in nests:
            key = _key(nest, chained, max_tokens)
            allowed = ready.get(key, []) if key == _CHAIN else []
            waits = [other for other in nests if other is not nest and writes[id(other)] & reads[id(nest)]]
            if all(any(other is member for member in allowed) for other in waits):
                ready.setdefault(key, []).append(nest)
            else:
                blocked.add(key)
        whole = [group for key, group in ready.items() if key not in blocked]
        groups.append(whole[0] if whole else ready.get(_CHAIN) or next(iter(ready.values())))
        nests = [nest for nest in nests if not any(nest is member for member in groups[-1])]
    return groups


def _ride(kernels: list[Kernel], rider: Kernel) -> None:
    """Move a light launch into the last one before its first reader, if that comes after all that it reads."""
    others = [kernel for kernel in kernels if kernel is not rider]
    if len(others) == len(kernels):
        return  # another one rides in it by now
    reader = next((n for n, kernel in enumerate(others) if kernel.reads() & rider.writes()), len(others))
    if reader and not any(kernel.writes() & rider.reads() for kernel in others[reader - 1 :]):
        others[reader - 1] = replace(others[reader - 1], nests=(*others[reader - 1].nests, *rider.nests))
        kernels[:] = others


def _merge_selects(nests: list[Nest]) -> list[Nest]:
    """Join neighbouring steps of the selection that run over the same points."""
    merged: list[Nest] = []
    for nest in nests:
        last = merged[-1] if merged else None
        if last and _problem(last).kind == _problem(nest).kind == Kind.select and last.ranges == nest.ranges:
            merged[-1] = replace(nest, body=last.body + inline(nest, stores_of(last)).body)
        else:
            merged.append(nest)
    return merged


def _chain(nests: list[Nest], chunks: Range, size: int, max_tokens: int) -> Nest:
    """One block takes a chunk of tokens through all the nests in turn."""
    inner = []
    tokens: Expr = token_count(max_tokens)
    for nest in _merge_selects(in_order(sorted(nests, key=lambda nest: ROUTING_KINDS.index(_problem(nest).kind)))):
        first, *rest = nest.ranges
        if first.axis is not token_axis(max_tokens):
            inner.append(replace(nest, ranges=tuple(rest)) if first == chunks else nest)
            continue
        token = first.axis.replace(limit=min(size, max_tokens))
        start = chunks.axis * size
        stop = tokens if chunks.axis.limit == 1 else minimum(start + size, tokens)
        nest = nest.map(partial(substitute, values={first.axis: token}))
        inner.append(replace(nest, ranges=(Range(token, start, stop, const(token.limit)), *rest)))
    return Nest((chunks,), tuple(inner), inner[0].problem)
