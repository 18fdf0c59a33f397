"""A dataset in a few lines of text."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Sequence

from scanshard import storage
from scanshard.shards.manifest import Manifest
from scanshard.sources.base import Reject
from scanshard.support.console import byte_size, counted, log
from scanshard.support.errors import some_of

_REASONS_SHOWN = 6


def describe_dataset(manifest: Manifest) -> str:
    inputs = manifest.inputs
    lines = [
        f"  {counted(inputs.found, 'input')}: {inputs.written:,} written, {inputs.skipped:,} skipped, "
        f"{inputs.rejected:,} rejected"
    ]
    for name, split in manifest.splits.items():
        counts = [f"{label}: {count:,}" for label, count in zip(manifest.classes, split.class_counts, strict=True)]
        lines.append(
            f"  {name:<10} {counted(split.records, 'record')}, {counted(split.groups, 'group')}, "
            f"{counted(len(split.shards), 'shard')}, {byte_size(split.bytes)}; "
            + (f"classes {some_of(counts, 6)}" if any(split.class_counts) else "no labels")
        )
    return "\n".join(lines)


def group_rejects(rejects: Sequence[Reject]) -> list[list[Reject]]:
    """Rejects that share a cause, the rejected before the skipped and the commonest first."""
    groups = defaultdict(list)
    for reject in rejects:
        cause = "".join(letter for letter in reject.reason.partition(" (")[0] if not letter.isdigit())
        groups[reject.status, cause].append(reject)
    return sorted(groups.values(), key=lambda group: (group[0].status, -len(group)))


def report_rejects(path: str, rejects: Sequence[Reject]) -> None:
    """Write them all as JSON lines, and show the main causes."""
    content = "".join(json.dumps(dataclasses.asdict(reject), ensure_ascii=False) + "\n" for reject in rejects)
    storage.write_bytes(path, content.encode(errors="backslashreplace"))
    groups = group_rejects(rejects)
    lines = [
        f"{group[0].status.capitalize()} {some_of([each.path for each in group], 2)}: {group[0].reason}."
        for group in groups[:_REASONS_SHOWN]
    ]
    if rest := sum(map(len, groups[_REASONS_SHOWN:])):
        lines.append(f"rejects.jsonl lists these and {rest:,} more.")
    for line in lines:
        log.info("%s", line)
