"""What `sort` becomes: where each slot's row lies, and how a kernel walks the rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from moec.ir.dtype import I32
from moec.ir.expr import ONE, TRUE, ZERO, Expr, cast, cdiv, const, equal, evaluate, minimum, where
from moec.ir.kernel import TOKENS, Nest, Range, Role, axis, dense, reduce, span, token_axis
from moec.ir.problem import Kind, Problem
from moec.ir.schedule import Schedule
from moec.passes.kernel.nests import Names

ReadIds = Callable[[Expr, Expr], Expr]


@dataclass(frozen=True)
class Rows:
    """`index`, `token`, `slot`, `expert` and `used` describe the row at a point of `ranges`."""

    nests: tuple[Nest, ...]  # these build the layout
    shape: tuple[Expr, ...]  # the leading dimensions of a buffer of rows
    ranges: tuple[Range, ...]
    index: tuple[Expr, ...]
    token: Expr
    slot: Expr
    expert: Expr
    used: Expr
    locate: Callable[[Expr, Expr], tuple[tuple[Expr, ...], Expr]]  # (token, slot) -> its index, and whether it has one
    first: Callable[[Expr], Expr] | None = None  # where an expert's rows begin, and the one before's end


def _known(expert: Expr, experts: int) -> Expr:
    return (expert >= 0) & (expert < experts)


def unsorted_rows(ids: ReadIds, k: int, experts: int, tokens: Expr, max_tokens: int) -> Rows:
    """Each slot is its own row. With so few tokens, two seldom share an expert, and sorting would gain nothing."""
    token, slot = token_axis(max_tokens, Role.unit), axis("slot", Role.unit, k)
    used = _known(ids(token, slot), experts)
    return Rows(
        nests=(),
        shape=(tokens, const(k)),
        ranges=(span(token, tokens), span(slot)),
        index=(token, slot),
        token=token,
        slot=slot,
        expert=where(used, ids(token, slot), 0),
        used=used,
        locate=lambda t, j: ((t, j), _known(ids(t, j), experts)),
    )


def chunk_range(schedule: Schedule, tokens: Expr, max_tokens: int) -> Range:
    chunk = axis("chunk", Role.unit, -(-max_tokens // schedule.chunk))
    return span(chunk, ONE if chunk.limit == 1 else cdiv(tokens, schedule.chunk))


def sorted_rows(
    ids: ReadIds,
    k: int,
    experts: int,
    tokens: Expr,
    max_tokens: int,
    schedule: Schedule,
    problems: Mapping[Kind, Problem],
    scans: bool,
    names: Names,
) -> Rows:
    """A stable counting sort, and a table of the row tiles that it leaves, none of which spans two experts.

    Every position is a sum of counts, so none depends on the order in which blocks run. Number the slots
    p = token * k + slot, and cut them into chunks. Then:

        counts[c, e]   slots of chunk c that chose expert e
        before[c, e]   the sum of counts[:c, e]; its last row has each expert's total
        offsets[e]     the sum of the totals below e, which is e's first row
        row_of[p]      offsets[e] + before[c, e] + the earlier slots of chunk c that chose e; or -1 if e is no expert
        slot_of[row]   the inverse of row_of
        tile_table[n]  the expert, first row and end of row tile n; there are tile_count[0] of them

    With ids [2, 0, 2, 2] and a height of 2: offsets = [0, 1, 1, 4], row_of = [1, 0, 2, 3], slot_of = [1, 0, 2, 3], and
    tile_table = [(0, 0, 1), (2, 1, 3), (2, 3, 4)]. Unless it `scans` in a launch of its own, `before` is never stored.
    """
    slots, height = tokens * k, schedule.height
    most_tiles = (slots + minimum(slots, experts) * (height - 1)) // height
    chunks = chunk_range(schedule, tokens, max_tokens)
    chunk, chunk_slots = chunks.axis, min(schedule.chunk, max_tokens) * k
    first, last = chunk * chunk_slots, minimum((chunk + 1) * chunk_slots, slots)

    counts = dense(names("counts"), I32, chunks.stop, experts)
    before = dense(names("before"), I32, chunks.stop + 1, experts)  # counts summed over earlier chunks
    row_of, slot_of = dense(names("row_of"), I32, tokens, k), dense(names("slot_of"), I32, slots)
    table, tiles = (
        dense(names("tile_table"), I32, most_tiles, 4),
        dense(names("tile_count"), I32, 1),
    )  # expert, first row, end

    def expert_at(position: Expr) -> Expr:
        return ids(position // k, position % k)

    e, other = axis("expert", Role.cols, experts), axis("other", Role.depth, chunk_slots)
    hits = reduce("add", other, cast(equal(expert_at(other), e), I32), first, last)
    count = Nest((chunks, span(e)), (counts.store((chunk, e), hits),), problems[Kind.count])

    upto, earlier = axis("upto", Role.rows, chunk.limit + 1), axis("earlier", Role.depth, chunk.limit)
    running = reduce("add", earlier, where(earlier < upto, counts.load(earlier, e), 0), 0, chunks.stop)
    scan = Nest(
        (span(upto, chunks.stop + 1), span(e)),
        (before.store((upto, e), running),),
        problems[Kind.scan] if scans else None,
    )

    # A slot's rank among its chunk's slots is counted pair by pair, over no more of the chunk than its piece needs.
    width = min(schedule.tiling(problems[Kind.scatter]).rows, chunk_slots)
    piece, position = axis("piece", Role.unit, -(-chunk_slots // width)), axis("position", Role.rows, width)
    start = first + piece * width
    stop = minimum(start + width, last)
    mine = expert_at(position)
    known = _known(mine, experts)
    safe = where(known, mine, 0)
    rank: Expr = before.load(chunk, safe)
    rank += reduce("add", other, cast(equal(expert_at(other), mine) & (other < position), I32), first, stop)
    total = before.load(chunks.stop, e)
    offset = reduce("add", e, where(e < mine, total, 0))
    tile = reduce("add", e, where(e < mine, cdiv(total, height), 0)) + rank // height
    row, leads = offset + rank, known & equal(rank % height, 0)
    end = minimum(row + height, offset + before.load(chunks.stop, safe))
    stores = (
        row_of.store((position // k, position % k), where(known, row, -1)),
        slot_of.store((row,), position, known),
        *(table.store((tile, field), value, leads) for field, value in enumerate((mine, row, end))),
        tiles.store((0,), reduce("add", e, cdiv(total, height))),
    )
    scatter = Nest((chunks, span(piece), Range(position, start, stop, const(width))), stores, problems[Kind.scatter])

    offsets, which = dense(names("offsets"), I32, experts + 1), axis("which", Role.rows, experts + 1)
    starts = Nest(
        (span(which),), (offsets.store((which,), reduce("add", e, where(e < which, total, 0))),), problems[Kind.scatter]
    )

    m, p = axis("row_tile", Role.unit, evaluate(most_tiles, {TOKENS: max_tokens})), axis("row", Role.rows, height)
    return Rows(
        nests=(count, scan, scatter, starts),
        shape=(slots,),
        ranges=(Range(m, ZERO, tiles.load(0), most_tiles), Range(p, table.load(m, 1), table.load(m, 2), const(height))),
        index=(p,),
        token=slot_of.load(p) // k,
        slot=slot_of.load(p) % k,
        expert=table.load(m, 0),
        used=TRUE,
        locate=lambda t, j: ((row_of.load(t, j),), row_of.load(t, j) >= 0),
        first=offsets.load,
    )
