"""A backbone or a model, and shards, to embeddings."""

from kfp.dsl import Dataset, Input, Output


def embed(
    model: str,
    dataset: Input[Dataset],
    destination: str,
    options: str,
    after: str,
    embeddings: Output[Dataset],
    job: str = "",
    error_file: str = "",
) -> str:
    import json

    import scanshard

    with scanshard.reporting_errors(error_file):
        if job:
            scanshard.record_job(job)
        else:
            scanshard.embed(model, dataset.uri, destination, **json.loads(options))
    embeddings.uri = destination
    return json.dumps({"embeddings": destination})
