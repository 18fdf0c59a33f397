"""Raw input as one night finds it, together with the cases that earlier nights have answered."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scanshard.feeding.preprocessing import Preprocessing
from scanshard.feeding.readers import Chunk
from scanshard.fields.schema import Schema
from scanshard.prediction.archive import compared, with_free_names
from scanshard.prediction.ensemble import Member
from scanshard.prediction.entries import Entry
from scanshard.prediction.inputs import Input
from scanshard.prediction.known_files import is_missing
from scanshard.prediction.ledger import LEDGER, Ledger
from scanshard.prediction.piece_rows import Piece, with_cells, without_cells
from scanshard.prediction.piece_store import PIECE, Outcome, PieceStore
from scanshard.prediction.runtime import Runtime
from scanshard.prediction.tonight import Tonight
from scanshard.shards.encoding import require_unique_ids
from scanshard.sources.base import Reject
from scanshard.support import masking, storage
from scanshard.support.config.options import PredictOptions
from scanshard.support.hashing import fingerprint
from scanshard.support.messages import counted, log
from scanshard.training.chunk_store import ChunkStore, Kept, Parts

# Columns of the rows that a night collects.
PLACE = "scanshard place"  # of the row's case
ARCHIVED = "scanshard archived"  # whether its files can no longer be read
PRECISION = "scanshard precision"


class Night(Input):
    """Gives a model only the pieces that have no outputs, and collects the rows of present and archived cases."""

    store: PieceStore
    entries: list[Entry]  # the present cases that get an answer of their own
    answered: list[Entry]  # those whose rows were collected
    retired: list[Entry]  # the archived cases that only an earlier model has answered

    def __init__(
        self, path: str, out: str, members: Sequence[Member], options: PredictOptions, is_output: Callable[[str], bool]
    ) -> None:
        tonight = self.tonight = Tonight(path, out, members, options)
        self.kind, self._out, self._options = tonight.kind, out, options
        self.source = fingerprint([path, self.kind])
        self.key = fingerprint([self.source, tonight.key])
        self._stamp, self.ledger = storage.stat(storage.join(out, LEDGER)), Ledger.read(out, self.source)
        tonight.read(is_output, may_be_empty=bool(self.ledger))
        if raw := tonight.raw:
            self.name, self.fingerprints, self.schema, self.facts = raw.name, raw.fingerprints, raw.schema, raw.facts
            self.options, self.stored, self.chunks = raw.options, raw.stored, raw.chunks
            self.record, self.attachment = raw.record, raw.attachment
        elif ledger := self.ledger:
            log.info("%s holds no input now.", ledger.name)
            self.name, self.schema, self.facts = ledger.name, Schema.model_validate(ledger.schema), ledger.facts
            self.fingerprints, self.options, self.chunks, self.attachment = frozenset(), {}, [], lambda _: b"{}"
        self._own_schema = self.schema
        self._recall([])

    def open(self, store: PieceStore) -> None:
        """The store is that of the models and the options, which are checked against this input first."""
        self.store = store
        self.look()

    def begin(self, parts: Parts, *, is_running: bool) -> None:
        """Other models' outputs stay until the results are in place, since archived scans cannot be run again."""
        parts.claim()
        self.tonight.known.save()
        self.look()

    def end(self) -> None:
        self.store.finish()
        self.look()

    def look(self) -> None:
        """Takes in what other hosts or jobs have stored since the last look."""
        stamp = storage.stat(storage.join(self._out, LEDGER))
        if stamp != self._stamp:
            self.ledger = Ledger.read(self._out, self.source)
        self.store.look()
        taken = self.ledger.parts if self.ledger else ()
        notes = {name: note for name, note in self.store.notes.items() if name not in taken}
        if notes or stamp != self._stamp:
            self._recall(list(notes.values()))
        self._stamp = stamp

    @property
    def pending(self) -> dict[str, Piece]:
        """The pieces that the models have yet to run on, by their keys."""
        named = self._options.precision if self._options.stage != "results" else "auto"

        def is_done(key: str) -> bool:
            found = self.store.outcome(key)
            return found is not None and (named == "auto" or (named == "float32") == (found.precision == "float32"))

        found: dict[str, Piece] = {}
        for entry in self.entries:
            for key, cells in (piece for piece in entry.pieces if not is_done(piece[0])):
                found.setdefault(key, (entry, cells))  # equal texts share a key, and the first is read
        return found

    @property
    def archived_names(self) -> set[str]:
        return {entry.name for entry in self._fates.archived}

    @property
    def lacking(self) -> list[str]:
        """The inputs that have no outputs, unless they may only have come after the models ran."""
        pending, ledger = self.pending, self.ledger
        are_new = ledger and all(pending.keys().isdisjoint(entry.keys) for entry in ledger.entries)
        return [] if self.store.has_finished or are_new else sorted({entry.input for entry, _ in pending.values()})

    def expect(self, forms: Sequence[Preprocessing]) -> None:
        if self.tonight.raw:
            self.tonight.raw.expect(forms)

    def share(self, store: ChunkStore, runtime: Runtime) -> list[Chunk]:
        """A piece's key decides its host, so hosts agree even if they have listed the source at different times."""
        raw, pending = self.tonight.raw, self.pending
        if not (raw and pending):
            return []
        if known := sum(pending.keys().isdisjoint(entry.keys) for entry in self.entries):
            log.info("Predicted before: %s of %s.", f"{known:,}", counted(len(self.entries), "input"))
        self._pieces = {key: own for key, own in pending.items() if int(key, 16) % runtime.hosts == runtime.host}
        key_of = {id(item): key for key in self._pieces for item in self.tonight.items[key]}
        self._precision, self._keys_of, chunks = runtime.precision, {}, []
        pieces = [self.tonight.items[key] for key in self._pieces]
        for chunk, items in raw.divided(pieces, lambda item: {PIECE: key_of[id(item)]}):
            keys = list(dict.fromkeys(key_of[id(item)] for item in items))
            self._keys_of[name := self.store.name_for(keys)] = keys
            chunks.append(chunk._replace(name=name))
        return chunks

    def keep(self, store: ChunkStore, chunk: Chunk, rows: pa.Table, kept: Sequence[Kept]) -> None:
        """The part also says whose its pieces are, since a scan may be archived before any result is written."""
        failed, outcomes, entries = {each.path: each for each in chunk.rejects}, {}, {}
        for key in self._keys_of[chunk.name]:
            entry, _ = self._pieces[key]
            reject, entries[entry.place] = failed.get(entry.input), entry.as_plain()
            if not (reject and is_missing(reject)):  # it may come back as it was
                outcomes[key] = Outcome(self._precision, (reject.status, reject.reason) if reject else ())
        rows = self.store.with_outputs(chunk.name, without_cells(rows, self._pieces), kept)
        self.store.put(chunk.name, rows, outcomes, [self.schema.model_dump(mode="json"), list(entries.values())])

    def collect(self, parts: Parts) -> tuple[pa.Table, list[Reject]]:
        """Sets `answered` and `retired`. A case that has no outputs yet waits, and keeps any answer that it had."""
        pending = self.pending.keys()
        waiting = {entry.place for entry in self.entries if not pending.isdisjoint(entry.keys)}
        if waiting:
            log.info("Left for the next run, as the model has not run on them: %s.", counted(len(waiting), "input"))
        failures = {entry.place: found for entry in self.entries if (found := self._failure(entry))}
        present = [entry for entry in self.entries if entry.place not in waiting and entry.place not in failures]
        held = [old for old, new in self._fates.successors if new.place in waiting]
        held += [dataclasses.replace(entry, is_archived=True) for entry in self._fates.archived]
        self.retired = [entry for entry in held if not self._is_whole(entry)]
        held = list(with_free_names(filter(self._is_whole, held), (entry.name for entry in present)))
        self.answered, rows = [*present, *held], self._rows(present, held)
        given = set(rows[PLACE].unique().to_pylist()) if len(rows) else set()
        raw, empty = self.tonight.raw, [entry.input for entry in present if entry.place not in given]
        rejects = [*failures.values(), *(Reject(path, "skipped", raw.why_empty) for path in empty if raw)]
        # A table may still list an archived file, and what is left of a series may be no volume.
        archived = {entry.input for entry in self._fates.archived}.difference(self.tonight.present.paths)
        rejects += [each for each in self.tonight.rejects if masking.current()(each.path) not in archived]
        return rows, sorted(rejects, key=lambda reject: reject.path)

    def to_blame(self, rejects: Sequence[Reject]) -> list[Reject]:
        """Those that `--max-rejected` counts: not what is known, came after the models ran, or left while they did."""
        late = self.tonight.known.arrived if self._options.stage == "results" else set[str]()
        late = late | set(map(storage.parent, late))  # a series goes by its folder
        known, masked = set(self.ledger.rejected if self.ledger else ()), masking.current()
        return [
            each
            for each in rejects
            if each.status == "rejected"
            and masked(each.path) not in known
            and not {each.path, each.path.partition("#")[0]} & late
            and not (is_missing(each) and masked(each.path) in self.tonight.present.paths)
        ]

    def close(self, ledger: Ledger) -> None:
        """Completes and writes the ledger of the results that are now in place, and deletes what it does not need."""
        ledger.name, ledger.facts = masking.current()(self.name), masking.current().within(self.facts)
        ledger.schema, ledger.parts = self.schema.model_dump(mode="json"), list(self.store.notes)
        ledger.write(self._out)
        self.tonight.known.remember(self.tonight.files, {entry.place for entry in ledger.entries})
        self.tonight.known.save()
        self.store.tidy({key for entry in (*self.entries, *ledger.entries) for key in entry.keys})

    def _recall(self, notes: Sequence[Any]) -> None:
        """Compares the source with the ledger, and with the `notes` of the parts that are newer than that."""
        nights = [(self.ledger.schema, self.ledger.entries)] if self.ledger else []
        answered = {entry.place for _, entries in nights for entry in entries}
        nights += [(schema, list(filter(self._is_whole, (Entry(*own) for own in plain)))) for schema, plain in notes]
        earlier = [(Schema.model_validate(schema), entries) for schema, entries in nights]
        self.schema, self.entries, self._fates = compared(self.tonight.present, self._own_schema, earlier, answered)

    def _is_whole(self, entry: Entry) -> bool:
        return all((found := self.store.outcome(key)) and not found.failure for key in entry.keys)

    def _failure(self, entry: Entry) -> Reject | None:
        failures = (found.failure for key in entry.keys if (found := self.store.outcome(key)) and found.failure)
        return next((Reject(entry.input, *failure) for failure in failures), None)

    def _rows(self, present: Sequence[Entry], held: Sequence[Entry]) -> pa.Table:
        entries = [*present, *held]
        keys = [key for entry in entries for key in entry.keys]
        pieces = [(entry, cells) for entry in entries for _, cells in entry.pieces]
        rows, owners = self.store.rows_of(keys)
        if not len(rows):
            return rows
        if (raw := self.tonight.raw) and raw.takes_labels and raw.converting.labels:
            rows = rows.drop_columns("label")  # the table's replace those that a user's kind has read itself
        is_held = owners >= sum(len(entry.pieces) for entry in present)
        precisions = [found.precision for found in map(self.store.outcome, keys) if found]
        rows = with_cells(rows, pieces, owners).append_column(ARCHIVED, pa.array(is_held))
        rows = rows.append_column(PLACE, pa.array([entry.place for entry, _ in pieces]).take(owners))
        rows = rows.append_column(PRECISION, pa.array(precisions).take(owners))
        require_unique_ids(own := rows.filter(~is_held))
        # Where a kind names its records itself, an archived one cannot take another id.
        is_taken = is_held & np.asarray(pc.is_in(rows["id"], own["id"].combine_chunks()))
        return rows.filter(~is_taken).sort_by("id")
