"""A lock on GCS: an object that its holder keeps rewriting, guarded by generation preconditions."""

import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from google.api_core.exceptions import NotFound, PreconditionFailed

from scanshard.support.errors import StorageError
from scanshard.support.messages import log

RENEW_SECONDS = 20.0
LEASE_SECONDS = 120.0
POLL_SECONDS = 1.0


class _Lease:
    def __init__(self, blob: Callable[[], Any], retry: Any) -> None:
        self._blob, self._retry = blob, retry
        self._holder = {"token": secrets.token_hex(8), "machine": _machine(), "process": os.getpid()}

    def claim(self, abandoned: int | None = None) -> bool:
        """Take or renew the lease, unless a live job holds it. `abandoned` is a generation known to be dead."""
        holder, generation = self._current()
        if holder and generation != abandoned and not self._is_ours(holder) and _is_alive(holder):
            return False
        content = json.dumps({**self._holder, "expires": time.time() + LEASE_SECONDS})
        try:
            self._blob().upload_from_string(content, if_generation_match=generation, retry=self._retry)
        except PreconditionFailed:
            # Either another job won, or our own first try landed and its answer was lost.
            return self._is_ours(self._current()[0])
        return True

    def outlast(self) -> bool:
        """Waits for a lease to expire, as that of a killed job does, and then takes it. Gives up if it is renewed."""
        holder, generation = self._current()
        if holder.get("machine") == _machine():  # its process can be seen to be alive
            return self.claim()
        log.info("Another job holds %s. Waiting to see whether it is still running.", self._blob().name)
        deadline = time.monotonic() + LEASE_SECONDS  # by our own clock, in case the holder's is wrong
        while (now := self._current())[1] == generation and time.monotonic() < deadline and _is_alive(holder):
            time.sleep(POLL_SECONDS)
        return self.claim(abandoned=generation) if now[1] in (0, generation) else False

    def release(self) -> None:
        holder, generation = self._current()
        if self._is_ours(holder):
            with suppress(NotFound, PreconditionFailed):
                self._blob().delete(if_generation_match=generation, retry=self._retry)

    def _is_ours(self, holder: dict[str, Any]) -> bool:
        return holder.get("token") == self._holder["token"]

    def _current(self) -> tuple[dict[str, Any], int]:
        blob = self._blob()
        try:
            blob.reload(retry=self._retry)
            generation = blob.generation
            # A folder copied from a disk brings an empty lock file along.
            return json.loads(blob.download_as_bytes(retry=self._retry) or "{}"), generation
        except NotFound:
            return {}, 0


@contextmanager
def hold_lease(
    blob: Callable[[], Any], retry: Any, explained: Callable[[], AbstractContextManager[None]]
) -> Iterator[bool]:
    lease = _Lease(blob, retry)
    with explained():
        acquired = lease.claim() or lease.outlast()
    if not acquired:
        yield False
        return

    done = threading.Event()

    def renew() -> None:
        while not done.wait(RENEW_SECONDS):
            with suppress(StorageError), explained():
                lease.claim()

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield True
    finally:
        done.set()
        renewer.join()
        with suppress(StorageError), explained():  # it expires by itself
            lease.release()


def _machine() -> str:
    """Returns a name for this machine or container, within which a process id is unique.

    Containers can share a host name, and a restarted one reuses its process ids. So the name includes the time at which
    process 1 started.
    """
    try:
        started = Path("/proc/1/stat").read_text().rpartition(")")[2].split()[19]
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')} {started}"
    except OSError:
        return socket.gethostname()


def _is_alive(holder: dict[str, Any]) -> bool:
    if holder["machine"] == _machine():
        try:
            os.kill(holder["process"], 0)  # signal 0 only asks whether it exists
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
    return time.time() < holder["expires"]
