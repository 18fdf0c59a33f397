"""The files of a prediction, and what its report is made from."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

from scanshard import storage
from scanshard.competitions.rsna.rules import Exam
from scanshard.support.errors import ScanshardError

PREDICTIONS = "predictions.csv"
PROBABILITIES = "probabilities.csv"
SUBMISSION = "submission.csv"
METRICS = "metrics.json"
REPORT = "report.html"
SLIDES_FOLDER = "slides"
FILES = (PREDICTIONS, PROBABILITIES, SUBMISSION, METRICS, REPORT)


@dataclass(frozen=True)
class SlideResult:
    id: str
    group: str
    dice: float | None
    constant_dice: float  # of marking everything or nothing, whichever is better
    overlay: bytes  # a small JPEG


@dataclass(frozen=True)
class Results:
    rows: pa.Table  # the index's columns, for each predicted record
    metrics: dict[str, Any] = field(default_factory=dict)
    labels: NDArray[Any] | None = None  # in the model's classes; -1 where there is none
    probabilities: NDArray[Any] | None = None  # a column for each class
    exams: Sequence[tuple[Exam, Exam]] = ()  # RSNA: the truth and the prediction
    slides: Sequence[SlideResult] = ()
    tile_map: Callable[[dict[str, Any]], NDArray[Any]] | None = None  # from a row to its probabilities, 0..255


def read_metrics(folder: str) -> dict[str, Any]:
    """The metrics of a finished prediction; none if its records had no labels."""
    if not storage.exists(storage.join(folder, REPORT)):  # written last
        raise ScanshardError(f"{folder} holds no finished prediction. Run `scanshard predict` again.")
    path = storage.join(folder, METRICS)
    return json.loads(storage.read_bytes(path)) if storage.exists(path) else {}
