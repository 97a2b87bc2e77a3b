"""Edits to Triton's PTX that keep its assembler from known faults. They add waits, and change no result."""

from __future__ import annotations

import re
from collections.abc import Iterator

_FIXED_PTX = (9, 3)  # the assembler of CUDA 13.3 keeps a running wgmma's operand registers across a loop's back edge
_CROWDED = 16  # so many wgmmas' operands, kept for the next step, spill or cost a resident block

_BLOCK_START = re.compile(r"^(?=\$L__BB|// %bb\.)", re.MULTILINE)
_REGISTER_WGMMA = re.compile(r"wgmma\.mma_async[^;}]*\},\s*\{")
_WAIT = re.compile(r"wgmma\.wait_group\.sync\.aligned (\d+);")
_FULL_WAIT = "wgmma.wait_group.sync.aligned 0;"
_BRANCH = re.compile(r"^\s*(@!?%p\d+ )?bra(\.uni)?\s+\$L__BB|\Z", re.MULTILINE)
_BARRIER = "bar.sync 0;"
_PACKED_ADD = re.compile(r"add\.([su]16)x2\s+(%r\d+), (%r\d+), (%r\d+);")


def variants(ptx: str) -> Iterator[str]:
    """Texts that compute the same, each more cautious than the one before. The first that assembles safely is kept."""
    ptx = _unpacked_additions(ptx)
    version = re.search(r"\.version (\d+)\.(\d+)", ptx)
    trusted = [ptx] if version and tuple(map(int, version.groups())) >= _FIXED_PTX else []
    if any(len(_REGISTER_WGMMA.findall(block)) >= _CROWDED for block in _BLOCK_START.split(ptx)):
        trusted = []
    drained = _drained_before_branches(ptx)
    serial = _WAIT.sub(_FULL_WAIT, drained)
    synchronised = (_WAIT.sub(rf"\g<0> {_BARRIER}", text) for text in (drained, serial))
    yield from dict.fromkeys([*trusted, drained, *synchronised])


def _unpacked_additions(ptx: str) -> str:
    """The assembler of CUDA 12.9 drops the constant from the second of two packed 16-bit additions that share it."""
    halves = r"{ .reg .b16 a, b, c, d; mov.b32 {a, b}, \3; mov.b32 {c, d}, \4; "
    return _PACKED_ADD.sub(halves + r"add.\1 a, a, c; add.\1 b, b, d; mov.b32 \2, {a, b}; }", ptx)


def _drained_before_branches(ptx: str) -> str:
    """Finish every wgmma that takes A from registers before its basic block ends.

    The wait goes last, so that the next step's copies are still issued while the tensor cores work.
    """

    def drained(block: str) -> str:
        products = list(_REGISTER_WGMMA.finditer(block))
        if not products or "0" in _WAIT.findall(block, products[-1].end()):
            return block
        end = _BRANCH.search(block, products[-1].end())
        assert end is not None
        return f"{block[: end.start()]}\n\t{_FULL_WAIT}\n{block[end.start() :]}"

    return "".join(map(drained, _BLOCK_START.split(ptx)))
