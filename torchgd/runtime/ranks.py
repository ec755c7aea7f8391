"""The processes that share a fit, over torch.distributed. A process that works alone does not load torch for this."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


@dataclass(frozen=True)
class Ranks:
    """This process's place among `size`. Every rank must call the same methods in the same order."""

    rank: int = 0
    size: int = 1
    device: "torch.device | str" = "cpu"

    @contextmanager
    def _talking(self) -> Iterator[ModuleType]:
        from torch import distributed

        try:
            yield distributed
        except RuntimeError as error:
            raise RuntimeError(f"Rank {self.rank} lost touch with another rank, which may have died") from error

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value."""
        values = [value] * self.size
        if self.size > 1:
            with self._talking() as distributed:
                distributed.all_gather_object(values, value)
        return values

    def first(self, value: Any) -> Any:
        """Rank 0's value."""
        values = [value]
        if self.size > 1:
            with self._talking() as distributed:
                distributed.broadcast_object_list(values, 0)
        return values[0]

    def add_up(self, tensor: "torch.Tensor") -> None:
        """Replace the tensor with the sum of every rank's."""
        with self._talking() as distributed:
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
