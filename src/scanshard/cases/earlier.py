"""Finds the splits that a dataset gave to the inputs that are converted again."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scanshard.sources.base import BY_DIGEST
from scanshard.sources.items import Items
from scanshard.support.hashing import pseudonym
from scanshard.support.pseudonyms import Key

COLUMNS = ("id", "split", "label", "group", "patient", "study", "slide", "case", "digest", "token_count")
Splits = dict[str, str]  # each with the id of a record in it


def earlier_splits(index: pa.Table, key: Key, items: Items) -> list[Splits]:
    """An item is recognised by its patient, which it keeps if its file is renamed, or else by its group and its id."""
    index = index.filter(pc.field("label").is_valid() | (pc.field("split") != "test"))
    known: dict[str, Splits] = defaultdict(dict)
    for column in {"group", "patient", "study", "digest"} & set(index.column_names):
        if column != "digest" or "token_count" in index.column_names:
            for name, split, id in _splits(index, index[column]):
                # RSNA's studies are stored as they are, and are its groups.
                known[pseudonym("study", name) if column == "study" else name][split] = id

    def of(name: str | None) -> Splits:
        return known.get(name, {}) | known.get(key.pseudonym(name), {}) if name else {}

    members, found = Counter(item.group for item in items.values), []
    for item, by_id in zip(items.values, _by_id(index, items), strict=True):
        by_group = of(item.group) | of(item.details.get(BY_DIGEST))
        found.append(
            of(item.units.get("patient")) or (by_group if by_group and members[item.group] == 1 else by_group | by_id)
        )
    return found


def _by_id(index: pa.Table, items: Items) -> list[Splits]:
    by_path = items.column(lambda item: "id" not in item.details, bool)
    named = {
        at: item.details["id"]
        for at, item in enumerate(items.values)
        if item.details.keys() & {"id", BY_DIGEST} == {"id"}
    }
    ids = pa.chunked_array([items.paths.take(by_path).as_arrow(), pa.array(named.values(), pa.large_string())])
    codes = pa.array(np.concatenate([items.codes[by_path], np.fromiter(named, np.int32)]))
    stored = index[next(name for name in ("slide", "case", "id") if name in index.column_names)].cast(pa.large_string())
    rows = pc.index_in(stored, ids)
    if rows.null_count:  # a file's frames are numbered
        rows = pc.coalesce(rows, pc.index_in(pc.replace_substring_regex(stored, r"#\d+$", ""), ids))
    in_codes = codes.take(rows)
    if "input" in index.column_names:
        by_input = pc.index_in(index["input"].cast(pa.large_string()), items.paths.as_arrow())
        in_codes = pc.coalesce(in_codes, pa.array(items.codes).take(by_input))
    found: list[Splits] = [{} for _ in items.values]
    for code, split, id in _splits(index, in_codes):
        found[code][split] = id
    return found


def _splits(index: pa.Table, values: pa.ChunkedArray) -> Iterator[tuple[Any, str, str]]:
    """Each different value with each of its splits, and an id."""
    rows = pa.table({"value": values, "split": index["split"], "id": index["id"]}).drop_null()
    if not len(rows):
        return iter(())
    found = rows.group_by(["value", "split"]).aggregate([("id", "min")])
    return zip(*(found[name].to_pylist() for name in ("value", "split", "id_min")), strict=True)
