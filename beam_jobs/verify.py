"""`verify`: runs the check in `shards`, as a Beam stage if the dataset is large."""

from collections.abc import Sequence

from scanshard.beam_jobs.executor import BeamExecutor
from scanshard.shards.dataset import Dataset
from scanshard.shards.manifest import Manifest
from scanshard.shards.summary import displayed_dataset
from scanshard.shards.verification import check_dataset, note_verified, unverified
from scanshard.support import storage
from scanshard.support.host import process_settings


@process_settings()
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
