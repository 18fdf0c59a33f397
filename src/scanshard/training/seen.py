"""Remembers the records and patients that a model was trained on, so that it can recognise them in later input.

Only short hashes are kept, of the index's digests and keyed pseudonyms.
"""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from scanshard.shards.dataset import Dataset
from scanshard.shards.upgrade import as_keyed
from scanshard.support import storage
from scanshard.support.errors import ScanshardError
from scanshard.support.pseudonyms import short_hash, users_key
from scanshard.training.checkpoints import CHOICE_LOSS

SEEN = "seen.npz"
_DIGESTS = ("digest", "plain_digest")
# The content as stored and whatever its size or encoding, and the file that it came from.
RECORD_COLUMNS = (*_DIGESTS, "origin")
GROUP_COLUMNS = ("group", "patient", "person", "identity", "study")
COLUMNS = (*RECORD_COLUMNS, *GROUP_COLUMNS, "blank")

Rows = Mapping[str, Sequence[Any]]  # columns of an index, of which any may be missing


@dataclass(frozen=True)
class Seen:
    """Sorted hashes of the records and groups that a model was trained on, and validated on."""

    trained: NDArray[np.uint64]
    validated: NDArray[np.uint64]
    chosen: NDArray[np.uint64] | None  # those that chose the epoch; None if the model is too old to tell them apart
    is_keyed: bool = True  # whether the dataset's pseudonyms were

    @classmethod
    def of(
        cls,
        dataset: Dataset,
        training: Sequence[str],
        validation: str | None,
        held_out: "HeldOut",
        earlier: Self | None,
    ) -> Self:
        """`earlier` is that of the model which training started from."""
        rows = dataset.index(COLUMNS, [validation]) if validation else pa.table({"group": pa.array([], pa.string())})
        groups = dataset.examples(["group"], [validation])["group"].filter(held_out.chooses) if validation else []
        choosing = rows.filter(pc.field("group").isin(groups)) if len(groups) else rows.slice(0, 0)
        trained, is_keyed = _known(dataset.index(COLUMNS, training)), dataset.manifest.is_keyed
        validated = _known(rows)
        if earlier:
            trained, validated = np.union1d(trained, earlier.trained), np.union1d(validated, earlier.validated)
        return cls(trained, validated, _known(choosing), is_keyed and (not earlier or earlier.is_keyed))

    @classmethod
    def read(cls, folder: str, crc32c: int | None) -> Self | None:
        """Returns None for a model of the first release, which kept no such file."""
        path = storage.join(folder, SEEN)
        if crc32c is None:
            return None
        if not storage.exists(path) or google_crc32c.value(content := storage.read_bytes(path)) != crc32c:
            raise ScanshardError(
                f"{path} is missing or damaged, so the model cannot tell what it was trained on. "
                "Copy the model's whole folder again."
            )
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            trained, validated = (
                arrays[name] if arrays.get("is_keyed") else np.union1d(arrays[name], as_keyed(arrays[name]))
                for name in ("trained", "validated")
            )
            return cls(trained, validated, arrays.get("chosen"), bool(arrays.get("is_keyed")))

    def with_key(self) -> Self:
        """Earlier releases kept plain hashes, from which an id could be guessed. Those must not be handed on."""
        if self.is_keyed:
            return self
        users_key()  # makes one, if there is none yet
        each = (self.trained, self.validated, self.chosen)
        trained, validated, chosen = (own if own is None else np.unique(as_keyed(own)) for own in each)
        return replace(self, trained=trained, validated=validated, chosen=chosen, is_keyed=True)  # type: ignore[arg-type]

    def write(self, folder: str) -> int:
        """Returns the file's checksum."""
        content = io.BytesIO()
        np.savez(content, **{name: own for name, own in vars(self).items() if own is not None})
        storage.write_bytes(storage.join(folder, SEEN), content.getvalue())
        return int(google_crc32c.value(content.getvalue()))


@dataclass(frozen=True)
class HeldOut:
    """What each validation example is used for. One that chooses the best epoch cannot also say how good that is."""

    scores: NDArray[np.bool_]
    chooses: NDArray[np.bool_]

    @classmethod
    def of(
        cls,
        dataset: Dataset,
        training: Sequence[str],
        validation: str | None,
        options: Mapping[str, Any],
        earlier: Seen | None = None,
    ) -> Self:
        """Every second group chooses, if training's `options` ask for that. No copy of a used record is scored.

        A trial's scores choose among trials, so it is scored on those that choose. With a test split, those are all.
        Nobody is used whom the `earlier` model was trained on.
        """
        if not validation:
            return cls(np.zeros(0, bool), np.zeros(0, bool))
        rows = dataset.examples([*RECORD_COLUMNS, "blank", "group"], [validation])
        trained = _known(dataset.index([*RECORD_COLUMNS, "blank"], training))
        is_new, chooses = ~among(trained, rows.to_pydict(), RECORD_COLUMNS), np.zeros(len(rows), bool)
        if earlier:
            is_new &= ~_in_seen_groups(dataset, validation, earlier.trained, rows["group"])
        if options.get("trial") and has_labelled_test(dataset):
            return cls(is_new, is_new)
        if chooses_epoch(options) or options.get("trial"):
            truth = dataset.truth([validation]).reshape(len(rows), -1)
            by_label = np.lexsort(truth.T)  # so that both halves get each label
            turns = pc.dictionary_encode(rows["group"].take(by_label).combine_chunks()).indices.to_numpy()
            chooses[by_label] = turns % 2 == 0
        if options.get("trial"):
            return cls(is_new & chooses, is_new & chooses)
        is_copy = among(_known(rows.drop_columns("group").filter(chooses)), rows.to_pydict(), RECORD_COLUMNS)
        return cls(is_new & ~chooses & ~is_copy, is_new & chooses)

    def of_units(self, bags: Sequence[Any]) -> Self:
        """The same for units, each of which is given as its examples."""
        return type(self)(*(np.array([own[bag].all() for bag in bags], bool) for own in (self.scores, self.chooses)))

    def report(self, scores_of: Callable[[NDArray[np.bool_]], dict[str, float]]) -> dict[str, float]:
        """An epoch's entries in the history. `scores_of` gives those of some examples, with their loss first."""
        choice = {CHOICE_LOSS: next(iter(scores_of(self.chooses).values()))} if self.chooses.any() else {}
        return (scores_of(self.scores) if self.scores.any() else {}) | choice


def _in_seen_groups(dataset: Dataset, split: str, known: NDArray[np.uint64], groups: pa.ChunkedArray) -> NDArray[Any]:
    """Whether each of the `groups` has a known record or patient in the split."""
    rows = dataset.index(COLUMNS, [split])
    is_seen = among(known, columns := rows.to_pydict(), RECORD_COLUMNS) | among(known, columns, GROUP_COLUMNS)
    return pc.is_in(groups, rows["group"].filter(is_seen).combine_chunks()).to_numpy()


def groups_in(dataset: Dataset, splits: Sequence[str]) -> NDArray[Any]:
    """A number for each example's group. They go by first appearance, so that no key can change an interval."""
    return pc.dictionary_encode(dataset.examples(["group"], splits)["group"].combine_chunks()).indices.to_numpy()


def has_labelled_test(dataset: Dataset) -> bool:
    return "test" in dataset.manifest.splits and bool(dataset.schema.target.is_known(dataset.truth(["test"])).any())


def chooses_epoch(options: Mapping[str, Any]) -> bool:
    return options.get("keep") == "best" or bool(options.get("patience"))


def _known(rows: pa.Table) -> NDArray[np.uint64]:
    found = np.unique(_hashes(rows.to_pydict(), (*RECORD_COLUMNS, *GROUP_COLUMNS)))
    return found[found != 0]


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
