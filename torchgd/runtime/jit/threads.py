"""Run the independent parts of a kernel's job on OpenMP's threads, which torch shares.

Those spin between jobs, so they start within microseconds. Python's threads, which `parallel` uses for work that needs
the interpreter, take longer to wake than an optimizer's whole step.
"""

import os
import sys
import threading
from collections.abc import Callable
from functools import cache, partial

import numba
import numpy as np

from torchgd.runtime.jit.cache import cached, source_key
from torchgd.runtime.jit.compiler import NativeFunction, call, config, njit
from torchgd.runtime.parallel import thread_count

# Numba's thread pools kill the process when they are entered from two threads at once, or in a child forked after
# they ran. Whoever does not get this lock runs the parts in turn, with the same result; a child never gets it.
_pool = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=partial(_pool.acquire, blocking=False))


def available_threads() -> int:
    return min(thread_count(), config.NUMBA_NUM_THREADS)


def threading_layers(platform: str) -> list[str]:
    """Numba's thread pools, in the order to try them. Its own "workqueue" is always there."""
    if platform == "darwin":
        # torch brings its own libomp, and Numba's pool links to another. Two in one process crash.
        return ["tbb", "workqueue", "omp"]
    # Where TBB is installed Numba prefers it, and its threads would compete with those that torch leaves spinning.
    return ["omp", "tbb", "workqueue"]


def _spread(kernel: int, job: bytes, parts: int) -> None:
    address = np.int64(np.frombuffer(job, np.uint8).ctypes.data)
    for part in numba.prange(parts):
        call(kernel, (address, np.int64(part)))


@cache
def _compiled_spread() -> Callable[[int, bytes, int], None]:
    torch = sys.modules.get("torch")
    torch_threads = torch.get_num_threads() if torch else None
    priority = config.THREADING_LAYER_PRIORITY
    if "NUMBA_THREADING_LAYER_PRIORITY" not in os.environ:
        config.THREADING_LAYER_PRIORITY = threading_layers(sys.platform)
    numba.get_num_threads()  # starts Numba's pool, which resets the OpenMP thread count that it shares with torch
    config.THREADING_LAYER_PRIORITY = priority
    if torch:
        torch.set_num_threads(torch_threads)
    spread = cached(partial(njit, parallel=True, nogil=True), _spread, source_key(_spread))
    return spread.compile((numba.int64, numba.typeof(b""), numba.int64))


def start_threads() -> None:
    """Do now the compiling that the first parallel `run_parts` would."""
    if available_threads() > 1 and not _pool.locked():
        _compiled_spread()


def run_parts(kernel: NativeFunction, job: bytes, parts: int) -> None:
    """Call `kernel(job, part)` for each part."""
    # All of them, even for fewer parts: OpenMP would end the spare threads, and start them again for torch.
    threads = available_threads() if parts > 1 else 1
    if threads == 1 or not _pool.acquire(blocking=False):
        for part in range(parts):
            kernel.run(job, part)
        return
    try:
        spread = _compiled_spread()
        before = numba.get_num_threads()
        if before != threads:
            numba.set_num_threads(threads)
        spread(kernel.address, job, parts)
        if before != threads:
            numba.set_num_threads(before)
    finally:
        _pool.release()
