"""The tables of the RSNA-STR pulmonary embolism competition."""

from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

from scanshard.fields.cells import number_in
from scanshard.fields.classes import BINARY_CLASSES, Class
from scanshard.fields.image import Image
from scanshard.fields.schema import Schema
from scanshard.formats.tables import clean, read_table
from scanshard.support.errors import ScanshardError

ID_COLUMNS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID")
SLICE_LABEL = "pe_present_on_image"
EXAM_LABELS = (
    "negative_exam_for_pe",
    "qa_motion",
    "qa_contrast",
    "flow_artifact",
    "rv_lv_ratio_gte_1",
    "rv_lv_ratio_lt_1",
    "leftsided_pe",
    "chronic_pe",
    "true_filling_defect_not_pe",
    "rightsided_pe",
    "acute_and_chronic_pe",
    "central_pe",
    "indeterminate",
)


def rsna_schema(neighbors: int) -> Schema:
    return Schema(
        input=Image(flips="none", neighbors=neighbors, window="pe"),
        target=Class(names=BINARY_CLASSES),
        units={"series": "series", "study": "study", "patient": "study"},  # each patient has one exam
        study_labels=list(EXAM_LABELS),
    )


class SliceRow(NamedTuple):
    """One row of train.csv or test.csv."""

    line: int
    study: str
    series: str
    image: str
    label: int | None
    exam_labels: tuple[int, ...]  # in the order of EXAM_LABELS; empty in a test table


def read_slices(path: str, *, labelled: bool, encoding: str | None = None) -> Iterator[SliceRow]:
    table = read_table(path, ID_COLUMNS, encoding)
    study_at, series_at, image_at = map(table.require, ID_COLUMNS)
    label_names = (SLICE_LABEL, *EXAM_LABELS) if labelled else ()
    label_cells = itemgetter(*map(table.require, label_names)) if labelled else None
    parsed: dict[tuple[str, ...], tuple[int | None, tuple[int, ...]]] = {(): (None, ())}
    exams: dict[str, tuple[int, tuple[int, ...]]] = {}
    for line, cells in table.rows():
        study, series, image = clean(cells[study_at]), clean(cells[series_at]), clean(cells[image_at])
        if not (study and series and image):
            raise ScanshardError(f"{path}, line {line}: an id is blank. Fill it in, or remove the row.")
        spelled = label_cells(cells) if label_cells else ()
        if spelled not in parsed:  # 1.8 million rows hold a few hundred combinations
            flags = [_flag(path, line, name, cell) for name, cell in zip(label_names, spelled, strict=True)]
            parsed[spelled] = (flags[0], tuple(flags[1:]))
        label, exam_labels = parsed[spelled]
        first_line, first_labels = exams.setdefault(study, (line, exam_labels))
        if first_labels != exam_labels:
            raise ScanshardError(
                f"{path}: lines {first_line} and {line} give exam {study} different exam labels. Make them agree."
            )
        yield SliceRow(line, study, series, image, label, exam_labels)


def _flag(path: str, line: int, column: str, cell: str) -> int:
    number = number_in(clean(cell))
    if number is None or number not in (0, 1):
        raise ScanshardError(f"{path}, line {line}: '{cell}' in column '{column}' is not 0 or 1. Correct it.")
    return int(number)
