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
) -> str:
    import json

    import scanshard
    from scanshard.prediction.ensemble import open_ensemble
    from scanshard.support.console import reporting_errors

    with reporting_errors():
        if not job:
            scanshard.train_exams(dataset.uri, slice_model.uri, **json.loads(options))
        card = open_ensemble(slice_model.uri)[0].exams
    model.uri = slice_model.uri
    metrics.metadata.update(card.metrics if card else {})
    return model.uri
