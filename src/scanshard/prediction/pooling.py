"""Applies each model's second stage to its own embeddings of a unit, and averages the answers."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scanshard.prediction.decoders import embedding_key
from scanshard.prediction.ensemble import Member, telling_columns, voters
from scanshard.prediction.parts import Parts
from scanshard.prediction.runtime import Runtime
from scanshard.support.progress import progress
from scanshard.training.chunk_store import MAP_COLUMNS
from scanshard.training.heads import Answer, AttentionHead, ExamHead, answers


def pool(
    members: Sequence[Member],
    runtime: Runtime,
    fingerprints: Collection[str],
    parts: Parts,
    rows: pa.Table,
    bags: Sequence[Any],
) -> Iterator[Answer]:
    """Yields the answer about each bag of rows. Only a batch's embeddings are in memory at a time."""
    heads = [ExamHead(each.exams.length) if each.exams and not each.pooling else AttentionHead() for each in members]
    votes, places = voters(members, fingerprints, telling_columns(rows), bags), rows.select(MAP_COLUMNS)
    units = (stored_embeddings(members, parts, places.take(bag)) for bag in bags)
    with progress("Pooling", len(bags), "units") as show:
        for number, found in enumerate(answers(heads, list(map(runtime.second_stage, members)), units)):
            of_unit, of_records = zip(*itertools.compress(found, votes[:, number]), strict=True)
            yield Answer(np.mean(of_unit, axis=0), np.mean(of_records, axis=0))
            show(number + 1)


def stored_embeddings(members: Sequence[Member], parts: Parts, rows: pa.Table) -> list[NDArray[np.float32]]:
    """Each model's embeddings of the rows. They are zeros where the model was trained on the split, and did not run."""
    found = [np.zeros((len(rows), member.embedding_width), np.float32) for member in members]
    for number, row in enumerate(rows.select(MAP_COLUMNS).to_pylist()):
        kept = parts.read_map(row)
        for at, own in enumerate(found):
            own[number] = kept.get(embedding_key(at), 0)
    return found
