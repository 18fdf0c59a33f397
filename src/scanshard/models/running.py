"""The one loop that runs a model over batches, for validation, prediction, embedding, pooling and explaining.

A model is any function of NumPy arrays, so nothing here knows the library behind it.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias, TypeVar

import numpy as np

from scanshard.support.threads import map_ahead, usable_cores

Arrays: TypeAlias = Any  # an array, or a dict or a list of such
Forward: TypeAlias = Callable[[Arrays], Arrays]  # from a batch of named inputs to a batch of named outputs
Item = TypeVar("Item")
Key = TypeVar("Key")

_MOST_THREADS = 16  # each holds a batch


def run_batches(
    forward: Forward, batches: Iterable[tuple[Sequence[Key], Arrays]], size: int
) -> Iterator[tuple[Key, Arrays]]:
    """Yields each key with the outputs of its row. A short batch is padded, so that only one shape is compiled."""
    for keys, batch in batches:
        if len(keys) < size:
            batch = _each(lambda values: values[np.arange(size).clip(max=len(values) - 1)], batch)
        yield from zip(keys, _rows(forward(batch)), strict=False)


def run_model(
    forward: Forward,
    items: Iterable[Item],
    inputs_of: Callable[[Item], Arrays],
    size: int,
    *,
    ahead: bool = False,
    pads: bool = True,
) -> Iterator[tuple[Item, Arrays]]:
    """Yields each item with its outputs, in order. With `ahead`, other threads make batches while the model runs."""

    def made(some: list[Item]) -> tuple[list[Item], Arrays]:
        return some, stacked(list(map(inputs_of, some)))

    groups = batched(items, size)
    first = list(itertools.islice(groups, 1))
    ahead = ahead and bool(first) and len(first[0]) == size  # a short batch is the only one, and needs no threads
    batches = map_ahead(made, itertools.chain(first, groups), min(usable_cores(), _MOST_THREADS) if ahead else 1)
    return run_batches(forward, one_ahead(batches) if ahead else batches, size if pads else 1)


def together(forwards: Sequence[Forward]) -> Forward:
    """Joins models into one that takes a list of their inputs, and gives a list of their outputs."""
    return lambda batch: [forward(own) for forward, own in zip(forwards, batch, strict=True)]


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, size)), [])


def stacked(examples: Sequence[Arrays]) -> Arrays:
    return _each(lambda *values: np.stack(values), *examples)


def _each(function: Callable[..., Any], first: Arrays, *others: Arrays) -> Arrays:
    """Applies a function to the arrays that stand in the same place."""
    if isinstance(first, dict):
        return {name: _each(function, first[name], *(other[name] for other in others)) for name in first}
    if isinstance(first, list):
        return [_each(function, *own) for own in zip(first, *others, strict=True)]
    return function(first, *others)


def _rows(batch: Arrays) -> Iterable[Arrays]:
    if isinstance(batch, dict):
        return (dict(zip(batch, row, strict=True)) for row in _rows(list(batch.values())))
    return map(list, zip(*map(_rows, batch), strict=True)) if isinstance(batch, list) else batch


def one_ahead(batches: Iterator[Any]) -> Iterator[Any]:
    """Takes the next batch on another thread while this one is used. Merely listing its items may read files."""
    pool = ThreadPoolExecutor(1)
    try:
        coming = pool.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = pool.submit(next, batches, None)
            yield batch
    finally:
        pool.shutdown(wait=False)  # the garbage collector may close this where joining a thread deadlocks
