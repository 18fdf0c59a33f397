"""`score` and `read_metrics`: the metrics of a submission, and those of a prediction that was made earlier."""

import json
from typing import Any, Unpack

from scanshard.results.competitions import scorer_for
from scanshard.results.files import METRICS, REPORT
from scanshard.results.reports.summaries import describe_metrics, displayed_prediction
from scanshard.sources import KINDS, is_custom_kind, source_class
from scanshard.support import storage
from scanshard.support.config.keywords import ScoreKeywords
from scanshard.support.config.options import ScoreOptions
from scanshard.support.config.validation import parse_options
from scanshard.support.displayed import Result
from scanshard.support.errors import ScanshardError, did_you_mean
from scanshard.support.host import process_settings


@process_settings()
def score(
    kind: str,
    truth: storage.AnyPath,
    submission: storage.AnyPath,
    *,
    partial: bool = False,
    **options: Unpack[ScoreKeywords],
) -> dict[str, Any]:
    """Returns the metrics of a submission. With `partial`, it may cover only some of the truth, such as one split.

    `options` are the command's flags.
    """
    checked = parse_options(ScoreOptions, {**options, "partial": partial})
    paths = storage.absolute(truth), storage.absolute(submission)
    if kind not in KINDS and not is_custom_kind(kind):
        raise ScanshardError(f"There is no metric for '{kind}'. {did_you_mean(kind, KINDS)}")
    if is_custom_kind(kind) and (own := getattr(source_class(kind), "score", None)):
        return dict(own(*paths))
    metrics = scorer_for(kind).score(*paths, checked)
    return Result(metrics, "\n".join(describe_metrics(metrics)))


def read_metrics(predictions: storage.AnyPath) -> dict[str, Any]:
    """Returns the metrics of a finished prediction. They are empty if its records had no labels."""
    folder = storage.absolute(predictions)
    if not storage.exists(storage.join(folder, REPORT)):  # written last
        raise ScanshardError(f"{folder} holds no finished prediction. Run `scanshard predict` again.")
    path = storage.join(folder, METRICS)
    return displayed_prediction(json.loads(storage.read_bytes(path)) if storage.exists(path) else {}, folder)
