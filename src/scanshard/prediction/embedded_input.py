"""A dataset whose records a frozen encoder has embedded already, so that only the models' heads need to run."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

from scanshard.models.running import Arrays
from scanshard.prediction.embedding import input_key
from scanshard.prediction.ensemble import Member
from scanshard.prediction.inputs import DatasetInput
from scanshard.shards.dataset import Dataset
from scanshard.shards.volumes import StoredCase
from scanshard.support import storage
from scanshard.support.errors import ScanshardError
from scanshard.training.embeddings import IN_MODEL, Embeddings


class EmbeddedInput(DatasetInput):
    """It opens no shard, except for the pictures of a slide's tiles."""

    def __init__(self, dataset: Dataset, splits: Sequence[str], folder: str, members: Sequence[Member]) -> None:
        super().__init__(dataset, splits)
        self.folder = folder
        self._embeddings, self._rows = Embeddings.open(folder), dataset.examples(["id", "digest"], splits)
        for member in members:
            if member.card.encoder != self._embeddings.card.encoder:
                raise ScanshardError(
                    f"{member.folder} is no head on the frozen encoder that made {folder}. Leave out --embeddings. "
                    "If an earlier release trained it, run the same `scanshard train` again, which notes its encoder."
                )
        self.chunks = [chunk._replace(cases=partial(self._cases, chunk.rows)) for chunk in self.chunks]
        self.embedded = self._vector

    def _cases(self, rows: pa.Table) -> Iterator[StoredCase]:
        _ = self._vectors  # before the threads that make batches ask for them
        return (StoredCase([row], self.record) for row in rows.to_pylist())

    def _vector(self, case: StoredCase) -> Arrays:
        places, vectors = self._vectors
        return {"seen": vectors[places[case.id]]}

    @cached_property
    def _vectors(self) -> tuple[dict[str, int], NDArray[Any]]:
        places = {id: at for at, id in enumerate(self._rows["id"].to_pylist())}
        return places, self._embeddings.of_records(self._rows, self.name)


def embeddings_at_hand(dataset: Dataset, splits: Sequence[str], members: Sequence[Member]) -> str | None:
    """The folder in which training left the frozen encoder's embeddings of just these records, if it is whole."""
    first = members[0]
    learnt = [*first.card.trained_on, *filter(None, [first.card.validated_on])]
    if not (first.card.encoder and not first.packaged and {*splits} <= {*learnt} <= {*dataset.manifest.splits}):
        return None
    found = Embeddings.find(storage.join(first.folder, IN_MODEL))
    if not found or found.card.records is None or not found.written() >= set(found.card.files):
        return None
    is_same_encoder = all(member.card.encoder == found.card.encoder and not member.exams for member in members)
    input = DatasetInput(dataset, learnt)
    keys = {input_key(input, own) for own in ("float32", "mixed_bfloat16")}
    return found.folder if is_same_encoder and found.card.input in keys else None
