"""Guesses, for `init`, what is to be learnt from some slides, and at which scale."""

import math
import statistics
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from scanshard.cases.folders import hold_patients
from scanshard.cases.kinds.slides import header_of, pair_annotations
from scanshard.cases.label_suggestions import Suggestion, suggest_labels
from scanshard.formats.polygons import ring_area
from scanshard.formats.slides.formats import PHOTO_SUFFIX, open_pyramid
from scanshard.formats.slides.pyramid import Pyramid
from scanshard.sources.rows import Header
from scanshard.sources.slides.annotations import OUTLINES_SUFFIX, probe_outlines
from scanshard.sources.slides.slides import SLIDE_NAME, stem_of
from scanshard.support import storage
from scanshard.support.config.options import ConvertOptions
from scanshard.support.errors import RejectedInput, SkippedInput
from scanshard.support.storage.files import Files

_TRIED = 8
_OBJECT_SIDE, _MOST_DOWNSCALE = 20, 8  # a usual outline keeps so many pixels across
_USUAL_DOWNSCALE, _LABEL_MPP = 4, 0.5
_TILES_ACROSS = 4  # a slide, at least
_LEAST_TILE, _MOST_TILE = 64, 256
_TILES_SEEN, _LEAST_EPOCHS, _MOST_EPOCHS = 12_000, 10, 100


def suggest(kind: str, root: str, files: Files) -> Suggestion:
    pairing = pair_annotations(files.paths, root, None)
    images = [path for path, name in pairing.names.items() if name.role != "mask"]
    slides = list(filter(SLIDE_NAME.search, images)) or list(filter(PHOTO_SUFFIX.search, images))
    pyramids, drawn = _sample(root, slides), [path for masks in pairing.masks_of.values() for path in masks]
    scales = [max(own.mpp) for own in pyramids if own.mpp]
    mpp = max(scales) if scales and len(scales) == len(pyramids) else None
    sides = _object_sides(root, list(filter(OUTLINES_SUFFIX.search, drawn if slides else pairing.masks)))
    has_masks = bool(sides) or not all(map(OUTLINES_SUFFIX.search, drawn))
    if has_masks:
        fitting = statistics.median(sides) / _OBJECT_SIDE if sides else _USUAL_DOWNSCALE
        found, downscale = Suggestion({"task": "mask"}), min(2 ** int(math.log2(max(fitting, 1))), _MOST_DOWNSCALE)
    else:
        found, downscale = _labels(root, files, set(slides)), max(round(_LABEL_MPP / mpp), 1) if mpp else 1
    shortest = statistics.median([min(own.height, own.width) for own in pyramids] or [2**16])
    downscale = min(downscale, max(int(shortest // (2 * _LEAST_TILE)), 1))
    tile = min(max(2 ** round(math.log2(shortest / downscale / _TILES_ACROSS)), _LEAST_TILE), _MOST_TILE)
    overlap = 32 if has_masks else 0
    scale = (
        f"mpp: {mpp * downscale:.4g}  # microns a pixel" if mpp else f"downscale: {downscale}  # 1 is full resolution"
    )
    found.more = [scale, f"tile: {tile}"]
    if has_masks:
        found.more += [
            f"overlap: {overlap}",
            "# classes: Tumor,Stroma  # picks and merges; `scanshard inspect` lists them",
        ]
    if pyramids and not any(own.is_lossy for own in pyramids):
        found.more += ["encoding: packed  # lossless"]
    tiles = len(slides) * statistics.mean([own.height * own.width for own in pyramids] or [0])
    epochs = _TILES_SEEN * (downscale * (tile - overlap)) ** 2 / tiles if tiles else 0
    epochs = min(max(round(epochs), _LEAST_EPOCHS), _MOST_EPOCHS)
    found.train = [f"model: {'unet' if has_masks else 'cnn'}  # or a pretrained backbone", f"epochs: {epochs}"]
    return found


def _sample(root: str, slides: Sequence[str]) -> list[Pyramid]:
    found = []
    for path in slides[:: len(slides) // _TRIED + 1]:
        with suppress(RejectedInput, SkippedInput):
            found.append(open_pyramid([storage.join(root, path)]))
    return found


def _object_sides(root: str, paths: Sequence[str]) -> list[float]:
    sides = []
    for path in paths[:: len(paths) // _TRIED + 1]:
        with suppress(RejectedInput, SkippedInput):
            outlines = probe_outlines(storage.join(root, path))["outlines"]
            sides += [math.sqrt(ring_area(np.array(rings[0]))) for _, rings, _ in outlines if rings]
    return sides


def _labels(root: str, files: Files, slides: set[str]) -> Suggestion:
    def header(path: str) -> Header | None:
        return header_of(stem_of(path), {"copies": [path]}) if path in slides else None

    found = suggest_labels(root, files, header, hold_patients(ConvertOptions()))
    found.predict["by"] = "slide"
    return found
