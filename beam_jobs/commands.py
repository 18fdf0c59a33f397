"""`convert`, `cases` and `verify`. Each does its work in `shards`, whose tasks run on the local pool or on a runner."""

import logging
from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Literal, Unpack, overload

from scanshard.beam_jobs.pool import WorkerPool
from scanshard.shards.conversion import (
    checked_options,
    estimate_conversion,
    require_case_table,
    run_conversion,
    write_case_table,
)
from scanshard.shards.conversion_plan import Estimate
from scanshard.shards.dataset import Dataset
from scanshard.shards.inputs import Listing
from scanshard.shards.manifest import MANIFEST, Manifest
from scanshard.shards.summary import displayed_dataset
from scanshard.shards.upgrade import mend
from scanshard.shards.verification import check_dataset, note_verified, unverified
from scanshard.shards.workspace import VERIFIED, is_output
from scanshard.sources import common_options
from scanshard.support import storage
from scanshard.support.config.keywords import ConvertKeywords
from scanshard.support.errors import ScanshardError
from scanshard.support.host import process_settings
from scanshard.support.memory import fewer_collections
from scanshard.support.messages import byte_size, counted, log
from scanshard.support.storage import AnyPath

if TYPE_CHECKING:
    from scanshard.beam_jobs.jobs import BeamJobs


@overload
def convert(
    kind: str,
    source: AnyPath,
    destination: AnyPath,
    *,
    dry_run: Literal[False] = False,
    **options: Unpack[ConvertKeywords],
) -> Manifest: ...
@overload
def convert(
    kind: str, source: AnyPath, destination: AnyPath, *, dry_run: Literal[True], **options: Unpack[ConvertKeywords]
) -> Estimate: ...
@overload
def convert(
    kind: str, source: AnyPath, destination: AnyPath, *, dry_run: bool, **options: Unpack[ConvertKeywords]
) -> Manifest | Estimate: ...
@process_settings()
@fewer_collections()
def convert(
    kind: str, source: AnyPath, destination: AnyPath, *, dry_run: bool = False, **options: Unpack[ConvertKeywords]
) -> Manifest | Estimate:
    """Convert raw data to a dataset of GZIP TFRecord shards, resuming an unfinished one.

    `options` are the command's flags. Returns the manifest, or with `dry_run` an estimate.
    """
    checked = checked_options(kind, {**options, "dry_run": dry_run})
    source, destination = storage.absolute(source), storage.absolute(destination)
    storage.require_utf8(destination)
    if not (checked.dry_run or checked.overwrite):
        mend(destination)  # first, because it needs no input, and those may be gone
    listing = Listing.of(source, destination, is_output, checked)
    is_small = listing.files.sizes.sum() < checked.beam_above_gb * 1e9
    arguments = (
        [] if checked.dry_run or is_small else _beam_arguments(common_options(checked).runner, checked.beam_options)
    )
    with closing(WorkerPool(kind, checked.workers)) as pool:
        executor = _jobs(arguments, checked.workers, [source, destination]) if arguments else pool
        if not arguments and not storage.exists(storage.join(destination, MANIFEST)):  # or there may be nothing to do
            pool.warm_up()
        if checked.dry_run:
            return estimate_conversion(kind, listing, checked, executor)
        return displayed_dataset(run_conversion(kind, listing, destination, checked, executor), destination)


@process_settings()
@fewer_collections()
def write_cases(kind: str, source: storage.AnyPath, table: storage.AnyPath, **options: Unpack[ConvertKeywords]) -> int:
    """Write the case table that `convert` would use with these options. Returns its count of rows.

    Correct it, and give it to `convert` as `cases`. The headers are read on this machine, and no pixel is converted.
    """
    checked = checked_options(kind, options)
    require_case_table(kind)
    source, path = storage.absolute(source), storage.absolute(table)
    if not path.lower().endswith(".csv"):
        raise ScanshardError(f"{path} is to hold a CSV table. End its name in .csv.")
    with closing(WorkerPool(kind, checked.workers)) as pool:
        pool.warm_up()
        return write_case_table(kind, Listing.of(source, path, bool, checked), path, checked, pool)


@process_settings()
@fewer_collections()
def verify(
    dataset: storage.AnyPath,
    *,
    changed_only: bool = False,
    notes: storage.AnyPath | None = None,
    runner: str | None = None,
    beam_options: Sequence[str] = (),
    beam_above_gb: float = 0,
) -> Manifest:
    """Check every shard's size, checksum and records, and that no group is in two splits.

    Returns the manifest, or raises `ScanshardError` naming each damaged file. With `changed_only`, a shard is not read
    again if it passed such a check before, which is kept in the file `notes` or else in the dataset. With a `runner` or
    `beam_options`, Beam reads the shards if there are over `beam_above_gb`.
    """
    data, arguments = Dataset.open(dataset), _beam_arguments(runner, beam_options)
    shards, notes = data.manifest.shards, storage.absolute(notes) if notes else data.path(VERIFIED)
    to_read = unverified(data, notes) if changed_only else shards
    if arguments and sum(shard.bytes for shard in to_read) > beam_above_gb * 1e9:
        _jobs(arguments, None, [data.folder]).verify(data.folder, [shard.path for shard in to_read])
    else:
        check_dataset(data, to_read)
    if changed_only:
        note_verified(data, notes)
    records, size = counted(sum(each.records for each in shards), "record"), sum(each.bytes for each in shards)
    log.info("%s is intact: %s in %s, %s.", data.folder, records, counted(len(shards), "shard"), byte_size(size))
    return displayed_dataset(data.manifest, data.folder)


def _beam_arguments(runner: str | None, beam_options: Sequence[str]) -> list[str]:
    return [*beam_options, *([f"--runner={runner}"] if runner else [])]


def _jobs(arguments: Sequence[str], workers: int | None, paths: Sequence[str]) -> "BeamJobs":
    """Imports Beam, which warns that BigQuery is missing if it lacks its extra for Google Cloud."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return "bigquery" not in str(record.msg)

    logging.root.addFilter(is_wanted)
    try:
        from scanshard.beam_jobs.jobs import BeamJobs

        return BeamJobs(arguments, workers, paths)
    finally:
        logging.root.removeFilter(is_wanted)
