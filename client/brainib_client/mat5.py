"""The numeric arrays of a MAT file of version 5 to 7.

SciPy's reader trusts a file's sizes and type codes: one wrong byte can exhaust the memory, or end the process.
"""

import math
import struct
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_FIRST_ELEMENT, _HEAD_BYTES = 128, 4_096
_MATRIX, _COMPRESSED = 14, 15
_NUMERIC_CLASSES = range(6, 16)
_LOGICAL, _COMPLEX = 0x200, 0x800
_TYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}


class Variable(NamedTuple):
    """An array that has yet to be read. ``element`` is as it lies in the file, and its values begin at ``start``."""

    name: str
    shape: tuple[int, ...]
    flags: int
    element: memoryview
    start: int
    order: str

    def read(self) -> NDArray[Any]:
        """Unpack no more than the shape allows."""
        matrix = _unpacked(self.element, self.order, _HEAD_BYTES + 8 * math.prod(self.shape))
        kind, values, _ = _element(matrix, self.start, self.order)
        array = np.frombuffer(values, self.order + _TYPES[kind]).reshape(self.shape, order="F")
        return array.astype(np.complex64) if self.flags & _COMPLEX else array


def variables(data: bytes) -> Iterator[Variable | None]:
    """Yield each variable, or None for one that holds no plain numbers."""
    whole, at, order = memoryview(data), _FIRST_ELEMENT, "<" if data[126:128] == b"IM" else ">"
    while at < len(data):
        end = at + 8 + struct.unpack_from(f"{order}I", data, at + 4)[0]
        yield _variable(whole[at:end], order)
        at = end


def _variable(element: memoryview, order: str) -> Variable | None:
    head = _unpacked(element, order, _HEAD_BYTES)
    kind, _, _, _, flags = struct.unpack_from(f"{order}5I", head)
    if kind != _MATRIX:
        raise KeyError(kind)
    if flags & 0xFF not in _NUMERIC_CLASSES or flags & _LOGICAL:
        return None
    _, dimensions, at = _element(head, 24, order)
    _, name, at = _element(head, at, order)
    shape = struct.unpack(f"{order}{len(dimensions) // 4}I", dimensions)
    return Variable(bytes(name).decode("latin-1"), shape, flags, element, at, order) if name else None


def _unpacked(element: memoryview, order: str, most: int) -> memoryview:
    if struct.unpack_from(f"{order}I", element)[0] != _COMPRESSED:
        return element[:most]
    return memoryview(zlib.decompressobj().decompress(element[8 : 8 + 2 * most], most))


def _element(data: memoryview, at: int, order: str) -> tuple[int, memoryview, int]:
    """Return an element's type, its content, and where the next one begins."""
    kind, size = struct.unpack_from(f"{order}II", data, at)
    if kind >> 16:  # Up to four bytes share the tag.
        return kind & 0xFFFF, data[at + 4 : at + 4 + (kind >> 16)], at + 8
    if at + 8 + size > len(data):
        raise IndexError(size)
    return kind, data[at + 8 : at + 8 + size], at + 8 + size + -size % 8
