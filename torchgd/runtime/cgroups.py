"""The limits that Linux's control groups set on this process, as containers and systemd do.

This imports only the standard library.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

MEMBERSHIP = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


def _settings(controller: str, version_2: list[str], version_1: list[str]) -> Iterator[list[int]]:
    """The numbers in these files, for the process's own group and each one above it that sets a limit.

    A container sees its own group as the root. No limit is written as "max", or as a number below zero.
    """
    with suppress(OSError):
        for controllers, group in re.findall(r"^\d+:(.*?):/(.*)$", MEMBERSHIP.read_text(), re.MULTILINE):
            if not controllers:
                root, names = MOUNT, version_2
            elif controller in controllers.split(","):
                root, names = MOUNT / controller, version_1
            else:
                continue
            for folder in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):
                    numbers = [int(word) for name in names for word in (root / folder / name).read_text().split()]
                    if numbers and numbers[0] > 0:
                        yield numbers


@cache
def cpu_quota() -> float:
    """How many cores' worth of time the process may use; infinite if there is no limit."""
    settings = _settings("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min((quota / period for quota, period in settings), default=math.inf)


def memory_limit() -> float:
    """How many bytes the process may use; infinite if there is no limit."""
    settings = _settings("memory", ["memory.max"], ["memory.limit_in_bytes"])
    return min((limit for (limit,) in settings), default=math.inf)
