"""What a tile program gains when its threads are placed by hand, as for TVM on Hopper."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from moec.ir.dtype import F32, DType
from moec.ir.expr import Expr, Var
from moec.ir.tile import Box, If, Instruction, Lane, LaneReduce

WARP_BITS, GROUP_THREADS = 5, 128
SECOND_GROUP = 7  # the bit of a thread's number that tells two warpgroups apart
MATRIX_ROWS, WARP_ROWS, MATRIX_DEPTH_BYTES, MOST_MATRIX_COLUMNS = 64, 16, 32, 256
SWIZZLE_BYTES, SWIZZLE_PERIOD = 128, 1024

# For each bit of a lane's value, lowest first: the bit of the thread's number that gives it, or None if each thread
# holds both cases in registers. Threads that differ only in bits which a value's lanes do not use hold equal copies.
type Bits = tuple[int | None, ...]
type Side = tuple[Lane, ...]  # lanes that are flattened into one dimension, slowest first


def extent(side: Sequence[Lane]) -> int:
    return math.prod(lane.size for lane in side)


def bit_count(size: int) -> int:
    return size.bit_length() - 1


def _side_text(side: Side) -> str:
    return " * ".join(f"%{lane.name}<{lane.size}>" for lane in side)


@dataclass(frozen=True)
class Role(If):
    """The body of some of a block's warps. With two `teams`, each is a warpgroup that works alone."""

    name: str
    first: int  # thread
    threads: int
    teams: int = 1
    lead: int = 0  # slots that its first warpgroup takes of each product before the second begins
    registers: int = 0  # for each thread, once they have been shared out anew

    def header(self, condition: str) -> str:
        facts = f" teams {self.teams}" * (self.teams > 1) + f" lead {self.lead}" * bool(self.lead)
        facts += f" registers {self.registers}" * bool(self.registers)
        return f"{self.name} threads [{self.first}, {self.first + self.threads}){facts}"


@dataclass(frozen=True)
class Turns(If):
    """The two teams run the body in turn. The idle one passes over the `steps` slots of the ring that it takes."""

    steps: int

    def header(self, condition: str) -> str:
        return f"in turns of {self.steps} slots"


@dataclass(frozen=True)
class Panels(If):
    """A body of stores that each warp runs on one panel of its product after another, so as to hold little else."""

    row: Lane
    col: Lane
    width: int

    def header(self, condition: str) -> str:
        return f"in panels of {WARP_ROWS} of {_side_text((self.row,))} by {self.width} of {_side_text((self.col,))}"


@dataclass(frozen=True)
class Mapped(If):
    """A body within which every value is spread over the threads in one way, so that none ever changes layout."""

    layout: tuple[tuple[Lane, Bits], ...]

    def header(self, condition: str) -> str:
        spelt = [
            f"{_side_text((lane,))} as [{' '.join('r' if bit is None else f't{bit}' for bit in bits)}]"
            for lane, bits in self.layout
        ]
        return " ".join(["mapped", ", ".join(spelt)]).strip()


@dataclass(frozen=True)
class Tile:
    """Elements in shared memory: swizzled panels side by side along `inner`, each with a row for `outer`."""

    outer: Side
    inner: Side
    item: int  # bytes in an element
    offset: int = 0  # bytes into a slot of the ring

    @property
    def row_bytes(self) -> int:
        return min(self.item * extent(self.inner), SWIZZLE_BYTES)

    @property
    def row_length(self) -> int:
        return self.row_bytes // self.item

    @property
    def panel_bytes(self) -> int:
        return extent(self.outer) * self.row_bytes

    @property
    def size(self) -> int:
        return self.item * extent(self.outer) * extent(self.inner)

    def __str__(self) -> str:
        return f"slot+{self.offset}[{_side_text(self.outer)}, {_side_text(self.inner)}; swizzle {self.row_bytes}]"


@dataclass(frozen=True)
class Scales:
    """The fp32 factors of a slot's product: one for every `run` elements of a lane, or one in all."""

    lane: Lane | None
    run: int
    offset: int  # bytes into the slot's scales

    @property
    def size(self) -> int:
        return F32.size * (1 if self.lane is None else self.lane.size // self.run)

    def __str__(self) -> str:
        along = "" if self.lane is None else f"[{_side_text((self.lane,))}{f' / {self.run}' * (self.run > 1)}]"
        return f"scales+{self.offset}{along}"


@dataclass(frozen=True)
class Fill(Instruction):
    """Wait for the ring's next slot to be free, fill it, and hand it to the consumers.

    Each tile comes by "tma", by "cp.async", or by "store" from the producer's registers. Scales come by the last two.
    """

    copies: tuple[tuple[Tile | Scales, str, Expr], ...]

    @property
    def operands(self) -> tuple[Expr, ...]:
        return tuple(arg for _, how, source in self.copies for arg in ((source,) if how == "store" else source.args))

    @property
    def sources(self) -> tuple[Expr, ...]:
        return tuple(source for _, _, source in self.copies)

    @property
    def by_threads(self) -> bool:
        return not all(isinstance(source, Box) for source in self.sources)

    def lines(self, value: Callable[[Expr], str], place: Callable[[Expr], str]) -> list[str]:
        copies = [f"{how} {tile} = {(value if how == 'store' else place)(source)}" for tile, how, source in self.copies]
        return ["ring acquire", *copies, "ring publish"]


@dataclass(frozen=True, eq=False)
class Fragment(Var):
    """An accumulator of `wgmma`."""

    rows: Side
    cols: Side
    within: tuple[Var, ...]  # the loops around it

    @property
    def free(self) -> frozenset[Var]:  # type: ignore[override]
        return frozenset((*self.within, *self.rows, *self.cols))

    def layout(self, threads: int) -> dict[Lane, Bits]:
        """Where the PTX manual puts each element. A second warpgroup takes every other 64 rows."""
        found: dict[Lane, Bits] = {}
        second = SECOND_GROUP if threads > GROUP_THREADS else None
        for side, places in ((self.rows, [2, 3, 4, None, 5, 6, second]), (self.cols, [None, 0, 1])):
            bits = iter(places)
            found |= {lane: tuple(next(bits, None) for _ in range(bit_count(lane.size))) for lane in reversed(side)}
        return found


@dataclass(frozen=True)
class Tally(Instruction):
    """Take a panel's share of a reduction over the columns. After the last panel, `total` has the result."""

    total: Fragment
    reduction: LaneReduce

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.reduction.args

    def lines(self, value: Callable[[Expr], str], place: Callable[[Expr], str]) -> list[str]:
        return [f"tally %{self.total.name} {self.reduction.op} {value(self.reduction.args[0])}"]


@dataclass(frozen=True)
class Multiply(Instruction):
    """Take `steps` slots from the ring. For each, add the product of every pair of tiles to its fragment.

    With `scales`, each product is first summed apart, and multiplied by its own.
    """

    steps: Expr
    products: tuple[tuple[Fragment, Tile, Tile], ...]
    dtype: DType
    fenced: bool  # cp.async wrote a tile, and wgmma reads through another proxy
    rows: Expr | None  # how many of the rows are kept, where that may be few
    scales: tuple[tuple[Scales, ...], ...] = ()

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.steps,) if self.rows is None else (self.steps, self.rows)

    @property
    def fragments(self) -> list[Fragment]:
        return list(dict.fromkeys(fragment for fragment, _, _ in self.products))

    def lines(self, value: Callable[[Expr], str], place: Callable[[Expr], str]) -> list[str]:
        steps = [f"  %{fragment.name} += wgmma({a}, {b})" for fragment, a, b in self.products]
        for number, factors in enumerate(self.scales):
            steps[number] = " * ".join([steps[number], *map(str, factors)])
        facts = " fenced" * self.fenced + ("" if self.rows is None else f" for {value(self.rows)} rows")
        return [f"ring consume {value(self.steps)} slots{facts} {{", *steps, "}"]
