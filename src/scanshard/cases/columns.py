"""Finds a table's columns, by the names that the user gave or by their usual names."""

import fnmatch
from collections.abc import Collection, Sequence

from scanshard.formats.tables import Table
from scanshard.support.config.options import ConvertOptions

ID_COLUMNS = ("file", "filename", "path", "filepath", "id", "image", "image_id", "name", "SOPInstanceUID")
LABEL_COLUMNS = ("label", "class", "target")
SPLIT_COLUMNS = ("split", "fold", "kfold", "subset", "partition", "set", "data_split", "cv_fold", "fold_id")
UNIT_COLUMNS = {
    "patient": (
        "patient_id",
        "patient",
        "subject_id",
        "subject",
        "patient_number",
        "patient_no",
        "mrn",
        "participant_id",
    ),
    "study": ("study_id", "StudyInstanceUID", "study_uid", "exam_id", "accession_number"),
    "series": ("series_id", "SeriesInstanceUID", "series_uid"),
}


def expected_names(options: ConvertOptions) -> list[str]:
    """The names that help to tell a table's header from a title above it."""
    named = [options.id_column, options.label_column, options.group_column, options.split_column, options.text_column]
    given = [name for each in named if each for name in (each, *each.split(","))]
    hints = options.hints
    # Class names stand in the cells and not in the header, so they would make a row look like the header.
    hinted = [hints.label_column or "", *(hints.names if hints.task != "class" else ())] if hints else []
    return [*given, *filter(str.isidentifier, hinted), *ID_COLUMNS, *LABEL_COLUMNS, *UNIT_COLUMNS["patient"]]


def named_columns(table: Table, names: str, *, required: bool = True) -> list[int]:
    """The positions of the columns in `A,B,C`, where `*` stands for any text.

    Unless they are `required`, returns none if one is missing.
    """
    if names in table.columns:  # a name may itself hold a comma
        return [table.require(names)]
    found: list[int] = []
    for name in filter(None, map(str.strip, names.split(","))):
        pattern = name.casefold().replace("[", "[[]").replace("?", "[?]")
        alike = [at for at, column in enumerate(table.columns) if fnmatch.fnmatchcase(column.casefold(), pattern)]
        if "*" in name and name not in table.columns and alike:
            found += alike
        elif required or table.find(name) is not None:
            found.append(table.require(name))
        else:
            return []
    return list(dict.fromkeys(found))


def label_columns(table: Table, options: ConvertOptions, usual: Sequence[str] = LABEL_COLUMNS) -> list[int]:
    """Returns the label columns: those that the user named, or else the model's, or else one with a usual name."""
    if options.label_column:
        return named_columns(table, options.label_column)
    hints = options.hints
    if hints and hints.label_column and (found := named_columns(table, hints.label_column, required=False)):
        return found
    if hints and hints.task != "class" and (found := [at for at in map(table.find, hints.names) if at is not None]):
        return found
    return [at for at in [table.find(*usual)] if at is not None]


def unit_columns(table: Table, taken: Collection[int | None] = ()) -> dict[str, int]:
    """The columns that name each row's patient, study and series."""
    found = {unit: table.find(*names) for unit, names in UNIT_COLUMNS.items()}
    return {unit: at for unit, at in found.items() if at is not None and at not in taken}
