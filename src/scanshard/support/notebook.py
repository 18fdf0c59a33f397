"""Support for Jupyter kernels: a progress bar, and results that display themselves."""

import html
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


def in_notebook() -> bool:
    """Jupyter, Kaggle and Colab all run IPython with a kernel. Its terminal has none."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_shell is not None and getattr(get_shell(), "kernel", None) is not None


class Bar:
    """One output of the cell, in plain HTML so that it needs no widgets. Each stage of a call draws over it."""

    def __init__(self) -> None:
        self._handle = sys.modules["IPython"].display.display({"text/plain": ""}, raw=True, display_id=True)

    def show(self, title: str, done: int, total: int, pace: str) -> None:
        bar = f'<progress value="{done}" max="{max(total, 1)}" style="width: 18em; vertical-align: middle"></progress>'
        self._draw(f"{title}: {pace}", f"<b>{html.escape(title)}</b> {bar} {html.escape(pace)}")

    def clear(self) -> None:
        self._draw("", "")

    def _draw(self, text: str, page: str) -> None:
        self._handle.update({"text/plain": text, "text/html": page}, raw=True)


@dataclass(frozen=True)
class NotebookView:
    """A result's summary, and a function that makes or reads its report. Neither counts when results are compared."""

    summary: str = field(default="", compare=False)
    report: Callable[[], str | None] | None = field(default=None, compare=False)

    def html(self) -> str | None:
        if not self.summary:
            return None
        summary = f'<pre style="white-space: pre-wrap">{html.escape(self.summary)}</pre>'
        page = self.report() if self.report else None
        if not page:
            return summary
        # The frame keeps the report's styles out of the notebook, and works where the browser cannot reach the file.
        frame = f'<iframe srcdoc="{html.escape(page)}" sandbox style="width: 100%; height: 40em; border: 0"></iframe>'
        return f"{summary}<details open><summary>Report</summary>{frame}</details>"


class Displayed:
    """A base class for results that a notebook shows as a summary. IPython calls its methods on a cell's last value."""

    _display: NotebookView

    def _repr_html_(self) -> str | None:
        return self._display.html()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self._display.summary or repr(self))
