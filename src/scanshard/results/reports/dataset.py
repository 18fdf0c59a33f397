"""A dataset's report: what is in the shards, and what is wrong with it."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from matplotlib.collections import PolyCollection
from matplotlib.ticker import EngFormatter, NullFormatter
from numpy.typing import NDArray

from scanshard.feeding.adapters import choose_preprocessing
from scanshard.feeding.preprocessing import Choice, Spread
from scanshard.fields.schema import UnknownInput
from scanshard.results.reports.charts import drawn
from scanshard.results.reports.findings import COLUMNS, find_problems
from scanshard.results.reports.page import Page, Section, example_section, settings
from scanshard.results.reports.summaries import headcount
from scanshard.results.scored import in_turn
from scanshard.shards.dataset import Dataset
from scanshard.shards.manifest import Manifest
from scanshard.shards.summary import describe_series, describe_structures, group_rejects
from scanshard.sources import options_of_other_kinds
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.host import process_settings
from scanshard.support.messages import byte_size, counted, short
from scanshard.tasks import task_for
from scanshard.tasks.charts import GREY, Chart

_EXAMPLES, _SLIDES = 18, 12


@process_settings()
def page_to_display(folder: str) -> str | None:
    """The report for a notebook, or None if the dataset has gone since."""
    with suppress(ScanshardError):
        dataset = Dataset.open(folder)
        return dataset_page(dataset, find_problems(dataset.manifest, dataset.index(COLUMNS))).html()
    return None


def dataset_page(dataset: Dataset, problems: Sequence[str]) -> Page:
    manifest, index, inputs = dataset.manifest, dataset.index(), dataset.manifest.inputs
    splits = []
    for name, own in manifest.splits.items():
        people = headcount(index.filter(pc.field("split") == name))
        splits.append((name, f"{own.records:,}", people, len(own.shards), byte_size(own.bytes)))
    rejects = [
        (own[0].status, f"{len(own):,}", own[0].reason, some_of([each.path for each in own], 3))
        for own in group_rejects(dataset.rejects())
    ]
    examples, histograms = _examples(dataset)
    charts = list(map(drawn, [*_label_charts(dataset), *_shard_sizes(manifest), *histograms]))
    tile_key = "White is what was dropped." + (
        " Orange tiles have mask." if "mask_pixels" in index.column_names else ""
    )
    options = settings(manifest.options, options_of_other_kinds(manifest.kind))
    making = ("Options", options), ("Fingerprint", manifest.fingerprint)
    return Page(
        f"A dataset of {counted(len(index), 'record')} ({manifest.kind})",
        f"They come from {headcount(index, manifest.reading.get('Groups'))}. "
        f"The source had {counted(inputs.found, 'input')}: "
        f"{inputs.written:,} written, {inputs.skipped:,} skipped, {inputs.rejected:,} rejected.",
        [
            Section("Splits", table=_headed(("Split", "Records", "From", "Shards", "Size"), splits), pictures=charts),
            Section("How the source was read", table=_headed(("What", "Reading"), manifest.reading.items())),
            Section("Series in the source", table=describe_series(manifest)),
            Section("Structures in the source", table=describe_structures(manifest)),
            *examples,
            Section("Kept tiles", tile_key, pictures=list(map(drawn, _tile_maps(dataset, index)))),
            Section("Not written", table=_headed(("Status", "Inputs", "Reason", "Such as"), rejects)),
            Section("How it was made", table=[("What", "Value"), *making]),
        ],
        problems,
    )


def _headed(header: Sequence[str], rows: Collection[Sequence[Any]]) -> list[Sequence[Any]]:
    return [header, *rows] if rows else []


def _examples(dataset: Dataset) -> tuple[list[Section], list[Chart]]:
    """Shows some examples, from each class in turn so that rare ones show, and draws histograms of their values."""
    try:
        target, form = dataset.schema.target, choose_preprocessing(dataset, Choice())
    except UnknownInput:
        return [], []
    index = dataset.examples()
    shuffled = np.random.default_rng(0).permutation(len(index))
    rows = index.take(in_turn(shuffled, target.stacked(index["label"].to_pylist()))[:_EXAMPLES]).to_pylist()
    labels = ("none" if row["label"] is None else target.spell(row["label"]) for row in rows)
    facts = [{"split": row["split"], "label": label} for row, label in zip(rows, labels, strict=True)]
    note = f"{form.describe_views()} {target.legend}".strip()
    section = example_section("What the model sees", note, dataset, form, rows, facts)
    return [section], list(map(_histogram, form.spreads(dataset, rows)))


def _label_charts(dataset: Dataset) -> Iterator[Chart]:
    target = dataset.schema.target
    truths = {name: dataset.truth([name]) for name in dataset.manifest.splits}
    if labelled := {name: truth for name, truth in truths.items() if target.is_known(truth).any()}:
        yield from task_for(target).label_charts(labelled)


def _shard_sizes(manifest: Manifest) -> Iterator[Chart]:
    def draw(axes: Any) -> None:
        first, target = 0, manifest.options["shard_mb"]
        for name, split in manifest.splits.items():
            sizes = [shard.bytes / 1e6 for shard in split.shards]
            axes.plot(np.arange(len(sizes)) + first, sizes, "o", ms=4, label=name)
            first += len(split.shards)
        axes.axhline(target, color=GREY, linestyle="--", label="target")
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.set_ylim(0, 1.2 * max(target, *(shard.bytes / 1e6 for shard in manifest.shards)))

    if any(len(split.shards) > 1 for split in manifest.splits.values()):  # else no shard was meant to be full
        yield Chart("Shard sizes", "shard", "MB", draw)


def _histogram(spread: Spread) -> Chart:
    def draw(axes: Any) -> None:
        axes.hist(spread.values, 64, log=True)
        axes.set_ylim(bottom=0.5)
        axes.yaxis.set_major_formatter(EngFormatter())
        axes.yaxis.set_minor_formatter(NullFormatter())

    return Chart(spread.title, spread.unit, spread.counted, draw)


def _cover_their_slide(tiles: list[dict[str, Any]], side: NDArray[np.float64]) -> bool:
    xs, ys = (np.unique([tile[axis] for tile in tiles]) for axis in "xy")
    ends = tiles[0]["slide_width"], tiles[0]["slide_height"]
    return len(tiles) == len(xs) * len(ys) and all(
        starts[0] == 0 and np.diff(starts, append=end).max() <= np.ceil(length)
        for starts, end, length in zip((xs, ys), ends, side, strict=True)
    )


def _tile_maps(dataset: Dataset, index: pa.Table) -> Iterator[Chart]:
    if "slide" not in dataset.schema.units:
        return
    for slide in sorted(pc.unique(index["slide"]).to_pylist())[:_SLIDES]:
        tiles = index.filter(pc.field("slide") == slide).to_pylist()
        tiles.sort(key=lambda tile: bool(tile.get("mask_pixels")))
        first = tiles[0]
        side = np.ones(2) * first["width"] * (first.get("scale") or first["downscale"])
        if not tiles[-1].get("mask_pixels") and _cover_their_slide(tiles, side):
            continue  # the map would be one plain colour
        title = f"{short(slide, 22)}: {counted(len(tiles), 'tile')}, {first['split']}"
        yield Chart(title, "x", "y", partial(_draw_tiles, tiles, side))


def _draw_tiles(tiles: Sequence[dict[str, Any]], side: NDArray[np.float64], axes: Any) -> None:
    corners = np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * side
    colours = ["C1" if tile.get("mask_pixels") else "#b8d4e8" for tile in tiles]
    squares = [np.add(corners, (tile["x"], tile["y"])) for tile in tiles]
    axes.add_collection(PolyCollection(squares, facecolors=colours, edgecolors="white", linewidths=0.2))
    axes.set(xlim=(0, tiles[0]["slide_width"]), ylim=(tiles[0]["slide_height"], 0), aspect="equal")
