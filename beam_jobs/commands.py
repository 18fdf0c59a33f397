"""`convert`, `cases` and `verify`. Each does its work in `shards`, with Beam to run the tasks."""

from collections.abc import Sequence
from typing import Literal, Unpack, overload

from scanshard.beam_jobs.executor import BeamExecutor
from scanshard.shards.conversion import estimate_conversion, run_conversion, write_case_table
from scanshard.shards.conversion_plan import Estimate
from scanshard.shards.dataset import Dataset
from scanshard.shards.inputs import Listing
from scanshard.shards.manifest import MANIFEST, Manifest
from scanshard.shards.summary import displayed_dataset
from scanshard.shards.upgrade import mend
from scanshard.shards.verification import check_dataset, note_verified, unverified
from scanshard.shards.workspace import is_output
from scanshard.sources import check_kind, has_case_table
from scanshard.support import storage
from scanshard.support.config.keywords import ConvertKeywords
from scanshard.support.config.options import ConvertOptions
from scanshard.support.config.validation import options_of_kind, parse_options
from scanshard.support.errors import ScanshardError
from scanshard.support.host import process_settings
from scanshard.support.memory import fewer_collections
from scanshard.support.storage import AnyPath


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
    checked = parse_options(options_of_kind(kind), {**options, "dry_run": dry_run})
    check_kind(kind, checked)
    source, destination = storage.absolute(source), storage.absolute(destination)
    storage.require_utf8(destination)
    if not (checked.dry_run or checked.overwrite):
        mend(destination)  # first, because it needs no input, and those may be gone
    listing = Listing.of(source, destination, is_output, checked)
    is_small = listing.files.sizes.sum() < checked.beam_above_gb * 1e9
    beam_options = () if checked.dry_run or is_small else checked.beam_options
    with BeamExecutor(beam_options, checked.workers, paths=(source, destination)) as executor:
        if not storage.exists(storage.join(destination, MANIFEST)):  # or there is probably nothing to do
            executor.warm_up()
        if checked.dry_run:
            return estimate_conversion(kind, listing, checked, executor)
        return displayed_dataset(run_conversion(kind, listing, destination, checked, executor), destination)


@process_settings()
@fewer_collections()
def write_cases(kind: str, source: storage.AnyPath, table: storage.AnyPath, **options: Unpack[ConvertKeywords]) -> int:
    """Write the case table that `convert` would use with these options. Returns its count of rows.

    Correct it, and give it to `convert` as `cases`. The headers are read on this machine, and no pixel is converted.
    """
    checked = parse_options(ConvertOptions, options)
    check_kind(kind, checked)
    source, path = storage.absolute(source), storage.absolute(table)
    if not has_case_table(kind):
        raise ScanshardError(f"The kind '{kind}' has no case table. Edit its own tables, or give it one with --labels.")
    if not path.lower().endswith(".csv"):
        raise ScanshardError(f"{path} is to hold a CSV table. End its name in .csv.")
    with BeamExecutor((), checked.workers, paths=()) as executor:
        executor.warm_up()
        return write_case_table(kind, Listing.of(source, path, bool, checked), path, checked, executor)


@process_settings()
@fewer_collections()
def verify(
    dataset: storage.AnyPath, *, changed_only: bool = False, beam_options: Sequence[str] = (), beam_above_gb: float = 0
) -> Manifest:
    """Check every shard's size, checksum and records, and that no group is in two splits.

    Returns the manifest, or raises `ScanshardError` naming each damaged file. With `changed_only`, a shard is not read
    again if it passed such a check before. With `beam_options`, Beam reads them if there are over `beam_above_gb`.
    """
    data = Dataset.open(dataset)
    to_read = unverified(data) if changed_only else data.manifest.shards
    if beam_options and sum(shard.bytes for shard in to_read) > beam_above_gb * 1e9:
        with BeamExecutor(beam_options, None, paths=[data.folder]) as executor:
            manifest = check_dataset(data, to_read, executor)
    else:
        manifest = check_dataset(data, to_read, None)
    if changed_only:
        note_verified(data)
    return displayed_dataset(manifest, data.folder)
