"""Writes the objects that a model finds on each slide, and scores them by pixel and by object."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from scanshard.fields.label_map import UNANNOTATED
from scanshard.formats.drawing import TRUE, colour_key, colour_of
from scanshard.formats.polygons import feature_collection
from scanshard.formats.runs import Objects, Runs, runs_by_value
from scanshard.prediction.blending import blended, box_at, likeliest, ramp
from scanshard.results.base import Predicted, Request
from scanshard.results.files import STRUCTURES
from scanshard.results.masks import MaskExporter, WrittenMask
from scanshard.results.slides import PredictedSlide, predicted_slides
from scanshard.support import storage
from scanshard.support.errors import ScanshardError, some_of
from scanshard.tasks.mask_scores import measure_objects, score_objects

ByClass = dict[int, Runs]

_NOTHING = Runs.union([])
_MEASURES = {"dice": "Dice", "object_precision": "Precision", "object_recall": "Recall"}
_COUNTS = {"objects": "Objects", "true_objects": "True objects"}


class SlideMaskExporter(MaskExporter):
    """GeoJSON and an overlay for each slide, and a row for each of its classes."""

    case = "slide"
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
        options, names = predicted.options, predicted.members[0].schema.target.names
        unscaled, is_scored = [], False
        for slide in predicted_slides(predicted):
            first, (width, height) = slide.tiles[0], slide.size
            has_truth = first.get("mask_pixels") is not None
            pixel = float(first["pixel_area"] or np.prod(first["scale"]))
            unscaled += [] if first["pixel_area"] else [slide.name]
            is_scored |= has_truth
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
            path, unit = f"{slide.stem}.geojson", "um2" if first["pixel_area"] else "pixels"
            storage.write_text(predicted.path(path), feature_collection(_features(objects, names, first, pixel)))
            cells = [(unit, *own.cells(pixel)) for own in scores]
            yield WrittenMask(slide.name, path, first["group"], scores, cells, slide.write_overlay(picture))
        if unscaled:
            warnings.append(
                f"These slides state no scale, so their areas and --min-size are in pixels: {some_of(unscaled)}."
            )
        if is_scored and (tiles := predicted.input.facts["tiles"]) in ("positive", "negative"):
            warnings.append(f"The dataset has only {tiles} tiles, so these scores are not those of whole slides.")

    def key(self, names: Sequence[str], is_scored: bool) -> str:
        return colour_key(names) + (" The truth is outlined in blue." if is_scored else "")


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
