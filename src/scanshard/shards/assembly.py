"""Runs the planned tasks, skipping those with a receipt, until every shard of the dataset is written."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from scanshard.fields.base import Target
from scanshard.shards.dataset import Dataset
from scanshard.shards.item_batch import ItemBatch
from scanshard.shards.layout import PlannedShard, kept_records, lay_out
from scanshard.shards.manifest import SHARD_NAME, Shard
from scanshard.shards.receipts import Piece, Receipt
from scanshard.shards.reusable_records import ReusableRecords
from scanshard.shards.workspace import WorkerTask, Workspace
from scanshard.sources.base import Reject
from scanshard.support import storage
from scanshard.support.errors import StorageError
from scanshard.support.messages import counted, log

_JOIN_LOCAL_BYTES = 2e9


@dataclass(frozen=True)
class Assembly:
    """The finished shards, with what describes them."""

    shards: dict[str, list[Shard]]  # by split
    index: pa.Table  # with the `input` of each record
    rejects: list[Reject]
    receipts: list[str]
    places: dict[str, str]  # where each shard lies now, by its name


def assemble(
    workspace: Workspace,
    writes: Sequence[WorkerTask],
    target: Target,
    found: dict[str, Receipt],
    finished: Dataset | None,
) -> Assembly:
    """Writes every shard of the plan, and returns them with their index.

    `found` are the receipts that are already in the folder, and `finished` is the dataset there, if it has one. Both
    are left as they are.
    """
    sizes = workspace.sizes()
    receipts = {task.result: found[task.result] for task in writes if task.result in found}
    own = {piece.found_in(sizes) for receipt in receipts.values() for piece in receipt.pieces}
    has_others = len(found) > len(receipts) or any(SHARD_NAME.fullmatch(name) for name in sizes.keys() - own)
    # This plan's own receipts hold only items that are finished, so a plain resume has nothing to look up.
    others = [receipt for name, receipt in found.items() if finished or name not in receipts]
    staged, reusable = bool(finished) or has_others, ReusableRecords(others, sizes, finished)
    copied: list[int] = []

    def write(tasks: Sequence[WorkerTask]) -> None:
        def more(task: WorkerTask) -> dict[str, Any]:
            copies = reusable.copies_for(ItemBatch.from_json(task.bulk()["item_batch"])) if reusable else {}
            copied.extend(map(len, copies.values()))
            return {"reusable": copies, "staged": staged}

        _delete_damaged(workspace, tasks, receipts)
        workspace.run(tasks, more=more)
        receipts.update(workspace.receipts(tasks))

    unfinished = [task for task in writes if task.result not in receipts]
    if 0 < len(unfinished) < len(writes):
        log.info("Resuming: %s of %s are finished.", len(writes) - len(unfinished), counted(len(writes), "task"))
    write(unfinished)
    layout, copies = _layout(workspace, writes, receipts)
    if lost := _with_lost_pieces(workspace, writes, receipts, layout, found):
        write(lost)
        layout, copies = _layout(workspace, writes, receipts)
    if copied:
        log.info(
            "Copied %s from the earlier shards, without reading their inputs again.", counted(sum(copied), "record")
        )

    joins = _joins(workspace, layout)
    done = found | _join(workspace, joins, receipts, found, staged)
    sizes = workspace.sizes()
    shards: dict[str, list[Shard]] = {split: [] for split in layout}
    places = {}
    for split, planned in layout.items():
        for shard in planned:
            piece = shard.written or done[joins[shard.path].result].pieces[0]
            places[shard.path] = _place_of(workspace, piece, sizes)
            shards[split].append(Shard(path=shard.path, records=piece.records, bytes=piece.bytes, crc32c=piece.crc32c))
    return Assembly(
        shards,
        _index(layout, _by_split(writes, receipts), pa.list_(pa.float64()) if target.label_shape else pa.int64()),
        list({reject.path: reject for task in writes for reject in receipts[task.result].rejects}.values()) + copies,
        [task.result for task in (*writes, *joins.values())],
        places,
    )


def _with_lost_pieces(
    workspace: Workspace,
    writes: Sequence[WorkerTask],
    receipts: Mapping[str, Receipt],
    layout: Mapping[str, list[PlannedShard]],
    found: Mapping[str, Receipt],
) -> list[WorkerTask]:
    """Returns the tasks that must run again because a file that they wrote is needed and is gone.

    Parts are deleted once they are joined, so a missing part matters only if its shard is missing too.
    """
    sizes = workspace.sizes()
    joined = {path for path, task in _joins(workspace, layout).items() if _is_whole(found.get(task.result), sizes)}
    wanted = [shard for planned in layout.values() for shard in planned if shard.path not in joined]
    needed = {span.path for shard in wanted for span in shard.spans}
    return [
        task
        for task in writes
        if any(piece.path in needed and not piece.found_in(sizes) for piece in receipts[task.result].pieces)
    ]


def _join(
    workspace: Workspace,
    joins: Mapping[str, WorkerTask],
    receipts: Mapping[str, Receipt],
    found: Mapping[str, Receipt],
    staged: bool,
) -> dict[str, Receipt]:
    """Runs the joins whose shard is not there, and returns their receipts."""
    sizes = workspace.sizes()
    pieces = {piece.path: piece for receipt in receipts.values() for piece in receipt.pieces}

    def more(task: WorkerTask) -> dict[str, Any]:
        spans = [(_place_of(workspace, pieces[span.path], sizes), *span[1:]) for span in task.arguments["spans"]]
        return {"spans": spans, "staged": staged or task.arguments["path"] in sizes}

    pending = [task for task in joins.values() if not _is_whole(found.get(task.result), sizes)]
    _delete_damaged(workspace, pending, found)
    workspace.run(pending, run_locally=len(pending) * workspace.job.shard_bytes < _JOIN_LOCAL_BYTES, more=more)
    return workspace.receipts(pending)


def _is_whole(receipt: Receipt | None, sizes: Mapping[str, int]) -> bool:
    return receipt is not None and all(piece.found_in(sizes) for piece in receipt.pieces)


def _delete_damaged(workspace: Workspace, tasks: Sequence[WorkerTask], receipts: Mapping[str, Receipt]) -> None:
    """Deletes these tasks' parts that have the wrong size, since a task never replaces a part that it finds."""
    pieces = [piece for task in tasks if task.result in receipts for piece in receipts[task.result].pieces]
    sizes = workspace.sizes() if pieces else {}
    storage.delete(workspace.path(piece.path) for piece in pieces if sizes.get(piece.path, piece.bytes) != piece.bytes)


def _place_of(workspace: Workspace, piece: Piece, sizes: Mapping[str, int]) -> str:
    if place := piece.found_in(sizes):
        return place
    raise StorageError(f"{workspace.path(piece.shard or piece.path)} changed during the job. Run the command again.")


def _by_split(writes: Sequence[WorkerTask], receipts: Mapping[str, Receipt]) -> dict[str, list[Receipt]]:
    by_split = defaultdict(list)
    for task in writes:
        if receipts[task.result].pieces:
            by_split[task.arguments["split"]].append(receipts[task.result])
    return by_split


def _layout(
    workspace: Workspace, writes: Sequence[WorkerTask], receipts: Mapping[str, Receipt]
) -> tuple[dict[str, list[PlannedShard]], list[Reject]]:
    by_split = _by_split(writes, receipts)
    kept, copies = kept_records(by_split, {reject.path for receipt in receipts.values() for reject in receipt.rejects})
    layout = {split: lay_out(split, own, kept[split], workspace.job.shard_bytes) for split, own in by_split.items()}
    return {split: shards for split, shards in layout.items() if shards}, copies


def _joins(workspace: Workspace, layout: Mapping[str, list[PlannedShard]]) -> dict[str, WorkerTask]:
    return {
        shard.path: workspace.task("join", 1, [shard.path, shard.spans], path=shard.path, spans=shard.spans)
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
