"""Writes the objects that a model finds on each slide, and scores them by pixel and by object."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scanshard.fields.label_map import UNANNOTATED, LabelMap
from scanshard.fields.schema import Schema
from scanshard.formats.drawing import TRUE, outlined
from scanshard.formats.mask_views import colour_key, colour_of
from scanshard.formats.objects import Objects
from scanshard.formats.polygons import feature_collection
from scanshard.formats.runs import Runs
from scanshard.formats.slides.painting import Drawing, Layer
from scanshard.formats.tables import write_table
from scanshard.prediction.parts import Parts
from scanshard.prediction.results import PREDICTIONS, STRUCTURES, Results
from scanshard.results.exports.base import Request
from scanshard.results.exports.masks import MaskExporter, class_warnings, require_known_classes
from scanshard.results.exports.slide_blending import ByClass, blended
from scanshard.results.exports.slide_pictures import Gallery, PredictedSlide, predicted_slides
from scanshard.sources.base import Reject
from scanshard.support import storage
from scanshard.support.config.options import ScoreOptions
from scanshard.support.errors import ScanshardError, some_of
from scanshard.tasks.metrics import mean_of_known
from scanshard.tasks.object_scores import ObjectScore, object_metrics, score_objects
from scanshard.training.card import schema_of

_NOTHING = Runs.union([])
_HEADER = (
    "id",
    "class",
    "unit",
    "predicted_area",
    "true_area",
    "objects",
    "true_objects",
    "dice",
    "precision",
    "recall",
)


class SlideMaskExporter:
    """GeoJSON and an overlay for each slide, and a row for each of its classes."""

    def takes(self, schema: Schema) -> bool:
        return isinstance(schema.target, LabelMap)

    def check(self, request: Request) -> None:
        if request.options.positive or request.options.by not in (None, "slide"):
            raise ScanshardError("--by and --positive are not for masks, which are scored by slide. Leave them out.")
        require_known_classes(request)

    def needs_embeddings(self, request: Request) -> bool:
        return False

    def score(self, truth: str, submission: str, options: ScoreOptions) -> dict[str, Any]:
        return MaskExporter().score(truth, submission, options)

    def write(self, request: Request, parts: Parts, rows: pa.Table, rejects: Sequence[Reject]) -> Results:
        options, target, form = request.options, schema_of(request.members[0].card).target, request.input.schema.slide
        in_model, theirs = np.arange(UNANNOTATED + 1, dtype=np.uint8), request.input.schema.target.names[:UNANNOTATED]
        in_model[: len(theirs)] = [max(target.position_of(name), 0) for name in theirs]
        gallery, paths, table, unscaled = Gallery(request.out), {}, list[list[Any]](), []
        scores, groups = dict[str, list[ObjectScore]](), []
        for slide in predicted_slides(rows, parts):
            first, (width, height) = slide.tiles[0], slide.size
            has_truth, pixel = first.get("mask_pixels") is not None, first["pixel_area"] or np.prod(first["scale"])
            unscaled += [] if first["pixel_area"] else [slide.name]
            predicted, truth = blended(slide, options.threshold, in_model)
            objects, own = {}, []
            for index in range(1, len(target.names)):
                found = Objects.of(predicted.get(index, _NOTHING), height, width)
                objects[index] = found.only(found.areas * pixel >= (options.min_size or 0))
                true = truth.get(index, _NOTHING) if has_truth else None
                own.append(score_objects(objects[index], true, truth.get(UNANNOTATED), width))
            paths[slide.name] = f"{slide.stem}.geojson"
            features = _features(objects, target.names, first, pixel)
            storage.write_text(storage.join(request.out, paths[slide.name]), feature_collection(features))
            table += _rows(slide, target.names[1:], own, pixel)
            dice = mean_of_known(each.dice for each in own)
            picture = _overlay(slide.picture(bool(form and form.is_dark)), slide, objects, truth)
            gallery.add(slide, picture, "" if np.isnan(dice) else f": Dice {dice:.3f}", np.nan_to_num(dice, nan=2))
            if has_truth:
                scores[slide.name] = own
                groups.append(first["group"])
        write_table(storage.join(request.out, PREDICTIONS), ("id", "mask"), paths.items())
        write_table(storage.join(request.out, STRUCTURES), _HEADER, table)
        warnings = list(class_warnings(request))
        if unscaled:
            warnings.append(
                f"These slides state no scale, so their areas and --min-size are in pixels: {some_of(unscaled)}."
            )
        if scores and (tiles := request.input.facts["tiles"]) in ("positive", "negative"):
            warnings.append(f"The dataset has only {tiles} tiles, so these scores are not those of whole slides.")
        key = colour_key(target.names) + " The truth is outlined in blue." * bool(scores)
        metrics = object_metrics(scores, target.names[1:], groups)
        return Results(rows, metrics, warnings, overlays=gallery.overlays, overlay_key=key)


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


def _rows(
    slide: PredictedSlide, names: Sequence[str], scores: Sequence[ObjectScore], pixel: float
) -> Iterator[list[Any]]:
    for name, own in zip(names, scores, strict=True):
        true = (np.nan, np.nan) if own.true is None else (own.true * pixel, own.true_objects)
        values = own.predicted * pixel, true[0], own.objects, true[1], own.dice, own.precision, own.recall
        unit = "um2" if slide.tiles[0]["pixel_area"] else "pixels"
        yield [slide.name, name, unit, *("" if np.isnan(value) else f"{value:.7g}" for value in values)]


def _overlay(
    picture: NDArray[np.uint8], slide: PredictedSlide, objects: Mapping[int, Objects], truth: ByClass
) -> NDArray[np.uint8]:
    width, height = slide.size

    def small(runs: Runs) -> NDArray[np.uint8]:
        box = 0, 0, picture.shape[1], len(picture)
        return Drawing([(1, Layer(runs, height, width))], width, height).painted(box, (slide.shrink, slide.shrink))

    for index, own in objects.items():
        picture = outlined(picture, small(own.runs), colour_of(index), 0.3) if len(own.starts) else picture
    for runs in (runs for index, runs in truth.items() if index != UNANNOTATED):
        picture = outlined(picture, small(runs), TRUE)
    return picture
