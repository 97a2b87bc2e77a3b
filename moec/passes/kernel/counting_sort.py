"""What `sort` becomes: where each slot's row lies, and how a kernel walks the rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from moec.ir.dtype import I32
from moec.ir.expr import ONE, TRUE, ZERO, Expr, cast, cdiv, const, equal, evaluate, minimum, where
from moec.ir.kernel import TOKENS, Nest, Range, Role, axis, dense, reduce, span
from moec.ir.schedule import Schedule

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
    token, slot = axis("token", Role.unit, max_tokens), axis("slot", Role.unit, k)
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


def sorted_rows(ids: ReadIds, k: int, experts: int, tokens: Expr, max_tokens: int, schedule: Schedule) -> Rows:
    """A stable counting sort, and a table of the row tiles that it leaves, none of which spans two experts.

    Every position is a sum of counts, so none depends on the order in which blocks run.
    """
    slots, height = tokens * k, schedule.tilings["up"].rows
    most_tiles = (slots + minimum(slots, experts) * (height - 1)) // height
    chunks = chunk_range(schedule, tokens, max_tokens)
    chunk, chunk_slots = chunks.axis, min(schedule.chunk, max_tokens) * k
    first, last = chunk * chunk_slots, minimum((chunk + 1) * chunk_slots, slots)

    counts = dense("counts", I32, chunks.stop, experts)
    before = dense("before", I32, chunks.stop + 1, experts)  # counts summed over earlier chunks
    row_of, slot_of = dense("row_of", I32, tokens, k), dense("slot_of", I32, slots)
    table, tiles = dense("tile_table", I32, most_tiles, 4), dense("tile_count", I32, 1)  # expert, first row, end

    def expert_at(position: Expr) -> Expr:
        return ids(position // k, position % k)

    e, other = axis("expert", Role.cols, experts), axis("other", Role.depth, chunk_slots)
    hits = reduce("add", other, cast(equal(expert_at(other), e), I32), first, last)
    count = Nest((chunks, span(e)), (counts.store((chunk, e), hits),), "count")

    upto, earlier = axis("upto", Role.rows, chunk.limit + 1), axis("earlier", Role.depth, chunk.limit)
    running = reduce("add", earlier, where(earlier < upto, counts.load(earlier, e), 0), 0, chunks.stop)
    scan = Nest((span(upto, chunks.stop + 1), span(e)), (before.store((upto, e), running),), "scan")

    # A slot's rank among its chunk's slots is counted pair by pair, over no more of the chunk than its piece needs.
    width = min(schedule.tilings["scatter"].rows, chunk_slots)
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
    scatter = Nest((chunks, span(piece), Range(position, start, stop, const(width))), stores, "scatter")

    offsets, which = dense("offsets", I32, experts + 1), axis("which", Role.rows, experts + 1)
    starts = Nest((span(which),), (offsets.store((which,), reduce("add", e, where(e < which, total, 0))),), "scatter")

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
