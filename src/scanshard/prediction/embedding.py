"""Streams chunks of records through an encoder, and writes each chunk's embeddings as a Parquet file."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf
from numpy.typing import NDArray

from scanshard.feeding.batches import padded_batches
from scanshard.feeding.decoding import decode
from scanshard.feeding.volume_preprocessing import VolumePreprocessing
from scanshard.prediction.case_inference import in_full_batches
from scanshard.prediction.inference import batch_size_for
from scanshard.prediction.inputs import Chunk, Input
from scanshard.prediction.raw_input import RawInput
from scanshard.shards.encoding import as_columns
from scanshard.shards.receipts import Receipt, write_receipt
from scanshard.shards.summary import report_rejects
from scanshard.sources.base import Reject
from scanshard.support import storage
from scanshard.support.config.options import DeviceOptions
from scanshard.support.errors import ScanshardError
from scanshard.support.hashing import fingerprint
from scanshard.support.messages import counted, log
from scanshard.support.progress import progress
from scanshard.support.storage.documents import write_document
from scanshard.training.backends import Backend, Forward, wait_for_hosts
from scanshard.training.embedder import Embedder
from scanshard.training.embeddings import (
    CARD,
    COLUMN,
    FORMAT_VERSION,
    LOCK,
    REJECTS,
    EmbeddingCard,
    Embeddings,
    with_vectors,
)
from scanshard.training.networks import precision_policy, register_custom_layers, set_precision
from scanshard.training.objectives import Plain

Shape = tuple[int, int]  # of a file: how many vectors it holds, and their width

_RECORDS_AT_ONCE = 50_000  # whose vectors are held in memory, unless one shard has more


def embed_into(
    out: str,
    embedder: Embedder,
    input: Input,
    backend: Backend,
    options: DeviceOptions,
    *,
    may_replace: bool,
    afresh: bool = False,
) -> Embeddings:
    """Every host embeds its share of the chunks that the folder lacks."""
    precision = precision_policy(options, backend.accelerator)
    card = EmbeddingCard(
        format_version=FORMAT_VERSION,
        model=embedder.model,
        weights=embedder.weights,
        is_trained=embedder.is_trained,
        preprocessing=embedder.preprocessing,
        encoder=embedder.key,
        input=fingerprint([input.key, precision]),
        files=list(map(_file_of, input.chunks)),
    )
    folder = Embeddings(out, card)
    folder.check_takeover(input.name, may_replace=may_replace or afresh)
    wait_for_hosts(backend)  # every host has looked, before host 0 changes anything
    with storage.exclusive(folder.path(LOCK), out) if backend.host == 0 else nullcontext():
        if backend.host == 0:
            folder.claim(afresh=afresh)
        wait_for_hosts(backend)
        written = folder.written()
        pending = [chunk for chunk in input.chunks[backend.host :: backend.hosts] if _file_of(chunk) not in written]
        if written and pending:
            log.info("Resuming: %d of %s are embedded.", len(written), counted(len(input.chunks), "shard"))
        shapes = _embed_chunks(folder, embedder, input, pending, backend, options) if pending else {}
        wait_for_hosts(backend)  # all files are written
        if backend.host == 0:
            _finish(folder, input, shapes)
        wait_for_hosts(backend)
    return Embeddings.open(out)


def _file_of(chunk: Chunk) -> str:
    return f"{chunk.name.removesuffix('.tfrec.gz')}.parquet"


def _embed_chunks(
    folder: Embeddings,
    embedder: Embedder,
    input: Input,
    chunks: Sequence[Chunk],
    backend: Backend,
    options: DeviceOptions,
) -> dict[str, Shape]:
    """Returns the shape of each file that it wrote."""
    register_custom_layers(options)
    own = backend.of_this_host()
    with own.scope():
        network = embedder.network()
        set_precision(network, precision_policy(options, backend.accelerator))
        forward = own.forward(Plain(network))
    are_volumes = isinstance(embedder.preprocessing, VolumePreprocessing)
    size, embed = batch_size_for(options, backend, are_volumes) // backend.hosts, _cases if are_volumes else _records
    at_once = min(input.chunks_at_once, _RECORDS_AT_ONCE // max(1, *(chunk.records for chunk in chunks))) or 1
    total, done = sum(chunk.records for chunk in chunks), itertools.count(size, size)
    about = "about " * isinstance(input, RawInput)  # a slide's tiles are counted before its glass is left out
    log.info("Embedding %s%s with %s.", about, counted(total, "record"), embedder.model)
    shapes = {}
    with progress("Embedding", total, "records") as show:

        def checked(inputs: Any) -> NDArray[Any]:
            if not np.isfinite(found := forward(inputs)).all():
                raise ScanshardError(f"{embedder.model} gives NaN. Try --precision float32, or another model.")
            show(min(next(done), total))
            return found

        for start in range(0, len(chunks), at_once):
            together = chunks[start : start + at_once]
            for chunk, content in zip(together, embed(embedder, checked, input, together, size), strict=True):
                write_receipt(folder.path(_file_of(chunk)), content)
                shapes[_file_of(chunk)] = _shape_of(content.rows)
    return shapes


def _shape_of(rows: pa.Table) -> Shape:
    return len(rows), rows[COLUMN].type.list_size if len(rows) else 0


def _records(
    embedder: Embedder, forward: Forward, input: Input, chunks: Sequence[Chunk], size: int
) -> Iterator[Receipt]:
    stored, stream = dataclasses.replace(input.stored, target=None, tokenizer=embedder.tokenizer), input.read(chunks)
    examples = stream.records.map(lambda record: decode(record, embedder.preprocessing, stored), tf.data.AUTOTUNE)
    vectors, count = dict[str, NDArray[Any]](), 0
    with stream.guard:
        for ids, batch in padded_batches(examples, size):
            vectors |= zip(ids, forward(batch["inputs"]), strict=False)
            count += len(ids)
    for content, ids in stream.listed(vectors.keys(), count):
        yield _with(content, [vectors.pop(id) for id in ids])


def _cases(embedder: Embedder, forward: Forward, input: Input, chunks: Sequence[Chunk], size: int) -> Iterator[Receipt]:
    assert isinstance(embedder.preprocessing, VolumePreprocessing)
    for chunk in chunks:
        rows, vectors, rejects = list[dict[str, Any]](), list[NDArray[Any]](), list[Reject]()
        cases = input.cases(chunk, rejects)
        while some := list(itertools.islice(cases, size)):
            vectors += in_full_batches(forward, map(embedder.preprocessing.whole_view, some), size)
            rows += [case.rows[0] for case in some]
        yield _with(Receipt([], rejects, pa.table(as_columns(rows))), vectors)


def _with(content: Receipt, vectors: Sequence[NDArray[Any]]) -> Receipt:
    return Receipt([], content.rejects, with_vectors(content.rows, np.stack(vectors))) if vectors else content


def _finish(folder: Embeddings, input: Input, shapes: dict[str, Shape]) -> None:
    """Writes the card that says that the folder is whole."""
    found = Embeddings.find(folder.folder)
    if found and found.card.records is not None:
        return
    if isinstance(input, RawInput):
        shapes = _account_for_inputs(folder, input)
    # A file of an earlier run or of another host is read to count it, which also finds any damage to it.
    every = [shapes.get(name) or _shape_of(folder.read(name).rows) for name in folder.card.files]
    records, width = sum(count for count, _ in every), max((width for _, width in every), default=0)
    if not records:
        raise ScanshardError(f"Nothing in {input.name} could be read. {folder.path(REJECTS)} gives each reason.")
    write_document(folder.path(CARD), folder.card.model_copy(update={"records": records, "width": width}))


def _account_for_inputs(folder: Embeddings, input: RawInput) -> dict[str, Shape]:
    """Lists the rejects, drops the rows of inputs that failed part of the way, and gives all files the same columns.

    Returns the shape of each file that it rewrote.
    """
    rejects, schemas, inputs = dict[str, Reject](), [], set[str]()
    for content in map(folder.read, folder.card.files):
        rejects |= {reject.path: reject for reject in content.rejects}
        schemas.append(content.rows.schema)
        inputs.update(content.rows["input"].to_pylist() if len(content.rows) else ())
    columns = pa.unify_schemas(schemas, promote_options="permissive").empty_table()
    shapes = {}
    for name in folder.card.files if inputs else ():
        content = folder.read(name)
        rows = pa.concat_tables([columns, content.rows], promote_options="permissive")
        rows = rows.filter(~pc.field("input").isin(list(rejects))) if rejects else rows
        write_receipt(folder.path(name), Receipt([], content.rejects, rows))
        shapes[name] = _shape_of(rows)
    empty = input.without_records(pa.table({"input": list(inputs)}), list(rejects.values()))
    report_rejects(
        folder.path(REJECTS), sorted([*input.rejects, *rejects.values(), *empty], key=lambda each: each.path)
    )
    return shapes
