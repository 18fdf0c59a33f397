"""Remembers what was worked out for each case and unit, so that a later night does only what has changed."""

import base64
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from scanshard.prediction.night import ARCHIVED, PLACE, PRECISION
from scanshard.prediction.piece_store import PIECE
from scanshard.results.files import STAGED
from scanshard.results.reports.page import Drawable
from scanshard.shards.drawings import DRAWINGS
from scanshard.shards.volumes import Row
from scanshard.support import storage
from scanshard.support.hashing import fingerprint
from scanshard.tasks.evaluation import SCORED
from scanshard.training.heads import Answer

_ENDINGS = {ending for endings in DRAWINGS.values() for ending in endings}


class Made(NamedTuple):
    """What writing a case's files gives."""

    found: Any  # JSON
    picture: bytes | None  # for the report, if it is at hand


class Memos:
    """`earlier` is what an earlier night's `as_plain` gave, and `standing` has the checksums of the files in `out`."""

    def __init__(
        self, out: str = "", model: str = "", earlier: Mapping[str, Any] = {}, standing: Mapping[str, int] = {}
    ) -> None:
        self._out, self._staged, self._model, self._standing = out, storage.join(out, STAGED, ""), model, standing
        self._earlier_cases, self._earlier_units = earlier.get("cases", {}), earlier.get("units", {})
        self._cases: dict[str, dict[str, Any]] = {}  # by the stem of their files
        self._units: dict[str, Any] = {}

    def once(
        self,
        stem: str,
        rows: Sequence[Row],
        write: Callable[[], Made],
        draw: Callable[[], bytes] | None,
        settings: Any = None,
        truth: Any = None,
    ) -> tuple[Any, Drawable | None]:
        """Calls `write`, unless the files that it wrote for the same outputs and `settings` are still in place.

        `truth` is any that is not stored with the outputs, and is not known of an archived case. `draw` is called if
        the report shows a picture that is not at hand.
        """
        if PIECE not in (first := rows[0]):  # a dataset's
            found, picture = write()
            return found, picture or draw
        stem, pieces = stem.removeprefix(self._staged), sorted({(row[PIECE], row[PRECISION]) for row in rows})
        key, truth = fingerprint([self._model, pieces, first["id"], first[SCORED], settings]), fingerprint(truth)
        memo = dict(self._earlier_cases.get(stem, {}))
        if memo.get("key") == key and (first[ARCHIVED] or memo["truth"] == truth) and self._stands(memo):
            picture = base64.b64decode(memo.pop("picture", ""))
        else:
            found, picture = write()
            memo = {"key": key, "truth": truth, "found": found}
        self._cases[stem] = memo = memo | {"place": first[PLACE]}

        def shown() -> bytes:
            content = picture or (draw() if draw else b"")
            memo["picture"] = base64.b64encode(content).decode()  # only the few that the report shows are kept
            return content

        return memo["found"], shown if picture or draw else None

    def answers(
        self, rows: pa.Table, bags: Sequence[Any], run: Callable[[Sequence[Any]], Iterator[Answer]]
    ) -> Iterator[Answer]:
        """Has `run` pool only the bags that are new."""
        records = list(zip(*(rows[name].to_pylist() for name in (PIECE, PRECISION, "id")), strict=True))
        keys = [fingerprint([self._model, [records[at] for at in bag]]) for bag in bags]
        self._units |= {key: self._earlier_units[key] for key in keys if key in self._earlier_units}
        if new := {key: bag for key, bag in zip(keys, bags, strict=True) if key not in self._units}:
            for key, answer in zip(new, run(list(new.values())), strict=True):
                self._units[key] = [[own.tolist(), own.dtype.name] for own in answer]
        return (Answer(*(np.array(*own) for own in self._units[key])) for key in keys)

    def published(self, path: str) -> str:
        """Where an earlier night's file lies that would be staged at this path."""
        return storage.join(self._out, path.removeprefix(self._staged))

    def keep(self, places: Collection[str]) -> set[str]:
        """Keeps the files of these cases as they are. Returns the places of those whose names others have taken."""
        own = {stem: memo for stem, memo in self._earlier_cases.items() if memo["place"] in places}
        lost = {memo["place"] for stem, memo in own.items() if stem in self._cases}
        self._cases |= {stem: memo | {"picture": ""} for stem, memo in own.items() if memo["place"] not in lost}
        return lost

    @property
    def staying(self) -> list[str]:
        """The files that were not written again."""
        return [name for memo in self._cases.values() for name in memo.get("files", ())]

    def as_plain(self, checksums: Mapping[str, int]) -> dict[str, Any]:
        """`checksums` are those of all results, once they are in place."""
        for stem, memo in self._cases.items():
            names = (stem + ending for ending in _ENDINGS)
            memo.setdefault("files", {name: checksums[name] for name in names if name in checksums})
        return {"cases": dict(sorted(self._cases.items())), "units": self._units}

    def _stands(self, memo: Mapping[str, Any]) -> bool:
        return all(self._standing.get(name) == checksum for name, checksum in memo["files"].items())
