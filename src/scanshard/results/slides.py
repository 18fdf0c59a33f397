"""Gathers predicted tiles into their slides, and makes a small picture of each: with outlines, or as a heat map."""

import dataclasses
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from scanshard.feeding.arrays import LUMINANCE
from scanshard.formats.drawing import encoded, outlined
from scanshard.formats.runs import Runs
from scanshard.formats.slides.painting import Drawing, Layer
from scanshard.prediction.decoders import TilePlace
from scanshard.results.base import Predicted, Results
from scanshard.results.files import file_stems
from scanshard.results.reports.page import Gallery
from scanshard.results.tables import TableExporter, write_tables
from scanshard.shards.drawings import SLIDES_FOLDER
from scanshard.shards.volumes import Row
from scanshard.support import limits, storage
from scanshard.support.errors import ScanshardError
from scanshard.support.progress import progress
from scanshard.training.chunk_store import Kept

_SHOWN_SIDE = 1000
_OPACITY = 0.55


@dataclass(frozen=True)
class PredictedSlide:
    """One slide's predicted tiles."""

    predicted: Predicted
    name: str
    stem: str  # of its files, relative to the prediction's folder
    tiles: Sequence[Row]  # their rows
    positions: NDArray[np.int64]  # of those rows, among all

    def read(self, tile: Row) -> Kept:
        return self.predicted.parts.read_map(tile)

    @property
    def size(self) -> tuple[int, int]:
        return TilePlace.of(self.tiles[0]).slide_size

    @property
    def shrink(self) -> int:
        return TilePlace.of(self.tiles[0]).shrink

    def place_of(self, tile: Row) -> tuple[int, int, int, int]:
        """The tile's box in the picture."""
        own = TilePlace.of(tile)
        left, top, right, bottom = (each // own.shrink for each in (*own[:2], own.left + own.side, own.top + own.side))
        return left, top, max(right, left + 1), max(bottom, top + 1)

    def picture(self) -> NDArray[np.uint8]:
        is_dark = getattr(self.predicted.input.schema.slide, "is_dark", False)
        size = -(-self.size[0] // self.shrink), -(-self.size[1] // self.shrink)
        found = Image.new("RGB", size, "black" if is_dark else "white")
        for tile in self.tiles:
            left, top, right, bottom = self.place_of(tile)
            own = Image.open(io.BytesIO(self.read(tile)["picture"].data))
            found.paste(own.resize((right - left, bottom - top)), (left, top))
        return np.asarray(found)

    def outlined(self, picture: NDArray[np.uint8], runs: Runs, colour: Any, fill: float = 0) -> NDArray[np.uint8]:
        """Draws a mask of the whole slide on its picture."""
        if not len(runs):
            return picture
        (width, height), box = self.size, (0, 0, picture.shape[1], len(picture))
        small = Drawing([(1, Layer(runs, height, width))], width, height).painted(box, (self.shrink, self.shrink))
        return outlined(picture, small, colour, fill)

    def require_few(self, runs: int) -> None:
        if runs > limits.MAX_RLE_RUNS:
            raise ScanshardError(
                f"The mask predicted for slide {self.name} has over {limits.MAX_RLE_RUNS:,} runs, which is noise. "
                "Train for longer."
            )

    def write_overlay(self, picture: NDArray[np.uint8]) -> bytes:
        """Returns a smaller copy for the report."""
        storage.write_bytes(self.predicted.path(f"{self.stem}.png"), encoded(picture, "PNG"))
        return encoded(picture, "JPEG", _SHOWN_SIDE)


def predicted_slides(predicted: Predicted) -> Iterator[PredictedSlide]:
    """Yields the slides one by one, so that only one slide's rows are Python objects at a time."""
    rows = predicted.rows
    numbered = rows.select(["slide"]).append_column("at", pa.array(np.arange(len(rows))))
    members = numbered.group_by("slide", use_threads=False).aggregate([("at", "list")]).sort_by("slide")
    names = members["slide"].to_pylist()
    with progress("Drawing", len(names), "slides") as show:
        for number, stem in enumerate(file_stems([f"{name}.png" for name in names]).values()):
            at = members["at_list"][number].values.to_numpy()
            yield PredictedSlide(predicted, names[number], f"{SLIDES_FOLDER}/{stem}", rows.take(at).to_pylist(), at)
            show(number + 1)


class HeatMapExporter(TableExporter):
    """Writes the tables, and a heat map over each slide.

    A map shows one output: the finding if there is one, or else the slide's highest. For a model that pools, it shows
    the attention instead.
    """

    def write(self, predicted: Predicted) -> Results:
        records, units, results = write_tables(predicted, predicted.outputs)
        task, decision, gallery = records.task, records.decision, Gallery()
        titles, heats = task.heats(records.outputs, decision)
        (low, high), under = task.heat_range(heats), "the mean of that over the slide's tiles"
        for slide in predicted_slides(predicted):
            at, truth = slide.positions, records.truth[slide.positions[:1]]
            answer, attention = records.outputs[at].mean(axis=0, keepdims=True), None
            if units and units.attention is not None:
                answer, attention = units.scored.outputs[units.members.numbers[at[:1]]], units.attention[at]
            (answers,) = task.heats(answer, decision)[1]
            shown = int(answers.argmax())
            caption, error = f"{slide.name}: {titles[shown]} {answers[shown]:.3g}", -np.inf
            if task.target.is_known(truth)[0]:
                caption += f"; true: {task.target.spell(truth[0])}"
                error = float(task.errors(truth, answer, decision)[0][0])
            if attention is None:
                values = (heats[at, shown] - low) / (high - low or 1)
                title = f"{titles[shown]}: blue {low:.3g}, red {high:.3g}"
            else:
                values, title = attention / (attention.max() or 1), f"attention: blue 0, red {attention.max():.1%}"
                under = "the pooled answer"
            picture = _with_key(_heated(slide.picture(), slide, values), title)
            gallery.add(slide.write_overlay(picture), caption, -error)
        key = f"Each picture says what its colours show. Under it stands {under}."
        pictures = gallery.section("Slides", key, bool(results.metrics))
        return dataclasses.replace(results, sections=[*results.sections, pictures])


def _with_key(picture: NDArray[np.uint8], text: str) -> NDArray[np.uint8]:
    font = ImageFont.load_default(max(picture.shape[1] // 50, 10))
    _, _, width, height = map(int, font.getbbox(f"{text}y"))
    page = Image.new("RGB", (max(picture.shape[1], width + 4), len(picture) + height + 4), "white")
    page.paste(Image.fromarray(picture))
    ImageDraw.Draw(page).text((2, len(picture) + 2), text, "black", font)
    return np.asarray(page)


def _heated(picture: NDArray[np.uint8], slide: PredictedSlide, values: NDArray[np.float64]) -> NDArray[np.uint8]:
    """The tissue is shown in grey, so that its stain is not taken for heat."""
    from matplotlib import colormaps

    total, count = np.zeros((2, *picture.shape[:2]), np.float32)
    for tile, value in zip(slide.tiles, values, strict=True):
        left, top, right, bottom = slide.place_of(tile)
        total[top:bottom, left:right] += value
        count[top:bottom, left:right] += 1
    grey = np.repeat(picture @ np.array(LUMINANCE, np.float32), 3, axis=2)
    heat = colormaps["coolwarm"](total[count > 0] / count[count > 0], bytes=True)[:, :3]
    grey[count > 0] = grey[count > 0] * (1 - _OPACITY) + heat * _OPACITY
    return grey.astype(np.uint8)
