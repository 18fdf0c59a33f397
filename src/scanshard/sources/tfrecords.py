"""Existing TFRecord files, plain or GZIP, repacked into indexed shards of the right size."""

import json
import re
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from scanshard.fields.classes import Class
from scanshard.fields.image import Image
from scanshard.fields.mask import SLIDES, Mask
from scanshard.fields.schema import Schema
from scanshard.formats.records.example import decode_example
from scanshard.formats.records.framing import DamagedRecords, NoRecords, read_records
from scanshard.formats.runs import Runs
from scanshard.sources.base import OPAQUE, Catalog, Item, Probe, Record
from scanshard.sources.items import each_item, items_of
from scanshard.sources.reference_layouts import TRANSLATIONS, layout_of, tile_group
from scanshard.support import storage
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import RejectedInput, ScanshardError, SkippedInput, one_line, some_of
from scanshard.support.hashing import pseudonym
from scanshard.support.storage import FileInfo
from scanshard.support.storage.local import explained

_RECORD_FILE = re.compile(r"(^|/)(?!\._)[^/]*\.(tfrec|tfrecords?|records?)\b[^/]*$", re.IGNORECASE)
_COUNT_IN_NAME = re.compile(r"-\d+x\d+-(\d+)\.tfrec$")
_READ_AHEAD_BYTES = 8 * 2**20


def _payloads(path: str) -> Iterator[bytes]:
    count = 0
    try:
        with explained("read", path), storage.open_read(path, _READ_AHEAD_BYTES) as file:
            for payload in read_records(file):
                count += 1
                yield payload
    except NoRecords as error:
        if not _RECORD_FILE.search(path):
            raise SkippedInput("not a TFRecord file") from error
        raise RejectedInput("it is neither a plain nor a GZIP TFRecord file; write it again as one of those") from error
    except DamagedRecords as error:
        raise RejectedInput(f"it is damaged: {error}; fetch or write it again") from error
    if not count:
        if _RECORD_FILE.search(path):
            raise RejectedInput("it holds no records; fetch or write it again")
        raise SkippedInput("an empty file")
    if (promised := _COUNT_IN_NAME.search(path)) and int(promised[1]) != count:
        raise RejectedInput(f"its name promises {promised[1]} records and it holds {count}; fetch it again")


def _translated(payload: bytes, layout: str, path: str, number: int) -> Record:
    if layout == OPAQUE:
        return Record(f"{path}#{number}", {}, payload=payload)
    try:
        return TRANSLATIONS[layout](decode_example(payload), path, number)
    except (DecodeError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise RejectedInput(
            f"record {number} does not fit the {layout} layout ({one_line(error)}); write it again"
        ) from error


def read_contents(path: str) -> dict[str, Any]:
    """The file's layout, and for each record what planning needs. This also finds any damage."""
    layout = OPAQUE
    records: list[dict[str, Any]] = []
    for number, payload in enumerate(_payloads(path)):
        if number == 0:
            try:
                layout = layout_of(decode_example(payload)) or OPAQUE
            except DecodeError:
                layout = OPAQUE
        if layout == OPAQUE:
            records = [{"count": number + 1}]
            continue
        record = _translated(payload, layout, "", number)
        records.append({"label": record.label, **({"study": record.columns["group"]} if layout == "rsna" else {})})
        records[-1] |= {} if record.id == f"#{number}" else {"id": record.id}
        if isinstance(mask := record.features.get("mask"), bytes):
            side = record.columns["height"]
            records[-1] |= {
                "height": side,
                "width": side,
                "rle": Runs.of_columns(np.frombuffer(mask, bool).reshape(side, side).T).text(),
            }
    return {"layout": layout, "records": records}


def _require_one_size(root: str, files: Sequence[FileInfo]) -> None:
    """Refuses the whole flowers download, which holds the same pictures in a folder for each size."""
    sizes = sorted({match[0] for file in files if (match := re.match(r"tfrecords-jpeg-\w+", file.path))})
    if len(sizes) > 1:
        raise ScanshardError(
            f"{root} holds the same pictures in several sizes. Give one of its folders: {some_of(sizes)}."
        )


def _one_layout(root: str, contents: dict[str, dict[str, Any]]) -> str:
    layouts = {content["layout"]: path for path, content in contents.items()}
    if len(layouts) > 1:
        examples = " and ".join(f"{path} ({layout})" for layout, path in layouts.items())
        raise ScanshardError(f"{root} mixes layouts of record, such as {examples}. Convert each kind by itself.")
    return next(iter(layouts), OPAQUE)


def _schema(layout: str, classes: list[str]) -> Schema:
    if layout == "hubmap":
        return Schema(input=Image(flips="any", tiled=True), target=Mask())
    if layout == "rsna":
        return Schema(
            input=Image(flips="none"), target=Class(names=classes), units={"study": "study", "patient": "study"}
        )
    schema = Schema(target=Class(names=classes))
    return schema if layout == OPAQUE else schema.replace(input=Image(flips="mirror"))


class TFRecordsSource:
    """The records of other TFRecord files, translated if their layout is known."""

    def __init__(self, root: str, options: ConvertOptions) -> None:
        self._root, self._options = root, options

    def catalog(self, files: Sequence[FileInfo], probe: Probe) -> Catalog:
        _require_one_size(self._root, files)
        contents, rejects = probe(read_contents, files, files_per_task=1 if len(files) < 1000 else 16)
        layout = _one_layout(self._root, contents)
        catalog = Catalog(rejects=rejects, facts={"layout": layout})
        file_bytes = {file.path: file.size for file in files}
        slides = {}
        for path, content in contents.items():
            records, size = content["records"], file_bytes[path]
            if layout == OPAQUE:
                whole = Item(path, pseudonym("file", path), details={"layout": layout})
                whole.weight, whole.records = size, records[0]["count"]
                catalog.items.append(whole)
                continue
            for number, record in enumerate(records):
                group = record.get("study") or (tile_group(path) if layout == "hubmap" else f"{path}#{number}")
                its_split = "test" if record["label"] is None else None
                details = {"layout": layout, "numbers": [number], "id": record.get("id") or f"{path}#{number}"}
                item = Item(path, group, record["label"], its_split, weight=size / len(records), details=details)
                catalog.items.append(item)
                slides[f"{path}#{number}"] = record
        labels = {item.label for item in catalog.items if isinstance(item.label, int)}
        catalog.schema = _schema(layout, [str(number) for number in range(max(*labels, 1) + 1)] if labels else [])
        if layout == "hubmap":
            catalog.attachments[SLIDES] = json.dumps(slides).encode()
            catalog.facts |= {"submission_header": ["id", "predicted"], "test_slides": [], "tiles": "all"}
        return catalog

    def settle(self, catalog: Catalog) -> None:
        """Makes one item of a file's records in each split, since a GZIP file can only be read from its start."""
        joined: dict[tuple[str, str | None], Item] = {}
        for item in each_item(catalog.columns):
            first = joined.setdefault((item.path, item.split), item)
            if first is not item:
                first.details["numbers"].extend(item.details["numbers"])
                first.weight, first.records = first.weight + item.weight, first.records + 1
            first.part, first.label = str(item.split), None
        catalog.columns = items_of(joined.values())

    def read(self, item: Item) -> Iterator[Record]:
        wanted: Container[int] = set(item.details["numbers"]) if "numbers" in item.details else range(item.records)
        for number, payload in enumerate(_payloads(storage.join(self._root, item.path))):
            if number in wanted:
                yield _translated(payload, item.details["layout"], item.path, number)
