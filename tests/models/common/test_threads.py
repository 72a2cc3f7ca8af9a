import threading

import pytest

from offmap_models.common import threads


def test_results_keep_their_order_whichever_ends_first(monkeypatch):
    monkeypatch.setattr(threads, "THREADS", 2)
    second_done = threading.Event()

    def work(number):
        assert number or second_done.wait(30)
        second_done.set()
        return 10 * number

    assert threads.threaded(work, range(5), "counting") == [0, 10, 20, 30, 40]


def test_an_error_ends_the_work_of_the_other_threads(monkeypatch):
    monkeypatch.setattr(threads, "THREADS", 2)
    begun = threading.Event()

    def work(number):
        if number == 0 and begun.wait(30):
            raise ValueError("a bad log")
        begun.set()
        while True:
            threads.end_if_unwanted()

    with pytest.raises(ValueError, match="a bad log"):
        threads.threaded(work, range(9), "reading")
