"""Reads what planning needs from each DICOM header, and holds it so compactly that ten million fit in memory."""

import re
import shlex
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom.dataset import Dataset

from scanshard.formats.dicom_header import (
    NOT_DICOM,
    frame_count,
    is_hounsfield,
    modality_of,
    numbers,
    open_header,
    secrets_in,
    side_of,
    text,
)
from scanshard.formats.dicom_rules import LOCALISER, fits_rule, unfitness
from scanshard.sources.base import SECRETS, Probe, Reject
from scanshard.sources.rows import Header, Probed
from scanshard.support import identifiers
from scanshard.support.columns import ByPath
from scanshard.support.errors import NoInput, ScanshardError, rejecting, some_of
from scanshard.support.hashing import pseudonym
from scanshard.support.messages import counted, log
from scanshard.support.storage.files import Files

_KEYWORDS = {"patient": "PatientID", "study": "StudyInstanceUID", "series": "SeriesInstanceUID"}
_NO_INSTANCE = bytes(12)  # as long as a pseudonym
_MOST_LISTED = 200


def identifiers_in(dataset: Dataset) -> dict[str, str]:
    """The patient, the study and the series, as far as the header names them, and a hash of the file's own UID."""
    found = {name: text(dataset, keyword) for name, keyword in _KEYWORDS.items()}
    name, born = text(dataset, "PatientName").strip("^ "), text(dataset, "PatientBirthDate")
    if name and (born or not found["patient"]):  # two patients may well have one name
        found["name"] = f"{name} {born}".strip()
    if instance := text(dataset, "SOPInstanceUID"):
        found["instance"] = pseudonym("instance", instance)
    found[SECRETS] = " ".join(sorted(secrets_in(dataset)))
    return {name: value for name, value in found.items() if value}


@rejecting("its header cannot be read")
def series_facts(dataset: Dataset, where: str | None) -> dict[str, Any]:
    """An image's ids, and what `count_series` needs."""
    found = {"modality": modality_of(dataset), "description": _description_of(dataset)}
    return {"chosen": fits_rule(dataset, where), **found, **identifiers_in(dataset)}


def read_header(path: str, where: str | None = None) -> dict[str, Any]:
    dataset = open_header(path, whole=bool(where))
    bits = max(numbers(dataset, "BitsAllocated"), default=16) * max(numbers(dataset, "SamplesPerPixel"), default=1)
    found = series_facts(dataset, where) | ({"side": side} if (side := side_of(dataset)) else {})
    if found["chosen"] and (unfit := unfitness(dataset, where)):
        found["unfit"], found["asked_by"] = unfit
    return found | {
        "hounsfield": is_hounsfield(dataset),
        "frames": frame_count(dataset),
        "pixels": int(dataset.Rows) * int(dataset.Columns),
        "pixel_bytes": max(bits / 8, 1),
    }


def read_headers(files: Files, probe: Probe, where: str | None) -> Probed:
    """The files of a series share one header, which leaves out their `instance`."""
    known, codes, packed, rejects = dict[tuple[Any, ...], int](), array("i"), bytearray(), []
    for _, header in probe.each(read_header, files, where=where):
        if isinstance(header, Reject):
            rejects.append(header)
            codes.append(-1)
        else:
            packed += bytes.fromhex(header.pop("instance", "")) or _NO_INSTANCE
            codes.append(known.setdefault(tuple(header.items()), len(known)))
    each, instances = np.array(codes, np.int32), np.frombuffer(packed, f"S{len(_NO_INSTANCE)}")
    headers = ByPath[Header](files.paths.take(each >= 0), list(map(dict, known)), each[each >= 0])
    _unchoose_unfit(headers, where)
    return Probed(_with_shared_instances(headers, instances), _with_damaged(rejects, headers), instances)


def _with_damaged(rejects: list[Reject], headers: ByPath[Header]) -> list[Reject]:
    """A file that is no DICOM, and is numbered like the images beside it, is one of them that was damaged."""

    def pattern(path: str) -> tuple[str, str]:
        folder, _, name = path.rpartition("/")
        return folder, re.sub("[0-9]+", "0", name)

    suspects = {each.path: pattern(each.path) for each in rejects if each.reason == NOT_DICOM}
    folders = {folder for folder, name in suspects.values() if "0" in name}
    beside = (headers.paths.take(headers.paths.below(folder)) if folder else headers.paths for folder in folders)
    known = {pattern(path) for paths in beside for path in paths}
    reason = "it is named like the images beside it, and its content is not DICOM; export or download it again"
    return [
        Reject(each.path, "rejected", reason) if each.reason == NOT_DICOM and suspects[each.path] in known else each
        for each in rejects
    ]


def _unchoose_unfit(headers: ByPath[Header], where: str | None) -> None:
    """Localisers are unfit only beside other images."""
    chosen = headers.where(lambda header: header["chosen"])
    has_others = any("unfit" not in header for header in chosen.values)
    unfit = chosen.where(lambda header: "unfit" in header and (has_others or header["unfit"] != LOCALISER))
    if 2 * len(unfit) > len(chosen):
        path, header = next(iter(unfit))
        keyword, _, value = header["asked_by"].partition("=")
        others = "|NO|" if value == "YES" else ""
        keep, drop = (
            f"{where},{own}" if where else own for own in (f"{keyword}={value}{others}", f"{keyword}!={value}")
        )
        raise (NoInput if len(unfit) == len(chosen) else ScanshardError)(
            f"{len(unfit):,} of {counted(len(chosen), 'image')} may show a patient's name or are no slices: {path} is "
            f"{header['unfit']}. To go on without such files, give --where {shlex.quote(drop)}. If you have looked at "
            f"them and want them, give --where {shlex.quote(keep)}."
        )
    left_out = set(map(id, unfit.values))
    for at, header in enumerate(headers.values):
        if id(header) in left_out:
            reason = f"it is {header['unfit']}; --where {shlex.quote(header['asked_by'])} chooses such files"
            headers.values[at] = {**header, "chosen": False, "reason": reason}


def _with_shared_instances(headers: ByPath[Header], instances: NDArray[np.bytes_]) -> ByPath[Header]:
    """Notes the `instance` of each file that has the same SOPInstanceUID as another."""
    chosen = headers.column(lambda header: header["chosen"], bool) & (instances != b"")
    ordered = instances[chosen]
    ordered.sort()
    repeated = np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
    if not len(repeated):
        return headers
    nearest = repeated.searchsorted(instances).clip(max=len(repeated) - 1)
    is_shared = chosen & (repeated[nearest] == instances)
    log.warning(
        "%s share a SOPInstanceUID with another: %s. They may be copies, so all are kept and "
        "those that share one go to the same split.",
        *(counted(int(is_shared.sum()), "file"), some_of(headers.paths.take(is_shared))),
    )
    return headers.divided(
        np.where(is_shared, nearest, -1), lambda own, at: own if at < 0 else {**own, "instance": repeated[at].hex()}
    )


def _description_of(dataset: Dataset) -> str:
    """The series description, without the patient's name, id or birth date, which staff sometimes type into it."""
    description, id = text(dataset, "SeriesDescription"), text(dataset, "PatientID")
    if description and len(id) > 2:  # even a code would make each patient's series a sort of its own
        description = re.sub(rf"(?<![^\W_]){re.escape(id)}(?![^\W_])", "...", description, flags=re.IGNORECASE)
    return identifiers.replaced(description, secrets_in(dataset), lambda *_: "...")


def count_series(headers: Iterable[tuple[Header, int]], root: str, rule: str | None) -> list[dict[str, Any]]:
    """A row for each modality and description, with the commonest first. Each header comes with its count of files."""
    members = defaultdict(list)
    for header, count in headers:
        members[header["modality"], header["description"]].append((header, count))
    rows: list[dict[str, Any]] = [
        {
            "modality": modality,
            "description": description,
            "series": len({header.get("series") for header, _ in own}),
            "files": sum(count for _, count in own),
            "kept": sum(count for header, count in own if header["chosen"]),
        }
        for (modality, description), own in sorted(members.items())
    ]
    rows.sort(key=lambda row: -row["files"])
    if rows and not any(row["kept"] for row in rows):
        listed = some_of([f"{row['modality']} '{row['description']}'" for row in rows], 8)
        raise NoInput(f"No file in {root} fits --where {shlex.quote(str(rule))}. It holds {listed}. Change the rule.")
    return rows[:_MOST_LISTED]


def describe_choice(rule: str | None, series: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Returns the line that tells the user which series are kept. There is none if there was nothing to choose."""
    kept = [f"{row['modality']} '{row['description']}' ({row['kept']:,})" for row in series if row["kept"]]
    if not rule:
        return {"Series": f"files of {some_of(kept, 4)} are all kept; --where chooses among them"} if kept[1:] else {}
    left_out = sum(row["files"] - row["kept"] for row in series)
    if not left_out and kept[1:]:
        log.warning("The rule '%s' leaves out nothing. Check it against these series: %s.", rule, some_of(kept, 8))
    return {"Series": f"'{rule}' keeps files of {some_of(kept, 6)}, and leaves out {left_out:,}"}
