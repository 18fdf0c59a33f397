"""`convert`: the core's conversion, with Beam to run its tasks."""

from typing import Any

from scanshard import storage
from scanshard.beam_jobs.executor import BeamExecutor
from scanshard.config.options import ConvertOptions
from scanshard.config.validation import parse_options
from scanshard.shards.conversion import estimate_conversion, run_conversion
from scanshard.shards.manifest import Manifest
from scanshard.shards.survey import Estimate
from scanshard.sources import check_kind


def convert(kind: str, source: storage.AnyPath, destination: storage.AnyPath, **options: Any) -> Manifest | Estimate:
    """Convert raw data to a dataset of GZIP TFRecord shards, resuming an unfinished one.

    `options` are the fields of `ConvertOptions`. Returns the manifest, or with `dry_run` an estimate.
    """
    checked = parse_options(ConvertOptions, options)
    check_kind(kind, checked)
    source, destination = storage.absolute(source), storage.absolute(destination)
    beam_options = () if checked.dry_run else checked.beam_options
    with BeamExecutor(beam_options, checked.workers, paths=(source, destination)) as executor:
        work = estimate_conversion if checked.dry_run else run_conversion
        return work(kind, source, destination, checked, executor)
