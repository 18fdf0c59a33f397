"""For tiles whose slide has a label: the usual tables, and a heat map over each slide."""

import dataclasses

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from scanshard.feeding.arrays import LUMINANCE
from scanshard.results.base import Predicted, Request, Results
from scanshard.results.reports.masks import Gallery
from scanshard.results.slide_pictures import PredictedSlide, predicted_slides
from scanshard.results.tables import TableExporter, write_tables

_OPACITY = 0.55


class HeatMapExporter(TableExporter):
    """Writes the tables, and a heat map over each slide.

    A map shows one output: the finding if there is one, or else the slide's highest. For a model that pools, it shows
    the attention instead.
    """

    def write(self, request: Request, predicted: Predicted) -> Results:
        records, units, results = write_tables(request, predicted, predicted.parts.vectors(predicted.rows))
        task, decision, gallery = records.task, records.decision, Gallery()
        titles, heats = task.heats(records.outputs, decision)
        (low, high), under = task.heat_range(heats), "the mean of that over the slide's tiles"
        for slide in predicted_slides(predicted):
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
                under = "the pooled answer"
            picture = _with_key(_heated(slide.picture(request), slide, values), title)
            gallery.add(slide.write_overlay(request, picture), caption, -error)
        key = f"Each picture says what its colours show. Under it stands {under}."
        return dataclasses.replace(
            results, sections=[*results.sections, gallery.section("Slides", key, results.metrics)]
        )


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
    grey = np.repeat(picture @ np.array(LUMINANCE, np.float32), 3, axis=2)
    heat = colormaps["coolwarm"](total[count > 0] / count[count > 0], bytes=True)[:, :3]
    grey[count > 0] = grey[count > 0] * (1 - _OPACITY) + heat * _OPACITY
    return grey.astype(np.uint8)
