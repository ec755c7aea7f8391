import gc
import time

from torchgd.runtime.parallel import read_ahead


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
