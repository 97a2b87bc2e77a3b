"""Reads from a built kernel what decides its speed, with no GPU."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from moec.backends.cuda.hazards import holds_operand
from moec.backends.cuda.launch import Binary
from moec.backends.cuda.sass import Code, Instruction, disassemble, is_matrix, named, resources

SPILL_FREE_STACK = 32
PIPELINE_BUFFERS = 3


@dataclass(frozen=True)
class Audit:
    """A main loop is an innermost loop that holds a dot. The last three fields describe a kernel's worst."""

    registers: int
    stack: int  # bytes a thread
    shared: int  # bytes a block
    matrix_instructions: tuple[str, ...]  # the distinct ones, sorted
    tma_loads: int  # UTMALDG instructions
    tma_stores: int  # UTMASTG
    register_moves: int  # USETMAXREG
    async_copies: int  # LDGSTS
    buffers: int  # of a dot's operand; 0 with no main loop
    full_waits: bool  # a K step waits for all copies, or needlessly for all matrix instructions
    instructions_per_matrix: float | None  # in a K step; None if no main loop has matrix instructions

    @property
    def spills(self) -> bool:
        return self.stack > SPILL_FREE_STACK

    @property
    def pipelined(self) -> bool:
        """There is a main loop, and each has three buffers or more an operand and no full wait between K steps."""
        return self.buffers >= PIPELINE_BUFFERS and not self.full_waits


def audit_all(binaries: Sequence[Binary]) -> list[Audit]:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(audit, binaries))


@functools.cache
def audit(binary: Binary) -> Audit:
    listing = disassemble(binary.cubin)
    code, loops = Code(listing), _main_loops(binary.ttgir)
    steps = _k_steps(code)
    return Audit(
        *resources(listing),
        shared=binary.shared,
        matrix_instructions=tuple(sorted({one.op for one in code.instructions if is_matrix(one)})),
        tma_loads=len(code.where(named("UTMALDG"))),
        tma_stores=len(code.where(named("UTMASTG"))),
        register_moves=len(code.where(named("USETMAXREG"))),
        async_copies=len(code.where(named("LDGSTS"))),
        buffers=min((count for loop in loops for count in loop.operand_buffers), default=binary.ring),
        full_waits=any(loop.drains_copies for loop in loops) or any(map(_drains_products, steps)),
        instructions_per_matrix=max((len(step) / sum(map(is_matrix, step)) for step in steps), default=None),
    )


def _drains_products(step: list[Instruction]) -> bool:
    """ptxas adds waits of its own when it serialises wgmma. A step that holds A in registers has to end with one."""
    needed = any(map(holds_operand, step))
    return sum(one.op == "WARPGROUP.DEPBAR.LE" and one.operands[1] == "0x0" for one in step) > needed


@dataclass
class _Region:
    """A loop or a branch of the TTGIR."""

    is_loop: bool
    operand_buffers: list[int] = field(default_factory=list)
    has_dot: bool = False
    has_main_loop: bool = False
    drains_copies: bool = False


def _main_loops(ttgir: str) -> list[_Region]:
    loops = []
    nest = [_Region(is_loop=False)]
    buffers: dict[str, int] = {}  # for each value, the depth of the ring of shared memory that it comes from
    for line in map(str.strip, ttgir.splitlines()):
        if line.startswith("}"):
            closed = nest.pop()
            is_main = closed.is_loop and closed.has_dot and not closed.has_main_loop
            nest[-1].has_main_loop |= is_main or closed.has_main_loop
            if is_main:
                loops.append(closed)
            elif not closed.is_loop and closed.has_dot:  # with no dot, a branch is a tile's prologue or epilogue
                nest[-1].has_dot = True
                nest[-1].operand_buffers += closed.operand_buffers
                nest[-1].drains_copies |= closed.drains_copies
        if line.endswith("{"):
            nest.append(_Region(is_loop=bool(re.search(r"\bscf\.for\b|^} do\b", line))))
            buffers |= {carried: buffers.get(start, 1) for carried, start in re.findall(r"(%\w+) = (%\w+)", line)}
        elif match := re.match(r"(?:(%\w+)(?::\d+)? = )?\"?([\w.]+)(.*)", line):
            result, op, rest = match.groups()
            operands = [buffers.get(name, 1) for name in re.findall(r"(?<!token )%\w+", rest)]
            buffers[result] = max(operands, default=1)
            if op == "ttg.memdesc_index":
                buffers[result] = int(re.findall(r"memdesc<(\d+)x", rest)[0])
            elif op in ("ttng.warp_group_dot", "ttng.tc_gen5_mma", "tt.dot"):
                buffers[result] = 1
                nest[-1].has_dot = True
                nest[-1].operand_buffers += operands[:2]
            elif op == "ttg.async_wait":
                nest[-1].drains_copies |= "num = 0 " in rest
    return loops


def _k_steps(code: Code) -> list[list[Instruction]]:
    """The instructions of one trip round each main loop.

    That is the shortest path from a matrix instruction back to itself. In a flattened loop it goes round the tile's
    prologue and epilogue.
    """
    cycles: list[list[int]] = []
    for number in reversed(code.where(is_matrix)):
        # A product after the main loop, such as a low-rank term, has a cycle that goes through that loop too.
        if (found := code.shortest_cycle(number)) and all(len(found) < len(one) for one in cycles if number in one):
            cycles.append(found)

    def encloses(outer: list[int], inner: list[int]) -> bool:
        return len(inner) < len(outer) and outer[0] < inner[0] and inner[-1] < outer[-1]

    innermost = [cycle for cycle in cycles if not any(encloses(cycle, other) for other in cycles)]
    return [[code.instructions[number] for number in cycle] for cycle in innermost]
