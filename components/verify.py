"""Checks and shows the shards before an accelerator is paid for."""

from kfp.dsl import HTML, Dataset, Input, Metrics, Output


def verify(
    dataset: Input[Dataset],
    after: str,
    counts: Output[Metrics],
    report: Output[HTML],
    dataflow: str = "[]",
    dataflow_above_gb: float = 0,
    error_file: str = "",
) -> str:
    import json

    import scanshard

    with scanshard.reporting_errors(error_file):
        manifest = scanshard.verify(
            dataset.uri, changed_only=True, beam_options=json.loads(dataflow), beam_above_gb=dataflow_above_gb
        )
        report.uri = f"{dataset.uri}.html"
        scanshard.inspect(dataset.uri, html=report.uri)
    for name, split in manifest.splits.items():
        counts.log_metric(f"{name}_records", split.records)
    counts.log_metric("rejected_inputs", manifest.inputs.rejected)
    return manifest.fingerprint
