"""The files that a conversion reads, their catalogue, and the options that it is made with."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from scanshard import storage
from scanshard.config.options import ConvertOptions, affecting, declaration_of
from scanshard.config.validation import given
from scanshard.shards.manifest import WORK_FOLDER
from scanshard.sources import is_custom_kind, open_source
from scanshard.sources.base import Catalog, Reject, is_litter
from scanshard.storage import FileInfo
from scanshard.support.console import counted, log
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.hashing import fingerprint

Prober = Callable[..., dict[str, Any]]


@dataclass(frozen=True)
class Listing:
    """The files below a source folder."""

    root: str
    files: list[FileInfo]
    passed_over: list[str] = dataclasses.field(default_factory=list)  # the user's files in the destination

    @classmethod
    def of(cls, source: str, destination: str, is_output: Callable[[str], bool]) -> Self:
        """A folder's files, less the destination and any dataset that is kept among them; or one file.

        `is_output` tells whether a path inside the destination is one that the command writes.
        """
        if source == destination:
            raise ScanshardError(f"{source} is both source and destination. Choose another folder to write to.")
        if single := storage.stat(source):
            return cls(storage.parent(source), [single])
        files, inside = storage.list_files(source), destination.removeprefix(source + "/") + "/"
        in_destination = [file.path for file in files if file.path.startswith(inside)]
        passed_over = [path for path in in_destination if not (is_output(path.removeprefix(inside)) or is_litter(path))]
        work = f"/{WORK_FOLDER}/"
        datasets = {file.path.partition(work)[0] + "/" for file in files if work in file.path}
        outputs = (*datasets, f"{WORK_FOLDER}/", inside)
        files = [file for file in files if not file.path.startswith(outputs)]
        if not files:
            raise ScanshardError(f"{source} does not exist or holds no files. Check the path.")
        return cls(source, files, passed_over)

    def again(self) -> list[FileInfo]:
        """The files as they are now."""
        if len(self.files) == 1:  # the source may be this one file, among any number of others
            now = storage.stat(storage.join(self.root, self.files[0].path))
            return [now._replace(path=self.files[0].path)] if now else []
        return storage.list_files(self.root)


def catalogued(
    kind: str,
    listing: Listing,
    options: ConvertOptions,
    probe_each: Callable[[Prober, Sequence[FileInfo], int | None, dict[str, Any]], Iterable[dict[str, Any] | Reject]],
) -> Catalog:
    """The source's catalogue. `probe_each` decides where its probes run."""

    def probe(
        function: Prober, files: Sequence[FileInfo], files_per_task: int | None = None, **arguments: Any
    ) -> tuple[dict[str, dict[str, Any]], list[Reject]]:
        files = [listed.get(file.path, file) for file in files] if listed else files
        rejects = [Reject(file.path, "rejected", problem) for file in files if (problem := _unusable(file))]
        usable = [file for file in files if not _unusable(file)]
        results = {}
        for file, outcome in zip(usable, probe_each(function, usable, files_per_task, arguments), strict=True):
            if isinstance(outcome, Reject):
                rejects.append(outcome)
            else:
                results[file.path] = outcome
        return results, rejects

    litter = [file for file in listing.files if is_litter(file.path)]
    files = [file for file in listing.files if not is_litter(file.path)] if litter else listing.files
    # A user's kind is given the plain times that the first release gave it.
    listed = {file.path: file for file in files} if is_custom_kind(kind) else {}
    files = list(map(storage.as_modified, files)) if listed else files
    catalog = open_source(kind, listing.root, options).catalog(files, probe)
    catalog.rejects += [Reject(file.path, "skipped", "a copy or note that another program left") for file in litter]
    if listing.passed_over:
        log.warning(
            "Left out %s in the destination, which is never read: %s. To include them, write to another folder.",
            counted(len(listing.passed_over), "file"),
            some_of(listing.passed_over),
        )
        catalog.rejects += [
            Reject(path, "skipped", "it lies in the destination folder") for path in listing.passed_over
        ]
    if not catalog.items:
        first = min(catalog.rejects, key=lambda reject: reject.status, default=None)
        example = f" For example, {first.path}: {first.reason}." if first else ""
        raise ScanshardError(f"{listing.root} holds no usable {kind} input.{example} Check the path and the kind.")
    target = catalog.target
    if options.task not in (None, target.task if target.names else "none"):
        raise ScanshardError(
            f"--task {options.task} does not fit the {kind} data in {listing.root}, whose target is "
            f"{target.describe()}. Leave it out, or name the labels with --labels and --label-column."
        )
    return catalog


def _unusable(file: FileInfo) -> str | None:
    if file.size == storage.UNREADABLE:
        return "it is a broken link or not a regular file; restore or remove it"
    try:
        file.path.encode()
    except UnicodeEncodeError:
        return "its name is not valid UTF-8; rename it"
    return None


def versions(files: Iterable[FileInfo]) -> str:
    digest = hashlib.sha256()
    for path, size, version in files:
        digest.update(f"{path}\0{size}\0{version}\n".encode(errors="backslashreplace"))
    return digest.hexdigest()[:32]


def shaping_options(options: ConvertOptions) -> dict[str, Any]:
    """The options that decide what the shards hold."""
    return affecting(options, "shards")


def chosen_options(options: ConvertOptions) -> dict[str, Any]:
    """Those of them that differ from their defaults. So an option that a later release adds makes nothing stale."""
    shaping = shaping_options(options)
    return {name: value for name, value in given(options).items() if name in shaping}


def options_by_content(options: ConvertOptions) -> dict[str, Any]:
    """The chosen options, with a digest of each file in place of its path."""
    chosen = chosen_options(options)
    for field in dataclasses.fields(options):
        if declaration_of(field).path and chosen.get(field.name, "").startswith(("/", "gs://")):
            chosen[field.name] = hashlib.sha256(storage.read_bytes(chosen[field.name])).hexdigest()
    return chosen


def source_fingerprint(kind: str, listing: Listing, options: ConvertOptions) -> str:
    """Changes when any file is touched, so it can only prove that nothing has changed.

    The first release knew datasets by this alone. Its models still do, so the recipe must stay as it is.
    """
    return fingerprint([kind, options_by_content(options), versions(map(storage.as_modified, listing.files))])
