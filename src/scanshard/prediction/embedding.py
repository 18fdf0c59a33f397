"""Streams chunks of records through an encoder, and writes each chunk's embeddings as a Parquet file."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

import pyarrow as pa

from scanshard.feeding.adapters import AnyPreprocessing
from scanshard.models.running import Arrays, run_model
from scanshard.prediction.inference import Run, fill, finite
from scanshard.prediction.inputs import Input
from scanshard.prediction.runtime import Runtime
from scanshard.shards.receipts import Receipt
from scanshard.shards.summary import report_rejects
from scanshard.shards.volumes import StoredCase
from scanshard.sources.base import Reject
from scanshard.support import storage
from scanshard.support.errors import ScanshardError
from scanshard.support.hashing import fingerprint
from scanshard.support.messages import counted, log
from scanshard.support.storage.documents import write_document
from scanshard.training.chunk_store import without_rejected
from scanshard.training.embeddings import CARD, FORMAT_VERSION, LOCK, REJECTS, EmbeddingCard, Embeddings
from scanshard.training.encoders import Embedder

# From some items, and a function that gives an item's inputs, to each item with its outputs.
Embedding = Callable[[Iterable[Any], Callable[[Any], Arrays]], Iterator[tuple[Any, Arrays]]]


def input_key(input: Input, precision: str) -> str:
    return fingerprint([input.key, precision])


def folder_for(out: str, embedder: Embedder, input: Input, precision: str) -> Embeddings:
    card = EmbeddingCard(
        format_version=FORMAT_VERSION,
        model=embedder.model,
        weights=embedder.weights,
        is_trained=embedder.is_trained,
        preprocessing=cast(AnyPreprocessing, embedder.preprocessing),
        encoder=embedder.key,
        input=input_key(input, precision),
        files=[Embeddings.file_of(chunk.name) for chunk in input.chunks],
    )
    return Embeddings(out, card)


def embed_into(
    out: str, embedder: Embedder, input: Input, runtime: Runtime, *, may_replace: bool, afresh: bool = False
) -> Embeddings:
    """Every host embeds its share of the chunks that the folder lacks."""
    folder = folder_for(out, embedder, input, runtime.precision)
    folder.check_takeover(input.name, may_replace=may_replace or afresh)
    runtime.wait_for_hosts()  # every host has looked, before host 0 changes anything
    with storage.exclusive(folder.path(LOCK), out) if runtime.host == 0 else nullcontext():
        if runtime.host == 0:
            folder.claim(afresh=afresh)
        runtime.wait_for_hosts()
        fill(folder, input, runtime, "Embedding", partial(_start, embedder, input, runtime))
        runtime.wait_for_hosts()  # all files are written
        if runtime.host == 0:
            finish(folder, input)
        runtime.wait_for_hosts()
    return Embeddings.open(out)


def model_input(embedder: Embedder, input: Input) -> Callable[[StoredCase], Arrays]:
    stored = dataclasses.replace(input.stored, tokenizer=embedder.tokenizer)
    return lambda case: embedder.preprocessing.arrays(case, stored)


def opened(embedder: Embedder, runtime: Runtime, *, ahead: bool = False) -> Embedding:
    """The model on its devices."""
    forward = partial(finite, runtime.embedder(embedder), embedder.model)
    size = runtime.batch_size(embedder.preprocessing.batch_size)
    return partial(run_model, forward, size=size, ahead=ahead, pads=runtime.pads)


def _start(embedder: Embedder, input: Input, runtime: Runtime, records: int) -> Run:
    input.expect([embedder.preprocessing])
    embed = opened(embedder, runtime, ahead=True)
    about = "" if input.dataset else "about "  # a slide's tiles are counted before its glass is left out
    log.info("Embedding %s%s with %s.", about, counted(records, "record"), embedder.model)
    return lambda _, cases: embed(cases, model_input(embedder, input))


def finish(folder: Embeddings, input: Input) -> None:
    """Writes the card that says that the folder is whole."""
    found = Embeddings.find(folder.folder)
    if found and found.card.records is not None and not folder.shapes:
        return
    if not input.dataset:
        _account_for_inputs(folder, input)
    # A file of an earlier run or of another host is read to count it, which also finds any damage to it.
    every = [folder.shapes.get(name) or folder.shape_of(folder.read(name).rows) for name in folder.card.files]
    records, width = sum(count for count, _ in every), max((width for _, width in every), default=0)
    if not records:
        raise ScanshardError(f"Nothing in {input.name} could be read. {folder.path(REJECTS)} gives each reason.")
    write_document(folder.path(CARD), folder.card.model_copy(update={"records": records, "width": width}))


def _account_for_inputs(folder: Embeddings, input: Input) -> None:
    """Lists the rejects, drops the rows of inputs that failed part of the way, and gives all files the same columns."""
    rejects, schemas, inputs = dict[str, Reject](), [], set[str]()
    for content in map(folder.read, folder.card.files):
        rejects |= {reject.path: reject for reject in content.rejects}
        schemas.append(content.rows.schema)
        inputs.update(content.rows["input"].to_pylist() if len(content.rows) else ())
    columns = pa.unify_schemas(schemas, promote_options="permissive").empty_table()
    if inputs:
        for name in folder.card.files:
            content = folder.read(name)
            rows = pa.concat_tables([columns, content.rows], promote_options="permissive")
            folder.write_file(name, Receipt([], content.rejects, without_rejected(rows, rejects.values())))
    report_rejects(folder.path(REJECTS), input.all_rejects(pa.table({"input": list(inputs)}), list(rejects.values())))
