"""Lists the files that a conversion reads, has the source catalogue them, and picks out the options that matter."""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from scanshard.shards.drawings import predicted_among
from scanshard.shards.manifest import WORK_FOLDER
from scanshard.sources import is_custom_kind, open_source
from scanshard.sources.base import Catalog, Reject, is_litter
from scanshard.support import storage
from scanshard.support.config.options import ConvertOptions, affecting, declaration_of
from scanshard.support.config.validation import given
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.hashing import fingerprint
from scanshard.support.messages import counted, log
from scanshard.support.storage import FileInfo
from scanshard.support.storage.base import time_in
from scanshard.support.storage.files import Files

Prober = Callable[..., dict[str, Any]]
ProbeRunner = Callable[[Prober, Files, int | None, dict[str, Any]], Iterable[dict[str, Any] | Reject]]

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Listing:
    """The files below a source folder."""

    root: str
    files: Files
    passed_over: list[str] = dataclasses.field(default_factory=list)  # the user's files in the destination

    @classmethod
    def of(cls, source: str, destination: str, is_output: Callable[[str], bool], masks: str | None = None) -> Self:
        """Lists a single file, or a folder without the destination and without any dataset inside it.

        `is_output` tells whether a path inside the destination is one that the command writes. The files in a
        folder of `masks` that lies elsewhere are listed too, by their whole paths.
        """
        found = cls._of_source(source, destination, is_output, masks)
        if masks and not (drawn := list(storage.walk(masks))):
            raise ScanshardError(f"--masks {masks} does not exist or holds no files. Check the path.")
        if masks and f"{found.root}/".startswith(f"{masks}/"):
            raise ScanshardError(f"--masks {masks} also holds the images. Name the folder that has only masks.")
        if not masks or (masks.startswith(f"{found.root}/") and found.root == source):
            return found
        others = (FileInfo(storage.join(masks, path), size, version) for path, size, version in drawn)
        return dataclasses.replace(found, files=Files.of([*found.files, *others]))

    @classmethod
    def _of_source(cls, source: str, destination: str, is_output: Callable[[str], bool], masks: str | None) -> Self:
        if source == destination:
            raise ScanshardError(f"{source} is both source and destination. Choose another folder to write to.")
        if single := storage.stat(source):
            return cls(storage.parent(source), Files.of([single]))
        files, inside = Files.of(storage.walk(source)), destination.removeprefix(source + "/") + "/"
        in_destination = [path for path in files.paths if path.startswith(inside)]
        passed_over = [path for path in in_destination if not (is_output(path.removeprefix(inside)) or is_litter(path))]
        work = f"/{WORK_FOLDER}/"
        datasets = {path.partition(work)[0] + "/" for path in files.paths if work in path}
        outputs = (*datasets, f"{WORK_FOLDER}/", inside)
        files = files.without([row for row, path in enumerate(files.paths) if path.startswith(outputs)])
        predicted = {
            row: folder
            for row, folder in predicted_among(files.paths).items()
            if not f"{masks}/".startswith(f"{source}/{folder}")  # `--masks` may name them on purpose
        }
        if predicted:
            log.info("The masks in %s are predictions, and are not read.", some_of(sorted(set(predicted.values()))))
            files = files.without(sorted(predicted))
        if not files:
            raise ScanshardError(f"{source} does not exist or holds no files. Check the path.")
        return cls(source, files, passed_over)


@dataclass(frozen=True)
class _Probe:
    """The `Probe` that a source is given."""

    run: ProbeRunner
    listed: Files

    def __call__(
        self, function: Prober, files: Sequence[FileInfo], files_per_task: int | None = None, **arguments: Any
    ) -> tuple[dict[str, dict[str, Any]], list[Reject]]:
        outcomes = dict(self.each(function, files, files_per_task, **arguments))
        ordered = [(file.path, outcomes[file.path]) for file in files]
        results = {path: outcome for path, outcome in ordered if not isinstance(outcome, Reject)}
        return results, [outcome for _, outcome in ordered if isinstance(outcome, Reject)]

    def each(
        self, function: Prober, files: Sequence[FileInfo], files_per_task: int | None = None, **arguments: Any
    ) -> Iterator[tuple[str, dict[str, Any] | Reject]]:
        if not isinstance(files, Files):  # a user's kind was given plain times, and a result's key needs more
            files = Files.of(file if (row := self.listed.row_of(file.path)) < 0 else self.listed[row] for file in files)
        problems = _problems(files)
        outcomes = iter(self.run(function, files.without(list(problems)), files_per_task, arguments))
        for row, path in enumerate(files.paths):
            yield path, Reject(path, "rejected", problems[row]) if row in problems else next(outcomes)


def catalogued(kind: str, listing: Listing, options: ConvertOptions, run_probe: ProbeRunner) -> Catalog:
    """The source's catalogue, with its items in columns. `run_probe` decides where its probes run."""
    litter = {row: path for row, path in enumerate(listing.files.paths) if is_litter(path)}
    files = listing.files.without(list(litter))
    # A user's kind is given the list of plain times that the first release gave it.
    given = list(map(storage.as_modified, files)) if is_custom_kind(kind) else files
    catalog = open_source(kind, listing.root, options).catalog(given, _Probe(run_probe, files))
    catalog.compact()
    catalog.rejects += [Reject(path, "skipped", "a copy or note that another program left") for path in litter.values()]
    if listing.passed_over:
        log.warning(
            "Left out %s in the destination, which is never read: %s. To include them, write to another folder.",
            counted(len(listing.passed_over), "file"),
            some_of(listing.passed_over),
        )
        catalog.rejects += [
            Reject(path, "skipped", "it lies in the destination folder") for path in listing.passed_over
        ]
    if not catalog.columns:
        first = min(catalog.rejects, key=lambda reject: reject.status, default=None)
        example = f" For example, {first.path}: {first.reason}." if first else ""
        raise ScanshardError(f"{listing.root} holds no usable {kind} input.{example} Check the path and the kind.")
    target = catalog.target
    if options.task not in (None, target.option if target.names else "none"):
        raise ScanshardError(
            f"--task {options.task} does not fit the {kind} data in {listing.root}, whose target is "
            f"{target.describe()}. Leave it out, or name the labels with --labels and --label-column."
        )
    return catalog


def _problems(files: Files) -> dict[int, str]:
    """Why the files in some rows cannot be opened."""
    misnamed = (row for row, path in enumerate(files.paths) if not path.isascii() and _SURROGATE.search(path))
    broken = np.flatnonzero(files.sizes == storage.UNREADABLE).tolist()
    return dict.fromkeys(misnamed, "its name is not valid UTF-8; rename it") | dict.fromkeys(
        broken, "it is a broken link or not a regular file; restore or remove it"
    )


def _times(files: Files) -> str:
    digest = hashlib.sha256()
    for part in files.in_parts():
        lines = [f"{path}\0{size}\0{time_in(version)}\n" for path, size, version in zip(*part, strict=True)]
        digest.update("".join(lines).encode(errors="backslashreplace"))
    return digest.hexdigest()[:32]


def shaping_options(options: ConvertOptions) -> dict[str, Any]:
    """The options that decide what the shards hold."""
    return affecting(options, "shards")


def chosen_options(options: ConvertOptions) -> dict[str, Any]:
    """Returns the shaping options that differ from their defaults.

    Defaults are left out, so that an option that a later release adds does not make old datasets stale.
    """
    shaping = shaping_options(options)
    return {name: value for name, value in given(options).items() if name in shaping}


def options_by_content(options: ConvertOptions) -> dict[str, Any]:
    """The chosen options, with a digest of each file in place of its path."""
    chosen = chosen_options(options)
    for field in dataclasses.fields(options):
        is_file = declaration_of(field).path not in (False, "folder")  # a folder's files are in the listing
        if is_file and chosen.get(field.name, "").startswith(("/", "gs://")):
            chosen[field.name] = hashlib.sha256(storage.read_bytes(chosen[field.name])).hexdigest()
    return chosen


def source_fingerprint(kind: str, listing: Listing, options: ConvertOptions) -> str:
    """Returns a fingerprint of the options and of the files' paths, sizes and times.

    It changes when any file is touched, so it can only prove that nothing has changed. Models of the first release know
    their dataset by this alone, so the way it is computed must not change.
    """
    return fingerprint([kind, options_by_content(options), _times(listing.files)])
