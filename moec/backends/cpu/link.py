"""Loads an ELF object into this process. TVM would call a C compiler to make a shared library of it.

llvmlite's JIT links these objects too. But it is a whole LLVM, of 170 MB, and a bundle has to run with torch alone.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
from collections.abc import Callable
from typing import NamedTuple

from moec.errors import TargetError

_X86_64, _AARCH64 = 62, 183
_SYMBOLS, _RELOCATIONS = 2, 4  # section types
_LOADED = 2  # a section flag
_ALIGNMENT = 64

# A library may lie out of a call's reach, so calls go through a jump to the address that follows it.
_JUMPS = {_X86_64: bytes.fromhex("ff2502000000cccc"), _AARCH64: bytes.fromhex("5000005800021fd6")}

_mapped: list[mmap.mmap] = []


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int


def _page_of(word: int, target: int, place: int) -> int:
    pages = (target >> 12) - (place >> 12)
    return word | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5


def _within_page(scale: int) -> Callable[[int, int, int], int]:
    return lambda word, target, place: word | (target & 0xFFF) >> scale << 10


# (machine, relocation type) -> the 32-bit word at `place`, made to refer to `target`
_PATCHES: dict[tuple[int, int], Callable[[int, int, int], int]] = {
    **dict.fromkeys([(_X86_64, 2), (_X86_64, 4), (_AARCH64, 261)], lambda word, target, place: target - place),
    **dict.fromkeys(
        [(_AARCH64, 282), (_AARCH64, 283)], lambda word, target, place: word | (target - place) >> 2 & 0x3FFFFFF
    ),
    (_AARCH64, 275): _page_of,
    **{
        (_AARCH64, kind): _within_page(scale)
        for kind, scale in {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}.items()
    },
}


def link(binary: bytes, entry: str, resolve: Callable[[str], int]) -> tuple[bytes, int]:
    """An image that runs at any page boundary, and the entry's offset in it. `resolve` finds a library function."""
    (machine,), (table,), (count,) = (
        struct.unpack_from(f, binary, at) for f, at in (("<H", 18), ("<Q", 40), ("<H", 60))
    )
    sections = [_Section(*struct.unpack_from("<IIQQQQII", binary, table + 64 * n)) for n in range(count)]
    image = bytearray()

    def contents(section: _Section) -> bytes:
        return binary[section.offset : section.offset + section.size]

    def append(piece: bytes) -> int:
        image.extend(bytes(-len(image) % _ALIGNMENT) + piece)
        return len(image) - len(piece)

    starts = {n: append(contents(section)) for n, section in enumerate(sections) if section.flags & _LOADED}
    symbols = next(section for section in sections if section.type == _SYMBOLS)
    names, offsets, named = contents(sections[symbols.link]), [], {}
    for at, _, _, home, value, _ in struct.iter_unpack("<IBBHQQ", contents(symbols)):
        name = names[at : names.index(0, at)].decode()
        foreign = name and not home
        offsets.append(
            append(_JUMPS[machine] + struct.pack("<Q", resolve(name))) if foreign else starts.get(home, 0) + value
        )
        named[name] = offsets[-1]
    for section in sections:
        if section.type == _RELOCATIONS and section.info in starts:
            for at, kind, symbol, addend in struct.iter_unpack("<QIIq", contents(section)):
                if (machine, kind) not in _PATCHES:
                    raise TargetError(f"moec cannot load {entry}: ELF machine {machine} has relocation type {kind}")
                place = starts[section.info] + at
                (word,) = struct.unpack_from("<I", image, place)
                word = _PATCHES[machine, kind](word, offsets[symbol] + addend, place)
                struct.pack_into("<I", image, place, word & 0xFFFFFFFF)
    return bytes(image), named[entry]


def load(binary: bytes, entry: str, library: ctypes.CDLL) -> int:
    """The entry's address. The code stays for the life of the process, and is no longer writable."""
    image, offset = link(binary, entry, lambda name: ctypes.cast(library[name], ctypes.c_void_p).value or 0)
    pages = mmap.mmap(-1, len(image), mmap.MAP_PRIVATE)
    pages.write(image)
    start = ctypes.c_char.from_buffer(pages)
    if library.mprotect(ctypes.byref(start), ctypes.c_size_t(len(image)), mmap.PROT_READ | mmap.PROT_EXEC):
        raise TargetError(f"moec cannot map {entry} as code: {os.strerror(ctypes.get_errno())}")
    _mapped.append(pages)
    return ctypes.addressof(start) + offset
