"""`cases`: writes how a folder is read, as a table that the user can correct."""

from typing import Unpack

from scanshard.beam_jobs.executor import BeamExecutor
from scanshard.shards.conversion import write_case_table
from scanshard.shards.inputs import Listing
from scanshard.sources import check_kind, has_case_table
from scanshard.support import storage
from scanshard.support.config.keywords import ConvertKeywords
from scanshard.support.config.options import ConvertOptions
from scanshard.support.config.validation import parse_options
from scanshard.support.errors import ScanshardError
from scanshard.support.host import process_settings


@process_settings()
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
