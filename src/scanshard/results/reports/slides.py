"""The sections of a prediction's report that score HuBMAP's masks, and show some of its tiles."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from scanshard.feeding.images import ImagePreprocessing
from scanshard.formats.drawing import PREDICTED, TRUE, encoded, outlined
from scanshard.formats.resize import resize_smoothly
from scanshard.results.base import Predicted, Request
from scanshard.results.reports.metric_tables import HEADER, spelled_interval
from scanshard.results.reports.page import Picture, Section
from scanshard.support.messages import counted
from scanshard.tasks.intervals import middle, resampled_weights

_SHOWN = 6


class SlideScore(NamedTuple):
    """One slide's Dice."""

    group: str
    dice: float
    constant_dice: float  # of marking everything or nothing, whichever is better


def dice_section(scores: Sequence[SlideScore], metrics: Mapping[str, Any]) -> Section:
    groups, dice, constant = map(np.array, zip(*scores, strict=True))
    ends = middle(np.average(dice, weights=weights) for weights in resampled_weights(groups))
    table = [HEADER, ("mean Dice of slides", f"{dice.mean():.3f}", spelled_interval(ends), f"{constant.mean():.3f}")]
    if "dice_with_truth" in metrics:
        table.append(("the same, of slides whose truth is not empty", f"{metrics['dice_with_truth']:.3f}", "", ""))
    note = (
        f"{counted(len(scores), 'slide')} of {counted(metrics['groups'], 'donor')}. The interval resamples whole "
        "donors. The baseline is the better of marking everything and nothing."
    )
    return Section("Metrics", note, table)


def tile_section(request: Request, predicted: Predicted) -> Iterator[Section]:
    if not (dataset := request.input.dataset):
        return
    form, pictures = cast(ImagePreprocessing, request.members[0].card.preprocessing), []
    positive = [tile for tile in predicted.rows.to_pylist() if tile["mask_pixels"]]
    positive.sort(key=lambda tile: -tile["mask_pixels"])  # from the fullest down, evenly
    tiles = positive[:: max(len(positive) // _SHOWN, 1)][:_SHOWN]
    for tile, (picture, mask) in zip(tiles, form.pictures(dataset, tiles), strict=True):
        found = resize_smoothly(predicted.parts.read_map(tile)["predicted"][0], *mask.shape) > 127.5
        panels = picture, outlined(picture, mask, TRUE, 0.25), outlined(picture, found, PREDICTED, 0.25)
        gap = ((0, 0), (0, len(picture) // 32 + 1), (0, 0))
        strip = np.hstack([np.pad(panel, gap, constant_values=255) for panel in panels])
        pictures.append(Picture(encoded(strip, "PNG", 600), tile["id"], tile["id"]))
    yield Section("Tile, truth and prediction", pictures=pictures)
