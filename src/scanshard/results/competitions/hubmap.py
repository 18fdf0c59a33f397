"""Writes and scores HuBMAP's whole-slide masks."""

import dataclasses
import itertools
import json
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.fields.mask import SLIDES, Mask
from scanshard.formats.drawing import COLOUR_KEY, PREDICTED, TRUE, outlined
from scanshard.formats.polygons import as_geojson
from scanshard.formats.runs import Runs
from scanshard.formats.tables import write_columns, write_table
from scanshard.results.base import Exporter, Predicted, Request, Results
from scanshard.results.competitions.hubmap_stitching import Tile, stitch
from scanshard.results.files import PREDICTIONS, SUBMISSION
from scanshard.results.reports.masks import Gallery
from scanshard.results.reports.slides import SlideScore, dice_section, tile_section
from scanshard.results.slide_pictures import PredictedSlide, predicted_slides
from scanshard.results.submissions import require_same_ids
from scanshard.shards.drawings import SLIDES_FOLDER
from scanshard.sources.hubmap import read_masks
from scanshard.support import storage
from scanshard.support.config.options import ScoreOptions
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.messages import log
from scanshard.tasks.metrics import dice

_OUTLINED_RUNS = 2_000_000  # more than this is noise, which no viewer could open


class HubmapExporter(Exporter):
    """Writes each slide's mask as a row of the submission, as GeoJSON outlines and as an overlay."""

    targets = (Mask,)

    def check(self, request: Request) -> None:
        super().check(request)
        request.refuse(("by", "threshold", "positive"), "masks of the kind `hubmap`", but="slide")

    def write(self, request: Request, predicted: Predicted) -> Results:
        input, rows, gallery = request.input, predicted.rows, Gallery()
        slides, names = json.loads(input.attachment(SLIDES)), rows["slide"].unique().to_pylist()
        tests = input.facts["test_slides"] if any(chunk.split == "test" for chunk in input.chunks) else []
        if blank := [id for id in tests if id not in names]:
            log.warning("These slides gave no tile, so their row in the submission is empty: %s.", some_of(blank))
        submission, highest, scores = dict.fromkeys([*tests, *names], ""), np.zeros(len(rows)), {}
        for slide in predicted_slides(predicted):
            id, (width, height) = slide.name, slide.size
            slide = dataclasses.replace(slide, stem=f"{SLIDES_FOLDER}/{id.replace('/', '_')}")
            runs, truth = (
                _stitched(slide, highest),
                None if slides[id]["rle"] is None else Runs.parse(slides[id]["rle"]),
            )
            submission[id] = runs.text()
            if len(runs) <= _OUTLINED_RUNS:
                storage.write_text(request.path(f"{slide.stem}.geojson"), as_geojson(runs, height, width, "Predicted"))
            else:
                count = f"{len(runs):,}"
                log.warning(
                    "Slide %s gets no GeoJSON: its mask has %s runs, which is noise. Train for longer.", id, count
                )
            if truth is not None:
                constant = dice(truth.area, truth.area + height * width) if truth else 1.0
                scores[id] = SlideScore(slide.tiles[0]["group"], _slide_dice(truth, runs), constant)
            picture = slide.write_overlay(request, _overlay(slide, slide.picture(request), runs, truth))
            gallery.add_scored(picture, id, scores[id].dice if id in scores else np.nan)
        answers = ("label", (highest > 0.5).astype(int).tolist()), ("probability", [f"{each:.4g}" for each in highest])
        write_columns(request.path(PREDICTIONS), ("id", rows["id"].to_pylist()), *answers)
        write_table(request.path(SUBMISSION), input.facts["submission_header"], submission.items())
        metrics = _dice_metrics(
            {id: own.dice for id, own in scores.items()}, [id for id in scores if slides[id]["rle"]]
        )
        if not scores:
            return Results({}, [], [gallery.section("Slides", COLOUR_KEY, metrics)])
        metrics |= {"records": len(scores), "groups": len({own.group for own in scores.values()})}
        warnings = []
        if (tiles := input.facts["tiles"]) in ("positive", "negative"):
            warnings.append(f"The dataset has only {tiles} tiles, so this Dice is not that of whole slides.")
        sections = dice_section(list(scores.values()), metrics), gallery.section("Slides", COLOUR_KEY, metrics)
        return Results(metrics, warnings, itertools.chain(sections, tile_section(request, predicted)))

    def score(self, truth: str, submission: str, options: ScoreOptions) -> dict[str, Any]:
        true, predicted = read_masks(truth), read_masks(submission)
        require_same_ids(true, predicted, truth, submission, options.partial)
        return _dice_metrics(
            {id: _slide_dice(true[id], runs) for id, runs in predicted.items()},
            [id for id in predicted if len(true[id])],
        )


def _slide_dice(truth: Runs, predicted: Runs) -> float:
    return dice(truth.overlap(predicted), truth.area + predicted.area)


def _dice_metrics(scores: dict[str, float], with_truth: Sequence[str]) -> dict[str, Any]:
    """Two empty masks score 1, so a model that finds nothing gets the share of empty slides as its mean."""
    if not scores:
        return {}
    found = {"dice": float(np.mean(list(scores.values()))), "dice_per_slide": scores}
    if 0 < len(with_truth) < len(scores):
        found["dice_with_truth"] = float(np.mean([scores[id] for id in with_truth]))
    return found


def _stitched(slide: PredictedSlide, highest: NDArray[np.float64]) -> Runs:
    """Also notes each tile's highest probability, at its row in `highest`."""

    def read(at: int, row: dict[str, Any]) -> NDArray[np.uint8]:
        (probabilities,) = slide.read(row)["predicted"]
        highest[at] = probabilities.max() / 255
        return probabilities

    scale, (width, height) = slide.tiles[0]["downscale"], slide.size
    rows = zip(slide.positions, slide.tiles, strict=True)
    placed = [Tile(row["x"] // scale, row["y"] // scale, partial(read, at, row)) for at, row in rows]
    try:
        return stitch(placed, slide.tiles[0]["width"], scale, height, width)
    except OverflowError as error:
        raise ScanshardError(
            f"The mask predicted for slide {slide.name} has {error}, which is noise. Train for longer."
        ) from error


def _overlay(
    slide: PredictedSlide, picture: NDArray[np.uint8], predicted: Runs, truth: Runs | None
) -> NDArray[np.uint8]:
    scale, height = slide.shrink, slide.size[1]
    tall, wide = len(picture) * scale, picture.shape[1] * scale
    for runs, colour, fill in ((predicted, PREDICTED, 0.25), (truth, TRUE, 0)):
        if runs is not None:
            strips = [
                runs.crop(height, x, 0, min(64 * scale, wide - x), tall).mask(tall, min(64 * scale, wide - x), scale)
                for x in range(0, wide, 64 * scale)
            ]
            picture = outlined(picture, np.hstack(strips), colour, fill)
    return picture
