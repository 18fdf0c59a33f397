"""Checks the shards before an accelerator is paid for."""

from kfp.dsl import Dataset, Input, Metrics, Output


def verify(dataset: Input[Dataset], after: str, counts: Output[Metrics]) -> str:
    import scanshard
    from scanshard.console import reporting_errors

    with reporting_errors():
        manifest = scanshard.verify(dataset.uri)
    for name, split in manifest.splits.items():
        counts.log_metric(f"{name}_records", split.records)
    counts.log_metric("rejected_inputs", manifest.inputs.rejected)
    return manifest.fingerprint
