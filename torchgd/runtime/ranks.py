"""The processes that share a fit, over torch.distributed. A process that works alone does not load torch for this."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import torch

Shared = TypeVar("Shared")


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


@dataclass(frozen=True)
class Ranks:
    """This process's place among `size`. Every rank must call the same methods in the same order."""

    rank: int = 0
    size: int = 1
    device: "torch.device | str" = "cpu"

    @contextmanager
    def _communicating(self) -> Iterator[ModuleType]:
        from torch import distributed

        try:
            yield distributed
        except RuntimeError as error:
            raise RuntimeError(f"Rank {self.rank} lost touch with another rank, which may have died") from error

    def gather(self, value: Shared) -> list[Shared]:
        """Every rank's value."""
        values = [value] * self.size
        if self.size > 1:
            with self._communicating() as distributed:
                distributed.all_gather_object(values, value)
        return values

    def first(self, value: Shared) -> Shared:
        """Rank 0's value."""
        values = [value]
        if self.size > 1:
            with self._communicating() as distributed:
                distributed.broadcast_object_list(values, 0)
        return values[0]

    def add_up(self, tensor: "torch.Tensor") -> None:
        """Replace the tensor with the sum of every rank's."""
        with self._communicating() as distributed:
            distributed.all_reduce(tensor)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Bad input or a failed write on any rank is an error on all of them, so that none is left waiting."""
        try:
            yield
        except (ValueError, TypeError, OSError) as error:
            self.gather(f"On rank {self.rank}: {error}")
            raise
        if failure := next(filter(None, self.gather(None)), None):
            raise RuntimeError(failure)


ALONE = Ranks()


def joined() -> Ranks:
    """The default process group."""
    from torch import distributed

    if not (distributed.is_available() and distributed.is_initialized()):
        raise ValueError(
            "distributed=True needs a process group: use torchgd.launched under torchrun, or init_process_group."
        )
    return Ranks(distributed.get_rank(), distributed.get_world_size())


@contextmanager
def _batch_scheduled_threads() -> Iterator[None]:
    """On Linux, threads started here do not preempt others when they wake.

    With every core training, gloo's would push aside the thread that holds the lock they spin on, and an exchange
    would take four times as long.
    """
    has_default_policy = sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER
    if has_default_policy:
        with suppress(OSError):  # a sandbox may refuse
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        if has_default_policy and os.sched_getscheduler(0) == os.SCHED_BATCH:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


@contextmanager
def launched(device: "torch.device | str" = "cpu") -> Iterator[Ranks]:
    """The processes that torchrun started, each with a GPU of its own on CUDA; without torchrun, this one alone."""
    import torch
    from torch import distributed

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
    with _batch_scheduled_threads():
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size(), device)
    finally:
        distributed.destroy_process_group()
