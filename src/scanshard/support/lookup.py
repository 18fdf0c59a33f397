"""Looks up one of millions of names, with a few bytes of memory for each. A dict would take sixty or more."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence

import numpy as np


class SortedNames:
    """Finds names in a sorted list. It is quickest when they are asked for in their order."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._last = names, 0

    def position(self, name: str) -> int:
        """
        >>> SortedNames(["a", "c"]).position("c"), SortedNames(["a", "c"]).position("b")
        (1, -1)
        """
        names, at = self._names, self._last + 1
        if at >= len(names) or names[at] != name:
            at = bisect_left(names, name)
            if at == len(names) or names[at] != name:
                return -1
        self._last = at
        return at


class NamesByKey:
    """Finds the names that have a key. It keeps only a hash of each key, and works out the key again to be sure."""

    def __init__(self, names: Sequence[str], key_of: Callable[[str], Hashable]) -> None:
        self._names, self._key_of = names, key_of
        hashes = np.fromiter(map(hash, map(key_of, names)), np.int64, len(names))
        self._order = np.argsort(hashes, kind="stable").astype(np.uint32)
        self._hashes = hashes[self._order]

    def __contains__(self, key: Hashable) -> bool:
        return any(self._key_of(self._names[at]) == key for at in self._candidates(key))

    def __getitem__(self, key: Hashable) -> list[str]:
        """
        >>> NamesByKey(["ab", "c", "de"], len)[2]
        ['ab', 'de']
        """
        return [name for at in self._candidates(key) if self._key_of(name := self._names[at]) == key]

    @property
    def has_keys(self) -> bool:
        """Whether some name's key is other than None."""
        return len(self._candidates(None)) < len(self._names)

    def _candidates(self, key: Hashable) -> memoryview:
        first, stop = self._hashes.searchsorted(hash(key)), self._hashes.searchsorted(hash(key), "right")
        return self._order[first:stop].data
