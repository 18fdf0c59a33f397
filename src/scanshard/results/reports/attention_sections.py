"""The sections of a report that show where a model looked: heat maps, and the records with the most attention."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scanshard.formats.drawing import encoded
from scanshard.formats.resize import resize_smoothly
from scanshard.prediction.explaining import Explanation
from scanshard.results.base import Request
from scanshard.results.reports.examples import example_section, short
from scanshard.results.reports.page import Picture, Section
from scanshard.results.scored import Scored, ScoredUnits
from scanshard.tasks.extreme_examples import Selection

_SIDE = 200
_MOST_MAPS = 5  # of one image
_FULL_HEAT = 2.0  # the least change of a logit that gets the full colour, so that a faint map looks faint
_OPACITY = 0.7
_FOR, _AGAINST = (255, 40, 0), (0, 110, 255)
_UNITS_SHOWN, _RECORDS_SHOWN = 3, 5
_HEAT_KEY = (
    "Each part of the image was covered in turn. Red is where that lowered the score under the picture, and so is "
    "evidence for it. Blue is evidence against it. The number is the largest fall of the logit; random weights "
    "seldom give more than 1."
)


def heat_sections(
    names: Sequence[str], selections: Sequence[Selection], explained: Iterator[tuple[str, Explanation]]
) -> Iterator[Section]:
    """A section for each image: the image itself, and a map for each class, or for those that matter of many."""
    note = _HEAT_KEY
    for selection in selections:
        for facts, (id, own) in zip(selection.facts, explained, strict=False):
            said = " ".join(facts.values()).replace(",", " ")
            shown = sorted(range(len(names)), key=lambda at: (f" {names[at]} " not in f" {said} ", -own.heat[at].max()))
            caption = "\n".join(f"{name}: {value}" for name, value in facts.items())
            pictures = [Picture(_drawn(own, None), id, caption)] + [
                Picture(
                    _drawn(own, own.heat[at]),
                    f"{id}: {names[at]}",
                    f"for {names[at]}: {max(own.heat[at].max(), 0):.2f}",
                )
                for at in sorted(shown[:_MOST_MAPS])
            ]
            yield Section(f"{selection.heading}: {short(id, 60)}", note, pictures=pictures, layout="gallery")
            note = ""


def _drawn(explanation: Explanation, heat: NDArray[Any] | None) -> bytes:
    height, width = (max(round(side * _SIDE / max(explanation.picture.shape)), 1) for side in explanation.picture.shape)
    picture = np.repeat(resize_smoothly(explanation.picture.astype(np.float32), height, width)[..., None] * 255, 3, 2)
    if heat is not None:
        scaled = heat / max(np.abs(explanation.heat).max(), _FULL_HEAT)
        values = resize_smoothly(scaled.astype(np.float32), height, width)[..., None]
        picture += _OPACITY * np.abs(values) * (np.where(values > 0, _FOR, _AGAINST) - picture)
    return encoded(picture.clip(0, 255).astype(np.uint8))


def attention_sections(request: Request, records: Scored, units: ScoredUnits | None) -> Iterator[Section]:
    """For a few units, the records with the most attention. Those of raw input are only named."""
    if units is None or (attention := units.attention) is None:
        return
    for selection in units.scored.selections():
        for unit, facts in zip(selection.rows[:_UNITS_SHOWN], selection.facts, strict=False):
            own = np.flatnonzero(units.members.numbers == unit)
            most = own[np.argsort(-attention[own], kind="stable")[:_RECORDS_SHOWN]]
            rows, shares = records.rows.take(most).to_pylist(), [{"attention": f"{attention[at]:.1%}"} for at in most]
            first = short(records.rows["id"][own[0]].as_py(), 40)
            heading = f"Where it looked, {selection.heading.lower()}: the {units.scored.unit} that holds {first}"
            note = "; ".join([f"{len(own):,} records", *(f"{name}: {value}" for name, value in facts.items())]) + "."
            if dataset := request.input.dataset:
                yield example_section(heading, note, dataset, request.members[0].card.preprocessing, rows, shares)
            else:
                table = [(row["id"], share["attention"]) for row, share in zip(rows, shares, strict=True)]
                yield Section(heading, note, [("Id", "Attention"), *table])
