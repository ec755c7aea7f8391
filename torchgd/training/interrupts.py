"""Keep Ctrl-C from landing in the middle of an update."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class InterruptGuard:
    """A context in which Ctrl-C waits for the end, provided that `installed` is active."""

    def __init__(self) -> None:
        self._holding, self._waiting = False, False
        self._handler: Any = None

    def __enter__(self) -> None:
        self._holding = True

    def __exit__(self, *exception: object) -> None:
        self._holding = False
        if self._waiting:
            self._waiting = False
            self._handler(signal.SIGINT, None)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self._holding:
            self._waiting = True
        else:
            self._handler(number, frame)

    @contextmanager
    def installed(self) -> Iterator[None]:
        self._handler = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(self._handler):
            yield  # no exception can arrive here
            return
        signal.signal(signal.SIGINT, self._receive)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, self._handler)
