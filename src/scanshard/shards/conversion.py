"""A whole conversion: decide what to do with the destination, convert, and account for every input."""

import tempfile
import time
from collections import Counter

import google_crc32c
import pyarrow as pa
import pyarrow.compute as pc

from scanshard import storage
from scanshard.config.options import ConvertOptions
from scanshard.fields.base import Target
from scanshard.shards.assembly import Assembly, assemble
from scanshard.shards.dataset import Dataset
from scanshard.shards.inputs import Listing, chosen_options, dataset_fingerprint, shaping_options
from scanshard.shards.manifest import (
    ATTACHMENTS,
    INDEX,
    MANIFEST,
    REJECTS,
    Attachment,
    Inputs,
    Manifest,
    Split,
    read_manifest,
)
from scanshard.shards.receipts import write_parquet
from scanshard.shards.schemas import completed_schema
from scanshard.shards.summary import describe_dataset, report_rejects
from scanshard.shards.survey import Estimate, survey
from scanshard.shards.tasks import Executor, Job
from scanshard.shards.workspace import LOCK, MARKER, MARKER_TEXT, Workspace, is_ours
from scanshard.sources.base import Catalog, Reject, is_litter
from scanshard.storage.documents import write_document
from scanshard.support.console import byte_size, counted, duration, log
from scanshard.support.errors import ScanshardError, some_of


def estimate_conversion(
    kind: str, source: str, destination: str, options: ConvertOptions, executor: Executor
) -> Estimate:
    listing = Listing.of(source, destination)
    with tempfile.TemporaryDirectory() as scratch:
        workspace = Workspace(Job(kind, listing.root, chosen_options(options), scratch), executor)
        estimate = survey(workspace, listing, options, executor.workers).estimate
    log.info(
        "Expect about %s in %s, %s, taking %s here. Nothing was written.",
        counted(estimate.records, "record"),
        counted(estimate.shards, "shard"),
        byte_size(estimate.bytes),
        duration(estimate.seconds),
    )
    return estimate


def run_conversion(kind: str, source: str, destination: str, options: ConvertOptions, executor: Executor) -> Manifest:
    started = time.monotonic()
    listing = Listing.of(source, destination)
    fingerprint = dataset_fingerprint(kind, listing, options)
    workspace = Workspace(Job(kind, listing.root, chosen_options(options), destination), executor)
    if finished := _finished(workspace, fingerprint, options):
        _limit_rejects(finished.inputs, options, destination)
        log.info("%s is up to date.\n%s", destination, describe_dataset(finished))
        return finished

    with storage.exclusive(workspace.path(LOCK), destination):
        storage.write_text(workspace.path(MARKER), MARKER_TEXT)
        _finished(workspace, fingerprint, options)  # another job may have ended just before the lock was ours
        # Planning reads every table, so a mistake in one costs nothing that is already there.
        planned = survey(workspace, listing, options, executor.workers)
        if MANIFEST in workspace.sizes():
            storage.delete(map(workspace.path, [MANIFEST, *_old_attachments(destination)]))
        if options.overwrite:
            workspace.keep_only(workspace.job.attachments.values())
        assembly = assemble(workspace, planned.tasks, planned.catalog.target)
        _require_unchanged(source, listing, planned.catalog)

        planned.catalog.rejects += _passed_over(source, destination)
        inputs, rejects = _account(planned.catalog, assembly)
        report_rejects(workspace.path(REJECTS), rejects)
        _limit_rejects(inputs, options, destination)
        _require_unique_ids(assembly.index)
        catalog, shaping = planned.catalog, shaping_options(options)
        schema = completed_schema(
            catalog.schema, kind, catalog.classes, shaping, catalog.facts, catalog.attachments, assembly.index
        )
        manifest = Manifest(
            format_version=schema.format_version,
            kind=kind,
            fingerprint=fingerprint,
            classes=schema.target.names,
            options=shaping | {"max_rejected": options.max_rejected},
            inputs=inputs,
            facts=catalog.facts,
            attachments={name: _attach(workspace, name, content) for name, content in catalog.attachments.items()},
            splits={name: _split(name, assembly, schema.target) for name in assembly.shards},
            schema=schema,
            reading=catalog.reading,
        )
        write_parquet(workspace.path(INDEX), assembly.index.drop_columns("input"))
        workspace.keep_only([INDEX, REJECTS, *assembly.receipts, *(shard.path for shard in manifest.shards)])
        write_document(workspace.path(MANIFEST), manifest)
    log.info("Wrote %s in %s.\n%s", destination, duration(time.monotonic() - started), describe_dataset(manifest))
    return manifest


def _finished(workspace: Workspace, fingerprint: str, options: ConvertOptions) -> Manifest | None:
    """The manifest, if the folder already holds just this dataset. Refuses to write over anything else."""
    folder, ours = workspace.job.folder, workspace.sizes()
    if MANIFEST not in ours:
        if MARKER not in ours and LOCK not in ours and ours:
            raise ScanshardError(
                f"{folder} holds files that Scanshard would replace and did not write: {some_of(sorted(ours))}. "
                "Choose another folder."
            )
        return None
    if options.overwrite and MARKER in ours:
        return None
    manifest = read_manifest(folder)
    if options.overwrite:
        return None
    if manifest.fingerprint != fingerprint:
        if options.refresh:
            log.info("The inputs or options have changed, so %s is converted again.", folder)
            return None
        now = shaping_options(options)
        changed = [name for name, value in manifest.options.items() if now.get(name, value) != value]
        cause = f"other options ({', '.join(changed)})" if changed else "other inputs or labels"
        raise ScanshardError(
            f"{folder} holds a dataset made from {cause}. Add --overwrite to replace it, or choose another folder."
        )
    whole = INDEX in ours and REJECTS in ours and not Dataset(folder, manifest).size_problems(manifest.shards)
    attached = all(storage.exists(workspace.path(f"{ATTACHMENTS}/{name}")) for name in manifest.attachments)
    return manifest if whole and attached else None


def _require_unchanged(source: str, listing: Listing, catalog: Catalog) -> None:
    """An input that was replaced after planning may be stored under the old one's label and patient."""
    planned, before = {item.path for item in catalog.items}, set(listing.files)
    now = [single] if (single := storage.stat(source)) else storage.list_files(source)
    if changed := [file.path for file in now if file.path in planned and file not in before]:
        raise ScanshardError(
            f"{some_of(changed)} changed in {listing.root} during the conversion. "
            "Run the command again once nothing else is writing there."
        )


def _passed_over(source: str, destination: str) -> list[Reject]:
    """The user's files in a destination that lies inside the source. No listing holds them."""
    if not destination.startswith(source + "/"):
        return []
    paths = [
        f"{destination.removeprefix(source + '/')}/{file.path}"
        for file in storage.list_files(destination)
        if not (is_ours(file.path) or is_litter(file.path) or file.path.startswith((f"{ATTACHMENTS}/", "report.html")))
    ]
    if paths:
        log.warning(
            "Left out %s in the destination, which is never read: %s. To convert them, choose another destination.",
            counted(len(paths), "file"),
            some_of(paths),
        )
    return [Reject(path, "skipped", "it lies in the destination folder") for path in paths]


def _attach(workspace: Workspace, name: str, content: bytes) -> Attachment:
    storage.write_bytes(workspace.path(f"{ATTACHMENTS}/{name}"), content)
    return Attachment(bytes=len(content), crc32c=google_crc32c.value(content))


def _account(catalog: Catalog, assembly: Assembly) -> tuple[Inputs, list[Reject]]:
    planned = {item.path for item in catalog.items}
    written = set(pc.unique(assembly.index["input"]).to_pylist())
    empty = planned - written - {reject.path for reject in assembly.rejects}
    rejects = [*catalog.rejects, *assembly.rejects, *(Reject(path, "skipped", "it gave no records") for path in empty)]
    counts = Counter(reject.status for reject in rejects)
    found = len(planned) + len(catalog.rejects)
    inputs = Inputs(found=found, written=len(written), skipped=counts["skipped"], rejected=counts["rejected"])
    return inputs, sorted(rejects, key=lambda reject: reject.path)


def _limit_rejects(inputs: Inputs, options: ConvertOptions, folder: str) -> None:
    meant, listed = inputs.written + inputs.rejected, storage.join(folder, REJECTS)
    if not inputs.written:
        raise ScanshardError(f"None of the {inputs.found:,} inputs could be written. {listed} gives each reason.")
    if inputs.rejected / meant > options.max_rejected:
        raise ScanshardError(
            f"{inputs.rejected:,} of {meant:,} inputs were rejected ({inputs.rejected / meant:.1%}), more than "
            f"--max-rejected {options.max_rejected:g} allows. {listed} names them. Repair them or raise the limit, "
            "then run the command again; finished shards are kept."
        )


def _old_attachments(folder: str) -> list[str]:
    try:
        return [f"{ATTACHMENTS}/{name}" for name in read_manifest(folder).attachments]
    except ScanshardError:
        return []


def _require_unique_ids(index: pa.Table) -> None:
    counts = pc.value_counts(index["id"])
    for repeated in counts.field("values").filter(pc.greater(counts.field("counts"), 1)).to_pylist():
        inputs = index.filter(pc.field("id") == repeated)["input"].to_pylist()
        raise ScanshardError(
            f"The id '{repeated}' is given by {some_of(inputs)}. Rename one, since ids must be unique."
        )


def _split(name: str, assembly: Assembly, target: Target) -> Split:
    rows = assembly.index.select(["split", "group", "label"]).filter(pc.field("split") == name)
    return Split(
        records=len(rows),
        groups=pc.count_distinct(rows["group"]).as_py(),
        class_counts=target.counts(target.stacked(rows["label"].to_pylist())),
        shards=assembly.shards[name],
    )
