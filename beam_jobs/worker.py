"""A process of the local pool: task files come in on standard input, and events go out as JSON lines."""

import json
import os
import queue
import sys
import threading
import traceback

from scanshard.shards.stages import run_task
from scanshard.support.errors import ScanshardError, one_line
from scanshard.support.memory import reuse_freed_memory
from scanshard.support.messages import is_verbose


def main() -> None:
    reuse_freed_memory()
    events = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a library's prints must not pass for events
    task_files: queue.SimpleQueue[str] = queue.SimpleQueue()
    current_input = "a task"

    def listen() -> None:
        for line in sys.stdin:
            task_files.put(json.loads(line))
        os._exit(0)  # the parent is gone, perhaps killed: stop writing before its rerun starts

    def send(event: str, detail: object) -> None:
        try:
            events.write(json.dumps([event, detail]) + "\n")
        except BrokenPipeError:
            os._exit(0)

    def announce(path: str) -> None:
        nonlocal current_input
        current_input = path
        send("reading", path)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            counts = run_task(task_files.get(), announce)
        except ScanshardError as error:
            send("failed", str(error))
        except Exception as error:
            if is_verbose():
                traceback.print_exc()
            cause = f"{type(error).__name__}: {one_line(error)}"
            send("failed", f"Converting {current_input} failed ({cause}). Move it away, or see more with --verbose.")
        else:
            send("done", counts)


if __name__ == "__main__":
    main()
