"""Train in a process that was forked from one which has used torch."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_forked = threading.Event()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forked.set)


@contextmanager
def safe_after_fork() -> Iterator[None]:
    """A child has none of its parent's OpenMP threads, and would wait for them for ever. Use one thread meanwhile."""
    threads = torch.get_num_threads() if _forked.is_set() else 1
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)
