"""Imports native libraries without their start-up chatter."""

import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from scanshard.support.console import is_verbose


def import_tensorflow() -> Any:
    if not is_verbose():
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with quietly():
        import tensorflow as tf
    if not is_verbose():
        tf.get_logger().setLevel(logging.ERROR)
    return tf


@contextmanager
def quietly() -> Iterator[None]:
    """Native code logs at start-up whatever its log level, straight to the file descriptor."""
    if is_verbose():
        yield
        return
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
            sink.seek(0)
            sys.stderr.writelines(line.decode() for line in sink if line.startswith(b"Warning: "))  # ours
