"""Remembers the records and patients that a model was trained on, so that it can recognise them in later input.

Only short hashes are kept, of the index's digests and keyed pseudonyms.
"""

import io
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from scanshard.shards.dataset import Dataset
from scanshard.shards.upgrade import as_keyed
from scanshard.support import storage
from scanshard.support.errors import some_of
from scanshard.support.messages import counted, log
from scanshard.support.pseudonyms import short_hash

SEEN = "seen.npz"
_DIGESTS = ("digest", "plain_digest")
# The content as stored and whatever its size or encoding, and the file that it came from.
RECORD_COLUMNS = (*_DIGESTS, "origin")
GROUP_COLUMNS = ("group", "patient", "person", "study")
COLUMNS = (*RECORD_COLUMNS, *GROUP_COLUMNS, "blank")

Rows = Mapping[str, Sequence[Any]]  # columns of an index, of which any may be missing


@dataclass(frozen=True)
class Seen:
    """Sorted hashes of the records and groups that a model was trained on, and validated on."""

    trained: NDArray[np.uint64]
    validated: NDArray[np.uint64]
    is_keyed: bool = True  # whether the dataset's pseudonyms were

    @classmethod
    def of(cls, dataset: Dataset, training: Sequence[str], validation: str | None) -> Self:
        def hashes(splits: Sequence[str]) -> NDArray[np.uint64]:
            rows = dataset.index(COLUMNS, splits).to_pydict() if splits else {}
            found = np.unique(_hashes(rows, (*RECORD_COLUMNS, *GROUP_COLUMNS)))
            return found[found != 0]

        return cls(hashes(training), hashes([validation] if validation else []), dataset.manifest.is_keyed)

    @classmethod
    def read(cls, folder: str, crc32c: int | None) -> Self | None:
        """Returns None for a model of the first release, which kept no such file."""
        path = storage.join(folder, SEEN)
        if crc32c is None:
            return None
        if not storage.exists(path) or google_crc32c.value(content := storage.read_bytes(path)) != crc32c:
            log.warning(
                "%s is missing or damaged, so the model cannot tell if it was trained on this data. Copy it again.",
                path,
            )
            return None
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            trained = arrays["trained"]
            trained = trained if arrays.get("is_keyed") else np.union1d(trained, as_keyed(trained))
            return cls(trained, arrays["validated"])

    def write(self, folder: str) -> int:
        """Returns the file's checksum."""
        content = io.BytesIO()
        np.savez(content, trained=self.trained, validated=self.validated, is_keyed=self.is_keyed)
        storage.write_bytes(storage.join(folder, SEEN), content.getvalue())
        return int(google_crc32c.value(content.getvalue()))


def warn_of_copies(dataset: Dataset, training: Sequence[str], validation: str | None) -> None:
    """Warns of validation records that have a copy in training, as when one image is filed under two patients."""
    if not validation:
        return
    rows = dataset.index(["id", *COLUMNS], [validation]).to_pydict()
    is_copy = among(Seen.of(dataset, training, None).trained, rows, RECORD_COLUMNS)
    if ids := list(itertools.compress(rows["id"], is_copy)):
        log.warning(
            "%s of the %s in %s have a copy among the training records, which flatters every validation score: %s. "
            "Remove the copies, or put them in one group with --group-column.",
            *(f"{len(ids):,}", counted(len(is_copy), "record"), validation, some_of(ids, 3)),
        )


def among(known: NDArray[np.uint64], rows: Rows, columns: Sequence[str]) -> NDArray[np.bool_]:
    """Whether each row has a known value in any of the columns."""
    hashes = _hashes(rows, columns)
    if not len(known):
        return np.zeros(hashes.shape[1], bool)
    if columns == GROUP_COLUMNS:  # the rows may be those of an earlier format
        hashes = np.concatenate([hashes, as_keyed(hashes)])
    return np.asarray((known[np.searchsorted(known, hashes).clip(max=len(known) - 1)] == hashes).any(axis=0))


def _hashes(rows: Rows, columns: Sequence[str]) -> NDArray[np.uint64]:
    """A row of hashes for each column, with 0 for no value. Blank images are alike by nature, so they have none."""
    count = len(next(iter(rows.values()), ()))
    found = np.zeros((len(columns), count), np.uint64)
    for at, name in enumerate(columns):
        if name in rows:
            found[at] = [short_hash(str(value)) if value else 0 for value in rows[name]]
        if name in _DIGESTS and "blank" in rows:
            found[at, np.array(rows["blank"], bool)] = 0
    return found
