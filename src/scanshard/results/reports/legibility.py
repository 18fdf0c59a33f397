"""Keeps a chart's labels from running into each other or off its edge, whatever names the user's data has."""

import itertools
from typing import Any

from matplotlib.ticker import MaxNLocator

_GAP = 4  # pixels between two labels
_SMALLEST_FONT = 5
_TITLE_WIDTH = 0.93  # of the chart's


def make_legible(figure: Any, axes: Any) -> None:
    if len(axes.get_legend_handles_labels()[0]) > 1:
        _add_legend(figure)
    for title in figure.texts:
        title.set_fontsize(
            title.get_fontsize() * min(1, _TITLE_WIDTH * figure.bbox.width / title.get_window_extent().width)
        )
    layout = figure.get_layout_engine()
    layout.execute(figure)
    if _collide(_shown_labels(axes.xaxis)):
        if isinstance(locator := axes.xaxis.get_major_locator(), MaxNLocator):
            locator.set_params(nbins=3)
        else:
            axes.tick_params("x", rotation=90)
        layout.execute(figure)
    figure.set_layout_engine(None)  # or saving would draw and arrange everything twice more
    for texts in (_shown_labels(axes.xaxis), _shown_labels(axes.yaxis), list(axes.texts)):
        while _collide(texts) and texts[0].get_fontsize() > _SMALLEST_FONT:
            for text in texts:
                text.set_fontsize(text.get_fontsize() - 1)


def _add_legend(figure: Any) -> None:
    for columns in (3, 2, 1):
        legend = figure.legend(loc="outside lower center", ncols=columns)  # inside, it would cover what it explains
        if columns == 1 or legend.get_window_extent().width <= figure.bbox.width:
            return
        legend.remove()


def _shown_labels(axis: Any) -> list[Any]:
    low, high = sorted(axis.get_view_interval())
    placed = zip(axis.get_majorticklocs(), axis.get_majorticklabels(), strict=False)
    return [label for place, label in placed if low <= place <= high and label.get_text()]


def _collide(texts: list[Any]) -> bool:
    boxes = [text.get_window_extent().padded(_GAP / 2) for text in texts]
    return any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))
