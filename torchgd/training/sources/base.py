"""What every source of rows offers."""

import zlib
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import index
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from torchgd.backends.operands import Batches
from torchgd.nn.base import ScoringModel, total
from torchgd.nn.inputs import Data, as_tensor
from torchgd.runtime.ranks import Ranks
from torchgd.training.rows import TensorRows, checked_rows
from torchgd.training.sources.ahead import read_ahead

T = TypeVar("T")


@dataclass(frozen=True)
class ReadOptions:
    """What a fit asks of its source.

    Attributes:
        batch_size: None for a whole chunk.
        prefetch: read the next chunk in a thread; None leaves it to the source.
        single_pass: the rows will be read once, by this fit, and so may come from an iterator.
    """

    model: nn.Module
    batch_size: int | None
    prefetch: bool | None = False
    single_pass: bool = False

    def __post_init__(self) -> None:
        if self.batch_size is not None and index(self.batch_size) < 1:
            raise ValueError(f"batch_size must be at least 1, or None for all the rows, not {self.batch_size}.")

    def batch_of(self, rows: TensorRows) -> int:
        return int(min(self.batch_size or len(rows), len(rows)))


class Chunk(NamedTuple):
    """Rows that are at hand, and the steps to take on them."""

    rows: TensorRows
    steps: Batches


Chunks: TypeAlias = Generator[Chunk, None, None]


class Source:
    """Gives each epoch's rows in chunks.

    Attributes:
        sample: the rows that stand for all the rest, wherever they cannot all be looked at.
        rows: all of them, where they are known beforehand.
    """

    options: ReadOptions
    sample: TensorRows
    rows: TensorRows | None = None
    _kind_of_y: str | None = None

    @property
    def size(self) -> int | None:
        return None if self.rows is None else len(self.rows)

    @property
    def batch_size(self) -> int:
        return self.options.batch_of(self.sample)

    def chunks(self, epochs: range, generator: torch.Generator | None) -> Chunks:
        """The epochs (from 0), shuffled if there is a generator. Only rows in memory are asked for more than one.

        A chunk may be let go once the next is asked for.
        """
        raise NotImplementedError

    def passes(self, epochs: int) -> float:
        """About how often a chunk's rows are passed over while they are in memory."""
        return 1

    def fingerprint(self) -> Mapping[str, object]:
        """What tells this data from any other, under names that an error can use."""
        raise NotImplementedError

    def scale_weights(self, mean: bool, ranks: Ranks) -> None:
        """Dividing by the whole set's mean weight, not each batch's, lets a weight count even in a batch of one."""
        rows = self.rows
        own_total = float(total(rows.weights)) if rows and rows.weights is not None else self.size
        totals, sizes = zip(*ranks.gather((own_total, self.size)), strict=True)
        if None in totals:  # some rank has a stream, whose total is not known
            return
        if sum(totals) == 0:
            raise ValueError("sample_weight must not be negative, and not all zero.")
        if mean and rows and rows.weights is not None and self.sample.weights is not None:
            mean_weight = sum(totals) / sum(sizes)
            self.rows = replace(rows, weights=rows.weights / mean_weight)
            self.sample = replace(self.sample, weights=self.sample.weights / mean_weight)

    def generators(self) -> list[torch.Generator]:
        """Those of its own that it shuffles by."""
        return []

    def close(self) -> None:
        """Stop any reading."""

    def ahead(self, chunks: Generator[T, None, None], by_default: bool = True) -> Generator[T, None, None]:
        """The same chunks, read in another thread if `prefetch` says so, or is None and `by_default` does."""
        wanted = by_default if self.options.prefetch is None else self.options.prefetch
        return read_ahead(chunks, next(self.options.model.parameters()).device) if wanted else chunks

    def checked_chunk(self, chunk: object, name: str) -> TensorRows | None:
        """A user's chunk as rows; None if it has none."""
        if not isinstance(chunk, tuple | list) or len(chunk) not in (2, 3):
            raise TypeError(f"Each chunk must be (X, y) or (X, y, sample_weight), but {name} is {chunk!r:.60}.")
        if all(np.shape(part)[:1] == (0,) for part in chunk[:2]):
            return None
        try:
            require_floating_weights(chunk, "a chunk")
            rows = checked_rows(self.options.model, *chunk)
        except (ValueError, TypeError) as error:
            raise type(error)(f"In {name}: {error}") from None
        kind = "floating" if rows.y.is_floating_point() else "integer"
        self._kind_of_y = self._kind_of_y or kind
        if kind != self._kind_of_y and isinstance(self.options.model, ScoringModel):
            raise ValueError(
                f"y is {kind} in {name}, and was {self._kind_of_y} before. Integers are classes and floats are "
                "targets, so give y one dtype in every chunk."
            )
        return rows


def require_floating_weights(parts: Sequence[Data], name: str) -> None:
    """Datasets often give each row's index after X and y, and that must not pass for its weight."""
    if len(parts) == 3 and parts[2] is not None and not as_tensor(parts[2], "sample_weight").is_floating_point():
        raise TypeError(
            f"The third part of {name} is not floating-point, so it may be either the rows' weights or their indices. "
            "Give weights as floats, or leave indices out."
        )


def set_epoch(data: object, epoch: int) -> None:
    """Tell a sampler or a dataset the epoch (from 0), if it wants to know."""
    if callable(method := getattr(data, "set_epoch", None)):
        method(epoch)


def given_fingerprint(data: object) -> dict[str, object] | None:
    """The name that the user gave the data, if any."""
    name = getattr(data, "fingerprint", None)
    if not isinstance(name, str | None):
        raise TypeError(f"{type(data).__name__}.fingerprint must be a string, not a {type(name).__name__}.")
    return None if name is None else {"fingerprint": name}


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def checksums(pieces: Iterable[TensorRows]) -> dict[str, int]:
    """The fingerprint of rows whose order matters."""
    sums = {"number of rows": 0}
    for rows in pieces:
        sums["number of rows"] += len(rows)
        X = rows.X
        parts = {
            "X": [X.crow_indices().long(), X.col_indices().long(), X.values()] if X.is_sparse_csr else [X],
            "y": [rows.y],
            "sample_weight": [] if rows.weights is None else [rows.weights],
        }
        for name, tensors in parts.items():
            key = f"checksum of {name}"
            for tensor in tensors:
                sums[key] = zlib.crc32(bytes_of(tensor), sums.get(key, 0))
    return sums
