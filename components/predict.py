"""Models and shards to predictions. After a job, only the results are left to write, which needs no accelerator."""

from kfp.dsl import Dataset, Input, Model, Output


def predict(
    model: Input[Model],
    dataset: Input[Dataset],
    destination: str,
    options: str,
    after: str,
    predictions: Output[Dataset],
    folds: str = "[]",
    job: str = "",
    error_file: str = "",
) -> str:
    import json

    import scanshard

    with scanshard.reporting_errors(error_file):
        models = [f"{model.uri}/{name}" for name in json.loads(folds)] or model.uri
        stage = {"stage": "results"} if job else {}
        scanshard.predict(models, dataset.uri, destination, **json.loads(options) | stage)
        if job:
            scanshard.record_job(job)
    predictions.uri = destination
    return destination
