"""Shards to a model."""

from kfp.dsl import HTML, Dataset, Input, Metrics, Model, Output


def train(
    dataset: Input[Dataset],
    destination: str,
    options: str,
    after: str,
    model: Output[Model],
    metrics: Output[Metrics],
    report: Output[HTML],
    job: str = "",
    error_file: str = "",
) -> str:
    import json

    import scanshard

    with scanshard.reporting_errors(error_file):
        if job:
            scanshard.record_job(job)
        else:
            scanshard.train(dataset.uri, destination, **json.loads(options))
        card = scanshard.open_ensemble(destination)[0].card
    model.uri, report.uri = destination, f"{destination}/report.html"
    model.metadata.update(framework="keras", model=card.model)
    metrics.metadata.update(card.metrics)
    return destination
