"""Tells from listings alone that a local run has nothing to do, which its steps would take many seconds to find.

It never decides that work is needed. On any difference the pipeline runs, and each step judges by content.
"""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

import scanshard
from scanshard.cases.given_table import masks_outside
from scanshard.commands.search import FAILURE
from scanshard.models import is_custom
from scanshard.models.transformers.files import find_transformer, is_folder
from scanshard.sources import is_custom_kind
from scanshard.sources.volumes.descriptions import description_above
from scanshard.support import storage
from scanshard.support.config.file import Config
from scanshard.support.config.options import declaration_of
from scanshard.support.errors import ScanshardError
from scanshard.support.pseudonyms import users_key

NOTE = ".pipeline/finished"  # in the output


class Rerun:
    """Make it before the run, so that an input which changes meanwhile counts as changed."""

    def __init__(self, config: Config) -> None:
        self._output, self._note, self._inputs = config.output, storage.join(config.output, NOTE), ""
        with suppress(ScanshardError):  # the step that needs the input says what is wrong with it
            self._inputs = _digest(_inputs(config)) if _is_all_listed(config) else ""

    def is_needless(self) -> bool:
        return bool(self._inputs) and storage.exists(self._note) and storage.read_bytes(self._note) == self._state()

    def note_finished(self) -> None:
        """A search with a failed trial is not finished, since the next run tries that again."""
        if self._inputs and not any(file.path.endswith(f"/{FAILURE}") for file in storage.walk(self._output)):
            storage.write_bytes(self._note, self._state())

    def _state(self) -> bytes:
        return f"{self._inputs} {_digest(file for file in storage.walk(self._output) if file.path != NOTE)}".encode()


def _steps(config: Config) -> list[Any]:
    """The options of each."""
    steps = [config.convert, config.predict, config.embed, config.exams, *(each.train for each in config.variants)]
    return list(filter(None, steps))


def _is_all_listed(config: Config) -> bool:
    """Whether nothing but files decides the result. The user's own code might read anything, and so does `register`."""
    if config.register or is_custom_kind(config.kind):
        return False
    named = (getattr(step, name, None) for step in _steps(config) for name in ("model", "task"))
    asked = (getattr(step, name, None) for step in _steps(config) for name in ("overwrite", "import_module"))
    return not any(asked) and not any(map(is_custom, filter(None, named)))


def _inputs(config: Config) -> Iterator[Any]:
    yield dataclasses.replace(config, path="")
    yield users_key().public
    yield [(path.name, path.stat().st_mtime_ns) for path in _own_code()]
    for path in sorted(set(_paths(config))):
        yield from itertools.chain([path], storage.files_at(path))
    for step in _steps(config):
        if getattr(step, "model", None) and (transformer := find_transformer(step.model, step.weights)):
            yield transformer.config_path  # which holds the revision of a model from the Hub


def _paths(config: Config) -> Iterator[str]:
    yield config.source
    yield from [config.model, *config.model.split(",")] if config.model else ()
    yield from masks_outside(config.convert) if config.convert.cases else ()
    yield from filter(None, [description_above(config.source)])
    for step in _steps(config):
        named = (getattr(step, field.name) for field in dataclasses.fields(step) if declaration_of(field).path)
        yield from filter(is_folder, named)


def _own_code() -> Iterator[Path]:
    for folder, _, names in sorted(os.walk(os.path.dirname(scanshard.__file__), followlinks=True)):
        yield from (Path(folder, name) for name in sorted(names) if not name.endswith(".pyc"))


def _digest(parts: Iterable[Any]) -> str:
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(ascii(part).encode())
    return digest.hexdigest()
