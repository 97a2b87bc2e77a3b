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
    Sort,
    Spread,
    Take,
    TopK,
    argument,
    elementwise,
    mnemonic,
    scale_type,
    tensor,
)
from moec.ir.transposes import Broadcast, GroupedOuter, Outer, Put, Unpermute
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
    "Permute",
    "Put",
    "Quantize",
    "Reduce",
    "Router",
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
    "scale_type",
    "tensor",
]

OPS = (
    *(Linear, Router, Map, Reduce, TopK, Take, Sort, Permute, Spread, GroupedGemm, Combine, Expand),
    *(Decode, Quantize),
    *(Broadcast, Put, Unpermute, Outer, GroupedOuter),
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
    def lead(self) -> Input | None:
        """The input that gives a call its token count and dtype: `x`, if the results depend on it."""
        found = [op for op in self.inputs.values() if op.type.element == "model" and op.dims[:-1] == (TOKEN,)]
        return min(found, key=lambda op: op.name != "x", default=None)

    @cached_property
    def sort(self) -> Sort | None:
        return next((op for op in self.ops if isinstance(op, Sort)), None)

    @cached_property
    def names(self) -> dict[Op, str]:
        """A distinct name for each op."""
        names: dict[Op, str] = {op: name for name, op in self.inputs.items()}
        for name, op in self.results.items():
            names.setdefault(op, name)
        for op in self.ops:
            if op not in names:
                names[op] = unique(op.name or mnemonic(type(op)), {*names.values(), *self.results})
        return names
