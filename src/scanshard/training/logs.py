"""What a run writes as it goes: `history.csv`, TensorBoard's logs and the profiler's trace."""

import re
import tempfile
import time
from collections.abc import Sequence

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from scanshard.formats.tables import write_table
from scanshard.support import storage
from scanshard.support.errors import ScanshardError
from scanshard.support.messages import log
from scanshard.training.backends import Backend
from scanshard.training.folders import OUR_EVENTS


def write_history(path: str, history: Sequence[dict[str, float]]) -> None:
    columns = list(dict.fromkeys(key for row in history for key in row))
    rounded = [
        {key: value if isinstance(value, int) else f"{value:.6g}" for key, value in row.items()} for row in history
    ]
    write_table(path, columns, ([row.get(column, "") for column in columns] for row in rounded))


class Board:
    """TensorBoard's events. They are written here and copied over, so that one client does all storage."""

    def __init__(self, folder: str) -> None:
        self._folder, self._scratch = folder, tempfile.TemporaryDirectory()
        self._writer = EventFileWriter(self._scratch.name, filename_suffix=OUR_EVENTS)

    def add(self, row: dict[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=row[name]) for name in row if name not in ("epoch", "step")]
        self._writer.add_event(Event(wall_time=time.time(), step=int(row["epoch"]), summary=Summary(value=values)))
        self._writer.flush()
        storage.copy_folder(self._scratch.name, self._folder)

    def close(self) -> None:
        self._writer.close()
        self._scratch.cleanup()


class Tracer:
    """Traces the steps FIRST-LAST, counted from the start of this process's run."""

    def __init__(self, steps: str, available: int, backend: Backend, folder: str) -> None:
        match = re.fullmatch(r"\s*(\d+)\s*[-,:]\s*(\d+)\s*", steps)
        if not match or not 0 < int(match[1]) <= int(match[2]):
            raise ScanshardError(f"--profile-steps cannot be '{steps}'. Write FIRST-LAST, such as 10-20.")
        self._last = min(int(match[2]), available)
        self._first = min(int(match[1]), max(self._last - 1, 1))
        self._backend, self._folder = backend, folder
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._finished = False

    def before_steps(self, done: int, coming: int) -> None:
        if self._scratch and done >= self._last:
            self.close()
        elif not self._scratch and not self._finished and done + coming >= self._first:
            self._scratch = tempfile.TemporaryDirectory()
            self._backend.start_trace(self._scratch.name)

    def close(self) -> None:
        if self._scratch:
            self._backend.stop_trace()
            storage.copy_folder(self._scratch.name, self._folder)
            self._scratch.cleanup()
            self._scratch, self._finished = None, True
            log.info("Wrote a trace. Open it with: xprof --logdir %s", self._folder)
