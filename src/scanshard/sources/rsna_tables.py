"""The tables of the RSNA-STR pulmonary embolism competition."""

from collections.abc import Iterator
from typing import NamedTuple

from scanshard.fields.cells import number_in
from scanshard.fields.classes import BINARY_CLASSES, Class
from scanshard.fields.image import Image
from scanshard.fields.schema import Schema
from scanshard.support.errors import ScanshardError
from scanshard.tables import clean, read_table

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


def read_slices(path: str, *, labelled: bool) -> Iterator[SliceRow]:
    table = read_table(path, ID_COLUMNS)
    id_at = [table.require(name) for name in ID_COLUMNS]
    label_names = (SLICE_LABEL, *EXAM_LABELS) if labelled else ()
    label_at = [table.require(name) for name in label_names]
    parsed: dict[tuple[str, ...], tuple[int | None, tuple[int, ...]]] = {(): (None, ())}
    exams: dict[str, SliceRow] = {}
    for line, cells in table.rows():
        study, series, image = (clean(cells[position]) for position in id_at)
        if not (study and series and image):
            raise ScanshardError(f"{path}, line {line}: an id is blank. Fill it in, or remove the row.")
        spelled = tuple(cells[position] for position in label_at)
        if spelled not in parsed:  # 1.8 million rows hold a few hundred combinations
            flags = [_flag(path, line, name, cell) for name, cell in zip(label_names, spelled, strict=True)]
            parsed[spelled] = (flags[0], tuple(flags[1:]))
        row = SliceRow(line, study, series, image, *parsed[spelled])
        first = exams.setdefault(study, row)
        if first.exam_labels != row.exam_labels:
            raise ScanshardError(
                f"{path}: lines {first.line} and {line} give exam {study} different exam labels. Make them agree."
            )
        yield row


def _flag(path: str, line: int, column: str, cell: str) -> int:
    number = number_in(clean(cell))
    if number is None or number not in (0, 1):
        raise ScanshardError(f"{path}, line {line}: '{cell}' in column '{column}' is not 0 or 1. Correct it.")
    return int(number)
