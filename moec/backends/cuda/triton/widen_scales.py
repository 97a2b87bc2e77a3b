"""Load a step's few scales as the aligned words that hold them.

@scale[%col<64>, %start + %group<4>]    =>    %two = @scale as words[(%col * 90 + %start) / 4 + %next<2>]
                                              byte %group of permute(half0(%two), half1(%two), by %col * 90 % 4)

Triton loads ahead only what it can copy in aligned pieces of four bytes or more. Any other load is awaited in the trip
that issues it, and reaches the threads that need it through a store to shared memory.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from moec.backends.cuda.triton.registers import Pairs, Ptx, exponent_twice, permute
from moec.ir.dtype import BF16, I16, I32, U8
from moec.ir.expr import (
    ZERO,
    Expr,
    Var,
    all_of,
    bitcast,
    cast,
    const,
    equal,
    maximum,
    minimum,
    rewrite,
    substitute,
    terms,
    walk,
    where,
)
from moec.ir.kernel import Buffer, Load, Program
from moec.ir.tile import Dot, Fold, InRange, Join, Lane, Part, Repeat, TileKernel, lanes, map_program
from moec.passes.tile.alignment import alignment

_WORD = 4  # bytes


@dataclass(frozen=True, kw_only=True)
class Words(Buffer):
    """Another buffer's memory, as one row of 32-bit words."""

    of: Buffer

    @property
    def stored(self) -> tuple[Buffer, ...]:
        return (self.of,)


class _Place(NamedTuple):
    """Where each element of a load lies."""

    load: Load
    word: Expr
    byte: Expr


def widen_scales(program: Program[TileKernel]) -> Program[TileKernel]:
    return map_program(program, lambda expr: rewrite(expr, _loop))


def _loop(fold: Expr) -> Expr | None:
    if not isinstance(fold, Fold):
        return None
    nodes = list(walk(fold))
    if dots := [node for node in nodes if isinstance(node, Dot)]:
        decoded = [dot.args[0] for dot in dots if any(isinstance(arg, Ptx) for arg in dot.args[0].args)]
    else:  # on the ordinary units, a `Join` is of 4-bit codes, and a `Repeat` of their scales
        pipelined = fold.stages > 1 and any(isinstance(node, Join) for node in nodes)
        decoded = [node for node in nodes if pipelined and isinstance(node, Repeat)]
    steps = {fold.var: fold.step} if fold.args[1] is ZERO else {}
    loads = [node for node in walk(*decoded) if isinstance(node, Load) and fold.var in node.free]
    places = {_element(place): place for load in loads if (place := _place(load, fold.var, steps))}
    elements: dict[Expr, Expr] = {place.load: element for element, place in places.items()}
    fold = rewrite(fold, elements.get)
    exponents = {exponent_twice(element): place for element, place in places.items() if element.dtype == U8}

    def raised(node: Expr) -> Expr | None:
        if not isinstance(node, Ptx) or node.args[0] not in exponents:
            return None
        # A word's even exponents fill one register, and its odd ones another, so each instruction serves two.
        _, word, byte = exponents[node.args[0]]
        two = node.with_args((where(equal(byte & 1, 0), word << 7, word >> 1) & 0x7F807F80, *node.args[1:]))
        return Pairs(BF16).twice(cast(two >> (byte & 2) * 8, I16))

    return rewrite(fold, raised)


def _element(place: _Place) -> Expr:
    dtype = place.load.dtype
    bits = cast(place.word >> place.byte * 8, U8 if dtype.size == 1 else I16)
    return bits if bits.dtype == dtype else bitcast(bits, dtype)


def _place(load: Load, step: Var, steps: dict[Var, int]) -> _Place | None:
    """None if Triton can copy the load as it is, or if it cannot be taken from words."""
    buffer, size = load.buffer, load.dtype.size
    run = next((term for term in terms(load.index[-1]) if isinstance(term, Lane)), None)
    if size >= _WORD or buffer.kind != "input" or not buffer.aligned or (run is not None and buffer.strides[-1] != 1):
        return None
    total, length = buffer.extent(1) * size, size * (1 if run is None else run.size)
    pairs = zip(load.index, buffer.strides, strict=True)
    offsets = [term * (stride * size) for index, stride in pairs for term in terms(index) if term is not run]
    fixed, moving = (sum((one for one in offsets if (step in one.free) == moves), ZERO) for moves in (False, True))
    ragged = [mask for mask in terms(load.guard, "and") if run in mask.free]
    copied_as_it_is = length > _WORD and alignment(fixed + moving, steps) >= _WORD and not ragged
    if copied_as_it_is or total % _WORD or total >= 2**31 or not lanes(fixed):
        return None

    if alignment(moving, steps) % _WORD:
        fixed, moving = fixed + moving, ZERO
    count = None if run is None or length <= _WORD else run.replace(name=f"{run.name}_word", size=length // _WORD)
    index = (fixed >> 2) + (moving >> 2) + (0 if count is None else count)
    words = Words(buffer.name, I32, (const(total // _WORD),), (1,), "input", of=buffer)
    guard = all_of(mask for mask in terms(load.guard, "and") if mask not in ragged)
    # Two words, even where one would do: Triton leaves only a load that fills its threads in a layout fit for copying.
    following = Lane("next", I32, 2, max(lane.rank for lane in lanes(index)) + 1)
    two = words.load(index + following, guard=guard & (index + following < words.shape[0]))
    value = permute(Part(following, 0, None, (two,)), Part(following, 1, None, (two,)), (fixed & 3) * 0x1111 + 0x3210)
    for mask in ragged:
        # Bytes past the row's end are the next row's, and may be NaN.
        assert isinstance(mask, InRange) and run is not None
        left = (mask.args[1] - substitute(mask.args[0], {run: ZERO})) * size - (0 if count is None else count * _WORD)
        value = permute(value, 0, 0x4444 << minimum(maximum(left, 0), _WORD) * 4 | const(0x3210))
    if run is None:
        return _Place(load, value, ZERO)
    return _Place(load, value if count is None else Repeat(count, run, (value,)), (run & _WORD // size - 1) * size)
