"""Takes an input's chunks through the models and into a store. A chunk that the store has is not run again."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from scanshard.models.running import Arrays, Forward
from scanshard.prediction.decoders import decoder_for
from scanshard.prediction.ensemble import Member
from scanshard.prediction.inputs import Input
from scanshard.prediction.parts import Parts
from scanshard.prediction.runtime import Runtime
from scanshard.shards.volumes import StoredCase
from scanshard.sources.base import Reject
from scanshard.support.errors import ScanshardError
from scanshard.support.messages import counted, log
from scanshard.support.progress import progress
from scanshard.training.chunk_store import ChunkStore, Kept
from scanshard.training.stage_cards import Embed

Run = Callable[[str, Iterator[StoredCase]], Iterator[tuple[StoredCase, Kept]]]  # on a split's cases


def fill(store: ChunkStore, input: Input, runtime: Runtime, title: str, start: Callable[[int], Run]) -> None:
    """Stores this host's unfinished chunks. `start` opens the models for so many records, if there are any."""
    written = store.written()
    pending = [own for own in input.chunks[runtime.host :: runtime.hosts] if store.file_of(own.name) not in written]
    if written:
        log.info("Resuming: %d of %s are finished.", len(written), counted(len(input.chunks), "shard"))
    if not pending:
        return
    total, done = sum(chunk.records for chunk in pending), itertools.count(1)
    run = start(total)
    with progress(title, total, "records") as show:
        for chunk in pending:
            rows, kept, rejects = [], [], list[Reject]()
            for case, found in run(chunk.split, input.cases(chunk, rejects)):
                rows.append(case.rows[0])
                kept.append(store.packed(found))
                show(min(next(done), total))
            store.write(chunk.name, input.table(chunk, rows), rejects, kept)


def infer(members: Sequence[Member], input: Input, parts: Parts, runtime: Runtime, embed: Embed = None) -> None:
    """Stores the models' outputs. With `embed`, each record's map also has each member's embedding."""

    def start(_: int) -> Run:
        size = runtime.batch_size(members[0].card.preprocessing.batch_size)
        forwards = [partial(finite, runtime.predictor(member, embed), member.folder) for member in members]
        return decoder_for(members[0].schema, input.schema)(members, forwards, input, size).run

    fill(parts, input, runtime, "Predicting", start)


def finite(forward: Forward, model: str, batch: Arrays) -> Arrays:
    """Runs a model, and stops if it gives what is no number."""
    outputs = forward(batch)
    if not all(np.isfinite(values).all() for values in outputs.values()):
        raise ScanshardError(f"{model} gives NaN. Try --precision float32, or another model.")
    return outputs
