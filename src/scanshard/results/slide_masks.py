"""Writes the objects that a model finds on each slide, and scores them by pixel and by object."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.fields.label_map import UNANNOTATED, LabelMap
from scanshard.formats.drawing import TRUE, colour_key, colour_of, outlined
from scanshard.formats.polygons import feature_collection
from scanshard.formats.runs import Objects, Runs, runs_by_value
from scanshard.formats.slides.painting import Drawing, Layer
from scanshard.formats.tables import write_table
from scanshard.prediction.blending import blended, box_at, likeliest, ramp
from scanshard.results.base import Exporter, Predicted, Request, Results
from scanshard.results.files import PREDICTIONS, STRUCTURES
from scanshard.results.masks import class_warnings, require_known_classes
from scanshard.results.reports.masks import Gallery, class_table
from scanshard.results.slide_pictures import PredictedSlide, predicted_slides
from scanshard.support import limits, storage
from scanshard.support.errors import ScanshardError, some_of
from scanshard.tasks.metrics import mean_of_known
from scanshard.tasks.object_scores import ObjectScore, object_metrics, score_objects

ByClass = dict[int, Runs]

_NOTHING = Runs.union([])
_COLUMNS = ("predicted_area", "true_area", "objects", "true_objects", "dice", "precision", "recall")
_MEASURES = {"dice": "Dice", "object_precision": "Precision", "object_recall": "Recall"}
_COUNTS = {"objects": "Objects", "true_objects": "True objects"}
_NOTE = (
    ". Each value stands over its 95% interval. An object is found if it shares over half of its union with a true "
    f"one. {STRUCTURES} has every slide, with its areas."
)


class SlideMaskExporter(Exporter):
    """GeoJSON and an overlay for each slide, and a row for each of its classes."""

    targets = (LabelMap,)

    def check(self, request: Request) -> None:
        if request.options.positive or request.options.by not in (None, "slide"):
            raise ScanshardError("--by and --positive are not for masks, which are scored by slide. Leave them out.")
        require_known_classes(request)

    def write(self, request: Request, predicted: Predicted) -> Results:
        options, names = request.options, request.members[0].schema.target.names
        gallery, paths, table, unscaled = Gallery(), {}, list[list[Any]](), []
        scores, groups = dict[str, list[ObjectScore]](), []
        for slide in predicted_slides(predicted):
            first, (width, height) = slide.tiles[0], slide.size
            has_truth, pixel = first.get("mask_pixels") is not None, first["pixel_area"] or np.prod(first["scale"])
            unscaled += [] if first["pixel_area"] else [slide.name]
            masks, truth = _whole_masks(slide, options.threshold)
            objects, own = {}, []
            for index in range(1, len(names)):
                found = Objects.of(masks.get(index, _NOTHING), height, width)
                objects[index] = found.only(found.areas * pixel >= (options.min_size or 0))
                true = truth.get(index, _NOTHING) if has_truth else None
                own.append(score_objects(objects[index], true, truth.get(UNANNOTATED), width))
            paths[slide.name] = f"{slide.stem}.geojson"
            features = _features(objects, names, first, pixel)
            storage.write_text(request.path(paths[slide.name]), feature_collection(features))
            table += _rows(slide, names[1:], own, pixel)
            picture = slide.write_overlay(request, _overlay(slide.picture(request), slide, objects, truth))
            gallery.add_scored(picture, slide.name, mean_of_known(each.dice for each in own))
            if has_truth:
                scores[slide.name] = own
                groups.append(first["group"])
        write_table(request.path(PREDICTIONS), ("id", "mask"), paths.items())
        write_table(request.path(STRUCTURES), ("id", "class", "unit", *_COLUMNS), table)
        warnings = list(class_warnings(request))
        if unscaled:
            warnings.append(
                f"These slides state no scale, so their areas and --min-size are in pixels: {some_of(unscaled)}."
            )
        if scores and (tiles := request.input.facts["tiles"]) in ("positive", "negative"):
            warnings.append(f"The dataset has only {tiles} tiles, so these scores are not those of whole slides.")
        key = colour_key(names) + (" The truth is outlined in blue." if scores else "")
        metrics = object_metrics(scores, names[1:], groups)
        by_class = class_table(metrics, predicted.rows, "slide", _NOTE, _MEASURES, _COUNTS)
        return Results(metrics, warnings, [*by_class, gallery.section("Slides", key, metrics)])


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
        if count > limits.MAX_RLE_RUNS:
            raise ScanshardError(
                f"The mask predicted for slide {slide.name} has over {limits.MAX_RLE_RUNS:,} runs, which is noise. "
                "Train for longer."
            )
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
