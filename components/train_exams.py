"""Adds RSNA's whole-exam stage to a slice model."""

from kfp.dsl import Dataset, Input, Metrics, Model, Output


def train_exams(
    dataset: Input[Dataset],
    slice_model: Input[Model],
    options: str,
    after: str,
    model: Output[Model],
    metrics: Output[Metrics],
    job: str = "",
    error_file: str = "",
) -> str:
    import json

    import scanshard

    with scanshard.reporting_errors(error_file):
        if job:
            scanshard.record_job(job)
        else:
            scanshard.train_exams(dataset.uri, slice_model.uri, **json.loads(options))
        card = scanshard.open_ensemble(slice_model.uri)[0].exams
    model.uri = slice_model.uri
    metrics.metadata.update(card.metrics if card else {})
    return model.uri
