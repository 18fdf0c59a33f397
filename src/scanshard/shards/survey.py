"""From a listing to a plan: catalogue the inputs, split them, and sample how large they become."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from scanshard.config.options import ConvertOptions
from scanshard.shards import plan
from scanshard.shards.checksums import Checksums
from scanshard.shards.identity import ItemKeys
from scanshard.shards.inputs import Listing, Prober, catalogued
from scanshard.shards.splits import assign_splits
from scanshard.shards.summary import describe_reading
from scanshard.shards.tasks import item_as_json
from scanshard.shards.workspace import Task, Workspace
from scanshard.sources import open_source
from scanshard.sources.base import Catalog, Item, Reject, SettlesAfterSplit, UsesAttachments
from scanshard.storage import FileInfo
from scanshard.support import plugins
from scanshard.support.console import log
from scanshard.support.hashing import digests, fingerprint

_NEARBY_FILES = 4096  # probing fewer is not worth a job
_SAMPLE_TASKS = 4
_LEAST_KEPT_SHARE = 0.25


@dataclass(frozen=True)
class Estimate:
    """What a conversion is expected to write."""

    records: int
    shards: int
    bytes: int
    seconds: float  # on this machine


@dataclass(frozen=True)
class Survey:
    """A planned conversion."""

    catalog: Catalog
    tasks: list[Task]
    estimate: Estimate

    @property
    def key(self) -> str:
        """Two plans that have the same key give the same dataset."""
        target, attachments = self.catalog.target.model_dump(mode="json"), digests(self.catalog.attachments)
        return fingerprint([[task.key for task in self.tasks], target, attachments])


def survey(
    workspace: Workspace, listing: Listing, options: ConvertOptions, workers: int, checksums: Checksums
) -> Survey:
    listing = checksums.as_first_seen(listing)
    catalog = _catalog(workspace, listing, options)
    assign_splits(catalog, options)
    log.info("%s", describe_reading(workspace.job.kind, listing.root, catalog))
    source = open_source(workspace.job.kind, listing.root, options)
    if isinstance(source, SettlesAfterSplit):
        source.settle(catalog)
    if isinstance(source, UsesAttachments):
        workspace.share(catalog.attachments)
    ordered = plan.shuffled(catalog.items, options.seed)
    files = {file.path: file for file in listing.files}
    key_of = ItemKeys.of(workspace.job, options, catalog, listing.files, checksums)

    def trial(items: Sequence[Item]) -> Task:
        identity = [(key_of(item), item.weight) for item in items]
        return workspace.task("sample", len(items), identity, items=list(map(item_as_json, items)))

    def write(batch: plan.Batch) -> Task:
        keys = list(map(key_of, batch.items))
        read = dict.fromkeys(files[item.path] for item in batch.items if item.path in files)
        return workspace.task(
            "write",
            len(keys),
            [batch.split, batch.number, workspace.job.shard_bytes, keys],
            split=batch.split,
            number=batch.number,
            items=list(map(item_as_json, batch.items)),
            keys=keys,
            files=[(file, checksums.known(file)) for file in read],
        )

    chosen = plan.sample(ordered, thorough=options.dry_run)
    trials = [trial(chosen[start::_SAMPLE_TASKS]) for start in range(min(len(chosen), _SAMPLE_TASKS))]
    results = list(workspace.results(trials, nearby=True))
    sampled = {key: sum(result[key] for result in results) for key in results[0]}
    weight = sum(item.weight for item in ordered)
    if sampled["bytes"]:
        # A sample that was mostly background must not make the tasks so large that workers stand idle.
        kept = max(sampled["records"] / sampled["expected"], _LEAST_KEPT_SHARE)
        bytes_per_weight = sampled["bytes"] / sampled["weight"] * kept * sampled["expected"] / sampled["records"]
    else:  # nothing to learn from; the layout repairs whatever this gets wrong
        bytes_per_weight = workspace.job.shard_bytes * len(ordered) / (weight * len(chosen) * 4)

    batches = plan.plan_batches(ordered, bytes_per_weight, workspace.job.shard_bytes)
    scale = weight / (sampled["weight"] or weight)
    by_split: dict[str, float] = defaultdict(float)
    for batch in batches:
        by_split[batch.split] += sum(item.weight for item in batch.items)
    estimate = Estimate(
        records=round(sampled["records"] * sum(item.records for item in ordered) / max(sampled["expected"], 1)),
        shards=sum(math.ceil(own * bytes_per_weight / workspace.job.shard_bytes) for own in by_split.values()),
        bytes=round(sampled["bytes"] * scale),
        seconds=sampled["seconds"] * scale / min(workers, len(batches)),
    )
    if not options.dry_run:  # a file that several tasks read would be checksummed by each of them
        parts = Counter(item.path for item in ordered)
        checksums.take([file for file in listing.files if parts[file.path] > 1])
    return Survey(catalog, list(map(write, batches)), estimate)


def _catalog(workspace: Workspace, listing: Listing, options: ConvertOptions) -> Catalog:
    def probe(
        function: Prober, usable: Sequence[FileInfo], files_per_task: int | None, more: dict[str, Any]
    ) -> Iterator[dict[str, Any] | Reject]:
        name = plugins.name_of(function)
        code = plugins.code_of(name)
        tasks = [
            workspace.task("probe", len(chunk), [name, code, more, chunk], function=name, files=chunk, more=more)
            for chunk in plan.chunks(usable, files_per_task)
        ]
        nearby = len(tasks) < plan.FILE_CHUNKS if files_per_task else len(usable) < _NEARBY_FILES
        for outcomes in workspace.results(tasks, nearby=nearby):
            yield from (outcome if isinstance(outcome, dict) else Reject(*outcome) for outcome in outcomes)

    return catalogued(workspace.job.kind, listing, options, probe)
