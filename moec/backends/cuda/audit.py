"""Reads from a built kernel what decides its speed, with no GPU."""

from __future__ import annotations

import functools
import hashlib
import json
import re
import subprocess
import tempfile
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moec.backends.cache import cached
from moec.backends.cuda.triton.frontend import LANGUAGE_LOCK

if TYPE_CHECKING:
    from moec.backends.cuda.launch import Binary

SPILL_FREE_STACK = 32
PIPELINE_BUFFERS = 3

_MATRIX = re.compile(r"\b[HQI]G?MMA\.\S+")
_FULL_MATRIX_WAIT = "WARPGROUP.DEPBAR.LE gsb0, 0x0"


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
    async_copies: int  # LDGSTS, in a kernel with a dot
    buffers: int  # of a dot's operand; 0 with no main loop
    full_waits: bool  # a K step waits for all copies, or for all matrix instructions
    instructions_per_matrix: float | None  # in a K step; None if no main loop has matrix instructions

    @property
    def spills(self) -> bool:
        return self.stack > SPILL_FREE_STACK

    @property
    def pipelined(self) -> bool:
        """There is a main loop, and each has three buffers or more an operand and no full wait between K steps."""
        return self.buffers >= PIPELINE_BUFFERS and not self.full_waits


@functools.cache
def audit_binary(binary: Binary) -> Audit:
    key = f"{hashlib.sha256(binary.cubin).hexdigest()}\n{binary.shared}\n{Path(__file__).read_text()}"
    fields = json.loads(cached("audit", key, lambda: json.dumps(_measure(binary)).encode()))
    return Audit(**fields | {"matrix_instructions": tuple(fields["matrix_instructions"])})


def disassemble(binary: Binary, sass: bool = True) -> str:
    """The kernel's resource usage and SASS. Its TTGIR is `binary.ttgir`."""
    with LANGUAGE_LOCK:  # Triton's modules import each other, so two threads must not begin at once
        from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary.cubin)
        command = [knobs.nvidia.cuobjdump.path, "-res-usage", *["-sass"] * sass, file.name]
        listing = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    return re.sub(r"\s*/\* 0x[0-9a-f]{16} \*/", "", listing)


def _measure(binary: Binary) -> dict[str, Any]:
    # Disassembly takes half a second, and a kernel with no product has nothing in its SASS that is counted here.
    sass = disassemble(binary, sass="dot " in binary.ttgir or binary.ring > 0)
    usage = dict(re.findall(r"\b(REG|STACK):(\d+)", sass))
    loops = _main_loops(binary.ttgir)
    steps = _k_steps(sass)
    return {
        "registers": int(usage["REG"]),
        "stack": int(usage["STACK"]),
        "shared": binary.shared,
        "matrix_instructions": sorted(set(_MATRIX.findall(sass))),
        "tma_loads": sass.count("UTMALDG"),
        "tma_stores": sass.count("UTMASTG"),
        "register_moves": sass.count("USETMAXREG"),
        "async_copies": sass.count("LDGSTS"),
        "buffers": min((count for loop in loops for count in loop.operand_buffers), default=binary.ring),
        # ptxas adds waits of its own when it serialises wgmma, so those are read from the SASS.
        "full_waits": any(loop.drains_copies for loop in loops) or any(_FULL_MATRIX_WAIT in step for step in steps),
        "instructions_per_matrix": max((len(s) / len(_MATRIX.findall(" ".join(s))) for s in steps), default=None),
    }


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
        elif match := re.match(r"(%\w+)(?::\d+)? = \"?([\w.]+)(.*)", line):
            result, op, rest = match.groups()
            operands = [buffers.get(name, 1) for name in re.findall(r"(?<!token )%\w+", rest)]
            buffers[result] = max(operands, default=1)
            if op == "ttg.memdesc_index":
                buffers[result] = int(re.findall(r"memdesc<(\d+)x", rest)[0])
            elif op in ("ttng.warp_group_dot", "tt.dot"):
                buffers[result] = 1
                nest[-1].has_dot = True
                nest[-1].operand_buffers += operands[:2]
            elif op == "ttg.async_wait":
                nest[-1].drains_copies |= "num = 0 " in rest
    return loops


def _k_steps(sass: str) -> list[list[str]]:
    """The instructions of one trip round each main loop.

    That is the shortest path from a matrix instruction back to itself. In a flattened loop it goes round the tile's
    prologue and epilogue.
    """
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", sass)}
    successors = {at: [to for to in _successors(at, text) if to in code] for at, text in code.items()}
    matrix = {at for at, text in code.items() if _MATRIX.search(text)}
    cycles: list[set[int]] = []
    for at in sorted(matrix, reverse=True):
        if not any(at in cycle for cycle in cycles) and (found := _shortest_cycle(at, successors)):
            cycles.append(found)

    def encloses(outer: set[int], inner: set[int]) -> bool:
        return len(inner) < len(outer) and min(outer) < min(inner) and max(inner) < max(outer)

    return [[code[at] for at in cycle] for cycle in cycles if not any(encloses(cycle, other) for other in cycles)]


def _successors(at: int, text: str) -> list[int]:
    following = at + 16
    if jump := re.fullmatch(r"(@\S+ )?BRA(\S*) (.*?)(0x[0-9a-f]+)", text):
        guard, variant, condition, target = jump.groups()
        return [int(target, 16)] + ([following] if guard or condition or "DIV" in variant else [])
    return [] if text.startswith(("EXIT", "RET")) else [following]


def _shortest_cycle(start: int, successors: dict[int, list[int]]) -> set[int]:
    """Empty if there is none."""
    came_from: dict[int, int] = {}
    queue = deque([start])
    while queue and start not in came_from:
        at = queue.popleft()
        for to in successors[at]:
            if to not in came_from:
                came_from[to] = at
                queue.append(to)
    cycle: set[int] = set()
    at = start
    while at in came_from and at not in cycle:
        cycle.add(at)
        at = came_from[at]
    return cycle
