"""Takes an input's chunks through the models and into a store, and stored embeddings through a second stage."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scanshard.models.running import Arrays, Forward
from scanshard.prediction.decoders import decoder_for, embedding_key
from scanshard.prediction.ensemble import Member
from scanshard.prediction.exposure import telling_columns, voters
from scanshard.prediction.inputs import Input
from scanshard.prediction.runtime import Runtime
from scanshard.shards.encoding import as_columns, require_unique_ids
from scanshard.shards.volumes import StoredCase
from scanshard.support.errors import ScanshardError
from scanshard.support.progress import progress
from scanshard.training.card import Embed
from scanshard.training.chunk_store import MAP_COLUMNS, ChunkStore, Kept, Parts
from scanshard.training.heads import Answer, answers

Run = Callable[[str, Iterator[StoredCase]], Iterator[tuple[StoredCase, Kept]]]  # on a split's cases


def fill(store: ChunkStore, input: Input, runtime: Runtime, title: str, start: Callable[[int], Run]) -> None:
    """Stores this host's unfinished chunks. `start` opens the models for so many records, if there are any."""
    if not (pending := input.share(store, runtime)):
        return
    total, done = sum(chunk.records for chunk in pending), itertools.count(1)
    run = start(total)
    with progress(title, total, "records") as show:
        for chunk in pending:
            rows, kept = [], []
            for case, found in run(chunk.split, chunk.cases()):
                rows.append(case.rows[0])
                kept.append(store.packed(found))
                show(min(next(done), total))
            table = pa.table(as_columns(rows)) if chunk.rows is None else chunk.rows
            if chunk.rows is None and rows:
                require_unique_ids(table)
            input.keep(store, chunk, table, kept)


def infer(members: Sequence[Member], input: Input, parts: Parts, runtime: Runtime, embed: Embed = None) -> None:
    """Stores the models' outputs. With `embed`, each record's map also has each member's embedding."""

    def start(_: int) -> Run:
        size = runtime.batch_size(members[0].card.preprocessing.batch_size)
        forwards = [partial(finite, runtime.predictor(member, embed), member.folder) for member in members]
        return decoder_for(members[0].schema, input.schema)(members, forwards, input, size, runtime.pads).run

    input.expect([member.card.preprocessing for member in members])
    fill(parts, input, runtime, "Predicting", start)


def finite(forward: Forward, model: str, batch: Arrays) -> Arrays:
    """Runs a model, and stops if it gives what is no number."""
    outputs = forward(batch)
    if not all(np.isfinite(values).all() for values in outputs.values()):
        raise ScanshardError(f"{model} gives NaN. Try --precision float32, or another model.")
    return outputs


def pool(
    members: Sequence[Member], input: Input, parts: Parts, runtime: Runtime, rows: pa.Table, bags: Sequence[Any]
) -> Iterator[Answer]:
    """Yields the mean of the second stages' answers about each bag of rows. Only a batch's embeddings are in memory."""
    heads = [member.head for member in members]
    votes, places = voters(members, input, telling_columns(rows), bags), rows.select(MAP_COLUMNS)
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
