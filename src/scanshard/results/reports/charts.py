"""Charts in one style, drawn without pyplot's global state."""

import io
import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.style
from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator

from scanshard.results.reports.page import Picture
from scanshard.support.messages import short
from scanshard.tasks.charts import Chart

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#555555")  # safe for colour blindness
_STYLE: Any = {
    "axes.prop_cycle": matplotlib.cycler(color=_COLOURS),  # type: ignore[attr-defined]
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "same",
    "text.parse_math": False,  # a class may be called $x$
}
_TITLE_LENGTH = 40
_GAP = 4  # pixels between two labels
_SMALLEST_FONT = 5
_TITLE_WIDTH = 0.93  # of the chart's


def drawn(chart: Chart) -> Picture:
    # A notebook may have a style of its own, such as a dark one.
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|.* does not support .* natively")
        figure = Figure((4.2, chart.height), dpi=150, layout="constrained")
        FigureCanvasAgg(figure)  # which measures the labels
        figure.suptitle(short(chart.title, _TITLE_LENGTH), x=0.02, ha="left", size=11, weight="bold")
        axes = figure.add_subplot(xlabel=short(chart.x, _TITLE_LENGTH), ylabel=chart.y)
        chart.draw(axes)
        _make_legible(figure, axes)
        content = io.BytesIO()
        if _has_glyphs_for(figure):
            figure.savefig(content, format="png")
        else:  # the browser has fonts for every script, so it is given the text to draw
            figure.savefig(content, format="svg", metadata={"Date": None})
    return Picture(content.getvalue(), chart.title)


def _has_glyphs_for(figure: Figure) -> bool:
    known = font_manager.get_font(font_manager.findfont(font_manager.FontProperties())).get_charmap()
    return all(ord(letter) in known for text in figure.findobj(Text) for letter in text.get_text().replace("\n", ""))


def curves(title: str, history: Sequence[Mapping[str, float]], columns: Mapping[str, str]) -> list[Picture]:
    """Columns of the history against the epoch, under their display names. There is no chart if nothing changes."""
    present = {column: name for column, name in columns.items() if any(column in row for row in history)}
    if not any(len({row[column] for row in history if column in row}) > 1 for column in present):
        return []

    def draw(axes: Any) -> None:
        for column, name in present.items():
            epochs, values = zip(*((row["epoch"], row[column]) for row in history if column in row), strict=True)
            axes.plot(epochs, values, label=name, marker="o" if len(epochs) < 15 else None, ms=3)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set_ylim(bottom=min(0, *(row.get(column, 0) for row in history for column in present)))

    return [drawn(Chart(title, "epoch", "", draw))]


def _make_legible(figure: Any, axes: Any) -> None:
    """Keeps labels from running into each other or off the edge, whatever names the user's data has."""
    if len(axes.get_legend_handles_labels()[0]) > 1:
        _add_legend(figure)
    for title in figure.texts:
        room = _TITLE_WIDTH * figure.bbox.width / title.get_window_extent().width
        title.set_fontsize(title.get_fontsize() * min(1, room))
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
