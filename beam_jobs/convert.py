"""`convert`: runs the conversion in `shards`, with Beam to run its tasks."""

from typing import Literal, Unpack, overload

from scanshard.beam_jobs.executor import BeamExecutor
from scanshard.shards.conversion import estimate_conversion, run_conversion
from scanshard.shards.conversion_plan import Estimate
from scanshard.shards.inputs import Listing
from scanshard.shards.manifest import MANIFEST, Manifest
from scanshard.shards.summary import displayed_dataset
from scanshard.shards.upgrade import mend
from scanshard.shards.workspace import is_output
from scanshard.sources import check_kind
from scanshard.support import storage
from scanshard.support.config.keywords import ConvertKeywords
from scanshard.support.config.validation import options_of_kind, parse_options
from scanshard.support.host import process_settings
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
