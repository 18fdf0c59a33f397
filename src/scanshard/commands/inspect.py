"""`inspect`: a dataset's summary, or one of its records."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow.compute as pc

from scanshard.fields.image import Image
from scanshard.results.reports.findings import COLUMNS, find_problems
from scanshard.shards.dataset import Dataset
from scanshard.shards.manifest import Manifest
from scanshard.shards.summary import describe_dataset, describe_series, describe_structures, page_of_dataset
from scanshard.support import storage
from scanshard.support.displayed import Result
from scanshard.support.errors import ScanshardError
from scanshard.support.host import process_settings
from scanshard.support.messages import log

_VALUES_SHOWN = 16
_BULKY = ("quantiles", "source_files", "source_frames")  # columns of the index


@process_settings()
def inspect(dataset: storage.AnyPath, *, id: str | None = None, html: storage.AnyPath | None = None) -> dict[str, Any]:
    """The manifest as plain data, with `warnings`; or, given an id, that record with its bulky features summarised.

    `html` also writes the dataset's report to that file.
    """
    data = Dataset.open(dataset)
    problems = find_problems(data.manifest, data.index(COLUMNS)) if html or id is None else []
    if html:
        from scanshard.results.reports.dataset import dataset_page

        dataset_page(data, problems).write(storage.absolute(html))
        log.info("Wrote %s.", storage.absolute(html))
    if id is None:
        found = data.manifest.model_dump(mode="json") | {"warnings": problems}
        return Result(found, as_text(found), partial(page_of_dataset, data.folder))
    index = data.index()
    rows = index.filter(pc.field("id") == id).to_pylist()
    if not rows:
        raise ScanshardError(f"{data.folder} has no record '{id}'. Its ids look like '{index['id'][0]}'.")
    features = data.record(rows[0])
    shown = {name: _summarised(name, features) for name in features}
    shown |= {name: value for name, value in rows[0].items() if value is not None and name not in _BULKY}
    return Result(shown, as_text(shown))


def as_text(found: dict[str, Any]) -> str:
    if "format_version" in found:
        warnings = "".join(f"\nWarning: {each}" for each in found["warnings"])
        manifest = Manifest.model_validate(found)
        tables = _listed("Series", describe_series(manifest)) + _listed("Structures", describe_structures(manifest))
        heading = f"A {manifest.kind} dataset, fingerprint {manifest.fingerprint}"
        return heading + "\n" + describe_dataset(manifest) + tables + warnings
    width = max(map(len, found))
    return "\n".join(f"{name:<{width}}  {value}" for name, value in found.items())


def _listed(title: str, table: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = "".join("\n  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    return f"\n{title} in its source:{lines}" if table else ""


def _summarised(name: str, features: dict[str, list[Any]]) -> Any:
    values = features[name]
    if name == "mask" or (name == "image" and features.get("encoding") in ([b"raw"], [b"packed"])):
        pixels = np.frombuffer(values[0], np.uint8) if name == "mask" else Image().decode(features)
        pixels = pixels[np.isfinite(pixels)] if np.isfinite(pixels).any() else np.zeros(1)
        return {"min": pixels.min().item(), "mean": round(float(pixels.mean()), 4), "max": pixels.max().item()}
    if name == "source_mask":
        return f"{len(values[0]):,} bytes"
    if name == "rescale" and features.get("encoding") == [b"packed"]:
        return np.frombuffer(values[0], "<f8").tolist()
    if len(values) > _VALUES_SHOWN:
        return f"{len(values):,} values"
    shown = [_text_or_size(value) if isinstance(value, bytes) else value for value in values]
    return shown[0] if len(shown) == 1 else shown


def _text_or_size(value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return f"{len(value):,} bytes"
