"""Finds the patients behind a table's rows or a photo's folders, and warns where one could land in two splits."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from scanshard.formats.tables import Row, Table, clean
from scanshard.sources.labelling.finders import loose
from scanshard.support.errors import some_of
from scanshard.support.hashing import pseudonym
from scanshard.support.messages import counted, log

_GROUP_COLUMN = re.compile(r"case|lesion|patient|person|participant|animal|donor|^pid$|[\W_]id$", re.IGNORECASE)
_PATIENT = re.compile(
    r"(?<![a-z])(?:(patient|subject|subj?|pat|case)[ _-]?[a-z]?\d+|sub-[a-z0-9]+|BraTS-[a-z]+-\d{5})", re.IGNORECASE
)
_PATIENT_FOLDER = re.compile(r"(patient|subject|case|subj?|pat|pid|pt)[ _-]?[a-z]?\d+", re.IGNORECASE)


def person(name: str) -> str:
    """Returns the pseudonym by which a model recognises a patient in other data.

    `007`, `7` and `patient007` all give the same one.
    """
    return pseudonym("person", loose(re.sub(r"(?i)^(patient|subject|case)[ _-]?(?=\d)", "", name)))


def patient_in(path: str) -> str | None:
    """
    >>> patient_in("training/patient007/patient007_frame12.nii.gz"), patient_in("images/liver_7.nii")
    ('patient007', None)
    """
    match = _PATIENT.search(path)
    return match[0] if match else None


def group_names(table: Table, at: int, rows: Sequence[Row]) -> dict[str, str]:
    """The group of each spelling in a column. `7`, `7.0` and `007` are one group, and so are `P7` and `p7`."""
    first: dict[str, str] = {}
    cells = [clean(cells[at]) for _, cells in rows]
    names = {cell: first.setdefault(loose(cell), cell) for cell in dict.fromkeys(cells) if cell}
    column = f"column '{table.columns[at]}' of {table.path}"
    if alike := [f"'{cell}' and '{name}'" for cell, name in names.items() if cell != name]:
        log.warning("In %s, these are each taken as one patient or group: %s.", column, some_of(alike, 3))
    if blank := [str(line) for (line, _), cell in zip(rows, cells, strict=True) if not cell]:
        log.warning(
            "The %s is blank in %s (line %s), so those can be split from their patient's other rows. Fill it in.",
            *(column, counted(len(blank), "row"), some_of(blank, 3)),
        )
    return names


def warn_of_unused_groups(table: Table, rows: Sequence[Row], taken: Collection[int | None]) -> None:
    """Warns if a table that gives no groups has a column that seems to name patients or cases."""
    for at, name in enumerate(table.columns):
        if at not in taken and _GROUP_COLUMN.search(name) and 1 < len({cells[at] for _, cells in rows}) < len(rows):
            log.warning(
                "Rows of %s share values in column '%s', and may be split apart. "
                "If it names patients or cases, add --group-column '%s'.",
                *(table.path, name, name),
            )
            return


def patient_folders(paths: Collection[str], splits: Mapping[str, str], labels: Collection[str]) -> dict[str, str]:
    """The folder that is named like `patient007`, for each file that lies in one. `labels` are never patients."""
    found: dict[str, str] = {}
    sides = defaultdict(set)
    for path in paths:
        for name in [name for name in path.split("/")[:-1] if _PATIENT_FOLDER.fullmatch(name) and name not in labels][
            :1
        ]:
            found[path] = f"{splits.get(path)} {name.casefold()}"  # each split may count its patients from 1
            sides[name.casefold()].add(splits.get(path))
    if both := sorted(name for name, own in sides.items() if len(own) > 1):
        log.warning(
            "Folders called %s are on both sides of the given splits. If each name is one patient, that flatters every "
            "score: move them to one side.",
            some_of(both),
        )
    return found if len(sides) > 1 else {}


def warn_of_subfolders(class_folders: Mapping[str, str]) -> None:
    """Warns if class folders have subfolders that may be patients, whose photos could be split apart."""
    members = defaultdict(list)
    for path, name in class_folders.items():
        if not (folder := path.rpartition("/")[0]).endswith(name):
            members[folder].append(path)
    if len(shared := [folder for folder, own in members.items() if len(own) > 1]) > len(set(class_folders.values())):
        log.warning(
            "The files of a folder such as %s may be split apart. If each is one patient's, "
            "give --labels a table with a row for each folder.",
            shared[0],
        )
