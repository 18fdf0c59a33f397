"""`export`: a dataset's stored images and true masks, as files that any viewer opens."""

from scanshard.feeding.adapters import adapter_for
from scanshard.formats.tables import write_table
from scanshard.results.files import file_stems
from scanshard.shards.dataset import Dataset
from scanshard.support import storage
from scanshard.support.errors import ScanshardError
from scanshard.support.host import process_settings
from scanshard.support.messages import counted, log
from scanshard.support.progress import progress

CASES = "cases.csv"


@process_settings()
def export(dataset: storage.AnyPath, out: storage.AnyPath, *, split: str | None = None) -> int:
    """Write the stored images and masks of one split or of all: NIfTI for volumes, else PNG or TIFF.

    `cases.csv` in `out` lists them. Returns how many cases there are.
    """
    data, out = Dataset.open(dataset), storage.absolute(out)
    splits = list(data.manifest.splits) if split in (None, "all") else [str(split)]
    data.require_whole(splits)
    cases = adapter_for(data.schema).files(data, splits)
    if storage.holds_anything(out):
        raise ScanshardError(f"{out} is not empty. Choose a new folder, so that no earlier file can pass for these.")
    stems, rows = file_stems(data.examples(["id"], splits)["id"].to_pylist()), []
    with progress("Exporting", len(stems), "cases") as show:
        for row, files in cases:
            paths = {name: f"{name}s/{stems[row['id']]}{ending}" for name, (ending, _) in files.items()}
            for name, (_, content) in files.items():
                storage.write_bytes(storage.join(out, paths[name]), content)
            rows.append((row["id"], paths["image"], paths.get("mask", ""), row["split"]))
            show(len(rows))
    write_table(storage.join(out, CASES), ("id", "image", "mask", "split"), sorted(rows))
    log.info("Wrote %s to %s, and listed them in %s.", counted(len(rows), "case"), out, CASES)
    return len(rows)
