"""Shows a prediction's metrics and report in the pipeline's console."""

from kfp.dsl import HTML, Dataset, Input, Metrics, Output


def evaluate(predictions: Input[Dataset], after: str, metrics: Output[Metrics], report: Output[HTML]) -> str:
    import json

    from scanshard.prediction.results import REPORT, read_metrics
    from scanshard.support.console import reporting_errors

    with reporting_errors():
        found = read_metrics(predictions.uri)
    metrics.metadata.update({name: value for name, value in found.items() if isinstance(value, int | float)})
    report.uri = f"{predictions.uri}/{REPORT}"
    return json.dumps(found)
