"""Register-blocked matrix products that read their right factor where it lies."""

from __future__ import annotations

from moec.backends.cpu.along_columns import AlongColumns
from moec.backends.cpu.along_depth import AlongDepth
from moec.backends.cpu.blocked import Left, Right
from moec.backends.cpu.instruction_sets import InstructionSet
from moec.backends.tirx.code import LINE_BYTES, Code, Memory, Value


def multiply(
    code: Code, isa: InstructionSet, left: Left, right: Right, depth: Value, chunk: int, out: Memory, at: Value
) -> None:
    """Add the product to the rows that begin at `at` in `out`."""
    if not isinstance(depth, int):
        AlongColumns(code, isa, left, right, out, at).run(0, depth)
        return
    step = LINE_BYTES // right.dtype.size
    whole = depth // step * step if right.stride == 1 else 0
    if whole:
        AlongDepth(code, isa, left, right, out, at).run(whole, chunk)
    if whole < depth:
        AlongColumns(code, isa, left, right, out, at).run(whole, depth)
