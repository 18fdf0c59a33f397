"""A dataset's report: what is in the shards, and what is wrong with it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from matplotlib.collections import PolyCollection
from matplotlib.ticker import EngFormatter, NullFormatter

from scanshard.feeding.preprocessing import choose_preprocessing
from scanshard.imaging.drawing import TRUE, encoded, outlined
from scanshard.reports.charts import COLOURS, GREY, chart
from scanshard.reports.examples import Viewer, excerpt, short
from scanshard.reports.page import Page, Picture, Section, settings
from scanshard.shards.dataset import Dataset
from scanshard.shards.manifest import Manifest
from scanshard.shards.summary import group_rejects
from scanshard.sources import options_of_other_kinds
from scanshard.support.console import byte_size, counted
from scanshard.support.errors import some_of

_EXAMPLES, _SLIDES, _CLASSES = 18, 12, 20


def write_dataset_report(path: str, dataset: Dataset, problems: Sequence[str]) -> None:
    manifest, index, inputs = dataset.manifest, dataset.index(), dataset.manifest.inputs
    splits = [
        (name, f"{s.records:,}", f"{s.groups:,}", len(s.shards), byte_size(s.bytes))
        for name, s in manifest.splits.items()
    ]
    rejects = [
        (g[0].status, f"{len(g):,}", g[0].reason, some_of([each.path for each in g], 3))
        for g in group_rejects(dataset.rejects())
    ]
    rows = _sample(index)
    charts = [*_class_balance(manifest), _shard_sizes(manifest), *_value_histogram(dataset, index, rows)]
    Page(
        f"A dataset of {counted(len(index), 'record')} ({manifest.kind})",
        f"{counted(inputs.found, 'input')}: "
        f"{inputs.written:,} written, {inputs.skipped:,} skipped, {inputs.rejected:,} rejected.",
        [
            Section("Splits", table=[("Split", "Records", "Groups", "Shards", "Size"), *splits], pictures=charts),
            *_examples(dataset, rows),
            Section(
                "Kept tiles", "Orange tiles have mask, and white is what was dropped.", pictures=list(_tile_maps(index))
            ),
            Section("Not written", table=[("Status", "Inputs", "Reason", "Such as"), *rejects] if rejects else ()),
            Section(
                "How it was made",
                table=[
                    ("What", "Value"),
                    ("Options", settings(manifest.options, options_of_other_kinds(manifest.kind))),
                    ("Fingerprint", manifest.fingerprint),
                ],
            ),
        ],
        problems,
    ).write(path)


def _sample(index: pa.Table) -> list[dict[str, Any]]:
    """Takes from each class in turn, so that rare ones show."""
    labels, random = index["label"].fill_null(-1).to_numpy(), np.random.default_rng(0)
    by_class = [random.permutation(np.flatnonzero(labels == label))[:_EXAMPLES] for label in np.unique(labels)[::-1]]
    chosen = [row for rows in itertools.zip_longest(*by_class) for row in rows if row is not None]
    return index.take(chosen[:_EXAMPLES]).to_pylist()


def _examples(dataset: Dataset, rows: Sequence[dict[str, Any]]) -> Iterator[Section]:
    def label(row: dict[str, Any]) -> str:
        return "no label" if row["label"] is None else f"class {dataset.manifest.classes[row['label']]}"

    if "token_count" in rows[0]:
        table = [(row["id"], row["split"], label(row), excerpt(dataset, row)) for row in rows]
        yield Section("Texts", table=[("Id", "Split", "Label", "Text"), *table])
    elif "height" in rows[0]:
        preprocessing = choose_preprocessing(dataset, list(dataset.manifest.splits), None, None)
        assert preprocessing.input == "image"
        viewer, pictures = Viewer(dataset, preprocessing), []
        for row in rows:
            picture, mask = viewer.view(row)
            picture = picture if mask is None else outlined(picture, mask, TRUE)
            pictures.append(
                Picture(
                    encoded(picture, longest_side=320), row["id"], f"{short(row['id'])}\n{row['split']}, {label(row)}"
                )
            )
        note = "From the shards, preprocessed as training does by default."
        if preprocessing.windows:
            note += " CT is shown at level {:g} and width {:g}.".format(*preprocessing.windows[0])
        yield Section(
            "What the model sees",
            note + " Masks are outlined in blue." * ("mask_pixels" in rows[0]),
            pictures=pictures,
            layout="gallery",
        )


def _class_balance(manifest: Manifest) -> Iterator[Picture]:
    labelled = {
        name: np.array(split.class_counts) for name, split in manifest.splits.items() if any(split.class_counts)
    }
    if not labelled:
        return
    shown = np.sort(np.argsort(-sum(labelled.values()))[:_CLASSES])
    title = "Classes in each split" if len(shown) == len(manifest.classes) else f"The {_CLASSES} largest classes"
    with chart(title, y="% of the split") as drawing:
        width = 0.8 / len(labelled)
        for position, (name, counts) in enumerate(labelled.items()):
            drawing.axes.bar(
                np.arange(len(shown)) + (position + 0.5) * width - 0.4,
                100 * counts[shown] / counts.sum(),
                width,
                label=name,
            )
        drawing.axes.set_xticks(
            range(len(shown)), [short(manifest.classes[each], 14) for each in shown], rotation=90 * (len(shown) > 5)
        )
        drawing.axes.margins(y=0.3)
    yield drawing.picture


def _shard_sizes(manifest: Manifest) -> Picture:
    with chart("Shard sizes", "shard", "MB") as drawing:
        first, target = 0, manifest.options["shard_mb"]
        for name, split in manifest.splits.items():
            drawing.axes.plot(
                np.arange(len(split.shards)) + first,
                [shard.bytes / 1e6 for shard in split.shards],
                "o",
                ms=4,
                label=name,
            )
            first += len(split.shards)
        drawing.axes.axhline(target, color=GREY, linestyle="--", label="target")
        drawing.axes.xaxis.get_major_locator().set_params(integer=True)
        drawing.axes.set_ylim(0, 1.2 * max(target, *(shard.bytes / 1e6 for shard in manifest.shards)))
    return drawing.picture


def _value_histogram(dataset: Dataset, index: pa.Table, rows: Sequence[dict[str, Any]]) -> Iterator[Picture]:
    if "token_count" in index.column_names:
        with chart("Length of the texts", "tokens kept", "records") as drawing:
            drawing.axes.hist(index["token_count"].to_numpy(), 40)
        yield drawing.picture
    elif "height" in index.column_names:
        by_kind: dict[str, list[Any]] = {}
        for row in rows:
            content = dataset.record(row)["image"][0]
            values = (
                imagecodecs.jpeg8_decode(content).ravel()
                if row["encoding"] == "jpeg"
                else np.frombuffer(content, row["dtype"])
            )
            values = values[:: len(values) // 50_000 * 6 + 1].astype(np.float64)
            by_kind.setdefault("Hounsfield units" if row.get("hounsfield") else "stored value", []).append(
                values[np.isfinite(values)]
            )
        for kind, parts in by_kind.items():
            with chart(f"Intensities of {counted(len(parts), 'example')}", kind, "pixels") as drawing:
                drawing.axes.hist(np.concatenate(parts), 64, log=True)
                drawing.axes.set_ylim(bottom=0.5)
                drawing.axes.yaxis.set_major_formatter(EngFormatter())
                drawing.axes.yaxis.set_minor_formatter(NullFormatter())
            yield drawing.picture


def _tile_maps(index: pa.Table) -> Iterator[Picture]:
    if "slide" not in index.column_names or pc.count_distinct(index["slide"]).as_py() == len(index):
        return
    for slide in sorted(pc.unique(index["slide"]).to_pylist())[:_SLIDES]:
        tiles = index.filter(pc.field("slide") == slide).sort_by("label").to_pylist()
        first = tiles[0]
        corners = np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * first["width"] * first["downscale"]
        with chart(f"{short(slide, 22)}: {counted(len(tiles), 'tile')}, {first['split']}", "x", "y") as drawing:
            colours = [COLOURS[1] if tile["label"] else "#b8d4e8" for tile in tiles]
            squares = [corners + (tile["x"], tile["y"]) for tile in tiles]  # noqa: RUF005
            drawing.axes.add_collection(PolyCollection(squares, facecolors=colours, edgecolors="white", linewidths=0.2))
            drawing.axes.set(xlim=(0, first["slide_width"]), ylim=(first["slide_height"], 0), aspect="equal")
        yield drawing.picture
