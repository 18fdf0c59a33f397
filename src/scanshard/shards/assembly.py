"""Runs the planned tasks, skipping those with a receipt, until every shard of the dataset is in place."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from scanshard.fields.base import Target
from scanshard.shards.layout import PlannedShard, lay_out
from scanshard.shards.manifest import WORK_FOLDER, Shard
from scanshard.shards.receipts import Piece, Receipt
from scanshard.shards.workspace import Task, Workspace
from scanshard.sources.base import Reject
from scanshard.support.console import counted, log
from scanshard.support.errors import StorageError
from scanshard.support.hashing import fingerprint

_JOIN_NEARBY_BYTES = 2e9


@dataclass(frozen=True)
class Assembly:
    """The finished shards, with what describes them."""

    shards: dict[str, list[Shard]]  # by split
    index: pa.Table  # with the `input` of each record
    rejects: list[Reject]
    receipts: list[str]


def assemble(workspace: Workspace, writes: Sequence[Task], target: Target) -> Assembly:
    receipts = workspace.receipts(writes)
    unfinished = _unfinished(workspace, writes, receipts)
    if len(unfinished) < len(writes):
        log.info("Resuming: %s of %s are finished.", len(writes) - len(unfinished), counted(len(writes), "task"))
    workspace.run(unfinished)
    receipts |= workspace.receipts(unfinished)

    layout = _layout(workspace, writes, receipts)
    joins = _joins(workspace, writes, layout)
    done = workspace.receipts(joins.values())
    pending = [task for task in joins.values() if task.key not in done]
    workspace.run(pending, nearby=len(pending) * workspace.job.shard_bytes < _JOIN_NEARBY_BYTES)
    done |= workspace.receipts(pending)

    sizes = workspace.sizes()
    shards: dict[str, list[Shard]] = {split: [] for split in layout}
    for split, planned in layout.items():
        for shard in planned:
            piece = shard.written or done[joins[shard.path].key].pieces[0]
            if sizes.get(piece.path) != piece.bytes:
                raise StorageError(f"{workspace.path(piece.path)} changed during the job. Run the command again.")
            shards[split].append(Shard(**vars(piece)))
    return Assembly(
        shards,
        _index(layout, _by_split(writes, receipts), pa.list_(pa.float64()) if target.label_shape else pa.int64()),
        list({reject.path: reject for task in writes for reject in receipts[task.key].rejects}.values()),
        [task.result for task in (*writes, *joins.values())],
    )


def _unfinished(workspace: Workspace, writes: Sequence[Task], receipts: Mapping[str, Receipt]) -> list[Task]:
    """The tasks still to run. Deletes every file that no receipt of this plan vouches for."""
    sizes = workspace.sizes()

    def is_whole(piece: Piece) -> bool:
        return sizes.get(piece.path) == piece.bytes

    pieces = [piece for receipt in receipts.values() for piece in receipt.pieces]
    keep = {task.result for task in writes if task.key in receipts} | {p.path for p in pieces if is_whole(p)}
    keep |= {name for name in sizes if name.startswith(f"{WORK_FOLDER}/results/")}
    needed = {piece.path for piece in pieces}
    if len(receipts) == len(writes):  # parts are deleted once joined, and only a missing shard needs them again
        layout = _layout(workspace, writes, receipts)
        joins = _joins(workspace, writes, layout)
        done = workspace.receipts(joins.values())
        joined = {path: task for path, task in joins.items() if task.key in done and is_whole(done[task.key].pieces[0])}
        keep |= {*joined, *(task.result for task in joined.values())}
        unjoined = [shard for planned in layout.values() for shard in planned if shard.path not in joined]
        needed = {span.path for shard in unjoined for span in shard.spans}
    workspace.keep_only(keep)
    lost = needed - keep
    return [
        task
        for task in writes
        if task.key not in receipts or any(piece.path in lost for piece in receipts[task.key].pieces)
    ]


def _by_split(writes: Sequence[Task], receipts: Mapping[str, Receipt]) -> dict[str, list[Receipt]]:
    by_split = defaultdict(list)
    for task in writes:
        if receipts[task.key].pieces:
            by_split[task.arguments["split"]].append(receipts[task.key])
    return by_split


def _layout(
    workspace: Workspace, writes: Sequence[Task], receipts: Mapping[str, Receipt]
) -> dict[str, list[PlannedShard]]:
    dropped = {reject.path for receipt in receipts.values() for reject in receipt.rejects}
    layout = {
        split: lay_out(split, its_receipts, dropped, workspace.job.shard_bytes)
        for split, its_receipts in _by_split(writes, receipts).items()
    }
    return {split: shards for split, shards in layout.items() if shards}


def _joins(workspace: Workspace, writes: Sequence[Task], layout: Mapping[str, list[PlannedShard]]) -> dict[str, Task]:
    plan = fingerprint([task.key for task in writes])  # a shard's name says nothing of what it holds
    return {
        shard.path: workspace.task("join", 1, path=shard.path, spans=shard.spans, inputs=plan)
        for planned in layout.values()
        for shard in planned
        if not shard.written
    }


def _index(
    layout: Mapping[str, list[PlannedShard]], receipts: Mapping[str, list[Receipt]], label_type: pa.DataType
) -> pa.Table:
    tables = []
    for split, shards in layout.items():
        rows = pa.concat_tables([receipt.rows for receipt in receipts[split]], promote_options="permissive")
        rows = rows.take(np.concatenate([shard.rows for shard in shards]))
        counts = [len(shard.rows) for shard in shards]
        lengths = np.split(rows["length"].to_numpy(), np.cumsum(counts)[:-1])
        columns = {
            "id": rows["id"],
            "group": rows["group"],
            "split": pa.repeat(split, len(rows)),
            "label": rows["label"].cast(label_type),
            "shard": pa.array([shard.path for shard in shards]).take(np.repeat(np.arange(len(shards)), counts)),
            "offset": np.concatenate([np.cumsum(each) - each for each in lengths]),
            "length": rows["length"],
        }
        tables.append(pa.table(columns | {name: rows[name] for name in rows.column_names if name not in columns}))
    if not tables:
        return pa.table({"input": pa.array([], pa.string())})
    return pa.concat_tables(tables, promote_options="permissive")
