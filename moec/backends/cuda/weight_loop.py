"""Counts, from a kernel's machine code, of how it streams its weights. That decides the speed of small batches."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any

from moec.backends.cuda.hazards import WARPGROUP_THREADS
from moec.backends.cuda.launch import Binary, IntParam, Launch, Source, TensorMapParam
from moec.backends.cuda.params import Operand
from moec.backends.cuda.sass import Code, Instruction, disassemble, is_matrix, named, parameter_offsets, resources
from moec.ir.dtype import I32, U8
from moec.ir.target import Target

_is_load = named("LDG", "LDGSTS", "UTMALDG")
_LOAD_BYTES = {"128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}  # any other takes 4
_CODES_PER_BYTE = 2  # of 4-bit weights, which lie in bytes or in words
_SM_REGISTERS, _SM_BLOCKS = 65536, 32
_REGISTER_STEP = 8  # a thread's registers are allotted in multiples of this
_MAP_ALIGNMENT = 64
_RESERVED_SHARED = 1024  # bytes that the driver keeps for each block

Register = tuple[str, int]  # its bank and its number


@dataclass(frozen=True)
class WeightLoop:
    """A trip is one round of the innermost loop that loads most weights.

    Where no loop loads any, it is all from the first such load to the kernel's end.
    """

    instructions_per_weight: float  # in a trip, summed over the block's threads
    loop_barriers: int
    loop_calls: int  # on any path of a trip, since a call that is skipped still makes the assembler await the loads
    awaited_loads: int  # into registers, of any tensor, that the same trip goes on to use
    barriers_before_weights: int  # on the shortest way to a load of them, which goes once through any loop
    block_bytes_in_flight: int  # of weights, at the most


def launch_counts(launch: Launch, operands: Sequence[Operand], binary: Binary, target: Target) -> dict[str, Any]:
    """What `moec compile` reports of a launch beyond its binary's audit. With no weights, most of it is None."""
    registers, _ = resources(disassemble(binary.cubin))
    resident = min(
        _SM_REGISTERS // (binary.threads * -(-registers // _REGISTER_STEP) * _REGISTER_STEP),
        (target.shared_bytes + _RESERVED_SHARED) // (binary.shared + _RESERVED_SHARED),
        target.processor_threads // binary.threads,
        _SM_BLOCKS,
    )
    on_each = min(resident, launch.blocks / target.processors)
    loop = weight_loop(launch.source, binary, _weights(launch.source, operands))
    return {
        **{field.name: loop and getattr(loop, field.name) for field in fields(WeightLoop)},
        "blocks_per_sm": math.ceil(on_each),
        "bytes_in_flight": loop and round(on_each * loop.block_bytes_in_flight),
    }


def _weights(source: Source, operands: Sequence[Operand]) -> list[str]:
    """The parameters of the largest matrices among the inputs that do not grow with the tokens."""
    buffers = (operand[0] if isinstance(operand, tuple) else operand for operand in operands)
    sizes = {
        param.name: buffer.extent(1) * buffer.dtype.size
        for param, buffer in zip(source.params, buffers, strict=True)
        if buffer and buffer.kind == "input" and len(buffer.shape) > 1 and buffer.extent(1) == buffer.extent(2)
    }
    return [name for name, size in sizes.items() if size == max(sizes.values())]


def weight_loop(source: Source, binary: Binary, weights: Collection[str]) -> WeightLoop | None:
    """`weights` names the parameters that hold them, which have one dtype. None if the kernel loads none."""
    code = Code(disassemble(binary.cubin))
    if not (sizes := _weight_loads(code, source, binary, weights)):
        return None
    cycles = [cycle for load in sizes if (cycle := code.shortest_cycle(load))]
    inner = [one for one in cycles if not any(one[0] < other[0] and other[-1] < one[-1] for other in cycles)]
    straight = list(range(min(sizes), max(code.where(named("EXIT"))) + 1))
    trip = max(inner, key=lambda cycle: sum(sizes.get(number, 0) for number in cycle), default=straight)
    loaded = sum(sizes.get(number, 0) for number in trip)
    dtype = next(param.dtype for param in source.params if param.name in weights and not isinstance(param, IntParam))
    count = loaded * _CODES_PER_BYTE if dtype in (U8, I32) else loaded // dtype.size

    issued, step = len(trip) * binary.threads, [code.instructions[number] for number in trip]
    if binary.ring:  # a producer loads, and the consumers' step is what takes the issue slots
        consumed = max(map(code.shortest_cycle, code.where(is_matrix)), key=len, default=[])
        step = [code.instructions[number] for number in consumed]
        issued = len(step) * (binary.threads - WARPGROUP_THREADS)
    awaited, in_registers = _awaited(code, trip, sizes)
    copies = [number for number in sizes if code.instructions[number].name != "LDG"]
    # A pipeline issues its first copies ahead of the loop, and each trip then replaces what it has consumed.
    ahead = sum(sizes[number] for number in _path_to(code, trip[0]) if number in copies)
    in_copies = loaded * binary.ring or max(ahead, sum(sizes[number] for number in trip if number in copies))
    first = next(number for number in code.reached([0], named()) if number in sizes)
    return WeightLoop(
        instructions_per_weight=issued / count,
        loop_barriers=sum(map(named("BAR"), step)),
        loop_calls=sum(map(named("CALL"), code.instructions[trip[0] : trip[-1] + 1])),
        awaited_loads=awaited,
        barriers_before_weights=sum(code.instructions[number].name == "BAR" for number in _path_to(code, first)),
        block_bytes_in_flight=in_copies + in_registers,
    )


def _path_to(code: Code, end: int) -> list[int]:
    came_from, path = code.reached([0], named()), []
    while end:
        path.append(end := came_from[end])
    return path


def _awaited(code: Code, trip: list[int], sizes: dict[int, int]) -> tuple[int, int]:
    """How many loads the trip uses after it has issued them, and the most bytes of weights that are pending at once."""
    pending: dict[int, range] = {}
    awaited = most = 0
    for number in trip:
        one = code.instructions[number]
        used = [load for load, registers in pending.items() if one.mentioned().intersection(registers)]
        awaited += len(used)
        pending = {load: registers for load, registers in pending.items() if load not in used}
        if one.name == "LDG":
            pending[number] = one.written()
            most = max(most, sum(sizes.get(load, 0) for load in pending))
    return awaited, most


def _weight_loads(code: Code, source: Source, binary: Binary, weights: Collection[str]) -> dict[int, int]:
    """Each instruction that loads weights, and the bytes that a block brings with it."""
    offsets, formats, position = parameter_offsets(binary.cubin), iter(binary.maps), 0
    threads = WARPGROUP_THREADS if binary.ring else binary.threads
    found, by_triton = {}, binary.backend == "triton"
    for param in source.params:
        form = next(formats) if isinstance(param, TensorMapParam) else None
        if param.name in weights and form and isinstance(param, TensorMapParam):
            # A map's address is a displacement from that of the parameters, which is a constant that precedes them.
            # Padding may come before the first of them.
            start = offsets[position] - offsets[0]
            # Triton cuts a wide box into pieces, which its warps load with one instruction.
            pieces = min(math.prod(param.box) // math.prod(form.box), source.warps) if by_triton else 1
            for number, displacement in _loads_from(code, range(offsets[0]), offsets[-1] + 1):
                if code.instructions[number].name == "UTMALDG" and 0 <= displacement - start < _MAP_ALIGNMENT:
                    found[number] = pieces * math.prod(form.box) * form.element_bytes
        elif param.name in weights:
            for number, _ in _loads_from(code, [offsets[position]], 0):
                parts = code.instructions[number].op.split(".")
                found[number] = threads * next((_LOAD_BYTES[part] for part in parts if part in _LOAD_BYTES), 4)
        # Triton passes a map's extents and strides after it.
        position += 1 + (2 * len(form.box) if form and by_triton else 0)
    return found


def _loads_from(code: Code, constants: Collection[int], reach: int) -> set[tuple[int, int]]:
    """The loads whose address comes from one of these constants, each with the sum of the literals added to it.

    That sum stops at `reach`, so that it ends in a loop.
    """

    def is_start(one: Instruction) -> bool:
        return any(int(at, 16) in constants for at in re.findall(r"c\[0x0\]\[(0x\w+)\]", one.arguments))

    starts = set(code.where(is_start))
    derived: dict[int, frozenset[tuple[Register, int]]] = dict.fromkeys(starts, frozenset())  # before each instruction
    work, found = set(starts), set()
    while work:
        work.remove(number := min(work))
        one, live = code.instructions[number], derived[number]
        inputs, results = _inputs(one), {(bank, register) for bank in ("R", "UR") for register in one.written(bank)}
        carried = {0} if number in starts else {added for register, added in live if register in inputs}
        if _is_load(one):
            found |= {(number, added) for added in carried}
            carried = set()
        literal = sum(int(x, 16) for x in one.operands if x.startswith("0x")) if "ADD" in one.name else 0
        live = frozenset(pair for pair in live if pair[0] not in results)
        live |= {(register, min(added + literal, reach)) for register in results for added in carried}
        for to in code.successors[number]:
            if not live <= derived.get(to, frozenset()):
                derived[to] = live | derived.get(to, frozenset())
                work.add(to)
    return found


def _inputs(one: Instruction) -> set[Register]:
    """Of a load, only its address or its tensor map."""
    if _is_load(one):
        text = [operand for operand in one.operands if "[" in operand][one.name != "LDG"].rpartition("[")[2]
    else:
        text = " ".join(one.operands[bool(one.written() or one.written("UR")) :])
    return {(bank, int(number)) for bank, number in re.findall(r"\b(U?R)(\d+)", text)}
