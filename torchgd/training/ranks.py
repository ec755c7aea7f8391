"""Starting and joining the group of processes that share a fit."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import distributed

from torchgd.runtime.ranks import Ranks, under_torchrun


def joined() -> Ranks:
    """The default process group."""
    if not (distributed.is_available() and distributed.is_initialized()):
        raise ValueError(
            "distributed=True needs a process group: use torchgd.launched under torchrun, or init_process_group."
        )
    return Ranks(distributed.get_rank(), distributed.get_world_size())


@contextmanager
def _patient_threads() -> Iterator[None]:
    """Threads started here wait their turn on Linux.

    With every core training, gloo's would push aside the thread that holds the lock they spin on, and an exchange
    would take four times as long.
    """
    usual = sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER
    if usual:
        with suppress(OSError):  # a sandbox may refuse
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        if usual and os.sched_getscheduler(0) == os.SCHED_BATCH:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


@contextmanager
def launched(device: str | torch.device = "cpu") -> Iterator[Ranks]:
    """The processes that torchrun started, each with a GPU of its own on CUDA; without torchrun, this one alone."""
    device = torch.device(device)
    # A cluster's own WORLD_SIZE, in a shell where one command runs alone, must not make it wait for others.
    if not under_torchrun() or os.environ["WORLD_SIZE"] == "1":
        yield Ranks(device=device)
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        if device.index >= (count := torch.cuda.device_count()):
            raise ValueError(f"Each rank needs a GPU of its own, and this machine has {count}. Use --device cpu")
        torch.cuda.set_device(device)
    with _patient_threads():
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size(), device)
    finally:
        distributed.destroy_process_group()
