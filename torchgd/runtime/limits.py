"""How much memory this process may use. This imports only the standard library."""

import math
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from torchgd.runtime.cgroups import memory_limit

PROC = Path("/proc/self")
AMPLE_BYTES = 2**29  # for each core
MOST_PARTS = 4
# glibc's parameters of mallopt
M_ARENA_MAX = -8
M_MMAP_THRESHOLD = -3


def _used_bytes(name: str) -> int:
    """One of this process's sizes, such as VmRSS. Zero where the system does not say."""
    with suppress(OSError):
        if found := re.search(rf"{name}:\s*(\d+) kB", (PROC / "status").read_text()):
            return int(found[1]) << 10
    return 0


def _address_limits() -> dict[str, int]:
    """Those of `ulimit -v` and `ulimit -d`, by the names of the sizes that they limit."""
    if sys.platform == "win32":
        return {}
    import resource

    limits = {"VmSize": resource.getrlimit(resource.RLIMIT_AS), "VmData": resource.getrlimit(resource.RLIMIT_DATA)}
    return {size: most for size, (most, _) in limits.items() if most != resource.RLIM_INFINITY}


def memory_left() -> float:
    """Bytes, under the tightest of the machine's memory, a container's limit, `ulimit -v` and `ulimit -d`."""
    if sys.platform == "win32":
        return math.inf  # a MemoryError is then the sign
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = {"VmRSS": min(physical, memory_limit()), **_address_limits()}
    return min(most - _used_bytes(size) for size, most in limits.items())


def parts_at_once() -> int:
    """How many threads may each work on a part of a file. A tight limit on memory comes before their speed."""
    return max(1, int(min(MOST_PARTS, memory_left() / AMPLE_BYTES)))


def return_freed_memory() -> None:
    """glibc keeps what each thread has freed for that thread, even once it has ended."""
    if sys.platform == "linux":
        import ctypes

        with suppress(AttributeError):  # another C library
            ctypes.CDLL(None).malloc_trim(0)


def spare_address_space() -> None:
    """Under `ulimit`, memory counts even if it is only reserved. Call this before NumPy and Arrow are imported.

    Arrow's own allocator reserves a gigabyte at once, glibc's 64 MiB a thread, and OpenBLAS 80 MiB a core.
    """
    if limits := _address_limits():
        import ctypes

        if min(limits.values()) < AMPLE_BYTES * (os.cpu_count() or 1):
            os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the solvers run their products on their own threads
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
        with suppress(AttributeError):  # another C library
            ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
            ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**20)  # or the parser's large buffers leave holes in the heap
