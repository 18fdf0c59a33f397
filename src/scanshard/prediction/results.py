"""The names of a prediction's files, and the results that an exporter hands to the report."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

from scanshard.shards.drawings import PARTS_FOLDER, is_drawing
from scanshard.shards.manifest import REJECTS
from scanshard.support import storage
from scanshard.support.errors import ScanshardError
from scanshard.tasks.evaluation import Evaluation
from scanshard.tasks.extreme_examples import Selection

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


def is_result(path: str) -> bool:
    """Whether a file in a prediction's folder has a name that Scanshard gives."""
    return path in (*FILES, REJECTS) or is_drawing(path) or path.startswith(f"{PARTS_FOLDER}/")


@dataclass(frozen=True)
class SlideResult:
    """One slide's score and picture."""

    id: str
    group: str
    dice: float | None
    constant_dice: float  # of marking everything or nothing, whichever is better
    overlay: bytes  # a small JPEG


@dataclass(frozen=True)
class CaseResult:
    """One mask's mean Dice, which is NaN without a truth, and its picture."""

    id: str
    dice: float
    picture: bytes


@dataclass(frozen=True)
class Overlay:
    """A slide with a prediction drawn over it."""

    rank: float  # the lowest is shown first
    caption: str
    picture: bytes


@dataclass(frozen=True)
class Pooled:
    """The outputs of attention pooling for a prediction's records and units."""

    records: NDArray[Any]  # each record's own outputs
    units: NDArray[Any]  # each unit's
    attention: NDArray[Any]  # of each record, for each output; a unit's adds up to 1


@dataclass(frozen=True)
class Attention:
    """How much each record counted towards its unit's answer."""

    unit: str
    units: NDArray[Any]  # the number of each record's unit
    shown: NDArray[Any]  # each record's share
    outputs: NDArray[Any]  # a row for each unit
    known: NDArray[Any]  # whether each unit has a truth


@dataclass(frozen=True)
class Explanation:
    """An image in grey, from 0 to 1, and a coarse map of the evidence for each of the target's names."""

    picture: NDArray[Any]
    heat: NDArray[Any]


@dataclass(frozen=True)
class Results:
    """What an exporter found, for `metrics.json` and the report."""

    rows: pa.Table  # the index's columns, for each predicted record
    metrics: dict[str, Any] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    outputs: NDArray[Any] | None = None  # a row for each record
    known: NDArray[Any] | None = None  # whether each record has a truth
    evaluations: Sequence[Evaluation] = ()  # of the records, and then of the units of `--by`
    slides: Sequence[SlideResult] = ()
    cases: Sequence[CaseResult] = ()
    overlays: Sequence[Overlay] = ()
    overlay_key: str = ""  # says what their colours mean
    tile_map: Callable[[dict[str, Any]], NDArray[Any]] | None = None  # from a row to its probabilities, 0..255
    attention: Attention | None = None
    explained: Sequence[Selection] = ()
    explanations: Mapping[str, Explanation] = field(default_factory=dict)  # by id


def read_metrics(predictions: storage.AnyPath) -> dict[str, Any]:
    """Returns the metrics of a finished prediction. They are empty if its records had no labels."""
    folder = storage.absolute(predictions)
    if not storage.exists(storage.join(folder, REPORT)):  # written last
        raise ScanshardError(f"{folder} holds no finished prediction. Run `scanshard predict` again.")
    path = storage.join(folder, METRICS)
    return json.loads(storage.read_bytes(path)) if storage.exists(path) else {}
