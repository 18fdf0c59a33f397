"""Leaves the program that calls Scanshard, such as a notebook, as it was found."""

import csv
import logging
import os
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from scanshard.support.messages import is_verbose

# tensorflow-tpu otherwise keeps every shard that it has read from GCS, up to 160 GiB. A shard is read once, in order.
GCS_READING = {"GCS_READ_CACHE_MAX_SIZE_MB": "0", "GCS_READ_CACHE_BLOCK_SIZE_MB": "64"}
_VARIABLES = (
    *("JAX_PLATFORMS", "KERAS_BACKEND", "TF_CPP_MIN_LOG_LEVEL", "TF_ENABLE_ONEDNN_OPTS", "XLA_FLAGS"),
    *GCS_READING,
)
# Real files break small rules all the time (RSNA's UIDs are not UIDs), and what matters is raised.
_QUIET_LEVELS = {"pydicom": logging.CRITICAL, "tifffile": logging.CRITICAL}
_ADJUSTED_LATER = ("apache_beam", "huggingface_hub", "tensorflow")  # loggers

_lock = threading.Lock()
_visit = ExitStack()
_guests = 0


@contextmanager
def process_settings() -> Iterator[None]:
    """Makes the process-wide settings that Scanshard needs, and undoes them when its last running call returns.

    Each public function that reads data or runs a model is decorated with it, and so is a worker's `run_task`.
    """
    global _guests
    with _lock:
        if not _guests:
            _arrive()
        _guests += 1
    try:
        yield
    finally:
        with _lock:
            _guests -= 1
            if not _guests:
                _visit.close()


def _arrive() -> None:
    _visit.callback(_restore_variables, {name: os.environ.get(name) for name in _VARIABLES}, "jax" in sys.modules)
    _visit.callback(csv.field_size_limit, csv.field_size_limit(sys.maxsize))  # a slide's RLE is one field
    # Some libraries draw random numbers, or give the root logger a handler, when they are imported.
    _visit.callback(random.setstate, random.getstate())
    _visit.callback(np.random.set_state, np.random.get_state())
    _visit.callback(setattr, logging.root, "handlers", logging.root.handlers[:])
    _visit.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", module=r"pydicom(\.|$)")
    for name in (*_QUIET_LEVELS, *_ADJUSTED_LATER):
        logger = logging.getLogger(name)
        _visit.callback(logger.setLevel, logger.level)
        if name in _QUIET_LEVELS and not is_verbose():
            logger.setLevel(_QUIET_LEVELS[name])


def _restore_variables(before: dict[str, str | None], had_jax: bool) -> None:
    if not had_jax and "jax" in sys.modules:  # it read the variable when TensorFlow or Keras imported it
        sys.modules["jax"].config.update("jax_platforms", before["JAX_PLATFORMS"])
    for name, value in before.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def on_leaving(undo: Callable[..., Any], *arguments: Any) -> None:
    """Calls `undo` when the last public function returns, if one is running."""
    with _lock:
        if _guests:
            _visit.callback(undo, *arguments)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Stands in for an attribute of a library that has no setting for what is needed."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
