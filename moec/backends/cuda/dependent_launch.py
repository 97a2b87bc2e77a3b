"""Dependent launch: start each kernel early, and wait for the one before it as late as possible.

%a = @weights[...]; %b = @written_by_the_last_launch[...]    =>    %a = ...; sync wait; %b = ...
"""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile

from moec.ir.expr import Expr, walk
from moec.ir.kernel import Access, Buffer, Program
from moec.ir.tile import Body, If, Let, Statement, Sync, TileKernel

_WAIT = Sync("wait")


def overlap_launches(program: Program[TileKernel]) -> Program[TileKernel]:
    """A kernel lets the next one start only once its own wait is over, so all but the last launch have finished."""
    kernels = []
    unfinished = set(program.inputs)  # whatever came before the first launch may still be writing these
    for kernel in program.kernels:
        kernels.append(replace(kernel, body=_with_wait(kernel.body, unfinished)) if kernel.dependent else kernel)
        unfinished = kernel.writes()
    return replace(program, kernels=tuple(kernels))


def _with_wait(body: Body, unfinished: set[Buffer]) -> Body:
    def safe(value: Expr) -> bool:
        return not any(isinstance(node, Access) and node.buffer in unfinished for node in walk(value))

    lets = [item for item in takewhile(lambda item: isinstance(item, Let), body) if isinstance(item, Let)]
    early: list[Statement] = [item for item in lets if safe(item.value)]
    late, rest = [item for item in lets if not safe(item.value)], body[len(lets) :]
    if not late and rest and isinstance(rest[0], If) and safe(rest[0].condition):
        return (*early, replace(rest[0], body=_with_wait(rest[0].body, unfinished)), *_with_wait(rest[1:], unfinished))
    return (*early, _WAIT, *late, *rest)
