"""Say, once, that the program is compiling, if that takes long enough for someone to wonder.

The line is a warning of the logger "torchgd", and so goes to standard error unless logging is set up otherwise.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

PATIENCE = 2.0  # seconds of compiling, in all
MESSAGE = "torchgd is compiling for this machine. That takes some seconds, and the result is kept for later runs."


class Notice:
    """Counts the time spent inside `compiling`, which the compiler's lock lets one thread enter at a time."""

    def __init__(self, patience: float = PATIENCE) -> None:
        self._seconds_left = patience
        self._is_compiling = False
        self._is_given = False

    def _give(self) -> None:
        self._is_given = True
        logging.getLogger("torchgd").warning(MESSAGE)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        if self._is_given or self._is_compiling:  # one function is being compiled for another
            yield
            return
        timer = threading.Timer(self._seconds_left, self._give)
        timer.daemon = True
        start = monotonic()
        self._is_compiling = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            self._is_compiling = False
            self._seconds_left -= monotonic() - start
