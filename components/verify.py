"""Checks and shows the shards before an accelerator is paid for."""

from kfp.dsl import HTML, Dataset, Input, Metrics, Output


def verify(dataset: Input[Dataset], after: str, counts: Output[Metrics], report: Output[HTML]) -> str:
    import scanshard

    with scanshard.reporting_errors():
        manifest = scanshard.verify(dataset.uri)
        report.uri = f"{dataset.uri}.html"
        scanshard.inspect(dataset.uri, html=report.uri)
    for name, split in manifest.splits.items():
        counts.log_metric(f"{name}_records", split.records)
    counts.log_metric("rejected_inputs", manifest.inputs.rejected)
    return manifest.fingerprint
