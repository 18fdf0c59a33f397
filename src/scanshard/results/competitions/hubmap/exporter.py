"""Writes and scores HuBMAP's whole-slide masks."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from scanshard.fields.mask import SLIDES, Mask
from scanshard.fields.schema import Schema
from scanshard.formats.drawing import PREDICTED, TRUE, encoded, outlined
from scanshard.formats.polygons import as_geojson
from scanshard.formats.runs import Runs
from scanshard.formats.tables import write_table
from scanshard.prediction.inputs import Input
from scanshard.prediction.parts import Parts
from scanshard.prediction.results import PREDICTIONS, SUBMISSION, Results, SlideResult
from scanshard.prediction.tile_maps import overlay_scale, tile_picture, tile_probabilities
from scanshard.results.competitions.hubmap.stitching import Tile, stitch
from scanshard.results.exports.base import Request
from scanshard.results.exports.submissions import require_same_ids
from scanshard.shards.drawings import SLIDES_FOLDER
from scanshard.sources.base import Reject
from scanshard.sources.hubmap_annotations import read_masks
from scanshard.support import storage
from scanshard.support.config.options import ScoreOptions
from scanshard.support.config.validation import flag, given
from scanshard.support.errors import ScanshardError, some_of
from scanshard.support.messages import log
from scanshard.support.progress import progress
from scanshard.support.threads import map_ahead
from scanshard.tasks.metrics import dice

_OUTLINED_RUNS = 2_000_000  # more than this is noise, which no viewer could open


class HubmapExporter:
    """Writes each slide's mask as a row of the submission, as GeoJSON outlines and as an overlay."""

    def takes(self, schema: Schema) -> bool:
        return isinstance(schema.target, Mask)

    def check(self, request: Request) -> None:
        asked = given(request.options)
        for name in ("by", "threshold", "positive"):
            if asked.get(name) not in (None, "slide"):
                raise ScanshardError(f"{flag(name)} is not for masks of the kind `hubmap`. Leave it out.")

    def needs_embeddings(self, request: Request) -> bool:
        return False

    def write(self, request: Request, parts: Parts, rows: pa.Table, rejects: Sequence[Reject]) -> Results:
        return write_masks(request.out, rows, parts, request.input)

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


def write_masks(out: str, rows: pa.Table, parts: Parts, input: Input) -> Results:
    slides = json.loads(input.attachment(SLIDES))
    tiles_of = defaultdict(list)
    for row in rows.sort_by("id").to_pylist():
        tiles_of[row["slide"]].append(row)
    tests = input.facts["test_slides"] if any(chunk.split == "test" for chunk in input.chunks) else []
    if blank := [id for id in tests if id not in tiles_of]:
        log.warning("These slides gave no tile, so their row in the submission is empty: %s.", some_of(blank))

    tile_rows: list[tuple[str, int, str]] = []
    submission, results = dict.fromkeys(tests, ""), []
    with progress("Stitching", len(tiles_of), "slides") as show:
        for done, (id, tiles) in enumerate(tiles_of.items(), start=1):
            height, width = slides[id]["height"], slides[id]["width"]
            runs = _stitched(id, tiles, parts, height, width)
            truth = None if slides[id]["rle"] is None else Runs.parse(slides[id]["rle"])
            submission[id], name = runs.text(), id.replace("/", "_")
            background = _survey_tiles(tiles, parts, height, width, tile_rows, storage.requests_ahead(out))
            overlay = _overlay(background, runs, truth, height, width)
            storage.write_bytes(storage.join(out, SLIDES_FOLDER, f"{name}.png"), encoded(overlay, "PNG"))
            if len(runs) <= _OUTLINED_RUNS:
                storage.write_text(
                    storage.join(out, SLIDES_FOLDER, f"{name}.geojson"), as_geojson(runs, height, width, "Predicted")
                )
            else:
                log.warning(
                    "Slide %s gets no GeoJSON: its mask has %s runs, which is noise. Train for longer.",
                    id,
                    f"{len(runs):,}",
                )
            score = None if truth is None else _slide_dice(truth, runs)
            constant = dice(truth.area, truth.area + height * width) if truth else 1.0
            results.append(SlideResult(id, tiles[0]["group"], score, constant, encoded(overlay, "JPEG", 1000)))
            show(done)
    write_table(storage.join(out, PREDICTIONS), ("id", "label", "probability"), tile_rows)
    write_table(storage.join(out, SUBMISSION), input.facts["submission_header"], submission.items())

    scores = {result.id: result.dice for result in results if result.dice is not None}
    warnings = []
    if scores and input.facts["tiles"] in ("positive", "negative"):
        warnings.append(f"The dataset has only {input.facts['tiles']} tiles, so this Dice is not that of whole slides.")
    metrics = _dice_metrics(scores, [id for id in scores if slides[id]["rle"]])
    if scores:
        metrics |= {"records": len(scores), "groups": len({each.group for each in results if each.dice is not None})}
    return Results(
        rows, metrics, warnings, slides=results, tile_map=lambda row: tile_probabilities(parts.read_map(row))
    )


def _stitched(id: str, tiles: Sequence[dict[str, Any]], parts: Parts, height: int, width: int) -> Runs:
    def read(row: dict[str, Any]) -> NDArray[np.uint8]:
        return tile_probabilities(parts.read_map(row))

    scale = tiles[0]["downscale"]
    placed = [Tile(row["x"] // scale, row["y"] // scale, partial(read, row)) for row in tiles]
    try:
        return stitch(placed, tiles[0]["width"], scale, height, width)
    except OverflowError as error:
        raise ScanshardError(
            f"The mask predicted for slide {id} has {error}, which is noise. Train for longer."
        ) from error


def _survey_tiles(
    tiles: Sequence[dict[str, Any]],
    parts: Parts,
    height: int,
    width: int,
    tile_rows: list[tuple[str, int, str]],
    ahead: int,
) -> Image.Image:
    """Adds each tile's highest probability to `tile_rows`, and returns a picture of the slide."""
    scale = overlay_scale(height, width)
    picture = Image.new("RGB", (-(-width // scale), -(-height // scale)), "white")
    contents: Iterator[bytes] = map_ahead(parts.read_map, tiles, ahead)
    for row, content in zip(tiles, contents, strict=True):
        highest = tile_probabilities(content).max() / 255
        tile_rows.append((row["id"], int(highest > 0.5), f"{highest:.4g}"))
        side = row["width"] * row["downscale"]
        left, top, right, bottom = (value // scale for value in (row["x"], row["y"], row["x"] + side, row["y"] + side))
        picture.paste(
            Image.fromarray(tile_picture(content)).resize((max(right - left, 1), max(bottom - top, 1))), (left, top)
        )
    return picture


def _overlay(
    background: Image.Image, predicted: Runs, truth: Runs | None, height: int, width: int
) -> NDArray[np.uint8]:
    scale, picture = overlay_scale(height, width), np.asarray(background)
    tall, wide = background.height * scale, background.width * scale
    for runs, colour, fill in ((predicted, PREDICTED, 0.25), (truth, TRUE, 0)):
        if runs is not None:
            strips = [
                runs.crop(height, x, 0, min(64 * scale, wide - x), tall).mask(tall, min(64 * scale, wide - x), scale)
                for x in range(0, wide, 64 * scale)
            ]
            picture = outlined(picture, np.hstack(strips), colour, fill)
    return picture
