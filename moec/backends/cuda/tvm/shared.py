"""Where everything lies in a block's shared memory."""

from __future__ import annotations

from dataclasses import dataclass

from moec.errors import TargetError
from moec.ir.expr import walk
from moec.ir.kernel import Store
from moec.ir.schedule import TvmTiling
from moec.ir.tile import Box, LaneReduce, TileKernel, exprs, lanes, statements
from moec.ir.warps import SWIZZLE_BYTES, SWIZZLE_PERIOD, WARP_BITS, WARP_ROWS, Fill, Mapped, Role, Scales, Tile, extent

BARRIER_BYTES = 8
PANEL_BYTES = WARP_ROWS * SWIZZLE_BYTES  # what a warp stores at once
_LEAST_SLOTS = 2  # a slot is released only once the next one's products have been issued
_MOST_PANELS = 8
_RESERVED = 1024  # by the driver, for each block


@dataclass(frozen=True)
class SharedPlan:
    """The ring comes first, then each warp's panels, each slot's scales, each team's exchange, and the barriers."""

    threads: int
    slots: int
    slot_bytes: int
    panels: int  # for each consumer warp
    scales: int
    scale_bytes: int  # for each slot
    exchange: int
    exchange_bytes: int  # for each team
    barriers: int  # each slot's "full", each slot's "empty", and then each team's turn
    size: int

    @property
    def staging(self) -> int:
        return self.slots * self.slot_bytes


def plan_shared(kernel: TileKernel, limit: int) -> SharedPlan:
    items = list(statements(kernel.body))
    roles = [item for item in items if isinstance(item, Role)]
    threads = sum(role.threads for role in roles) or kernel.options(TvmTiling).warps << WARP_BITS
    teams = roles[-1].teams if roles else 1
    exchange = max((_exchange_bytes(item) for item in items if isinstance(item, Mapped)), default=0)
    places = [place for item in items if isinstance(item, Fill) for place, _, _ in item.copies]

    def span(kind: type[Tile | Scales], alignment: int) -> int:
        end = max((place.offset + place.size for place in places if isinstance(place, kind)), default=0)
        return -(-end // alignment) * alignment

    slot, scales = span(Tile, SWIZZLE_PERIOD), span(Scales, BARRIER_BYTES)
    staged = any(isinstance(item, Store) and isinstance(item.place, Box) for item in items)
    panel = PANEL_BYTES * (roles[-1].threads >> WARP_BITS) if staged else 0

    def planned(slots: int, panels: int) -> SharedPlan:
        start = slots * slot + panels * panel
        barriers = start + slots * scales + teams * exchange
        size = barriers + BARRIER_BYTES * (2 * slots + teams) * bool(roles)
        return SharedPlan(threads, slots, slot, panels, start, scales, start + slots * scales, exchange, barriers, size)

    depths = range(max(_LEAST_SLOTS, kernel.tiling.stages), _LEAST_SLOTS - 1, -1) if roles else [0]
    # Panels take what the ring leaves, but only where no other block could use it.
    widths = range(_MOST_PANELS if kernel.tiling.resident else 2, 0, -1)
    options = [planned(slots, panels * staged) for slots in depths for panels in widths]
    for room in ((limit + _RESERVED) // max(1, kernel.tiling.resident) - _RESERVED, limit):
        if fitting := [option for option in options if option.size <= room]:
            return fitting[0]
    raise TargetError(f"moec_{kernel.name} needs {options[-1].size} bytes of shared memory, and a block has {limit}")


def _exchange_bytes(region: Mapped) -> int:
    layout, most = dict(region.layout), 0
    for node in walk(*exprs(region.body)):
        if isinstance(node, LaneReduce) and (
            far := sum(bit is not None and bit >= WARP_BITS for bit in layout[node.var])
        ):
            most = max(most, extent(lanes(node)) * node.dtype.size << far)
    return most
