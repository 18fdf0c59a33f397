"""Shows how far a stage has come: as a bar in a terminal or a notebook, and otherwise as a line now and then."""

import json
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from scanshard.support.host import on_leaving
from scanshard.support.messages import duration, log
from scanshard.support.notebook import Bar, in_notebook

RELAY_VARIABLE = "SCANSHARD_RELAY_PROGRESS"  # tells a step of `run` to hand its progress to that process
_RELAYED = "scanshard progress "
_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_DRAWINGS = 10, 0.25

Update = Callable[[int], None]

_notebook_bars: list[Bar] = []  # the one of the public call that is running


@contextmanager
def progress(title: str, total: int, unit: str) -> Iterator[Update]:
    """Yields a function to call with the amount done so far."""
    started = time.monotonic()

    def pace(done: int) -> str:
        return _pace(done, total, unit, time.monotonic() - started)

    if os.environ.get(RELAY_VARIABLE):
        _relay([title, total, unit, 0])
        yield _every(_SECONDS_BETWEEN_DRAWINGS, lambda done: _relay([title, total, unit, done]))
        _relay(None)
    elif not can_draw():
        yield _every(_SECONDS_BETWEEN_LINES, lambda done: log.info("%s: %s", title, pace(done)))
    elif in_notebook():
        bar = _notebook_bar()
        bar.show(title, 0, total, pace(0))
        try:
            yield _every(_SECONDS_BETWEEN_DRAWINGS, lambda done: bar.show(title, done, total, pace(done)))
        finally:
            bar.clear()
    else:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[pace]}")
        # Standard output is left alone, since `run` reads its steps' lines from there.
        with Progress(
            *columns, console=Console(stderr=True), transient=True, refresh_per_second=4, redirect_stdout=False
        ) as drawn:
            task = drawn.add_task(title, total=total, pace="")
            yield lambda done: drawn.update(task, completed=done, pace=pace(done))


def can_draw() -> bool:
    return log.isEnabledFor(logging.INFO) and (in_notebook() or sys.stderr.isatty())


class Relay(ExitStack):
    """Draws the progress that another process reports."""

    _stage: list[object] | None = None
    _update: Update

    def takes(self, line: str) -> bool:
        """Whether the line is such a report."""
        if not line.startswith(_RELAYED):
            return False
        report = json.loads(line.removeprefix(_RELAYED))
        if (stage := report and report[:3]) != self._stage:
            self.close()
            self._stage = stage
            if stage:
                self._update = self.enter_context(progress(*stage))
        if stage:
            self._update(report[3])
        return True


def _relay(report: list[object] | None) -> None:
    sys.stderr.write(f"{_RELAYED}{json.dumps(report)}\n")
    sys.stderr.flush()


def _notebook_bar() -> Bar:
    if not _notebook_bars:
        _notebook_bars.append(Bar())
        on_leaving(_notebook_bars.clear)
    return _notebook_bars[0]


def _every(seconds: float, show: Update) -> Update:
    last = time.monotonic()

    def update(done: int) -> None:
        nonlocal last
        if time.monotonic() - last >= seconds:
            last = time.monotonic()
            show(done)

    return update


def _pace(done: int, total: int, unit: str, seconds: float) -> str:
    count = f"{done:,} of {total:,} {unit}"
    if not done:
        return count
    rate = done / max(seconds, 1e-6)
    pace = f"{rate:,.1f}/s" if rate >= 1 else f"{duration(1 / rate)} each"
    return f"{count}, {pace}, {duration((total - done) / rate)} left"
