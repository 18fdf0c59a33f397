"""Answers instances with the code that `predict` runs, in folders that exist only in memory."""

import dataclasses
import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from scanshard.cases.kinds import layout_of
from scanshard.commands.serving.answers import Answer, Written
from scanshard.commands.serving.batching import LANES, SharedRuntime
from scanshard.commands.serving.uploads import INFLATED_SHARE, Instance, allowed
from scanshard.models.running import stacked
from scanshard.prediction.decoders import decoder_for
from scanshard.prediction.ensemble import name_of, open_ensemble, pooled_unit
from scanshard.prediction.entries import STUDY
from scanshard.prediction.inference import infer
from scanshard.prediction.inputs import require_fit
from scanshard.prediction.lazy_runtime import runtime_for
from scanshard.prediction.raw_input import RawInput
from scanshard.prediction.raw_options import convert_options, kind_for
from scanshard.prediction.runtime import require_runnable
from scanshard.results.base import Request
from scanshard.results.competitions import exporter_for
from scanshard.results.writing import select_rows, write_answers
from scanshard.shards.receipts import Receipt
from scanshard.sources import is_custom_kind, options_of_other_kinds
from scanshard.sources.base import Reject
from scanshard.sources.slides.blocks import close_slides
from scanshard.support import masking, storage
from scanshard.support.config.options import PredictOptions, ServeOptions
from scanshard.support.errors import NoInput, ScanshardError
from scanshard.support.storage.memory import memory_folder
from scanshard.support.threads import usable_cores
from scanshard.training.chunk_store import Parts

_OF_SINGLE_FILES = ("dicom", "images", "text")

_faults = logging.getLogger("scanshard.server")
_faults.setLevel(logging.ERROR)


class _HeldParts(Parts):
    """Keeps its rows as they are, since nothing will resume from them."""

    def __init__(self, out: str) -> None:
        super().__init__(out, "")
        self._held: dict[str, Receipt] = {}

    def write_file(self, name: str, content: Receipt) -> None:
        self._held[name] = content

    def read(self, name: str) -> Receipt:
        return self._held[name]


class Answerer:
    """Opens the models once. `answers` may then be called from many threads."""

    def __init__(self, model: str, options: ServeOptions) -> None:
        shared = {each.name for each in dataclasses.fields(PredictOptions)} & vars(options).keys()
        members, asked = open_ensemble(model), PredictOptions(**{name: getattr(options, name) for name in shared})
        self._members, self._options, self._pooled, self.name = members, options, pooled_unit(members), name_of(members)
        self._asked, self._kind = asked, kind_for(members[0], asked)
        require_runnable(members[0], asked)
        if self._pooled and asked.by not in (None, self._pooled):
            raise ScanshardError(f"{members[0].folder} learnt to pool the records of a {self._pooled}. Leave out --by.")
        for member in members:
            member.require_intact()
        decoder_for(members[0].schema, members[0].schema).check(members)
        if asked.threshold or asked.positive:
            task = members[0].task.of_records("--threshold and --positive are not for masks. Leave them out.")
            task.decide([], asked.threshold, asked.positive)
        if options.root and not storage.holds_anything(options.root) and not os.path.isdir(options.root):
            raise ScanshardError(f"--root {options.root} does not exist. Check the path.")
        self._converting = convert_options(self._kind, members[0], asked)
        self._exporter = exporter_for(self._kind, members[0].schema)
        self._joins = self._kind in _OF_SINGLE_FILES and not self._pooled
        self._threads = max(usable_cores() // LANES, 1) if self._joins else None  # each lane has its share of the cores
        self._runtime = SharedRuntime(runtime_for(members, asked, threads=self._threads), members)
        takes_texts = "text_column" not in options_of_other_kinds(self._kind) and not is_custom_kind(self._kind)
        self._text_column = (self._converting.text_column or "text") if takes_texts else None
        self.batch_size, self._most_bytes = self._runtime.batch_size(0), options.max_mb * 1e6 * INFLATED_SHARE
        for member in members:  # so that a healthy server is a quick one
            example = member.card.preprocessing.synthetic(np.random.default_rng(0))
            self._runtime.predictor(member, member.embed)(stacked([example]))

    def may_join(self, instance: Instance) -> bool:
        """Whether it can be read beside others, and still get the answer that it would get alone."""
        return self._joins and instance.is_one_small_file

    def answers(self, instances: Sequence[Instance]) -> list[Answer]:
        """Those that may join are read as one source, which costs little more than one. The rest are done alone."""
        found: dict[int, Answer] = {}
        if all(map(self.may_join, instances)):
            with memory_folder() as folder, suppress(Exception):
                found = self._together(instances, folder)
        return [found.get(at) or self._alone(own) for at, own in enumerate(instances)]

    def _together(self, instances: Sequence[Instance], folder: str) -> dict[int, Answer]:
        names = {}
        for at, instance in enumerate(instances):
            with suppress(ScanshardError):
                ((name, path, content),) = instance.files(self._text_column, self._most_bytes, str(at))
                storage.write_bytes(f"{folder}/sent/{path}", content)
                names[at] = path, name
        self._write(f"{folder}/sent", out := f"{folder}/out", are_strangers=True)
        written = Written.read(out)
        return {at: own.as_answer() for at in names if (own := written.of_record(*names[at]))}

    def _alone(self, instance: Instance) -> Answer:
        with memory_folder() as folder:
            try:
                skipped = self._write(self._source_of(instance, folder), out := f"{folder}/out")
                left_out = [{"path": masking.current()(each.path), "reason": each.reason} for each in skipped]
                return Written.read(out).as_answer(is_pooled=bool(self._pooled)) | (
                    {"skipped": left_out} if left_out else {}
                )
            except ScanshardError as error:
                said = _first_of(error.rejects) if isinstance(error, NoInput) and error.rejects else str(error)
                said = re.sub(rf"{folder}/\w+(/?)", lambda own: "" if own[1] else "the input", said)
                return {"error": masking.current().in_message(said).encode(errors="backslashreplace").decode()}
            except Exception as error:  # its own words may quote the scan
                _faults.error("An instance failed with %s.", type(error).__name__)
                return {"error": f"Unexpected {type(error).__name__}. Run `scanshard predict --verbose` on this input."}
            finally:
                close_slides()

    def _source_of(self, instance: Instance, folder: str) -> str:
        if instance.form == "path":
            source = allowed(instance.value, self._options.root)
        else:
            source = f"{folder}/sent"
            for _, path, content in instance.files(self._text_column, self._most_bytes):
                storage.write_bytes(f"{source}/{path}", content)
        arranged = getattr(layout_of(self._kind), "arranged", None)
        return arranged(source, f"{folder}/arranged", self._most_bytes) if arranged else source

    def _write(self, source: str, out: str, *, are_strangers: bool = False) -> list[Reject]:
        """Returns the files that are no input. One that is damaged stops it, since the rest are then not the whole."""
        members, exporter = self._members, self._exporter
        input = RawInput(source, out, self._kind, self._converting, "all", lambda _: False, threads=self._threads)
        if are_strangers:  # nothing is pooled over requests, even where they are of one patient
            input.schema = input.schema.replace(units={})
        by = None if are_strangers else self._pooled or self._asked.by or exporter.unit_of(members[0], input)
        options = dataclasses.replace(self._asked, by=by)
        request, parts = Request(members, input, options, out), _HeldParts(out)
        for member in members:
            require_fit(member, input)
        exporter.check(request)
        infer(members, input, parts, self._runtime, exporter.embed(request))
        selected = select_rows(request, parts)
        rejects = [*selected.unlike, *selected.rejects]
        if not len(selected.rows) or (not are_strangers and any(each.status == "rejected" for each in rejects)):
            raise ScanshardError(_first_of(rejects))
        write_answers(
            request, exporter, parts, self._runtime, selected._replace(rows=_with_studies(selected.rows, input))
        )
        return rejects


def _with_studies(rows: pa.Table, input: RawInput) -> pa.Table:
    masked, cases = masking.current(), input.table.cases if input.table else ()
    studies = {masked(path): case.cells["study"] for path, case in cases if "study" in case.cells}
    masked.note_texts(set(studies.values()))  # a typed study may be a record number
    return rows.append_column(STUDY, pa.array([masked(studies.get(own, "")) for own in rows["input"].to_pylist()]))


def _first_of(rejects: Sequence[Reject]) -> str:
    first = min(rejects, key=lambda each: each.status)
    return f"{first.path} cannot be predicted: {first.reason}."
