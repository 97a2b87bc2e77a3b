"""The constants of the GPU cost model. They answer to measurements alone: never change one to move a prediction."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Constants:
    """The defaults are estimates. Times are in microseconds."""

    launch: float = 1.5
    dependent_share: float = 0.5  # of a launch's time, which is left when it starts while the one before it drains
    block: float = 0.18  # of an SM's time
    memory_trip: float = 1.0
    cache_trip: float = 0.25
    elementwise_block: float = 2.0
    choice: float = 2.2  # a block of the decode family choosing its expert
    round: float = 0.12  # of top-k
    round_across_warps: float = 0.3
    tile_start: float = 2.5
    flat_tile_start: float = 0.5
    store_per_kilo: float = 0.08
    box_store_per_kilo: float = 0.05
    fp8_step: float = 0.35  # the waits and barriers around a step's FP8 product, before its sum can be scaled
    batched_step: float = 0.15  # the same, for a product of a few rows
    fp8_factor: float = 0.8  # without wgmma, the time of FP8 products and their scaling against bf16's
    cache_gb_per_sm: float = 48.0
    read_rate: float = 1.0  # over that of a copy
    run_bytes: float = 8.0  # what starting a new run of addresses costs memory
    gather_share: float = 0.0  # of the gathered rows, that comes from memory and not from the cache
    repeat_share: float = 0.4  # the same, of weights that another block has loaded
    issue_share: float = 1.0  # of an SM's issue slots, that a loop can use
    loop_instructions: float = 0.0  # for each of decode's weights: its share of a trip's addresses and waits
    slot_instructions: float = 1.5  # counted: more, where a thread converts an activation for each weight
    narrow_factor: float = 1.12  # for a product under 256 wide, which shared memory cannot feed at the full rate
    shallow_factor: float = 1.03  # for three buffers, against four
    sm_sharpness: float = 4.0  # of the maximum over an SM's work and its blocks' latencies
    sharpness: float = 4.0  # of the maximum over that and memory's time


PRIOR = Constants()

FITTED = Constants(
    # From `python -m bench.fit`.
    launch=2.84,
    elementwise_block=2.73,
    tile_start=2.38,
    store_per_kilo=0.186,
    fp8_step=0.299,
    cache_gb_per_sm=70.1,
    read_rate=1.02,
    gather_share=1.0,
    sm_sharpness=16.0,
    sharpness=5.09,
    # Counted by the audit.
    loop_instructions=0.6,
    # An estimate: no measured kernel is bound by its instructions.
    issue_share=0.75,
)
