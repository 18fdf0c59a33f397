"""DICOM's lookup tables: for modality values, for display and for palettes (PS3.3 C.7.6.3.1.5, C.7.9.2, C.11)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom.dataset import Dataset

_DISCRETE, _LINEAR, _INDIRECT = range(3)
_MOST_ENTRIES = 2**16


def lookup_table(item: Dataset, signed: bool, name: str = "LUT") -> tuple[int, NDArray[Any]]:
    """The first value mapped, and the entries: uint8 if they are packed two to a word, else uint16."""
    count, first, bits = (int(number) for number in item[f"{name}Descriptor"].value)
    count = count % _MOST_ENTRIES or _MOST_ENTRIES
    if signed or item.original_encoding[0]:  # with implicit VR, the sign that pydicom gave it is only a guess
        first = first % 2**16 - 2**16 * (signed and first % 2**16 >= 2**15)
    if f"{name}Data" in item:
        is_packed = isinstance(data := item[f"{name}Data"].value, bytes) and len(data) < 2 * count
        table = _entries(item, f"{name}Data", is_packed)
    else:
        keyword = f"Segmented{name}Data"
        # Segments of 8-bit entries come as bytes or as words. As bytes, the first has a length in its second byte.
        segments = _entries(item, keyword, bits == 8 and _entries(item, keyword, True)[1] > 0)
        table = np.array(_expanded(segments.tolist(), segments.itemsize), segments.dtype)
    if len(table) < count:
        raise ValueError(f"a lookup table declares {count} entries and holds {len(table)}")
    return first, table[:count]


def looked_up(stored: NDArray[Any], first: int, table: NDArray[Any]) -> NDArray[Any]:
    found: NDArray[Any] = table[np.clip(stored.astype(np.int64) - first, 0, len(table) - 1)]
    return found


def palette_colours(dataset: Dataset, stored: NDArray[Any]) -> tuple[NDArray[Any], int]:
    """Returns the pixels as RGB, and the value of white.

    White is judged from the entries themselves, since their depth is often misstated.
    """
    tables = [
        lookup_table(dataset, stored.dtype.kind == "i", f"{colour}PaletteColorLookupTable")
        for colour in ("Red", "Green", "Blue")
    ]
    white = 255 if max(table.max() for _, table in tables) < 256 else 65535
    return np.stack([looked_up(stored, *table) for table in tables], axis=-1), white


def _entries(item: Dataset, keyword: str, is_packed: bool) -> NDArray[Any]:
    element = item[keyword]
    if not isinstance(element.value, bytes):
        return np.atleast_1d(np.asarray(element.value)).astype(np.uint16)
    if is_packed and (element.VR == "OB" or item.original_encoding[1] is not False):
        return np.frombuffer(element.value, np.uint8)
    words = np.frombuffer(element.value, ">u2" if item.original_encoding[1] is False else "<u2").astype("<u2")
    return words.view(np.uint8) if is_packed else words


def _expanded(data: Sequence[int], size: int) -> list[int]:
    """A segmented table's entries, from its numbers of `size` bytes each."""
    table: list[int] = []

    def add(position: int, may_refer: bool) -> int:
        opcode, length = data[position : position + 2]
        start = position + 2
        if opcode == _DISCRETE and length:
            table.extend(data[start : start + length])
            return start + length
        if opcode == _LINEAR and length and table:
            step = (data[start] - table[-1]) / length
            table.extend(np.rint(np.linspace(table[-1] + step, data[start], length)).astype(int).tolist())
            return start + 1
        if opcode == _INDIRECT and may_refer:
            parts = data[start : start + 4 // size]
            copied = sum(part << 8 * size * number for number, part in enumerate(parts)) // size  # it counts bytes
            for _ in range(length):
                copied = add(copied, may_refer=False) if len(table) < _MOST_ENTRIES else copied
            return start + len(parts)
        raise ValueError("a segmented palette is malformed")

    position = 0
    while position + 2 < len(data) and len(table) < _MOST_ENTRIES:
        position = add(position, may_refer=True) if any(data[position : position + 2]) else position + 2
    return table
