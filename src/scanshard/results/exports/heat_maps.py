"""For tiles whose slide has a label: the usual tables, and a heat map over each slide."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from scanshard.feeding.preprocessing import LUMINANCE
from scanshard.prediction.mask_maps import MaskMap
from scanshard.prediction.parts import MAP_COLUMNS, Parts
from scanshard.prediction.results import Results
from scanshard.results.exports import match_truth
from scanshard.results.exports.base import Request
from scanshard.results.exports.slide_pictures import Gallery, PredictedSlide, predicted_slides
from scanshard.results.exports.tables import TableExporter
from scanshard.sources.base import Reject
from scanshard.tasks.base import Decision, Outputs, Task
from scanshard.tasks.classification import MEANS_NO_FINDING

_OPACITY = 0.55


class HeatMapExporter(TableExporter):
    """Writes the tables, and a heat map over each slide.

    A map shows one output: the finding if there is one, or else the slide's highest. For a model that pools, it shows
    the attention instead.
    """

    def outputs_in(self, parts: Parts, rows: pa.Table) -> Outputs:
        places = rows.select(MAP_COLUMNS).to_batches(2**16)
        own = (MaskMap.unpacked(parts.read_map(row)).predicted for batch in places for row in batch.to_pylist())
        return np.array(list(own), np.float64)

    def write(self, request: Request, parts: Parts, rows: pa.Table, rejects: Sequence[Reject]) -> Results:
        results = self.write_tables(request, parts, rows.sort_by("id"))
        assert results.outputs is not None
        rows, outputs, attention = results.rows, results.outputs, results.attention
        task, decision = match_truth.record_task(request), match_truth.decision_for(request, "record")
        truth, form = match_truth.truth_of(request, rows), request.input.schema.slide
        titles, heats = _shown(task, outputs, decision)
        low, high = (heats.min(), heats.max()) if task.name == "regression" else (0, 1)
        gallery = Gallery(request.out)
        for slide in predicted_slides(rows, parts):
            at, first = slide.positions, truth[slide.positions[:1]]
            answer = (
                attention.outputs[attention.units[at[:1]]] if attention else outputs[at].mean(axis=0, keepdims=True)
            )
            answers = _shown(task, answer, decision)[1][0]
            shown = int(answers.argmax())
            caption, error = f": {titles[shown]} {answers[shown]:.3g}", -np.inf
            if task.target.is_known(first)[0]:
                caption += f"; true: {task.target.spell(first[0])}"
                error = float(task.errors(first, answer, decision)[0][0])
            values, title = (
                (heats[at, shown] - low) / (high - low or 1),
                f"{titles[shown]}: blue {low:.3g}, red {high:.3g}",
            )
            if attention:
                most = attention.shown[at].max()
                values, title = attention.shown[at] / (most or 1), f"attention: blue 0, red {most:.1%}"
            picture = _heated(slide.picture(bool(form and form.is_dark)), slide, values)
            gallery.add(slide, _with_key(picture, title), caption, -error)
        under = "the pooled answer" if attention else "the mean of that over the slide's tiles"
        key = f"Each picture says what its colours show. Under it stands {under}."
        return dataclasses.replace(results, overlays=gallery.overlays, overlay_key=key)


def _shown(task: Task, outputs: NDArray[np.float64], decision: Decision) -> tuple[Sequence[str], NDArray[np.float64]]:
    """Returns the titles that a map can have, and each tile's value for them. A high value always means a finding."""
    names = task.target.names
    if task.name == "regression":
        return names[:1], outputs[:, :1]
    if task.name == "classify" and outputs.shape[1] == 1:  # the probability of the second of two classes
        return [names[decision.positive]], outputs if decision.positive else 1 - outputs
    healthy = [at for at, name in enumerate(names) if MEANS_NO_FINDING.fullmatch(name)]
    if task.name == "classify" and len(healthy) == 1:
        return [f"not {names[healthy[0]]}"], 1 - outputs[:, healthy]
    return names, outputs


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
