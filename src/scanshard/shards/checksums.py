"""Tells a file that has changed from one that was only touched or copied."""

import dataclasses
from collections.abc import Iterable, Sequence

from scanshard import storage
from scanshard.shards import plan
from scanshard.shards.inputs import Listing
from scanshard.shards.receipts import Receipt
from scanshard.shards.workspace import Workspace
from scanshard.storage import ChecksummedFile, FileInfo

_NEARBY_BYTES = 2e10


class Checksums:
    """The checksums of inputs, as far as receipts and listings give them.

    A first conversion takes them while it reads its inputs anyway. So keys are made from versions, and a file whose
    content is known goes on under the version that it had then.
    """

    def __init__(self, workspace: Workspace, receipts: Iterable[Receipt]) -> None:
        self._workspace = workspace
        self._known = {file: checksum for receipt in receipts for file, checksum in receipt.checksums.items()}
        self._in_receipts = sorted(self._known)

    def known(self, file: FileInfo) -> int | None:
        return file.crc32c if isinstance(file, ChecksummedFile) else self._known.get(file)

    def take(self, files: Sequence[FileInfo]) -> None:
        """Reads those of the files whose checksum is not known."""
        unknown = [file for file in files if self.known(file) is None and file.size != storage.UNREADABLE]
        chunks = plan.chunks(unknown)
        tasks = [self._workspace.task("checksum", len(chunk), chunk, files=chunk) for chunk in chunks]
        nearby = sum(file.size for file in unknown) < _NEARBY_BYTES
        for chunk, found in zip(chunks, self._workspace.results(tasks, nearby=nearby), strict=True):
            self._known |= {file: checksum for file, checksum in zip(chunk, found, strict=True) if checksum is not None}

    def as_first_seen(self, listing: Listing) -> Listing:
        """The listing, in which each file that an earlier task has read has the version that it had then."""
        alike = {file[:2] for file in self._in_receipts}
        self.take([file for file in listing.files if file[:2] in alike])
        first: dict[tuple[str, int, int | None], FileInfo] = {
            (*file[:2], self._known[file]): file for file in self._in_receipts
        }
        files = [first.get((*file[:2], self.known(file)), file) for file in listing.files]
        return dataclasses.replace(listing, files=files)
