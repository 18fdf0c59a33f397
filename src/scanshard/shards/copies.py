"""Keeps the same pixels out of two splits. They are known only once they are read, so this follows the writing."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from scanshard.cases.splits import split_order
from scanshard.shards.receipts import Receipt
from scanshard.sources.base import Reject

_COLUMNS = ("input", "id", "label", "digest", "plain_digest", "blank", "case")


def kept_records(
    receipts: Mapping[str, Sequence[Receipt]], rejected: set[str]
) -> tuple[dict[str, NDArray[np.bool_]], list[Reject]]:
    """Says of each split's records whether they stay, and names those that go because a copy is held out.

    The test split keeps its copy before validation, and a later fold before an earlier one.
    """
    kept, skipped, held_out = (
        {},
        list[Reject](),
        pa.table({"pixels": pa.array([], pa.string()), "id": pa.array([], pa.string())}),
    )
    for split in sorted(receipts, key=split_order, reverse=True):
        parts = [
            own.rows.select([name for name in _COLUMNS if name in own.rows.column_names]) for own in receipts[split]
        ]
        rows = pa.concat_tables(parts, promote_options="permissive")
        kept[split] = ~pc.is_in(rows["input"], pa.array(rejected, pa.string())).to_numpy()
        if not {"digest", "blank"} <= set(rows.column_names):  # they are no images
            continue
        digests = [rows[name].cast(pa.string()) for name in ("plain_digest", "digest") if name in rows.column_names]
        counts = kept[split] & rows["label"].is_valid().to_numpy() & ~rows["blank"].fill_null(True).to_numpy()
        pixels = pc.if_else(counts, pc.coalesce(*digests), None)
        copy_at = pc.index_in(pixels, held_out["pixels"], skip_nulls=True)
        if (is_copy := _whole_cases(rows, copy_at.is_valid().to_numpy(), pixels.is_valid().to_numpy())).any():
            kept[split] &= ~is_copy
            skipped += _named(rows.append_column("copy", held_out["id"].take(copy_at)), is_copy, kept[split])
        held_out = pa.concat_tables([held_out, pa.table({"pixels": pixels, "id": rows["id"]}).filter(kept[split])])
    return kept, skipped


def _whole_cases(rows: pa.Table, is_copy: NDArray[np.bool_], counts: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """A volume goes or stays with all its slabs, by what most of them are."""
    if "case" not in rows.column_names:
        return is_copy
    cases = pc.dictionary_encode(rows["case"].combine_chunks()).indices.to_numpy()
    return (2 * np.bincount(cases, is_copy) > np.bincount(cases, counts))[cases]


def _named(rows: pa.Table, is_copy: NDArray[np.bool_], is_kept: NDArray[np.bool_]) -> list[Reject]:
    """Names the input if nothing of it is left, and otherwise the record."""
    left = set(rows["input"].filter(is_kept).unique().to_pylist())
    copies = {
        row["id" if row["input"] in left else "input"]: row["copy"]
        for row in rows.filter(is_copy).to_pylist()
        if row["copy"]
    }
    reason = "its pixels are held out in another record ({}), so training on it would leak"
    return [Reject(name, "skipped", reason.format(copy)) for name, copy in copies.items()]
