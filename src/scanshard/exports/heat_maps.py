"""For tiles whose slide has a label: the usual tables, and a heat map over each slide."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scanshard.exports import judging
from scanshard.exports.base import Request
from scanshard.exports.slide_pictures import Gallery, PredictedSlide, predicted_slides
from scanshard.exports.tables import TableExporter
from scanshard.prediction.mask_maps import MaskMap
from scanshard.prediction.parts import Parts
from scanshard.prediction.results import Results
from scanshard.sources.base import Reject

_OPACITY = 0.55
_LUMINANCE = 0.299, 0.587, 0.114


class HeatMapExporter(TableExporter):
    """A heat map shows one output: the finding of two classes, or else the slide's highest."""

    def write(self, request: Request, parts: Parts, rows: pa.Table, rejects: Sequence[Reject]) -> Results:
        rows = rows.sort_by("id")
        places = rows.select(["map_file", "map_offset", "map_length"]).to_batches(2**16)
        own = (MaskMap.unpacked(parts.read_map(row)).predicted for batch in places for row in batch.to_pylist())
        outputs = np.array(list(own), np.float64)
        results = self.write_records(request, rows, outputs)
        task, decision = judging.record_task(request), judging.decision_for(request, "record")
        truth, form, are_numbers = (
            judging.truth_of(request, rows),
            request.input.schema.slide,
            task.name == "regression",
        )
        low, high = (outputs[:, 0].min(), outputs[:, 0].max()) if are_numbers else (0, 1)
        has_finding, gallery = task.name == "classify" and outputs.shape[1] == 2, Gallery(request.out)
        for slide in predicted_slides(rows, parts):
            values, first = outputs[slide.positions], truth[slide.positions[:1]]
            means = values.mean(axis=0, keepdims=True)
            shown = 0 if are_numbers else decision.positive if has_finding else int(means.argmax())
            caption, error = f": {task.target.names[shown]} {means[0, shown]:.3g}", -np.inf
            if task.target.is_known(first)[0]:
                caption += f"; true: {task.target.spell(first[0])}"
                error = float(task.errors(first, means, decision)[0][0])
            picture = slide.picture(bool(form and form.is_dark))
            gallery.add(slide, _heated(picture, slide, (values[:, shown] - low) / (high - low or 1)), caption, -error)
        key = (
            f"Tiles run from blue at {low:.3g} to red at {high:.3g}, for the output whose mean stands under each slide."
        )
        return dataclasses.replace(results, overlays=gallery.overlays, overlay_key=key)


def _heated(picture: NDArray[np.uint8], slide: PredictedSlide, values: NDArray[np.float64]) -> NDArray[np.uint8]:
    """The tissue is shown in grey, so that its stain is not taken for heat."""
    from matplotlib import colormaps

    total, count = np.zeros((2, *picture.shape[:2]), np.float32)
    for tile, value in zip(slide.tiles, values, strict=True):
        left, top, right, bottom = slide.place_of(tile)
        total[top:bottom, left:right] += value
        count[top:bottom, left:right] += 1
    grey = np.repeat((picture @ np.array(_LUMINANCE, np.float32))[..., None], 3, axis=2)
    heat = colormaps["coolwarm"](total[count > 0] / count[count > 0], bytes=True)[:, :3]
    grey[count > 0] = grey[count > 0] * (1 - _OPACITY) + heat * _OPACITY
    return grey.astype(np.uint8)
