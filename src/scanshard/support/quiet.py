"""Imports native libraries without their start-up chatter."""

import gc
import logging
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from scanshard.support.host import GCS_READING
from scanshard.support.memory import fewer_collections, own_process
from scanshard.support.messages import is_verbose

# A shell that waits for a line from us. If the pipe closes without one we have crashed, so it prints the held-back log.
_WITNESS = 'trap "" INT TERM; read -r _ || cat "$0" >&2; rm -f "$0"'
# TensorFlow and Keras import these wherever they are installed, for features that Scanshard does not use.
_UNUSED = ("IPython", "matplotlib", "pandas", "sklearn")


def import_tensorflow() -> Any:
    for name, value in GCS_READING.items():
        os.environ.setdefault(name, value)
    if platform.machine() == "x86_64":  # TensorFlow turns it on only for the newest CPUs, and older ones gain too
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    if not is_verbose():
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with quietly(), importing():
        import tensorflow as tf
    if not is_verbose():
        tf.get_logger().setLevel(logging.ERROR)
    return tf


@contextmanager
def importing() -> Iterator[None]:
    """Halves the time that a large library takes to import, in a process that is Scanshard's own."""
    unused = [*_UNUSED, *([] if os.environ.get("KERAS_BACKEND") == "jax" else ["jax"])]
    hidden = [name for name in unused if own_process.is_set() and name not in sys.modules]
    known = len(sys.modules)
    sys.modules.update(cast(Any, dict.fromkeys(hidden)))
    try:
        with fewer_collections():
            yield
    finally:
        for name in hidden:
            del sys.modules[name]
    if own_process.is_set() and len(sys.modules) > known:
        gc.freeze()  # or each later collection would search the library's million objects again


@contextmanager
def quietly() -> Iterator[None]:
    """Holds back standard error, where native libraries log at start-up whatever their log level."""
    if is_verbose() or os.getpid() == 1:  # a container ends with its first process, and leaves no witness
        yield
        return
    sys.stderr.flush()
    original = os.dup(2)
    with (
        tempfile.NamedTemporaryFile(delete=False) as sink,
        subprocess.Popen(["/bin/sh", "-c", _WITNESS, sink.name], stdin=subprocess.PIPE, stderr=original) as witness,
    ):
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
            witness.communicate(b"\n")
            sink.seek(0)
            sys.stderr.writelines(line.decode() for line in sink if line.startswith(b"Warning: "))  # ours
