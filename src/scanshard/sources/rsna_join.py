"""Matches the rows of RSNA's tables with its files."""

from array import array
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from scanshard.sources.base import Item, Reject
from scanshard.sources.items import Items
from scanshard.sources.rsna_tables import read_slices
from scanshard.support import storage
from scanshard.support.errors import ScanshardError
from scanshard.support.hashing import pseudonym
from scanshard.support.storage.files import Files


class TableJoin:
    """Makes an item or a reject of each row. `tables` has the path of the table for each of `train` and `test`."""

    def __init__(self, files: Files, tables: Mapping[str, str]) -> None:
        self._files, self._tables = files, tables
        # Keeping every image id would take more memory than the items. So only hashes are kept, and in the rare case
        # that some are equal, the tables are read again and those ids are compared in full.
        self._join(suspects=set())
        hashes = np.sort(self._hashes)
        if suspects := set(hashes[1:][hashes[1:] == hashes[:-1]].tolist()):
            self._join(suspects)

    @property
    def unclaimed(self) -> list[str]:
        return self._files.take(np.flatnonzero(self._is_unclaimed)).paths

    def _join(self, suspects: set[int]) -> None:
        self.rejects: list[Reject] = []
        self.repeated: list[str] = []
        self._hashes = array("q")
        self._is_unclaimed = bytearray(self._files.sizes != storage.UNREADABLE)
        self.items = Items()  # frees those of the first reading
        self.items = Items.of(self._items(suspects))

    def _items(self, suspects: set[int]) -> Iterator[Item]:
        seen: dict[str, tuple[int, int | None]] = {}
        shared: dict[tuple[str, str], tuple[str, dict[str, Any]]] = {}  # one copy for all the slices of a series
        for folder, table in self._tables.items():
            split = "test" if folder == "test" else None
            for line, study, series, image, label, exam_labels in read_slices(table, labelled=folder == "train"):
                row = self._files.row_of(path := f"{folder}/{study}/{series}/{image}.dcm")
                self._hashes.append(hash(image))
                if image in seen:
                    if seen[image][1] != label:
                        raise ScanshardError(
                            f"{table}, line {line}: image {image} was listed on line {seen[image][0]} "
                            "with another label. Keep one of the two rows."
                        )
                    self.repeated.append(image)
                    self.rejects.append(Reject(path, "skipped", f"line {line} repeats image {image}"))
                elif row < 0 or not self._is_unclaimed[row]:
                    self.rejects.append(Reject(path, "rejected", "the file is missing; download it again"))
                else:
                    if (study, series) not in shared:
                        details = {"study": study, "series": series, "exam_labels": exam_labels}
                        shared[study, series] = pseudonym("study", study), details
                    group, details = shared[study, series]
                    yield Item(self._files.paths[row], group, label, split, details=details)
                if row >= 0:
                    self._is_unclaimed[row] = False
                if hash(image) in suspects:
                    seen.setdefault(image, (line, label))
