"""Charts in one style, drawn without pyplot's global state."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from scanshard.reports.page import Picture

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#555555")  # safe for colour blindness
GREY = "#8795a4"
_STYLE: Any = {
    "axes.prop_cycle": matplotlib.cycler(color=COLOURS),  # type: ignore[attr-defined]
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "font.size": 9,
    "legend.frameon": False,
    "text.parse_math": False,  # a class may be called $x$
}


@dataclass
class Chart:
    axes: Any
    picture: Picture = Picture(b"", "")  # noqa: RUF009


@contextmanager
def chart(title: str, x: str = "", y: str = "", *, height: float = 3.0) -> Iterator[Chart]:
    """Draw on `axes` inside the block, and take `picture` after it."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure((4.2, height), dpi=150, layout="constrained")
        drawing = Chart(figure.add_subplot(title=title, xlabel=x, ylabel=y))
        yield drawing
        if len(drawing.axes.get_legend_handles_labels()[0]) > 1:
            drawing.axes.legend()
        content = io.BytesIO()
        figure.savefig(content, format="png")
    drawing.picture = Picture(content.getvalue(), title)


def curves(title: str, history: Sequence[Mapping[str, float]], columns: Mapping[str, str]) -> list[Picture]:
    """Columns of the history against the epoch, under their display names; nothing if it has none of them."""
    present = {column: name for column, name in columns.items() if any(column in row for row in history)}
    if not present:
        return []
    with chart(title, "epoch") as drawing:
        for column, name in present.items():
            rows = [row for row in history if column in row]
            marker = "o" if len(rows) < 15 else None
            drawing.axes.plot(
                [row["epoch"] for row in rows], [row[column] for row in rows], label=name, marker=marker, ms=3
            )
        drawing.axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        drawing.axes.set_ylim(bottom=0)
    return [drawing.picture]
