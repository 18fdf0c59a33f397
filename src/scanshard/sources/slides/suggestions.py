"""Guesses, for `init`, what is to be learnt from some slides, and at which scale."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from scanshard.formats.polygons import ring_area
from scanshard.formats.slides.formats import PHOTO_SUFFIX, open_pyramid
from scanshard.formats.slides.pyramid import Pyramid
from scanshard.sources.labelling.files import read_folders
from scanshard.sources.labelling.suggestions import Suggestion, suggest_for_files
from scanshard.sources.slides.finding import SLIDE_NAME, pair_annotations, stem_of
from scanshard.sources.slides.labels import header_of
from scanshard.sources.slides.probing import OUTLINES_SUFFIX, probe_outlines
from scanshard.support import storage
from scanshard.support.errors import RejectedInput, SkippedInput
from scanshard.support.messages import log
from scanshard.support.storage import FileInfo

_TRIED = 8
_OBJECT_SIDE, _MOST_DOWNSCALE = 20, 8  # a usual outline keeps so many pixels across
_USUAL_DOWNSCALE, _LABEL_MPP = 4, 0.5
_TILES_ACROSS = 4  # a slide, at least
_LEAST_TILE, _MOST_TILE = 64, 256
_TILES_SEEN, _LEAST_EPOCHS, _MOST_EPOCHS = 12_000, 10, 100


def suggest_slides(root: str, files: Sequence[FileInfo]) -> Suggestion:
    paths = [file.path for file in files]
    pairing = pair_annotations(paths, root, None)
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
        found, downscale = _labels(root, paths, slides), max(round(_LABEL_MPP / mpp), 1) if mpp else 1
    shortest = statistics.median([min(own.height, own.width) for own in pyramids] or [2**16])
    downscale = min(downscale, max(int(shortest // (2 * _LEAST_TILE)), 1))
    tile = min(max(2 ** round(math.log2(shortest / downscale / _TILES_ACROSS)), _LEAST_TILE), _MOST_TILE)
    overlap = 32 if has_masks else 0
    scale = (
        f"mpp: {mpp * downscale:.4g}  # microns a pixel" if mpp else f"downscale: {downscale}  # 1 is full resolution"
    )
    found.more = [scale, f"tile: {tile}", *[f"overlap: {overlap}"] * has_masks]
    found.more += ["# classes: Tumor,Stroma  # picks and merges; `scanshard inspect` lists them"] * has_masks
    found.more += ["encoding: packed  # lossless"] * (bool(pyramids) and not any(own.is_lossy for own in pyramids))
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


def _labels(root: str, paths: Sequence[str], slides: Sequence[str]) -> Suggestion:
    folders = Counter(read_folders(slides)[1].values())
    headers = {path: header_of(stem_of(path), {}) for path in paths}
    found = suggest_for_files(root, headers, 1 < len(folders) <= folders.total() / 2)
    if not found.convert:
        log.warning(
            "%s holds no annotations and no table of labels. Training needs them: set `masks` or `labels`.", root
        )
        found.convert["labels"] = None
    found.predict["by"] = "slide"
    return found
