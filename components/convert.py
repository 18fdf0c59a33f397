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
    error_file: str = "",
    template: str = "",
) -> str:
    import json
    import logging

    import scanshard

    with scanshard.reporting_errors(error_file), scanshard.checking_template(template) as parameters:
        values = json.loads(options) | parameters
        if beam_options := json.loads(dataflow):
            values |= {
                "beam_options": beam_options + values.get("beam_options", []),
                "beam_above_gb": dataflow_above_gb,
            }
        scanshard.convert(kind, source, destination, **values)
        manifest = scanshard.inspect(destination)
    for warning in manifest["warnings"]:
        logging.getLogger("scanshard").warning("%s", warning)
    dataset.uri = destination
    dataset.metadata.update({name: manifest[name] for name in ("kind", "fingerprint", "inputs")})
    return manifest["fingerprint"]
