"""Keep Ctrl-C from landing in the middle of an update."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


@contextmanager
def interrupted_by(event: threading.Event) -> Iterator[None]:
    """Ctrl-C reaches the main thread alone. Within this, the event interrupts a fit likewise, and ends the block."""
    token = _cancelled.set(event)
    try:
        yield
    except KeyboardInterrupt:
        if not event.is_set():
            raise
    finally:
        _cancelled.reset(token)


class InterruptGuard:
    """A context that defers Ctrl-C until its end, provided that `installed` is active."""

    def __init__(self) -> None:
        self._deferring = False
        self._pending = False  # a signal came while it was deferred
        self._handler: Any = None

    def __enter__(self) -> None:
        self._deferring = True

    def __exit__(self, *exception: object) -> None:
        self._deferring = False
        if self._pending:
            self._pending = False
            self._handler(signal.SIGINT, None)
        if (event := _cancelled.get()) and event.is_set():
            raise KeyboardInterrupt

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self._deferring:
            self._pending = True
        else:
            self._handler(number, frame)

    @contextmanager
    def installed(self) -> Iterator[None]:
        self._handler = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(self._handler):
            yield  # no signal can arrive here
            return
        signal.signal(signal.SIGINT, self._receive)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, self._handler)
