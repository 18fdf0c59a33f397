"""Raw data to shards."""

from kfp.dsl import Dataset, Output


def convert(
    kind: str,
    source: str,
    destination: str,
    options: str,
    dataset: Output[Dataset],
    dataflow: str = "[]",
    dataflow_above_gb: float = 0,
) -> str:
    import json
    import logging

    import scanshard

    with scanshard.reporting_errors():
        values = json.loads(options)
        if json.loads(dataflow) and scanshard.total_bytes(source) > dataflow_above_gb * 1e9:
            values["beam_options"] = [*json.loads(dataflow), *values.get("beam_options", [])]
        scanshard.convert(kind, source, destination, **values)
        manifest = scanshard.inspect(destination)
    for warning in manifest["warnings"]:
        logging.getLogger("scanshard").warning("%s", warning)
    dataset.uri = destination
    dataset.metadata.update({name: manifest[name] for name in ("kind", "fingerprint", "inputs")})
    return manifest["fingerprint"]
