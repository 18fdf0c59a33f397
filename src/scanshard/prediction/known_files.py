"""Remembers the checksum and the headers of a source's files, so that an unchanged file is not opened again."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from isal import isal_zlib

from scanshard.prediction.raw_reading import MISSING
from scanshard.shards.drawings import PARTS_FOLDER
from scanshard.shards.identity import code_of_kind
from scanshard.shards.inputs import Prober
from scanshard.shards.receipts import RECORD_LAYOUT
from scanshard.sources.base import Reject
from scanshard.support import storage
from scanshard.support.errors import MissingFileError
from scanshard.support.hashing import fingerprint
from scanshard.support.pseudonyms import sealed, users_key
from scanshard.support.storage import FileInfo
from scanshard.support.storage.files import UNKNOWN, Files
from scanshard.support.threads import map_ahead, usable_cores

FORMAT_VERSION = 1
_FILE = f"{PARTS_FOLDER}/files.sealed"


def is_missing(reject: Reject) -> bool:
    return MISSING in reject.reason


@dataclass(slots=True)
class _Known:
    size: int
    version: int
    checksum: int = UNKNOWN  # on a disk, it is taken only of the files that a model reads
    probes: dict[str, str] = field(default_factory=dict)  # the JSON of each outcome, by a fingerprint of the call


class KnownFiles:
    """It holds real paths and headers, so it is sealed. Under another key, everything is probed again."""

    def __init__(self, out: str, source: str, kind: str) -> None:
        self._path, self._key, self._root = storage.join(out, _FILE), users_key(), source
        self._about = [FORMAT_VERSION, RECORD_LAYOUT, source, code_of_kind(kind)]
        self._ahead, self._stored = max(usable_cores(), storage.requests_ahead(source)), b""
        self._files: dict[str, _Known] = {}
        self._cases: dict[str, list[str]] = {}  # the files of each case that has an answer, by its place
        self.tags: dict[str, str] = {}  # of the names in their paths, so that an id outlasts the study that gave it
        self.listed: set[str] = set()
        self.arrived: set[str] = set()  # the files that are new or have changed since the last `save`, if there was one
        self.rejects: dict[str, Reject] = {}  # of tonight's probes
        with suppress(MissingFileError, ValueError):
            about, files, cases, tags = json.loads(content := self._opened(storage.read_bytes(self._path)))
            if about == self._about:
                self._files = {path: _Known(*own) for path, own in files.items()}
                self._cases, self.tags, self._stored = cases, tags, content

    def see(self, root: str, files: Files) -> None:
        """Forgets the files that have changed. One that has only another time is told by its checksum."""
        self._root, self.listed, touched = root, set(files.paths), []
        for file, checksum in zip(files, files.checksums.tolist(), strict=True):
            known = self._files.get(file.path)
            if not known or known.size != file.size:
                self._note(file, checksum)
            elif known.version != file.version:
                touched.append((file, checksum))
        unknown = [file.path for file, checksum in touched if checksum == UNKNOWN != self._files[file.path].checksum]
        taken = dict(zip(unknown, map_ahead(self._checksum, unknown, self._ahead), strict=True))
        for file, listed in touched:
            known, checksum = self._files[file.path], taken.get(file.path, listed)
            if checksum == known.checksum != UNKNOWN:
                known.version = file.version
            else:
                self._note(file, checksum)

    def archived(self) -> list[FileInfo]:
        """The files of the cases that have wholly left. Their headers are still known, so a table can name them."""
        folders = set(map(storage.parent, self.listed))
        gone = [
            paths
            for paths in self._cases.values()
            if self.listed.isdisjoint(paths) and not (paths[1:] and storage.parent(paths[0]) in folders)
        ]
        sizes = {self._files[paths[0]].size for paths in gone}
        self.take_checksums(alike := [path for path in self.arrived if self._files[path].size in sizes])
        moved = set(map(self.content, alike))
        wanted = {path for paths in gone if self.content(paths[0]) not in moved for path in paths}
        return [FileInfo(path, self._files[path].size, self._files[path].version) for path in wanted]

    def probe(
        self, run: Callable[..., Any], function: Prober, root: str, paths: Sequence[str], arguments: Mapping[str, Any]
    ) -> Iterator[dict[str, Any] | Reject]:
        """Has `run` make only the probes whose outcome is not known."""
        name = [function.__module__, getattr(function, "__qualname__", "")]
        others = arguments.get("others")
        call = fingerprint([name, {**arguments, "others": None} if others else arguments])
        calls = {path: fingerprint([call, self._others(path, others)]) if others else call for path in paths}
        new = {path: None for path in paths if path not in self._files or calls[path] not in self._files[path].probes}
        outcomes = run(function, root, list(new), arguments)
        for path in paths:
            if path in new:
                found = next(outcomes)
                text = json.dumps([found.status, found.reason] if isinstance(found, Reject) else found)
                if path in self._files and not (isinstance(found, Reject) and is_missing(found)):
                    self._files[path].probes[calls[path]] = text
            else:
                text = self._files[path].probes[calls[path]]
            if isinstance(outcome := json.loads(text), list):
                outcome = self.rejects[path] = Reject(path, *outcome)
            yield outcome

    def take_checksums(self, paths: Iterable[str]) -> None:
        unknown = [path for path in dict.fromkeys(paths) if self._files[path].checksum == UNKNOWN]
        for path, checksum in zip(unknown, map_ahead(self._checksum, unknown, self._ahead), strict=True):
            self._files[path].checksum = checksum

    def size(self, path: str) -> int | None:
        return self._files[path].size if path in self._files else None

    def content(self, path: str) -> int:
        """A file's size and checksum, as one number. Among many files, two may share it by chance."""
        return self._files[path].size << 33 | self._files[path].checksum + 1

    def remember(self, cases: Mapping[str, list[str]], answered: Collection[str]) -> None:
        """Notes tonight's `cases` with their files, and forgets those that are not among the `answered`."""
        every = {**self._cases, **cases}
        self._cases = {place: paths for place, paths in every.items() if paths and place in answered}

    def save(self) -> None:
        wanted = self.listed.union(*self._cases.values())
        files = {
            path: [own.size, own.version, own.checksum, own.probes]
            for path, own in self._files.items()
            if path in wanted
        }
        if (content := json.dumps([self._about, files, self._cases, self.tags]).encode()) != self._stored:
            storage.write_bytes(self._path, sealed(isal_zlib.compress(content), self._key.public))
            self._stored = content

    def _opened(self, content: bytes) -> bytes:
        return isal_zlib.decompress(self._key.opened(content))

    def _note(self, file: FileInfo, checksum: int) -> None:
        self._files[file.path] = _Known(file.size, file.version, checksum)
        if self._stored:
            self.arrived.add(file.path)

    def _others(self, path: str, others: Mapping[str, list[str]]) -> Any:
        """The argument `others` names the further files of every DICOM slide, and only this one's own count."""
        paths = [storage.join(storage.parent(path), name) for name in others.get(storage.join(self._root, path), ())]
        self.take_checksums(paths := [path for path in paths if path in self._files])
        return [[path, self.content(path)] for path in paths]

    def _checksum(self, path: str) -> int:
        with suppress(MissingFileError):  # reading says so later
            if self._files[path].size != storage.UNREADABLE:
                return storage.checksum(storage.join(self._root, path))
        return UNKNOWN
