"""Gathers predicted tiles into their slides, and writes each slide's heat map, or the objects that were found on it."""

import dataclasses
import io
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from scanshard.fields.label_map import UNANNOTATED
from scanshard.formats.drawing import TRUE, colour_key, colour_of, encoded, outlined
from scanshard.formats.polygons import feature_collection
from scanshard.formats.runs import Objects, Runs, runs_by_value
from scanshard.formats.slides.painting import Drawing, Layer
from scanshard.prediction.blending import blended, box_at, likeliest, ramp
from scanshard.prediction.decoders import TilePlace
from scanshard.results.base import Predicted, Request, Results
from scanshard.results.files import STRUCTURES, file_stems
from scanshard.results.masks import MaskExporter, WrittenMask
from scanshard.results.memos import Made
from scanshard.results.reports.page import Drawable, Gallery
from scanshard.results.tables import TableExporter, write_tables
from scanshard.shards.drawings import SLIDES_FOLDER
from scanshard.shards.volumes import Row
from scanshard.support import limits, storage
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.hashing import content_digest
from scanshard.support.progress import progress
from scanshard.support.threads import map_ahead, usable_cores
from scanshard.tasks.evaluation import SCORED
from scanshard.tasks.mask_scores import ObjectScore, measure_objects, score_objects
from scanshard.training.chunk_store import Kept

_SHOWN_SIDE = 1000
_MOST_THREADS = 8  # each holds a slide's picture several times
_OPACITY = 0.55
ByClass = dict[int, Runs]

_NOTHING = Runs.union([])
_MEASURES = {"dice": "Dice", "object_precision": "Precision", "object_recall": "Recall"}
_COUNTS = {"objects": "Objects", "true_objects": "True objects"}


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

    def once(self, write: Callable[[], Made], settings: Any = None, truth: Any = None) -> tuple[Any, Drawable | None]:
        """Has `write` make the slide's files, unless an earlier night's still hold."""
        memos, stem = self.predicted.memos, self.predicted.path(self.stem)

        def draw() -> bytes:
            overlay = Image.open(io.BytesIO(storage.read_bytes(memos.published(f"{stem}.png"))))
            return encoded(np.asarray(overlay), "JPEG", _SHOWN_SIDE)

        return memos.once(stem, self.tiles, write, draw, settings, truth)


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
        (low, high), is_pooled = task.heat_range(heats), units and units.attention is not None

        def drawn(slide: PredictedSlide) -> tuple[Drawable | None, str, float]:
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
            settings = title, content_digest(values.tobytes())
            return slide.once(partial(_write_heat_map, slide, values, title), settings)[1], caption, -error

        for picture in map_ahead(drawn, predicted_slides(predicted), min(usable_cores(), _MOST_THREADS)):
            gallery.add(*picture)
        under = "the pooled answer" if is_pooled else "the mean of that over the slide's tiles"
        key = f"Each picture says what its colours show. Under it stands {under}."
        pictures = gallery.section("Slides", key, bool(results.metrics))
        return dataclasses.replace(results, sections=[*results.sections, pictures])


def _write_heat_map(slide: PredictedSlide, values: NDArray[np.float64], title: str) -> Made:
    return Made(None, slide.write_overlay(_with_key(_heated(slide.picture(), slide, values), title)))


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
    shades = np.clip(total / np.maximum(count, 1) * 256, 0, 255).astype(np.uint8)
    heat = Image.fromarray(shades)
    heat.putpalette(colormaps["coolwarm"](np.arange(256), bytes=True)[:, :3].tobytes())
    grey = Image.fromarray(picture).convert("L").convert("RGB")
    grey.paste(heat.convert("RGB"), mask=Image.fromarray((count > 0) * np.uint8(255 * _OPACITY)))
    return np.asarray(grey)


class SlideMaskExporter(MaskExporter):
    """GeoJSON and an overlay for each slide, and a row for each of its classes."""

    case, finds_objects, needs_all_tiles = "slide", True, True
    columns = "unit", "predicted_area", "true_area", "objects", "true_objects", "dice", "precision", "recall"
    titles = _MEASURES | _COUNTS
    note = (
        ". Each value stands over its 95% interval. An object is found if it shares over half of its union with a true "
        f"one. {STRUCTURES} has every slide, with its areas."
    )
    measure = staticmethod(measure_objects)

    def check(self, request: Request) -> None:
        if request.options.positive or request.options.by not in (None, "slide"):
            raise ScanshardError("--by and --positive are not for masks, which are scored by slide. Leave them out.")
        super().check(request)

    def masks(self, predicted: Predicted, warnings: list[str]) -> Iterator[WrittenMask]:
        unscaled, settings = [], (predicted.options.threshold, predicted.options.min_size)
        for slide in predicted_slides(predicted):
            first = slide.tiles[0]
            pixel, unit = _pixel_of(first), "um2" if first["pixel_area"] else "pixels"
            unscaled += [] if first["pixel_area"] else [slide.name]
            values, picture = slide.once(partial(_write_objects, slide), settings)
            scores = [ObjectScore(*own) for own in values]
            cells = [(unit, *own.cells(pixel)) for own in scores]
            yield WrittenMask(slide.name, f"{slide.stem}.geojson", first, scores, cells, picture)
        if unscaled:
            warnings.append(
                f"These slides state no scale, so their areas and --min-size are in pixels: {some_of(unscaled)}."
            )

    def key(self, names: Sequence[str], is_scored: bool) -> str:
        return colour_key(names) + (" The truth is outlined in blue." if is_scored else "")


def _pixel_of(tile: Row) -> float:
    return float(tile["pixel_area"] or np.prod(tile["scale"]))


def _write_objects(slide: PredictedSlide) -> Made:
    """Finds the scores of the classes."""
    predicted, first, (width, height) = slide.predicted, slide.tiles[0], slide.size
    options, names, pixel = predicted.options, predicted.members[0].schema.target.names, _pixel_of(first)
    has_truth = first.get("mask_pixels") is not None and first[SCORED]
    masks, truth = _whole_masks(slide, options.threshold)
    objects, scores, picture = {}, [], slide.picture()
    for index in range(1, len(names)):
        found = Objects.of(masks.get(index, _NOTHING), height, width)
        objects[index] = found.only(found.areas * pixel >= (options.min_size or 0))
        true = truth.get(index, _NOTHING) if has_truth else None
        scores.append(score_objects(objects[index], true, truth.get(UNANNOTATED), width))
        picture = slide.outlined(picture, objects[index].runs, colour_of(index), 0.3)
    for runs in (runs for index, runs in truth.items() if index != UNANNOTATED):
        picture = slide.outlined(picture, runs, TRUE)
    outlines = feature_collection(_features(objects, names, first, pixel))
    storage.write_text(predicted.path(f"{slide.stem}.geojson"), outlines)
    return Made(list(map(dataclasses.astuple, scores)), slide.write_overlay(picture))


def _whole_masks(slide: PredictedSlide, threshold: float | None) -> tuple[ByClass, ByClass]:
    """Returns the predicted mask and the true one."""
    tiles, (width, height) = sorted(slide.tiles, key=lambda tile: (tile["top"], tile["left"])), slide.size
    sides = (tiles[0]["width"],) * 2
    boxes, count = [box_at((tile["top"], tile["left"]), sides) for tile in tiles], 0
    # Tiles agree about the truth where they overlap, so blending it as one more plane gives it back.
    planes = ([*own["predicted"], own.get("truth", np.zeros(sides, np.uint8))] for own in map(slide.read, tiles))
    masks = defaultdict[int, list[Runs]](list), defaultdict[int, list[Runs]](list)
    for (down, across), sums, weights in blended(boxes, map(np.stack, planes), ramp(sides[0]), (height, width), sides):
        classes, most = likeliest(sums[1:-1])
        found = (classes + 1) * (most > (sums[0] if threshold is None else threshold * sums[:-1].sum(axis=0)))
        truth = np.rint(sums[-1] / np.maximum(weights, 1)).astype(np.uint8)
        for parts, labels in zip(masks, (found, truth), strict=True):
            for index, runs in runs_by_value(labels, across.start, down.start, height):
                parts[index].append(runs)
                count += len(runs)
        slide.require_few(count)
    predicted, true = ({index: Runs.union(own) for index, own in parts.items()} for parts in masks)
    return predicted, true


def _features(
    objects: Mapping[int, Objects], names: Sequence[str], tile: Mapping[str, Any], pixel: float
) -> Iterator[tuple[str, str]]:
    """In the slide's full-resolution pixels, as annotations that QuPath imports."""
    import shapely

    key, title = ("area_um2", "Area µm^2") if tile["pixel_area"] else ("area_pixels", "Area px^2")
    corner = tile["slide_width"], tile["slide_height"]
    for index, own in objects.items():
        of_class = {"objectType": "annotation", "classification": {"name": names[index], "color": colour_of(index)}}
        for shape, pixels in zip(own.shapes(), own.areas.tolist(), strict=True):
            area = float(f"{pixels * pixel:.7g}")
            placed = shapely.transform(shape, lambda points: np.minimum(points * tile["scale"], corner).round(3))
            yield shapely.to_geojson(placed), json.dumps(of_class | {key: area, "measurements": {title: area}})
