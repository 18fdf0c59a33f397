"""Overlaps slow requests without reordering their results."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Argument = TypeVar("Argument")
Result = TypeVar("Result")


def map_ahead(function: Callable[[Argument], Result], arguments: Iterable[Argument], ahead: int) -> Iterator[Result]:
    """Like `map`, with at most `ahead` calls running or waiting to be collected."""
    if ahead <= 1:
        yield from map(function, arguments)
        return
    pool, pending, waits = ThreadPoolExecutor(ahead), deque[Future[Result]](), True
    try:
        for argument in arguments:
            pending.append(pool.submit(function, argument))
            if len(pending) >= ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except GeneratorExit:
        # The garbage collector may close this inside a thread that is starting, where joining another one deadlocks.
        waits = False
        raise
    finally:
        pool.shutdown(waits)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
