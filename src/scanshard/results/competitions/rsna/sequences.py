"""An exam's slices as one sequence of fixed length."""

from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scanshard.training.bags import in_order


def ordered_exams(rows: pa.Table) -> dict[str, list[int]]:
    """Each study's rows, in the order of its slices."""
    by_study = defaultdict(list)
    for row, study in enumerate(rows["study"].to_pylist()):
        by_study[study].append(row)
    return {study: in_order(rows, own) for study, own in sorted(by_study.items())}


def steps_of(slices: int, length: int) -> NDArray[np.int64]:
    """The step that each slice falls in. Neighbours share one only in an exam longer than `length`.

    >>> steps_of(2, 3).tolist(), steps_of(5, 3).tolist()
    ([0, 1], [0, 0, 1, 1, 2])
    """
    return np.arange(slices) * min(slices, length) // slices


def pooled(values: NDArray[Any], length: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The mean of each step's slices, padded with zeros, and how many slices each step has."""
    steps = steps_of(len(values), length)
    counts = np.bincount(steps, minlength=length).astype(np.float32)
    sums = np.zeros((length, values.shape[1]), np.float32)
    sums[: steps[-1] + 1] = np.add.reduceat(values, np.flatnonzero(np.diff(steps, prepend=-1)))
    return sums / np.maximum(counts, 1)[:, None], counts
