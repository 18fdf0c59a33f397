"""Counts a DICOM folder's series by modality and description, so that users can choose among them with `--where`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydicom.dataset import Dataset

from scanshard.formats.dicom_header import text
from scanshard.sources.rows import Header
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.messages import log

_MOST_LISTED = 200


def description_of(dataset: Dataset) -> str:
    """The series description, without the patient's name, id or birth date, which staff sometimes type into it."""
    description = text(dataset, "SeriesDescription")
    if not description:
        return ""
    known = [
        *re.split(r"[\^= ]+", text(dataset, "PatientName")),
        text(dataset, "PatientID"),
        text(dataset, "PatientBirthDate"),
    ]
    for secret in (each for each in known if len(each) > 2):
        description = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "...", description, flags=re.IGNORECASE)
    return description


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
        raise ScanshardError(f"No file in {root} fits --where '{rule}'. It holds {listed}. Change the rule.")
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
