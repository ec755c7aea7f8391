"""Rows in numbered shards, which can be read in any order."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from math import ceil

import numpy as np
import torch

from torchgd.backends.operands import Batches
from torchgd.nn.inputs import Data
from torchgd.training.rows import TensorRows
from torchgd.training.sources.base import Chunk, Chunks, ReadOptions, Source, checksums, given_fingerprint


class Shards(ABC):
    """Data in pieces that each fit in memory. `fit` shuffles the pieces, and the rows within each.

    A subclass may have a string `fingerprint` that names the data. A checkpoint then trusts it, and does not read
    every shard to learn whether the data is the same.
    """

    @abstractmethod
    def __len__(self) -> int:
        """The number of shards."""

    @abstractmethod
    def read(self, index: int) -> tuple[Data, ...]:
        """One shard, as (X, y) or (X, y, sample_weight), in memory that no later call overwrites."""


class Sharded(Source):
    """Each shard is one chunk."""

    def __init__(self, options: ReadOptions, shards: Shards) -> None:
        self.options = options
        self._shards = shards
        self._kept: dict[int, TensorRows] = {}  # the first shard that has rows, which is also the sample
        for index in range(len(shards)):
            if rows := self._read(index):
                self.sample = self._kept[index] = rows
                return
        raise ValueError("The shards have no rows.")

    def _read(self, index: int) -> TensorRows | None:
        return self._kept.get(index) or self.checked_chunk(self._shards.read(index), f"shard {index}")

    def _chunks(self, generator: torch.Generator | None) -> Chunks:
        count = len(self._shards)
        indices = torch.randperm(count, generator=generator, device="cpu").tolist() if generator else range(count)
        for index in indices:
            if rows := self._read(index):
                # Equal batches: a row left over in each shard would take a whole batch's step, many times an epoch.
                steps = ceil(len(rows) / self.options.batch_of(rows))
                bounds = np.arange(steps + 1) * len(rows) // steps
                order = torch.randperm(len(rows), generator=generator, device="cpu") if generator else None
                yield Chunk(rows, Batches(order, bounds[:-1], np.diff(bounds)))

    def chunks(self, epochs: range, generator: torch.Generator | None) -> Chunks:
        return self.ahead(self._chunks(generator), by_default=len(self._shards) > 1)

    def fingerprint(self) -> Mapping[str, object]:
        own = given_fingerprint(self._shards) or checksums(chunk.rows for chunk in self.chunks(range(1), None))
        return {"number of shards": len(self._shards), **own}
