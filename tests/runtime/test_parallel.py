import gc
import time

import pytest

from torchgd.runtime import parallel
from torchgd.runtime.parallel import map_on_threads, read_ahead


def test_reading_ahead_that_is_left_to_the_garbage_collector_still_closes_its_source():
    closed = []

    def items():
        try:
            yield from range(1, 9)
        finally:
            closed.append(True)

    class Delay:
        def __del__(self):
            time.sleep(0.1)  # lets the reader's thread see that its executor is gone, if it is

    source = items()
    cycle = [Delay(), read_ahead(source, patience=1)]
    next(cycle[1])
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert closed


def test_closing_a_deep_reader_drops_what_it_has_not_begun():
    made = []

    def items():
        while True:
            made.append(time.sleep(0.05))
            yield True

    ahead = read_ahead(items(), depth=20)
    next(ahead)
    ahead.close()
    assert len(made) < 20


def test_a_map_on_threads_keeps_the_order_and_takes_few_items_ahead(monkeypatch):
    monkeypatch.setattr(parallel, "thread_count", lambda: 8)
    taken = []

    def items():
        for number in range(20):
            taken.append(number)
            yield number

    def task(number):
        time.sleep(0.01 if number % 3 == 0 else 0)
        if number == 12:
            raise ValueError("twelve")
        return -number

    results = map_on_threads(task, items(), most_threads=3)
    for number in range(12):
        assert (next(results), len(taken)) == (-number, number + 4)
    with pytest.raises(ValueError, match="twelve"):
        next(results)
