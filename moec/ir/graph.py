"""Level 1: a layer as SSA over whole tensors. Its types and ops can be had from here too."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from moec.ir.expr import unique
from moec.ir.ops import (
    Combine,
    Decode,
    Expand,
    GroupedGemm,
    Input,
    Linear,
    Map,
    Op,
    Permute,
    Quantize,
    Reduce,
    Router,
    Slice,
    Sort,
    Spread,
    Take,
    TopK,
    argument,
    elementwise,
    mnemonic,
    part_types,
    tensor,
)
from moec.ir.transposes import Broadcast, GroupedOuter, Outer, Pad, Put, Unpermute
from moec.ir.types import MAX_CHOICES, MAX_TOP_K, ROW, TOKEN, Dim, Element, Type, check_name

__all__ = [
    "MAX_CHOICES",
    "MAX_TOP_K",
    "OPS",
    "ROW",
    "TOKEN",
    "Broadcast",
    "Combine",
    "Decode",
    "Dim",
    "Element",
    "Expand",
    "Graph",
    "GroupedGemm",
    "GroupedOuter",
    "Input",
    "Linear",
    "Map",
    "Op",
    "Outer",
    "Pad",
    "Permute",
    "Put",
    "Quantize",
    "Reduce",
    "Router",
    "Slice",
    "Sort",
    "Spread",
    "Take",
    "TopK",
    "Type",
    "Unpermute",
    "argument",
    "check_name",
    "elementwise",
    "mnemonic",
    "part_types",
    "tensor",
]

OPS = (
    *(Linear, Router, Map, Reduce, TopK, Take, Slice, Sort, Permute, Spread, GroupedGemm, Combine, Expand),
    *(Decode, Quantize),
    *(Broadcast, Put, Pad, Unpermute, Outer, GroupedOuter),
)


@dataclass(frozen=True, eq=False)
class Graph:
    """A function from the inputs that its results depend on to those named results."""

    results: Mapping[str, Op]

    @cached_property
    def ops(self) -> tuple[Op, ...]:
        """Every live op, operands first."""
        done: dict[Op, None] = {}
        stack: list[tuple[Op, Iterator[Op]]] = [(op, iter(op.operands)) for op in reversed(list(self.results.values()))]
        while stack:
            pending = stack[-1][1]
            operand = next((candidate for candidate in pending if candidate not in done), None)
            if operand is None:
                done[stack.pop()[0]] = None
            else:
                stack.append((operand, iter(operand.operands)))
        return tuple(done)

    @cached_property
    def inputs(self) -> dict[str, Input]:
        return {op.name: op for op in self.ops if isinstance(op, Input)}

    @cached_property
    def stacks(self) -> dict[str, list[Input]]:
        """The inputs that each stacked keyword supplies, in order: both halves, or the one that this graph reads."""
        found: dict[str, list[Input]] = {}
        for op in sorted(self.inputs.values(), key=lambda op: op.half or 0):
            if op.stack and op.stack not in self.inputs:
                found.setdefault(op.stack, []).append(op)
        return {keyword: halves for keyword, halves in found.items() if len(halves) == 1 or _stackable(*halves)}

    @cached_property
    def lead(self) -> Input | None:
        """The input that gives a call its token count and dtype: `x`, if the results depend on it."""
        found = [op for op in self.inputs.values() if op.type.element == "model" and op.dims[:-1] == (TOKEN,)]
        return min(found, key=lambda op: op.name != "x", default=None)

    @cached_property
    def sort(self) -> Sort | None:
        return next((op for op in self.ops if isinstance(op, Sort)), None)

    @cached_property
    def choice(self) -> TopK | None:
        """The top-k that routes: the last one before the sort. With no sort, it is the first."""
        if self.sort is None:
            return next((op for op in self.ops if isinstance(op, TopK)), None)
        return next((op for op in reversed(Graph({"order": self.sort}).ops) if isinstance(op, TopK)), None)

    @cached_property
    def names(self) -> dict[Op, str]:
        """A distinct name for each op."""
        names: dict[Op, str] = {op: name for name, op in self.inputs.items()}
        for name, op in self.results.items():
            names.setdefault(op, name)
        taken = {*names.values(), *self.results}
        for op in self.ops:
            if op not in names:
                names[op] = unique(op.name or mnemonic(type(op)), taken)
                taken.add(names[op])
        return names

    @cached_property
    def users(self) -> dict[Op, list[Op]]:
        """The ops that take each value as an operand, each once."""
        found: dict[Op, list[Op]] = {op: [] for op in self.ops}
        for op in self.ops:
            for operand in dict.fromkeys(op.operands):
                found[operand].append(op)
        return found


def _stackable(first: Input, second: Input, *more: Input) -> bool:
    sizes = [[dim.size for dim in half.dims] for half in (first, second)]
    alike = sizes[0] == sizes[1] and (first.type.element, first.axis) == (second.type.element, second.axis)
    return alike and first.half != second.half and not more
