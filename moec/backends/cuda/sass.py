"""A cubin's machine code (SASS): its instructions, the registers that they touch, and the paths between them."""

from __future__ import annotations

import hashlib
import json
import re
import subprocess
import tempfile
import zlib
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from moec.backends.cache import cached
from moec.backends.cuda.triton.frontend import LANGUAGE_LOCK

INSTRUCTION_BYTES = 16

# Some releases follow Blackwell's operands with notes on scheduling, such as `&req={0} ?trans5`.
_LINE = re.compile(r"^\s*/\*([0-9a-f]{4,})\*/\s+(?:@(\S+) +)?([^\s;]+) *([^;&?]*?)\s*[;&?]", re.MULTILINE)
_PREDICATE = re.compile(r"!?U?P[0-9T]")
# These begin with a register that they only read.
_NO_RESULT = ("WARPSYNC", "NANOSLEEP", "RET", "BAR", "BRX", "CALL", "USETMAXREG", "UTMA")


@dataclass(frozen=True)
class Instruction:
    at: int  # its address
    guard: str  # the predicate that it runs under, if any
    op: str  # with its modifiers, as in LDG.E.128
    arguments: str

    def __str__(self) -> str:
        return f"`{self.op} {self.arguments}` at {self.at:#x}"

    @cached_property
    def name(self) -> str:
        return self.op.partition(".")[0]

    @cached_property
    def operands(self) -> list[str]:
        return self.arguments.split(", ")

    def written(self, bank: str = "R") -> range:
        """The registers of the result: a thread's own ("R"), or its warp's uniform ones ("UR")."""
        # Some instructions name a predicate result first, as in `SHFL.BFLY PT, R4, ...`.
        either = self.name in ("SHFL", "LOP3", "ULOP3", "R2UR", "ATOM", "ATOMG", "ATOMS", "ELECT", "LDG")
        first = self.operands[1] if either and _PREDICATE.fullmatch(self.operands[0]) else self.operands[0]
        result = re.fullmatch(rf"{bank}(\d+)", first)
        if not result or self.name in _NO_RESULT:
            return range(0)
        return range(int(result[1]), int(result[1]) + self._result_registers)

    def mentioned(self, bank: str = "R") -> set[int]:
        """The registers that it names, and all of its result. An operand of several is named by its first."""
        return {*map(int, re.findall(rf"\b{bank}(\d+)", self.arguments)), *self.written(bank)}

    @property
    def _result_registers(self) -> int:
        modifiers = self.op.split(".")[1:]
        if self.name == "LDSM":
            return int(modifiers[-1]) if modifiers[-1] in ("2", "4") else 1
        if self.name in ("HMMA", "QMMA", "IMMA") or "128" in modifiers:
            return 4
        wide = self.name in ("DADD", "DMUL", "DFMA") or (self.name == "CS2R" and "32" not in modifiers)
        converts = self.name in ("F2F", "I2F", "F2I") and modifiers[:1] in (["F64"], ["S64"], ["U64"])
        return 2 if wide or converts or "64" in modifiers or "WIDE" in modifiers else 1


Test = Callable[[Instruction], bool]


def named(*names: str) -> Test:
    return lambda instruction: instruction.name in names


is_matrix = named("HMMA", "QMMA", "IMMA", "HGMMA", "QGMMA", "IGMMA", "UTCHMMA", "UTCQMMA")


class Code:
    """One kernel's instructions, from `cuobjdump`'s listing. They are numbered by their position."""

    def __init__(self, listing: str) -> None:
        self.instructions = [Instruction(int(at, 16), *rest) for at, *rest in _LINE.findall(listing)]

    def where(self, test: Test) -> list[int]:
        return [number for number, instruction in enumerate(self.instructions) if test(instruction)]

    @cached_property
    def successors(self) -> list[list[int]]:
        """What may run after each. A call leads both into its function and past it, so a return leads nowhere."""
        found = []
        for number, one in enumerate(self.instructions):
            jumps = one.name in ("BRA", "CALL") and one.operands[-1].startswith("0x")
            always = not one.guard and len(one.operands) == 1 and "DIV" not in one.op
            ends = always and one.name in ("BRA", "EXIT", "RET", "BPT")
            after = [int(one.operands[-1], 16) // INSTRUCTION_BYTES] if jumps else []
            found.append([to for to in after + ([] if ends else [number + 1]) if to < len(self.instructions)])
        return found

    def reached(self, starts: Iterable[int], stop: Test) -> dict[int, int]:
        """What some path leads to from `starts` and goes no further than a `stop`, each with the step before it.

        The nearest come first, and the steps lead back along a shortest path.
        """
        came_from: dict[int, int] = {}
        queue = deque(starts)
        while queue:
            number = queue.popleft()
            for to in self.successors[number]:
                if to not in came_from:
                    came_from[to] = number
                    if not stop(self.instructions[to]):
                        queue.append(to)
        return came_from

    def shortest_cycle(self, start: int) -> list[int]:
        """The shortest path from an instruction back to itself, sorted; empty if there is none."""
        came_from, cycle = self.reached([start], named()), set()
        while start in came_from and start not in cycle:
            cycle.add(start)
            start = came_from[start]
        return sorted(cycle)


def disassemble(cubin: bytes) -> str:
    """The kernel's resource usage and its SASS. The disassembler is slow to start, so this is cached."""

    def make() -> bytes:
        return zlib.compress(re.sub(r"\s*/\* 0x[0-9a-f]{16} \*/", "", _dump(cubin, "-res-usage", "-sass")).encode(), 1)

    return zlib.decompress(cached("sass", hashlib.sha256(cubin).hexdigest(), make)).decode()


def resources(listing: str) -> tuple[int, int]:
    """A thread's registers, and its bytes of stack."""
    usage = dict(re.findall(r"\b(REG|STACK):(\d+)", listing))
    return int(usage["REG"]), int(usage["STACK"])


def parameter_offsets(cubin: bytes) -> list[int]:
    """Where each of the kernel's parameters lies in the bank of constants."""

    def make() -> bytes:
        listing = _dump(cubin, "-elf")
        (bank,) = re.findall(r"EIATTR_PARAM_CBANK\s.*\s+Value:\s+\S+ (\S+)", listing)  # its size, then its start
        offsets = re.findall(r"Ordinal : \S+\s+Offset\s+: (\S+)", listing)
        return json.dumps(sorted((int(bank, 16) & 0xFFFF) + int(offset, 16) for offset in offsets)).encode()

    return json.loads(cached("offsets", hashlib.sha256(cubin).hexdigest(), make))


def _dump(cubin: bytes, *options: str) -> str:
    with LANGUAGE_LOCK:
        from moec.backends.cuda.triton.internals import disassembler

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        command = [disassembler(), *options, file.name]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
