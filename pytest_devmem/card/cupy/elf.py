"""Makes a copy of an extension module that needs no NVIDIA library.

A stub library under NVIDIA's name would also be handed to PyTorch, and would lose to a real
one that is loaded already. So the copy's imports are made into absolute addresses instead.
"""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pytest_devmem.errors import Unsupported

_DYNAMIC, _DYNSYM, _VERNEED, _VERSYM = 6, 11, 0x6FFFFFFE, 0x6FFFFFFF
_NEEDED, _ABSOLUTE, _LOCAL_FUNCTION, _HIDDEN, _WEAK = 1, 0xFFF1, 2, 2, 2
_SYMBOL = struct.Struct("<IBBHQQ")


class _Section(NamedTuple):
    offset: int
    size: int
    link: int
    entries: int


def _sections(image: bytearray) -> Iterator[tuple[int, _Section]]:
    (table,) = struct.unpack_from("<Q", image, 0x28)
    size, count = struct.unpack_from("<HH", image, 0x3A)
    for index in range(count):
        _, kind, _, _, *rest = struct.unpack_from("<IIQQQQII", image, table + index * size)
        yield kind, _Section(*rest)


def unlink(image: bytearray, resolve: Callable[[str], int]) -> None:
    """Edits `image`: each `cu...` or `nv...` function gets the address that `resolve` gives."""
    if image[:6] != b"\x7fELF\x02\x01":
        raise Unsupported("the dry run needs CuPy's wheel for 64-bit Linux")
    listed = list(_sections(image))
    sections = dict(listed)
    symbols = sections[_DYNSYM]
    strings = listed[symbols.link][1].offset

    def text(offset: int) -> str:
        return image[strings + offset : image.index(0, strings + offset)].decode()

    def is_nvidia(library: int) -> bool:
        return text(library).startswith(("libcu", "libnv"))

    for index in range(symbols.size // _SYMBOL.size):
        at = symbols.offset + index * _SYMBOL.size
        name, _, _, section, _, _ = _SYMBOL.unpack_from(image, at)
        if not section and text(name).startswith(("cu", "nv")):
            address = resolve(text(name))
            _SYMBOL.pack_into(image, at, name, _LOCAL_FUNCTION, _HIDDEN, _ABSOLUTE, address, 0)
            struct.pack_into("<H", image, sections[_VERSYM].offset + 2 * index, 0)

    # Entries cannot be removed in place, so each need of NVIDIA's becomes one more of libc.
    dynamic = sections[_DYNAMIC]
    entries = range(dynamic.offset, dynamic.offset + dynamic.size, 16)
    pairs = {at: struct.unpack_from("<qQ", image, at) for at in entries}
    needs = {at: value for at, (tag, value) in pairs.items() if tag == _NEEDED}
    libc = next(value for value in needs.values() if text(value).startswith("libc.so"))
    for at, library in needs.items():
        if is_nvidia(library):
            struct.pack_into("<Q", image, at + 8, libc)

    at = sections[_VERNEED].offset
    for _ in range(sections[_VERNEED].entries):
        _, versions, library, first, following = struct.unpack_from("<HHIII", image, at)
        if is_nvidia(library):
            struct.pack_into("<I", image, at + 4, libc)
            version = at + first
            for _ in range(versions):
                struct.pack_into("<H", image, version + 4, _WEAK)
                version += struct.unpack_from("<I", image, version + 12)[0]
        at += following
