"""Shows a prediction's metrics and report in the pipeline's console."""

from kfp.dsl import HTML, Dataset, Input, Metrics, Output


def evaluate(
    predictions: Input[Dataset], after: str, metrics: Output[Metrics], report: Output[HTML], error_file: str = ""
) -> str:
    import json

    import scanshard

    with scanshard.reporting_errors(error_file):
        found = scanshard.read_metrics(predictions.uri)
    metrics.metadata.update({name: value for name, value in found.items() if isinstance(value, int | float)})
    report.uri = f"{predictions.uri}/report.html"
    return json.dumps(found)
