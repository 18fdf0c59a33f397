"""Fetches many small parts of a file in few requests."""

from collections.abc import Sequence

import numpy as np

from scanshard.support import storage

_LARGEST_GAP_BYTES = 64 * 2**10  # cheaper to read through than to ask again


def fetch_ranges(path: str, ranges: Sequence[tuple[int, int]]) -> list[memoryview]:
    """The bytes at each start and length, with neighbours fetched in one request."""
    requests: list[list[int]] = []
    for start, length in sorted(each for each in ranges if each[1]):
        if requests and start <= requests[-1][1] + _LARGEST_GAP_BYTES:
            requests[-1][1] = max(requests[-1][1], start + length)
        else:
            requests.append([start, start + length])
    fetched = [memoryview(storage.read_bytes(path, start, end - start)) for start, end in requests]
    owners = np.searchsorted([start for start, _ in requests], [start for start, _ in ranges], side="right") - 1
    return [
        fetched[owner][start - requests[owner][0] :][:length] if length else memoryview(b"")
        for (start, length), owner in zip(ranges, owners, strict=True)
    ]
