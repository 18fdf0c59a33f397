"""The sections of a prediction's report that show whole-slide masks."""

from collections.abc import Iterator

import numpy as np

from scanshard.feeding.preprocessing import ImagePreprocessing
from scanshard.formats.drawing import COLOUR_KEY, PREDICTED, TRUE, encoded, outlined
from scanshard.formats.resize import resize_smoothly
from scanshard.prediction.results import Results
from scanshard.results.reports.examples import Viewer
from scanshard.results.reports.metric_tables import HEADER, spelled_interval
from scanshard.results.reports.page import Picture, Section
from scanshard.shards.dataset import Dataset
from scanshard.support.messages import counted
from scanshard.tasks.intervals import middle, resampled_weights
from scanshard.training.card import ModelCard

_SHOWN = 6


def slide_sections(results: Results, card: ModelCard, dataset: Dataset | None) -> Iterator[Section]:
    scored = [slide for slide in results.slides if slide.dice is not None]
    if scored:
        scores = np.array([slide.dice for slide in scored])
        means = [
            np.average(scores, weights=weights)
            for weights in resampled_weights(np.array([slide.group for slide in scored]))
        ]
        row = (
            "mean Dice of slides",
            f"{scores.mean():.3f}",
            spelled_interval(middle(means)),
            f"{np.mean([slide.constant_dice for slide in scored]):.3f}",
        )
        beside = results.metrics.get("dice_with_truth")
        with_truth = (
            [] if beside is None else [("the same, of slides whose truth is not empty", f"{beside:.3f}", "", "")]
        )
        yield Section(
            "Metrics",
            f"{counted(len(scored), 'slide')} of {counted(results.metrics['groups'], 'donor')}. The interval "
            "resamples whole donors. The baseline is the better of marking everything and nothing.",
            [HEADER, row, *with_truth],
        )
    overlays = [
        Picture(slide.overlay, slide.id, slide.id + ("" if slide.dice is None else f": Dice {slide.dice:.3f}"))
        for slide in sorted(results.slides, key=lambda slide: slide.dice or 0)[: 4 * _SHOWN]
    ]
    yield Section("Slides, the worst first", COLOUR_KEY, pictures=overlays, layout="wide")
    if dataset and scored and results.tile_map and isinstance(card.preprocessing, ImagePreprocessing):
        viewer, pictures = Viewer(dataset, card.preprocessing), []
        positive = [tile for tile in results.rows.to_pylist() if tile["mask_pixels"]]
        positive.sort(key=lambda tile: -tile["mask_pixels"])  # from the fullest down, evenly
        for tile in positive[:: max(len(positive) // _SHOWN, 1)][:_SHOWN]:
            picture, mask = viewer.view(tile)
            assert mask is not None
            found = resize_smoothly(results.tile_map(tile), *mask.shape) > 127.5
            panels = picture, outlined(picture, mask, TRUE, 0.25), outlined(picture, found, PREDICTED, 0.25)
            gap = ((0, 0), (0, len(picture) // 32 + 1), (0, 0))
            strip = np.hstack([np.pad(panel, gap, constant_values=255) for panel in panels])
            pictures.append(Picture(encoded(strip, "PNG", 600), tile["id"], tile["id"]))
        yield Section("Tile, truth and prediction", pictures=pictures)
