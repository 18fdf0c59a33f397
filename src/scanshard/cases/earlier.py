"""Finds the splits that a dataset gave to the inputs that are converted again."""

from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scanshard.cases.splits import Earlier
from scanshard.sources.base import BY_DIGEST
from scanshard.sources.items import Items
from scanshard.support.hashing import pseudonym
from scanshard.support.pseudonyms import Key

COLUMNS = ("id", "split", "label", "group", "patient", "slide", "case", "study", "digest", "token_count")


def earlier_splits(index: pa.Table, key: Key) -> Earlier:
    """An input is recognised by its id, and by its patient or its group, which it keeps if its file is renamed."""
    index = index.filter(pc.field("label").is_valid() | (pc.field("split") != "test"))

    def splits_by(column: pa.ChunkedArray) -> pa.Table:
        pairs = pa.table({"name": column.cast(pa.large_string()), "split": index["split"], "id": index["id"]})
        return pairs.filter(pc.field("name").is_valid()).group_by(["name", "split"]).aggregate([("id", "min")])

    def find(items: Items) -> list[dict[str, str]]:
        known: dict[str, dict[str, str]] = defaultdict(dict)
        is_text = "token_count" in index.column_names
        for column in {"group", "patient", "slide", "case", *(["digest"] if is_text else [])} & set(index.column_names):
            for row in splits_by(index[column]).to_pylist():
                known[row["name"]][row["split"]] = row["id_min"]
        if "study" in index.column_names:  # RSNA's are stored as they are, and are its groups
            for row in splits_by(index["study"]).to_pylist():
                known[pseudonym("study", row["name"])][row["split"]] = row["id_min"]
        found: list[dict[str, str]] = []
        for item in items.values:
            names = [item.group, item.units.get("patient", "")]
            names += [*map(key.pseudonym, names), item.details.get(BY_DIGEST) or item.details.get("id", "")]
            found.append({split: id for name in names for split, id in known.get(name, {}).items()})
        has_id = items.column(lambda item: "id" in item.details or BY_DIGEST in item.details, bool)
        own = [
            (at, item.details["id"])
            for at, item in enumerate(items.values)
            if "id" in item.details and BY_DIGEST not in item.details
        ]
        ids = pa.chunked_array(
            [items.paths.take(~has_id).as_arrow(), pa.array([id for _, id in own], pa.large_string())]
        )
        codes = np.concatenate([items.codes[~has_id], np.array([at for at, _ in own], np.int32)])
        stored = index["id"].cast(pa.large_string())
        for spelt in (stored, pc.replace_substring_regex(stored, r"#\d+$", "")):  # a file's frames are numbered
            rows = pc.index_in(spelt, ids)
            pairs = pa.table({"code": pa.array(codes).take(rows), "split": index["split"], "id": index["id"]})
            for row in pairs.drop_null().group_by(["code", "split"]).aggregate([("id", "min")]).to_pylist():
                found[row["code"]][row["split"]] = row["id_min"]
        return found

    return find
