"""The names of the files in a prediction's folder, and how those that Scanshard wrote are told from a user's own."""

import itertools
import json
import re
from collections.abc import Sequence

from scanshard.shards.drawings import DRAWINGS, PARTS_FOLDER, is_drawing
from scanshard.shards.manifest import REJECTS
from scanshard.support import storage
from scanshard.support.errors import ScanshardError, some_of

PREDICTIONS = "predictions.csv"
PROBABILITIES = "probabilities.csv"
UNITS = "units.csv"
SUBMISSION = "submission.csv"
METRICS = "metrics.json"
REPORT = "report.html"
STRUCTURES = "structures.csv"
ATTENTION = "attention.csv"
EXPLANATIONS = "explanations.npz"
FILES = (PREDICTIONS, PROBABILITIES, UNITS, ATTENTION, EXPLANATIONS, STRUCTURES, SUBMISSION, METRICS, REPORT)
_WRITTEN = f"{PARTS_FOLDER}/written.json"  # the checksum of each result, by which it is known as ours
_EXTENSION = re.compile(r"\.(nii(\.gz)?|nrrd|dcm|dicom|ima|png|jpe?g|bmp|gif|tiff?|webp)(?=(#\d+)?$)", re.IGNORECASE)
_LONGEST_NAME = 200  # bytes, which leaves room for an ending


def is_result(path: str) -> bool:
    """Whether a file in a prediction's folder has a name that Scanshard gives."""
    return path in (*FILES, REJECTS) or is_drawing(path) or path.startswith(f"{PARTS_FOLDER}/")


def _results_in(out: str) -> list[str]:
    """The files that have the names of a prediction's. The report is first, since it says that the rest are whole."""
    paths = (f"{name}/{file.path}" for name in DRAWINGS for file in storage.list_files(storage.join(out, name)))
    drawn = list(filter(is_result, paths))
    return [name for name in (*reversed(FILES), REJECTS) if storage.exists(storage.join(out, name))] + drawn


def refuse_foreign_files(out: str) -> None:
    found, record = _results_in(out), storage.join(out, _WRITTEN)
    if storage.exists(record):
        ours = json.loads(storage.read_bytes(record))
        found = [name for name in found if ours.get(name) != storage.checksum(storage.join(out, name))]
    elif storage.holds_anything(storage.join(out, PARTS_FOLDER)):
        found = []  # a prediction that was stopped, or the first release's
    if found:
        raise ScanshardError(
            f"{out} holds files that Scanshard would replace and did not write: {some_of(found)}. "
            "Move them away, or choose another folder."
        )


def delete_results(out: str) -> None:
    storage.delete([storage.join(out, _WRITTEN)])
    storage.delete(storage.join(out, name) for name in _results_in(out))


def note_results(out: str) -> None:
    written = {name: storage.checksum(storage.join(out, name)) for name in _results_in(out)}
    storage.write_text(storage.join(out, _WRITTEN), json.dumps(written))


def file_stems(ids: Sequence[str]) -> dict[str, str]:
    """A path for each id that keeps its folders, stays below the output's own, and is unique in any case of letters.

    >>> list(file_stems(["a/b.nii.gz", "a/B.nrrd", "ct#1", ".", "../x"]).values())
    ['a/b', 'a/B-2', 'ct_1', 'volume', '_/x']
    """
    found, taken = {}, set[str]()
    for id in ids:
        parts = re.sub(r'[#:*?"<>|\\\x00-\x1f]', "_", _EXTENSION.sub("", id)).split("/") if id != "." else ["volume"]
        short = (part.encode()[-_LONGEST_NAME:].decode(errors="ignore") for part in parts)
        first = "/".join(part if part.strip(".") else "_" for part in short)
        choices = (f"{first}-{number}" if number > 1 else first for number in itertools.count(1))
        stem = next(each for each in choices if each.casefold() not in taken)
        taken.add(stem.casefold())
        found[id] = stem
    return found
