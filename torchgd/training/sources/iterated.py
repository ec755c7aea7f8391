"""Rows from any iterable of chunks, in the order that they come."""

import zlib
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from itertools import pairwise

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from torchgd.nn import LinearModel
from torchgd.nn.inputs import Data
from torchgd.training.rows import TensorRows, cut, joined
from torchgd.training.sources.base import Chunk, Chunks, ReadOptions, Source, bytes_of, given_fingerprint, set_epoch

# Small chunks are joined until they have this many numbers or rows, so that compiled code has work worth a call.
JOINED_NUMBERS = 1 << 20
JOINED_ROWS = 1 << 14


def _form(rows: TensorRows) -> list[object]:
    """What chunks must have in common to be joined."""
    return [(tensor.layout, tensor.dtype, tensor.shape[1:]) for tensor in rows.tensors]


def _bytes_between(tensor: Tensor, bounds: Tensor) -> list[memoryview]:
    """The tensor's memory, cut before each of these elements."""
    data = bytes_of(tensor)
    return [data[start:stop] for start, stop in pairwise((bounds * tensor.element_size()).tolist())]


def _row_checksums(rows: TensorRows) -> Iterator[int]:
    fields = []  # each has some bytes for every row
    for tensor in rows.tensors:
        if tensor.is_sparse_csr:
            fields.append(_bytes_between(tensor.col_indices().long(), tensor.crow_indices()))
            fields.append(_bytes_between(tensor.values(), tensor.crow_indices()))
        else:
            fields.append(_bytes_between(tensor, torch.arange(len(rows) + 1) * tensor[0].numel()))
    return (zlib.crc32(b"".join(row)) for row in zip(*fields, strict=True))


class Iterated(Source):
    """Batches run across the chunks' ends, so the result does not depend on how the rows were cut."""

    def __init__(self, options: ReadOptions, data: Data) -> None:
        if isinstance(data, Iterator) and not options.single_pass:
            raise TypeError(
                f"A {type(data).__name__} can be read only once, and this needs its chunks again. Pass the "
                "generator's function without calling it, a list, a DataLoader, or another object with __iter__."
            )
        self.options = options
        self._data = data
        # The sample is the first chunk of the first epoch, which then goes on from there.
        self._unread: Generator[TensorRows, None, None] | None = self._opened(0)
        self.sample = next(self._unread)

    def _owners(self) -> list[object]:
        """The objects that may shuffle the rows."""
        return [self._data, *(getattr(self._data, name, None) for name in ("sampler", "dataset"))]

    def generators(self) -> list[torch.Generator]:
        found = (getattr(owner, "generator", None) for owner in self._owners())
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _received(self, epoch: int) -> Iterator[TensorRows]:
        """The user's chunks, checked."""
        for owner in self._owners():
            set_epoch(owner, epoch)
        empty = True
        for number, chunk in enumerate(self._data if hasattr(self._data, "__iter__") else self._data()):
            if rows := self.checked_chunk(chunk, f"chunk {number}"):
                empty = False
                # Copied, since a reader may fill the same buffer again while these rows wait or train.
                yield TensorRows.of(tensor.clone() for tensor in rows.tensors)
        if empty:
            raise ValueError(f"The chunks have no rows in epoch {epoch + 1}. Each epoch iterates over them afresh.")

    def _regrouped(self, epoch: int) -> Generator[TensorRows, None, None]:
        """Whole batches, but for the last, and for one before a chunk of another shape."""
        batch_size = self.options.batch_size
        if batch_size is None:
            yield from self._received(epoch)
            return
        waiting: list[TensorRows] = []
        count = numbers = 0
        for rows in self._received(epoch):
            if waiting and _form(rows) != _form(waiting[0]):
                yield joined(waiting)
                waiting = []
                count = 0
                numbers = 0
            waiting.append(rows)
            count += len(rows)
            numbers += rows.entries
            if count >= batch_size and (numbers >= JOINED_NUMBERS or count >= JOINED_ROWS):
                ready = joined(waiting)
                left_over = count % batch_size
                waiting = [ready[count - left_over :]] if left_over else []
                yield ready[: count - left_over]
                count = left_over
                numbers = 0
        if waiting:
            yield joined(waiting)

    def _opened(self, epoch: int) -> Generator[TensorRows, None, None]:
        # A network may draw from the global random generator, as a DataLoader does, and two threads would race.
        by_default = isinstance(self.options.model, LinearModel) and not getattr(self._data, "num_workers", 0)
        return self.ahead(self._regrouped(epoch), by_default)

    def _pieces(self, epoch: int) -> Iterator[TensorRows]:
        if self._unread and epoch == 0:
            yield self.sample
            yield from self._unread
            self._unread = None
        else:
            self.close()
            yield from self._opened(epoch)

    def chunks(self, epochs: range, generator: torch.Generator | None) -> Chunks:
        for rows in self._pieces(epochs.start):
            yield Chunk(rows, cut(len(rows), self.options.batch_of(rows)))

    def fingerprint(self) -> Mapping[str, object]:
        """A sum over the rows, so that a source that shuffles them is still known."""
        data = self._data
        source = self
        with closing(self):  # the first epoch must begin after the random state is saved, as it will on resuming
            if given := given_fingerprint(data):
                return given
            if isinstance(data, DataLoader) and data.batch_size and not isinstance(data.dataset, IterableDataset):
                # Its sampler and `drop_last` may pick other rows in each epoch.
                every_row = DataLoader(
                    data.dataset, data.batch_size, collate_fn=data.collate_fn, num_workers=data.num_workers
                )
                self.close()
                source = Iterated(self.options, every_row)
            count = checksum = 0
            for rows in source._pieces(0):
                count += len(rows)
                checksum += sum(_row_checksums(rows))
        return {"number of rows": count, "checksum of the chunks (which a `fingerprint` attribute replaces)": checksum}

    def close(self) -> None:
        if self._unread:
            self._unread.close()
            self._unread = None
