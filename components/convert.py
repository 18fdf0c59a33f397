"""Raw data to shards."""

from kfp.dsl import Dataset, Output


def convert(kind: str, source: str, destination: str, options: str, dataset: Output[Dataset]) -> str:
    import json

    import scanshard
    from scanshard.console import reporting_errors

    with reporting_errors():
        scanshard.convert(kind, source, destination, **json.loads(options))
        manifest = scanshard.inspect(destination)
    dataset.uri = destination
    dataset.metadata.update({name: manifest[name] for name in ("kind", "fingerprint", "inputs")})
    return manifest["fingerprint"]
