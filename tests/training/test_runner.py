"""How a `Runner` shares calls among its threads."""

import threading
from functools import partial

import pytest

from raddt_layer.ranks import Ranks
from raddt_layer.training.runner import Runner

PATIENCE = 30  # seconds, after which a deadlock fails the test


@pytest.mark.parametrize("n_jobs", [1, 2, 5])
@pytest.mark.parametrize("count", [0, 1, 7])
def test_results_come_in_the_order_of_the_calls(n_jobs, count):
    with Runner(Ranks(), n_jobs, progress=False) as runner:
        assert runner.call_all([partial(pow, i, 2) for i in range(count)]) == [i**2 for i in range(count)]


def test_calls_that_were_begun_run_meanwhile_and_do_not_hold_up_later_ones():
    started = threading.Event()
    released = threading.Event()

    def slow():
        started.set()
        return released.wait(PATIENCE)

    with Runner(Ranks(), 2, progress=False) as runner:
        finish = runner.begin([slow])
        assert started.wait(PATIENCE)
        assert runner.call_all([threading.get_ident] * 3) == [threading.get_ident()] * 3
        released.set()
        assert finish() == [True]


def test_an_error_on_another_thread_reaches_the_caller():
    started = threading.Event()

    def failing():
        started.set()
        raise OSError("unreadable")

    with Runner(Ranks(), 2, progress=False) as runner:
        finish = runner.begin([failing])
        assert started.wait(PATIENCE)
        with pytest.raises(OSError, match="unreadable"):
            finish()
