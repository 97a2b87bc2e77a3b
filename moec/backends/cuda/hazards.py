"""Faults that only a GPU would show, read from a kernel's machine code. docs/gpu-checks.md gives each one's source.

The simulators run a kernel's source, so they cannot see what a compiler or an assembler adds. Each rule here follows
every path through the code, whatever its branches' conditions, and so errs on the side of refusing.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from moec.backends.cuda.launch import Binary
from moec.backends.cuda.sass import Code, Instruction, Test, disassemble, named

WARPGROUP_THREADS = 128
_OPERAND_REGISTERS = 4  # of a wgmma's A, when a thread holds it
_UNCOMMITTED = -1

is_wgmma = named("HGMMA", "QGMMA", "IGMMA")


@dataclass(frozen=True)
class Hazard:
    rule: str
    detail: str

    def __str__(self) -> str:
        return f"{self.rule}: {self.detail}"


def hazards(binary: Binary) -> list[Hazard]:
    """The first breach of each rule."""
    code = Code(disassemble(binary.cubin))
    rules = {
        "an operand of a running wgmma is overwritten": _overwritten_operands(code),
        "the sums of a running wgmma are touched": _touched_sums(code),
        "a uniform register is read and never written": _undefined_uniforms(code),
        "a packed 16-bit addition has lost its constant": _lost_constants(code),
        "a load may move ahead of the wait for the launch before": _movable_loads(code),
        "shared memory is written while another warpgroup's wgmma may read it": _early_refills(code, binary),
        "TMA reads what threads wrote, with no proxy fence": _unfenced_stores(code),
        "TMA refills what threads read, with no proxy fence": _unfenced_refills(code, binary),
        "a block may end while TMA reads its shared memory": _abandoned_stores(binary),
        "a pipelined loop passes one sum between two products": _chained_tensor_memory(binary),
    }
    return [Hazard(rule, str(found)) for rule, breaches in rules.items() if (found := next(breaches, None))]


def holds_operand(one: Instruction) -> bool:
    """Whether it is a wgmma that takes A from registers."""
    return is_wgmma(one) and one.operands[1].startswith("R")


def _is_wgmma_wait(one: Instruction) -> bool:
    return one.op.startswith("WARPGROUP.DEPBAR")


def _running(code: Code) -> dict[int, dict[int, int]]:
    """For each instruction, the wgmmas that may be unfinished when it starts, each with its age.

    A wgmma's age is the number of groups committed after its own, on the path where that is least. `gsb0` on a wgmma
    commits a group, and a wait for all but N groups finishes those of age N or more.
    """
    before: dict[int, dict[int, int]] = {number: {} for number in code.where(is_wgmma)}
    work = set(before)
    while work:
        work.remove(number := min(work))
        one, ages = code.instructions[number], before[number]
        if is_wgmma(one):
            ages = ages | {number: _UNCOMMITTED}
            if "gsb0" in one.operands:
                skipped = ages if one.guard else {}
                ages = _youngest({wgmma: age + 1 for wgmma, age in ages.items()}, skipped)
        elif _is_wgmma_wait(one) and not one.guard:
            ages = {wgmma: age for wgmma, age in ages.items() if age < int(one.operands[1], 16)}
        for to in code.successors[number] if ages else ():
            if (merged := _youngest(before.get(to, {}), ages)) != before.get(to):
                before[to] = merged
                work.add(to)
    return before


def _youngest(first: dict[int, int], second: dict[int, int]) -> dict[int, int]:
    return first | {wgmma: min(age, first.get(wgmma, age)) for wgmma, age in second.items()} if first else second


def _registers(operand: str, count: int) -> range:
    register = re.fullmatch(r"R(\d+)(\.\w+)?", operand)
    return range(int(register[1]), int(register[1]) + count) if register else range(0)


def _under_wgmmas(code: Code) -> Iterator[tuple[Instruction, list[Instruction]]]:
    """Each instruction that may run while wgmmas do, and those. The hardware orders wgmmas among themselves."""
    for number, ages in sorted(_running(code).items()):
        if not is_wgmma(code.instructions[number]):
            yield code.instructions[number], [code.instructions[wgmma] for wgmma in ages]


def _overwritten_operands(code: Code) -> Iterator[Instruction]:
    held = {one: _registers(one.operands[1], _OPERAND_REGISTERS) for one in filter(holds_operand, code.instructions)}
    for one, wgmmas in _under_wgmmas(code) if held else ():
        if (written := set(one.written())) and any(written.intersection(held.get(wgmma, ())) for wgmma in wgmmas):
            yield one


def _touched_sums(code: Code) -> Iterator[Instruction]:
    def sums(wgmma: Instruction) -> range:
        rows, columns, _ = map(int, wgmma.op.split(".")[1].split("x"))
        return _registers(wgmma.operands[0], rows * columns // WARPGROUP_THREADS)

    held = {one: sums(one) for one in filter(is_wgmma, code.instructions)}
    for one, wgmmas in _under_wgmmas(code):
        if any(register in span for register in one.mentioned() for span in {held[wgmma] for wgmma in wgmmas}):
            yield one


def _undefined_uniforms(code: Code) -> Iterator[Instruction]:
    """Assemblers of CUDA 12 may drop the instruction that starts a matrix descriptor, where there are many."""
    written = {register for one in code.instructions for register in one.written("UR")}
    # A wgmma names a block of four, of which it ignores two when its A is in registers.
    return (one for one in code.instructions if not is_wgmma(one) and one.mentioned("UR") - written)


def _lost_constants(code: Code) -> Iterator[Instruction]:
    return (one for one in code.instructions if one.op == "VIADD.16x2" and one.operands[-1] == "0x0")


def _movable_loads(code: Code) -> Iterator[Instruction]:
    """An assembler takes what is read through the read-only cache never to change, and so moves such loads freely."""
    if code.where(named("ACQBULK")):  # griddepcontrol.wait
        yield from (one for one in code.instructions if one.name == "LDG" and ".CONSTANT" in one.op)


def _unseparated(code: Code, starts: list[int], between: Test, second: Test) -> Iterator[Instruction]:
    """Each `second` that can follow one of `starts` with no `between`."""
    reached = code.reached(starts, lambda one: between(one) and not one.guard)
    return filter(second, (code.instructions[number] for number in reached))


def _early_refills(code: Code, binary: Binary) -> Iterator[Instruction]:
    """A wait covers only its own warpgroup's wgmmas, so a barrier has to come before their buffers are used again.

    TVM's kernels hand their buffers over by mbarriers, which their simulator checks.
    """
    if binary.backend != "triton" or binary.threads <= WARPGROUP_THREADS:
        return
    # The second wait of a step that holds A in registers only guards those. Triton, which did not write it, takes the
    # buffers to be busy still.
    steps = {number for wgmma in code.where(holds_operand) for number in code.shortest_cycle(wgmma)}
    firsts = code.reached(code.where(is_wgmma), _is_wgmma_wait)
    waits = [wait for wait in code.where(_is_wgmma_wait) if wait in firsts or wait not in steps]
    yield from _unseparated(code, waits, named("BAR"), named("LDGSTS", "UTMALDG", "STS", "STSM"))


def _unfenced_stores(code: Code) -> Iterator[Instruction]:
    return _unseparated(code, code.where(named("STS", "STSM")), named("FENCE"), named("UTMASTG"))


def _unfenced_refills(code: Code, binary: Binary) -> Iterator[Instruction]:
    """Where threads read a ring that TMA fills, as they do packed weights, some loop has to fence before it loads."""
    rings = dict(re.findall(r"(%\w+) = ttg\.memdesc_index (%\w+)", binary.ttgir))
    filled = re.findall(r"async_tma_copy_global_to_local [^\]]*\] (%\w+)", binary.ttgir)
    read = re.findall(r"ttg\.local_load (%\w+)", binary.ttgir)
    if {rings[slot] for slot in filled if slot in rings} & {rings[slot] for slot in read if slot in rings}:
        looped = [load for load in code.where(named("UTMALDG")) if load in code.reached([load], named())]
        if looped and all(load in code.reached([load], named("FENCE")) for load in looped):
            yield code.instructions[looped[0]]


def _abandoned_stores(binary: Binary) -> Iterator[str]:
    """Read from the TTGIR, since SASS has one instruction for this wait and for that on `cp.async`."""
    _, store, rest = binary.ttgir.rpartition("async_tma_copy_local_to_global")
    if store and not re.search(r"async_tma_store_wait .*pendings = 0", rest):
        yield f"no wait follows the store to {rest.partition('[')[0].strip()}"


def _chained_tensor_memory(binary: Binary) -> Iterator[str]:
    """Blackwell's products sum into tensor memory. Before 3.9, Triton gives each of a loop's chained products its own,
    copies the sum between them, and may start the next trip before the copy.
    """
    for _, body in re.findall(r"(?ms)^(?=( +)(?:%[^\n]*)?scf\.for (.*?)^\1})", binary.ttgir):
        sums = re.findall(r"ttng\.tc_gen5_mma %\w+, %\w+, (%\w+).*is_async", body)
        loaded_from = dict(re.findall(r"(%\w+) = ttng\.tmem_load (%\w+)", body))
        for value, into in re.findall(r"ttng\.tmem_store (%\w+), (%\w+)", body):
            if into in sums and loaded_from.get(value) in set(sums) - {into}:
                yield f"{loaded_from[value]} is copied to {into}"
