"""`read_metrics`: the metrics of a prediction that was made earlier."""

from typing import Any

from scanshard.results import files
from scanshard.results.reports.summaries import displayed_prediction
from scanshard.support import storage


def read_metrics(predictions: storage.AnyPath) -> dict[str, Any]:
    """Returns the metrics of a finished prediction. They are empty if its records had no labels."""
    return displayed_prediction(files.read_metrics(predictions), storage.absolute(predictions))
