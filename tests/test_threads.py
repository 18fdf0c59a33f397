import threading

import pytest

from scanshard.support.threads import map_ahead


def test_closing_the_results_joins_no_thread():
    """The garbage collector may do it while it holds the lock that a join needs."""
    released, outcomes = threading.Event(), []
    results = map_ahead(lambda number: number and outcomes.append(released.wait(10)), range(2), 2)
    assert next(results) == 0
    results.close()
    assert not outcomes
    released.set()


def test_a_failure_is_raised_only_once_no_call_is_running():
    started, finished = threading.Event(), []

    def call(number):
        if number == 0:
            started.wait(10)
            raise ZeroDivisionError
        started.set()
        threading.Event().wait(0.1)
        finished.append(number)

    with pytest.raises(ZeroDivisionError):
        list(map_ahead(call, range(2), 2))
    assert finished == [1]
