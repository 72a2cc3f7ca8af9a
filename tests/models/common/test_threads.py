import threading

import numpy as np
import pytest

from offmap_models.common import threads
from offmap_models.logs.temp_arrays import TempArrays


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


def test_threads_that_read_one_temporary_file_each_get_their_own_rows(monkeypatch):
    monkeypatch.setattr(threads, "THREADS", 4)
    disk = TempArrays()
    tickets = [disk.put(np.full(5000, number)) for number in range(8)]

    def read(number):
        parts = (disk.get(tickets[number]) if number % 2 else disk.take(tickets[number], slice(9)) for _ in range(500))
        return {value for part in parts for value in np.unique(part).tolist()}

    assert threads.threaded(read, range(8), "reading") == [{number} for number in range(8)]


def test_reading_ahead_keeps_the_order_and_takes_only_a_few_items():
    items = iter(range(100))
    results = threads.ahead(lambda number: -number, items, 3)
    assert [next(results), next(results)] == [0, -1]
    assert next(items) == 5
