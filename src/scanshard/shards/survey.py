"""From a listing to a plan: catalogue the inputs, split them, and sample how large they become."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from scanshard.config.options import ConvertOptions
from scanshard.shards import plan
from scanshard.shards.inputs import Listing, Prober, catalogued, versions
from scanshard.shards.splits import assign_splits
from scanshard.shards.summary import describe_reading
from scanshard.shards.tasks import item_as_json
from scanshard.shards.workspace import Task, Workspace
from scanshard.sources import open_source
from scanshard.sources.base import Catalog, Item, Reject, SettlesAfterSplit, UsesAttachments
from scanshard.storage import FileInfo
from scanshard.support import plugins
from scanshard.support.console import log

_PROBE_TASKS = 64
_PROBE_FILES = range(64, 4097)  # a task's files: enough to be worth its overhead, few enough to be redone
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


def survey(workspace: Workspace, listing: Listing, options: ConvertOptions, workers: int) -> Survey:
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
    claimed = {item.path for item in ordered}
    side_files = versions(file for file in listing.files if file.path not in claimed)

    def task(stage: str, items: Sequence[Item], **arguments: Any) -> Task:
        inputs = side_files + versions(files[item.path] for item in items if item.path in files)
        return workspace.task(stage, len(items), items=list(map(item_as_json, items)), inputs=inputs, **arguments)

    chosen = plan.sample(ordered, thorough=options.dry_run)
    trials = [task("sample", chosen[start::_SAMPLE_TASKS]) for start in range(min(len(chosen), _SAMPLE_TASKS))]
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
    estimate = Estimate(
        records=round(sampled["records"] * sum(item.records for item in ordered) / max(sampled["expected"], 1)),
        shards=len({(batch.split, batch.number) for batch in batches}),
        bytes=round(sampled["bytes"] * scale),
        seconds=sampled["seconds"] * scale / min(workers, len(batches)),
    )
    tasks = [task("write", batch.items, split=batch.split, number=batch.number) for batch in batches]
    return Survey(catalog, tasks, estimate)


def _catalog(workspace: Workspace, listing: Listing, options: ConvertOptions) -> Catalog:
    def probe(
        function: Prober, usable: Sequence[FileInfo], files_per_task: int | None, more: dict[str, Any]
    ) -> Iterator[dict[str, Any] | Reject]:
        step = files_per_task or min(max(len(usable) // _PROBE_TASKS, _PROBE_FILES.start), _PROBE_FILES.stop)
        chunks = [usable[start : start + step] for start in range(0, len(usable), step)]
        tasks = [
            workspace.task("probe", len(chunk), function=plugins.name_of(function), files=chunk, more=more)
            for chunk in chunks
        ]
        for outcomes in workspace.results(tasks, nearby=len(tasks) < _PROBE_TASKS):
            yield from (outcome if isinstance(outcome, dict) else Reject(*outcome) for outcome in outcomes)

    return catalogued(workspace.job.kind, listing, options, probe)
